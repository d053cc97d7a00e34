// A Fashion-MNIST classifier whose layers live on different workers. Worker 0
// puts several micro-batches in flight, and runs one backward pass through them
// all.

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
using Parameters = std::vector<Remote<Variable>>;

constexpr int kLayers = 3;
constexpr int64_t kMicroBatches = 4;
constexpr int64_t kMicroBatchSize = 32;
constexpr int64_t kBatchSize = kMicroBatches * kMicroBatchSize;

// What every worker does: it serves its stage, and hands on to the next.
absl::Status ServeStage(Agent& agent, const Runtime& runtime) {
  std::mt19937_64 random(absl::GetFlag(FLAGS_seed));
  TANDEM_ASSIGN_OR_RETURN(
      const Mlp whole, Mlp::Create({kPixels, 256, 128, kClasses}, random, {}));
  const auto start_of = [&](int stage) {
    return whole.parameters.begin() + 2 * (stage * kLayers / agent.size());
  };
  const Mlp stage = {{start_of(agent.rank()), start_of(agent.rank() + 1)}};
  const Client client = agent;

  TANDEM_RETURN_IF_ERROR(agent.Register("forward", [client,
                                                    stage](const Variable& x) {
    if (client.rank() + 1 == client.size()) return Future<Variable>(stage(x));
    return client.Call<Variable>(client.rank() + 1, "forward", Relu(stage(x)));
  }));
  TANDEM_RETURN_IF_ERROR(agent.Register("parameters", [client, stage] {
    Parameters kept;
    for (const Variable& parameter : stage.parameters) {
      kept.push_back(client.Keep(parameter));
    }
    return kept;
  }));
  TANDEM_RETURN_IF_ERROR(agent.Register(
      "gradient",
      [](const Remote<Variable>& parameter) -> absl::StatusOr<Tensor> {
        TANDEM_ASSIGN_OR_RETURN(const Context context, Context::Current());
        TANDEM_ASSIGN_OR_RETURN(const auto local, parameter.Local());
        return context.grad(*local);
      }));
  return agent.Register("contexts left", [runtime] {
    runtime.AwaitNoContexts(absl::Seconds(5));
    return runtime.num_contexts();
  });
}

// Leaves the gradients of the batch's mean loss in `context`.
absl::Status RunBatch(const Client& client, const Context& context,
                      const Batch& batch) {
  std::vector<Future<Variable>> logits;
  for (int64_t first = 0; first < kBatchSize; first += kMicroBatchSize) {
    const Variable images = Slice(Variable::Constant(batch.images), 0, first,
                                  first + kMicroBatchSize);
    logits.push_back(client.Call<Variable>(0, "forward", images));
  }
  TANDEM_ASSIGN_OR_RETURN(const auto parts, tandem::Collect(logits).Wait());
  return context.Backward(CrossEntropy(Concatenate(parts, 0), batch.labels));
}

// The most by which a gradient in the thread's context differs from that of a
// copy of the model in this process.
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

// What worker 0 does besides.
absl::Status Train(const Client& client, const Runtime& runtime) {
  TANDEM_ASSIGN_OR_RETURN(const FashionMnist data,
                          FashionMnist::Load(absl::GetFlag(FLAGS_data)));
  if (data.train.size() < kBatchSize) {
    return tandem::InvalidArgument(
        "%d training images are too few for a batch of %d", data.train.size(),
        kBatchSize);
  }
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

absl::Status CheckWorkers(int workers) {
  if (workers >= 1 && workers <= kLayers) return absl::OkStatus();
  return tandem::InvalidArgument(
      "the model has %d layers, so it cannot have %d workers", kLayers,
      workers);
}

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
  tandem::autograd::LimitMatMulThreads(1);
  // A stage works on one micro-batch at a time.
  TANDEM_ASSIGN_OR_RETURN(const auto agent, Agent::Create({.threads = 1}));
  TANDEM_RETURN_IF_ERROR(CheckWorkers(agent->size()));
  TANDEM_ASSIGN_OR_RETURN(const Runtime runtime, Runtime::Create(*agent));
  TANDEM_RETURN_IF_ERROR(ServeStage(*agent, runtime));
  agent->Start();
  if (agent->rank() == 0) TANDEM_RETURN_IF_ERROR(Train(*agent, runtime));
  return agent->Shutdown();  // It serves until all have got here.
}

}  // namespace
}  // namespace example

int main(int argc, char** argv) {
  return tandem::RunProgram(argc, argv,
                            {.usage = "Trains a classifier for Fashion-MNIST "
                                      "that is split across workers."},
                            example::Main);
}
