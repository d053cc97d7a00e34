#include "tandem/core/storage.h"

#include <cstdlib>
#include <memory>

#include "tandem/core/status.h"
#include "tandem/core/user_code.h"

namespace tandem {
namespace {

// An owner that cannot order reuse by itself, and so stays whole until the
// streams that use it have passed.
class KeptUntilUnused : public StorageOwner {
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

class HeapOwner final : public KeptUntilUnused {
 public:
  explicit HeapOwner(void* data) : data_(data) {}

 private:
  void Release() override {
    std::free(data_);
    delete this;
  }

  void* data_;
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
  constexpr size_t kAlignment = 64;
  void* data = nullptr;
  if (bytes > 0 && posix_memalign(&data, kAlignment, bytes) != 0) {
    return ResourceExhausted(
        "out of memory: cannot allocate %d bytes from the heap", bytes);
  }
  return Storage(data, bytes, MakeRef<HeapOwner>(data));
}

}  // namespace

void StorageOwner::RecordUse(const Stream& stream) {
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

void StorageOwner::ConsumeUses(absl::FunctionRef<void(const Stream&)> visit) {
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
