// Tests the engine alone, with plain doubles as gradients: the order of nodes,
// pruning, hooks, errors, streams, nested passes and very deep graphs.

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

// A gradient that holds one double. Like a tensor's elements, the value is
// written by work queued on a stream, so a missing wait shows as a NaN.
struct Number final : Gradient {
  explicit Number(double number) : value(std::make_shared<double>(number)) {}

  static const std::shared_ptr<double>& Of(const Ref<Gradient>& gradient) {
    return static_cast<const Number&>(*gradient).value;
  }

  // Returns a * x + b * y, which is computed on `stream`.
  static Ref<Gradient> WeightedSum(double a, const std::shared_ptr<double>& x,
                                   double b, const std::shared_ptr<double>& y,
                                   const Stream& stream) {
    auto result = MakeRef<Number>(NAN);
    stream.Enqueue([=, out = result->value] { *out = a * *x + b * *y; });
    return result;
  }

  absl::StatusOr<Ref<Gradient>> Plus(Ref<Gradient> other,
                                     const Stream& stream) override {
    return WeightedSum(1, value, 1, Of(other), stream);
  }

  const std::shared_ptr<double> value;
};

// A node that runs `body`, if there is one, and passes twice its gradient to
// each operand.
class Doubler final : public Node {
 public:
  using Body = std::function<void(Step&)>;

  Doubler(Edges edges, Body body, Stream stream)
      : Node(std::move(edges), 1, std::move(stream)), body_(std::move(body)) {}
  std::string_view name() const override { return "Doubler"; }

  std::atomic<int> releases = 0;  // Counts the calls of ReleaseSaved.

 private:
  absl::Status Apply(Step& step) override {
    if (body_) body_(step);
    const std::shared_ptr<double>& in = Number::Of(step.results()[0]);
    for (Ref<Gradient>& operand : step.operands()) {
      operand = Number::WeightedSum(1, in, 1, in, stream());
    }
    return absl::OkStatus();
  }
  void ReleaseSaved() override { ++releases; }

  const Body body_;
};

// Returns an edge to a new Doubler whose operands are `edges`.
Edge MakeNode(Edges edges, Doubler::Body body = nullptr,
              const Stream& stream = {}) {
  return {MakeRef<Doubler>(std::move(edges), std::move(body), stream)};
}

// Returns an edge to a leaf that appends its gradient to `seen`, on `stream`.
Edge RecordingLeaf(std::vector<double>& seen, const Stream& stream = {}) {
  return MakeNode(
      {},
      [&seen, stream](Step& step) {
        stream.Enqueue([&seen, value = Number::Of(step.results()[0])] {
          seen.push_back(*value);
        });
      },
      stream);
}

// Creates a pass that starts at `edge` with the gradient 1.
std::shared_ptr<Pass> PassFrom(const Edge& edge, Options options = {}) {
  return Pass::Create({{edge, MakeRef<Number>(1)}}, std::move(options)).value();
}

// Runs a pass that starts at `edge` with the gradient 1.
absl::Status RunFrom(const Edge& edge, Options options = {}) {
  return PassFrom(edge, std::move(options))->Run().status();
}

void Throw(Step& /*step*/) { throw std::runtime_error("boom"); }

// Stops a thread at a known point: Block returns only once the test has set
// `released`, and AwaitReached returns once a thread has called Block.
struct Blocker {
  void Block() {
    reached.Set();
    released.future().Wait().IgnoreError();
  }
  void AwaitReached() const { ASSERT_OK(reached.future().Wait()); }

  Promise<> reached;
  Promise<> released;
};

// Provides two streams of one device, which share its one worker thread.
class EngineTest : public ::testing::Test {
 protected:
  const Device device_ = Device::HostStreams();
  const Stream stream_ = device_.NewStream().value();
  const Stream other_stream_ = device_.NewStream().value();
  std::vector<double> seen_;  // Filled by RecordingLeaf.
};

TEST_F(EngineTest, NodeRunsOnceWithTheSumOfAllPaths) {
  const Edge shared = MakeNode({RecordingLeaf(seen_), Edge()});
  const Edge top = MakeNode({shared, MakeNode({shared}), shared});
  ASSERT_OK(
      RunBackward({{top, MakeRef<Number>(1)}, {shared, MakeRef<Number>(100)}}));
  EXPECT_THAT(seen_, ElementsAre(2 * (2 + 4 + 2 + 100)));
}

