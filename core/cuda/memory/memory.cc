#include "tandem/core/cuda/memory/memory.h"

#include <cstdint>
#include <utility>

#include "tandem/core/cuda/memory/address_range.h"
#include "tandem/core/os/fd.h"
#include "tandem/core/os/memory.h"
#include "tandem/core/status.h"

namespace tandem::cuda {
namespace {

// Pages are shared between processes as file descriptors.
constexpr auto kFdHandleType = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

// Returns the properties with which to create a page on the GPU of `context`.
CUmemAllocationProp PageProperties(const Context& context, bool shareable) {
  CUmemAllocationProp properties = {};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  properties.location.id = context.index();
  if (shareable) properties.requestedHandleTypes = kFdHandleType;
  return properties;
}

bool HasAttribute(const Context& context, CUdevice_attribute attribute) {
  int value = 0;
  context.Call(&Driver::cuDeviceGetAttribute, &value, attribute,
               context.device());
  return value != 0;
}

// Fails if the driver says that the GPU has less than `bytes` free. Success
// promises nothing, since another process may take the memory at any time.
absl::Status CheckFreeMemory(const Context& context, size_t bytes) {
  size_t free_bytes = 0;
  size_t total_bytes = 0;
  const CUresult result =
      context.Call(&Driver::cuMemGetInfo, &free_bytes, &total_bytes);
  // An integrated GPU shares the host's memory, and may get more than is free.
  if (result != CUDA_SUCCESS || bytes <= free_bytes ||
      HasAttribute(context, CU_DEVICE_ATTRIBUTE_INTEGRATED)) {
    return absl::OkStatus();
  }
  return ResourceExhausted(
      "%s has %d bytes free, and %d are needed (CUDA_ERROR_OUT_OF_MEMORY)",
      context.name(), free_bytes, bytes);
}

// Maps pages into one range of addresses on demand, with CUDA's virtual memory
// management. Each page is an allocation of its own, since the driver can
// release or share only a whole allocation.
class VirtualBacking final : public PagedBacking {
 public:
  VirtualBacking(Context& context, std::unique_ptr<AddressRange> range,
                 bool shareable)
      : context_(context), range_(std::move(range)), shareable_(shareable) {}

  Layout layout() const override {
    return {range_->data(), range_->size(), range_->page_size()};
  }

  absl::Status Commit(size_t offset, size_t bytes) override {
    // Ask first. Otherwise a request that cannot fit would take all the free
    // memory, a page at a time, and starve other users of the GPU meanwhile.
    if (bytes > range_->page_size()) {
      TANDEM_RETURN_IF_ERROR(CheckFreeMemory(context_, bytes));
    }
    const CUmemAllocationProp properties = PageProperties(context_, shareable_);
    return range_->Map(offset, bytes, [&](size_t /*offset*/, PageHandle& page) {
      return TANDEM_CUDA_CALL(context_, cuMemCreate, &page, range_->page_size(),
                              &properties, 0);
    });
  }

  void Release(size_t offset, size_t bytes) override {
    range_->Unmap(offset, bytes);
  }

  size_t share_unit() const override {
    return shareable_ ? range_->page_size() : 0;
  }

  // Shares one page, since each page has a descriptor of its own.
  absl::Status Share(
      const std::byte* data, size_t /*bytes*/,
      absl::FunctionRef<absl::Status(const SharedPiece&)> send) override {
    int fd = -1;
    TANDEM_RETURN_IF_ERROR(TANDEM_CUDA_CALL(
        context_, cuMemExportToShareableHandle, &fd,
        range_->PageAt(data - range_->data()), kFdHandleType, 0));
    const Fd page(fd);
    return send({page.get(), 0, range_->page_size()});
  }

 private:
  Context& context_;
  const std::unique_ptr<AddressRange> range_;
  const bool shareable_;
};

// Takes segments from cuMemAlloc, the driver's cudaMalloc.
class MemAllocBacking final : public SegmentBacking {
 public:
  explicit MemAllocBacking(Context& context) : context_(context) {}

  absl::StatusOr<std::byte*> Allocate(size_t bytes) override {
    CUdeviceptr address = 0;
    TANDEM_RETURN_IF_ERROR(
        TANDEM_CUDA_CALL(context_, cuMemAlloc, &address, bytes));
    return FromDevicePointer(address);
  }

  void Free(std::byte* data, size_t /*bytes*/) override {
    context_.Call(&Driver::cuMemFree, ToDevicePointer(data));
  }

