// The parallel loop under every CPU kernel, Tandem's and yours.
//
// A loop runs on the calling thread and on the process's worker threads, which
// start when a loop first needs them. The workers serve one loop at a time, so
// a rank never runs more of them than it has cores: a loop that finds them
// busy, or that the system refuses a thread, runs on fewer threads.

#ifndef TANDEM_CORE_KERNELS_PARALLEL_H_
#define TANDEM_CORE_KERNELS_PARALLEL_H_

#include <algorithm>
#include <cstdint>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"

namespace tandem::kernels {
namespace parallel_internal {

// Implements ParallelFor for a loop that is long enough to divide.
void DivideLoop(int64_t count, int64_t grain,
                absl::FunctionRef<void(int64_t, int64_t)> body);

}  // namespace parallel_internal

// Returns how many threads a loop that the calling thread starts may use. That
// is OMP_NUM_THREADS, which launchers set to a rank's share of its host, or
// else the cores that the affinity and the CPU quota allow; and at most 1,024.
// Inside a loop that has been divided, it is 1.
int ThreadCount();

// Caps ThreadCount() for the calling thread. It can only lower the count.
void LimitThreads(int threads);

// Returns the grain for a loop that does a little arithmetic on `elements`
// elements in each iteration: enough work to repay handing it to a thread.
inline int64_t GrainFor(int64_t elements) {
  return std::max<int64_t>((1 << 15) / std::max<int64_t>(elements, 1), 1);
}

// Calls `body(begin, end)` for disjoint ranges that together cover [0, count),
// perhaps on several threads at once, and returns when all calls have. Each
// range starts at a multiple of `grain`, which must be positive.
//
// The ranges depend on ThreadCount(). For a sum whose rounding does not, loop
// over blocks of a fixed size, and add the blocks' sums afterwards.
//
// If a call throws, no further range starts, and this rethrows the exception.
template <typename F>
void ParallelFor(int64_t count, int64_t grain, F body) {
  if (count > grain) {
    parallel_internal::DivideLoop(count, grain, body);
  } else if (count > 0) {
    body(int64_t{0}, count);
  }
}

// Runs a loop as ParallelFor does, for a body that may fail. All the ranges
// run, and it returns the first error or exception, as a status.
absl::Status TryParallelFor(
    int64_t count, int64_t grain,
    absl::FunctionRef<absl::Status(int64_t, int64_t)> body);

}  // namespace tandem::kernels

#endif  // TANDEM_CORE_KERNELS_PARALLEL_H_
