// Each seed makes a job of random operations on 2 to 5 ranks, and a fault at a
// random moment. Every future must end in the right result or the right error,
// and nothing may be left over.

#include <algorithm>
#include <array>
#include <cstdio>
#include <deque>
#include <filesystem>
#include <fstream>
#include <functional>
#include <optional>
#include <random>
#include <thread>
#include <tuple>

#include "absl/flags/flag.h"
#include "tandem/tests/conformance/reference.h"
#include "tandem/tests/conformance/suite.h"

ABSL_FLAG(int, seeds, 6, "How many runs to make on each backend.");
ABSL_FLAG(int, first_seed, 0, "The seed of the first.");

namespace tandem::test {
namespace {

using absl::StatusCode;
using c10d::OpKind;
using c10d::ProcessGroup;

enum class Fault { kNone, kDelay, kKill, kStop, kAbort, kMismatch, kCount };

// What every process derives from a seed.
struct Plan {
  Plan(int seed, const BackendUnderTest& backend)
      : fault(static_cast<Fault>(seed % static_cast<int>(Fault::kCount))) {
    std::seed_seq mixed = {seed, static_cast<int>(backend.name.size())};
    std::mt19937 random(mixed);
    const auto below = [&](size_t limit) {
      return static_cast<int>(random() % limit);
    };
    ranks = 2 + below(4);
    victim = below(ranks);
    window = 1 + below(4);
    const std::vector<Scenario> forms = Scenario::AllForms(ranks);
    for (const size_t length = 10 + below(20); steps.size() < length;) {
      Scenario step = forms[below(forms.size())];
      step.root = below(ranks);
      step.count = below(size_t{1} << below(18));
      step.dtype = static_cast<DType>(below(13));
      step.op =
          Reduces(step.kind) ? static_cast<ReduceOp>(below(8)) : ReduceOp::kSum;
      if (IsDefinedFor(step.op, step.dtype) &&
          !backend.lacks({step.kind, step.dtype, step.op})) {
        steps.push_back(step);
      }
    }
    moment = below(steps.size());
    delay = absl::Microseconds(below(3000));
    regroups = below(2) == 0;
    // No rank gets through the last without the victim.
    steps.push_back({.kind = OpKind::kAllReduce, .ranks = ranks});
  }

  std::optional<StatusCode> ExpectedCode() const {
    switch (fault) {
      case Fault::kKill:
        return StatusCode::kUnavailable;
      case Fault::kStop:
        return StatusCode::kDeadlineExceeded;
      case Fault::kAbort:
        return StatusCode::kCancelled;
      case Fault::kMismatch:
        return StatusCode::kFailedPrecondition;
      default:
        return std::nullopt;
    }
  }

  Fault fault;
  int ranks;
  int victim;
  size_t window;         // How many operations are in flight at once.
  size_t moment;         // The step before which the fault is set off.
  absl::Duration delay;  // From then until it strikes.
  bool regroups;
  std::vector<Scenario> steps;
};

// Descriptors, threads, and mappings of shared memory.
using Holdings = std::array<int64_t, 3>;

Holdings CountHoldings(bool count_pools) {
  const auto entries = [](const char* folder) {
    return std::vector(std::filesystem::directory_iterator(folder), {});
  };
  Holdings holdings = {std::ssize(entries("/proc/self/fd"))};
  for (const auto& task : entries("/proc/self/task")) {
    std::string name;
    std::ifstream(task.path() / "comm") >> name;
    holdings[1] += count_pools || name != "tandem-pool" ? 1 : 0;
  }
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    holdings[2] += line.find("memfd:") != std::string::npos ? 1 : 0;
  }
  return holdings;
}

// One rank's part in one run. It returns the first thing that went wrong.
class Run {
 public:
  Run(const Player& player, const Plan& plan, int seed)
      : player_(player), plan_(plan), random_(seed * 8 + player.index()) {}

