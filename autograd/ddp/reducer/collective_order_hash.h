#ifndef TANDEM_AUTOGRAD_DDP_REDUCER_COLLECTIVE_ORDER_HASH_H_
#define TANDEM_AUTOGRAD_DDP_REDUCER_COLLECTIVE_ORDER_HASH_H_

#include <cstdint>
#include <utility>

#include "absl/status/status.h"
#include "tandem/c10d/process_group.h"
#include "tandem/core/status.h"

namespace tandem::autograd::ddp {

// A hash of where one reducer's collectives fell among all those of its group.
//
// Two buckets of one size pass the group's own checks, whichever reducers they
// are from. Ranks whose trails agree have paired like with like.
//
// Calls may come from any thread, one after another.
class CollectiveOrderHash {
 public:
  static constexpr int kBytes = 16;

  explicit CollectiveOrderHash(c10d::ProcessGroup group)
      : group_(std::move(group)) {
    Mark();
  }

  // Says that the group's next collective is this reducer's.
  void Mark() {
    hash_ = (hash_ + group_.num_collectives() + 1) * kOddMultiplier;
  }

  // Writes the hash and its complement, for a reduction by the maximum.
  void Write(uint8_t* bytes) const {
    for (int i = 0; i < kBytes; i += 2) {
      bytes[i] = static_cast<uint8_t>(hash_ >> (4 * i));
      bytes[i + 1] = static_cast<uint8_t>(~bytes[i]);
    }
  }

  // The maxima are still complements only if every rank wrote the same.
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
  static constexpr uint64_t kOddMultiplier = 0x9E3779B97F4A7C15;

  const c10d::ProcessGroup group_;
  uint64_t hash_ = 0;
};

}  // namespace tandem::autograd::ddp

#endif  // TANDEM_AUTOGRAD_DDP_REDUCER_COLLECTIVE_ORDER_HASH_H_
