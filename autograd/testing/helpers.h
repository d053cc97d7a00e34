// Tensors and functions for the tests of Variables, on any device.

#ifndef TANDEM_AUTOGRAD_TESTING_HELPERS_H_
#define TANDEM_AUTOGRAD_TESTING_HELPERS_H_

#include <functional>
#include <memory>
#include <random>
#include <string_view>
#include <utility>
#include <vector>

#include "tandem/autograd/backward.h"
#include "tandem/autograd/function.h"
#include "tandem/autograd/ops.h"
#include "tandem/autograd/ops/op_context.h"
#include "tandem/tests/harness/matchers.h"

namespace tandem::test {

using autograd::Variable;
using autograd::Variables;

// Returns a contiguous copy of `tensor` in the memory of `allocator`.
inline Tensor CopyOf(const Tensor& tensor, const Allocator& allocator) {
  return autograd::OpContext{allocator.device().default_stream(), allocator}
      .Copy(tensor)
      .value();
}

// Returns a tensor of `shape` that holds `values`.
template <typename T = float>
Tensor TensorOf(absl::Span<const int64_t> shape, const std::vector<T>& values,
                const Allocator& allocator = {}) {
  return CopyOf(*Tensor::Borrow(absl::MakeSpan(values)).Reshape(shape),
                allocator);
}

// Returns a float32 parameter of shape [].
inline Variable Scalar(float value, const Allocator& allocator = {}) {
  return Variable::Parameter(TensorOf({}, {value}, allocator));
}

// Returns a tensor of uniform random numbers from -1 to 1.
template <typename T = double>
Tensor Random(absl::Span<const int64_t> shape, std::mt19937& random,
              const Allocator& allocator = {}) {
  const Tensor tensor = Tensor::Empty(shape, DTypeOf<T>()).value();
  for (int64_t i = 0; i < tensor.numel(); ++i) {
    tensor.data<T>()[i] = std::uniform_real_distribution<T>(-1, 1)(random);
  }
  return CopyOf(tensor, allocator);
}

// Returns the elements of a float32 or float64 tensor on any device, in
// row-major order.
inline std::vector<double> Values(const Tensor& tensor) {
  const Tensor copy = CopyOf(tensor, {});
  return autograd::VisitFloatType(copy, [&]<typename T>(std::type_identity<T>) {
    return std::vector<double>(copy.data<T>(), copy.data<T>() + copy.numel());
  });
}

// Returns the elements of `variable`, and fails the test if it carries an
// error.
inline std::vector<double> Values(const Variable& variable) {
  EXPECT_OK(variable.status());
  return Values(variable.value());
}

// Returns the elements of a parameter's gradient, or none if it has no
// gradient.
inline std::vector<double> Grad(const Variable& parameter) {
  return parameter.grad() ? Values(*parameter.grad()) : std::vector<double>();
}

// An identity operation whose backward step calls `body`, so that a test can
// observe, delay, replace or fail a gradient at a chosen point of a graph.
class BackwardProbe final : public autograd::Function {
 public:
  // Receives the result's gradient, and returns the input's.
  using Body = std::function<Variable(const BackwardContext&, const Variable&)>;

  // Returns a copy of `x` whose gradient passes through `body`.
  static Variable On(const Variable& x, Body body) {
    return Call(std::make_unique<BackwardProbe>(std::move(body)), {x})[0];
  }

  explicit BackwardProbe(Body body) : body_(std::move(body)) {}

  std::string_view name() const override { return "BackwardProbe"; }
  absl::StatusOr<Variables> Forward(
      ForwardContext& /*context*/, absl::Span<const Variable> inputs) override {
    return Variables{inputs[0] * 1.0};
  }
  absl::StatusOr<InputGradients> Backward(
      const BackwardContext& context,
      absl::Span<const Variable> gradients) const override {
    return InputGradients{body_(context, gradients[0])};
  }

 private:
  const Body body_;
};

}  // namespace tandem::test

#endif  // TANDEM_AUTOGRAD_TESTING_HELPERS_H_