TEST_F(EngineTest, LeafRunsBeforeDeeperNodes) {
  ASSERT_OK(RunFrom(MakeNode(
      {RecordingLeaf(seen_),
       MakeNode({MakeNode({RecordingLeaf(seen_)}), RecordingLeaf(seen_)})})));
  EXPECT_THAT(seen_, ElementsAre(2, 4, 8));
}

TEST_F(EngineTest, NodeWithOnlyZeroGradientsIsSkipped) {
  const Edge sink = RecordingLeaf(seen_);
  ASSERT_OK(RunBackward(
      {{MakeNode({sink}, Throw), nullptr}, {sink, MakeRef<Number>(5)}}));
  EXPECT_THAT(seen_, ElementsAre(5));
}

TEST_F(EngineTest, WhatLeadsToNoInputIsPruned) {
  const Edge deep = MakeNode({RecordingLeaf(seen_)}, Throw);
  const Edge middle = MakeNode(
      {deep, MakeNode({RecordingLeaf(seen_)}, Throw)},
      [](Step& step) { EXPECT_TRUE(step.Needs(0) && !step.Needs(1)); });
  ASSERT_OK_AND_ASSIGN(
      const Gradients gradients,
      PassFrom(MakeNode({middle}), {.inputs = {deep, MakeNode({}), middle}})
          ->Run());
  EXPECT_EQ(*Number::Of(gradients[0]), 4);
  EXPECT_FALSE(gradients[1]);
  EXPECT_EQ(*Number::Of(gradients[2]), 2);
  EXPECT_THAT(seen_, IsEmpty());
}

// A pass that keeps the graph is blocked inside the node while a second pass
// consumes it. The saved values must stay until the first pass has left.
TEST_F(EngineTest, SavedValuesOutlastEveryRunAndAreFreedOnce) {
  Blocker blocker;
  std::atomic_flag has_blocked;
  const Edge edge = MakeNode({Edge()}, [&](Step&) {
    if (!has_blocked.test_and_set()) blocker.Block();
  });
  const auto& node = static_cast<Doubler&>(*edge.node);
  const Future<Gradients> keeping =
      PassFrom(edge, {.keep_graph = true})->Start();
  blocker.AwaitReached();
  EXPECT_OK(RunFrom(edge));
  EXPECT_EQ(node.releases, 0);
  EXPECT_THAT(RunFrom(edge), FailsWith(StatusCode::kFailedPrecondition,
                                       "Doubler.*keep_graph"));
  blocker.released.Set();
  EXPECT_OK(keeping.Wait());
  EXPECT_EQ(node.releases, 1);
}

TEST_F(EngineTest, HooksReplaceGradientsOnBothSides) {
  const Edge edge = MakeNode({RecordingLeaf(seen_)});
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
      PassFrom(MakeNode({MakeNode({RecordingLeaf(seen_)}),
                         MakeNode({RecordingLeaf(seen_)}, Throw)}));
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
  EXPECT_THAT(Pass::Create({{{MakeNode({}).node, 1}}}),
              FailsWith(StatusCode::kInvalidArgument, "result 1 of Doubler"));
}

// Another pass occupies the device's worker thread. The failing pass must end,
// and free its graph, without waiting for its task in that thread's queue.
TEST_F(EngineTest, ANodeFailsWhileOtherTasksOfItsPassAreQueued) {
  Blocker blocker;
  const Future<Gradients> busy =
      PassFrom(MakeNode({}, [&](Step&) { blocker.Block(); }, stream_))->Start();
  blocker.AwaitReached();
  auto token = std::make_shared<int>();
  const std::weak_ptr<int> alive = token;
  EXPECT_THAT(RunFrom(MakeNode(
                  {MakeNode(
                       {}, [token = std::move(token)](Step&) { ADD_FAILURE(); },
                       stream_),
                   MakeNode({}, Throw)})),
              FailsWith(StatusCode::kUnknown, "boom"));
  EXPECT_TRUE(alive.expired());
  blocker.released.Set();
  EXPECT_OK(busy.Wait());
  EXPECT_OK(RunFrom(MakeNode({}, nullptr, stream_)));
}

