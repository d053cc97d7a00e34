#include "tandem/autograd/engine/engine.h"

#include <array>
#include <atomic>
#include <cmath>
#include <functional>
#include <mutex>
#include <random>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "tandem/tests/harness/matchers.h"

namespace tandem::autograd::engine {
namespace {

using absl::StatusCode;
using test::FailsWith;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::IsEmpty;

// An array type that is not ours. Like a tensor's, its value is written in the
// order of a stream.
struct Number final : Gradient {
  explicit Number(double number) : value(std::make_shared<double>(number)) {}

  static const std::shared_ptr<double>& Of(const Ref<Gradient>& gradient) {
    return static_cast<const Number&>(*gradient).value;
  }

  // a * x + b * y
  static Ref<Gradient> Mix(double a, const std::shared_ptr<double>& x, double b,
                           const std::shared_ptr<double>& y,
                           const Stream& stream) {
    auto result = MakeRef<Number>(NAN);
    stream.Enqueue([=, out = result->value] { *out = a * *x + b * *y; });
    return result;
  }

  absl::StatusOr<Ref<Gradient>> Plus(Ref<Gradient> other,
                                     const Stream& stream) override {
    return Mix(1, value, 1, Of(other), stream);
  }

  const std::shared_ptr<double> value;
};

// Runs `body`, and passes twice its gradient to each operand.
class Doubler final : public Node {
 public:
  using Body = std::function<void(Step&)>;

  Doubler(Edges edges, Body body, Stream stream)
      : Node(std::move(edges), 1, std::move(stream)), body_(std::move(body)) {}
  std::string_view name() const override { return "Doubler"; }

  std::atomic<int> releases = 0;

 private:
  absl::Status Apply(Step& step) override {
    if (body_) body_(step);
    const std::shared_ptr<double>& in = Number::Of(step.results()[0]);
    for (Ref<Gradient>& operand : step.operands()) {
      operand = Number::Mix(1, in, 1, in, stream());
    }
    return absl::OkStatus();
  }
  void ReleaseSaved() override { ++releases; }

  const Body body_;
};

Edge Make(Edges edges, Doubler::Body body = nullptr,
          const Stream& stream = {}) {
  return {MakeRef<Doubler>(std::move(edges), std::move(body), stream)};
}
Edge Sink(std::vector<double>& seen, const Stream& stream = {}) {
  return Make(
      {},
      [&seen, stream](Step& step) {
        stream.Enqueue([&seen, value = Number::Of(step.results()[0])] {
          seen.push_back(*value);
        });
      },
      stream);
}
std::shared_ptr<Pass> PassFrom(const Edge& edge, Options options = {}) {
  return Pass::Create({{edge, MakeRef<Number>(1)}}, std::move(options)).value();
}
absl::Status RunFrom(const Edge& edge, Options options = {}) {
  return PassFrom(edge, std::move(options))->Run().status();
}
void Throw(Step& /*step*/) { throw std::runtime_error("boom"); }

// Holds up whoever calls Hold.
struct Gate {
  void Hold() {
    reached.Set();
    opened.future().Wait().IgnoreError();
  }
  void AwaitReached() const { ASSERT_OK(reached.future().Wait()); }

