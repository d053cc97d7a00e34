// The CUDA double's driver functions for allocating, mapping, sharing and
// copying memory. simulator.h describes the double.
//
// Device addresses are reserved in the host's address space with no access, so
// host code that touches them crashes. The bytes behind them are mapped at
// other addresses, to which only copies, fills and kernels translate. Pinned
// memory is ordinary host memory, and any address outside the known ranges is
// pageable.

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "tests/cuda_double/simulator.h"

// NOLINTBEGIN(performance-no-int-to-ptr, google-runtime-int)
namespace tandem::cuda_double {
namespace {

// The bytes of one allocation on a GPU. Handles and mappings share ownership of
// them. Memory that can be exported is in a memfd.
struct PhysicalMemory {
  PhysicalMemory(CUcontext owner, size_t size, int file)
      : context(owner), bytes(size), fd(file) {
    const int flags = fd < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED;
    data = static_cast<std::byte*>(
        mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, fd, 0));
    if (context == nullptr) return;
    context->used_bytes += bytes;
    context->peak_bytes = std::max(context->peak_bytes, context->used_bytes);
  }
  PhysicalMemory(const PhysicalMemory&) = delete;
  PhysicalMemory& operator=(const PhysicalMemory&) = delete;
  ~PhysicalMemory() {
    munmap(data, bytes);
    if (fd >= 0) close(fd);
    if (context != nullptr) context->used_bytes -= bytes;
  }

