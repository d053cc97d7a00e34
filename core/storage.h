#ifndef TANDEM_CORE_STORAGE_H_
#define TANDEM_CORE_STORAGE_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "absl/functional/any_invocable.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "tandem/core/device.h"
#include "tandem/core/ref.h"

namespace tandem {

class Storage;

namespace internal {

// What an allocator implements; see Allocator for the contract.
class AllocatorImpl : public RefCounted {
 public:
  const Stream& default_stream() const { return default_stream_; }
  virtual absl::StatusOr<Storage> Allocate(size_t bytes,
                                           const Stream& stream) = 0;

 protected:
  explicit AllocatorImpl(const Device& device)
      : default_stream_(device.default_stream()) {}

 private:
  const Stream default_stream_;
};

// Whoever owns the bytes of a Storage. Its Destroy runs when the last handle
// drops, and must keep the bytes until every stream in ConsumeUses has passed.
class StorageOwner : public RefCounted {
 public:
  // The stream that the bytes were allocated on.
  const Stream& stream() const { return stream_; }

  // The allocator that made them, or null.
  virtual AllocatorImpl* allocator() const { return nullptr; }

  // Thread-safe.
  void RecordUse(const Stream& stream);
  bool HasRecordedUses() const {
    return uses_.load(std::memory_order_acquire) != nullptr;
  }

  // See Storage::version. Changes are not concurrent, or they would race
  // anyway.
  uint32_t version() const { return version_.load(std::memory_order_relaxed); }
  void MarkChanged() {
    version_.store(version() + 1, std::memory_order_relaxed);
  }

 protected:
  void set_stream(const Stream& stream) { stream_ = stream; }

  // Whether any stream with a queue may be using the bytes.
  bool HasUses() const { return !stream_.is_cpu() || HasRecordedUses(); }

  // Visits each such stream and forgets it. For Destroy.
  void ConsumeUses(absl::FunctionRef<void(const Stream&)> visit);

 private:
  struct Use {
    Stream stream;
    Use* next;
  };

  std::atomic<uint32_t> version_ = 0;
  Stream stream_;
  std::atomic<Use*> uses_ = nullptr;
};

}  // namespace internal

// A source of Storage on one device. Blocks may outlive it.
//
// A copyable, thread-safe handle.
class Allocator {
 public:
  // Takes CPU memory from the C library, with no cache of its own.
  Allocator() = default;
  explicit Allocator(Ref<internal::AllocatorImpl> impl)
      : impl_(std::move(impl)) {}

  Device device() const;

  // Returns uninitialised bytes, aligned to at least 64, that are ready for
  // work queued on `stream` from now on. Without a stream, the device's default
  // one is meant.
  absl::StatusOr<Storage> Allocate(size_t bytes) const;
  absl::StatusOr<Storage> Allocate(size_t bytes, const Stream& stream) const;

  bool operator==(const Allocator&) const = default;

 protected:
  internal::AllocatorImpl* impl() const { return impl_.get(); }

 private:
  Ref<internal::AllocatorImpl> impl_;
};

// Bytes, and whoever owns them. They go back to the owner when the last handle
// has dropped and every stream recorded here has passed that moment.
//
// A copyable, thread-safe handle; it does not synchronise access to the bytes.
class Storage {
 public:
  // No bytes.
  Storage() = default;

  // For allocators. A null `owner` means that the bytes are borrowed.
  Storage(void* data, size_t size, Ref<internal::StorageOwner> owner)
      : data_(data), size_(size), owner_(std::move(owner)) {}

  // CPU memory that the caller keeps alive until all work on it has ended.
  static Storage Borrow(void* data, size_t size) {
    return {data, size, nullptr};
  }
  static Storage Borrow(const void* data, size_t size) {
    Storage storage = Borrow(const_cast<void*>(data), size);
    storage.read_only_ = true;
    return storage;
  }

  // Memory from elsewhere, on `stream`'s device. `deleter` is called once, on
  // the thread that drops the last handle or on one of the library's.
  static Storage Wrap(void* data, size_t size,
                      absl::AnyInvocable<void()> deleter,
                      const Stream& stream = {});

  void* data() const { return data_; }
  size_t size() const { return size_; }

  // Whether it borrows const memory, which the library then refuses to write.
  bool is_read_only() const { return read_only_; }

  // The stream that the bytes were allocated on.
  Stream stream() const { return owner_ ? owner_->stream() : Stream(); }
  bool is_cpu() const { return !owner_ || owner_->stream().is_cpu(); }

  // Whether the bytes are owned, this is the only handle to them, and no stream
  // but their own has used them.
  bool is_unique() const {
    return owner_ && owner_->IsUnique() && !owner_->HasRecordedUses();
  }

  bool is_borrowed() const { return !owner_; }

  // Differs after each MarkChanged, which the library calls when it is asked to
  // write the bytes. Borrowed ones have no version.
  uint32_t version() const { return owner_ ? owner_->version() : 0; }
  void MarkChanged() const {
    if (owner_) owner_->MarkChanged();
  }

  // The allocator that made the bytes; the default one if none did.
  Allocator allocator() const {
    return Allocator(Ref<internal::AllocatorImpl>::Share(
        owner_ ? owner_->allocator() : nullptr));
  }

  // Keeps the bytes from reuse until `stream` has finished all the work queued
  // on it when the last handle drops. Borrowed bytes are their lender's
  // concern.
  void RecordStream(const Stream& stream) const {
    if (owner_) owner_->RecordUse(stream);
  }

 private:
  void* data_ = nullptr;
  size_t size_ = 0;
  Ref<internal::StorageOwner> owner_;
  bool read_only_ = false;
};

}  // namespace tandem

#endif  // TANDEM_CORE_STORAGE_H_
