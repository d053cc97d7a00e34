// Tests distributed autograd on random programs that call each other across
// workers. Each is compared with the same program run in one process, or has an
// error or a death injected into its backward pass.

#include <algorithm>
#include <csignal>
#include <cstdint>
#include <functional>
#include <random>
#include <stdexcept>
#include <string>
#include <tuple>
#include <vector>

#include "absl/flags/flag.h"
#include "tandem/autograd/testing/helpers.h"
#include "tandem/core/deadline.h"
#include "tests/rpc/support/job.h"

ABSL_FLAG(int, graphs, 30,
          "How many random graphs to try for each number of workers.");

namespace tandem::test {
namespace {

using distributed::Context;
using distributed::ScopedContext;

// Describes one random program. The seed determines all that it does.
struct Program {
  static constexpr char kRpcName[] = "program";
  static auto Fields(auto& self) {
    return std::tie(self.seed, self.depth, self.faulty_seed, self.kills);
  }

  uint64_t seed = 0;
  int depth = 0;  // How many more levels of nested calls it may make.
  // The seed of the one program whose backward step fails, or 0 for none.
  uint64_t faulty_seed = 0;
  // Whether that failure kills the worker's process, rather than throwing.
  bool kills = false;
};

// What a program needs of the worker that it runs on, real or simulated.
struct WorkerEnvironment {
  int size;  // The number of workers.
  Variable parameter;
  // Runs a nested program on `worker`.
  std::function<Future<Variables>(int worker, const Program&, const Variables&)>
      call;
  // Is called when the backward pass reaches the program's first result.
  std::function<void()> on_backward;
};

// Returns a new parameter whose values depend only on `worker`.
Variable ParameterOf(int worker) {
  std::mt19937 random(worker);
  return Variable::Parameter(Random({3}, random));
}

// Runs `program` on the inputs `values`, and returns two results. Each of its
// eight steps applies an operation or starts a nested program, using earlier
// values chosen at random. Several calls may be in flight at once, and many
// values go unused.
absl::StatusOr<Variables> Evaluate(const Program& program, Variables values,
                                   const WorkerEnvironment& environment) {
  std::mt19937_64 random(program.seed);
  values.push_back(environment.parameter);
  // Picks a value, favouring recent ones so that the graph grows deep.
  const auto any = [&] {
    return values[std::max(random() % values.size(), random() % values.size())];
  };
  std::vector<Future<Variables>> calls;
  for (int step = 0; step < 8; ++step) {
    const Variable a = any();
    const Variable b = any();
    const uint64_t choice = random() % 6;
    if (choice < 2 && program.depth > 0) {
      const auto worker = static_cast<int>(random() % environment.size);
      calls.push_back(environment.call(
          worker,
          {random(), program.depth - 1, program.faulty_seed, program.kills},
          {a, random() % 4 == 0 ? b.Detach() : b}));
    } else {
      values.push_back(choice == 2   ? a * b
                       : choice == 3 ? Tanh(a)
                                     : Sigmoid(a - b));
    }
    // Wait for a random number of the calls, and for all in the last step.
    for (; !calls.empty() && (step == 7 || random() % 2 == 0);
         calls.pop_back()) {
      TANDEM_ASSIGN_OR_RETURN(const Variables results, calls.back().Wait());
      values.insert(values.end(), results.begin(), results.end());
    }
  }
  const Variable first = any();
  const Variable tapped = BackwardProbe::On(
      first + environment.parameter,
      [hook = environment.on_backward](const auto&, const Variable& gradient) {
        hook();
        return gradient;
      });
  return Variables{tapped, any()};
}

// Registers "evaluate", which runs a program and injects its failure, and
// "grad", which returns the gradient of the worker's parameter in the call's
// context.
void RegisterPrograms(Worker& worker) {
  const rpc::Client client = worker.agent();
  const Variable parameter = ParameterOf(client.rank());
  worker.Register("evaluate", [client, parameter](const Program& program,
                                                  const Variables& arguments) {
    const auto call = [&](int to, const Program& inner,
                          const Variables& values) {
      return client.Call<Variables>(to, "evaluate", inner, values);
    };
    return Evaluate(program, arguments,
                    {client.size(), parameter, call, [program] {
                       if (program.seed != program.faulty_seed) return;
                       if (program.kills) std::raise(SIGKILL);
                       throw std::runtime_error("boom");
                     }});
  });
  worker.Register("grad",
                  [parameter] { return Context::Current()->grad(parameter); });
}

// The levels of nested calls below the top program.
constexpr int kDepth = 3;

// Runs a program and its backward pass in this process with ordinary autograd,
// simulating `size` workers, to get the expected gradients.
struct LocalReference {
  LocalReference(int size, uint64_t seed) {
    for (int worker = 0; worker < size; ++worker) {
      parameters.push_back(ParameterOf(worker));
    }
    EXPECT_OK(Backward(LossOf(Call(0, {seed, kDepth}, {}).Wait().value())));
  }

  static Variable LossOf(const Variables& results) {
    return Sum(results[0] * results[1]);
  }

