// Reports the memory accesses of //c10d/shm:traced_protocol to a test.
//
// That library is the protocol's own code, compiled so that it calls a function
// before each load and store. The linker also redirects memcpy, memmove and
// kernels::Reduce. access_hooks.cc defines all those functions.

#ifndef TANDEM_C10D_SHM_TESTING_ACCESS_HOOKS_H_
#define TANDEM_C10D_SHM_TESTING_ACCESS_HOOKS_H_

#include <cstddef>
#include <cstdint>

namespace tandem::c10d::shm {

class AccessObserver {
 public:
  // Makes `observer`, which may be null, the one that is told of the calling
  // thread's accesses. It is not told of its own.
  static void Set(AccessObserver* observer);

  virtual void OnAccess(uintptr_t address, size_t bytes, bool writes) = 0;

 protected:
  ~AccessObserver() = default;
};

}  // namespace tandem::c10d::shm

#endif  // TANDEM_C10D_SHM_TESTING_ACCESS_HOOKS_H_
