#include "tandem/autograd/engine/engine.h"

#include <functional>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "tandem/tests/harness/matchers.h"

namespace tandem::autograd::engine {
namespace {

using absl::StatusCode;
using test::FailsWith;
using ::testing::ElementsAre;

// An array type that is not ours.
struct Number final : Gradient {
  explicit Number(double number) : value(number) {}
  static double Of(const Gradient& gradient) {
    return static_cast<const Number&>(gradient).value;
  }
  absl::StatusOr<Ref<Gradient>> Plus(const Gradient& other) override {
    return Ref<Gradient>(MakeRef<Number>(value + Of(other)));
  }

  double value;
};

// Shows its gradient to `body`, and passes twice that to each operand.
class Doubler final : public Node {
 public:
  using Body = std::function<void(Pass&, double)>;

  Doubler(Edges edges, Body body)
      : Node(std::move(edges)), body_(std::move(body)) {}
  std::string_view name() const override { return "Doubler"; }
  absl::Status Apply(Pass& pass, absl::Span<Ref<Gradient>> results,
                     absl::Span<Ref<Gradient>> operands) override {
    if (body_) body_(pass, Number::Of(*results[0]));
    for (Ref<Gradient>& operand : operands) {
      operand = MakeRef<Number>(2 * Number::Of(*results[0]));
    }
    return absl::OkStatus();
  }
  void ReleaseSaved() override { released = true; }

  bool released = false;

 private:
  Body body_;
};

Edge Make(Edges edges, Doubler::Body body = nullptr) {
  return {MakeRef<Doubler>(std::move(edges), std::move(body))};
}
Edge Sink(std::vector<double>& seen) {
  return Make({},
              [&seen](Pass&, double gradient) { seen.push_back(gradient); });
}
absl::Status RunFrom(const Edge& edge, const BackwardOptions& options = {}) {
  return RunBackward({{edge, MakeRef<Number>(1)}}, options);
}

TEST(EngineTest, NodeRunsOnceWithTheSumOfAllPaths) {
  std::vector<double> seen;
  const Edge shared = Make({Sink(seen), Edge()});
  const Edge top = Make({shared, Make({shared}), shared});
  ASSERT_OK(
      RunBackward({{top, MakeRef<Number>(1)}, {shared, MakeRef<Number>(100)}}));
  EXPECT_THAT(seen, ElementsAre(2 * (2 + 4 + 2 + 100)));
}

TEST(EngineTest, SinkRunsBeforeDeeperNodes) {
  std::vector<double> seen;
  ASSERT_OK(
      RunFrom(Make({Sink(seen), Make({Make({Sink(seen)}), Sink(seen)})})));
  EXPECT_THAT(seen, ElementsAre(2, 4, 8));
}

TEST(EngineTest, NodeWithOnlyZeroGradientsIsSkipped) {
  std::vector<double> seen;
  const Edge sink = Sink(seen);
  ASSERT_OK(RunBackward({{Make({sink}), nullptr}, {sink, MakeRef<Number>(5)}}));
  EXPECT_THAT(seen, ElementsAre(5));
}

TEST(EngineTest, SavedValuesAreFreedUnlessTheGraphIsKept) {
  const Edge edge = Make({});
  ASSERT_OK(RunFrom(edge, {.keep_graph = true}));
  EXPECT_FALSE(static_cast<Doubler&>(*edge.node).released);
  ASSERT_OK(RunFrom(edge));
  EXPECT_TRUE(static_cast<Doubler&>(*edge.node).released);
}

TEST(EngineTest, FirstErrorEndsThePassAndReachesFinalCallbacks) {
  std::vector<double> seen;
  absl::Status told;
  const Edge failing = Make({Sink(seen)}, [&](Pass& pass, double) {
    pass.AddFinalCallback([&](const absl::Status& status) {
      told = status;
      return absl::InternalError("second");
    });
    throw std::runtime_error("first");
  });
  EXPECT_THAT(RunFrom(Make({Make({Sink(seen)}), failing})),
              FailsWith(StatusCode::kUnknown, "backward of Doubler.*first"));
  EXPECT_THAT(told, FailsWith(StatusCode::kUnknown, "first"));
  EXPECT_THAT(seen, ElementsAre());
}

TEST(EngineTest, FinalCallbackRunsLastAndMayThrow) {
  std::vector<double> seen;
  const Edge top = Make({Sink(seen)}, [&](Pass& pass, double) {
    pass.AddFinalCallback([&](const absl::Status&) -> absl::Status {
      throw std::runtime_error(std::to_string(seen.size()) + " seen");
    });
  });
  EXPECT_THAT(RunFrom(top), FailsWith(StatusCode::kUnknown, "1 seen"));
}

TEST(EngineTest, EdgeToAMissingResultIsAnError) {
  EXPECT_THAT(RunFrom({Make({}).node, 1}),
              FailsWith(StatusCode::kInvalidArgument, "result 1 of Doubler"));
}

TEST(EngineTest, PassesNestAndRunSideBySide) {
  const Edge shared = Make({Make({}, [](Pass&, double) {
    std::vector<double> seen;
    EXPECT_OK(RunFrom(Make({Sink(seen)})));
    EXPECT_THAT(seen, ElementsAre(2));
  })});
  const auto run = [&] {
    for (int i = 0; i < 100; ++i) {
      EXPECT_OK(RunFrom(shared, {.keep_graph = true}));
    }
  };
  const std::jthread other(run);
  run();
}

TEST(EngineTest, DeepChainRunsAndIsFreedInConstantStack) {
  std::vector<double> seen;
  Edge by_edges = Sink(seen);
  Edge by_saved_values;
  for (int i = 0; i < 300'000; ++i) {
    by_edges = Make({by_edges});
    by_saved_values = Make({}, [saved = by_saved_values](Pass&, double) {});
  }
  ASSERT_OK(RunBackward({{by_edges, MakeRef<Number>(0)}}));
  EXPECT_THAT(seen, ElementsAre(0));
}

}  // namespace
}  // namespace tandem::autograd::engine
