// How to train a model on several processes with data parallelism, as PyTorch's
// DistributedDataParallel does. The model is a classifier for Fashion-MNIST.
//
//   tools/bazel run //examples/train -- --ranks=2 --epochs=3
//
// Each process, or rank, does this:
//   1. It joins the job's process group (Main).
//   2. It builds the model, and wraps its parameters in DataParallel (Train).
//   3. It trains on its own share of the batches. Backward averages the
//      gradients over all ranks, so the replicas stay identical (TrainEpoch).
//
// The program starts its own ranks, unless a launcher such as torchrun or
// mpiexec has started it as one. Errors are absl::Status values, which
// TANDEM_RETURN_IF_ERROR and TANDEM_ASSIGN_OR_RETURN pass up to main().
//
// docs/guides/training.md is the guide.

#include <algorithm>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "absl/flags/flag.h"
#include "fashion_mnist.h"
#include "mlp.h"
#include "progress_bar.h"
#include "report.h"
#include "tandem/allocator/caching_allocator.h"
#include "tandem/autograd/autograd.h"
#include "tandem/autograd/ddp/data_parallel.h"
#include "tandem/c10d/c10d.h"
#include "tandem/core/program.h"
#include "tandem/core/status.h"

ABSL_FLAG(int, ranks, 2,
          "How many processes to start. Under a launcher, this is one of its "
          "ranks instead.");
ABSL_FLAG(int, epochs, 3, "Passes over the training set.");
ABSL_FLAG(uint64_t, seed, 0,
          "Seeds the weights and the order of the examples.");
ABSL_FLAG(std::string, data, "/usr/share/datasets/fashion-mnist",
          "The folder of the four IDX files.");
ABSL_FLAG(
    std::string, backend, "",
    "shm, tcp, hybrid, ucx or gloo. By default TANDEM_BACKEND, or by where the "
    "ranks are.");
ABSL_FLAG(absl::Duration, timeout, absl::Minutes(1),
          "How long a rank waits for another, as in 30s.");
ABSL_FLAG(std::string, report, "", "A file to write the results to, as JSON.");

namespace example {
namespace {

using tandem::Allocator;
using tandem::Tensor;
using tandem::autograd::Sgd;
using tandem::autograd::Variable;
using tandem::autograd::ddp::DataParallel;
using tandem::c10d::ProcessGroup;

constexpr int64_t kBatchSize = 64;  // On each rank.
constexpr double kLearningRate = 0.1;

// Returns the sum of `value` over all ranks, each of which must call this.
// Tensor::Borrow wraps existing memory without a copy. AllReduce works in place
// and returns a future, and Wait blocks until the result is there.
absl::StatusOr<double> SumOverRanks(const ProcessGroup& group, double value) {
  TANDEM_RETURN_IF_ERROR(
      group.AllReduce(Tensor::Borrow(absl::MakeSpan(&value, 1))).Wait());
  return value;
}

// Trains for one pass over `examples`, and returns the mean loss over all
// ranks. Every rank's `random` has the same state, so all shuffle alike, and
// each takes different batches of that order.
absl::StatusOr<double> TrainEpoch(const ProcessGroup& group, const Mlp& model,
                                  const Examples& examples,
                                  const Allocator& allocator,
                                  std::mt19937_64& random) {
  std::vector<int64_t> order(examples.size());
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), random);

  // Every rank must make the same number of steps, so the remainder is dropped.
  const int64_t steps = examples.size() / (kBatchSize * group.size());
  ProgressBar bar("training", steps, /*enabled=*/group.rank() == 0);
  Sgd sgd(model.parameters, {.learning_rate = kLearningRate});
  double total_loss = 0;
  for (int64_t step = 0; step < steps; ++step) {
    const int64_t first = (step * group.size() + group.rank()) * kBatchSize;
    TANDEM_ASSIGN_OR_RETURN(
        const Batch batch,
        examples.Gather({&order[first], kBatchSize}, allocator));
    const Variable loss = CrossEntropy(model(batch.images), batch.labels);
    TANDEM_RETURN_IF_ERROR(Backward(loss));  // Also averages the gradients.
    TANDEM_RETURN_IF_ERROR(sgd.Step());
    sgd.ClearGrads();
    total_loss += *loss.value().data<float>();
    bar.Update(step + 1);
  }
  return SumOverRanks(group, total_loss / (steps * group.size()));
}

// Returns the fraction of `examples` that the model classifies correctly. The
// ranks divide the examples among them, so every rank must call this.
absl::StatusOr<double> Accuracy(const ProcessGroup& group, const Mlp& model,
                                const Examples& examples,
                                const Allocator& allocator) {
  int64_t correct = 0;
  for (int64_t first = group.rank() * kBatchSize; first < examples.size();
       first += group.size() * kBatchSize) {
    std::vector<int64_t> indices(std::min(kBatchSize, examples.size() - first));
    std::iota(indices.begin(), indices.end(), first);
    TANDEM_ASSIGN_OR_RETURN(const Batch batch,
                            examples.Gather(indices, allocator));
    const Variable logits = model(batch.images);
    // An error in the forward pass travels in its result. With no Backward to
    // return it, check for it here.
    TANDEM_RETURN_IF_ERROR(logits.status());
    correct += batch.CountCorrect(logits.value());
  }
  TANDEM_ASSIGN_OR_RETURN(const double total, SumOverRanks(group, correct));
  return total / examples.size();
}

