// Chaos tests of the backends. Each seed yields a job of random operations on 2
// to --max_ranks ranks, and a fault that hits one rank, the victim, at a random
// moment. Every future must end in the right result or the right error, and no
// descriptor, thread or mapping may leak.
//
// The parent process and the ranks coordinate through these latches:
//   "inject"       the victim has reached the step at which the fault is due
//   "injected"     the parent has injected the fault
//   "ended N"      all of rank N's operations have ended
//   "regrouped N"  rank N's call of Regroup has returned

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
ABSL_FLAG(
    int, max_ranks, 5,
    "The most ranks in a run. Beyond 8, tcp and ucx have several levels.");
ABSL_FLAG(int, first_seed, 0, "The seed of the first run.");

namespace tandem::test {
namespace {

using absl::StatusCode;
using c10d::OpKind;
using c10d::ProcessGroup;

// What happens to the victim. Consecutive seeds cycle through the faults.
enum class Fault {
  kNone,
  kDelay,     // It is stopped and soon resumed, which must fail nothing.
  kKill,      // It is killed.
  kStop,      // It is stopped until the others have passed their deadline.
  kAbort,     // It aborts the group from another thread.
  kMismatch,  // It issues a collective that the others do not.
  kCount      // The number of faults.
};

// The operations and the fault of one run. The parent and every rank derive the
// same plan from the seed.
struct Plan {
  Plan(int seed, int max_ranks, const BackendUnderTest& backend)
      : fault(static_cast<Fault>(seed % static_cast<int>(Fault::kCount))) {
    std::seed_seq mixed = {seed, static_cast<int>(backend.name.size())};
    std::mt19937 random(mixed);
    const auto below = [&](size_t limit) {
      return static_cast<int>(random() % limit);
    };
    ranks = 2 + below(max_ranks - 1);
    victim = below(ranks);
    window = 1 + below(4);
    const std::vector<Scenario> forms = Scenario::AllForms(ranks);
    for (const size_t length = 10 + below(20); steps.size() < length;) {
      Scenario step = forms[below(forms.size())];
      step.root = below(ranks);
      step.count = below(size_t{1} << below(18));
      // There are 13 element types and 8 reductions.
      step.dtype = static_cast<DType>(below(13));
      step.op =
          Reduces(step.kind) ? static_cast<ReduceOp>(below(8)) : ReduceOp::kSum;
      // The reference's floating-point results are exact for up to five ranks.
      const bool is_exact =
          ranks <= 5 || !Reduces(step.kind) || step.dtype >= DType::kInt8;
      if (is_exact && IsDefinedFor(step.op, step.dtype) &&
          !backend.lacks({step.kind, step.dtype, step.op})) {
        steps.push_back(step);
      }
    }
    fault_step = below(steps.size());
    delay = absl::Microseconds(below(3000));
    regroups = below(2) == 0;
    // End with an allreduce, which no rank can finish without the victim.
    steps.push_back({.kind = OpKind::kAllReduce, .ranks = ranks});
  }

  // Returns the code with which operations must fail, or nullopt if all must
  // succeed.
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
  // The most operations that a rank has in flight at once.
  size_t window;
  // The index of the step before which the victim triggers the fault.
  size_t fault_step;
  // The time from that trigger until a signal or an abort takes effect.
  absl::Duration delay;
  // Whether the ranks form a new group after a failure.
  bool regroups;
  std::vector<Scenario> steps;
};

// The numbers of a process's open descriptors, threads, and mappings of shared
// memory, in that order.
using ResourceCounts = std::array<int64_t, 3>;

// Counts this process's resources in /proc. The threads of Tandem's thread
// pools are left out unless `count_pools` is set.
ResourceCounts CountResources(bool count_pools) {
  const auto entries = [](const char* folder) {
    return std::vector(std::filesystem::directory_iterator(folder), {});
  };
  ResourceCounts counts = {std::ssize(entries("/proc/self/fd"))};
  for (const auto& task : entries("/proc/self/task")) {
    std::string name;
    std::ifstream(task.path() / "comm") >> name;
    counts[1] += count_pools || name != "tandem-pool" ? 1 : 0;
  }
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    counts[2] += line.find("memfd:") != std::string::npos ? 1 : 0;
  }
  return counts;
}

// Carries out a plan on one rank.
class RankRun {
 public:
  RankRun(const Player& player, const Plan& plan, int seed)
      : player_(player), plan_(plan), random_(seed * 8 + player.index()) {}

