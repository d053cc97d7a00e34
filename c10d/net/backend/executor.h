#ifndef TANDEM_C10D_NET_BACKEND_EXECUTOR_H_
#define TANDEM_C10D_NET_BACKEND_EXECUTOR_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tandem/c10d/algorithms/planner.h"
#include "tandem/c10d/backend.h"
#include "tandem/c10d/net/transport/transport.h"
#include "tandem/core/storage.h"

namespace tandem::c10d::net {

// Runs one rank's collectives, one at a time, by carrying out their Plans on a
// Transport. It has no thread, clock or socket.
//
// It also does the checking in a plan's agreement. A header has its sender's
// signature, and says whether the sender has met or heard of a difference. A
// rank that knows of one skips all steps but those of the agreement, so every
// rank reaches its end and learns of it. Only then does rank 0
// gather the signatures, to name the field and the ranks. Its error must reach
// the others as any failure does. With one level, each rank has them all
// already.
//
// Thread-compatible.
class Executor {
 public:
  // `transport` must outlive every call.
  Executor(Transport& transport,
           std::shared_ptr<const algorithms::Topology> topology, int rank)
      : transport_(transport),
        planner_(std::move(topology), rank,
                 transport.preferred_message_bytes()) {}

  // Begin and Advance implement the Backend methods of those names, for a
  // collective. After an error, the transport must be aborted before this
  // object is destroyed.
  void Begin(const Operation& operation);
  absl::StatusOr<Progress> Advance();

  // Returns whether every rank is known to have begun this same collective.
  bool has_agreed() const { return has_concluded_ && !gathering_; }

  // Returns the messages that are posted and not yet complete.
  std::vector<const Message*> PendingMessages() const;

 private:
  // What a message of the agreement starts with. Its payload follows.
  struct Header {
    Signature signature;
    // The sum of the digests of an uneven all-to-all: see Signature::count.
    uint64_t digest_sum = 0;
    uint32_t payload_bytes = 0;
    // Whether some ranks' signatures differ, and whether some rank has values
    // whose sum might overflow. Each is 0 or 1.
    uint16_t has_mismatch = 0;
    uint16_t may_overflow = 0;
  };

  static_assert(sizeof(Header) <= algorithms::kMaxHeaderBytes);

  // Makes `plan` the current one, and finds the memory for it.
  absl::Status Load(const algorithms::Plan& plan, const Operation& operation);

  // Runs steps until one must wait or none is left. Returns whether any ran.
  absl::StatusOr<bool> RunSteps();

  // Runs `step`, which is the current one, and goes on to the next. Returns
  // false if it must wait.
  absl::StatusOr<bool> Run(const algorithms::Step& step);

  void Post(const algorithms::Step& step, bool sends, Bytes bytes);
  void PostHeader(const algorithms::Step& step);
  absl::Status CheckHeader(const algorithms::Step& step);
  void Reduce(const algorithms::Step& step);

  // Acts on the result of the agreement, which may replace the plan. Returns
  // false if it must wait.
  absl::StatusOr<bool> Conclude();

  // Returns whether every message that has been posted is complete.
  bool AreMessagesComplete();

  Bytes BytesOf(const algorithms::Region& region) const {
    return {buffers_[region.buffer] + region.offset, region.bytes};
  }

  Transport& transport_;
  algorithms::Planner planner_;

  const Operation* operation_ = nullptr;
  const algorithms::Plan* plan_ = nullptr;
  absl::Status begin_status_;
  size_t next_step_ = 0;
  // Indexed by step. An entry counts only if its step is a message, and has
  // run.
  std::vector<Message> messages_;
  size_t first_incomplete_ = 0;  // No earlier message is incomplete.

  // All the plan's scratch buffers, and then its headers. It only grows.
  Storage scratch_;
  std::vector<std::byte*> buffers_;  // Indexed by Region::buffer.
  std::byte* next_header_ = nullptr;
  std::vector<const void*> operands_;

  // The summary of this rank and of all the headers that it has checked.
  Header known_;
  bool has_concluded_ = false;
  // After a mismatch: the gather of the signatures, and its result by rank.
  std::optional<Operation> gathering_;
  std::vector<Signature> signatures_;
};

}  // namespace tandem::c10d::net

#endif  // TANDEM_C10D_NET_BACKEND_EXECUTOR_H_
