// Runs //examples/gpt2 as a user would, on the tiny random models of testdata.
// record.py made those, and recorded the losses with which Transformers trains
// them.

#include <filesystem>
#include <fstream>

#include "nlohmann/json.hpp"
#include "tandem/tests/harness/matchers.h"
#include "tandem/tests/harness/process/command.h"

namespace tandem::test {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;
using Flags = std::vector<std::string>;
using ::testing::ContainsRegex;

constexpr char kTestData[] = "tests/training/testdata/";

std::string ContentOf(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

// Matches the losses that Transformers has for `model`.
auto AreTheLossesOf(const std::string& model) {
  const Json losses =
      Json::parse(ContentOf(std::string(kTestData) + "losses.json"));
  return testing::Pointwise(testing::DoubleNear(2e-5),
                            losses[model].get<std::vector<double>>());
}

class Gpt2Test : public ::testing::Test {
 protected:
  Gpt2Test() { CopyModel("usual"); }
  ~Gpt2Test() override { fs::remove_all(folder_); }

  void CopyModel(const std::string& name) const {
    fs::create_directories(model_);
    for (const char* file : {"/config.json", "/model.safetensors"}) {
      std::ofstream(model_ + file, std::ios::binary)
          << ContentOf(kTestData + name + file);
    }
  }

  // Returns the command for the job that record.py ran. Later flags override
  // earlier ones.
  Flags CommandWith(const Flags& flags) const {
    Flags command = {"examples/gpt2/gpt2",
                     "--model=" + model_,
                     std::string("--tokens=") + kTestData + "tokens.bin",
                     "--batch=3",
                     "--context=12",
                     "--learning_rate=0.01",
                     "--sample=0",
                     "--report=" + folder_ + "/report.json"};
    command.insert(command.end(), flags.begin(), flags.end());
    return command;
  }

  // Runs the job, which must succeed, and returns its report.
  Json Train(const Flags& flags) {
    const Command::Ending ending = Command(CommandWith(flags)).Finish();
    EXPECT_EQ(ending.code, 0);
    output_ = ending.output;
    Json report = Json::parse(ContentOf(folder_ + "/report.json"));
    EXPECT_TRUE(report["replicas_identical"].get<bool>());
    return report;
  }

  std::vector<double> Losses(const Flags& flags) {
    return Train(flags)["losses"];
  }

  // Expects the job to end with one line, which matches `pattern`.
  void ExpectRefusal(const Flags& flags, const std::string& pattern) const {
    EXPECT_THAT(Command(CommandWith(flags)).Finish(),
                testing::FieldsAre(
                    1, testing::MatchesRegex("[^\n]*" + pattern + "[^\n]*\n")));
  }

  const std::string folder_ = ::testing::TempDir() + "/gpt2 job";
  const std::string model_ = folder_ + "/model";
  const std::string checkpoint_ = "--checkpoint=" + folder_ + "/checkpoints";
  std::string output_;  // What the last job printed.
};

TEST_F(Gpt2Test, HasTheLossesOfTransformersAndSteadyStepsTakeNoMemory) {
  for (const Flags& flags :
       {Flags{}, {"--shard"}, {"--shard", "--ranks=3", "--batch=2"}}) {
    const Json report = Train(flags);
    EXPECT_THAT(report["losses"].get<std::vector<double>>(),
                AreTheLossesOf("usual"));
    const std::vector<int> calls = report["backing_calls"];
    EXPECT_THAT(absl::MakeSpan(calls).subspan(1), testing::Each(0));
  }
  EXPECT_THAT(
      output_,
      ContainsRegex("step 8/8: loss 3.92[0-9]*, [0-9]+ tokens/s, 0s left"));
  CopyModel("unusual");
  EXPECT_THAT(Losses({"--clip=0.5"}), AreTheLossesOf("unusual"));
}

TEST_F(Gpt2Test, SavesAModelThatLoadsAgainAndPrintsASample) {
  CopyModel("unusual");
  // Token 0 is " é" and an escape, and token 1 is half a character.
  Json vocabulary = {{"ĠÃ©ě", 0}, {"Ã", 1}};
  for (int id = 2; id < 49; ++id) vocabulary["Ġw" + std::to_string(id)] = id;
  std::ofstream(model_ + "/vocab.json") << vocabulary;
  const std::string tokens = folder_ + "/tokens";
  std::ofstream(tokens) << std::string("\0\0\1\0\2\0\x31\0", 8);
  const Flags tiny = {"--tokens=" + tokens, "--ranks=1", "--batch=1",
                      "--context=3"};
  const auto with = [&](Flags flags) {
    flags.insert(flags.end(), tiny.begin(), tiny.end());
    return flags;
  };
  const std::vector<double> losses = Losses(with({"--epochs=3"}));
  const std::string tuned = folder_ + "/tuned";
  Train(with({"--epochs=2", "--output=" + tuned, "--sample=20"}));
  EXPECT_THAT(output_, testing::HasSubstr("sample:\n é?\uFFFD w2[49]"));
  EXPECT_EQ(Losses(with({"--model=" + tuned}))[0], losses[2]);
  EXPECT_EQ(Json::parse(ContentOf(tuned + "/config.json"))["dtype"], "float32");
  EXPECT_EQ(ContentOf(tuned + "/vocab.json"),
            ContentOf(model_ + "/vocab.json"));
}

// checkpoint_test.cc kills a rank at each step of saving.
TEST_F(Gpt2Test, ResumesBitForBitWithDropout) {
  const std::vector<double> undisturbed =
      Losses({"--dropout=0.1", "--output=" + folder_ + "/a"});
  EXPECT_THAT(undisturbed, testing::Not(AreTheLossesOf("usual")));
  Train({"--dropout=0.1", checkpoint_, "--steps=3"});
  const Json report =
      Train({"--dropout=0.1", checkpoint_, "--output=" + folder_ + "/b"});
  EXPECT_EQ(report["first_step"], 3);
  EXPECT_EQ(report["losses"].get<std::vector<double>>(), undisturbed);
  EXPECT_TRUE(ContentOf(folder_ + "/a/model.safetensors") ==
              ContentOf(folder_ + "/b/model.safetensors"));

  std::ofstream(folder_ + "/other") << std::string(2000, '\0');
  ExpectRefusal({checkpoint_, "--ranks=1", "--tokens=" + folder_ + "/other"},
                "other tokens.*\n.*");
}

TEST_F(Gpt2Test, EndsWithTheSameBitsThoughRankZeroIsReplaced) {
  // Rank 0 prints to a file that reaches its limit in step 3 or 4, when SIGXFSZ
  // kills the process. The limit is too high to affect any other file.
  constexpr char kKillRankZero[] = R"(
    if [[ $RANK == 0 && -z $TANDEM_JOIN ]]; then
      truncate --size=$((2 ** 40 - 140)) "$0" && ulimit -c 0 -f $((2 ** 30))
      exec >>"$0"
    fi
    exec "$@")";
  for (const std::string shard : {"--noshard", "--shard"}) {
    const Flags flags = {shard, "--dropout=0.1", "--output=" + folder_ + "/a"};
    const std::vector<double> losses = Losses(flags);
    const std::string weights = ContentOf(folder_ + "/a/model.safetensors");
    fs::remove_all(folder_ + "/a");

    Flags command = {
        "tools/launch/launch", "--replace=1",      "--", "bash", "-c",
        kKillRankZero,         folder_ + "/output"};
    std::ranges::copy(CommandWith(flags), std::back_inserter(command));
    command.push_back(checkpoint_ + shard);
    command.push_back("--checkpoint_every=2");
    EXPECT_THAT(Command(command).Finish(),
                testing::FieldsAre(0, ContainsRegex("killed by SIGXFSZ")));
    const Json report = Json::parse(ContentOf(folder_ + "/report.json"));
    EXPECT_EQ(report["losses"].get<std::vector<double>>(), losses);
    EXPECT_EQ(report["final_ranks"], 2);
    EXPECT_GT(report["recovery_seconds"], 0);
    EXPECT_TRUE(ContentOf(folder_ + "/a/model.safetensors") == weights);
  }
}

// The sample was saved by two sharded ranks after step 4. It must open in every
// later release.
TEST_F(Gpt2Test, ResumesFromVersionOneOfTheFormat) {
  fs::create_directories(folder_ + "/checkpoints/checkpoint-00000001");
  for (const std::string name :
       {"/rank-00000.safetensors", "/rank-00001.safetensors"}) {
    std::ofstream(folder_ + "/checkpoints/checkpoint-00000001" + name,
                  std::ios::binary)
        << ContentOf(std::string(kTestData) + "checkpoint_v1" + name);
  }
  const Json report = Train({checkpoint_, "--ranks=3", "--batch=2"});
  EXPECT_EQ(report["first_step"], 4);
  EXPECT_THAT(report["losses"].get<std::vector<double>>(),
              AreTheLossesOf("usual"));
}

TEST_F(Gpt2Test, RefusesBadInputWithOneMessage) {
  ExpectRefusal({"--steps=9"}, "too few tokens: 577, where 9 steps .* 649");
  ExpectRefusal({"--context=17"}, "only 16 positions");
  ExpectRefusal({"--dropout=nan"}, "--dropout must be from 0 to 1");
  ExpectRefusal({"--output=" + model_ + "/."}, "would overwrite the model");
  std::ofstream(folder_ + "/text") << "Some text.";
  ExpectRefusal({"--tokens=" + folder_ + "/text"},
                "token 0 of .* only 50; .*prepare.py");

  const Json config = Json::parse(ContentOf(model_ + "/config.json"));
  for (const auto& [key, value, pattern] :
       std::vector<std::tuple<std::string, Json, std::string>>{
           {"model_type", "llama", "config.json: model_type .*llama"},
           {"n_head", 2.5, "config.json: n_head cannot be 2.5"},
           {"n_layer", 1, "no place for its tensor .transformer.h.1"},
           {"n_layer", 3, "no tensor transformer.h.2.ln_1.weight"},
           {"vocab_size", 51,
            "transformer.wte.weight is .50, 12., .* should be .51, 12."}}) {
    Json changed = config;
    changed[key] = value;
    std::ofstream(model_ + "/config.json") << changed;
    ExpectRefusal({}, pattern);
  }
  fs::resize_file(model_ + "/model.safetensors", 20000);
  ExpectRefusal({}, "cut short: tensor .transformer.wte.weight");
}

}  // namespace
}  // namespace tandem::test
