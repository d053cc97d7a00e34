#include <algorithm>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/strings/numbers.h"
#include "tandem/c10d/c10d.h"
#include "tandem/core/program.h"
#include "tandem/core/status.h"
#include "tandem/tools/collective_bench/method.h"

ABSL_FLAG(std::string, collective, "allreduce",
          "allreduce, broadcast or barrier, on float32.");
ABSL_FLAG(std::vector<std::string>, sizes,
          std::vector<std::string>({"8", "4096", "65536", "1048576", "16777216",
                                    "67108864"}),
          "Sizes in bytes, each a multiple of 4.");
ABSL_FLAG(bool, group_memory, false,
          "Take the tensor from the group's allocator, not the heap.");
ABSL_FLAG(int, ranks, 2,
          "How many processes to start. Under a launcher, this is one of its "
          "ranks instead.");
ABSL_FLAG(std::string, report, "", "A file to write every sample to, as JSON.");
ABSL_FLAG(std::string, probe, "",
          "A new file through which ranks 0 and 1 time a cache line's round "
          "trip around each sample.");

namespace tandem::bench {
namespace {

using c10d::Collective;
using c10d::ProcessGroup;

// A failed group fails every later call at once, so errors are only noted.
class GroupSubject final : public Subject {
 public:
  GroupSubject(ProcessGroup group, Collective kind, Tensor tensor)
      : group_(std::move(group)), kind_(kind), tensor_(std::move(tensor)) {}

  const absl::Status& status() const { return status_; }

  std::span<float> input() override {
    return {tensor_.data<float>(), static_cast<size_t>(tensor_.numel())};
  }
  std::span<const float> output() override { return input(); }

  float Expected(size_t index) override {
    return kind_ == Collective::kAllReduce ? ExpectedSum(group_.size(), index)
                                           : InputValue(0, index);
  }

  void Run() override {
    if (kind_ == Collective::kBarrier) return Barrier();
    Await(kind_ == Collective::kAllReduce ? group_.AllReduce(tensor_)
                                          : group_.Broadcast(tensor_, 0));
  }

  void Barrier() override { Await(group_.Barrier()); }

  double MaxOverRanks(double value) override {
    Await(group_.AllReduce(Tensor::Borrow(absl::MakeSpan(&value, 1)),
                           ReduceOp::kMax));
    return value;
  }

 private:
  void Await(const Future<>& future) { status_.Update(future.Wait()); }

  const ProcessGroup group_;
  const Collective kind_;
  const Tensor tensor_;
  absl::Status status_;
};

absl::StatusOr<Collective> ChosenCollective() {
  const std::string name = absl::GetFlag(FLAGS_collective);
  if (name == "allreduce") return Collective::kAllReduce;
  if (name == "broadcast") return Collective::kBroadcast;
  if (name == "barrier") return Collective::kBarrier;
  return InvalidArgument(
      "--collective must be allreduce, broadcast or barrier, not \"%s\"", name);
}

absl::StatusOr<std::vector<int64_t>> ChosenSizes(Collective kind) {
  if (kind == Collective::kBarrier) return std::vector<int64_t>{0};
  std::vector<int64_t> sizes;
  for (const std::string& text : absl::GetFlag(FLAGS_sizes)) {
    int64_t& bytes = sizes.emplace_back();
    if (!absl::SimpleAtoi(text, &bytes) || bytes < 0 || bytes % 4 != 0) {
      return InvalidArgument("--sizes: \"%s\" is not a multiple of 4 bytes",
                             text);
    }
  }
  return sizes;
}

absl::Status Main(const CommandLine& line) {
  TANDEM_ASSIGN_OR_RETURN(const Collective kind, ChosenCollective());
  TANDEM_ASSIGN_OR_RETURN(const std::vector<int64_t> sizes, ChosenSizes(kind));
  if (!c10d::StartedByLauncher()) {
    return c10d::Launch({.command = line.command,
                         .ranks = absl::GetFlag(FLAGS_ranks),
                         .prefix_output = false});
  }
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group, c10d::InitProcessGroup());
  const Allocator allocator =
      absl::GetFlag(FLAGS_group_memory) ? group.allocator() : Allocator();
  if (group.rank() == 0) {
    absl::PrintF("%s on %d ranks over %s\n%12s %14s %10s\n", NameOf(kind),
                 group.size(), group.backend_name(), "bytes", "microseconds",
                 "GB/s");
  }
  RoundTripProbe probe(absl::GetFlag(FLAGS_probe), group.rank());
  std::map<int64_t, std::vector<Sample>> by_size;
  for (const int64_t bytes : sizes) {
    TANDEM_ASSIGN_OR_RETURN(
        const Tensor tensor,
        Tensor::Empty({bytes / 4}, DType::kFloat32, allocator));
    GroupSubject subject(group, kind, tensor);
    std::vector<Sample>& samples = by_size[bytes] =
        Measure(subject, group.rank(), probe);
    TANDEM_RETURN_IF_ERROR(subject.status());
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
}  // namespace tandem::bench

int main(int argc, char** argv) {
  return tandem::RunProgram(
      argc, argv,
      {.usage = "Checks a collective's results, and prints its latency and "
                "bandwidth by size."},
      tandem::bench::Main);
}
