#include "tandem/tools/simulate/survey.h"

#include <algorithm>
#include <random>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_format.h"
#include "tandem/tools/simulate/collective_call.h"
#include "tandem/tools/simulate/simulated_group.h"

namespace tandem::simulate {
namespace {

using c10d::OpKind;
using c10d::algorithms::Topology;
using Shape = CollectiveCall::Shape;

// A number of int32 elements that is too large to travel with the headers.
constexpr size_t kLargeCount = 5000;

// Returns a trial with the costs of the last run of `group`. Its error is the
// first that `judge` describes, given a rank and its status.
Trial Assess(std::string name, const SimulatedGroup& group,
             const SimulatedGroup::Outcome& outcome,
             absl::FunctionRef<std::string(int, const absl::Status&)> judge) {
  Trial trial = {.name = std::move(name), .rounds = outcome.rounds};
  for (int rank = 0; rank < std::ssize(outcome.statuses); ++rank) {
    const InProcessNetwork::Cost& cost = group.network().cost(rank);
    trial.peers = std::max<int64_t>(trial.peers, std::ssize(cost.peers));
    trial.messages = std::max(trial.messages, cost.messages_sent);
    if (trial.error.empty()) trial.error = judge(rank, outcome.statuses[rank]);
  }
  return trial;
}

// Returns "" if `status` has `code` and blames exactly `ranks`, and otherwise
// describes it.
std::string CheckBlame(int rank, const absl::Status& status,
                       absl::StatusCode code, const std::vector<int>& ranks) {
  return status.code() == code && c10d::RanksAtFault(status) == ranks
             ? ""
             : absl::StrFormat("rank %d got %s", rank, status.ToString());
}

Trial RunHealthy(SimulatedGroup& group, int ranks, const Shape& shape) {
  CollectiveCall call(ranks, shape);
  const std::string name =
      shape.kind == OpKind::kBarrier
          ? "Barrier"
          : absl::StrFormat("%s%s, %d B", shape.is_uneven ? "uneven " : "",
                            NameOf(shape.kind), shape.count * sizeof(int32_t));
  return Assess(name, group, group.Run(call.operations()),
                [&](int rank, const absl::Status& status) {
                  return status.ok() ? call.Check(rank)
                                     : absl::StrFormat("rank %d got %s", rank,
                                                       status.ToString());
                });
}

// Has one rank issue a collective that takes another algorithm than the
// others'. That very call must fail on every rank, and blame that one.
Trial RunMismatch(const Topology& topology, std::mt19937& random) {
  const int ranks = topology.ranks();
  const auto victim = static_cast<int>(random() % ranks);
  std::pair<size_t, size_t> counts = {2, kLargeCount};
  if (random() % 2 == 0) std::swap(counts.first, counts.second);
  CollectiveCall usual(ranks, {OpKind::kAllReduce, counts.first});
  CollectiveCall other(
      ranks, {random() % 2 == 0 ? OpKind::kAllReduce : OpKind::kBroadcast,
              counts.second});
  usual.operations()[victim] = other.operations()[victim];
  SimulatedGroup group(topology, random());
  // Of two ranks that differ, neither is the majority.
  const std::vector<int> blamed =
      ranks == 2 ? std::vector{0, 1} : std::vector{victim};
  return Assess(
      absl::StrFormat("rank %d disagrees", victim), group,
      group.Run(usual.operations()), [&](int rank, const absl::Status& status) {
        return CheckBlame(rank, status, absl::StatusCode::kFailedPrecondition,
                          blamed);
      });
}

// Kills one rank before or during an allreduce. Every other must name it, or
// else have the right result, which none can if it was killed before it began.
Trial RunKill(const Topology& topology, bool kills_at_once,
              std::mt19937& random) {
  const SimulatedGroup::Kill kill = {
      static_cast<int>(random() % topology.ranks()),
      kills_at_once ? 0 : static_cast<int>(random() % (8 * topology.levels()))};
  CollectiveCall call(topology.ranks(), {OpKind::kAllReduce, kLargeCount});
  SimulatedGroup group(topology, random());
  return Assess(absl::StrFormat("rank %d dies after %d rounds", kill.rank,
                                kill.after_rounds),
                group, group.Run(call.operations(), kill),
                [&](int rank, const absl::Status& status) {
                  if (rank == kill.rank) return std::string();
                  if (status.ok() && !kills_at_once) return call.Check(rank);
                  return CheckBlame(rank, status,
                                    absl::StatusCode::kUnavailable,
                                    {kill.rank});
                });
}

// Adds the trials of every collective to `survey`.
void RunCollectives(const Topology& topology, Survey& survey) {
  const int ranks = topology.ranks();
  const int root = ranks - 1;
  std::vector<Shape> shapes = {{OpKind::kAllReduce, 2},
                               {OpKind::kAllReduce, kLargeCount},
                               {OpKind::kBarrier}};
  for (const OpKind kind : {OpKind::kBroadcast, OpKind::kReduce}) {
    shapes.push_back({kind, 2, root});
    shapes.push_back({kind, kLargeCount, root});
  }
  if (ranks <= kMaxRanksWithParts) {
    shapes.insert(shapes.end(), {{OpKind::kAllGather, 2},
                                 {OpKind::kGather, 2, root, /*is_uneven=*/true},
                                 {OpKind::kScatter, 2, root},
                                 {OpKind::kReduceScatter, 2, 0, true},
                                 {OpKind::kAllToAll, 1}});
  }
  SimulatedGroup group(topology);
  for (const Shape& shape : shapes) {
    const Trial& trial =
        survey.trials.emplace_back(RunHealthy(group, ranks, shape));
    if (shape.kind != OpKind::kAllToAll) {
      survey.max_peers_per_rank =
          std::max(survey.max_peers_per_rank, trial.peers);
    }
    if (!trial.error.empty()) break;  // The group cannot go on.
  }
  survey.allreduce_rounds = survey.trials[0].rounds;
  survey.allreduce_messages = survey.trials[0].messages;
}

}  // namespace

Survey RunSurvey(const Topology& topology, int faults, uint32_t seed) {
  Survey survey;
  RunCollectives(topology, survey);
  std::mt19937 random(seed);
  for (int fault = 0; fault < faults && topology.ranks() > 1; ++fault) {
    survey.trials.push_back(RunMismatch(topology, random));
    survey.trials.push_back(RunKill(topology, fault == 0, random));
  }
  return survey;
}

}  // namespace tandem::simulate
