#include "tandem/c10d/shm/testing/access_hooks.h"

#include <utility>

#include "tandem/core/kernels/reduce.h"

namespace tandem::c10d::shm {
namespace {

thread_local AccessObserver* current_observer = nullptr;

void Report(const void* address, size_t bytes, bool writes) {
  AccessObserver* const observer = std::exchange(current_observer, nullptr);
  if (observer != nullptr) {
    observer->OnAccess(reinterpret_cast<uintptr_t>(address), bytes, writes);
  }
  current_observer = observer;
}

}  // namespace

void AccessObserver::Set(AccessObserver* observer) {
  current_observer = observer;
}

// The compiler and the linker choose these names.
// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" {

#define TANDEM_DEFINE_HOOKS(bytes)                          \
  void __asan_load##bytes##_noabort(const void* address) {  \
    Report(address, bytes, /*writes=*/false);               \
  }                                                         \
  void __asan_store##bytes##_noabort(const void* address) { \
    Report(address, bytes, /*writes=*/true);                \
  }
TANDEM_DEFINE_HOOKS(1)
TANDEM_DEFINE_HOOKS(2)
TANDEM_DEFINE_HOOKS(4)
TANDEM_DEFINE_HOOKS(8)
TANDEM_DEFINE_HOOKS(16)

void __asan_loadN_noabort(const void* address, size_t bytes) {
  Report(address, bytes, /*writes=*/false);
}
void __asan_storeN_noabort(const void* address, size_t bytes) {
  Report(address, bytes, /*writes=*/true);
}
void __asan_handle_no_return() {}
void __asan_before_dynamic_init(const char* /*module*/) {}
void __asan_after_dynamic_init() {}

void* __real_memmove(void* to, const void* from, size_t bytes);
void* __wrap_memmove(void* to, const void* from, size_t bytes) {
  Report(from, bytes, /*writes=*/false);
  Report(to, bytes, /*writes=*/true);
  return __real_memmove(to, from, bytes);
}
void* __wrap_memcpy(void* to, const void* from, size_t bytes) {
  return __wrap_memmove(to, from, bytes);
}

}  // extern "C"
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

}  // namespace tandem::c10d::shm

// Stands in for the real kernel. It reports that kernel's accesses, and
// computes nothing.
void tandem::kernels::Reduce(DType dtype, ReduceOp /*op*/,
                             absl::Span<const void* const> inputs,
                             absl::Span<void* const> outputs, size_t count) {
  for (const void* input : inputs) {
    c10d::shm::Report(input, count * SizeOf(dtype), /*writes=*/false);
  }
  for (const void* output : outputs) {
    c10d::shm::Report(output, count * SizeOf(dtype), /*writes=*/true);
  }
}
