// Tests ElasticTrainer with faults at chosen points of a step.

#include "tandem/autograd/ddp/elastic_trainer.h"

#include <unistd.h>

#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <utility>

#include "tandem/c10d/fault.h"
#include "tandem/core/os/unique_id.h"
#include "tandem/tests/harness/matchers.h"
#include "tandem/tests/harness/ranks.h"
#include "tandem/tests/healing/checked_task.h"

namespace tandem::test {
namespace {

using absl::StatusCode;
using autograd::ddp::CheckpointInfo;
using autograd::ddp::ElasticOptions;
using autograd::ddp::ElasticTrainer;
using ::testing::Each;

// What a test does when the backend handles an operation.
struct BackendHooks {
  std::function<void(const c10d::Operation&)> on_begin;
  // Runs when an operation is about to succeed. An error fails it instead, on
  // this rank alone.
  std::function<absl::Status()> on_done;
};

class HookedBackend final : public c10d::Backend {
 public:
  HookedBackend(std::unique_ptr<Backend> real, const BackendHooks& hooks)
      : real_(std::move(real)), hooks_(hooks) {}

  std::string_view name() const override { return real_->name(); }
  c10d::EventCount& doorbell() override { return real_->doorbell(); }
  void Begin(c10d::Operation& operation) override {
    if (hooks_.on_begin) hooks_.on_begin(operation);
    real_->Begin(operation);
  }
  absl::StatusOr<c10d::Progress> Advance(c10d::Operation& operation) override {
    TANDEM_ASSIGN_OR_RETURN(const c10d::Progress progress,
                            real_->Advance(operation));
    if (progress == c10d::Progress::kDone && hooks_.on_done) {
      TANDEM_RETURN_IF_ERROR(hooks_.on_done());
    }
    return progress;
  }
  absl::Status CheckPeers() override { return real_->CheckPeers(); }
  bool HasLeft(int rank) const override { return real_->HasLeft(rank); }
  absl::Status BlameStragglers(const c10d::Operation& operation) override {
    return real_->BlameStragglers(operation);
  }
  void Fail(const absl::Status& cause) override { real_->Fail(cause); }
  void Close() override { real_->Close(); }

 private:
  const std::unique_ptr<Backend> real_;
  const BackendHooks& hooks_;
};

// One process of a job that makes 4 steps of a CheckedTask. The first `members`
// processes form the first group, and the others join once "join" is open.
struct TrainingRank {
  // Runs the job, and returns what this rank did: "cN" for computing step N,
  // "aN" for applying it, "lN" for loading its state, and "gN" for starting on
  // a group of N ranks.
  absl::StatusOr<std::string> Run() {
    c10d::InitOptions init = {
        .backend = [&](c10d::BackendContext& context)
            -> absl::StatusOr<std::unique_ptr<c10d::Backend>> {
          TANDEM_ASSIGN_OR_RETURN(auto real, c10d::ShmBackend()(context));
          return std::make_unique<HookedBackend>(std::move(real), hooks);
        },
        .join = rank.index() >= members};
    if (*init.join) {
      TANDEM_RETURN_IF_ERROR(rank.Await("join"));
    } else {
      init.rank = rank.index();
      init.size = members;
    }
    TANDEM_ASSIGN_OR_RETURN(c10d::ProcessGroup group, rank.Join(init));
    CheckedTask task(/*initial=*/rank.index());
    ElasticTrainer trainer(std::move(group), task.NewOptimizer(), options);
    std::string log;
    const absl::Status status = trainer.Run(
        {.steps = steps,
         .compute_gradients =
             [&] {
               if (before_computing) {
                 TANDEM_RETURN_IF_ERROR(before_computing(trainer));
               }
               TANDEM_RETURN_IF_ERROR(
                   task.ComputeGradients(trainer.step(), trainer.group()));
               absl::StrAppendFormat(&log, "c%d ", trainer.step());
               if (after_computing) after_computing(trainer);
               return absl::OkStatus();
             },
         .after_step =
             [&] {
               EXPECT_OK(task.Check(trainer.step()));
               absl::StrAppendFormat(&log, "a%d ", trainer.step() - 1);
               rank.Open(absl::StrFormat("%d applied %d", rank.index(),
                                         trainer.step() - 1));
             },
         .after_new_group =
             [&](const absl::Status&) {
               absl::StrAppendFormat(&log, "g%d ", trainer.group().size());
               return task.Check(trainer.step());
             },
         .save_metadata =
             [&] {
               return std::map<std::string, std::string>{
                   {"entry", absl::StrFormat("l%d ", trainer.step())}};
             },
         .load_metadata =
             [&](const CheckpointInfo& info) {
               log += info.metadata.at("entry");
               return absl::OkStatus();
             }});
    TANDEM_RETURN_IF_ERROR(status);
    return log;
  }