TEST_F(EngineTest, AnErrorWaitsForTheNodesThatAreRunning) {
  Blocker blocker;
  const auto pass = PassFrom(MakeNode(
      {RecordingLeaf(seen_)}, [&](Step&) { blocker.Block(); }, stream_));
  const Future<Gradients> ended = pass->Start();
  blocker.AwaitReached();
  pass->Cancel();
  EXPECT_FALSE(ended.WaitFor(absl::Milliseconds(20)));
  blocker.released.Set();
  EXPECT_THAT(ended.Wait(), FailsWith(StatusCode::kCancelled, "cancelled"));
  EXPECT_THAT(seen_, IsEmpty());
}

// While the worker thread is inside a node, the tasks of two other passes queue
// behind it, and one of those passes is cancelled. The node then runs a nested
// pass, which must run neither task.
TEST_F(EngineTest,
       AReentrantWorkerDropsTheTaskOfAnEndedPassAndLeavesALiveOneQueued) {
  Blocker blocker;
  std::vector<double> live_seen;
  const auto reenter = [&](Step&) {
    blocker.Block();
    EXPECT_OK(RunFrom(
        MakeNode({RecordingLeaf(seen_, other_stream_)}, nullptr, stream_)));
    EXPECT_THAT(live_seen, IsEmpty());
  };
  const Future<Gradients> outer =
      PassFrom(MakeNode({}, reenter, stream_))->Start();
  blocker.AwaitReached();
  const auto doomed =
      PassFrom(MakeNode({}, [](Step&) { ADD_FAILURE(); }, stream_));
  const Future<Gradients> ended = doomed->Start();
  const Future<Gradients> live =
      PassFrom(RecordingLeaf(live_seen, stream_))->Start();
  doomed->Cancel();
  EXPECT_THAT(ended.Wait(), FailsWith(StatusCode::kCancelled, ""));
  blocker.released.Set();
  EXPECT_OK(outer.Wait());
  EXPECT_OK(live.Wait());
  EXPECT_THAT(seen_, ElementsAre(2));
  EXPECT_THAT(live_seen, ElementsAre(1));
}

