// Intrusive reference counting.

#ifndef TANDEM_CORE_REF_H_
#define TANDEM_CORE_REF_H_

#include <atomic>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <utility>

namespace tandem {

// The base of objects that are owned through Ref. Unlike with shared_ptr, a
// handle is one word, and the object decides what happens when its last
// reference drops, so it can be recycled instead of deleted.
//
// The count is thread-safe.
class RefCounted {
 public:
  RefCounted(const RefCounted&) = delete;
  RefCounted& operator=(const RefCounted&) = delete;

  // Returns whether the caller holds the only reference. If so, everything that
  // earlier holders did to the object is visible.
  bool IsUnique() const { return count_.load(std::memory_order_acquire) == 1; }

 protected:
  RefCounted() = default;
  virtual ~RefCounted() = default;

  // Runs when the last reference drops. An override that keeps the object may
  // hand it to Ref::Adopt again.
  virtual void Destroy() { delete this; }

 private:
  template <typename T>
  friend class Ref;

  void AddReference() { count_.fetch_add(1, std::memory_order_relaxed); }

  void DropReference() {
    // A sole holder cannot race with anyone, so it skips the atomic update.
    if (IsUnique() || count_.fetch_sub(1, std::memory_order_acq_rel) == 1) {
      // Leave the count as a new object has it, in case Destroy recycles it.
      count_.store(1, std::memory_order_relaxed);
      Destroy();
    }
  }

  std::atomic<uint32_t> count_ = 1;
};

// A counted pointer to a RefCounted object. May be null. Threads may share
// the object, each through a Ref of its own.
//
// NOLINTBEGIN(clang-analyzer-cplusplus.NewDelete*): it cannot follow counts.
template <typename T>
class Ref {
 public:
  Ref() = default;
  Ref(std::nullptr_t) {}  // NOLINT(google-explicit-constructor)

  // Takes over the one reference of a new or recycled object.
  static Ref Adopt(T* object) { return Ref(object); }

  // Adds a reference to an object that already has a holder.
  static Ref Share(T* object) {
    if (object != nullptr) object->AddReference();
    return Ref(object);
  }

  Ref(const Ref& other) : Ref(Share(other.object_)) {}
  Ref(Ref&& other) noexcept : object_(other.release()) {}

  template <std::derived_from<T> U>
  // NOLINTNEXTLINE(google-explicit-constructor)
  Ref(Ref<U> other) : object_(other.release()) {}

  Ref& operator=(Ref other) noexcept {
    std::swap(object_, other.object_);
    return *this;
  }

  ~Ref() {
    if (object_ != nullptr) object_->DropReference();
  }

  T* get() const { return object_; }
  T& operator*() const { return *object_; }
  T* operator->() const { return object_; }
  explicit operator bool() const { return object_ != nullptr; }
  bool operator==(const Ref&) const = default;

  // Returns the pointer and makes this Ref null, without dropping the
  // reference. Pass the pointer to Adopt to own it again.
  T* release() { return std::exchange(object_, nullptr); }

 private:
  explicit Ref(T* object) : object_(object) {}

  T* object_ = nullptr;
};

// Creates a T from `args`, and returns its first reference.
template <typename T, typename... Args>
Ref<T> MakeRef(Args&&... args) {
  return Ref<T>::Adopt(new T(std::forward<Args>(args)...));
}
// NOLINTEND(clang-analyzer-cplusplus.NewDelete*)

}  // namespace tandem

#endif  // TANDEM_CORE_REF_H_
