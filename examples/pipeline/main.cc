// How to split a model across processes with RPC and distributed autograd. Each
// worker holds a stage, which is some consecutive layers of a Fashion-MNIST
// classifier, and passes its output on to the next worker.
//
//   tools/bazel run //examples/pipeline -- --workers=3
//
// Worker 0 also drives the training. For each batch it:
//   1. opens a context, which records the calls between workers;
//   2. sends several micro-batches down the pipeline without waiting, so that
//      the stages work at the same time;
//   3. runs one backward pass through all the micro-batches and workers;
//   4. has a DistributedOptimizer update each parameter where it lives.
//
// Start reading at Main. docs/guides/distributed-autograd.md is the guide.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "absl/flags/flag.h"
#include "examples/train/fashion_mnist.h"
#include "examples/train/mlp.h"
#include "examples/train/report.h"
#include "nlohmann/json.hpp"
#include "tandem/autograd/autograd.h"
#include "tandem/autograd/distributed/optimizer.h"
#include "tandem/c10d/launch.h"
#include "tandem/c10d/launcher_environment.h"
#include "tandem/core/program.h"

ABSL_FLAG(int, workers, 2,
          "How many processes to start: 1 to 3. Under a launcher, this is one "
          "of its ranks instead.");
ABSL_FLAG(int, epochs, 3, "Passes over the training set.");
ABSL_FLAG(uint64_t, seed, 0,
          "Seeds the weights and the order of the examples.");
ABSL_FLAG(std::string, data, "/usr/share/datasets/fashion-mnist",
          "The folder of the four IDX files.");
ABSL_FLAG(std::string, report, "", "A file to write the results to, as JSON.");

