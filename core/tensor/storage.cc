// Implements core/storage.h, with the owners behind the default allocator and
// Storage::Wrap.

#include "tandem/core/storage.h"

#include <cstdlib>
#include <memory>

#include "tandem/core/async/user_code.h"
#include "tandem/core/os/limits.h"
#include "tandem/core/status.h"

namespace tandem {
namespace {

// An owner that delays releasing its bytes until every stream that uses them
// has passed. Unlike a caching allocator, it has no way to make the next user
// of the bytes wait for those streams.
class DeferredReleaseOwner : public internal::StorageOwner {
 protected:
  // Frees the bytes and this object.
  virtual void Release() = 0;

 private:
  void Destroy() final {
    if (!HasUses()) return Release();
    // Take a new reference, and give a copy to a callback on each stream. When
    // the last copy drops, Destroy runs again and finds no uses.
    const auto self = Ref<DeferredReleaseOwner>::Adopt(this);
    ConsumeUses([&](const Stream& stream) {
      stream.Record().OnReady([self](const absl::Status&) {});
    });
  }
};

// Owns a block from malloc. The object lies at the start of that block, which
// spares a second call to malloc.
class HeapOwner final : public DeferredReleaseOwner {
 private:
  void Release() override {
    this->~HeapOwner();
    std::free(this);
  }
};

// Owns memory that was given to Storage::Wrap, and calls the user's deleter.
class ForeignOwner final : public DeferredReleaseOwner {
 public:
  ForeignOwner(Task deleter, const Stream& stream)
      : deleter_(std::move(deleter)) {
    set_stream(stream);
  }

 private:
  void Release() override {
    if (deleter_) internal::RunUserCode(std::move(deleter_));
    delete this;
  }

  Task deleter_;
};

// Checks that the heap has left the headroom of core/os/limits.h, after a block
// of `bytes` was allocated. To stay cheap, it checks only once the calling
// thread has allocated a quarter of the headroom since the last time.
absl::Status CheckHeapHeadroom(size_t bytes) {
  thread_local size_t unchecked_bytes = 0;
  unchecked_bytes += bytes;
  if (unchecked_bytes < kMemoryHeadroomBytes / 4) return absl::OkStatus();
  TANDEM_RETURN_IF_ERROR(CheckMemoryAvailable(0, "a block from the heap"));
  unchecked_bytes = 0;
  return absl::OkStatus();
}

// Implements the default allocator. One block from malloc holds a HeapOwner,
// padding, and then the bytes.
absl::StatusOr<Storage> AllocateFromHeap(size_t bytes) {
  // The bytes are aligned by hand, since posix_memalign skips malloc's fast
  // paths. The owner ends at a multiple of 8, so the padding is at most
  // kAlignment - 8.
  constexpr size_t kAlignment = 64;
  constexpr size_t kExtra = sizeof(HeapOwner) + kAlignment - 8;
  void* const block =
      bytes <= PTRDIFF_MAX - kExtra ? std::malloc(bytes + kExtra) : nullptr;
  if (block == nullptr) {
    return ResourceExhausted(
        "out of memory: cannot allocate %d bytes from the heap%s", bytes,
        DescribeMemoryLimits());
  }
  if (absl::Status status = CheckHeapHeadroom(bytes + kExtra); !status.ok()) {
    std::free(block);
    return status;
  }
  auto* const owner = new (block) HeapOwner;
  void* data = owner + 1;
  size_t room = bytes + kAlignment - 8;
  std::align(kAlignment, bytes, data, room);
  return Storage(bytes > 0 ? data : nullptr, bytes,
                 Ref<HeapOwner>::Adopt(owner));
}

}  // namespace

Allocator internal::StorageOwner::allocator() const { return {}; }

Allocator internal::StorageOwner::allocator_for_results() const { return {}; }

void internal::StorageOwner::RecordUse(const Stream& stream) {
  if (stream.is_cpu() || stream == stream_) return;
  Use* newest = uses_.load(std::memory_order_acquire);
  for (const Use* use = newest; use != nullptr; use = use->next) {
    if (use->stream == stream) return;
  }
  // Two threads may both add a stream; it is then waited for twice.
  auto* use = new Use{stream, newest};
  while (!uses_.compare_exchange_weak(use->next, use)) {
  }
}

void internal::StorageOwner::ConsumeUses(
    absl::FunctionRef<void(const Stream&)> visit) {
  if (!stream_.is_cpu()) visit(std::exchange(stream_, Stream()));
  for (Use* next = uses_.exchange(nullptr); next != nullptr;) {
    const std::unique_ptr<Use> use(std::exchange(next, next->next));
    visit(use->stream);
  }
}

Device Allocator::device() const {
  return impl_ ? impl_->default_stream().device() : Device::Cpu();
}

absl::StatusOr<Storage> Allocator::Allocate(size_t bytes) const {
  return impl_ ? impl_->Allocate(bytes, impl_->default_stream())
               : AllocateFromHeap(bytes);
}

absl::StatusOr<Storage> Allocator::Allocate(size_t bytes,
                                            const Stream& stream) const {
  if (stream.device() != device()) {
    return InvalidArgument(
        "Allocate: the stream is on another device (%s) than the allocator "
        "(%s)",
        stream.device().name(), device().name());
  }
  return impl_ ? impl_->Allocate(bytes, stream) : AllocateFromHeap(bytes);
}

Storage Storage::Wrap(void* data, size_t size,
                      absl::AnyInvocable<void()> deleter,
                      const Stream& stream) {
  return {data, size, MakeRef<ForeignOwner>(std::move(deleter), stream)};
}

}  // namespace tandem