  CUcontext context;  // Whose memory it counts against; null if imported.
  size_t bytes;
  int fd;  // Negative if it cannot be exported.
  std::byte* data;
};

// Which call made a range: cuMemAddressReserve, cuMemAlloc or cuMemHostAlloc.
enum class RangeKind { kReserved, kAllocated, kPinned };

// A range of addresses that the driver has handed out.
struct Range {
  size_t bytes;
  RangeKind kind;
};

// Physical memory that is mapped at a device address.
struct Mapping {
  size_t bytes;
  std::shared_ptr<PhysicalMemory> memory;
  bool accessible;  // After cuMemMap, false until cuMemSetAccess.
};

// All the memory of both GPUs. Ranges and mappings are keyed by their start.
struct MemoryState {
  std::map<CUdeviceptr, Range> ranges;
  std::map<CUdeviceptr, Mapping> mappings;
  std::map<CUmemGenericAllocationHandle, std::shared_ptr<PhysicalMemory>>
      handles;
  CUmemGenericAllocationHandle last_handle = 0;
  // See TandemDoubleReportAllMemoryFree.
  bool reports_all_free = false;
};

// Returns the one MemoryState, which the simulator's mutex guards.
MemoryState& State() {
  static MemoryState& memory = *new MemoryState;
  return memory;
}

// Returns the range or mapping that contains `address`, or null.
template <typename Entry>
std::pair<const CUdeviceptr, Entry>* FindContaining(
    std::map<CUdeviceptr, Entry>& entries, CUdeviceptr address) {
  auto next = entries.upper_bound(address);
  if (next == entries.begin()) return nullptr;
  --next;
  return address - next->first < next->second.bytes ? &*next : nullptr;
}

CUmemGenericAllocationHandle NewHandle(std::shared_ptr<PhysicalMemory> memory) {
  State().handles[++State().last_handle] = std::move(memory);
  return State().last_handle;
}

// Returns the memory behind `handle`. Aborts if the handle has been released.
std::shared_ptr<PhysicalMemory> MemoryOf(CUmemGenericAllocationHandle handle) {
  if (!State().handles.contains(handle)) {
    AbortOnMisuse("a dead handle was used");
  }
  return State().handles[handle];
}

// Maps and records a new range that is aligned to kPageSize, and stores its
// start in `address`. The host can access it only if it is pinned.
CUresult AddRange(CUdeviceptr* address, size_t bytes, RangeKind kind) {
  const int access =
      kind == RangeKind::kPinned ? PROT_READ | PROT_WRITE : PROT_NONE;
  void* start = mmap(nullptr, bytes + kPageSize, access,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) return CUDA_ERROR_OUT_OF_MEMORY;
  const auto first = reinterpret_cast<CUdeviceptr>(start);
  *address = (first + kPageSize) / kPageSize * kPageSize;
  munmap(start, *address - first);
  munmap(reinterpret_cast<void*>(*address + bytes),
         first + kPageSize - *address);
  State().ranges[*address] = {bytes, kind};
  return CUDA_SUCCESS;
}

void RemoveRange(CUdeviceptr address) {
  munmap(reinterpret_cast<void*>(address), State().ranges[address].bytes);
  State().ranges.erase(address);
}

// Aborts if any queued work accesses memory in `freed`.
void AbortIfInUse(const Simulator& simulator, MemoryRange freed) {
  for (CUstream stream : simulator.busy_streams) {
    for (const Work& work : stream->queue) {
      for (const MemoryRange& span : work.accessed_ranges) {
        if (span.address < freed.address + freed.bytes &&
            freed.address < span.address + span.bytes) {
          AbortOnMisuse("memory was freed while queued work still uses it");
        }
      }
    }
  }
}

// Implements cuMemFree and cuMemFreeHost.
CUresult Free(CUdeviceptr address, RangeKind kind) {
  ApiCall call;
  TANDEM_DOUBLE_RETURN_IF_ERROR(call.CheckUnsafeInCapture());
  const auto range = State().ranges.find(address);
  if (range == State().ranges.end() || range->second.kind != kind) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  AbortIfInUse(call.simulator, {address, range->second.bytes});
  TANDEM_DOUBLE_RETURN_IF_ERROR(call.WaitForDevice());
  State().mappings.erase(address);
  RemoveRange(address);
  return CUDA_SUCCESS;
}

// Returns the host's pointer to the byte at `address`, or null if the GPU would
// fault there. Lowers `bytes` if fewer than that are contiguous from there.
std::byte* Locate(CUdeviceptr address, size_t& bytes) {
  const auto* range = FindContaining(State().ranges, address);
  if (range == nullptr || range->second.kind == RangeKind::kPinned) {
    return reinterpret_cast<std::byte*>(address);
  }
  const auto* mapping = FindContaining(State().mappings, address);
  if (mapping == nullptr || !mapping->second.accessible) return nullptr;
  const size_t offset = address - mapping->first;
  bytes = std::min(bytes, mapping->second.bytes - offset);
  return mapping->second.memory->data + offset;
}

// Returns whether `address` is ordinary host memory, unknown to the driver.
bool IsPageable(CUdeviceptr address) {
  return FindContaining(State().ranges, address) == nullptr;
}

// Returns false if `span` starts in a range of the driver and runs past its
// end.
bool IsWithinOneRange(MemoryRange span) {
  const auto* range = FindContaining(State().ranges, span.address);
  return range == nullptr ||
         span.bytes <= range->first + range->second.bytes - span.address;
}

// Copies `bytes` bytes from `from` to `to`. If `from` is zero, fills them with
// `value` instead.
CUresult CopyOrFill(CUdeviceptr to, CUdeviceptr from, int value, size_t bytes) {
  for (size_t done = 0; done < bytes;) {
    size_t step = bytes - done;
    std::byte* target = Locate(to + done, step);
    const std::byte* source = from == 0 ? target : Locate(from + done, step);
    if (target == nullptr || source == nullptr) {
      return CUDA_ERROR_ILLEGAL_ADDRESS;
    }
    if (from == 0) {
      std::memset(target, value, step);
    } else {
      std::memcpy(target, source, step);
    }
    done += step;
  }
  return CUDA_SUCCESS;
}

}  // namespace

