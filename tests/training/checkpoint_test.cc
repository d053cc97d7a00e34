// Tests CheckpointFolder. The target wraps the system calls that change files,
// so that a rank can be killed, or meet a full disk, at each of them.

#include <csignal>
#include <filesystem>
#include <fstream>

#include "tandem/autograd/ddp/checkpoint_folder.h"
#include "tandem/core/safetensors.h"
#include "tests/training/small_job.h"

namespace {

// How many more of the wrapped calls this thread makes before the one that goes
// wrong.
thread_local int calls_before_fault = -1;
thread_local bool fault_kills = false;

// Returns whether this call should fail, unless it kills the process.
bool InjectFault() {
  if (calls_before_fault-- != 0) return false;
  if (fault_kills) std::raise(SIGKILL);
  errno = ENOSPC;
  return true;
}

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier): the linker fixes these names.
extern "C" int __real_fsync(int fd);
extern "C" int __wrap_fsync(int fd) {
  return InjectFault() ? -1 : __real_fsync(fd);
}
extern "C" int __real_rename(const char* from, const char* to);
extern "C" int __wrap_rename(const char* from, const char* to) {
  return InjectFault() ? -1 : __real_rename(from, to);
}
// NOLINTEND(bugprone-reserved-identifier)

namespace tandem::test {
namespace {

namespace fs = std::filesystem;
using absl::StatusCode;
using autograd::ddp::CheckpointFolder;
using autograd::ddp::TensorPart;
using ::testing::Each;
using ::testing::ElementsAre;

// What a rank is to do. All ranks train on the same batches, so with 1, 2 or 4
// ranks the averages are exact, and the number of ranks changes nothing.
struct Plan {
  bool shard = false;
  int last_step = 4;
  int faulty_rank = -1;  // Whose last Save goes wrong, and at which call.
  int calls_before_fault = 0;
  bool fault_kills = false;
};

// Resumes from the folder, and trains with a checkpoint after each step.
// Returns the step at which it resumed, and then the weights.
absl::StatusOr<std::vector<double>> ResumeAndTrain(const Rank& rank,
                                                   const std::string& path,
                                                   Plan plan) {
  TANDEM_ASSIGN_OR_RETURN(const c10d::ProcessGroup group, rank.Join());
  // A job that resumes starts from other weights.
  TANDEM_ASSIGN_OR_RETURN(
      const SmallJob job,
      SmallJob::Create(group, plan.shard, fs::exists(path) ? 50 : 0));
  TANDEM_ASSIGN_OR_RETURN(const auto folder,
                          CheckpointFolder::Open(group, path, /*keep=*/1));
  TANDEM_ASSIGN_OR_RETURN(const auto state, job.optimizer->state());
  TANDEM_ASSIGN_OR_RETURN(const auto info, folder.RestoreLatest(state));
  const int64_t first_step = info ? info->step : 0;
  if (info) {
    EXPECT_THAT(info->metadata, ElementsAre(testing::Pair("note", "é")));
  }
  for (int64_t step = first_step; step < plan.last_step; ++step) {
    TANDEM_RETURN_IF_ERROR(job.Step(step));
    if (step + 1 == plan.last_step && rank.index() == plan.faulty_rank) {
      calls_before_fault = plan.calls_before_fault;
      fault_kills = plan.fault_kills;
    }
    const absl::Status saved = folder.Save(state, {step + 1, {{"note", "é"}}});
    // An error with the files leaves the group usable.
    TANDEM_RETURN_IF_ERROR(group.Barrier().Wait());
    TANDEM_RETURN_IF_ERROR(saved);
  }
  std::vector<double> results = job.Weights();
  results.insert(results.begin(), first_step);
  return results;
}

class CheckpointFolderTest : public ::testing::Test {
 protected:
  ~CheckpointFolderTest() override { fs::remove_all(path_); }

  auto Run(int ranks, const Plan& plan) const {
    return RunRanks(ranks, ResumeAndTrain, path_, plan);
  }

  // Returns what a job that was never stopped gives, and leaves no folder.
  std::vector<double> Undisturbed() const {
    std::vector<double> results = Run(1, {})[0].value();
    fs::remove_all(path_);
    return results;
  }

  std::vector<std::string> Names() const {
    std::vector<std::string> names;
    for (const auto& entry : fs::directory_iterator(path_)) {
      names.push_back(entry.path().filename());
    }
    std::ranges::sort(names);
    return names;
  }

