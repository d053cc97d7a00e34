#include "tandem/core/storage.h"

#include <cstdlib>
#include <memory>

#include "tandem/core/async/user_code.h"
#include "tandem/core/status.h"

namespace tandem {
namespace {

// An owner that cannot order reuse by itself, and so stays whole until the
// streams that use it have passed.
class KeptUntilUnused : public internal::StorageOwner {
 protected:
  virtual void Release() = 0;

 private:
  void Destroy() final {
    if (!HasUses()) return Release();
    // Each use holds a reference until it ends; the last comes back here.
    const auto self = Ref<KeptUntilUnused>::Adopt(this);
    ConsumeUses([&](const Stream& stream) {
      stream.Record().OnReady([self](const absl::Status&) {});
    });
  }
};

// It lies at the start of the block that it owns, which spares a second call to
// the heap.
class HeapOwner final : public KeptUntilUnused {
 private:
  void Release() override {
    this->~HeapOwner();
    std::free(this);
  }
};

class ForeignOwner final : public KeptUntilUnused {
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

absl::StatusOr<Storage> AllocateFromHeap(size_t bytes) {
  // Aligned by hand, since posix_memalign skips the heap's fast paths.
  constexpr size_t kAlignment = 64;
  constexpr size_t kExtra = sizeof(HeapOwner) + kAlignment - 8;
  void* const block =
      bytes <= PTRDIFF_MAX - kExtra ? std::malloc(bytes + kExtra) : nullptr;
  if (block == nullptr) {
    return ResourceExhausted(
        "out of memory: cannot allocate %d bytes from the heap", bytes);
  }
  auto* const owner = new (block) HeapOwner;
  void* data = owner + 1;
  size_t room = bytes + kAlignment - 8;
  std::align(kAlignment, bytes, data, room);
  return Storage(bytes > 0 ? data : nullptr, bytes,
                 Ref<HeapOwner>::Adopt(owner));
}

}  // namespace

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