  // Issues the plan's steps until one fails, checks every outcome, and regroups
  // if the plan says so. Returns the first departure from what the plan
  // predicts; an operation that fails as predicted is not one.
  absl::Status Execute() {
    const ProcessGroup group = player_.NewGroup(
        "chaos", plan_.fault == Fault::kStop ? absl::Seconds(3) : kPatience);
    // No fault may come while a rank is still starting.
    TANDEM_RETURN_IF_ERROR(
        player_.store()->Barrier("started", plan_.ranks, kPatience));
    for (size_t step = 0; step < plan_.steps.size() && failure_.ok(); ++step) {
      if (is_victim() && step == plan_.fault_step) TriggerFault(group);
      if (is_victim() && step + 1 == plan_.steps.size()) {
        // Hold back the last step, so that the job cannot outrun the fault.
        TANDEM_RETURN_IF_ERROR(player_.Await("injected"));
        if (aborter_.joinable()) aborter_.join();
      }
      Issue(group, plan_.steps[step]);
      if (step % 3 == 0) IssueRingExchange(group, plan_.steps[step]);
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
  // An operation in flight. Once it has succeeded, `check` describes what is
  // wrong with its result, or returns an empty string.
  struct Pending {
    Future<> future;
    std::function<std::string()> check;
  };

  bool is_victim() const { return player_.index() == plan_.victim; }

  // Starts the fault, on the victim. A mismatch or an abort is the victim's own
  // doing; for the other faults, the parent signals it in InjectFault.
  void TriggerFault(const ProcessGroup& group) {
    if (plan_.fault == Fault::kMismatch) {
      group.AllReduce(player_.Counting(kLarge + 1, 0));
    }
    if (plan_.fault == Fault::kAbort) {
      aborter_ = std::jthread([group, delay = plan_.delay] {
        absl::SleepFor(delay);
        group.Abort("chaos");
      });
    }
    player_.Open("inject");
  }

  // Returns a tensor that holds `bytes`. Each rank chooses at random whether it
  // is ordinary, from the group's allocator, or strided.
  Tensor NewTensorWith(const std::string& bytes, DType dtype,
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

  // Issues the collective `step`, and adds it to `pending_`.
  void Issue(const ProcessGroup& group, const Scenario& step) {
    const int rank = group.rank();
    const Tensor input = NewTensorWith(step.Input(rank), step.dtype, group);
    const Tensor output =
        step.has_one_tensor()
            ? input
            : NewTensorWith(std::string(step.Expected(rank).size(), '\0'),
                            step.dtype, group);
    pending_.push_back({step.Issue(group, input, output),
                        [=] { return step.Judge(rank, BytesIn(output)); }});
  }

  // Issues a batch that sends to the next rank and receives from the previous
  // one, with the count and type of `step`, and adds it to `pending_`.
  void IssueRingExchange(const ProcessGroup& group, Scenario step) {
    // An allreduce's inputs serve as messages: all ranks' have the same size.
    step = {.kind = OpKind::kAllReduce,
            .ranks = step.ranks,
            .count = step.count,
            .dtype = step.dtype};
    const int previous = (group.rank() + step.ranks - 1) % step.ranks;
    const Tensor sent =
        NewTensorWith(step.Input(group.rank()), step.dtype, group);
    const Tensor received =
        NewTensorWith(step.Input(group.rank()), step.dtype, group);
    pending_.push_back(
        {group.Batch({c10d::PeerOp::Send(sent, (group.rank() + 1) % step.ranks),
                      c10d::PeerOp::Recv(received, previous)}),
         [=] {
           return BytesIn(received) == step.Input(previous)
                      ? ""
                      : "a message is wrong";
         }});
  }

  // Waits for the oldest pending operation. Returns OK if its result is right,
  // or if it failed with the plan's code and blamed the right ranks.
  absl::Status CheckOldest() {
    const Pending oldest = std::move(pending_.front());
    pending_.pop_front();
    const absl::Status status = oldest.future.Wait();
    if (status.ok()) {
      const std::string fault = oldest.check();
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

  // Forms a new group from `failed`, and checks an allreduce on it. A victim
  // that was stopped must instead be told that it was left out.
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
  // The operations in flight, oldest first.
  std::deque<Pending> pending_;
  // The first error of any operation, whether predicted or not.
  absl::Status failure_;
  // On the victim of Fault::kAbort, the thread that aborts the group.
  std::jthread aborter_;
};

// The rank function: runs the plan of `seed`, and then checks that the process
// holds no more resources than before. Returns the first thing that went wrong.
absl::Status RunAndCheckForLeaks(const Player& player, int seed,
                                 int max_ranks) {
  // Use and close the default group first, so that whatever is set up once for
  // the life of the process does not count as a leak.
  TANDEM_RETURN_IF_ERROR(player.group.AllReduce(player.Ints({1})).Wait());
  TANDEM_RETURN_IF_ERROR(player.group.Close());
  TANDEM_RETURN_IF_ERROR(
      player.store()->Barrier("warm", player.size(), kPatience));
  // A device keeps the threads that its callbacks once needed.
  const bool count_pools = player.device.is_cpu();
  const ResourceCounts before = CountResources(count_pools);
  const Plan plan(seed, max_ranks, player.backend);
  TANDEM_RETURN_IF_ERROR(RankRun(player, plan, seed).Execute());
  // A thread that has been joined may stay in /proc for a moment.
  for (const Deadline deadline = Deadline::After(kPatience / 2); true;
       absl::SleepFor(absl::Milliseconds(1))) {
    const ResourceCounts after = CountResources(count_pools);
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

// The parent's side of a run: waits for the victim's trigger, and kills, stops
// or resumes it as the plan says. Returns the time from the fault until the
// operations of all the other ranks had ended.
absl::Duration InjectFault(RankProcesses& ranks, const Plan& plan, int seed) {
  EXPECT_OK(ranks.Await("inject"));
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
  ranks.Open("injected");
  const auto await_survivors = [&](const char* latch) {
    for (int rank = 0; rank < plan.ranks; ++rank) {
      if (rank == plan.victim) continue;
      EXPECT_OK(ranks.Await(latch + std::to_string(rank)));
    }
  };
  await_survivors("ended ");
  const absl::Duration time = since_fault.Elapsed();
  // Keep a stopped victim out until the survivors have regrouped without it.
  if (plan.fault == Fault::kStop && plan.regroups) {
    await_survivors("regrouped ");
  }
  if (plan.fault == Fault::kStop) ranks.Resume(plan.victim);
  return time;
}

TEST_P(BackendTest, SurvivesChaos) {
  if (backend_.name.find("On") != std::string::npos) {
    GTEST_SKIP() << "it repeats another backend on a different device";
  }
  absl::Duration slowest_after_a_kill;
  const int max_ranks = absl::GetFlag(FLAGS_max_ranks);
  ASSERT_GE(max_ranks, 2) << "--max_ranks is too low";
  const int first = absl::GetFlag(FLAGS_first_seed);
  for (int seed = first; seed < first + absl::GetFlag(FLAGS_seeds); ++seed) {
    const Plan plan(seed, max_ranks, backend_);
    SCOPED_TRACE(absl::StrFormat("seed %d: fault %d on rank %d of %d", seed,
                                 static_cast<int>(plan.fault), plan.victim,
                                 plan.ranks));
    auto ranks = Start<RunAndCheckForLeaks>(plan.ranks, seed, max_ranks);
    const absl::Duration time = InjectFault(ranks, plan, seed);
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