namespace example {
namespace {

using tandem::Future;
using tandem::Tensor;
using tandem::autograd::Variable;
using tandem::autograd::distributed::Context;
using tandem::autograd::distributed::DistributedOptimizer;
using tandem::autograd::distributed::Runtime;
using tandem::autograd::distributed::ScopedContext;
using tandem::c10d::rpc::Agent;
using tandem::c10d::rpc::Client;
using tandem::c10d::rpc::Remote;
// A Remote refers to a value that stays on its owner, like PyTorch's RRef.
using Parameters = std::vector<Remote<Variable>>;

constexpr int kLayers = 3;
constexpr int64_t kMicroBatches = 4;
constexpr int64_t kMicroBatchSize = 32;
constexpr int64_t kBatchSize = kMicroBatches * kMicroBatchSize;

// Creates this worker's stage, and registers the functions that others call on
// it. Every worker runs this.
absl::Status ServeStage(Agent& agent, const Runtime& runtime) {
  // Every worker builds the whole model from the same seed, and keeps only its
  // own layers. A layer has two parameters.
  std::mt19937_64 random(absl::GetFlag(FLAGS_seed));
  TANDEM_ASSIGN_OR_RETURN(
      const Mlp whole, Mlp::Create({kPixels, 256, 128, kClasses}, random, {}));
  const auto start_of = [&](int stage) {
    return whole.parameters.begin() + 2 * (stage * kLayers / agent.size());
  };
  const Mlp stage = {{start_of(agent.rank()), start_of(agent.rank() + 1)}};
  // Handlers capture a Client, the copyable handle for making calls.
  const Client client = agent;

  // "forward" runs this stage and all later ones, and returns the logits. It
  // returns the next call's future instead of waiting, which frees this worker
  // for the next micro-batch.
  TANDEM_RETURN_IF_ERROR(agent.Register("forward", [client,
                                                    stage](const Variable& x) {
    if (client.rank() + 1 == client.size()) return Future<Variable>(stage(x));
    return client.Call<Variable>(client.rank() + 1, "forward", Relu(stage(x)));
  }));
  // "parameters" returns references to this stage's parameters.
  TANDEM_RETURN_IF_ERROR(agent.Register("parameters", [client, stage] {
    Parameters remotes;
    for (const Variable& parameter : stage.parameters) {
      remotes.push_back(client.Keep(parameter));
    }
    return remotes;
  }));
  // "gradient" returns a parameter's gradient in the caller's context. Like
  // "contexts left", it serves only this example's checks of itself.
  TANDEM_RETURN_IF_ERROR(agent.Register(
      "gradient",
      [](const Remote<Variable>& parameter) -> absl::StatusOr<Tensor> {
        TANDEM_ASSIGN_OR_RETURN(const Context context, Context::Current());
        TANDEM_ASSIGN_OR_RETURN(const auto local, parameter.Local());
        return context.grad(*local);
      }));
  // "contexts left" returns how many contexts this worker has failed to free.
  return agent.Register("contexts left", [runtime] {
    runtime.AwaitNoContexts(absl::Seconds(5));
    return runtime.num_contexts();
  });
}

// Runs the forward and backward passes of one batch. The gradients of its mean
// loss end up in `context`, on the workers that own the parameters.
absl::Status RunBatch(const Client& client, const Context& context,
                      const Batch& batch) {
  // Call returns at once, so all the micro-batches are in flight together.
  std::vector<Future<Variable>> logits;
  for (int64_t first = 0; first < kBatchSize; first += kMicroBatchSize) {
    const Variable images = Slice(Variable::Constant(batch.images), 0, first,
                                  first + kMicroBatchSize);
    logits.push_back(client.Call<Variable>(0, "forward", images));
  }
  TANDEM_ASSIGN_OR_RETURN(const auto parts, tandem::Collect(logits).Wait());
  return context.Backward(CrossEntropy(Concatenate(parts, 0), batch.labels));
}

// Checks the distributed gradients, which real training need not do. It copies
// the whole model to this process, and differentiates `batch` there. Returns
// the largest difference from the gradients in the calling thread's context.
absl::StatusOr<float> GradientError(const Client& client,
                                    const Parameters& parameters,
                                    const Batch& batch) {
  Mlp copy;
  for (const Remote<Variable>& parameter : parameters) {
    TANDEM_ASSIGN_OR_RETURN(const Variable fetched, parameter.Fetch().Wait());
    copy.parameters.push_back(Variable::Parameter(fetched.value()));
  }
  TANDEM_RETURN_IF_ERROR(
      Backward(CrossEntropy(copy(batch.images), batch.labels)));
  float worst = 0;
  for (size_t i = 0; i < parameters.size(); ++i) {
    TANDEM_ASSIGN_OR_RETURN(
        const Tensor actual,
        client.Call<Tensor>(parameters[i].owner(), "gradient", parameters[i])
            .Wait());
    const Tensor expected = *copy.parameters[i].grad();
    for (int64_t j = 0; j < actual.numel(); ++j) {
      const float error =
          std::abs(actual.data<float>()[j] - expected.data<float>()[j]);
      if (std::isnan(error)) {
        return tandem::DataLoss("parameter %d has a NaN in its gradient", i);
      }
      worst = std::max(worst, error);
    }
  }
  return worst;
}

// Returns the fraction of `examples` that the pipeline classifies correctly.
// Inference needs no context.
absl::StatusOr<double> Accuracy(const Client& client,
                                const Examples& examples) {
  TANDEM_ASSIGN_OR_RETURN(const Batch all, examples.All());
  TANDEM_ASSIGN_OR_RETURN(
      const Variable logits,
      client.Call<Variable>(0, "forward", Variable::Constant(all.images))
          .Wait());
  return static_cast<double>(all.CountCorrect(logits.value())) /
         examples.size();
}

// Drives the training, on worker 0 only, and prints and writes the results.
absl::Status Train(const Client& client, const Runtime& runtime) {
  TANDEM_ASSIGN_OR_RETURN(const FashionMnist data,
                          FashionMnist::Load(absl::GetFlag(FLAGS_data)));
  if (data.train.size() < kBatchSize) {
    return tandem::InvalidArgument(
        "%d training images are too few for a batch of %d", data.train.size(),
        kBatchSize);
  }
  // Collect references to all stages' parameters, for the optimizer.
  Parameters parameters;
  for (int worker = 0; worker < client.size(); ++worker) {
    TANDEM_ASSIGN_OR_RETURN(
        const Parameters more,
        client.Call<Parameters>(worker, "parameters").Wait());
    parameters.insert(parameters.end(), more.begin(), more.end());
  }
  TANDEM_ASSIGN_OR_RETURN(
      const DistributedOptimizer optimizer,
      DistributedOptimizer::Create(
          runtime, parameters,
          tandem::autograd::SgdOptions{.learning_rate = 0.1}));

  std::mt19937_64 random(absl::GetFlag(FLAGS_seed));
  std::vector<int64_t> order(data.train.size());
  std::iota(order.begin(), order.end(), 0);
  double accuracy = 0;
  float max_error = 0;
  for (int epoch = 1; epoch <= absl::GetFlag(FLAGS_epochs); ++epoch) {
    const tandem::Stopwatch stopwatch;
    std::shuffle(order.begin(), order.end(), random);
    for (int64_t first = 0; first + kBatchSize <= data.train.size();
         first += kBatchSize) {
      TANDEM_ASSIGN_OR_RETURN(
          const Batch batch,
          data.train.Gather({&order[first], kBatchSize}, {}));
      // The context and its gradients are freed on every worker at the end of
      // this scope, so there are no gradients to clear.
      const ScopedContext context(runtime);
      TANDEM_RETURN_IF_ERROR(RunBatch(client, context, batch));
      if (first == 0) {
        TANDEM_ASSIGN_OR_RETURN(const float error,
                                GradientError(client, parameters, batch));
        max_error = std::max(max_error, error);
      }
      TANDEM_RETURN_IF_ERROR(optimizer.Step(context));
    }
    const double seconds = absl::ToDoubleSeconds(stopwatch.Elapsed());
    TANDEM_ASSIGN_OR_RETURN(accuracy, Accuracy(client, data.test));
    absl::PrintF("epoch %d: test accuracy %.2f%%, %.3f s\n", epoch,
                 100 * accuracy, seconds);
  }

  int contexts_left = 0;
  for (int worker = 0; worker < client.size(); ++worker) {
    TANDEM_ASSIGN_OR_RETURN(const int left,
                            client.Call<int>(worker, "contexts left").Wait());
    contexts_left += left;
  }
  absl::PrintF(
      "gradients are within %.1e of one process's; %d contexts are left\n",
      max_error, contexts_left);
  const nlohmann::json report = {{"test_accuracy", accuracy},
                                 {"max_gradient_error", max_error},
                                 {"contexts_left", contexts_left}};
  return Report::WriteText(absl::GetFlag(FLAGS_report), report.dump(2));
}

// Returns an error unless each of that many workers can have at least one
// layer.
absl::Status CheckWorkers(int workers) {
  if (workers >= 1 && workers <= kLayers) return absl::OkStatus();
  return tandem::InvalidArgument(
      "the model has %d layers, so it cannot have %d workers", kLayers,
      workers);
}

// Runs first in the process that the user started, which checks the flags and
// launches --workers copies of this program, and then in each copy, as a
// worker.
absl::Status Main(const tandem::CommandLine& line) {
  if (absl::GetFlag(FLAGS_epochs) < 1) {
    return tandem::InvalidArgument("--epochs must be at least 1, not %d",
                                   absl::GetFlag(FLAGS_epochs));
  }
  if (!tandem::c10d::StartedByLauncher()) {
    TANDEM_RETURN_IF_ERROR(CheckWorkers(absl::GetFlag(FLAGS_workers)));
    TANDEM_RETURN_IF_ERROR(Report::CheckWritable(absl::GetFlag(FLAGS_report)));
    TANDEM_RETURN_IF_ERROR(
        FashionMnist::Load(absl::GetFlag(FLAGS_data)).status());
    return tandem::c10d::Launch({.command = line.command,
                                 .ranks = absl::GetFlag(FLAGS_workers),
                                 .prefix_output = false});
  }
  // Matrix products this small gain nothing from more threads.
  tandem::autograd::LimitMatMulThreads(1);
  // The agent makes and serves RPCs. With one handler thread, a stage works on
  // one micro-batch at a time.
  TANDEM_ASSIGN_OR_RETURN(const auto agent, Agent::Create({.threads = 1}));
  TANDEM_RETURN_IF_ERROR(CheckWorkers(agent->size()));
  // The runtime adds distributed autograd to the agent. Create it and register
  // all functions before Start.
  TANDEM_ASSIGN_OR_RETURN(const Runtime runtime, Runtime::Create(*agent));
  TANDEM_RETURN_IF_ERROR(ServeStage(*agent, runtime));
  agent->Start();
  if (agent->rank() == 0) TANDEM_RETURN_IF_ERROR(Train(*agent, runtime));
  // Shutdown goes on serving until every worker has called it, so this is where
  // the other workers spend the whole run.
  return agent->Shutdown();
}

}  // namespace
}  // namespace example

int main(int argc, char** argv) {
  return tandem::RunProgram(argc, argv,
                            {.usage = "Trains a classifier for Fashion-MNIST "
                                      "that is split across workers."},
                            example::Main);
}