  // Stands in for a remote call, by evaluating `program` at once with the
  // parameter of `worker`.
  Future<Variables> Call(int worker, const Program& program,
                         const Variables& arguments) {
    return Future<Variables>(
        Evaluate(program, arguments,
                 {static_cast<int>(parameters.size()), parameters[worker],
                  std::bind_front(&LocalReference::Call, this),
                  [=, this] { reached.emplace_back(worker, program.seed); }}));
  }

  Variables parameters;  // By worker.
  // The worker and seed of each program that the backward pass reached, and in
  // which a failure can therefore be injected.
  std::vector<std::pair<int, uint64_t>> reached;
};

// Runs `program` across the job's workers, starting on worker 0, and returns
// its loss.
Variable DistributedLoss(const Job& job, const Program& program) {
  return LocalReference::LossOf(
      job->Call<Variables>(0, "evaluate", program, Variables()).Wait().value());
}

// The parameter is the number of workers.
class RandomGraphsTest : public ::testing::TestWithParam<int> {
 protected:
  // Runs the backward pass, and tracks the slowest for the log. No test asserts
  // on the time.
  absl::Status TimedBackward(const Context& context, const Variable& loss) {
    const Stopwatch stopwatch;
    absl::Status status = context.Backward(loss);
    slowest_ = std::max(slowest_, stopwatch.Elapsed());
    return status;
  }
  void TearDown() override {
    absl::PrintF("the slowest pass took %s\n", absl::FormatDuration(slowest_));
  }

 private:
  absl::Duration slowest_;
};
INSTANTIATE_TEST_SUITE_P(, RandomGraphsTest, ::testing::Values(2, 3, 4),
                         ::testing::PrintToStringParamName());

TEST_P(RandomGraphsTest, GiveOneProcesssGradients) {
  const Job job =
      StartJob<RegisterPrograms>({.size = GetParam(), .threads = 2});
  int remote_gradients = 0;
  for (int seed = 1; seed <= absl::GetFlag(FLAGS_graphs); ++seed) {
    SCOPED_TRACE(seed);
    const LocalReference reference(GetParam(), seed);
    const ScopedContext context(job.runtime());
    ASSERT_OK(TimedBackward(
        context, DistributedLoss(job, {static_cast<uint64_t>(seed), kDepth})));
    for (int worker = 0; worker < GetParam(); ++worker) {
      const absl::StatusOr<Tensor> gradient =
          job->Call<Tensor>(worker, "grad").Wait();
      EXPECT_THAT(gradient.ok() ? Values(*gradient) : std::vector<double>(),
                  ::testing::Pointwise(::testing::DoubleNear(1e-10),
                                       Grad(reference.parameters[worker])));
      remote_gradients += worker > 0 && gradient.ok() ? 1 : 0;
    }
  }
  EXPECT_GT(remote_gradients, absl::GetFlag(FLAGS_graphs) / 3);
  EXPECT_EQ(job.CountContexts(), 0);
}

TEST_P(RandomGraphsTest, EndInAnInjectedError) {
  const Job job =
      StartJob<RegisterPrograms>({.size = GetParam(), .threads = 2});
  for (int seed = 1; seed <= absl::GetFlag(FLAGS_graphs); ++seed) {
    SCOPED_TRACE(seed);
    const LocalReference reference(GetParam(), seed);
    const auto [worker, faulty] =
        reference.reached[std::mt19937(seed)() % reference.reached.size()];
    const ScopedContext context(job.runtime());
    EXPECT_THAT(
        TimedBackward(context,
                      DistributedLoss(
                          job, {static_cast<uint64_t>(seed), kDepth, faulty})),
        FailsWith(absl::StatusCode::kUnknown,
                  worker == 0 ? "^backward of BackwardProbe.*boom"
                              : absl::StrFormat(
                                    "worker%d: backward of BackwardProbe.*boom",
                                    worker)));
  }
  EXPECT_EQ(job.CountContexts(), 0);
}

TEST_P(RandomGraphsTest, EndInAnInjectedDeath) {
  for (int seed = 1, left = absl::GetFlag(FLAGS_graphs) / 6; left > 0; ++seed) {
    SCOPED_TRACE(seed);
    LocalReference reference(GetParam(), seed);
    // Worker 0 is the test's own process, which must not be killed.
    std::erase_if(reference.reached,
                  [](const auto& program) { return program.first == 0; });
    if (reference.reached.empty()) continue;
    --left;
    const auto [worker, faulty] =
        reference.reached[std::mt19937(seed)() % reference.reached.size()];
    Job job = StartJob<RegisterPrograms>({.size = GetParam(), .threads = 2});
    job.ExpectDeath(worker);
    {
      const ScopedContext context(job.runtime());
      const absl::Status error = TimedBackward(
          context, DistributedLoss(job, {static_cast<uint64_t>(seed), kDepth,
                                         faulty, true}));
      EXPECT_THAT(error, FailsWith(absl::StatusCode::kUnavailable, "died"));
      EXPECT_THAT(c10d::RanksAtFault(error), ::testing::ElementsAre(worker));
    }
    EXPECT_EQ(job.CountContexts(), 0);
  }
}

}  // namespace
}  // namespace tandem::test