  // Has `victim` die once it has the averaged gradients of `step`, as have all
  // the members.
  void KillAfterComputing(int victim, int64_t step) {
    after_computing = [this, victim, step](const ElasticTrainer& trainer) {
      if (trainer.step() != step || trainer.group().epoch() > 0) return;
      EXPECT_OK(rank.store()->Barrier("computed", members, kPatience));
      if (rank.index() == victim) _exit(1);
    };
  }

  // Has the job wait before `step` until it has `size` ranks.
  void AwaitRanksAt(int64_t step, int size) {
    before_computing = [this, step, size](ElasticTrainer& trainer) {
      if (trainer.step() != step) return absl::OkStatus();
      if (trainer.group().size() < size) rank.Open("join");
      return trainer.AwaitRanks(size, kPatience).status();
    };
  }

  const Rank& rank;
  int members;
  int64_t steps = 4;
  ElasticOptions options;
  std::function<absl::Status(ElasticTrainer&)> before_computing;
  std::function<void(const ElasticTrainer&)> after_computing;
  BackendHooks hooks;
};

absl::StatusOr<std::string> LoseOneBeforeTheCommit(const Rank& rank,
                                                   int victim) {
  TrainingRank job = {rank, 3};
  job.KillAfterComputing(victim, 1);
  job.AwaitRanksAt(3, 3);
  return job.Run();
}

TEST(ElasticTrainerTest, AStepThatNoneAppliedIsRedoneAndAJoinerGetsTheState) {
  for (const int victim : {0, 2}) {
    Ranks ranks(4, LoseOneBeforeTheCommit, victim);
    for (const int survivor : {1, 2 - victim}) {
      EXPECT_THAT(ranks.outcome(survivor),
                  IsOkAndHolds("g3 c0 a0 c1 g2 c1 a1 c2 a2 g3 c3 a3 "));
    }
    EXPECT_THAT(ranks.outcome(3), IsOkAndHolds("l3 g3 c3 a3 "));
  }
}

// Fails the commit of step 1 on rank 0 alone, once rank 1 has applied it.
absl::StatusOr<std::string> FailTheCommitOnOneRank(const Rank& rank) {
  TrainingRank job = {rank, 2};
  bool is_armed = false;
  job.after_computing = [&](const ElasticTrainer& trainer) {
    is_armed = rank.index() == 0 && trainer.step() == 1;
  };
  job.hooks.on_done = [&] {
    if (!std::exchange(is_armed, false)) return absl::OkStatus();
    TANDEM_RETURN_IF_ERROR(rank.Await("1 applied 1"));
    return c10d::Blame(Unavailable("a link broke"), {1});
  };
  return job.Run();
}

TEST(ElasticTrainerTest, AStepThatOneAppliedIsAppliedByAllWithNoTransfer) {
  EXPECT_THAT(RunRanks(2, FailTheCommitOnOneRank),
              Each(IsOkAndHolds("g2 c0 a0 c1 a1 g2 c2 a2 c3 a3 ")));
}

// Has rank 0 die as it begins to send the joiner the second of its two tensors.
absl::StatusOr<std::string> LoseTheSourceMidway(const Rank& rank, int members) {
  TrainingRank job = {rank, members};
  job.before_computing = [&](ElasticTrainer& trainer) {
    if (trainer.step() != 2) return absl::OkStatus();
    rank.Open("join");
    const bool is_first_group = trainer.group().epoch() == 0;
    return trainer.AwaitRanks(is_first_group ? members + 1 : 1, kPatience)
        .status();
  };
  int tensors = 0;
  job.hooks.on_begin = [&](const c10d::Operation& operation) {
    const bool sends_state = operation.kind() == c10d::OpKind::kSend ||
                             (operation.kind() == c10d::OpKind::kBroadcast &&
                              operation.signature.dtype() == DType::kFloat64);
    // The first such tensor is the initial weights, for the first group.
    if (rank.index() == 0 && sends_state && ++tensors == 3) _exit(1);
  };
  return job.Run();
}

TEST(ElasticTrainerTest, AJoinerWhoseSourceDiesGetsTheStateFromAnother) {
  Ranks ranks(3, LoseTheSourceMidway, 2);
  EXPECT_THAT(ranks.outcome(2), IsOkAndHolds("l2 g2 c2 a2 c3 a3 "));
  EXPECT_OK(ranks.outcome(1).status());
}

TEST(ElasticTrainerTest, AJoinerNeverGoesOnFromPartOfTheState) {
  EXPECT_THAT(Ranks(2, LoseTheSourceMidway, 1).outcome(1),
              FailsWith(StatusCode::kDataLoss, "there is no checkpoint"));
}

absl::StatusOr<std::string> LoseAShard(const Rank& rank,
                                       const std::string& folder) {
  TrainingRank job = {rank, 2};
  job.options = {.data_parallel = {.shard = true},
                 .checkpoint_folder = folder,
                 .checkpoint_every = 2};
  job.KillAfterComputing(0, 1);
  job.AwaitRanksAt(3, 2);
  return job.Run();
}

TEST(ElasticTrainerTest, AShardedJobGoesBackToItsCheckpoint) {
  const std::string folder = ::testing::TempDir() + UniqueId();
  Ranks ranks(3, LoseAShard, folder);
  EXPECT_THAT(ranks.outcome(1),
              IsOkAndHolds("g2 c0 a0 c1 l0 g1 c0 a0 c1 a1 c2 a2 l3 g2 c3 a3 "));
  EXPECT_THAT(ranks.outcome(2), IsOkAndHolds("l3 g2 c3 a3 "));
  std::filesystem::remove_all(folder);

  EXPECT_THAT(
      Ranks(2, LoseAShard, "").outcome(1),
      FailsWith(StatusCode::kUnavailable, "no checkpoints .* rank 0 .* died"));
}

// Has rank 0 wait for a second rank before its first step, and lets in
// processes 1 to 3 one after another. Only the last would make as many steps as
// rank 0.
absl::StatusOr<std::string> AdmitMisfits(const Rank& rank) {
  const bool is_misfit = rank.index() == 1 || rank.index() == 2;
  TrainingRank job = {rank, 1, /*steps=*/is_misfit ? 5 : 1};
  job.options.max_failures_in_a_row = 1;
  job.AwaitRanksAt(0, 2);
  if (rank.index() > 1) {
    TANDEM_RETURN_IF_ERROR(rank.Await(std::to_string(rank.index() - 1)));
  }
  absl::StatusOr<std::string> log = job.Run();
  rank.Open(std::to_string(rank.index()));
  return log;
}

TEST(ElasticTrainerTest, JoinersThatDifferFailAloneHoweverManyCome) {
  const auto differs = FailsWith(StatusCode::kFailedPrecondition,
                                 "it has 5 steps, where rank 0 has 1 steps");
  EXPECT_THAT(
      RunRanks(4, AdmitMisfits),
      ::testing::ElementsAre(IsOkAndHolds("g1 g1 g1 g2 c0 a0 "), differs,
                             differs, IsOkAndHolds("g2 c0 a0 ")));
}

// Fails every step with an error that looks like the loss of a rank.
absl::StatusOr<std::string> FailEveryStep(const Rank& rank) {
  TrainingRank job = {rank, 1};
  job.options = {.max_failures_in_a_row = 2};
  job.before_computing = [&](ElasticTrainer& trainer) {
    return c10d::Blame(
        Unavailable("failure in epoch %d", trainer.group().epoch()), {0});
  };
  return job.Run();
}

TEST(ElasticTrainerTest, GivesUpWhenRecoveringDoesNotHelp) {
  EXPECT_THAT(
      RunRanks(1, FailEveryStep),
      Each(FailsWith(StatusCode::kUnavailable, "after 3 failures .* epoch 2")));
}

}  // namespace
}  // namespace tandem::test
