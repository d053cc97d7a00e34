// How to combine RPC, distributed autograd and data parallelism in one model. A
// parameter server holds an embedding table. Two trainers look words up in it
// by RPC, and feed the result to a small dense network, of which each has a
// replica.
//
//   tools/bazel run //examples/parameter_server
//
//   trainer 0 --+                    The table's gradients go back to the
//       |       +-- RPC -- server    server through distributed autograd. The
//   trainer 1 --+                    dense ones are averaged by DataParallel.
//
// The task is synthetic: classify a bag of words by its topic, which half of
// its words share. Start reading at Main. docs/guides/distributed-autograd.md
// is the guide.

#include <algorithm>
#include <cstdint>
#include <random>
#include <string>
#include <vector>

#include "absl/flags/flag.h"
#include "examples/train/fashion_mnist.h"
#include "examples/train/mlp.h"
#include "examples/train/report.h"
#include "tandem/autograd/autograd.h"
#include "tandem/autograd/ddp/data_parallel.h"
#include "tandem/autograd/distributed/optimizer.h"
#include "tandem/c10d/c10d.h"
#include "tandem/core/program.h"

ABSL_FLAG(int, steps, 500, "How many batches each trainer trains on.");
ABSL_FLAG(std::string, report, "", "A file to write the results to, as JSON.");