TEST_F(EngineTest, AnErrorFromOutsideEndsAPassThatWaits) {
  Promise<Gradients> never;
  Promise<> waiting;
  const Edge leaf = RecordingLeaf(seen_);
  const auto pass = PassFrom(MakeNode({leaf}, [&](Step& step) {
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
  Blocker blocker;
  ThreadPool pool(1);
  pool.Execute([&] { blocker.Block(); });
  const auto pass = PassFrom(MakeNode({}, [](Step&) { ADD_FAILURE(); }));
  const Future<Gradients> ended = pass->Start(&pool);
  pass->Cancel();
  EXPECT_TRUE(ended.HasFailed());
  blocker.released.Set();
}

TEST_F(EngineTest, GradientsComeLaterFromNodesAndFromOutside) {
  Promise<Gradients> from_node;
  Promise<Ref<Gradient>> from_outside;
  Promise<> others_ran;
  const Edge sink = RecordingLeaf(seen_);
  const Edge top =
      MakeNode({MakeNode({Edge()}, [&](Step&) { others_ran.Set(); }),
                MakeNode({sink}, [&](Step& step) {
                  step.FinishLater(from_node.future());
                })});
  const Future<Gradients> ended =
      Pass::Create({{top, MakeRef<Number>(1)},
                    {.edge = MakeNode({sink}), .later = from_outside.future()}})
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
  EXPECT_THAT(
      RunFrom(MakeNode({sink},
                       [](Step& step) {
                         step.FinishLater(Future<Gradients>(Gradients()));
                       })),
      FailsWith(StatusCode::kInvalidArgument,
                "Doubler: it gave 0 gradients for 1"));
}

TEST_F(EngineTest, AHookOrFinalCallbackThatThrowsOnAWorkerReachesTheCaller) {
  const Edge hooked = MakeNode({}, nullptr, stream_);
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
      PassFrom(MakeNode({RecordingLeaf(seen_, other_stream_)}, add, stream_))
          ->Start()
          .Wait(),
      FailsWith(StatusCode::kUnknown, "1 seen"));
}

// One branch of a diamond is on a stalled stream. Whatever consumes the sum, on
// a stream or on the CPU, must wait for that branch.
TEST_F(EngineTest, EveryConsumerIsOrderedAfterEveryStream) {
  Blocker blocker;
  std::vector<double> on_cpu;
  other_stream_.Enqueue([&] { blocker.Block(); });
  const Stream third = device_.NewStream().value();
  const auto diamond = [&](const Edge& end) {
    return MakeNode({MakeNode({end}, nullptr, other_stream_),
                     MakeNode({end}, nullptr, third)},
                    nullptr, stream_);
  };
  // RunFrom returns despite the stall: only the caller's stream waits.
  const Stream caller = device_.NewStream().value();
  ASSERT_OK(
      RunFrom(diamond(RecordingLeaf(seen_, stream_)), {.stream = caller}));
  const Future<> read =
      caller.Enqueue([&] { EXPECT_THAT(seen_, ElementsAre(8)); });
  const Future<Gradients> ended =
      PassFrom(diamond(RecordingLeaf(on_cpu)))->Start();
  EXPECT_FALSE(read.WaitFor(absl::Milliseconds(20)) || ended.IsReady());
  blocker.released.Set();
  ASSERT_OK(read.Wait());
  ASSERT_OK(ended.Wait());
  EXPECT_THAT(on_cpu, ElementsAre(8));
}

TEST_F(EngineTest, RandomGraphsOnSeveralDevicesAndThreadsGiveTheCpusSums) {
  const std::array streams = {Stream(), stream_, other_stream_,
                              Device::HostStreams().default_stream()};
  for (int seed = 0; seed < 30; ++seed) {
    // Builds a random graph on the first `kinds` of `streams`, runs it on
    // `threads` threads at once, and returns each one's gradient of the leaf.
    const auto gradient = [&](size_t kinds, int threads) {
      std::mt19937 random(seed);
      std::vector<Edge> edges = {MakeNode({})};
      for (int i = 0; i < 25; ++i) {
        edges.push_back(MakeNode({edges.back(), edges[random() % edges.size()]},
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

// The first ten levels take a recursive lock, which shows that they stay on one
// thread. The deeper levels need more stack than one thread has.
TEST_F(EngineTest, PassesNestUnderALockAndBeyondTheStack) {
  std::recursive_mutex mutex;
  int final_calls = 0;
  int depth = 0;
  Pass* outer = nullptr;
  std::function<void(Step&)> nest = [&](Step& step) {
    std::unique_lock lock(mutex, std::defer_lock);
    if (depth < 10) lock.lock();
    EXPECT_EQ(&step.pass().outermost(), outer);
    // A thousand of these arrays overflow any one thread's stack.
    std::array<volatile char, 32 << 10> ballast;
    ballast.front() = 1;
    if (++depth < 1000) {
      EXPECT_OK(RunFrom(MakeNode({}, nest, stream_)));
    }
    EXPECT_EQ(final_calls, 0);
  };
  const auto pass = PassFrom(MakeNode({}, nest, stream_));
  outer = pass.get();
  pass->AddFinalCallback([&](const absl::Status& status) {
    ++final_calls;
    return status;
  });
  ASSERT_OK(pass->Run());
  EXPECT_EQ(depth, 1000);
  EXPECT_EQ(final_calls, 1);
}

// Nodes can hold each other through edges, saved values and hooks. Freeing any
// of the three chains by recursion would overflow the stack.
TEST_F(EngineTest, AChainOfMillionsRunsAndIsFreedInConstantStack) {
  Edge by_edges = RecordingLeaf(seen_);
  Edge by_saved_values;
  Edge by_hooks;
  for (int i = 0; i < 2'000'000; ++i) {
    by_edges = MakeNode({by_edges});
    if (i % 20 != 0) continue;
    by_saved_values = MakeNode({}, [saved = by_saved_values](Step&) {});
    const Edge hooked = MakeNode({});
    hooked.node->AddHook(Node::When::kAfter, [previous = by_hooks](Step&) {
      return absl::OkStatus();
    });
    by_hooks = hooked;
  }
  ASSERT_OK(RunBackward({{by_edges, nullptr}}));
  EXPECT_EQ(static_cast<Doubler&>(*by_edges.node).releases, 1);
}

}  // namespace
}  // namespace tandem::autograd::engine
