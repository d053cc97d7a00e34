// The cost of one node. tools/compare sets it beside libtorch's.

#include "autograd/benchmark/method.h"
#include "tandem/autograd/backward.h"
#include "tandem/autograd/ops.h"

namespace tandem::autograd {
namespace {

struct Tandem {
  static Tensor Holding(float value) {
    return Tensor::Borrow(absl::MakeSpan(&value, 1)).Clone().value();
  }
  static Variable Parameter(float value) {
    return Variable::Parameter(Holding(value));
  }
  static Variable Constant(float value) {
    return Variable::Constant(Holding(value));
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
