// How to write a fused operation: two kernels, and a FusedOp that names them.
// The kernels could be plain loops. These use Highway, as Tandem's own do, so
// that they run with the widest vectors that the machine has.

#include "tandem/examples/fused_op/swiglu.h"

#include <cstddef>

#include "tandem/autograd/fused.h"
#include "tandem/autograd/ops.h"
#include "tandem/core/status.h"

// Highway compiles the rest of this file once for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "examples/fused_op/swiglu.cc"
#include "hwy/foreach_target.h"  // IWYU pragma: keep
#include "hwy/highway.h"
#include "tandem/core/kernels/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
// NOLINTNEXTLINE(readability-identifier-naming)
namespace example::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;
using tandem::kernels::HWY_NAMESPACE::Exponential;
using tandem::kernels::HWY_NAMESPACE::Floats;
using tandem::kernels::HWY_NAMESPACE::ForEachVector;
using tandem::kernels::HWY_NAMESPACE::Splat;
using tandem::kernels::HWY_NAMESPACE::VectorAt;

HWY_INLINE Floats Sigmoid(Floats z) {
  const Floats odds = Exponential(hn::Min(hn::Neg(z), Splat(88)));
  return hn::Div(Splat(1), hn::Add(Splat(1), odds));
}

void Forward(const float* gate, const float* x, float* y, size_t count) {
  ForEachVector(count, [=](VectorAt at) HWY_ATTR {
    const Floats z = at.Load(gate);
    at.Store(hn::Mul(hn::Mul(z, Sigmoid(z)), at.Load(x)), y);
  });
}

void Backward(const float* gate, const float* x, const float* y_gradient,
              float* gate_gradient, float* x_gradient, size_t count) {
  ForEachVector(count, [=](VectorAt at) HWY_ATTR {
    const Floats z = at.Load(gate);
    const Floats g = at.Load(y_gradient);
    const Floats sigmoid = Sigmoid(z);
    const Floats silu = hn::Mul(z, sigmoid);
    const Floats slope = hn::MulAdd(silu, hn::Sub(Splat(1), sigmoid), sigmoid);
    at.Store(hn::Mul(hn::Mul(g, at.Load(x)), slope), gate_gradient);
    at.Store(hn::Mul(g, silu), x_gradient);
  });
}

}  // namespace example::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace example {

using tandem::autograd::FusedOp;
using tandem::autograd::Variable;
using tandem::kernels::GrainFor;
using tandem::kernels::ParallelFor;

HWY_EXPORT(Forward);
HWY_EXPORT(Backward);

Variable SwiGlu(const Variable& gate, const Variable& x) {
  if (gate.status().ok() && x.status().ok() && gate.shape() != x.shape()) {
    return Variable::Failed(
        tandem::InvalidArgument("SwiGlu: %s and %s differ in shape",
                                gate.value().Describe(), x.value().Describe()));
  }
  const int64_t count = x.value().numel();
  FusedOp op = {.name = "SwiGlu",
                .shape = {x.shape().begin(), x.shape().end()}};
  op.forward = [count](const FusedOp::Tensors& t) {
    ParallelFor(count, GrainFor(1), [&](int64_t i, int64_t end) {
      HWY_DYNAMIC_DISPATCH(Forward)(t.operand(0) + i, t.operand(1) + i,
                                    t.output() + i, end - i);
    });
    return absl::OkStatus();
  };
  op.backward = [count](const FusedOp::Tensors& t) {
    ParallelFor(count, GrainFor(1), [&](int64_t i, int64_t end) {
      HWY_DYNAMIC_DISPATCH(Backward)(t.operand(0) + i, t.operand(1) + i,
                                     t.gradient() + i, t.output(0) + i,
                                     t.output(1) + i, end - i);
    });
    return absl::OkStatus();
  };
  op.composed = [](absl::Span<const Variable> in) {
    return Silu(in[0]) * in[1];
  };
  return std::move(op).Run({gate, x});
}

}  // namespace example
#endif
