// How to use Tandem's autograd engine with an array type of your own. This
// example differentiates std::valarray, without Tandem's tensors, and finds
// square roots by gradient descent.
//
//   tools/bazel run //examples/own_arrays
//
// It takes three pieces:
//   1. A Gradient subclass, which tells the engine how to add two arrays.
//   2. A Node subclass, which is the backward step of an operation.
//   3. Operators that compute their result and also create its node.
//
// docs/guides/autograd.md is the guide.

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

// Piece 1: wraps an array as a gradient. The engine never looks inside one. It
// only calls Plus, when a value was used more than once.
struct ArrayGradient final : engine::Gradient {
  explicit ArrayGradient(Array array) : values(std::move(array)) {}

  // Returns the array in `gradient`, which must be an ArrayGradient.
  static const Array& Of(const Ref<Gradient>& gradient) {
    return static_cast<const ArrayGradient&>(*gradient).values;
  }

  absl::StatusOr<Ref<Gradient>> Plus(
      Ref<Gradient> other, const tandem::Stream& /*stream*/) override {
    return Ref<Gradient>(MakeRef<ArrayGradient>(values + Of(other)));
  }

  Array values;
};

// Piece 2: the backward step of any elementwise operation. It has an edge to
// the node of each operand, and saves the derivative of the result with respect
// to each operand.
class ElementwiseNode final : public engine::Node {
 public:
  ElementwiseNode(std::string_view name, engine::Edges operands,
                  std::vector<Array> derivatives)
      : Node(std::move(operands)),
        name_(name),
        derivatives_(std::move(derivatives)) {}

  std::string_view name() const override { return name_; }

 private:
  // Applies the chain rule: an operand's gradient is the result's gradient
  // times the saved derivative. Operands that the pass does not need are
  // skipped.
  absl::Status Apply(engine::Step& step) override {
    for (size_t i = 0; i < derivatives_.size(); ++i) {
      if (!step.Needs(i)) continue;
      step.operands()[i] = MakeRef<ArrayGradient>(
          derivatives_[i] * ArrayGradient::Of(step.results()[0]));
    }
    return absl::OkStatus();
  }

  // Frees the saved arrays. The engine calls it after the node has run.
  void ReleaseSaved() override { derivatives_.clear(); }

  const std::string_view name_;
  std::vector<Array> derivatives_;
};

// Piece 3: an array with its history, like a tensor with requires_grad in
// PyTorch. `edge` leads to the node of the operation that made the array.
struct TrackedArray {
  // Makes a leaf of the graph: an array whose node has no operands.
  static TrackedArray Input(Array values) {
    return {std::move(values),
            {MakeRef<ElementwiseNode>("Input", engine::Edges(),
                                      std::vector<Array>())}};
  }

  Array values;
  engine::Edge edge;
};

// Multiplies elementwise. The derivative for each operand is the other operand.
TrackedArray operator*(const TrackedArray& a, const TrackedArray& b) {
  return {a.values * b.values,
          {MakeRef<ElementwiseNode>("Multiply", engine::Edges{a.edge, b.edge},
                                    std::vector{b.values, a.values})}};
}

// Subtracts a constant array, which gets no edge. The derivative is 1.
TrackedArray operator-(const TrackedArray& a, const Array& b) {
  return {a.values - b,
          {MakeRef<ElementwiseNode>("Subtract", engine::Edges{a.edge},
                                    std::vector<Array>{Array(1, b.size())})}};
}

// Minimises (x * x - squares)^2 over x, and prints the square roots found.
absl::Status Main(const tandem::CommandLine& /*line*/) {
  const Array squares = {2, 4, 9};
  Array roots(1, squares.size());
  for (int step = 0; step < 300; ++step) {
    // The forward pass builds a new graph in each step.
    const TrackedArray x = TrackedArray::Input(roots);
    const TrackedArray error = x * x - squares;
    const TrackedArray loss = error * error;
    // The backward pass starts at the loss with a gradient of ones, and returns
    // the gradients of `inputs`, as torch.autograd.grad does.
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
