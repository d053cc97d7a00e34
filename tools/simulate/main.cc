// Runs the network backends' algorithms, executor and failure protocol for any
// number of ranks in one process, and prints what each collective costs a rank.
// With --jobs, it instead runs the protocol by which a job heals.

#include <algorithm>
#include <cstdint>
#include <fstream>
#include <string>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/strings/str_format.h"
#include "nlohmann/json.hpp"
#include "tandem/core/program.h"
#include "tandem/core/status.h"
#include "tandem/tools/simulate/job/simulated_job.h"
#include "tandem/tools/simulate/survey.h"

ABSL_FLAG(int, ranks, 1024, "How many ranks to simulate, up to 32768.");
ABSL_FLAG(
    int, ranks_per_host, 1,
    "How many consecutive ranks share a host, up to 64. With more than 1, the "
    "collectives follow the tree of the hybrid backend.");
ABSL_FLAG(int, faults, 3, "How many mismatches to run, and as many kills.");
ABSL_FLAG(int, jobs, 0,
          "If positive, how many small jobs to run through kills, joins, store "
          "restarts and cut links, in place of the collectives. Their seeds "
          "count up from --seed.");
ABSL_FLAG(uint32_t, seed, 0, "Chooses the victims, and the network's delays.");
ABSL_FLAG(std::string, report, "", "A file to write the results to, as JSON.");

namespace tandem::simulate {
namespace {

constexpr int kMaxRanks = 32768;

// The ranks of a host are all each other's neighbours, and take memory for
// that.
constexpr int kMaxRanksPerHost = 64;

// Each of the next two functions prints its results, and returns the report.
absl::StatusOr<nlohmann::json> SimulateJobs() {
  JobTotals totals;
  int wrong = 0;
  for (int job = 0; job < absl::GetFlag(FLAGS_jobs); ++job) {
    const uint32_t seed = absl::GetFlag(FLAGS_seed) + job;
    const std::string violation = RunJob(seed, totals);
    if (violation.empty()) continue;
    ++wrong;
    absl::PrintF("seed %d: %s\n", seed, violation);
  }
  absl::PrintF(
      "%d jobs went through %d faults, %d epochs and %d joins. %d lost every "
      "member, and %d went wrong.\n",
      totals.jobs, totals.faults, totals.epochs, totals.joins, totals.lost,
      wrong);
  return nlohmann::json{{"all_correct", wrong == 0}, {"jobs", totals.jobs},
                        {"faults", totals.faults},   {"epochs", totals.epochs},
                        {"joins", totals.joins},     {"lost", totals.lost}};
}

absl::StatusOr<nlohmann::json> SimulateCollectives() {
  const int ranks = absl::GetFlag(FLAGS_ranks);
  const int per_host = absl::GetFlag(FLAGS_ranks_per_host);
  const int faults = absl::GetFlag(FLAGS_faults);
  if (ranks < 1 || ranks > kMaxRanks) {
    return InvalidArgument("--ranks must be from 1 to %d, not %d", kMaxRanks,
                           ranks);
  }
  if (per_host < 1 || per_host > kMaxRanksPerHost) {
    return InvalidArgument("--ranks_per_host must be from 1 to %d, not %d",
                           kMaxRanksPerHost, per_host);
  }
  if (faults < 0) {
    return InvalidArgument("--faults must not be negative, and is %d", faults);
  }

  std::vector<int> host_of(ranks);
  for (int rank = 0; rank < ranks; ++rank) host_of[rank] = rank / per_host;
  const Survey survey = RunSurvey(c10d::algorithms::Topology::ByHost(host_of),
                                  faults, absl::GetFlag(FLAGS_seed));

  absl::PrintF(
      "%d simulated ranks. Peers and messages sent are the busiest "
      "rank's.\n\n%-34s %7s %6s %9s  %s\n",
      ranks, "case", "rounds", "peers", "messages", "result");
  for (const Trial& trial : survey.trials) {
    absl::PrintF("%-34s %7d %6d %9d  %s\n", trial.name, trial.rounds,
                 trial.peers, trial.messages,
                 trial.error.empty() ? "right" : trial.error);
  }
  if (ranks > kMaxRanksWithParts) {
    absl::PrintF(
        "\nCollectives in which each rank has a part run only up to %d "
        "ranks.\n",
        kMaxRanksWithParts);
  }

  const bool all_correct = std::ranges::all_of(
      survey.trials, [](const Trial& trial) { return trial.error.empty(); });
  return nlohmann::json{{"ranks", ranks},
                        {"all_correct", all_correct},
                        {"max_peers_per_rank", survey.max_peers_per_rank},
                        {"allreduce_rounds", survey.allreduce_rounds},
                        {"allreduce_messages", survey.allreduce_messages}};
}

absl::Status Simulate(const CommandLine& /*line*/) {
  const int jobs = absl::GetFlag(FLAGS_jobs);
  if (jobs < 0) {
    return InvalidArgument("--jobs must not be negative, and is %d", jobs);
  }
  // Try the report first, so that a wrong path does not waste a long run.
  const std::string path = absl::GetFlag(FLAGS_report);
  if (!path.empty() && !std::ofstream(path, std::ios::app)) {
    return SystemError("cannot write " + path);
  }
  TANDEM_ASSIGN_OR_RETURN(const nlohmann::json report,
                          jobs > 0 ? SimulateJobs() : SimulateCollectives());
  if (!path.empty() && !(std::ofstream(path) << report.dump(2) << '\n'
                                             << std::flush)) {
    return SystemError("cannot write " + path);
  }
  return report["all_correct"] ? absl::OkStatus()
                               : DataLoss("a case went wrong");
}

}  // namespace
}  // namespace tandem::simulate

int main(int argc, char** argv) {
  return tandem::RunProgram(argc, argv,
                            {.usage = "Simulates a group of many ranks in one "
                                      "process: every collective, then\n"
                                      "mismatches and kills."},
                            tandem::simulate::Simulate);
}