 private:
  Context& context_;
};

// Takes pinned host memory from cuMemHostAlloc. It supplies segments instead of
// pages because one copy may not span two pinned allocations.
class PinnedBacking final : public SegmentBacking {
 public:
  explicit PinnedBacking(Context& context) : context_(context) {}

  absl::StatusOr<std::byte*> Allocate(size_t bytes) override {
    void* data = nullptr;
    TANDEM_RETURN_IF_ERROR(TANDEM_CUDA_CALL(context_, cuMemHostAlloc, &data,
                                            bytes, CU_MEMHOSTALLOC_PORTABLE));
    return static_cast<std::byte*>(data);
  }

  void Free(std::byte* data, size_t /*bytes*/) override {
    context_.Call(&Driver::cuMemFreeHost, data);
  }

 private:
  Context& context_;
};

// Creates the backing for each MemoryKind, and maps blocks that other processes
// have shared.
class GpuMemory final : public internal::DeviceMemory {
 public:
  explicit GpuMemory(Context& context) : context_(context) {
    context_.Call(&Driver::cuDeviceTotalMem, &total_bytes_, context_.device());
  }

  size_t total_bytes() const override { return total_bytes_; }
  size_t alignment() const override { return 256; }  // As cudaMalloc's.

  absl::StatusOr<std::shared_ptr<Backing>> NewBacking(
      MemoryKind kind, size_t capacity) override {
    if (kind == MemoryKind::kPinned) {
      return std::make_shared<PinnedBacking>(context_);
    }
    const bool shareable = kind == MemoryKind::kShareable;
    if (kind == MemoryKind::kSegments || (!shareable && !HasVirtualMemory())) {
      return std::make_shared<MemAllocBacking>(context_);
    }
    TANDEM_ASSIGN_OR_RETURN(auto range, Reserve(capacity, shareable));
    return std::make_shared<VirtualBacking>(context_, std::move(range),
                                            shareable);
  }

  absl::StatusOr<std::shared_ptr<std::byte>> MapShared(
      size_t bytes, FetchPiece fetch) override {
    TANDEM_ASSIGN_OR_RETURN(const std::shared_ptr<AddressRange> range,
                            Reserve(bytes, /*shareable=*/true));
    const auto import = [&](size_t offset, PageHandle& page) -> absl::Status {
      TANDEM_ASSIGN_OR_RETURN(const SharedPiece piece, fetch(offset));
      if (piece.offset != 0 || piece.bytes != range->page_size()) {
        return FailedPrecondition(
            "the block has pages of %d bytes, and %s has pages of %d",
            piece.bytes, context_.name(), range->page_size());
      }
      // NOLINTNEXTLINE(performance-no-int-to-ptr): the driver wants it so.
      void* const fd = reinterpret_cast<void*>(intptr_t{piece.fd});
      return TANDEM_CUDA_CALL(context_, cuMemImportFromShareableHandle, &page,
                              fd, kFdHandleType);
    };
    TANDEM_RETURN_IF_ERROR(range->Map(0, range->size(), import));
    // The result points to the bytes but owns the range, which unmaps them.
    return std::shared_ptr<std::byte>(range, range->data());
  }

 private:
  bool HasVirtualMemory() const {
    return HasAttribute(
        context_, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED);
  }

  // Reserves addresses for at least `bytes`, in pages of the smallest size that
  // the GPU allows. Fails if `shareable` is set and the GPU cannot share pages.
  absl::StatusOr<std::unique_ptr<AddressRange>> Reserve(size_t bytes,
                                                        bool shareable) const {
    if (shareable &&
        !(HasVirtualMemory() &&
          HasAttribute(
              context_,
              CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED))) {
      return Unimplemented(
          "%s cannot share memory: it lacks virtual memory management with "
          "file descriptors",
          context_.name());
    }
    const CUmemAllocationProp properties = PageProperties(context_, shareable);
    size_t page_size = 0;
    TANDEM_RETURN_IF_ERROR(
        TANDEM_CUDA_CALL(context_, cuMemGetAllocationGranularity, &page_size,
                         &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM));
    return AddressRange::Reserve(context_, RoundUp(bytes, page_size),
                                 page_size);
  }

  Context& context_;
  size_t total_bytes_ = 0;
};

}  // namespace

std::unique_ptr<internal::DeviceMemory> NewGpuMemory(Context& context) {
  return std::make_unique<GpuMemory>(context);
}

}  // namespace tandem::cuda
