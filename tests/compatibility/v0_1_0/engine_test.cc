// Uses what //autograd/engine declared in release 0.1.0, with plain numbers as
// the gradients.

#include "tandem/autograd/engine/engine.h"

#include <cmath>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "gtest/gtest.h"
#include "tandem/autograd/engine/node.h"
#include "tests/compatibility/v0_1_0/helpers.h"

namespace tandem::compatibility {
namespace {

namespace engine = autograd::engine;

// A gradient with only the method that it must have.
struct Number : engine::Gradient {
  explicit Number(double number) : value(number) {}

  static double Of(const Ref<Gradient>& gradient) {
    return static_cast<const Number&>(*gradient).value;
  }

  absl::StatusOr<Ref<Gradient>> Plus(Ref<Gradient> other,
                                     const Stream& /*stream*/) override {
    return Ref<Gradient>(MakeRef<Number>(value + Of(other)));
  }

  double value;
};

// A gradient that overrides the optional methods too.
struct CheckedNumber final : Number {
  using Number::Number;

  void RecordStream(const Stream& stream) const override {
    Gradient::RecordStream(stream);
  }
  absl::StatusOr<bool> HasNan(const Stream& /*stream*/) const override {
    return std::isnan(value);
  }
};

// A leaf with only the methods that a node must have.
class InputNode final : public engine::Node {
 public:
  std::string_view name() const override { return "Input"; }

 private:
  absl::Status Apply(engine::Step& /*step*/) override {
    return absl::OkStatus();
  }
};

// The backward step of factor * (x + x). It overrides every method of a node.
class ScaleNode final : public engine::Node {
 public:
  ScaleNode(const engine::Edge& x, double factor)
      : Node(engine::Edges{x, x}, /*num_results=*/1, Stream()),
        factor_(factor) {}
  ~ScaleNode() override = default;

  std::string_view name() const override { return "Scale"; }

 private:
  absl::Status Apply(engine::Step& step) override {
    EXPECT_TRUE(step.Needs(0) && &step.pass().outermost() == &step.pass());
    const Ref<engine::Gradient> gradient =
        MakeRef<CheckedNumber>(factor_ * Number::Of(step.results()[0]));
    step.FinishLater(
        Future<engine::Gradients>(engine::Gradients{gradient, gradient}));
    return absl::OkStatus();
  }
  void ReleaseSaved() override { Node::ReleaseSaved(); }
  bool IsReusable() const override { return true; }
  bool RunsWithoutGradient() const override {
    return Node::RunsWithoutGradient();
  }
  uint64_t turn() const override { return turn_; }
  absl::Status CheckPrunable() const override { return Node::CheckPrunable(); }
  absl::Status Expect(engine::Pass& pass) override {
    return Node::Expect(pass);
  }

  const double factor_;
  const uint64_t turn_ = NextTurn();
};

// Has the graph of y = 3 * (x + x).
class EngineTest : public ::testing::Test {
 protected:
  // Returns the roots of a pass from y, with a gradient of 1.
  std::vector<engine::Root> Roots() const { return {{y_, MakeRef<Number>(1)}}; }

  const engine::Edge x_ = {.node = MakeRef<InputNode>(), .result = 0};
  const engine::Edge y_ = {MakeRef<ScaleNode>(x_, 3), 0};
};

TEST_F(EngineTest, NodesAndHooks) {
  engine::Node& node = *y_.node;
  EXPECT_TRUE(node.edges().size() == 2 && node.num_results() == 1);
  EXPECT_TRUE(node.name() == "Scale" && node.stream().is_cpu());
  EXPECT_TRUE(engine::ToGraphviz({y_}).find("Input") != std::string::npos);
  EXPECT_TRUE(engine::RunBackward(Roots()).value().empty());

  const engine::Node::Hook refuse = [](engine::Step&) { return DataLoss("a"); };
  const int id = node.AddHook(engine::Node::When::kBefore, refuse);
  EXPECT_TRUE(absl::IsDataLoss(engine::RunBackward(Roots()).status()));
  node.RemoveHook(id);
  node.AddHook(engine::Node::When::kAfter, [](engine::Step& step) {
    step.operands()[0] = nullptr;
    return absl::OkStatus();
  });
  EXPECT_EQ(
      Number::Of(engine::RunBackward(Roots(), {.inputs = {x_}}).value().at(0)),
      3.0);
}

TEST_F(EngineTest, PassWithEveryOption) {
  struct Note final : engine::Attachment {
  } note;
  const engine::Options options = {.keep_graph = true,
                                   .create_graph = false,
                                   .inputs = {x_},
                                   .run_inputs = false,
                                   .stream = Stream(),
                                   .check_nan = true,
                                   .attachment = &note};
  const engine::Root root = {.edge = y_,
                             .gradient = nullptr,
                             .later = Future<Ref<engine::Gradient>>(
                                 Ref<engine::Gradient>(MakeRef<Number>(2)))};
  const std::shared_ptr<engine::Pass> pass =
      engine::Pass::Create({root}, options).value();
  bool has_ended = false;
  pass->AddFinalCallback(
      engine::Pass::FinalCallback([&](const absl::Status& status) {
        has_ended = pass->options().attachment == &note;
        return status;
      }));
  EXPECT_EQ(Number::Of(pass->Run().value().at(0)), 12.0);
  EXPECT_TRUE(has_ended);
}

TEST_F(EngineTest, PassesOnOtherThreads) {
  ThreadPool pool(1);
  const auto new_pass = [&] { return engine::Pass::Create(Roots()).value(); };
  EXPECT_TRUE(new_pass()->Start().Wait().ok());
  EXPECT_TRUE(new_pass()->Start(&pool).Wait().ok());

  const auto failed = new_pass();
  failed->Fail(DataLoss("a"));
  EXPECT_TRUE(absl::IsDataLoss(failed->Run().status()));
  const auto cancelled = new_pass();
  cancelled->Cancel();
  EXPECT_TRUE(absl::IsCancelled(cancelled->Run().status()));
}

}  // namespace
}  // namespace tandem::compatibility
