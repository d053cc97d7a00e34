// The nccl_bench program: checks and times a collective on GPUs, with the NCCL
// backend. bench.cc has the benchmark and its other flags.

#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <set>
#include <string>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/status/statusor.h"
#include "absl/strings/numbers.h"
#include "tandem/c10d/nccl/nccl.h"
#include "tandem/core/cuda/cuda.h"
#include "tandem/core/status.h"
#include "tandem/tools/collective_bench/bench.h"

ABSL_FLAG(std::vector<std::string>, devices, {},
          "Each rank's GPU; by default, every GPU in turn. The list repeats if "
          "there are more ranks. Ranks that share a GPU talk over sockets.");

namespace tandem::bench {
namespace {

// Returns the GPUs that --devices lists, or all of them if it is empty.
absl::StatusOr<std::vector<int>> ParseDevicesFlag() {
  std::vector<int> devices;
  for (const std::string& text : absl::GetFlag(FLAGS_devices)) {
    if (!absl::SimpleAtoi(text, &devices.emplace_back())) {
      return InvalidArgument("--devices must be a list of numbers");
    }
  }
  if (!devices.empty()) return devices;
  TANDEM_ASSIGN_OR_RETURN(const int count, cuda::DeviceCount());
  if (count == 0) return Unavailable("there is no GPU");
  devices.resize(count);
  std::iota(devices.begin(), devices.end(), 0);
  return devices;
}

// Returns whether all `ranks` are on this host and two of them have one GPU.
bool RanksShareAGpu(const std::vector<int>& devices, int ranks) {
  const char* local_ranks = std::getenv("LOCAL_WORLD_SIZE");
  if (local_ranks == nullptr || local_ranks != std::to_string(ranks)) {
    return false;
  }
  std::set<int> used;
  for (int rank = 0; rank < ranks; ++rank) {
    if (!used.insert(devices[rank % devices.size()]).second) return true;
  }
  return false;
}

// Makes NCCL take each rank for a host of its own, reached over the loopback
// interface. Otherwise it refuses two ranks on one GPU.
void PoseAsASeparateHost(int rank) {
  setenv("NCCL_HOSTID", std::to_string(rank).c_str(), 1);
  setenv("NCCL_SOCKET_IFNAME", "lo", 0);
  setenv("NCCL_SOCKET_FAMILY", "AF_INET", 0);
  setenv("NCCL_IB_DISABLE", "1", 0);
  setenv("NCCL_RAS_ENABLE", "0", 0);
  if (rank != 0) return;
  std::fputs("Ranks share a GPU, so the times say little about NCCL.\n",
             stderr);
}

// Creates this rank's NCCL backend, on the GPU that --devices gives it.
absl::StatusOr<std::unique_ptr<c10d::Backend>> CreateNccl(
    c10d::BackendContext& context) {
  TANDEM_ASSIGN_OR_RETURN(const std::vector<int> devices, ParseDevicesFlag());
  if (RanksShareAGpu(devices, context.size())) {
    PoseAsASeparateHost(context.rank());
  }
  return c10d::NcclBackend(devices[context.rank() % devices.size()])(context);
}

}  // namespace
}  // namespace tandem::bench

int main(int argc, char** argv) {
  return tandem::bench::RunCollectiveBench(argc, argv, [] {
    return tandem::c10d::BackendFactory(tandem::bench::CreateNccl);
  });
}
