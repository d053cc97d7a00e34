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

inline Tensor CopyOf(const Tensor& tensor, const Allocator& allocator) {
  return autograd::OpContext{allocator.device().default_stream(), allocator}
      .Copy(tensor)
      .value();
}

template <typename T = float>
Tensor Of(absl::Span<const int64_t> shape, const std::vector<T>& values,
          const Allocator& allocator = {}) {
  return CopyOf(*Tensor::Borrow(absl::MakeSpan(values)).Reshape(shape),
                allocator);
}

inline Variable Scalar(float value, const Allocator& allocator = {}) {
  return Variable::Parameter(Of({}, {value}, allocator));
}

// From -1 to 1.
template <typename T = double>
Tensor Random(absl::Span<const int64_t> shape, std::mt19937& random,
              const Allocator& allocator = {}) {
  const Tensor tensor = Tensor::Empty(shape, DTypeOf<T>()).value();
  for (int64_t i = 0; i < tensor.numel(); ++i) {
    tensor.data<T>()[i] = std::uniform_real_distribution<T>(-1, 1)(random);
  }
  return CopyOf(tensor, allocator);
}

inline std::vector<double> Values(const Tensor& tensor) {
  const Tensor copy = CopyOf(tensor, {});
  return autograd::VisitReal(copy, [&]<typename T>(std::type_identity<T>) {
    return std::vector<double>(copy.data<T>(), copy.data<T>() + copy.numel());
  });
}

inline std::vector<double> Values(const Variable& variable) {
  EXPECT_OK(variable.status());
  return Values(variable.value());
}

// Empty if there is none.
inline std::vector<double> Grad(const Variable& parameter) {
  return parameter.grad() ? Values(*parameter.grad()) : std::vector<double>();
}

// The identity, whose backward step is whatever a test likes.
class Tap final : public autograd::Function {
 public:
  using Body = std::function<Variable(const BackwardContext&, const Variable&)>;

  static Variable On(const Variable& x, Body body) {
    return Call(std::make_unique<Tap>(std::move(body)), {x})[0];
  }

  explicit Tap(Body body) : body_(std::move(body)) {}

  std::string_view name() const override { return "Tap"; }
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