  const std::string path_ = ::testing::TempDir() + "/some checkpoints";
};

TEST_F(CheckpointFolderTest, ResumesBitForBitOnOtherRanksShardedOrNot) {
  std::vector<double> expected = Undisturbed();
  ASSERT_THAT(Run(2, {.shard = true, .last_step = 1}), Each(IsOk()));
  fs::create_directory(path_ + "/checkpoint-7");  // The user's own.
  ASSERT_THAT(Run(1, {.shard = false, .last_step = 2}), Each(IsOk()));
  // These ranks only cut the state another way.
  ASSERT_THAT(Run(3, {.shard = true, .last_step = 2}), Each(IsOk()));
  ASSERT_THAT(Run(2, {.shard = false, .last_step = 3}), Each(IsOk()));
  expected[0] = 3;
  EXPECT_THAT(Run(4, {.shard = true}), Each(IsOkAndHolds(expected)));
  EXPECT_THAT(Names(), ElementsAre(".tandem-lock", "checkpoint-00000004",
                                   "checkpoint-7"));
}

TEST_F(CheckpointFolderTest, AKillAtAnyCallLeavesTheOldCheckpointOrTheNew) {
  std::vector<double> expected = Undisturbed();
  std::vector<double> resumed_at;
  for (const auto& [rank, calls] : {std::pair{1, 3}, {0, 7}}) {
    for (int call = 0; call < calls; ++call) {
      const auto killed = Run(2, {true, 2, rank, call, /*fault_kills=*/true});
      EXPECT_THAT(killed[1 - rank],
                  FailsWith(StatusCode::kUnavailable, "rank"));
      const auto resumed = Run(1, {})[0];
      ASSERT_OK(resumed);
      expected[0] = resumed_at.emplace_back(resumed->front());
      EXPECT_EQ(*resumed, expected);
      EXPECT_THAT(Names(), ElementsAre(".tandem-lock", "checkpoint-00000004"));
      fs::remove_all(path_);
    }
  }
  // Rank 0's fourth call is the rename that commits.
  EXPECT_THAT(resumed_at, ElementsAre(1, 1, 1, 1, 1, 1, 1, 2, 2, 2));
}

TEST_F(CheckpointFolderTest, AFullDiskIsNamedOnEveryRankAndLosesNothing) {
  EXPECT_THAT(
      Run(2, {.shard = true, .last_step = 2, .faulty_rank = 1}),
      Each(testing::Property(
          &absl::StatusOr<std::vector<double>>::status,
          testing::ResultOf(MessageOf,
                            testing::ContainsRegex(
                                "rank 1: cannot write .*No space left")))));
  EXPECT_THAT(Names(), ElementsAre(".tandem-lock", "checkpoint-00000001"));
}

TEST_F(CheckpointFolderTest, NamesADamagedFile) {
  ASSERT_THAT(Run(2, {.shard = true, .last_step = 1}), Each(IsOk()));
  const std::string file =
      path_ + "/checkpoint-00000001/rank-00001.safetensors";
  auto metadata = SafetensorsFile::Open(file)->metadata();
  fs::resize_file(file, fs::file_size(file) - 1);
  EXPECT_THAT(Run(2, {}),
              Each(FailsWith(StatusCode::kDataLoss,
                             "rank-00001.* cut short: tensor \"optimizer/")));
  ASSERT_OK(WriteSafetensors(file, {}, metadata));
  EXPECT_THAT(Run(1, {}),
              Each(FailsWith(StatusCode::kDataLoss,
                             "tensor model/gain: no rank has its element 0")));
  const Tensor one = TensorOf({1}, {1});
  ASSERT_OK(WriteSafetensors(
      file, {{"model/gain@0", one}, {"model/gain@9223372036854775807", one}},
      metadata));
  EXPECT_THAT(Run(1, {}), Each(FailsWith(StatusCode::kDataLoss,
                                         "model/gain: .* or the end")));
  metadata["tandem_checkpoint_version"] = "2";
  ASSERT_OK(WriteSafetensors(file, {}, metadata));
  EXPECT_THAT(Run(1, {}),
              Each(FailsWith(StatusCode::kUnimplemented, "is version 2")));
  fs::remove(file);
  EXPECT_THAT(Run(1, {}), Each(FailsWith(StatusCode::kNotFound, "rank-00001")));
}

absl::StatusOr<std::vector<absl::Status>> MisuseAFolder(
    const Rank& rank, const std::string& path) {
  TANDEM_ASSIGN_OR_RETURN(const c10d::ProcessGroup group, rank.Join());
  TANDEM_ASSIGN_OR_RETURN(const auto folder,
                          CheckpointFolder::Open(group, path));
  const Tensor pair = TensorOf({2}, {1, 2});
  const auto whole = TensorPart::Replicated;
  TANDEM_RETURN_IF_ERROR(folder.Save({whole("w", pair)}, {}));
  return std::vector{
      folder.Save({{"w", {2}, 0, pair}}, {}),
      folder.Save({whole("w", pair), whole("w", TensorOf({2}, {3, 4}))}, {}),
      folder.RestoreLatest({whole("w", *pair.Reshape({1, 2}))}).status(),
      folder.RestoreLatest({whole("v", pair)}).status(),
      // The ranks see different folders.
      CheckpointFolder::Open(group, path + "/" + std::to_string(rank.index()))
          .status(),
      CheckpointFolder::Open(group, path).status()};
}

TEST_F(CheckpointFolderTest, RefusesWrongPartsAnUnsharedFolderAndASecondJob) {
  EXPECT_THAT(
      RunRanks(2, MisuseAFolder, path_),
      Each(IsOkAndHolds(ElementsAre(
          FailsWith(StatusCode::kDataLoss, "tensor w: .* overlaps another"),
          FailsWith(StatusCode::kInvalidArgument,
                    "two different tensors are called w"),
          FailsWith(StatusCode::kFailedPrecondition,
                    "w is float32.2., .* is float32.1, 2."),
          FailsWith(StatusCode::kFailedPrecondition, "no tensor v"),
          FailsWith(StatusCode::kNotFound,
                    "rank 1: every rank must be able to write"),
          FailsWith(StatusCode::kFailedPrecondition,
                    "another job is using it")))));
}

}  // namespace
}  // namespace tandem::test
