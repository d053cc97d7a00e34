#ifndef TANDEM_AUTOGRAD_DDP_REDUCER_COLLECTIVE_ORDER_HASH_H_
#define TANDEM_AUTOGRAD_DDP_REDUCER_COLLECTIVE_ORDER_HASH_H_

#include <cstdint>
#include <utility>

#include "absl/status/status.h"
#include "tandem/c10d/process_group.h"
#include "tandem/core/status.h"

namespace tandem::autograd::ddp {

// A hash of the sequence numbers that one reducer's collectives had among all
// the collectives of its group.
//
// The group checks only that the ranks' collectives have equal signatures. Two
// buckets of one size pass that check even if they belong to different
// reducers, and would be averaged with each other. If the ranks' hashes agree,
// each of this reducer's buckets was paired with its counterpart on every rank.
//
// Calls may come from any thread, but must not overlap.
class CollectiveOrderHash {
 public:
  // The size of what Write writes: each byte of the hash, and its complement.
  static constexpr int kBytes = 16;

  explicit CollectiveOrderHash(c10d::ProcessGroup group)
      : group_(std::move(group)) {
    RecordNextCollective();
  }

  // Records that the group's next collective belongs to this reducer.
  void RecordNextCollective() {
    hash_ = (hash_ + group_.num_collectives() + 1) * kOddMultiplier;
  }

  // Writes each byte of the hash followed by its complement, for the ranks to
  // combine in an allreduce with ReduceOp::kMax.
  void Write(uint8_t* bytes) const {
    for (int i = 0; i < kBytes; i += 2) {
      bytes[i] = static_cast<uint8_t>(hash_ >> (4 * i));
      bytes[i + 1] = static_cast<uint8_t>(~bytes[i]);
    }
  }

  // Fails unless all ranks wrote the same hash, given the result of that
  // allreduce. The maximum of a byte and the maximum of its complement are
  // still complements only if the byte was the same on every rank.
  static absl::Status CheckAgreed(const uint8_t* bytes) {
    for (int i = 0; i < kBytes; i += 2) {
      if (bytes[i] + bytes[i + 1] == UINT8_MAX) continue;
      return FailedPrecondition(
          "ranks differ in where another reducer's collectives, or your own, "
          "came among this one's; give it a subgroup of its own");
    }
    return absl::OkStatus();
  }

 private:
  // 2^64 divided by the golden ratio. It is odd, so multiplying loses no bits.
  static constexpr uint64_t kOddMultiplier = 0x9E3779B97F4A7C15;

  const c10d::ProcessGroup group_;
  uint64_t hash_ = 0;
};

}  // namespace tandem::autograd::ddp

#endif  // TANDEM_AUTOGRAD_DDP_REDUCER_COLLECTIVE_ORDER_HASH_H_
