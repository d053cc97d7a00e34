// The collective_bench program: checks and times a collective on one of the CPU
// backends. bench.cc has the benchmark and its other flags.

#include <string>

#include "absl/flags/flag.h"
#include "tandem/c10d/c10d.h"
#include "tandem/tools/collective_bench/bench.h"

ABSL_FLAG(std::string, backend, "",
          "shm, tcp, hybrid, ucx or gloo. By default TANDEM_BACKEND, or by "
          "where the ranks are. For NCCL, run :nccl_bench.");

int main(int argc, char** argv) {
  return tandem::bench::RunCollectiveBench(argc, argv, [] {
    return tandem::c10d::BackendByName(absl::GetFlag(FLAGS_backend));
  });
}