namespace example {
namespace {

using tandem::DType;
using tandem::Tensor;
using tandem::autograd::Variable;
using tandem::autograd::ddp::DataParallel;
using tandem::autograd::distributed::DistributedOptimizer;
using tandem::autograd::distributed::Runtime;
using tandem::autograd::distributed::ScopedContext;
using tandem::c10d::ProcessGroup;
using tandem::c10d::rpc::Agent;
using tandem::c10d::rpc::Remote;

constexpr int kServer = 2;  // The trainers are ranks 0 and 1.
// The size of the vocabulary. The topic of word w is w % kClasses.
constexpr int64_t kWords = 1000;
constexpr int64_t kWidth = 16;   // The length of an embedding.
constexpr int64_t kBagSize = 8;  // The number of words in a bag.
constexpr tandem::autograd::AdamOptions kAdam = {.learning_rate = 0.01};

// Returns `count` random bags of words, labelled with their topics. It reuses
// Batch, whose `images` here are word numbers: int64 [count, kBagSize].
absl::StatusOr<Batch> DrawBags(int64_t count, std::mt19937_64& random) {
  Batch batch;
  TANDEM_ASSIGN_OR_RETURN(batch.images,
                          Tensor::Empty({count, kBagSize}, DType::kInt64));
  TANDEM_ASSIGN_OR_RETURN(batch.labels, Tensor::Empty({count}, DType::kInt64));
  int64_t* word = batch.images.data<int64_t>();
  for (int64_t bag = 0; bag < count; ++bag) {
    const int64_t topic = batch.labels.data<int64_t>()[bag] =
        random() % kClasses;
    for (int64_t i = 0; i < kBagSize; ++i, ++word) {
      *word = random() % kWords;
      // Move every other word to a neighbour that has the bag's topic.
      if (i % 2 == 0) *word += topic - *word % kClasses;
    }
  }
  return batch;
}

// Sets up the server: creates the embedding table, and registers the two
// functions that the trainers call.
absl::Status ServeTable(Agent& agent) {
  TANDEM_ASSIGN_OR_RETURN(const Tensor rows,
                          Tensor::Empty({kWords, kWidth}, DType::kFloat32));
  std::mt19937_64 random(0);
  std::normal_distribution<float> draw(0, 0.1F);
  std::generate_n(rows.data<float>(), rows.numel(),
                  [&] { return draw(random); });
  const Variable table = Variable::Parameter(rows, "table");
  // "table" returns a Remote, a reference to the table that leaves it on this
  // worker, like PyTorch's RRef. The trainers give it to their optimizers.
  TANDEM_RETURN_IF_ERROR(
      agent.Register("table", [remote = agent.Keep(table)] { return remote; }));
  // "embed" returns the mean embedding of each bag. The result keeps its
  // history, so a trainer's backward pass continues on this worker.
  return agent.Register("embed", [table](const Tensor& bags) {
    return Mean(Embedding(table, bags), {1});
  });
}

// Runs one trainer: trains for --steps batches, and checks that the replicas
// are identical. Trainer 0 then prints the accuracy and writes the report.
absl::Status Train(const Agent& agent, const Runtime& runtime,
                   const ProcessGroup& trainers) {
  std::mt19937_64 random(agent.rank());
  TANDEM_ASSIGN_OR_RETURN(const Mlp dense,
                          Mlp::Create({kWidth, 32, kClasses}, random, {}));
  TANDEM_ASSIGN_OR_RETURN(const DataParallel parallel,
                          DataParallel::Create(trainers, dense.parameters));
  // A DistributedOptimizer updates each parameter on the worker that owns it.
  // It takes Remotes, so Keep wraps the local parameters too.
  std::vector<Remote<Variable>> parameters;
  TANDEM_ASSIGN_OR_RETURN(
      parameters.emplace_back(),
      agent.Call<Remote<Variable>>(kServer, "table").Wait());
  for (const Variable& parameter : dense.parameters) {
    parameters.push_back(agent.Keep(parameter));
  }
  TANDEM_ASSIGN_OR_RETURN(
      const DistributedOptimizer optimizer,
      DistributedOptimizer::Create(runtime, parameters, kAdam));
  // The forward pass. A failed call becomes a Variable that carries the error,
  // which Backward then returns.
  const auto classify = [&](const Batch& batch) {
    const absl::StatusOr<Variable> embedded =
        agent.Call<Variable>(kServer, "embed", batch.images).Wait();
    return embedded.ok() ? dense(*embedded)
                         : Variable::Failed(embedded.status());
  };

  const tandem::Stopwatch stopwatch;
  for (int step = 0; step < absl::GetFlag(FLAGS_steps); ++step) {
    TANDEM_ASSIGN_OR_RETURN(const Batch batch, DrawBags(64, random));
    // A context records the calls of one step, and holds that step's gradients
    // on every worker until the end of this scope.
    const ScopedContext context(runtime);
    // Backward also averages the dense gradients over the trainers. The table's
    // gradient is not averaged: each trainer applies its own.
    TANDEM_RETURN_IF_ERROR(
        context.Backward(CrossEntropy(classify(batch), batch.labels)));
    TANDEM_RETURN_IF_ERROR(optimizer.Step(context));
    // Neither trainer may read the table while the other's step writes it.
    TANDEM_RETURN_IF_ERROR(trainers.Barrier().Wait());
  }

  Report report = {
      .epoch_seconds = {absl::ToDoubleSeconds(stopwatch.Elapsed())}};
  TANDEM_RETURN_IF_ERROR(report.Inspect(trainers, dense.parameters));
  if (!report.replicas_identical) {
    return tandem::DataLoss("the trainers' models have drifted apart");
  }
  if (trainers.rank() != 0) return absl::OkStatus();
  TANDEM_ASSIGN_OR_RETURN(const Batch test, DrawBags(2000, random));
  const Variable logits = classify(test);
  TANDEM_RETURN_IF_ERROR(logits.status());
  report.test_accuracy =
      static_cast<double>(test.CountCorrect(logits.value())) /
      test.labels.numel();
  absl::PrintF("test accuracy %.2f%%, with identical replicas\n",
               100 * report.test_accuracy);
  return report.Write(absl::GetFlag(FLAGS_report));
}

// Runs first in the process that the user started, which launches three copies
// of this program, and then in each copy, as a trainer or as the server.
absl::Status Main(const tandem::CommandLine& line) {
  if (absl::GetFlag(FLAGS_steps) < 1) {
    return tandem::InvalidArgument("--steps must be at least 1, not %d",
                                   absl::GetFlag(FLAGS_steps));
  }
  if (!tandem::c10d::StartedByLauncher()) {
    TANDEM_RETURN_IF_ERROR(Report::CheckWritable(absl::GetFlag(FLAGS_report)));
    return tandem::c10d::Launch(
        {.command = line.command, .ranks = 3, .prefix_output = false});
  }
  // Matrix products this small gain nothing from more threads.
  tandem::autograd::LimitMatMulThreads(1);
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup all,
                          tandem::c10d::InitProcessGroup());
  if (all.size() != 3) {
    return tandem::InvalidArgument("it needs 3 ranks, not %d", all.size());
  }
  // The trainers get a group of their own. On the server, `trainers` is empty.
  TANDEM_ASSIGN_OR_RETURN(const auto trainers, all.Subgroup({0, 1}));
  // The agent makes and serves RPCs, and the runtime adds distributed autograd
  // to it. Create the runtime and register all functions before Start.
  TANDEM_ASSIGN_OR_RETURN(const auto agent, Agent::Create());
  TANDEM_ASSIGN_OR_RETURN(const Runtime runtime, Runtime::Create(*agent));
  if (agent->rank() == kServer) TANDEM_RETURN_IF_ERROR(ServeTable(*agent));
  agent->Start();
  if (trainers) TANDEM_RETURN_IF_ERROR(Train(*agent, runtime, *trainers));
  // Shutdown goes on serving until every worker has called it, so this is where
  // the server spends the whole run.
  return agent->Shutdown();
}

}  // namespace
}  // namespace example

int main(int argc, char** argv) {
  return tandem::RunProgram(argc, argv,
                            {.usage = "Trains an embedding on a server, and a "
                                      "dense part on two trainers."},
                            example::Main);
}
