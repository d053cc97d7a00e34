// Tests distributed autograd: gradients across workers, the errors and deaths
// that end a pass, the freeing of contexts, and DistributedOptimizer.

#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "absl/time/clock.h"
#include "tandem/allocator/caching_allocator.h"
#include "tandem/autograd/distributed/optimizer.h"
#include "tandem/autograd/scopes.h"
#include "tandem/autograd/testing/helpers.h"
#include "tests/rpc/support/job.h"

namespace tandem::test {
namespace {

using absl::StatusCode;
using distributed::Context;
using distributed::DistributedOptimizer;
using distributed::ScopedContext;
using ::testing::DoubleNear;
using ::testing::ElementsAre;

// The ranks that a chain of nested calls visits, in order.
using Route = std::vector<int>;

// Gives worker r a scalar weight of r + 2, and registers functions that compute
// with it and report its gradient.
void RegisterLayers(Worker& worker) {
  const rpc::Client client = worker.agent();
  const Latches latches = worker.latches();
  const Variable weight = Scalar(static_cast<float>(client.rank() + 2));
  const std::string& name = client.name();
  worker.Register("weight", [client, weight] { return client.Keep(weight); });
  worker.Register("grad", [weight]() -> absl::StatusOr<Tensor> {
    TANDEM_ASSIGN_OR_RETURN(const Context context, Context::Current());
    return context.grad(weight);
  });
  worker.Register("keep square",
                  [client](const Variable& x) { return client.Keep(x * x); });
  worker.Register("scale on streams", [](const Variable& x) {
    return CopyTo(x, allocator::CachingAllocator::Create(Device::HostStreams())
                         .value()) *
           3.0;
  });
  // "scale" multiplies by this worker's weight, and then by the weight of each
  // worker in `route` through nested calls. The last worker's backward step
  // performs `action`: "throw" throws, and "hold" blocks until "proceed" opens.
  worker.Register(
      "scale", [=](const Variable& x, Route route, const std::string& action) {
        const Variable y = x * weight;
        if (!route.empty()) {
          const int next = route.front();
          route.erase(route.begin());
          return client.Call<Variable>(next, "scale", y, route, action);
        }
        return Future<Variable>(
            BackwardProbe::On(y, [=](const auto&, const Variable& gradient) {
              if (action == "throw") throw std::runtime_error("boom");
              if (action == "hold") {
                latches.Open("holding");
                Worker::Require(latches.Await("proceed"));
              }
              return gradient;
            }));
      });
  // "witness" is the identity. Its backward step opens the latch
  // "<worker> ran", and "<worker> stopped" if its pass then fails.
  worker.Register("witness", [=](const Variable& x) {
    return BackwardProbe::On(
        x, [=](const auto& step, const Variable& gradient) {
          step.pass.AddFinalCallback([=](const absl::Status& status) {
            if (!status.ok()) latches.Open(name + " stopped");
            return absl::OkStatus();
          });
          latches.Open(name + " ran");
          return gradient;
        });
  });
  // "own" creates a context, and calls "scale" in it on `first` and along
  // `route`. It then opens "owning", and runs the backward pass once "proceed"
  // opens.
  worker.Register(
      "own",
      [=, runtime = worker.runtime()](int first,
                                      const Route& route) -> absl::Status {
        const ScopedContext context(runtime);
        TANDEM_ASSIGN_OR_RETURN(
            const Variable y,
            client.Call<Variable>(first, "scale", weight, route, "").Wait());
        latches.Open("owning");
        TANDEM_RETURN_IF_ERROR(latches.Await("proceed"));
        return context.Backward(y);
      });
}

// Returns `x` times the weights of worker `first` and of the workers in
// `route`. A failed call gives a failed Variable.
Variable Scale(const Job& job, const Variable& x, int first,
               const Route& route = {}, const std::string& action = "") {
  const absl::StatusOr<Variable> y =
      job->Call<Variable>(first, "scale", x, route, action).Wait();
  return y.ok() ? *y : Variable::Failed(y.status());
}

// Returns the gradient of the weight of `worker` in the current context, or an
// empty vector if it has none.
std::vector<double> GradOn(const Job& job, int worker) {
  const absl::StatusOr<Tensor> gradient =
      job->Call<Tensor>(worker, "grad").Wait();
  return gradient.ok() ? Values(*gradient) : std::vector<double>();
}

TEST(DistributedAutogradTest, GradientsFollowNestedCallsIntoTheContext) {
  const Job job = StartJob<RegisterLayers>({.size = 3, .threads = 1});
  const Variable x = Scalar(5);
  {
    const ScopedContext context(job.runtime());
    const Variable y = Scale(job, x, 1, {2, 0, 1});  // 5 * 3 * 4 * 2 * 3
    ASSERT_OK(context.Backward(y));
    EXPECT_THAT(Values(context.grad(x).value()), ElementsAre(72));
    EXPECT_THAT(GradOn(job, 0), ElementsAre(180));
    EXPECT_THAT(GradOn(job, 1), ElementsAre(240));
    EXPECT_THAT(GradOn(job, 2), ElementsAre(90));
    EXPECT_EQ(x.grad(), std::nullopt);
    EXPECT_EQ(job.runtime().num_contexts(), 1);
  }
  EXPECT_EQ(job.CountContexts(), 0);
}

TEST(DistributedAutogradTest, AnUnusedResultIsNoSpecialCase) {
  const Job job = StartJob<RegisterLayers>({.size = 3});
  const Variable x = Scalar(5);
  const ScopedContext context(job.runtime());
  const Variable unused = Scale(job, x, 2, {}, "throw");
  ASSERT_OK(context.Backward(Scale(job, x, 1)));
  EXPECT_THAT(Values(context.grad(x).value()), ElementsAre(3));
  EXPECT_THAT(job->Call<Tensor>(2, "grad").Wait(),
              FailsWith(StatusCode::kNotFound, "no gradient in this context"));
}

// The identity in the forward pass, but gives its input no gradient.
class Block final : public autograd::Function {
  std::string_view name() const override { return "Block"; }
  absl::StatusOr<Variables> Forward(
      ForwardContext&, absl::Span<const Variable> inputs) override {
    return Variables{inputs[0] * 1.0};
  }
  absl::StatusOr<InputGradients> Backward(
      const BackwardContext&, absl::Span<const Variable>) const override {
    return InputGradients(1);
  }
};

TEST(DistributedAutogradTest, AResultThatGetsNoGradientHoldsUpNoOne) {
  const Job job = StartJob<RegisterLayers>();
  const Variable x = Scalar(5);
  const ScopedContext context(job.runtime());
  ASSERT_OK(context.Backward(
      Call(std::make_unique<Block>(), {Scale(job, x, 1)})[0] + x,
      {.timeout = kPatience}));
  EXPECT_THAT(Values(context.grad(x).value()), ElementsAre(1));
}

TEST(DistributedAutogradTest, FetchedValuesAndDevicesKeepTheirHistory) {
  const Job job = StartJob<RegisterLayers>();
  const Allocator on_streams =
      allocator::CachingAllocator::Create(Device::HostStreams()).value();
  const Variable x = Scalar(5, on_streams);
  const ScopedContext context(job.runtime());
  const auto square =
      job->Call<rpc::Remote<Variable>>(1, "keep square", x).Wait().value();
  const auto weight =
      job->Call<rpc::Remote<Variable>>(1, "weight").Wait().value();
  const Variable tripled =
      job->Call<Variable>(1, "scale on streams", x).Wait().value();
  ASSERT_OK(context.Backward(CopyTo(
      square.Fetch().Wait().value() * weight.Fetch().Wait().value() + tripled,
      on_streams)));
  EXPECT_THAT(Values(context.grad(x).value()), ElementsAre(33));
  EXPECT_THAT(GradOn(job, 1), ElementsAre(25));
}

TEST(DistributedAutogradTest, PassesAddUpAndNeedTheGraphKept) {
  const Job job = StartJob<RegisterLayers>();
  const ScopedContext context(job.runtime());
  const Variable y = Scale(job, Scalar(5), 1);
  ASSERT_OK(context.Backward(y, {.keep_graph = true}));
  ASSERT_OK(context.Backward(y));
  EXPECT_THAT(GradOn(job, 1), ElementsAre(10));
  EXPECT_THAT(context.Backward(y), FailsWith(StatusCode::kFailedPrecondition,
                                             "worker1.*keep_graph"));
}

TEST(DistributedAutogradTest, ConcurrentContextsDoNotMix) {
  const Job job = StartJob<RegisterLayers>({.size = 3});
  {
    std::vector<std::jthread> threads;
    for (const float value : {1.F, 10.F, 100.F, 1000.F}) {
      threads.emplace_back([&job, value] {
        for (int step = 0; step < 20; ++step) {
          const ScopedContext context(job.runtime());
          EXPECT_OK(context.Backward(Scale(job, Scalar(value), 1, {2})));
          EXPECT_THAT(GradOn(job, 2), ElementsAre(3 * value));
        }
      });
    }
  }
  EXPECT_EQ(job.CountContexts(), 0);
}

TEST(DistributedAutogradTest, NoDerivativeIsLostInSilence) {
  const Job job = StartJob<RegisterLayers>();
  const Variable x = Scalar(5);
  const Variable inferred = Scale(job, x, 1, {0, 1});
  EXPECT_THAT(Values(inferred), ElementsAre(90));
  EXPECT_THAT(Backward(inferred * x), FailsWith(StatusCode::kFailedPrecondition,
                                                "make the call in a context"));
  Variable stale;
  std::optional<Context> released;
  {
    const ScopedContext context(job.runtime());
    released = context;
    stale = Scale(job, x, 1);
    EXPECT_THAT(Backward(stale), FailsWith(StatusCode::kFailedPrecondition,
                                           "use Context::Backward"));
    EXPECT_THAT(context.Backward(x + Variable::Constant(Tensor())),
                FailsWith(StatusCode::kInvalidArgument, ""));
  }
  EXPECT_THAT(released->Backward(stale),
              FailsWith(StatusCode::kCancelled, "released"));
  EXPECT_THAT(released->grad(x), FailsWith(StatusCode::kCancelled, "released"));
  {
    const ScopedContext next(job.runtime());
    EXPECT_NE(next.id(), released->id());
    for (const Variable& loss : {stale, inferred}) {
      EXPECT_THAT(
          next.Backward(loss),
          FailsWith(StatusCode::kFailedPrecondition, "outside this context"));
    }
  }
  {
    // A call in a released context must not leave that context alive on the
    // callee.
    const Context::Scope entered = released->Enter();
    job->Call<Tensor>(1, "grad").Wait().IgnoreError();
  }
  EXPECT_EQ(job.CountContexts(), 0);
}

TEST(DistributedAutogradTest, ARemoteErrorNamesItsWorker) {
  const Job job = StartJob<RegisterLayers>({.size = 3});
  for (const auto& [route, pattern] :
       {std::pair(Route(), "worker1.*BackwardProbe.*boom"),
        {Route{2}, "worker2.*BackwardProbe.*boom"}}) {
    const ScopedContext context(job.runtime());
    EXPECT_THAT(context.Backward(Scale(job, Scalar(5), 1, route, "throw")),
                FailsWith(StatusCode::kUnknown, pattern));
    EXPECT_OK(context.Backward(Scale(job, Scalar(5), 1, route)));
  }
  EXPECT_EQ(job.CountContexts(), 0);
}

TEST(DistributedAutogradTest, AnErrorStopsEveryWorkerPassAndWaitsForNone) {
  const Job job = StartJob<RegisterLayers>({.size = 4});
  const ScopedContext context(job.runtime());
  const auto witness = [&](const Variable& x) {
    return job->Call<Variable>(2, "witness", x).Wait().value();
  };
  // Worker 2 runs one node, and then awaits a gradient that never comes. Worker
  // 3 is busy with a node when the pass fails.
  const Variable early =
      witness(Scalar(1)) + Scale(job, Scalar(1), 3, {}, "hold");
  const Variable late =
      BackwardProbe::On(Scale(job, witness(Scalar(1)), 1, {}, "throw"),
                        [&](const auto&, const Variable& gradient) {
                          EXPECT_OK(job.Await("worker2 ran"));
                          EXPECT_OK(job.Await("holding"));
                          return gradient;
                        });
  EXPECT_THAT(context.Backward(late + early),
              FailsWith(StatusCode::kUnknown, "worker1.*boom"));
  EXPECT_OK(job.Await("worker2 stopped"));
  job.Open("proceed");
}

TEST(DistributedAutogradTest, AWorkerKilledDuringBackwardIsNamed) {
  Job job = StartJob<RegisterLayers>({.size = 3});
  {
    const ScopedContext context(job.runtime());
    const Variable y = Scale(job, Scalar(5), 1, {2}, "hold");
    const std::jthread killer([&] {
      if (job.Await("holding").ok()) job.Kill(2);
    });
    const absl::Status error = context.Backward(y);
    EXPECT_THAT(error, FailsWith(StatusCode::kUnavailable, "worker2.* died"));
    EXPECT_THAT(c10d::RanksAtFault(error), ElementsAre(2));
  }
  EXPECT_EQ(job.CountContexts(), 0);
}

TEST(DistributedAutogradTest, AKilledOwnersContextIsFreedDownNestedCalls) {
  Job job = StartJob<RegisterLayers>({.size = 4});
  const Future<> owner = job->Call(3, "own", 1, Route{2, 0});
  ASSERT_OK(job.Await("owning"));
  EXPECT_EQ(job.runtime().num_contexts(), 1);
  job.Kill(3);
  EXPECT_EQ(job.CountContexts(), 0);
}

// A lease short enough for a test to wait out.
constexpr absl::Duration kLease = absl::Seconds(1);

TEST(DistributedAutogradTest, ASilentOwnersContextIsFreedAndItIsToldSo) {
  Job job = StartJob<RegisterLayers>({.size = 3, .lease = kLease});
  const Future<> owner = job->Call(2, "own", 1, Route{0});
  ASSERT_OK(job.Await("owning"));
  job.Stop(2);
  EXPECT_THAT(job->Call<int>(0, "count contexts").Wait(), IsOkAndHolds(0));
  EXPECT_THAT(job->Call<int>(1, "count contexts").Wait(), IsOkAndHolds(0));
  job.Resume(2);
  job.Open("proceed");
  EXPECT_THAT(owner.Wait(),
              FailsWith(StatusCode::kDeadlineExceeded,
                        "freed: worker2 has not answered for its lease of 1s"));
  EXPECT_EQ(job.CountContexts(), 0);
}

TEST(DistributedAutogradTest, AStoppedWorkerInAPassIsNamed) {
  Job job = StartJob<RegisterLayers>({.size = 3, .lease = kLease});
  const ScopedContext context(job.runtime());
  const Variable y = Scale(job, Scalar(5), 1, {2});
  job.Stop(2);
  const absl::Status error = context.Backward(y);
  job.Resume(2);
  EXPECT_THAT(error, FailsWith(StatusCode::kDeadlineExceeded,
                               "worker2 has not answered"));
  EXPECT_THAT(c10d::RanksAtFault(error), ElementsAre(2));
}

TEST(DistributedAutogradTest, ASlowPassOutlivesTheLease) {
  const Job job = StartJob<RegisterLayers>({.threads = 1, .lease = kLease});
  const ScopedContext context(job.runtime());
  const std::jthread slow([&] {
    EXPECT_OK(job.Await("holding"));
    absl::SleepFor(2 * kLease);  // An injected delay.
    job.Open("proceed");
  });
  EXPECT_OK(context.Backward(Scale(job, Scalar(5), 1, {}, "hold")));
  EXPECT_THAT(GradOn(job, 1), ElementsAre(5));
}

TEST(DistributedAutogradTest, APassHasADeadline) {
  const Job job = StartJob<RegisterLayers>();
  const ScopedContext context(job.runtime());
  EXPECT_THAT(context.Backward(Scale(job, Scalar(5), 1, {}, "hold"),
                               {.timeout = absl::Milliseconds(100)}),
              FailsWith(StatusCode::kDeadlineExceeded, "worker1"));
  job.Open("proceed");
}

TEST(DistributedAutogradTest, AnOptimizerStepsParametersWhereTheyLive) {
  const Job job = StartJob<RegisterLayers>({.size = 3});
  const Variable x = Scalar(5);
  std::vector<rpc::Remote<Variable>> parameters = {job->Keep(x)};
  for (const int owner : {1, 2}) {
    parameters.push_back(
        job->Call<rpc::Remote<Variable>>(owner, "weight").Wait().value());
  }
  const auto values_after = [&](const DistributedOptimizer& optimizer) {
    {
      const ScopedContext context(job.runtime());
      EXPECT_OK(context.Backward(Scale(job, x, 1)));
      EXPECT_OK(optimizer.Step(context));
    }
    std::vector<double> values;
    values.reserve(parameters.size());
    for (const auto& parameter : parameters) {
      values.push_back(Values(parameter.Fetch().Wait().value())[0]);
    }
    return values;
  };
  ASSERT_OK_AND_ASSIGN(auto sgd, DistributedOptimizer::Create(
                                     job.runtime(), parameters,
                                     autograd::SgdOptions{.learning_rate = 0.5,
                                                          .momentum = 0.5}));
  EXPECT_THAT(values_after(sgd), ElementsAre(3.5, 0.5, 4));
  sgd.set_learning_rate(0.25);
  EXPECT_THAT(values_after(sgd), ElementsAre(3, -1, 4));
  ASSERT_OK_AND_ASSIGN(
      const auto adam,
      DistributedOptimizer::Create(job.runtime(), parameters,
                                   autograd::AdamOptions{.learning_rate = 1}));
  EXPECT_THAT(values_after(adam),
              ElementsAre(DoubleNear(4, 1e-5), DoubleNear(-2, 1e-5), 4));
  EXPECT_THAT(
      DistributedOptimizer::Create(job.runtime(), parameters,
                                   autograd::SgdOptions{.momentum = -1}),
      FailsWith(StatusCode::kInvalidArgument, "momentum"));
}

// Gives each worker a weight of 3. "triple" multiplies by it. "triple later"
// does too, but replies only when "open" is called, from a thread under
// NoGradScope.
void RegisterTriple(Worker& worker) {
  const Variable weight = Scalar(3);
  worker.Register("triple", [weight](const Variable& x) { return x * weight; });
  worker.Register("grad",
                  [weight] { return Context::Current()->grad(weight); });
  worker.Register("drop", [](const Tensor&) {});
  const auto opened = std::make_shared<Promise<>>();
  worker.Register("triple later", [opened, weight](const Variable& x) {
    return opened->future().Then([y = x * weight] { return y; });
  });
  worker.Register("open", [opened] {
    const autograd::NoGradScope no_grad;
    opened->Set();
  });
}

TEST(HistoryTest, ACallUnderNoGradScopeGivesAConstant) {
  const Job job = StartJob<RegisterTriple>();
  const ScopedContext context(job.runtime());
  Future<Variable> target = [&] {
    const autograd::NoGradScope no_grad;
    return job->Call<Variable>(1, "triple", Scalar(7));
  }();
  const Variable y = job->Call<Variable>(1, "triple", Scalar(5)).Wait().value();
  ASSERT_OK(context.Backward(y - target.Wait().value()));
  EXPECT_THAT(Values(job->Call<Tensor>(1, "grad").Wait().value()),
              ElementsAre(5));
}

TEST(HistoryTest, AReplyKeepsItWhoeverCompletesTheHandlersFuture) {
  // With one handler thread, "triple later" runs before "open".
  const Job job = StartJob<RegisterTriple>({.threads = 1});
  const ScopedContext context(job.runtime());
  const Variable x = Scalar(5);
  const Future<Variable> y = job->Call<Variable>(1, "triple later", x);
  ASSERT_OK(job->Call(1, "open").Wait());
  ASSERT_OK(context.Backward(y.Wait().value() + x));
  EXPECT_THAT(Values(context.grad(x).value()), ElementsAre(4));
}

TEST(HistoryTest, APassForSomeInputsDoesNotSkipARemotePath) {
  const Job job = StartJob<RegisterTriple>();
  const ScopedContext context(job.runtime());
  const Variable x = Scalar(5);
  const Variable y = job->Call<Variable>(1, "triple", x).Wait().value();
  const auto refused =
      FailsWith(StatusCode::kFailedPrecondition, "came by RPC");
  EXPECT_THAT(Backward(y + x, {.inputs = {x}}), refused);
  EXPECT_THAT(Gradients(y + x, {x}).status(), refused);
  EXPECT_THAT(Values(Gradients(y * 2, {y}).value()[0]), ElementsAre(2));
}

TEST(HistoryTest, TwoAgentsInOneProcessDoNotShareContexts) {
  const Job first = StartJob<RegisterTriple>();
  const Job second = StartJob<RegisterTriple>();
  const ScopedContext in_first(first.runtime());
  const Variable before =
      first->Call<Variable>(0, "triple", Scalar(5)).Wait().value();
  const ScopedContext in_second(second.runtime());
  const Variable after =
      first->Call<Variable>(0, "triple", Scalar(5)).Wait().value();
  for (const Variable& loss : {before, after}) {
    EXPECT_THAT(
        in_second.Backward(loss),
        FailsWith(StatusCode::kFailedPrecondition, "outside this context"));
  }
}

TEST(HistoryTest, AFullQueueDoesNotLoseAContextsRelease) {
  Job job = StartJob<RegisterTriple>(
      {.always_use_tcp = true, .max_backlog_bytes = 1 << 20});
  {
    const ScopedContext context(job.runtime());
    ASSERT_OK(context.Backward(
        job->Call<Variable>(1, "triple", Scalar(5)).Wait().value()));
    // Fill the stopped worker's backlog, so that the context's release is sent
    // when ordinary calls have to wait.
    job.Stop(1);
    const rpc::internal::BaggageScope outside(nullptr);
    const Tensor large = Tensor::Zeros({200'000}, DType::kFloat32).value();
    while (job->NotifyWith({absl::ZeroDuration()}, 1, "drop", large).ok()) {
    }
  }
  job.Resume(1);
  EXPECT_EQ(job.CountContexts(), 0);
}

}  // namespace
}  // namespace tandem::test