  absl::Status Play() {
    const ProcessGroup group = player_.NewGroup(
        "chaos", plan_.fault == Fault::kStop ? absl::Seconds(3) : kPatience);
    // No fault may come while a rank is still starting.
    TANDEM_RETURN_IF_ERROR(
        player_.store()->Barrier("started", plan_.ranks, kPatience));
    for (size_t step = 0; step < plan_.steps.size() && failure_.ok(); ++step) {
      if (is_victim() && step == plan_.moment) SetOff(group);
      if (is_victim() && step + 1 == plan_.steps.size()) {
        TANDEM_RETURN_IF_ERROR(player_.Await("struck"));
        if (aborter_.joinable()) aborter_.join();
      }
      Issue(group, plan_.steps[step]);
      if (step % 3 == 0) PassRound(group, plan_.steps[step]);
      while (pending_.size() >= plan_.window) {
        TANDEM_RETURN_IF_ERROR(CheckOldest());
      }
    }
    while (!pending_.empty()) TANDEM_RETURN_IF_ERROR(CheckOldest());
    // The others may have sent their part of the last step before they gave
    // up, so a victim that wakes can finish it. It cannot finish one more.
    if (failure_.ok()) {
      Issue(group, plan_.steps.back());
      TANDEM_RETURN_IF_ERROR(CheckOldest());
    }
    player_.Open("ended " + std::to_string(player_.index()));
    if (failure_.ok() == plan_.ExpectedCode().has_value()) {
      return DataLoss("no operation failed");
    }
    if (!failure_.ok() && plan_.regroups) return Regroup(group);
    return failure_.ok() ? group.Close() : absl::OkStatus();
  }

 private:
  struct Pending {
    Future<> future;
    std::function<std::string()> judge;
  };

  bool is_victim() const { return player_.index() == plan_.victim; }

  // The test does the rest, a moment later.
  void SetOff(const ProcessGroup& group) {
    if (plan_.fault == Fault::kMismatch) {
      group.AllReduce(player_.Counting(kLarge + 1, 0));
    }
    if (plan_.fault == Fault::kAbort) {
      aborter_ = std::jthread([group, delay = plan_.delay] {
        absl::SleepFor(delay);
        group.Abort("chaos");
      });
    }
    player_.Open("strike");
  }

  // Ordinary, pooled or strided, as this rank pleases.
  Tensor Holding(const std::string& bytes, DType dtype,
                 const ProcessGroup& group) {
    const auto count = static_cast<int64_t>(bytes.size() / SizeOf(dtype));
    const unsigned choice = random_() % 3;
    const Allocator allocator = choice == 0 && player_.device.is_cpu()
                                    ? group.allocator()
                                    : player_.allocator;
    Tensor tensor =
        Tensor::Empty({count, choice == 1 ? 2 : 1}, dtype, allocator)
            ->Slice(1, 0, 1)
            .value();
    Overwrite(tensor, bytes);
    return tensor;
  }

  void Issue(const ProcessGroup& group, const Scenario& step) {
    const int rank = group.rank();
    const Tensor input = Holding(step.Input(rank), step.dtype, group);
    const Tensor output =
        step.has_one_tensor()
            ? input
            : Holding(std::string(step.Expected(rank).size(), '\0'), step.dtype,
                      group);
    pending_.push_back({step.Issue(group, input, output),
                        [=] { return step.Judge(rank, BytesIn(output)); }});
  }

  void PassRound(const ProcessGroup& group, Scenario step) {
    step = {.kind = OpKind::kAllReduce,
            .ranks = step.ranks,
            .count = step.count,
            .dtype = step.dtype};
    const int previous = (group.rank() + step.ranks - 1) % step.ranks;
    const Tensor sent = Holding(step.Input(group.rank()), step.dtype, group);
    const Tensor received =
        Holding(step.Input(group.rank()), step.dtype, group);
    pending_.push_back(
        {group.Batch({c10d::PeerOp::Send(sent, (group.rank() + 1) % step.ranks),
                      c10d::PeerOp::Recv(received, previous)}),
         [=] {
           return BytesIn(received) == step.Input(previous)
                      ? ""
                      : "a message is wrong";
         }});
  }

  absl::Status CheckOldest() {
    const Pending oldest = std::move(pending_.front());
    pending_.pop_front();
    const absl::Status status = oldest.future.Wait();
    if (status.ok()) {
      const std::string fault = oldest.judge();
      return fault.empty() ? absl::OkStatus() : DataLoss("%s", fault);
    }
    failure_.Update(status);
    // Of two ranks that differ, neither is the majority.
    const std::vector<int> blamed =
        plan_.fault == Fault::kMismatch && plan_.ranks == 2
            ? std::vector{0, 1}
            : std::vector{plan_.victim};
    if (status.code() == plan_.ExpectedCode() &&
        c10d::RanksAtFault(status) == blamed) {
      return absl::OkStatus();
    }
    return DataLoss("the wrong error: %s", status.ToString());
  }

