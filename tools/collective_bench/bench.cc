#include "tandem/tools/collective_bench/bench.h"

#include <algorithm>
#include <filesystem>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "tandem/c10d/launch.h"
#include "tandem/c10d/process_group.h"
#include "tandem/core/program.h"
#include "tandem/core/status.h"
#include "tandem/tools/collective_bench/process_group_collective.h"

ABSL_FLAG(std::string, collective, "allreduce",
          "allreduce, broadcast, reduce, allgather, gather, scatter, "
          "reducescatter, alltoall or barrier, on float32; or send, from rank "
          "0 to rank 1 and back.");
ABSL_FLAG(std::vector<std::string>, sizes,
          std::vector<std::string>({"8", "4096", "65536", "1048576", "16777216",
                                    "67108864"}),
          "The bytes that go from one rank to another, each a multiple of 4.");
ABSL_FLAG(uint16_t, samples, 0,
          "How many timings to take at each size, up to 65535. With 0 it is 12 "
          "to 500, depending on the size.");
ABSL_FLAG(bool, group_memory, false,
          "Take the tensor from the group's allocator, not the heap.");
ABSL_FLAG(bool, bfloat16, false,
          "For allreduce: take the same bytes as bfloat16.");
ABSL_FLAG(int, ranks, 2,
          "How many processes to start. Under a launcher, this is one of its "
          "ranks instead.");
ABSL_FLAG(absl::Duration, timeout, absl::Minutes(10),
          "How long a rank waits for another in an operation, as in 30s.");
ABSL_FLAG(std::string, report, "", "A file to write every sample to, as JSON.");
ABSL_FLAG(std::string, probe, "",
          "A new file through which ranks 0 and 1 time a cache line's round "
          "trip around each sample.");

namespace tandem::bench {
namespace {

using c10d::OpKind;
using c10d::ProcessGroup;

// Returns the operation that --collective names, in any letter case.
absl::StatusOr<OpKind> ParseCollectiveFlag() {
  const std::string name = absl::GetFlag(FLAGS_collective);
  for (int code = 0; code <= static_cast<int>(OpKind::kSend); ++code) {
    const auto kind = static_cast<OpKind>(code);
    if (kind != OpKind::kRefused &&
        absl::EqualsIgnoreCase(name, std::string(NameOf(kind)))) {
      return kind;
    }
  }
  return InvalidArgument("--collective: there is no \"%s\"; see --help", name);
}

// Returns the sizes in bytes that --sizes lists. A barrier has the one size 0.
absl::StatusOr<std::vector<int64_t>> ParseSizesFlag(OpKind kind) {
  if (kind == OpKind::kBarrier) return std::vector<int64_t>{0};
  std::vector<int64_t> sizes;
  for (const std::string& text : absl::GetFlag(FLAGS_sizes)) {
    int64_t& bytes = sizes.emplace_back();
    if (!absl::SimpleAtoi(text, &bytes) || bytes < 0 || bytes % 4 != 0) {
      return InvalidArgument(
          "--sizes: \"%s\" is not 0 or a positive multiple of 4 bytes", text);
    }
  }
  if (sizes.empty()) return InvalidArgument("--sizes is empty");
  return sizes;
}

// Runs one rank, which measures each size; rank 0 prints the results and writes
// the report. When it was not started by a launcher, it starts --ranks copies
// of this program instead.
absl::Status Main(const CommandLine& line,
                  const c10d::BackendFactory& backend) {
  TANDEM_ASSIGN_OR_RETURN(const OpKind kind, ParseCollectiveFlag());
  TANDEM_ASSIGN_OR_RETURN(const std::vector<int64_t> sizes,
                          ParseSizesFlag(kind));
  if (absl::GetFlag(FLAGS_bfloat16) && kind != OpKind::kAllReduce) {
    return InvalidArgument("--bfloat16 is for allreduce alone");
  }
  const std::string probe_path = absl::GetFlag(FLAGS_probe);
  std::error_code missing;
  if (std::filesystem::file_size(probe_path, missing) > 0 && !missing) {
    return InvalidArgument("--probe: %s exists, and would be overwritten",
                           probe_path);
  }
  if (!c10d::StartedByLauncher()) {
    return c10d::Launch({.command = line.command,
                         .ranks = absl::GetFlag(FLAGS_ranks),
                         .prefix_output = false});
  }
  TANDEM_ASSIGN_OR_RETURN(
      const ProcessGroup group,
      ProcessGroup::Create(
          {.timeout = absl::GetFlag(FLAGS_timeout),
           .backend = backend,
           .creation_timeout =
               std::max(absl::GetFlag(FLAGS_timeout), absl::Seconds(30))}));
  // A backend for GPUs needs tensors on its device, so those always come from
  // the group's allocator.
  const Allocator allocator =
      absl::GetFlag(FLAGS_group_memory) || !group.allocator().device().is_cpu()
          ? group.allocator()
          : Allocator();
  if (group.rank() == 0) {
    absl::PrintF("%s on %d ranks over %s\n%12s %14s %10s\n", NameOf(kind),
                 group.size(), group.backend_name(), "bytes", "microseconds",
                 "GB/s");
  }
  RoundTripProbe probe(probe_path, group.rank());
  std::map<int64_t, std::vector<Sample>> by_size;
  for (const int64_t bytes : sizes) {
    TANDEM_ASSIGN_OR_RETURN(
        const auto collective,
        ProcessGroupCollective::Create(group, kind, bytes / 4, allocator));
    if (absl::GetFlag(FLAGS_bfloat16)) {
      TANDEM_RETURN_IF_ERROR(collective->UseBFloat16());
    }
    std::vector<Sample>& samples = by_size[bytes] =
        Measure(*collective, group.rank(), probe, absl::GetFlag(FLAGS_samples));
    TANDEM_RETURN_IF_ERROR(collective->status());
    if (samples.empty()) return DataLoss("wrong result for %d bytes", bytes);
    std::ranges::sort(samples, {}, &Sample::microseconds);
    const double median = samples[samples.size() / 2].microseconds;
    if (group.rank() == 0) {
      absl::PrintF("%12d %14.3f %10.2f\n", bytes, median, bytes / median / 1e3);
    }
  }
  const std::string report = absl::GetFlag(FLAGS_report);
  if (group.rank() == 0 && !report.empty() && !WriteReport(report, by_size)) {
    return SystemError("cannot write the report " + report);
  }
  return group.Close();
}

}  // namespace

int RunCollectiveBench(
    int argc, char** argv,
    const std::function<absl::StatusOr<c10d::BackendFactory>()>&
        choose_backend) {
  return RunProgram(argc, argv,
                    {.usage = "Checks an operation's results, and prints its "
                              "latency and bandwidth by size."},
                    [&](const CommandLine& line) -> absl::Status {
        TANDEM_ASSIGN_OR_RETURN(const c10d::BackendFactory backend, choose_backend());
                      return Main(line, backend);
                    });
}

}  // namespace tandem::bench
