#ifndef TANDEM_CORE_CUDA_MEMORY_ADDRESS_RANGE_H_
#define TANDEM_CORE_CUDA_MEMORY_ADDRESS_RANGE_H_

#include <cstddef>
#include <map>
#include <memory>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tandem/core/cuda/driver/context.h"
#include "tandem/core/threading/mutex.h"

namespace tandem::cuda {

// The driver's handle to one page of physical GPU memory.
using PageHandle = CUmemGenericAllocationHandle;

// Owns a range of virtual addresses on a GPU, and the pages that are mapped
// there. Offsets and sizes are in bytes, and are multiples of the page size. No
// work may be using a page when it is unmapped.
//
// Thread-safe for calls on different pages.
class AddressRange {
 public:
  // Reserves `bytes` of addresses, with no pages mapped.
  static absl::StatusOr<std::unique_ptr<AddressRange>> Reserve(
      Context& context, size_t bytes, size_t page_size);

  AddressRange(const AddressRange&) = delete;
  AddressRange& operator=(const AddressRange&) = delete;
  ~AddressRange();

  std::byte* data() const { return FromDevicePointer(base_); }
  size_t size() const { return size_; }
  size_t page_size() const { return page_size_; }

  // Maps pages over the `bytes` bytes at `offset`, for reading and writing.
  // Calls `get_page` with each page's offset to create or import that page, and
  // takes ownership of it. On failure, nothing is left changed.
  absl::Status Map(
      size_t offset, size_t bytes,
      absl::FunctionRef<absl::Status(size_t offset, PageHandle&)> get_page);

  // Unmaps and releases the pages in a range. Offsets that have no page are
  // skipped.
  void Unmap(size_t offset, size_t bytes);

  // Returns the page at `offset`. Requires that a page is mapped there.
  PageHandle PageAt(size_t offset) const;

 private:
  AddressRange(Context& context, CUdeviceptr base, size_t size,
               size_t page_size)
      : context_(context), base_(base), size_(size), page_size_(page_size) {}

  // Maps `page` at `offset`, without granting access to it yet. Releases the
  // page if that fails.
  absl::Status MapPage(size_t offset, PageHandle page);

  Context& context_;
  const CUdeviceptr base_;
  const size_t size_;
  const size_t page_size_;
  mutable Mutex mutex_;  // Never held during a call to the driver.
  // The mapped pages, by offset.
  std::map<size_t, PageHandle> pages_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tandem::cuda

#endif  // TANDEM_CORE_CUDA_MEMORY_ADDRESS_RANGE_H_