  Promise<> reached;
  Promise<> opened;
};

class EngineTest : public ::testing::Test {
 protected:
  const Device device_ = Device::HostStreams();
  const Stream stream_ = device_.NewStream().value();
  const Stream other_ = device_.NewStream().value();
  std::vector<double> seen_;
};

TEST_F(EngineTest, NodeRunsOnceWithTheSumOfAllPaths) {
  const Edge shared = Make({Sink(seen_), Edge()});
  const Edge top = Make({shared, Make({shared}), shared});
  ASSERT_OK(
      RunBackward({{top, MakeRef<Number>(1)}, {shared, MakeRef<Number>(100)}}));
  EXPECT_THAT(seen_, ElementsAre(2 * (2 + 4 + 2 + 100)));
}

TEST_F(EngineTest, LeafRunsBeforeDeeperNodes) {
  ASSERT_OK(
      RunFrom(Make({Sink(seen_), Make({Make({Sink(seen_)}), Sink(seen_)})})));
  EXPECT_THAT(seen_, ElementsAre(2, 4, 8));
}

TEST_F(EngineTest, NodeWithOnlyZeroGradientsIsSkipped) {
  const Edge sink = Sink(seen_);
  ASSERT_OK(RunBackward(
      {{Make({sink}, Throw), nullptr}, {sink, MakeRef<Number>(5)}}));
  EXPECT_THAT(seen_, ElementsAre(5));
}

TEST_F(EngineTest, WhatLeadsToNoInputIsPruned) {
  const Edge deep = Make({Sink(seen_)}, Throw);
  const Edge middle = Make({deep, Make({Sink(seen_)}, Throw)}, [](Step& step) {
    EXPECT_TRUE(step.Needs(0) && !step.Needs(1));
  });
  ASSERT_OK_AND_ASSIGN(
      const Gradients gradients,
      PassFrom(Make({middle}), {.inputs = {deep, Make({}), middle}})->Run());
  EXPECT_EQ(*Number::Of(gradients[0]), 4);
  EXPECT_FALSE(gradients[1]);
  EXPECT_EQ(*Number::Of(gradients[2]), 2);
  EXPECT_THAT(seen_, IsEmpty());
}

TEST_F(EngineTest, SavedValuesOutlastEveryRunAndAreFreedOnce) {
  Gate gate;
  std::atomic_flag is_held;
  const Edge edge = Make({Edge()}, [&](Step&) {
    if (!is_held.test_and_set()) gate.Hold();
  });
  const auto& node = static_cast<Doubler&>(*edge.node);
  const Future<Gradients> keeping =
      PassFrom(edge, {.keep_graph = true})->Start();
  gate.AwaitReached();
  EXPECT_OK(RunFrom(edge));
  EXPECT_EQ(node.releases, 0);
  EXPECT_THAT(RunFrom(edge), FailsWith(StatusCode::kFailedPrecondition,
                                       "Doubler.*keep_graph"));
  gate.opened.Set();
  EXPECT_OK(keeping.Wait());
  EXPECT_EQ(node.releases, 1);
}

TEST_F(EngineTest, HooksReplaceGradientsOnBothSides) {
  const Edge edge = Make({Sink(seen_)});
  const auto plus = [](Ref<Gradient>& gradient, double more) {
    gradient = MakeRef<Number>(*Number::Of(gradient) + more);
    return absl::OkStatus();
  };
  const int id = edge.node->AddHook(Node::When::kAfter, [&](Step& step) {
    return plus(step.operands()[0], 100);
  });
  edge.node->AddHook(Node::When::kBefore,
                     [&](Step& step) { return plus(step.results()[0], 10); });
  ASSERT_OK(RunFrom(edge, {.keep_graph = true}));
  edge.node->RemoveHook(id);
  ASSERT_OK(RunFrom(edge));
  EXPECT_THAT(seen_, ElementsAre(122, 22));
}

TEST_F(EngineTest, FirstErrorEndsThePassAndReachesFinalCallbacks) {
  absl::Status told;
  const auto pass =
      PassFrom(Make({Make({Sink(seen_)}), Make({Sink(seen_)}, Throw)}));
  pass->AddFinalCallback([&](const absl::Status& status) {
    told = status;
    return absl::InternalError("second");
  });
  EXPECT_THAT(pass->Run(),
              FailsWith(StatusCode::kUnknown, "backward of Doubler.*boom"));
  EXPECT_THAT(told, FailsWith(StatusCode::kUnknown, "boom"));
  EXPECT_THAT(seen_, IsEmpty());
  EXPECT_THAT(pass->Run(),
              FailsWith(StatusCode::kFailedPrecondition, "started before"));
  EXPECT_THAT(Pass::Create({{{Make({}).node, 1}}}),
              FailsWith(StatusCode::kInvalidArgument, "result 1 of Doubler"));
}

TEST_F(EngineTest, ANodeFailsWhileOtherTasksOfItsPassAreQueued) {
  Gate gate;
  const Future<Gradients> busy =
      PassFrom(Make({}, [&](Step&) { gate.Hold(); }, stream_))->Start();
  gate.AwaitReached();
  auto token = std::make_shared<int>();
  const std::weak_ptr<int> alive = token;
  EXPECT_THAT(RunFrom(Make(
                  {Make(
                       {}, [token = std::move(token)](Step&) { ADD_FAILURE(); },
                       stream_),
                   Make({}, Throw)})),
              FailsWith(StatusCode::kUnknown, "boom"));
  EXPECT_TRUE(alive.expired());
  gate.opened.Set();
  EXPECT_OK(busy.Wait());
  EXPECT_OK(RunFrom(Make({}, nullptr, stream_)));
}

TEST_F(EngineTest, AnErrorWaitsForTheNodesThatAreRunning) {
  Gate gate;
  const auto pass =
      PassFrom(Make({Sink(seen_)}, [&](Step&) { gate.Hold(); }, stream_));
  const Future<Gradients> ended = pass->Start();
  gate.AwaitReached();
  pass->Cancel();
  EXPECT_FALSE(ended.WaitFor(absl::Milliseconds(20)));
  gate.opened.Set();
  EXPECT_THAT(ended.Wait(), FailsWith(StatusCode::kCancelled, "cancelled"));
  EXPECT_THAT(seen_, IsEmpty());
}

TEST_F(EngineTest,
       AReentrantWorkerDropsTheTaskOfAnEndedPassAndLeavesALiveOneQueued) {
  Gate gate;
  std::vector<double> live_seen;
  const auto reenter = [&](Step&) {
    gate.Hold();
    EXPECT_OK(RunFrom(Make({Sink(seen_, other_)}, nullptr, stream_)));
    EXPECT_THAT(live_seen, IsEmpty());
  };
  const Future<Gradients> outer = PassFrom(Make({}, reenter, stream_))->Start();
  gate.AwaitReached();
  const auto doomed = PassFrom(Make({}, [](Step&) { ADD_FAILURE(); }, stream_));
  const Future<Gradients> ended = doomed->Start();
  const Future<Gradients> live = PassFrom(Sink(live_seen, stream_))->Start();
  doomed->Cancel();
  EXPECT_THAT(ended.Wait(), FailsWith(StatusCode::kCancelled, ""));
  gate.opened.Set();
  EXPECT_OK(outer.Wait());
  EXPECT_OK(live.Wait());
  EXPECT_THAT(seen_, ElementsAre(2));
  EXPECT_THAT(live_seen, ElementsAre(1));
}

TEST_F(EngineTest, AnErrorFromOutsideEndsAPassThatWaits) {
  Promise<Gradients> never;
  Promise<> waiting;
  const Edge leaf = Sink(seen_);
  const auto pass = PassFrom(Make({leaf}, [&](Step& step) {
    step.FinishLater(never.future());
    waiting.Set();
  }));
  const std::jthread outsider([&, reached = waiting.future()] {
    reached.Wait().IgnoreError();
    pass->Fail(absl::UnavailableError("a worker died"));
  });
  EXPECT_THAT(pass->Run(),
              FailsWith(StatusCode::kUnavailable, "a worker died"));
  never.Set(Gradients{MakeRef<Number>(7)});
  EXPECT_OK(RunFrom(leaf));
  EXPECT_THAT(seen_, ElementsAre(1));
}

TEST_F(EngineTest, AnErrorDoesNotWaitForTheUsersExecutor) {
  Gate gate;
  ThreadPool pool(1);
  pool.Execute([&] { gate.Hold(); });
  const auto pass = PassFrom(Make({}, [](Step&) { ADD_FAILURE(); }));
  const Future<Gradients> ended = pass->Start(&pool);
  pass->Cancel();
  EXPECT_TRUE(ended.HasFailed());
  gate.opened.Set();
}

TEST_F(EngineTest, GradientsComeLaterFromNodesAndFromOutside) {
  Promise<Gradients> from_node;
  Promise<Ref<Gradient>> from_outside;
  Promise<> others_ran;
  const Edge sink = Sink(seen_);
  const Edge top = Make({Make({Edge()}, [&](Step&) { others_ran.Set(); }),
                         Make({sink}, [&](Step& step) {
                           step.FinishLater(from_node.future());
                         })});
  const Future<Gradients> ended =
      Pass::Create({{top, MakeRef<Number>(1)},
                    {.edge = Make({sink}), .later = from_outside.future()}})
          .value()
          ->Start();
  ASSERT_OK(others_ran.future().Wait());
  from_node.Set(Gradients{MakeRef<Number>(7)});
  EXPECT_FALSE(ended.IsReady());
  from_outside.Set(Ref<Gradient>(MakeRef<Number>(50)));
  ASSERT_OK(ended.Wait());
  EXPECT_THAT(seen_, ElementsAre(107));

  const auto dropped = Promise<Ref<Gradient>>().future();
  EXPECT_THAT(RunBackward({{.edge = sink, .later = dropped}}),
              FailsWith(StatusCode::kCancelled, "dropped"));
  EXPECT_THAT(RunFrom(Make({sink},
                           [](Step& step) {
                             step.FinishLater(Future<Gradients>(Gradients()));
                           })),
              FailsWith(StatusCode::kInvalidArgument,
                        "Doubler: it gave 0 gradients for 1"));
}

TEST_F(EngineTest, AHookOrFinalCallbackThatThrowsOnAWorkerReachesTheCaller) {
  const Edge hooked = Make({}, nullptr, stream_);
  hooked.node->AddHook(
      Node::When::kBefore,
      [caller = std::this_thread::get_id()](Step&) -> absl::Status {
        throw std::runtime_error(
            std::this_thread::get_id() == caller ? "here" : "elsewhere");
      });
  EXPECT_THAT(RunFrom(hooked),
              FailsWith(StatusCode::kUnknown, "a hook: .*elsewhere"));

  const auto add = [&](Step& step) {
    step.pass().AddFinalCallback([&](const absl::Status&) -> absl::Status {
      throw std::runtime_error(std::to_string(seen_.size()) + " seen");
    });
  };
  EXPECT_THAT(
      PassFrom(Make({Sink(seen_, other_)}, add, stream_))->Start().Wait(),
      FailsWith(StatusCode::kUnknown, "1 seen"));
}

TEST_F(EngineTest, EveryConsumerIsOrderedAfterEveryStream) {
  Gate gate;
  std::vector<double> on_cpu;
  other_.Enqueue([&] { gate.Hold(); });
  const Stream third = device_.NewStream().value();
  const auto diamond = [&](const Edge& end) {
    return Make({Make({end}, nullptr, other_), Make({end}, nullptr, third)},
                nullptr, stream_);
  };
  // The host goes on, and only the caller's stream waits.
  const Stream caller = device_.NewStream().value();
  ASSERT_OK(RunFrom(diamond(Sink(seen_, stream_)), {.stream = caller}));
  const Future<> read =
      caller.Enqueue([&] { EXPECT_THAT(seen_, ElementsAre(8)); });
  const Future<Gradients> ended = PassFrom(diamond(Sink(on_cpu)))->Start();
  EXPECT_FALSE(read.WaitFor(absl::Milliseconds(20)) || ended.IsReady());
  gate.opened.Set();
  ASSERT_OK(read.Wait());
  ASSERT_OK(ended.Wait());
  EXPECT_THAT(on_cpu, ElementsAre(8));
}

TEST_F(EngineTest, RandomGraphsOnSeveralDevicesAndThreadsGiveTheCpusSums) {
  const std::array streams = {Stream(), stream_, other_,
                              Device::HostStreams().default_stream()};
  for (int seed = 0; seed < 30; ++seed) {
    const auto gradient = [&](size_t kinds, int threads) {
      std::mt19937 random(seed);
      std::vector<Edge> edges = {Make({})};
      for (int i = 0; i < 25; ++i) {
        edges.push_back(Make({edges.back(), edges[random() % edges.size()]},
                             nullptr, streams[random() % kinds]));
      }
      std::vector<double> sums(threads);
      std::vector<std::jthread> runners;
      runners.reserve(threads);
      for (double& sum : sums) {
        runners.emplace_back([&] {
          sum = *Number::Of(
              PassFrom(edges.back(), {.keep_graph = true, .inputs = {edges[0]}})
                  ->Run()
                  .value()[0]);
        });
      }
      runners.clear();
      return sums;
    };
    EXPECT_THAT(gradient(streams.size(), 3), Each(gradient(1, 1)[0]));
  }
}

TEST_F(EngineTest, PassesNestUnderALockAndBeyondTheStack) {
  std::recursive_mutex mutex;
  int final_calls = 0;
  int depth = 0;
  Pass* outer = nullptr;
  std::function<void(Step&)> nest = [&](Step& step) {
    std::unique_lock lock(mutex, std::defer_lock);
    if (depth < 10) lock.lock();
    EXPECT_EQ(&step.pass().outermost(), outer);
    // A thousand of these are more than any one stack holds.
    std::array<volatile char, 32 << 10> ballast;
    ballast.front() = 1;
    if (++depth < 1000) {
      EXPECT_OK(RunFrom(Make({}, nest, stream_)));
    }
    EXPECT_EQ(final_calls, 0);
  };
  const auto pass = PassFrom(Make({}, nest, stream_));
  outer = pass.get();
  pass->AddFinalCallback([&](const absl::Status& status) {
    ++final_calls;
    return status;
  });
  ASSERT_OK(pass->Run());
  EXPECT_EQ(depth, 1000);
  EXPECT_EQ(final_calls, 1);
}

TEST_F(EngineTest, AChainOfMillionsRunsAndIsFreedInConstantStack) {
  Edge by_edges = Sink(seen_);
  Edge by_saved_values;
  Edge by_hooks;
  for (int i = 0; i < 2'000'000; ++i) {
    by_edges = Make({by_edges});
    if (i % 20 != 0) continue;
    by_saved_values = Make({}, [saved = by_saved_values](Step&) {});
    const Edge hooked = Make({});
    hooked.node->AddHook(Node::When::kAfter,
                         [held = by_hooks](Step&) { return absl::OkStatus(); });
    by_hooks = hooked;
  }
  ASSERT_OK(RunBackward({{by_edges, nullptr}}));
  EXPECT_EQ(static_cast<Doubler&>(*by_edges.node).releases, 1);
}

}  // namespace
}  // namespace tandem::autograd::engine
