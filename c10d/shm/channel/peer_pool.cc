#include "tandem/c10d/shm/channel/peer_pool.h"

#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <tuple>

#include "tandem/core/os/limits.h"
#include "tandem/core/os/memory.h"
#include "tandem/core/status.h"

namespace tandem::c10d::shm {

absl::StatusOr<PeerPool> PeerPool::Open(int fd) {
  struct stat file_info = {};
  if (fstat(fd, &file_info) != 0) return SystemError("fstat of a pool");
  void* const data = mmap(nullptr, PageSize(), PROT_READ | PROT_WRITE,
                          MAP_SHARED | MAP_NORESERVE, fd, 0);
  if (data == MAP_FAILED) return SystemError("cannot map a pool");
  // A core dump would fill in the file's holes.
  madvise(data, PageSize(), MADV_DONTDUMP);
  PeerPool pool;
  pool.data_ = {static_cast<std::byte*>(data), Unmap{PageSize()}};
  pool.file_bytes_ = static_cast<size_t>(file_info.st_size);
  return pool;
}

absl::Status PeerPool::GrowTo(size_t bytes) {
  if (bytes > file_bytes_) {
    return DataLoss("a tensor ends at byte %d of a pool of %d", bytes,
                    file_bytes_);
  }
  const size_t old_bytes = mapped().size();
  if (bytes <= old_bytes) return absl::OkStatus();
  // Moving a mapping takes time in proportion to its size, so grow by at least
  // a quarter if there are addresses for that.
  const size_t ample =
      std::clamp(old_bytes + old_bytes / 4, bytes, file_bytes_);
  if (Remap(RoundUp(ample, PageSize())) || Remap(RoundUp(bytes, PageSize()))) {
    return absl::OkStatus();
  }
  return SystemError(
      absl::StrFormat("cannot map %d bytes of a peer's pool", bytes), ENOMEM);
}

bool PeerPool::Remap(size_t bytes) {
  if (!CheckAddressesAvailable(bytes - mapped().size(), "").ok()) return false;
  void* const data =
      mremap(data_.get(), mapped().size(), bytes, MREMAP_MAYMOVE);
  if (data == MAP_FAILED) return false;
  std::ignore = data_.release();  // The old addresses are gone already.
  data_ = {static_cast<std::byte*>(data), Unmap{bytes}};
  return true;
}

void PeerPool::Unmap::operator()(std::byte* data) const { munmap(data, bytes); }

}  // namespace tandem::c10d::shm
