#ifndef TANDEM_C10D_SHM_CHANNEL_PEER_POOL_H_
#define TANDEM_C10D_SHM_CHANNEL_PEER_POOL_H_

#include <cstddef>
#include <memory>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"

namespace tandem::c10d::shm {

// This process's mapping of a peer's pool. It covers only the start of the
// pool, and grows when a collective needs more, so a large pool takes addresses
// only as far as its owner has used it. It keeps no descriptor open.
//
// Move-only and thread-compatible.
class PeerPool {
 public:
  // Maps the first page of the memory file `fd`, for reading and writing.
  static absl::StatusOr<PeerPool> Open(int fd);

  PeerPool() = default;

  // Returns the part of the pool that is mapped.
  absl::Span<std::byte> mapped() const {
    return {data_.get(), data_.get_deleter().bytes};
  }

  // Maps at least the pool's first `bytes`, which may move the mapping. Returns
  // DataLoss if the pool is smaller, and ResourceExhausted if this process has
  // too few addresses left.
  absl::Status GrowTo(size_t bytes);

 private:
  struct Unmap {
    void operator()(std::byte* data) const;

    size_t bytes;
  };

  // Resizes the mapping to `bytes`, and returns whether the kernel allowed it.
  bool Remap(size_t bytes);

  std::unique_ptr<std::byte, Unmap> data_ = {nullptr, Unmap{0}};
  size_t file_bytes_ = 0;
};

}  // namespace tandem::c10d::shm

#endif  // TANDEM_C10D_SHM_CHANNEL_PEER_POOL_H_
