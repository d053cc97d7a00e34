// The backends with tensors on a GPU.

#ifndef TANDEM_TESTS_CONFORMANCE_BACKENDS_GPU_BACKENDS_H_
#define TANDEM_TESTS_CONFORMANCE_BACKENDS_GPU_BACKENDS_H_

#include "tandem/tests/conformance/conformance.h"

namespace tandem::test {

Device FirstGpu();

// NCCL takes two ranks on one GPU only if they seem to be on different hosts.
c10d::BackendFactory NcclOnOneGpu(const Rank& rank);

// Keeps NCCL on loopback.
RanksOptions NcclRanks(int ranks);

}  // namespace tandem::test

#endif  // TANDEM_TESTS_CONFORMANCE_BACKENDS_GPU_BACKENDS_H_