// Loads the data set from --data, and checks that it has at least one batch for
// each of `ranks` ranks.
absl::StatusOr<FashionMnist> LoadDataFor(int64_t ranks) {
  TANDEM_ASSIGN_OR_RETURN(FashionMnist data,
                          FashionMnist::Load(absl::GetFlag(FLAGS_data)));
  if (data.train.size() >= kBatchSize * ranks) return data;
  return tandem::InvalidArgument(
      "%d training images are too few for %d ranks with batches of %d",
      data.train.size(), ranks, kBatchSize);
}

// Runs one rank: builds the model, trains and evaluates it for --epochs, and
// closes the group. Only rank 0 prints, and writes the report.
absl::Status Train(const ProcessGroup& group) {
  const std::string report_path =
      group.rank() == 0 ? absl::GetFlag(FLAGS_report) : "";
  TANDEM_RETURN_IF_ERROR(Report::CheckWritable(report_path));
  TANDEM_ASSIGN_OR_RETURN(const FashionMnist data, LoadDataFor(group.size()));
  // Matrix products this small gain nothing from more threads. For a larger
  // model, pass group.cores_per_rank().
  tandem::autograd::LimitMatMulThreads(1);
  // A caching allocator reuses freed blocks, so later steps need no new memory
  // from the system. An operation allocates its result from its input's
  // allocator.
  TANDEM_ASSIGN_OR_RETURN(
      const auto allocator,
      tandem::allocator::CachingAllocator::Create(tandem::Device::Cpu()));
  std::mt19937_64 random(absl::GetFlag(FLAGS_seed));
  TANDEM_ASSIGN_OR_RETURN(
      const Mlp model,
      Mlp::Create({kPixels, 256, 128, kClasses}, random, allocator));
  // This gives every rank the parameters of rank 0. For as long as `parallel`
  // lives, Backward also averages their gradients over the group.
  TANDEM_ASSIGN_OR_RETURN(const DataParallel parallel,
                          DataParallel::Create(group, model.parameters));

  Report report;
  const int epochs = absl::GetFlag(FLAGS_epochs);
  for (int epoch = 1; epoch <= epochs; ++epoch) {
    // The first epoch's count includes the memory of the model.
    const size_t calls_before =
        epoch == 1 ? 0 : allocator.stats().backing_calls;
    const tandem::Stopwatch stopwatch;
    TANDEM_ASSIGN_OR_RETURN(
        const double loss,
        TrainEpoch(group, model, data.train, allocator, random));
    report.epoch_seconds.push_back(absl::ToDoubleSeconds(stopwatch.Elapsed()));
    report.backing_calls = allocator.stats().backing_calls - calls_before;
    TANDEM_ASSIGN_OR_RETURN(report.test_accuracy,
                            Accuracy(group, model, data.test, allocator));
    if (group.rank() == 0) {
      absl::PrintF("epoch %d/%d: loss %.4f, test accuracy %.2f%%, %.3f s\n",
                   epoch, epochs, loss, 100 * report.test_accuracy,
                   report.epoch_seconds.back());
    }
  }

  TANDEM_RETURN_IF_ERROR(report.Inspect(group, model.parameters));
  TANDEM_RETURN_IF_ERROR(report.Write(report_path));
  return report.replicas_identical
             ? group.Close()
             : tandem::DataLoss("the ranks' models have drifted apart");
}

// Runs first in the process that the user started, which checks the flags and
// launches --ranks copies of this program, and then in each copy, as a rank.
absl::Status Main(const tandem::CommandLine& line) {
  if (absl::GetFlag(FLAGS_epochs) < 1) {
    return tandem::InvalidArgument("--epochs must be at least 1, not %d",
                                   absl::GetFlag(FLAGS_epochs));
  }
  TANDEM_ASSIGN_OR_RETURN(
      const auto backend,
      tandem::c10d::BackendByName(absl::GetFlag(FLAGS_backend)));
  if (!tandem::c10d::StartedByLauncher()) {
    // Check the files before launching, so that a problem is reported once and
    // not by every rank.
    TANDEM_RETURN_IF_ERROR(Report::CheckWritable(absl::GetFlag(FLAGS_report)));
    TANDEM_RETURN_IF_ERROR(LoadDataFor(absl::GetFlag(FLAGS_ranks)).status());
    return tandem::c10d::Launch({.command = line.command,
                                 .ranks = absl::GetFlag(FLAGS_ranks),
                                 .prefix_output = false});
  }
  // InitProcessGroup reads this process's rank and the store's address from the
  // launcher's environment variables, and returns once all ranks have joined.
  TANDEM_ASSIGN_OR_RETURN(
      const ProcessGroup group,
      tandem::c10d::InitProcessGroup(
          {.timeout = absl::GetFlag(FLAGS_timeout), .backend = backend}));
  // CatchExceptions turns a std::bad_alloc into an error.
  absl::Status status = tandem::CatchExceptions([&] { return Train(group); });
  if (!status.ok()) {
    group.Abort(tandem::MessageOf(status));  // Tells the peers why.
  }
  return status;
}

}  // namespace
}  // namespace example

int main(int argc, char** argv) {
  // RunProgram parses the flags, calls Main, and turns an error into a one-line
  // message and an exit code.
  return tandem::RunProgram(
      argc, argv,
      {.usage = "Trains a classifier for Fashion-MNIST on several ranks."},
      example::Main);
}