std::byte* LocateForKernel(CUdeviceptr address) {
  size_t bytes = 1;
  return IsPageable(address) ? nullptr : Locate(address, bytes);
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

CUresult cuMemGetInfo(size_t* free_bytes, size_t* total_bytes) {
  const ApiCall call;
  TANDEM_DOUBLE_RETURN_IF_ERROR(call.CheckContext());
  *free_bytes = kMemoryBytes;
  if (!State().reports_all_free) *free_bytes -= call.context()->used_bytes;
  *total_bytes = kMemoryBytes;
  return CUDA_SUCCESS;
}

// For tests: sets whether cuMemGetInfo ignores the memory that is in use, as if
// another process took that memory just after each call.
void TandemDoubleReportAllMemoryFree(bool enabled) {
  const ApiCall call;
  State().reports_all_free = enabled;
}

// For tests: returns the most memory that the current context has had in use
// since the previous call.
size_t TandemDoubleTakePeakBytes() {
  const ApiCall call;
  return std::exchange(call.context()->peak_bytes, call.context()->used_bytes);
}

// For tests: returns how many ranges of at least kPageSize are allocated,
// reserved or pinned, as those of an allocator are.
size_t TandemDoubleCountRanges() {
  const ApiCall call;
  return std::ranges::count_if(State().ranges, [](const auto& range) {
    return range.second.bytes >= kPageSize;
  });
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  ApiCall call;
  TANDEM_DOUBLE_RETURN_IF_ERROR(call.CheckUnsafeInCapture());
  TANDEM_DOUBLE_RETURN_IF_ERROR(call.WaitForDevice());
  if (bytes == 0) return CUDA_ERROR_INVALID_VALUE;
  if (bytes > kMemoryBytes - call.context()->used_bytes) {
    return CUDA_ERROR_OUT_OF_MEMORY;
  }
  TANDEM_DOUBLE_RETURN_IF_ERROR(
      AddRange(address, bytes, RangeKind::kAllocated));
  State().mappings[*address] = {
      bytes, std::make_shared<PhysicalMemory>(call.context(), bytes, -1), true};
  return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) {
  return Free(address, RangeKind::kAllocated);
}

CUresult cuMemHostAlloc(void** data, size_t bytes, unsigned /*flags*/) {
  ApiCall call;
  TANDEM_DOUBLE_RETURN_IF_ERROR(call.CheckUnsafeInCapture());
  TANDEM_DOUBLE_RETURN_IF_ERROR(call.WaitForDevice());
  CUdeviceptr address = 0;
  TANDEM_DOUBLE_RETURN_IF_ERROR(AddRange(&address, bytes, RangeKind::kPinned));
  *data = reinterpret_cast<void*>(address);
  return CUDA_SUCCESS;
}

// For the NCCL double: returns pinned memory without waiting for the device. It
// stands in for the buffers that the real NCCL allocates when it connects.
void* TandemDoubleAllocatePinned(size_t bytes) {
  const ApiCall call;
  CUdeviceptr address = 0;
  AddRange(&address, bytes, RangeKind::kPinned);
  return reinterpret_cast<void*>(address);
}

CUresult cuMemFreeHost(void* data) {
  return Free(reinterpret_cast<CUdeviceptr>(data), RangeKind::kPinned);
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr* address, void* data,
                                   unsigned /*flags*/) {
  const ApiCall call;
  TANDEM_DOUBLE_RETURN_IF_ERROR(call.CheckContext());
  *address = reinterpret_cast<CUdeviceptr>(data);
  return IsPageable(*address) ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

CUresult cuMemGetAllocationGranularity(
    size_t* bytes, const CUmemAllocationProp* properties,
    CUmemAllocationGranularity_flags /*option*/) {
  *bytes = kPageSize;
  return properties->location.id == 0 ? CUDA_SUCCESS : CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuMemAddressReserve(CUdeviceptr* address, size_t bytes,
                             size_t /*alignment*/, CUdeviceptr /*hint*/,
                             unsigned long long /*flags*/) {
  const ApiCall call;
  TANDEM_DOUBLE_RETURN_IF_ERROR(call.CheckContext());
  if (bytes == 0 || bytes % kPageSize != 0) return CUDA_ERROR_INVALID_VALUE;
  return AddRange(address, bytes, RangeKind::kReserved);
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t bytes) {
  const ApiCall call;
  TANDEM_DOUBLE_RETURN_IF_ERROR(call.CheckContext());
  if (!State().ranges.contains(address) ||
      State().ranges[address].bytes != bytes ||
      State().mappings.lower_bound(address) !=
          State().mappings.lower_bound(address + bytes)) {
    AbortOnMisuse("only a whole reservation with no mapping can be freed");
  }
  RemoveRange(address);
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t bytes,
                     const CUmemAllocationProp* properties,
                     unsigned long long /*flags*/) {
  const ApiCall call;
  TANDEM_DOUBLE_RETURN_IF_ERROR(call.CheckUnsafeInCapture());
  if (properties->location.id != 0) return CUDA_ERROR_NOT_SUPPORTED;
  if (bytes == 0 || bytes % kPageSize != 0 ||
      properties->type != CU_MEM_ALLOCATION_TYPE_PINNED ||
      properties->location.type != CU_MEM_LOCATION_TYPE_DEVICE) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  CUcontext context = call.simulator.contexts.data();
  if (bytes > kMemoryBytes - context->used_bytes) {
    return CUDA_ERROR_OUT_OF_MEMORY;
  }
  int fd = -1;
  if (properties->requestedHandleTypes != CU_MEM_HANDLE_TYPE_NONE) {
    fd = memfd_create("cuda-double", MFD_CLOEXEC);
    if (ftruncate(fd, static_cast<off_t>(bytes)) != 0) {
      return CUDA_ERROR_OUT_OF_MEMORY;
    }
  }
  *handle = NewHandle(std::make_shared<PhysicalMemory>(context, bytes, fd));
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  const ApiCall call;
  TANDEM_DOUBLE_RETURN_IF_ERROR(call.CheckUnsafeInCapture());
  MemoryOf(handle);  // Aborts on a second release.
  State().handles.erase(handle);
  return CUDA_SUCCESS;
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle* handle,
                                     void* address) {
  const ApiCall call;
  const auto* mapping =
      FindContaining(State().mappings, reinterpret_cast<CUdeviceptr>(address));
  if (mapping == nullptr) return CUDA_ERROR_INVALID_VALUE;
  *handle = NewHandle(mapping->second.memory);
  return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, size_t bytes, size_t offset,
                  CUmemGenericAllocationHandle handle,
                  unsigned long long /*flags*/) {
  ApiCall call;
  TANDEM_DOUBLE_RETURN_IF_ERROR(call.CheckUnsafeInCapture());
  TANDEM_DOUBLE_RETURN_IF_ERROR(call.WaitForDevice());
  std::shared_ptr<PhysicalMemory> memory = MemoryOf(handle);
  if (offset != 0 || bytes != memory->bytes || address % kPageSize != 0 ||
      IsPageable(address) || !IsWithinOneRange({address, bytes}) ||
      FindContaining(State().mappings, address) != nullptr) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  State().mappings[address] = {bytes, std::move(memory), false};
  return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t bytes,
                        const CUmemAccessDesc* access, size_t /*count*/) {
  ApiCall call;
  TANDEM_DOUBLE_RETURN_IF_ERROR(call.CheckUnsafeInCapture());
  TANDEM_DOUBLE_RETURN_IF_ERROR(call.WaitForDevice());
  for (const CUdeviceptr end = address + bytes; address < end;) {
    const auto mapping = State().mappings.find(address);
    if (mapping == State().mappings.end()) return CUDA_ERROR_INVALID_VALUE;
    mapping->second.accessible =
        access->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    address += mapping->second.bytes;
  }
  return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t bytes) {
  ApiCall call;
  TANDEM_DOUBLE_RETURN_IF_ERROR(call.CheckUnsafeInCapture());
  const auto mapping = State().mappings.find(address);
  if (mapping == State().mappings.end() || mapping->second.bytes != bytes) {
    AbortOnMisuse("only a whole mapping can be unmapped");
  }
  AbortIfInUse(call.simulator, {address, bytes});
  TANDEM_DOUBLE_RETURN_IF_ERROR(call.WaitForDevice());
  State().mappings.erase(mapping);
  return CUDA_SUCCESS;
}

CUresult cuMemExportToShareableHandle(void* fd,
                                      CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType /*type*/,
                                      unsigned long long /*flags*/) {
  const ApiCall call;
  TANDEM_DOUBLE_RETURN_IF_ERROR(call.CheckContext());
  const int copy = fcntl(MemoryOf(handle)->fd, F_DUPFD_CLOEXEC, 0);
  *static_cast<int*>(fd) = copy;
  return copy < 0 ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle,
                                        void* shared,
                                        CUmemAllocationHandleType /*type*/) {
  const ApiCall call;
  TANDEM_DOUBLE_RETURN_IF_ERROR(call.CheckUnsafeInCapture());
  const int fd = fcntl(static_cast<int>(reinterpret_cast<intptr_t>(shared)),
                       F_DUPFD_CLOEXEC, 0);
  struct stat file_info = {};
  if (fstat(fd, &file_info) != 0) return CUDA_ERROR_INVALID_VALUE;
  *handle = NewHandle(
      std::make_shared<PhysicalMemory>(nullptr, file_info.st_size, fd));
  return CUDA_SUCCESS;
}

CUresult cuMemcpy2DAsync(const CUDA_MEMCPY2D* request, CUstream stream) {
  ApiCall call;
  TANDEM_DOUBLE_RETURN_IF_ERROR(call.CheckContext());
  stream = call.Resolve(stream);
  const CUDA_MEMCPY2D copy = *request;
  const size_t width = copy.WidthInBytes;
  const MemoryRange to = {copy.dstDevice,
                          (copy.Height - 1) * copy.dstPitch + width};
  const MemoryRange from = {copy.srcDevice,
                            (copy.Height - 1) * copy.srcPitch + width};
  if (to.address == 0 || from.address == 0 || !IsWithinOneRange(to) ||
      !IsWithinOneRange(from) ||
      width > std::min(copy.dstPitch, copy.srcPitch)) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  const auto run = [=] {
    for (size_t row = 0; row < copy.Height; ++row) {
      TANDEM_DOUBLE_RETURN_IF_ERROR(
          CopyOrFill(to.address + row * copy.dstPitch,
                     from.address + row * copy.srcPitch, 0, width));
    }
    return CUDA_SUCCESS;
  };
  TANDEM_DOUBLE_RETURN_IF_ERROR(
      call.Enqueue(stream, {.run = run, .accessed_ranges = {to, from}}));
  // A copy with pageable memory blocks until the stream has done it.
  if (!IsPageable(to.address) && !IsPageable(from.address)) return CUDA_SUCCESS;
  return call.WaitUntil(
      [&, end = stream->queued] { return stream->finished >= end; });
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes,
                       CUstream stream) {
  const CUDA_MEMCPY2D one_row = {.srcMemoryType = CU_MEMORYTYPE_UNIFIED,
                                 .srcDevice = from,
                                 .srcPitch = bytes,
                                 .dstMemoryType = CU_MEMORYTYPE_UNIFIED,
                                 .dstDevice = to,
                                 .dstPitch = bytes,
                                 .WidthInBytes = bytes,
                                 .Height = 1};
  return cuMemcpy2DAsync(&one_row, stream);
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t bytes,
                         CUstream stream) {
  const ApiCall call;
  TANDEM_DOUBLE_RETURN_IF_ERROR(call.CheckContext());
  if (IsPageable(to) || !IsWithinOneRange({to, bytes})) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  return call.Enqueue(call.Resolve(stream),
                      {.run = [=] { return CopyOrFill(to, 0, value, bytes); },
                       .accessed_ranges = {{to, bytes}}});
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

}  // namespace tandem::cuda_double
// NOLINTEND(performance-no-int-to-ptr, google-runtime-int)
