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

using PageHandle = CUmemGenericAllocationHandle;

// Owns addresses on a GPU, and the pages that are mapped there. Offsets and
// sizes are whole pages. No work may be using a page when it is unmapped.
//
// Thread-safe for calls on different pages.
class AddressRange {
 public:
  static absl::StatusOr<std::unique_ptr<AddressRange>> Reserve(
      Context& context, size_t bytes, size_t page_size);

  AddressRange(const AddressRange&) = delete;
  AddressRange& operator=(const AddressRange&) = delete;
  ~AddressRange();

  std::byte* data() const { return FromDevicePointer(base_); }
  size_t size() const { return size_; }
  size_t page_size() const { return page_size_; }

  // Maps the page that `obtain` gives for each offset, for reading and writing;
  // or fails and changes nothing.
  absl::Status Map(
      size_t offset, size_t bytes,
      absl::FunctionRef<absl::Status(size_t offset, PageHandle&)> obtain);

  // Skips the offsets that have no page.
  void Unmap(size_t offset, size_t bytes);

  // Requires that one is mapped there.
  PageHandle PageAt(size_t offset) const;

 private:
  AddressRange(Context& context, CUdeviceptr base, size_t size,
               size_t page_size)
      : context_(context), base_(base), size_(size), page_size_(page_size) {}

  absl::Status MapPage(size_t offset, PageHandle page);

  Context& context_;
  const CUdeviceptr base_;
  const size_t size_;
  const size_t page_size_;
  mutable Mutex mutex_;  // Never held during a call to the driver.
  std::map<size_t, PageHandle> pages_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tandem::cuda

#endif  // TANDEM_CORE_CUDA_MEMORY_ADDRESS_RANGE_H_
