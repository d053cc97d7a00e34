#ifndef TANDEM_C10D_SHM_CHANNEL_POOLS_H_
#define TANDEM_C10D_SHM_CHANNEL_POOLS_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tandem/c10d/operation.h"
#include "tandem/core/status.h"

namespace tandem::c10d::shm {

// Every rank's pool, the memory behind its group.allocator(), as this process
// maps it. Ranks name a tensor to each other by its offset in its pool.
//
// Thread-compatible.
class Pools {
 public:
  // Maps at least the first `bytes` of the pool of `peer`, and returns the
  // mapping, which replaces the previous one.
  using Grow = std::function<absl::StatusOr<Bytes>(int peer, size_t bytes)>;

  // `mapped` has every rank's pool, by rank, as far as it is mapped. That of
  // this rank, `rank`, is whole. `grow` is needed unless all are.
  Pools(int rank, std::vector<Bytes> mapped, Grow grow = nullptr)
      : own_(mapped[rank]),
        mapped_(std::move(mapped)),
        grow_(std::move(grow)) {}

  // Returns the offset of `bytes` in this rank's pool, or nullopt if they lie
  // elsewhere.
  std::optional<uint64_t> OffsetOf(Bytes bytes) const {
    // An address below the pool wraps around to a huge offset.
    const uint64_t offset = reinterpret_cast<uintptr_t>(bytes.data()) -
                            reinterpret_cast<uintptr_t>(own_.data());
    if (offset >= own_.size() || bytes.size() > own_.size() - offset) {
      return std::nullopt;
    }
    return offset;
  }

  // Maps the `bytes` at `offset` of the pool of `rank`, which named them.
  // Returns DataLoss if they lie outside that pool.
  absl::Status Map(int rank, uint64_t offset, size_t bytes) {
    const size_t end = offset + bytes;
    const bool wraps_around = end < bytes;
    if (!wraps_around && end <= mapped_[rank].size()) return absl::OkStatus();
    if (wraps_around || grow_ == nullptr) {
      return DataLoss("rank %d named bytes outside its pool", rank);
    }
    TANDEM_ASSIGN_OR_RETURN(mapped_[rank], grow_(rank, end));
    return absl::OkStatus();
  }

  // Returns the address of a mapped byte in the pool of `rank`. It is valid
  // until the next Map, which another pending operation may call.
  std::byte* At(int rank, uint64_t offset) const {
    return mapped_[rank].data() + offset;
  }

 private:
  const Bytes own_;
  std::vector<Bytes> mapped_;
  const Grow grow_;
};

}  // namespace tandem::c10d::shm

#endif  // TANDEM_C10D_SHM_CHANNEL_POOLS_H_
