#ifndef TANDEM_C10D_MATCHING_MESSAGE_MATCHER_H_
#define TANDEM_C10D_MATCHING_MESSAGE_MATCHER_H_

#include <cstddef>
#include <cstdint>
#include <deque>
#include <list>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tandem/c10d/backend.h"

namespace tandem::c10d {

// An ordered stream of bytes to each peer, and one from it. Nothing blocks.
class Links {
 public:
  virtual ~Links() = default;

  // Each returns how many of the bytes it has moved, and is then called with
  // the rest. The two ends cut a stream into calls at the same places.
  virtual size_t Write(int peer, Bytes bytes) = 0;
  virtual size_t Read(int peer, Bytes bytes) = 0;

  // Whether, once what has arrived is read, nothing more will move that way.
  virtual bool HasEnded(int peer, bool sends) const = 0;
};

// Sends and receives, with tags and from any rank, on top of Links.
//
// A message goes straight into its receive, and waits in its link until there
// is one. Only if a receive may be for a message behind it is it set aside.
//
// Thread-compatible.
class MessageMatcher {
 public:
  // With more than this set aside, messages must be received in the order sent.
  static constexpr size_t kMaxBytesSetAside = size_t{1} << 30;

  MessageMatcher(Links& links, int rank, int ranks)
      : links_(links), rank_(rank), peers_(ranks) {}

  // As in Backend.
  void Begin(Operation& operation);
  absl::StatusOr<Progress> Advance(Operation& operation);
  bool AreTransfersQuiet() const { return unreported_ == 0; }

  // A peer whose link has ended although a transfer needs it.
  std::optional<int> FindLostPeer() const;

 private:
  static constexpr uint32_t kNoEnvelope = UINT8_MAX;

  // What precedes the bytes of each message.
  struct Envelope {
    DType dtype() const { return static_cast<DType>(dtype_code); }

    uint64_t bytes;
    int32_t tag;
    uint32_t dtype_code;
  };

  // A message that was set aside.
  struct Parcel {
    int sender;
    Envelope envelope;
    std::unique_ptr<std::byte[]> bytes;
  };

  // How far one message has got.
  struct Passage {
    Envelope envelope = {.dtype_code = kNoEnvelope};
    size_t envelope_bytes = 0;
    size_t payload_bytes = 0;
  };

  struct Peer {
    std::deque<Transfer*> sends;
    Passage outgoing;
    size_t awaited = 0;  // Receives from it that have no message yet.
    Passage incoming;
    // Where the incoming payload goes, once that is known.
    Transfer* receive = nullptr;
    std::unique_ptr<std::byte[]> aside;
  };

  // These return whether anything moved.
  absl::StatusOr<bool> MoveAll();
  bool Write(int rank);
  absl::StatusOr<bool> Read(int rank);

  absl::StatusOr<Transfer*> Claim(int sender, const Envelope& envelope);
  absl::Status DeliverParcels();
  size_t& AwaitedFrom(int rank) {
    return rank == kAnyRank ? awaited_from_any_ : peers_[rank].awaited;
  }
  void MarkDone(Transfer& transfer) {
    transfer.done = true;
    ++unreported_;
  }

  Links& links_;
  const int rank_;
  std::vector<Peer> peers_;         // By rank.
  std::deque<Transfer*> receives_;  // That have no message yet, oldest first.
  std::list<Parcel> parcels_;       // Oldest first.
  bool parcels_may_fit_ = false;    // Whether one may have a receive by now.
  size_t bytes_set_aside_ = 0;
  size_t awaited_from_any_ = 0;
  // Transfers that are done, in operations that are not.
  size_t unreported_ = 0;
  int turn_ = 0;  // Which rank is heard first, so that none is starved.
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_MATCHING_MESSAGE_MATCHER_H_
