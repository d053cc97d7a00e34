#include "tandem/c10d/schedule/staging.h"

#include <algorithm>

#include "tandem/allocator/caching_allocator.h"
#include "tandem/core/status.h"

namespace tandem::c10d {

absl::StatusOr<Staging::Route> Staging::RouteFor(const Storage& storage) {
  if (BackendCanAccess(storage)) return backend_route_;
  const Device device = storage.stream().device();
  if (!backend_route_.stream.is_cpu()) {
    return Unimplemented(
        "a tensor is on %s, and the backend takes only those on %s",
        device.name(), backend_route_.stream.device().name());
  }
  const MutexLock lock(mutex_);
  if (!by_gpu_.contains(device.index())) {
    TANDEM_ASSIGN_OR_RETURN(const Allocator pinned,
                            allocator::CachingAllocator::Create(
                                device, {.memory = MemoryKind::kPinned}));
    TANDEM_ASSIGN_OR_RETURN(const Stream stream, device.NewStream());
    by_gpu_[device.index()] = {pinned, stream};
  }
  return by_gpu_[device.index()];
}

absl::StatusOr<Bytes> Buffers::Pack(absl::Span<const Tensor> tensors,
                                    bool reads, bool writes, Staging& staging) {
  const size_t first = copies_.size();
  size_t bytes = 0;
  std::optional<Allocator> memory;
  for (const Tensor& tensor : tensors) {
    if (tensor.numel() == 0) continue;
    TANDEM_ASSIGN_OR_RETURN(const Staging::Route route,
                            staging.RouteFor(tensor.storage()));
    // If any tensor is copied by a device's stream, the buffer must be memory
    // that suits that device.
    if (!memory || !route.stream.is_cpu()) memory = route.memory;
    if (__builtin_add_overflow(bytes, tensor.nbytes(), &bytes)) {
      bytes = SIZE_MAX;  // Makes the allocation fail.
    }
    copies_.push_back({tensor, Tensor(), route.stream, reads, writes});
  }
  if (!memory) return Bytes();

  const absl::StatusOr<Storage> packed_storage =
      memory->Allocate(bytes, staging.backend_stream());
  TANDEM_RETURN_IF_ERROR(
      Annotate(packed_storage.status(), "cannot pack the tensors"));
  size_t offset = 0;
  for (PackedCopy& copy : absl::MakeSpan(copies_).subspan(first)) {
    TANDEM_ASSIGN_OR_RETURN(
        copy.packed, Tensor::View(*packed_storage, copy.original.shape(), {},
                                  offset, copy.original.dtype()));
    offset += copy.original.nbytes();
  }
  return Bytes(static_cast<std::byte*>(packed_storage->data()), bytes);
}

Future<> Buffers::Copy(bool copies_in) const {
  std::vector<Future<>> ends;
  const Stream* last_stream = nullptr;
  for (const PackedCopy& copy : copies_) {
    if (!(copies_in ? copy.reads : copy.writes)) continue;
    Future<> end = copies_in ? copy.packed.CopyFrom(copy.original, copy.stream)
                             : copy.original.CopyFrom(copy.packed, copy.stream);
    // A stream runs its copies in order, so waiting for the later one is
    // enough.
    if (last_stream != nullptr && *last_stream == copy.stream &&
        !ends.back().HasFailed()) {
      ends.pop_back();
    }
    ends.push_back(std::move(end));
    last_stream = &copy.stream;
  }
  return ends.size() == 1 ? ends[0] : JoinAll(ends);
}

}  // namespace tandem::c10d
