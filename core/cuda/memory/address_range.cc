#include "tandem/core/cuda/memory/address_range.h"

#include <utility>
#include <vector>

#include "tandem/core/status.h"

namespace tandem::cuda {

absl::StatusOr<std::unique_ptr<AddressRange>> AddressRange::Reserve(
    Context& context, size_t bytes, size_t page_size) {
  CUdeviceptr base = 0;
  TANDEM_RETURN_IF_ERROR(TANDEM_CUDA_CALL(context, cuMemAddressReserve, &base,
                                          bytes, page_size, 0, 0));
  return std::unique_ptr<AddressRange>(
      new AddressRange(context, base, bytes, page_size));
}

// Errors are ignored: they can come only from a context that has had a fault,
// or while the process exits.
AddressRange::~AddressRange() {
  Unmap(0, size_);
  context_.Call(&Driver::cuMemAddressFree, base_, size_);
}

absl::Status AddressRange::Map(
    size_t offset, size_t bytes,
    absl::FunctionRef<absl::Status(size_t offset, PageHandle&)> get_page) {
  absl::Status status;
  for (size_t next = offset; status.ok() && next < offset + bytes;
       next += page_size_) {
    PageHandle page = 0;
    status = get_page(next, page);
    if (status.ok()) status = MapPage(next, page);
  }
  if (status.ok()) {
    CUmemAccessDesc access = {};
    access.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    access.location.id = context_.index();
    access.flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    status = TANDEM_CUDA_CALL(context_, cuMemSetAccess, base_ + offset, bytes,
                              &access, 1);
  }
  if (!status.ok()) Unmap(offset, bytes);
  return status;
}

absl::Status AddressRange::MapPage(size_t offset, PageHandle page) {
  absl::Status status = TANDEM_CUDA_CALL(context_, cuMemMap, base_ + offset,
                                         page_size_, 0, page, 0);
  if (!status.ok()) {
    context_.Call(&Driver::cuMemRelease, page);
    return status;
  }
  const MutexLock lock(mutex_);
  pages_.emplace(offset, page);
  return status;
}

void AddressRange::Unmap(size_t offset, size_t bytes) {
  std::vector<std::pair<size_t, PageHandle>> to_unmap;
  {
    const MutexLock lock(mutex_);
    const auto begin = pages_.lower_bound(offset);
    const auto end = pages_.lower_bound(offset + bytes);
    to_unmap.assign(begin, end);
    pages_.erase(begin, end);
  }
  for (const auto& [page_offset, page] : to_unmap) {
    context_.Call(&Driver::cuMemUnmap, base_ + page_offset, page_size_);
    context_.Call(&Driver::cuMemRelease, page);
  }
}

PageHandle AddressRange::PageAt(size_t offset) const {
  const MutexLock lock(mutex_);
  return pages_.at(offset);
}

}  // namespace tandem::cuda
