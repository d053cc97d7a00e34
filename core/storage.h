// Storage, which is a counted handle to bytes, and Allocator, which makes them.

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

class Allocator;
class Storage;

namespace internal {

// The implementation behind an Allocator, whose contract it follows.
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

// The owner of the bytes of a Storage: an allocator's block, a mapping of
// another process's memory, or a user's deleter. All handles to the bytes share
// one owner, which also records the streams that have used them.
//
// A subclass overrides Destroy, which runs when the last handle drops. It must
// keep the bytes until every stream that ConsumeUses visits has finished the
// work queued on it by then.
class StorageOwner : public RefCounted {
 public:
  // Returns the stream that the bytes were allocated on.
  const Stream& stream() const { return stream_; }

  // Each of these implements the Storage method of the same name. By default
  // they return the default allocator.
  virtual Allocator allocator() const;
  virtual Allocator allocator_for_results() const;

  // Records that `stream` uses the bytes. The CPU's stream and the allocation
  // stream need no record, and are ignored. Thread-safe.
  void RecordUse(const Stream& stream);

  // Returns whether RecordUse has recorded any stream.
  bool HasRecordedUses() const {
    return uses_.load(std::memory_order_acquire) != nullptr;
  }

  // See Storage::version. MarkChanged needs no atomic increment: two concurrent
  // writers would already race on the bytes.
  uint32_t version() const { return version_.load(std::memory_order_relaxed); }
  void MarkChanged() {
    version_.store(version() + 1, std::memory_order_relaxed);
  }

 protected:
  void set_stream(const Stream& stream) { stream_ = stream; }

  // Returns whether any stream with a queue may be using the bytes: the
  // allocation stream, unless it is the CPU's, or a recorded one.
  bool HasUses() const { return !stream_.is_cpu() || HasRecordedUses(); }

  // Calls `visit` for each stream that HasUses counts, and forgets them all.
  // Call it only from Destroy, when no other thread can record a use.
  void ConsumeUses(absl::FunctionRef<void(const Stream&)> visit);

 private:
  // A node in the lock-free list of recorded streams.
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
  // Makes the default allocator, which takes CPU memory from malloc and has no
  // cache of its own.
  Allocator() = default;

  explicit Allocator(Ref<internal::AllocatorImpl> impl)
      : impl_(std::move(impl)) {}

  Device device() const;

  // Returns uninitialised bytes, aligned to at least 64, that are ready for
  // work queued on `stream` from now on. The overload without a stream uses the
  // device's default stream.
  absl::StatusOr<Storage> Allocate(size_t bytes) const;
  absl::StatusOr<Storage> Allocate(size_t bytes, const Stream& stream) const;

  bool operator==(const Allocator&) const = default;

 protected:
  internal::AllocatorImpl* impl() const { return impl_.get(); }

 private:
  Ref<internal::AllocatorImpl> impl_;
};

// A range of bytes, and a reference to whoever owns them. The bytes go back to
// their owner once the last handle has dropped and every stream that uses them
// has finished the work that was queued on it at that moment.
//
// A copyable, thread-safe handle; it does not synchronise access to the bytes.
class Storage {
 public:
  // Makes a storage with no bytes.
  Storage() = default;

  // Makes a handle to bytes that `owner` owns, as an allocator does. A null
  // `owner` means that the bytes are borrowed.
  Storage(void* data, size_t size, Ref<internal::StorageOwner> owner)
      : data_(data), size_(size), owner_(std::move(owner)) {}

  // Returns a handle to CPU memory that it does not own. The caller keeps the
  // memory alive until all work on it has ended. Const memory gives a read-only
  // storage.
  static Storage Borrow(void* data, size_t size) {
    return {data, size, nullptr};
  }
  static Storage Borrow(const void* data, size_t size) {
    Storage storage = Borrow(const_cast<void*>(data), size);
    storage.read_only_ = true;
    return storage;
  }

  // Takes ownership of memory that was allocated elsewhere, on `stream`'s
  // device. `deleter` is called once, on the thread that drops the last handle
  // or on one of the library's threads.
  static Storage Wrap(void* data, size_t size,
                      absl::AnyInvocable<void()> deleter,
                      const Stream& stream = {});

  void* data() const { return data_; }
  size_t size() const { return size_; }

  // Returns whether this borrows const memory, which the library refuses to
  // write.
  bool is_read_only() const { return read_only_; }

  // Returns the stream that the bytes were allocated on.
  Stream stream() const { return owner_ ? owner_->stream() : Stream(); }
  bool is_cpu() const { return !owner_ || owner_->stream().is_cpu(); }

  // Returns whether the bytes are owned, this is the only handle to them, and
  // no stream but their allocation stream has been recorded.
  bool is_unique() const {
    return owner_ && owner_->IsUnique() && !owner_->HasRecordedUses();
  }

  bool is_borrowed() const { return !owner_; }

  // Returns a counter that MarkChanged increments, by which autograd detects
  // that a saved tensor was overwritten. It is always 0 for borrowed bytes.
  uint32_t version() const { return owner_ ? owner_->version() : 0; }

  // Increments version(). The library calls this whenever it is asked to write
  // the bytes.
  void MarkChanged() const {
    if (owner_) owner_->MarkChanged();
  }

  // Returns the allocator that made the bytes, or the default one if none did.
  Allocator allocator() const {
    return owner_ ? owner_->allocator() : Allocator();
  }

  // Returns the allocator for copies of the bytes, and for results that are
  // computed from them. It is allocator(), unless the bytes are in memory that
  // is set aside for communication, such as a group's shared memory.
  Allocator allocator_for_results() const {
    return owner_ ? owner_->allocator_for_results() : Allocator();
  }

  // Keeps the bytes from reuse until `stream` has finished all the work that is
  // queued on it when the last handle drops. Does nothing for borrowed bytes,
  // which the caller of Borrow must keep alive.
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
