// Allocating, mapping, sharing and copying memory.
//
// Device addresses are reserved in the host's address space with no access. The
// bytes behind them are mapped somewhere else, where only copies find them.

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "tests/cuda_double/machine.h"

// NOLINTBEGIN(performance-no-int-to-ptr, google-runtime-int)
namespace tandem::cuda_double {
namespace {

// Memory of a GPU. It ends with its last handle and mapping.
struct Physical {
  Physical(CUcontext owner, size_t size, int file)
      : context(owner), bytes(size), fd(file) {
    const int flags = fd < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED;
    data = static_cast<std::byte*>(
        mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, fd, 0));
    if (context != nullptr) context->used_bytes += bytes;
  }
  Physical(const Physical&) = delete;
  Physical& operator=(const Physical&) = delete;
  ~Physical() {
    munmap(data, bytes);
    if (fd >= 0) close(fd);
    if (context != nullptr) context->used_bytes -= bytes;
  }

  CUcontext context;  // Null if it was imported.
  size_t bytes;
  int fd;  // Negative if it cannot be exported.
  std::byte* data;
};

enum class Kind { kReserved, kAllocated, kPinned };

struct Range {
  size_t bytes;
  Kind kind;
};

struct Mapped {
  size_t bytes;
  std::shared_ptr<Physical> memory;
  bool accessible;
};

struct Memory {
  std::map<CUdeviceptr, Range> ranges;
  std::map<CUdeviceptr, Mapped> mappings;
  std::map<CUmemGenericAllocationHandle, std::shared_ptr<Physical>> handles;
  CUmemGenericAllocationHandle last_handle = 0;
};

// Guarded by the machine's mutex.
Memory& State() {
  static Memory& memory = *new Memory;
  return memory;
}

// The entry that contains `address`, or null.
template <typename Entry>
std::pair<const CUdeviceptr, Entry>* Find(std::map<CUdeviceptr, Entry>& entries,
                                          CUdeviceptr address) {
  auto next = entries.upper_bound(address);
  if (next == entries.begin()) return nullptr;
  --next;
  return address - next->first < next->second.bytes ? &*next : nullptr;
}

CUmemGenericAllocationHandle NewHandle(std::shared_ptr<Physical> memory) {
  State().handles[++State().last_handle] = std::move(memory);
  return State().last_handle;
}

std::shared_ptr<Physical> MemoryOf(CUmemGenericAllocationHandle handle) {
  if (!State().handles.contains(handle)) BrokenRule("a dead handle was used");
  return State().handles[handle];
}

CUresult AddRange(CUdeviceptr* address, size_t bytes, Kind kind) {
  const int access = kind == Kind::kPinned ? PROT_READ | PROT_WRITE : PROT_NONE;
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

void RequireUnused(const Machine& machine, Span freed) {
  for (CUstream stream : machine.busy_streams) {
    for (const Work& work : stream->queue) {
      for (const Span& span : work.touches) {
        if (span.address < freed.address + freed.bytes &&
            freed.address < span.address + span.bytes) {
          BrokenRule("memory was freed while queued work still uses it");
        }
      }
    }
  }
}

CUresult Free(CUdeviceptr address, Kind kind) {
  Call call;
  TANDEM_DOUBLE_TRY(call.CheckUnsafe());
  const auto range = State().ranges.find(address);
  if (range == State().ranges.end() || range->second.kind != kind) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  RequireUnused(call.machine, {address, range->second.bytes});
  std::vector<CUevent_st> ends;
  ends.reserve(call.machine.busy_streams.size());
  for (CUstream stream : call.machine.busy_streams) {
    ends.push_back({stream->context, stream, stream->queued});
  }
  TANDEM_DOUBLE_TRY(call.Await(
      [&] { return std::ranges::all_of(ends, &CUevent_st::has_passed); }));
  State().mappings.erase(address);
  RemoveRange(address);
  return CUDA_SUCCESS;
}

// Where the byte at `address` is, and how many of the next `bytes` follow it.
// Null if the GPU would fault.
std::byte* Locate(CUdeviceptr address, size_t& bytes) {
  const auto* range = Find(State().ranges, address);
  if (range == nullptr || range->second.kind == Kind::kPinned) {
    return reinterpret_cast<std::byte*>(address);
  }
  const auto* mapping = Find(State().mappings, address);
  if (mapping == nullptr || !mapping->second.accessible) return nullptr;
  const size_t offset = address - mapping->first;
  bytes = std::min(bytes, mapping->second.bytes - offset);
  return mapping->second.memory->data + offset;
}

bool IsPageable(CUdeviceptr address) {
  return Find(State().ranges, address) == nullptr;
}

bool IsWithinOneRange(Span span) {
  const auto* range = Find(State().ranges, span.address);
  return range == nullptr ||
         span.bytes <= range->first + range->second.bytes - span.address;
}

// Copies from `from`; or if that is zero, fills with `value`.
CUresult Write(CUdeviceptr to, CUdeviceptr from, int value, size_t bytes) {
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
  const Call call;
  TANDEM_DOUBLE_TRY(call.Check());
  *free_bytes = kMemoryBytes - call.context()->used_bytes;
  *total_bytes = kMemoryBytes;
  return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  const Call call;
  TANDEM_DOUBLE_TRY(call.CheckUnsafe());
  if (bytes == 0) return CUDA_ERROR_INVALID_VALUE;
  if (bytes > kMemoryBytes - call.context()->used_bytes) {
    return CUDA_ERROR_OUT_OF_MEMORY;
  }
  TANDEM_DOUBLE_TRY(AddRange(address, bytes, Kind::kAllocated));
  State().mappings[*address] = {
      bytes, std::make_shared<Physical>(call.context(), bytes, -1), true};
  return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) {
  return Free(address, Kind::kAllocated);
}

CUresult cuMemHostAlloc(void** data, size_t bytes, unsigned /*flags*/) {
  const Call call;
  TANDEM_DOUBLE_TRY(call.CheckUnsafe());
  CUdeviceptr address = 0;
  TANDEM_DOUBLE_TRY(AddRange(&address, bytes, Kind::kPinned));
  *data = reinterpret_cast<void*>(address);
  return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void* data) {
  return Free(reinterpret_cast<CUdeviceptr>(data), Kind::kPinned);
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr* address, void* data,
                                   unsigned /*flags*/) {
  const Call call;
  TANDEM_DOUBLE_TRY(call.Check());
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
  const Call call;
  TANDEM_DOUBLE_TRY(call.Check());
  if (bytes == 0 || bytes % kPageSize != 0) return CUDA_ERROR_INVALID_VALUE;
  return AddRange(address, bytes, Kind::kReserved);
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t bytes) {
  const Call call;
  TANDEM_DOUBLE_TRY(call.Check());
  if (!State().ranges.contains(address) ||
      State().ranges[address].bytes != bytes ||
      State().mappings.lower_bound(address) !=
          State().mappings.lower_bound(address + bytes)) {
    BrokenRule("only a whole reservation with no mapping can be freed");
  }
  RemoveRange(address);
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t bytes,
                     const CUmemAllocationProp* properties,
                     unsigned long long /*flags*/) {
  const Call call;
  TANDEM_DOUBLE_TRY(call.CheckUnsafe());
  if (properties->location.id != 0) return CUDA_ERROR_NOT_SUPPORTED;
  if (bytes == 0 || bytes % kPageSize != 0 ||
      properties->type != CU_MEM_ALLOCATION_TYPE_PINNED ||
      properties->location.type != CU_MEM_LOCATION_TYPE_DEVICE) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  CUcontext context = call.machine.contexts.data();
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
  *handle = NewHandle(std::make_shared<Physical>(context, bytes, fd));
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  const Call call;
  TANDEM_DOUBLE_TRY(call.CheckUnsafe());
  MemoryOf(handle);
  State().handles.erase(handle);
  return CUDA_SUCCESS;
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle* handle,
                                     void* address) {
  const Call call;
  const auto* mapping =
      Find(State().mappings, reinterpret_cast<CUdeviceptr>(address));
  if (mapping == nullptr) return CUDA_ERROR_INVALID_VALUE;
  *handle = NewHandle(mapping->second.memory);
  return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, size_t bytes, size_t offset,
                  CUmemGenericAllocationHandle handle,
                  unsigned long long /*flags*/) {
  const Call call;
  TANDEM_DOUBLE_TRY(call.CheckUnsafe());
  std::shared_ptr<Physical> memory = MemoryOf(handle);
  if (offset != 0 || bytes != memory->bytes || address % kPageSize != 0 ||
      IsPageable(address) || !IsWithinOneRange({address, bytes}) ||
      Find(State().mappings, address) != nullptr) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  State().mappings[address] = {bytes, std::move(memory), false};
  return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t bytes,
                        const CUmemAccessDesc* access, size_t /*count*/) {
  const Call call;
  TANDEM_DOUBLE_TRY(call.CheckUnsafe());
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
  const Call call;
  TANDEM_DOUBLE_TRY(call.CheckUnsafe());
  const auto mapping = State().mappings.find(address);
  if (mapping == State().mappings.end() || mapping->second.bytes != bytes) {
    BrokenRule("only a whole mapping can be unmapped");
  }
  RequireUnused(call.machine, {address, bytes});
  State().mappings.erase(mapping);
  return CUDA_SUCCESS;
}

CUresult cuMemExportToShareableHandle(void* fd,
                                      CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType /*type*/,
                                      unsigned long long /*flags*/) {
  const Call call;
  TANDEM_DOUBLE_TRY(call.Check());
  const int copy = fcntl(MemoryOf(handle)->fd, F_DUPFD_CLOEXEC, 0);
  *static_cast<int*>(fd) = copy;
  return copy < 0 ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle,
                                        void* shared,
                                        CUmemAllocationHandleType /*type*/) {
  const Call call;
  TANDEM_DOUBLE_TRY(call.CheckUnsafe());
  const int fd = fcntl(static_cast<int>(reinterpret_cast<intptr_t>(shared)),
                       F_DUPFD_CLOEXEC, 0);
  struct stat facts = {};
  if (fstat(fd, &facts) != 0) return CUDA_ERROR_INVALID_VALUE;
  *handle = NewHandle(std::make_shared<Physical>(nullptr, facts.st_size, fd));
  return CUDA_SUCCESS;
}

CUresult cuMemcpy2DAsync(const CUDA_MEMCPY2D* request, CUstream stream) {
  Call call;
  TANDEM_DOUBLE_TRY(call.Check());
  stream = call.Resolve(stream);
  const CUDA_MEMCPY2D copy = *request;
  const size_t width = copy.WidthInBytes;
  const Span to = {copy.dstDevice, (copy.Height - 1) * copy.dstPitch + width};
  const Span from = {copy.srcDevice, (copy.Height - 1) * copy.srcPitch + width};
  if (to.address == 0 || from.address == 0 || !IsWithinOneRange(to) ||
      !IsWithinOneRange(from) ||
      width > std::min(copy.dstPitch, copy.srcPitch)) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  const auto run = [=] {
    for (size_t row = 0; row < copy.Height; ++row) {
      TANDEM_DOUBLE_TRY(Write(to.address + row * copy.dstPitch,
                              from.address + row * copy.srcPitch, 0, width));
    }
    return CUDA_SUCCESS;
  };
  TANDEM_DOUBLE_TRY(call.Enqueue(stream, {.run = run, .touches = {to, from}}));
  if (!IsPageable(to.address) && !IsPageable(from.address)) return CUDA_SUCCESS;
  return call.Await(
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
  const Call call;
  TANDEM_DOUBLE_TRY(call.Check());
  if (IsPageable(to) || !IsWithinOneRange({to, bytes})) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  return call.Enqueue(call.Resolve(stream),
                      {.run = [=] { return Write(to, 0, value, bytes); },
                       .touches = {{to, bytes}}});
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

}  // namespace tandem::cuda_double
// NOLINTEND(performance-no-int-to-ptr, google-runtime-int)