  absl::Status Regroup(const ProcessGroup& failed) {
    const bool victim_is_lost =
        plan_.fault == Fault::kKill || plan_.fault == Fault::kStop;
    const absl::StatusOr<ProcessGroup> group = failed.Regroup();
    player_.Open("regrouped " + std::to_string(player_.index()));
    if (victim_is_lost && is_victim()) {
      return absl::IsAborted(group.status())
                 ? absl::OkStatus()
                 : DataLoss("the victim was not left out");
    }
    TANDEM_RETURN_IF_ERROR(group.status());
    Issue(*group, {.kind = OpKind::kAllReduce,
                   .ranks = plan_.ranks - (victim_is_lost ? 1 : 0),
                   .count = 5000});
    TANDEM_RETURN_IF_ERROR(pending_.front().future.Wait());
    TANDEM_RETURN_IF_ERROR(CheckOldest());
    return group->Close();
  }

  const Player& player_;
  const Plan& plan_;
  std::mt19937 random_;
  std::deque<Pending> pending_;
  absl::Status failure_;
  std::jthread aborter_;
};

absl::Status PlayAndTidy(const Player& player, int seed) {
  // The player's own group has set up all that lasts until exit.
  TANDEM_RETURN_IF_ERROR(player.group.AllReduce(player.Ints({1})).Wait());
  TANDEM_RETURN_IF_ERROR(player.group.Close());
  TANDEM_RETURN_IF_ERROR(
      player.store()->Barrier("warm", player.size(), kPatience));
  // A device keeps the threads that its callbacks once needed.
  const bool count_pools = player.device.is_cpu();
  const Holdings before = CountHoldings(count_pools);
  const Plan plan(seed, player.backend);
  TANDEM_RETURN_IF_ERROR(Run(player, plan, seed).Play());
  // A thread that has been joined may stay in /proc for a moment.
  for (const Deadline deadline = Deadline::After(kPatience / 2); true;
       absl::SleepFor(absl::Milliseconds(1))) {
    const Holdings after = CountHoldings(count_pools);
    if (after[0] <= before[0] && after[1] <= before[1] &&
        after[2] <= before[2]) {
      return absl::OkStatus();
    }
    if (deadline.Expired()) {
      return DataLoss(
          "%d descriptors, %d threads and %d mappings are left over",
          after[0] - before[0], after[1] - before[1], after[2] - before[2]);
    }
  }
}

// Returns how long the survivors took to end.
absl::Duration Strike(RankProcesses& ranks, const Plan& plan, int seed) {
  EXPECT_OK(ranks.Await("strike"));
  absl::SleepFor(plan.delay);
  const Stopwatch since_fault;
  if (plan.fault == Fault::kKill) ranks.Kill(plan.victim);
  if (plan.fault == Fault::kStop || plan.fault == Fault::kDelay) {
    ranks.Stop(plan.victim);
  }
  if (plan.fault == Fault::kDelay) {
    absl::SleepFor(absl::Milliseconds(seed % 97));  // The injected delay.
    ranks.Resume(plan.victim);
  }
  ranks.Open("struck");
  const auto await_survivors = [&](const char* latch) {
    for (int rank = 0; rank < plan.ranks; ++rank) {
      if (rank == plan.victim) continue;
      EXPECT_OK(ranks.Await(latch + std::to_string(rank)));
    }
  };
  await_survivors("ended ");
  const absl::Duration time = since_fault.Elapsed();
  if (plan.fault == Fault::kStop && plan.regroups) {
    await_survivors("regrouped ");
  }
  if (plan.fault == Fault::kStop) ranks.Resume(plan.victim);
  return time;
}

TEST_P(BackendTest, SurvivesChaos) {
  if (backend_.name.find("On") != std::string::npos) {
    GTEST_SKIP() << "it is another's on a device";
  }
  absl::Duration slowest_after_a_kill;
  const int first = absl::GetFlag(FLAGS_first_seed);
  for (int seed = first; seed < first + absl::GetFlag(FLAGS_seeds); ++seed) {
    const Plan plan(seed, backend_);
    SCOPED_TRACE(absl::StrFormat("seed %d: fault %d on rank %d of %d", seed,
                                 static_cast<int>(plan.fault), plan.victim,
                                 plan.ranks));
    auto ranks = Start<PlayAndTidy>(plan.ranks, seed);
    const absl::Duration time = Strike(ranks, plan, seed);
    if (plan.fault == Fault::kKill) {
      slowest_after_a_kill = std::max(slowest_after_a_kill, time);
    }
    for (int rank = 0; rank < plan.ranks; ++rank) {
      if (plan.fault == Fault::kKill && rank == plan.victim) continue;
      EXPECT_OK(ranks.outcome(rank)) << "rank " << rank;
    }
  }
  absl::PrintF("%d runs; after a kill, every survivor had ended within %s\n",
               absl::GetFlag(FLAGS_seeds),
               absl::FormatDuration(slowest_after_a_kill));
}

}  // namespace
}  // namespace tandem::test
