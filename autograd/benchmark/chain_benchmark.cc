// Measures the overhead of one node, forward and backward, by the method of
// method.h. tools/compare shows the results beside libtorch's.

#include "autograd/benchmark/method.h"
#include "tandem/autograd/backward.h"
#include "tandem/autograd/ops.h"

namespace tandem::autograd {
namespace {

// Adapts Tandem to the interface that method.h expects of a library.
struct Tandem {
  static Tensor TensorOf(float value) {
    return Tensor::Borrow(absl::MakeSpan(&value, 1)).Clone().value();
  }
  static Variable Parameter(float value) {
    return Variable::Parameter(TensorOf(value));
  }
  static Variable Constant(float value) {
    return Variable::Constant(TensorOf(value));
  }
  static void Backward(const Variable& y) {
    autograd::Backward(y).IgnoreError();
  }
  static float Gradient(const Variable& x) {
    return x.grad() ? *x.grad()->data<float>() : 0;
  }
};

[[maybe_unused]] const bool registered = RegisterChains<Tandem>();

}  // namespace
}  // namespace tandem::autograd
