#ifndef TANDEM_C10D_GLOO_BACKEND_COLLECTIVES_H_
#define TANDEM_C10D_GLOO_BACKEND_COLLECTIVES_H_

#include <array>
#include <atomic>
#include <cstddef>
#include <vector>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "tandem/c10d/gloo/backend/transport.h"
#include "tandem/c10d/operation.h"

namespace tandem::c10d::gloo {

// Collectives as blocking calls on a Transport.
//
// Each starts with a header from every rank to every other, into a receive that
// is always posted and takes the longest. A small payload goes along, so a
// small collective takes one message's time. The rest is sent only after all
// have agreed, straight to where it belongs. Every element is reduced by one
// rank, in the order of ranks, so the bits are those of the shm backend.
//
// A broken connection gives Unavailable, and awaited_peer() says whose.
//
// Thread-compatible, but for awaited_peer and has_agreed. For library threads.
class Collectives {
 public:
  // The most that goes to a rank along with the header.
  static constexpr size_t kMaxSmallBytes = size_t{8} << 10;

  Collectives(Transport& transport, int rank, int ranks);

  // Exchanges the headers, and delivers the small payloads. `flag` travels
  // with the header, for the caller's own use.
  absl::Status Agree(const Operation& operation, bool flag = false);

  // Returns whether any rank set its flag in the latest Agree, which succeeded.
  bool any_flag_set() const { return any_flag_set_; }

  // Delivers the rest. The operation's ranks are these of the transport's.
  absl::Status Complete(const Operation& operation,
                        absl::Span<const int> ranks);

  int awaited_peer() const { return awaited_peer_.load(); }
  bool has_agreed() const { return has_agreed_.load(); }

 private:
  struct Header {
    Signature signature;
    uint64_t bytes;  // That go to this receiver, here or later.
    uint64_t flag;   // See Agree. Its size keeps the payload aligned.
    std::array<std::byte, kMaxSmallBytes> payload;
  };

  struct Peer {
    Header outgoing;
    Header incoming;
    Transport::Ticket sending;
    Transport::Ticket receiving;
  };

  // Which of an operation's bytes have still to move.
  struct Remainder {
    Bytes Of(Bytes bytes) const {
      return bytes.size() < min_bytes ? Bytes() : bytes;
    }

    size_t min_bytes = 1;
    int skipped_receiver = -1;  // It has them all already.
  };

  void AwaitHeaderFrom(int rank);
  absl::Status Await(Transport::Ticket ticket, int peer);
  absl::Status Move(const Operation& operation, absl::Span<const int> ranks,
                    Remainder remainder);
  // `collect` gathers the outputs. Each segment leaves as soon as it is
  // reduced, while it is still in the cache.
  absl::Status Combine(const Operation& operation, absl::Span<const int> ranks,
                       Remainder remainder, const Operation* collect = nullptr);
  absl::Status RunInShares(const Operation& operation,
                           absl::Span<const int> ranks);
  void Reduce(const Operation& operation, Bytes result);

  Transport& transport_;
  const int rank_;
  std::vector<Peer> peers_;  // By rank.
  std::vector<Signature> signatures_;
  std::vector<const void*> operands_;
  std::vector<std::byte> segments_;  // Where the peers' inputs arrive.
  Storage share_;                    // See RunInShares.
  bool any_flag_set_ = false;
  std::atomic<int> awaited_peer_ = 0;
  std::atomic<bool> has_agreed_ = false;
};

}  // namespace tandem::c10d::gloo

#endif  // TANDEM_C10D_GLOO_BACKEND_COLLECTIVES_H_
