// Seeded programs that call each other, across workers and in one process.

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

// A call of a random program.
struct Program {
  static constexpr char kRpcName[] = "program";
  static auto Fields(auto& self) {
    return std::tie(self.seed, self.depth, self.faulty_seed, self.kills);
  }

  uint64_t seed = 0;
  int depth = 0;
  uint64_t faulty_seed = 0;  // Of the program whose backward fails.
  bool kills = false;
};

struct Surroundings {
  int size;
  Variable parameter;
  std::function<Future<Variables>(int worker, const Program&, const Variables&)>
      call;
  std::function<void()> on_backward;
};

Variable ParameterOf(int worker) {
  std::mt19937 random(worker);
  return Variable::Parameter(Random({3}, random));
}

// Has two results. Several calls may be in flight, and much goes unused.
absl::StatusOr<Variables> Evaluate(const Program& program, Variables values,
                                   const Surroundings& around) {
  std::mt19937_64 random(program.seed);
  values.push_back(around.parameter);
  const auto any = [&] {
    return values[std::max(random() % values.size(), random() % values.size())];
  };
  std::vector<Future<Variables>> calls;
  for (int step = 0; step < 8; ++step) {
    const Variable a = any();
    const Variable b = any();
    const uint64_t choice = random() % 6;
    if (choice < 2 && program.depth > 0) {
      const auto worker = static_cast<int>(random() % around.size);
      calls.push_back(around.call(
          worker,
          {random(), program.depth - 1, program.faulty_seed, program.kills},
          {a, random() % 4 == 0 ? b.Detach() : b}));
    } else {
      values.push_back(choice == 2   ? a * b
                       : choice == 3 ? Tanh(a)
                                     : Sigmoid(a - b));
    }
    for (; !calls.empty() && (step == 7 || random() % 2 == 0);
         calls.pop_back()) {
      TANDEM_ASSIGN_OR_RETURN(const Variables results, calls.back().Wait());
      values.insert(values.end(), results.begin(), results.end());
    }
  }
  const Variable first = any();
  const Variable tapped = Tap::On(
      first + around.parameter,
      [hook = around.on_backward](const auto&, const Variable& gradient) {
        hook();
        return gradient;
      });
  return Variables{tapped, any()};
}

void Programs(Worker& worker) {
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

constexpr int kDepth = 3;

// The same program in one process.
struct Reference {
  Reference(int size, uint64_t seed) {
    for (int worker = 0; worker < size; ++worker) {
      parameters.push_back(ParameterOf(worker));
    }
    EXPECT_OK(Backward(LossOf(Call(0, {seed, kDepth}, {}).Wait().value())));
  }

  static Variable LossOf(const Variables& results) {
    return Sum(results[0] * results[1]);
  }

  Future<Variables> Call(int worker, const Program& program,
                         const Variables& arguments) {
    return Future<Variables>(
        Evaluate(program, arguments,
                 {static_cast<int>(parameters.size()), parameters[worker],
                  std::bind_front(&Reference::Call, this),
                  [=, this] { reached.emplace_back(worker, program.seed); }}));
  }

  Variables parameters;
  std::vector<std::pair<int, uint64_t>>
      reached;  // The programs that backward ran through.
};

Variable LossAcross(const Job& job, const Program& program) {
  return Reference::LossOf(
      job->Call<Variables>(0, "evaluate", program, Variables()).Wait().value());
}

class RandomGraphsTest : public ::testing::TestWithParam<int> {
 protected:
  // For the log: nothing asserts on it.
  absl::Status Timed(const Context& context, const Variable& loss) {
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
  const Job job = StartJob<Programs>({.size = GetParam(), .threads = 2});
  int remote_gradients = 0;
  for (int seed = 1; seed <= absl::GetFlag(FLAGS_graphs); ++seed) {
    SCOPED_TRACE(seed);
    const Reference reference(GetParam(), seed);
    const ScopedContext context(job.runtime());
    ASSERT_OK(
        Timed(context, LossAcross(job, {static_cast<uint64_t>(seed), kDepth})));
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
  const Job job = StartJob<Programs>({.size = GetParam(), .threads = 2});
  for (int seed = 1; seed <= absl::GetFlag(FLAGS_graphs); ++seed) {
    SCOPED_TRACE(seed);
    const Reference reference(GetParam(), seed);
    const auto [worker, faulty] =
        reference.reached[std::mt19937(seed)() % reference.reached.size()];
    const ScopedContext context(job.runtime());
    EXPECT_THAT(
        Timed(context,
              LossAcross(job, {static_cast<uint64_t>(seed), kDepth, faulty})),
        FailsWith(
            absl::StatusCode::kUnknown,
            worker == 0
                ? "^backward of Tap.*boom"
                : absl::StrFormat("worker%d: backward of Tap.*boom", worker)));
  }
  EXPECT_EQ(job.CountContexts(), 0);
}

TEST_P(RandomGraphsTest, EndInAnInjectedDeath) {
  for (int seed = 1, left = absl::GetFlag(FLAGS_graphs) / 6; left > 0; ++seed) {
    SCOPED_TRACE(seed);
    Reference reference(GetParam(), seed);
    std::erase_if(reference.reached,
                  [](const auto& program) { return program.first == 0; });
    if (reference.reached.empty()) continue;
    --left;
    const auto [worker, faulty] =
        reference.reached[std::mt19937(seed)() % reference.reached.size()];
    Job job = StartJob<Programs>({.size = GetParam(), .threads = 2});
    job.ExpectDeath(worker);
    {
      const ScopedContext context(job.runtime());
      const absl::Status error = Timed(
          context,
          LossAcross(job, {static_cast<uint64_t>(seed), kDepth, faulty, true}));
      EXPECT_THAT(error, FailsWith(absl::StatusCode::kUnavailable, "died"));
      EXPECT_THAT(c10d::RanksAtFault(error), ::testing::ElementsAre(worker));
    }
    EXPECT_EQ(job.CountContexts(), 0);
  }
}

}  // namespace
}  // namespace tandem::test
