// Helpers for tests that run several ranks on one GPU. gpu_backends.cc also
// defines BackendsUnderTest as shm, Gloo and NCCL with tensors on that GPU.

#ifndef TANDEM_TESTS_CONFORMANCE_BACKENDS_GPU_BACKENDS_H_
#define TANDEM_TESTS_CONFORMANCE_BACKENDS_GPU_BACKENDS_H_

#include <dlfcn.h>

#include "absl/functional/function_ref.h"
#include "tandem/tests/conformance/conformance.h"

namespace tandem::test {

// The position of NCCL in BackendsUnderTest().
inline constexpr int kNcclBackendIndex = 2;

// Returns cuda:0. Throws if it cannot be opened.
Device FirstGpu();

// Returns the factory of an NCCL backend on cuda:0. NCCL accepts two ranks on
// one GPU only if they seem to be on different hosts, so this gives the calling
// process an NCCL_HOSTID of its own.
c10d::BackendFactory NcclOnOneGpu(const Rank& rank);

// Returns options for `ranks` processes whose environment keeps NCCL on the
// loopback interface, and has it order its launches, as the launcher's does.
RanksOptions NcclRanks(int ranks);

// Joins an NCCL group whose barriers are connected.
absl::StatusOr<c10d::ProcessGroup> JoinAndConnect(
    const Rank& rank, absl::Duration timeout = kPatience);

// Polls `condition` until it holds, and returns true. Returns false after
// kPatience.
bool PollUntil(absl::FunctionRef<bool()> condition);

// Calls a function that only the NCCL double has.
template <typename Result>
Result CallNcclDouble(const char* name) {
  return reinterpret_cast<Result (*)()>(
      dlsym(dlopen("libnccl.so.2", RTLD_NOW), name))();
}

}  // namespace tandem::test

#endif  // TANDEM_TESTS_CONFORMANCE_BACKENDS_GPU_BACKENDS_H_
