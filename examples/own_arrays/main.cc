// Differentiates std::valarray with Tandem's engine alone, and finds square
// roots by gradient descent.

#include <functional>
#include <string_view>
#include <utility>
#include <valarray>

#include "tandem/autograd/engine/engine.h"
#include "tandem/core/program.h"
#include "tandem/core/status.h"

namespace example {
namespace {

namespace engine = tandem::autograd::engine;
using tandem::MakeRef;
using tandem::Ref;
using Array = std::valarray<double>;

// All that the engine needs of an array is a sum.
struct ArrayGradient final : engine::Gradient {
  explicit ArrayGradient(Array array) : values(std::move(array)) {}

  static const Array& Of(const Ref<Gradient>& gradient) {
    return static_cast<const ArrayGradient&>(*gradient).values;
  }

  absl::StatusOr<Ref<Gradient>> Plus(
      Ref<Gradient> other, const tandem::Stream& /*stream*/) override {
    return Ref<Gradient>(MakeRef<ArrayGradient>(values + Of(other)));
  }

  Array values;
};

// The backward step of an elementwise operation: a slope for each operand.
class Slopes final : public engine::Node {
 public:
  Slopes(std::string_view name, engine::Edges operands,
         std::vector<Array> slopes)
      : Node(std::move(operands)), name_(name), slopes_(std::move(slopes)) {}

  std::string_view name() const override { return name_; }

 private:
  absl::Status Apply(engine::Step& step) override {
    for (size_t i = 0; i < slopes_.size(); ++i) {
      if (!step.Needs(i)) continue;
      step.operands()[i] = MakeRef<ArrayGradient>(
          slopes_[i] * ArrayGradient::Of(step.results()[0]));
    }
    return absl::OkStatus();
  }

  void ReleaseSaved() override { slopes_.clear(); }

  const std::string_view name_;
  std::vector<Array> slopes_;
};

// An array, and where it came from.
struct Tracked {
  static Tracked Input(Array values) {
    return {std::move(values),
            {MakeRef<Slopes>("Input", engine::Edges(), std::vector<Array>())}};
  }

  Array values;
  engine::Edge edge;
};

Tracked operator*(const Tracked& a, const Tracked& b) {
  return {a.values * b.values,
          {MakeRef<Slopes>("Multiply", engine::Edges{a.edge, b.edge},
                           std::vector{b.values, a.values})}};
}

Tracked operator-(const Tracked& a, const Array& b) {
  return {a.values - b,
          {MakeRef<Slopes>("Subtract", engine::Edges{a.edge},
                           std::vector<Array>{Array(1, b.size())})}};
}

absl::Status Main(const tandem::CommandLine& /*line*/) {
  const Array squares = {2, 4, 9};
  Array roots(1, squares.size());
  for (int step = 0; step < 300; ++step) {
    const Tracked x = Tracked::Input(roots);
    const Tracked error = x * x - squares;
    const Tracked loss = error * error;
    TANDEM_ASSIGN_OR_RETURN(
        const engine::Gradients gradients,
        engine::RunBackward(
            {{loss.edge, MakeRef<ArrayGradient>(Array(1, roots.size()))}},
            {.inputs = {x.edge}}));
    roots -= 0.01 * ArrayGradient::Of(gradients[0]);
  }
  for (size_t i = 0; i < roots.size(); ++i) {
    absl::PrintF("the square root of %g is %.6f\n", squares[i], roots[i]);
  }
  return absl::OkStatus();
}

}  // namespace
}  // namespace example

int main(int argc, char** argv) {
  return tandem::RunProgram(
      argc, argv,
      {.usage = "Differentiates std::valarray with Tandem's engine."},
      example::Main);
}
