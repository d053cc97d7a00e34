#include "tandem/tests/conformance/backends/gpu_backends.h"

#include <cstdlib>

#include "absl/time/clock.h"
#include "tandem/c10d/c10d.h"
#include "tandem/c10d/nccl/nccl.h"
#include "tandem/core/cuda/cuda.h"

namespace tandem::test {
namespace {

// Returns whether NCCL cannot do `feature`. It has no tags, no receive from any
// rank, no bitwise reductions and no reductions of 16-bit integers. On bools it
// lacks only exclusive or.
bool NcclLacks(const Feature& feature) {
  if (feature.has_tag || feature.from_any_rank) return true;
  if (!Reduces(feature.kind)) return false;
  if (feature.dtype == DType::kBool) return feature.op == ReduceOp::kBitXor;
  return feature.op >= ReduceOp::kBitAnd || feature.dtype == DType::kInt16 ||
         feature.dtype == DType::kUInt16;
}

}  // namespace

Device FirstGpu() { return cuda::OpenDevice(0).value(); }

c10d::BackendFactory NcclOnOneGpu(const Rank& rank) {
  setenv("NCCL_HOSTID", std::to_string(rank.index()).c_str(), 0);
  return c10d::NcclBackend(0);
}

RanksOptions NcclRanks(int ranks) {
  RanksOptions options(ranks);
  options.environment = {{"NCCL_SOCKET_IFNAME", "lo"},
                         {"NCCL_SOCKET_FAMILY", "AF_INET"},
                         {"NCCL_IB_DISABLE", "1"},
                         {"NCCL_RAS_ENABLE", "0"},
                         {"NCCL_LAUNCH_ORDER_IMPLICIT", "1"}};
  return options;
}

std::vector<BackendUnderTest> BackendsUnderTest() {
  return {
      {"ShmOnGpu", [](const Rank&) { return c10d::ShmBackend(); }, FirstGpu},
      {"GlooOnGpu", [](const Rank&) { return c10d::GlooBackend(); }, FirstGpu},
      {"Nccl", NcclOnOneGpu, FirstGpu, NcclLacks, /*has_one_order=*/true,
       /*may_drop_nan=*/true, NcclRanks(1).environment,
       /*needs_the_store=*/false, /*divides_before_summing=*/true}};
}

absl::StatusOr<c10d::ProcessGroup> JoinAndConnect(const Rank& rank,
                                                  absl::Duration timeout) {
  TANDEM_ASSIGN_OR_RETURN(c10d::ProcessGroup group,
                          rank.Join({.timeout = timeout,
                                     .backend = NcclOnOneGpu(rank),
                                     .creation_timeout = kPatience}));
  TANDEM_RETURN_IF_ERROR(group.Barrier().Wait());
  return group;
}

bool PollUntil(absl::FunctionRef<bool()> condition) {
  const Deadline deadline = Deadline::After(kPatience);
  while (!condition()) {
    if (deadline.Expired()) return false;
    absl::SleepFor(absl::Milliseconds(1));
  }
  return true;
}

}  // namespace tandem::test
