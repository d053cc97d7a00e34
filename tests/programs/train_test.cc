// Tests the example programs, and the RPC benchmark, by running them as a user
// would. Most cases are for examples/train: its results, its messages for bad
// data and flags, and how it ends when a rank is killed.

#include <csignal>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <string>
#include <vector>

#include "nlohmann/json.hpp"
#include "tandem/c10d/launch/placement.h"
#include "tandem/tests/harness/matchers.h"
#include "tandem/tests/harness/process/command.h"
#include "tandem/tests/harness/process/reserved_port.h"
#include "tandem/tests/harness/ranks.h"

namespace tandem::test {
namespace {

namespace fs = std::filesystem;
using ::testing::FieldsAre;
using ::testing::HasSubstr;
using ::testing::MatchesRegex;

constexpr char kTrain[] = "examples/train/train";
// Where Debian's package dataset-fashion-mnist installs the real data set.
constexpr char kRealData[] = "/usr/share/datasets/fashion-mnist/";

// Returns the content of an IDX file of bytes: the magic number, the big-endian
// `extents`, and then `items`.
std::string IdxFile(const std::vector<uint32_t>& extents,
                    const std::string& items) {
  std::string file = {0, 0, 8, static_cast<char>(extents.size())};
  for (const uint32_t extent : extents) {
    for (const int shift : {24, 16, 8, 0}) {
      file += static_cast<char>(extent >> shift);
    }
  }
  return file + items;
}

std::string Read(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

// Provides a small synthetic data set in `folder_`, which a model learns
// quickly: an image's label says which stripe of its pixels is lit.
class TrainTest : public ::testing::Test {
 protected:
  static constexpr uint32_t kImages = 640;

  TrainTest() { Reset(); }
  ~TrainTest() override { fs::remove_all(folder_); }

  // Writes the four data files afresh, and removes anything else in the folder.
  void Reset() const {
    fs::remove_all(folder_);
    fs::create_directories(folder_);
    std::string pixels(kImages * 784, 0);
    std::string labels(kImages, 0);
    for (uint32_t i = 0; i < kImages; ++i) {
      labels[i] = static_cast<char>(i % 10);
      pixels.replace(i * 784 + i % 10 * 70, 70, 70, '\xFF');
    }
    for (const std::string stem : {"train", "t10k"}) {
      Write(stem + "-images-idx3-ubyte", IdxFile({kImages, 28, 28}, pixels));
      Write(stem + "-labels-idx1-ubyte", IdxFile({kImages}, labels));
    }
  }

  void Write(const std::string& name, const std::string& content) const {
    std::ofstream(folder_ / name, std::ios::binary) << content;
  }

  const fs::path folder_ = fs::path(::testing::TempDir()) / "train data";
  // The flag that points a program at the synthetic data.
  const std::string data_ = "--data=" + folder_.string();
  const fs::path report_ = folder_ / "report.json";
};

// Matches a Command::Ending with exit code 1 and exactly one line of output,
// which contains `pattern`.
auto RefusedWith(const std::string& pattern) {
  return FieldsAre(1, MatchesRegex("[^\n]*" + pattern + "[^\n]*\n"));
}

TEST_F(TrainTest, LearnsFashionMnist) {
  const auto ending =
      Command({kTrain, "--epochs=1", "--report=" + report_.string()}).Finish();
  ASSERT_THAT(ending,
              FieldsAre(0, MatchesRegex("epoch 1/1: loss 0\\.[0-9]+, test "
                                        "accuracy [0-9.]+%, [0-9.]+ s\n")));
  const nlohmann::json report = nlohmann::json::parse(Read(report_));
  EXPECT_GT(report.at("test_accuracy").get<double>(), 0.75);
  EXPECT_TRUE(report.at("replicas_identical").get<bool>());
  EXPECT_EQ(report.at("epoch_seconds").size(), 1);
  EXPECT_GT(report.at("peak_rss_bytes").get<int64_t>(), 60'000 * 784);
  // The job must leave no shared memory behind.
  EXPECT_TRUE(fs::is_empty("/dev/shm"));
}

// The report counts the allocator's requests to the system in the last epoch.
// After the first epoch, its cache must serve every allocation.
TEST_F(TrainTest, OnlyTheFirstEpochCallsTheBacking) {
  for (const std::string epochs : {"1", "2"}) {
    ASSERT_THAT(Command({kTrain, data_, "--epochs=" + epochs,
                         "--report=" + report_.string()})
                    .Finish(),
                FieldsAre(0, ::testing::_));
    EXPECT_EQ(nlohmann::json::parse(Read(report_)).at("backing_calls") == 0,
              epochs == "2");
  }
}

TEST_F(TrainTest, IsOneRankUnderALauncher) {
  EXPECT_THAT(
      Command({"tools/launch/launch", "--ranks=3", "--", kTrain, data_})
          .Finish(),
      FieldsAre(0, MatchesRegex("(\\[rank 0\\] epoch [^\n]*\n){2}[^\n]*epoch "
                                "3/3[^\n]*accuracy 100.00%[^\n]*\n")));
}

TEST_F(TrainTest, BadDataFileIsNamedOnce) {
  const std::string images = Read(folder_ / "train-images-idx3-ubyte");
  const std::string zipped =
      Read(std::string(kRealData) + "t10k-labels-idx1-ubyte.gz");
  std::string corrupt = zipped;
  corrupt[corrupt.size() - 6] ^= 1;  // In the checksum.
  // Each case spoils one file. A ".gz" file is read in preference to a plain
  // one.
  for (const auto& [name, content, message] :
       std::vector<std::tuple<std::string, std::string, std::string>>{
           {"train-images-idx3-ubyte", "", "truncated"},
           {"train-images-idx3-ubyte", images.substr(0, 5000),
            "truncated: it has 4984 of 501760 bytes"},
           {"train-images-idx3-ubyte", images + "x", "more data"},
           {"train-images-idx3-ubyte", "<html>Not found</html>",
            "not an IDX file of images"},
           {"train-images-idx3-ubyte", IdxFile({0xFFFFFFFF, 28, 28}, "x"),
            "truncated"},
           {"train-images-idx3-ubyte", IdxFile({1, 32, 32}, ""), "32 by 32"},
           {"train-labels-idx1-ubyte", images, "not an IDX file of labels"},
           {"t10k-labels-idx1-ubyte",
            IdxFile({kImages}, std::string(kImages, 10)), "label 0 is 10"},
           {"t10k-labels-idx1-ubyte.gz", zipped, "10000 labels"},
           {"t10k-labels-idx1-ubyte.gz", zipped.substr(0, 2000), "truncated"},
           {"t10k-labels-idx1-ubyte.gz", zipped.substr(0, zipped.size() - 2),
            "truncated"},
           {"t10k-labels-idx1-ubyte.gz", corrupt, "damaged"}}) {
    Reset();
    Write(name, content);
    EXPECT_THAT(Command({kTrain, data_}).Finish(),
                RefusedWith(absl::StrFormat("%s[^\n]*%s", name, message)));
  }
  fs::remove_all(folder_);
  EXPECT_THAT(
      Command({kTrain, data_}).Finish(),
      RefusedWith("cannot open .*train-images-idx3-ubyte.gz.*No such file"));
}

TEST_F(TrainTest, BadFlagOrVariableIsNamed) {
  EXPECT_THAT(Command({kTrain, data_, "--epochs=0"}).Finish(),
              RefusedWith("--epochs must be at least 1"));
  EXPECT_THAT(Command({kTrain, data_, "--epochs=x"}).Finish(),
              RefusedWith("Illegal value 'x'.*epochs"));
  EXPECT_THAT(Command({kTrain, data_, "--ranks=-1"}).Finish(),
              RefusedWith("number of ranks.*not -1"));
  EXPECT_THAT(Command({kTrain, data_, "--ranks=11"}).Finish(),
              RefusedWith("640 training images are too few for 11 ranks"));
  EXPECT_THAT(Command({kTrain, data_, "--backend=mpi"}).Finish(),
              RefusedWith("no backend \"mpi\""));
  EXPECT_THAT(Command({kTrain, data_, "--report=/no/such/folder"}).Finish(),
              RefusedWith("cannot write the report"));
  EXPECT_THAT(Command({kTrain, data_}, {{"RANK", "0"}}).Finish(),
              RefusedWith("WORLD_SIZE is not set"));
  const ReservedPort port;
  port.Listen();
  EXPECT_THAT(
      Command({kTrain, data_},
              c10d::EnvironmentFor({0, 2}, {"127.0.0.1", port.number(), false}))
          .Finish(),
      RefusedWith("port is taken"));
  EXPECT_THAT(Command({kTrain, "--help"}).Finish(),
              FieldsAre(0, HasSubstr("--epochs=3")));
}

TEST_F(TrainTest, KilledRankEndsTheJob) {
  Command job({kTrain, data_, "--epochs=1000000000"});
  ASSERT_TRUE(job.ReadUntil("epoch 1/"));
  const auto ranks = job.Children();
  ASSERT_EQ(ranks.size(), 2);
  const pid_t victim = ranks.rbegin()->first;
  kill(victim, SIGKILL);
  EXPECT_THAT(
      job.Finish(),
      FieldsAre(128 + SIGKILL, HasSubstr(absl::StrFormat(
                                   "(pid %d) was killed by SIGKILL", victim))));
  EXPECT_TRUE(fs::is_empty("/dev/shm"));
}

TEST_F(TrainTest, InterruptEndsTheJob) {
  Command job({kTrain, data_, "--epochs=1000000000"});
  ASSERT_TRUE(job.ReadUntil("epoch 1/"));
  job.process().Signal(SIGINT);
  EXPECT_THAT(
      job.Finish(),
      FieldsAre(128 + SIGINT, HasSubstr("train: interrupted by SIGINT")));
  EXPECT_TRUE(fs::is_empty("/dev/shm"));
}

TEST(OwnArraysTest, FindsSquareRoots) {
  EXPECT_THAT(
      Command({"examples/own_arrays/own_arrays"}).Finish(),
      FieldsAre(
          0,
          HasSubstr("of 2 is 1.414214\nthe square root of 4 is 2.000000\n")));
}

TEST(ResilientTrainTest, TwoRanksFinishWhatThreeBegan) {
  for (const std::string flag : {"--kill_rank=0", "--backend=gloo"}) {
    const Command::Ending ending =
        Command({"examples/resilient_train/resilient_train", "--steps=12",
                 "--kill_step=5", "--replace=0", flag})
            .Finish();
    EXPECT_EQ(ending.code, 0);
    EXPECT_THAT(ending.output, ::testing::ContainsRegex(
                                   "of 3 trains from step 0\n.*rank [01] .* "
                                   "died.*\na group of 2 trains from step 5\n"
                                   "a group of 2 finished step 12 with "
                                   "identical replicas"));
  }
}

TEST_F(TrainTest, AReplacementBringsTheJobBackToFullSize) {
  ASSERT_EQ(Command({"examples/resilient_train/resilient_train", data_,
                     "--steps=12", "--kill_step=5", "--kill_rank=0",
                     "--final_wait=1m", "--report=" + report_.string()})
                .Finish()
                .code,
            0);
  const auto report = nlohmann::json::parse(Read(report_));
  EXPECT_EQ(report["final_ranks"], 3);
  EXPECT_EQ(report["replicas_identical"], true);
  EXPECT_GT(report["recovery_seconds"], 0);
}

TEST_F(TrainTest, APipelineGivesOneProcesssGradients) {
  constexpr char kPipeline[] = "examples/pipeline/pipeline";
  for (const std::string workers : {"--workers=2", "--workers=3"}) {
    ASSERT_EQ(Command({kPipeline, workers, data_, "--epochs=2",
                       "--report=" + report_.string()})
                  .Finish()
                  .code,
              0);
    const auto report = nlohmann::json::parse(Read(report_));
    EXPECT_GT(report["test_accuracy"], 0.8);
    EXPECT_LT(report["max_gradient_error"], 1e-5);
    EXPECT_EQ(report["contexts_left"], 0);
  }
  EXPECT_THAT(Command({kPipeline, "--workers=4"}).Finish(),
              RefusedWith("3 layers.*4 workers"));
}

TEST_F(TrainTest, AParameterServerLearnsWithTwoTrainers) {
  ASSERT_EQ(Command({"examples/parameter_server/parameter_server", "--steps=60",
                     "--report=" + report_.string()})
                .Finish()
                .code,
            0);
  const auto report = nlohmann::json::parse(Read(report_));
  EXPECT_GT(report["test_accuracy"], 0.8);
  EXPECT_EQ(report["replicas_identical"], true);
}

TEST(RpcBenchTest, ChecksAndTimesEachCase) {
  EXPECT_THAT(Command({"tools/rpc_bench/rpc_bench", "--time=1ms"}).Finish(),
              FieldsAre(0, MatchesRegex("(.*: [0-9.]+ us\n){3}")));
}

}  // namespace
}  // namespace tandem::test
