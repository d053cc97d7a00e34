// The nccl_bench program: checks and times a collective on GPUs, with the NCCL
// backend. bench.cc has the benchmark and its other flags.

#include <string>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/strings/numbers.h"
#include "tandem/c10d/nccl/nccl.h"
#include "tandem/core/status.h"
#include "tandem/tools/collective_bench/bench.h"

ABSL_FLAG(std::vector<std::string>, devices,
          std::vector<std::string>({"0", "1"}),
          "Each rank's GPU. The list repeats if there are more ranks.");

namespace tandem::bench {
namespace {

// Creates this rank's NCCL backend, on the GPU that --devices gives it.
absl::StatusOr<std::unique_ptr<c10d::Backend>> CreateNccl(
    c10d::BackendContext& context) {
  const std::vector<std::string> devices = absl::GetFlag(FLAGS_devices);
  int device = 0;
  if (devices.empty() ||
      !absl::SimpleAtoi(devices[context.rank() % devices.size()], &device)) {
    return InvalidArgument("--devices must be a list of numbers");
  }
  return c10d::NcclBackend(device)(context);
}

}  // namespace
}  // namespace tandem::bench

int main(int argc, char** argv) {
  return tandem::bench::RunCollectiveBench(argc, argv, [] {
    return tandem::c10d::BackendFactory(tandem::bench::CreateNccl);
  });
}
