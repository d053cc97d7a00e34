// The operators of autograd/ops.h that combine a Variable with a number, and
// negation.
//
// The number is first rounded to the tensor's type, as in PyTorch, so that
// float32(0.1) / 0.1 is 1. The exception is a number that rounding would turn
// into zero or infinity. It is applied in parts that the type can hold.

#include <algorithm>
#include <cmath>
#include <limits>

#include "tandem/autograd/ops.h"
#include "tandem/autograd/ops/elementwise.h"
#include "tandem/core/kernels/combine/unchecked.h"
#include "tandem/core/kernels/cpu/elementwise.h"

namespace tandem::autograd {
namespace {

// Returns whether rounding `number` to `dtype` would turn it into zero or
// infinity.
bool IsOutOfRange(double number, DType dtype) {
  const auto rounded = static_cast<float>(number);
  return dtype == DType::kFloat32 && (rounded == 0 || std::isinf(rounded)) &&
         rounded != number;
}

// Returns `number` rounded to `dtype`, or unchanged if it is out of range.
double RoundIfInRange(double number, DType dtype) {
  return dtype == DType::kFloat64 || IsOutOfRange(number, dtype)
             ? number
             : static_cast<float>(number);
}

// Sets out = x * fraction * 2^exponent, where `fraction` has a magnitude from
// 0.5 to 2. A factor that float32 cannot hold takes several multiplications.
// All move the elements in one direction, so none overflows or underflows
// unless the result does.
absl::Status ScaleInSteps(const Tensor& out, const Tensor& x, double fraction,
                          int exponent, const Stream& stream) {
  constexpr int kMaxStep = 120;  // Keeps each factor a normal float32.
  const Tensor* from = &x;
  while (std::abs(exponent) > kMaxStep) {
    const int step = std::clamp(exponent, -kMaxStep, kMaxStep);
    TANDEM_RETURN_IF_ERROR(kernels::CombineUnchecked(
        out, {{std::ldexp(1.0, step), *from}}, 0, stream));
    exponent -= step;
    from = &out;
  }
  return kernels::CombineUnchecked(
      out, {{std::ldexp(fraction, exponent), *from}}, 0, stream);
}

// Sets out = x * factor.
absl::Status MultiplyByNumber(const Tensor& out, const Tensor& x, double factor,
                              const Stream& stream) {
  if (!IsOutOfRange(factor, x.dtype())) {
    return kernels::CombineUnchecked(out, {{factor, x}}, 0, stream);
  }
  int exponent = 0;
  const double fraction = std::frexp(factor, &exponent);
  return ScaleInSteps(out, x, fraction, exponent, stream);
}

// Sets out = x / divisor, on the calling thread. `out` is contiguous.
void DivideRows(const Tensor& out, const Tensor& x, double divisor) {
  VisitFloatType(out, [&]<typename T>(std::type_identity<T>) {
    ForEachRow<T, 2>({&out, &x}, [&](const auto& rows, int64_t length) {
      const auto& [to, from] = rows;
      if (from.stride == 1) {
        return kernels::Divide(from.data, T(divisor), to.data, length);
      }
      for (int64_t i = 0; i < length; ++i) to[i] = from[i] / T(divisor);
    });
  });
}

// Sets out = x / divisor.
absl::Status DivideByNumber(const Tensor& out, const Tensor& x, double divisor,
                            const Stream& stream) {
  if (divisor == 0 || !std::isfinite(divisor)) {
    return MultiplyByNumber(out, x, 1 / divisor, stream);  // This is exact.
  }
  if (!IsOutOfRange(divisor, x.dtype()) && stream.device().has_host_memory()) {
    const auto kernel = [divisor](const Tensor& to, const Tensor& from) {
      DivideRows(to, from, divisor);
    };
    return RunOnHost(stream, kernel, out, x);
  }
  // The GPU's kernel can only multiply. Invert the fraction and the exponent
  // separately, since the reciprocal of a subnormal number may overflow.
  int exponent = 0;
  const double fraction =
      std::frexp(RoundIfInRange(divisor, x.dtype()), &exponent);
  return ScaleInSteps(out, x, 1 / fraction, -exponent, stream);
}

// Sets out = sign * x + addend, where `sign` is 1 or -1.
absl::Status AddNumber(const Tensor& out, double sign, const Tensor& x,
                       double addend, const Stream& stream) {
  if (addend == 0) {
    // Combine drops a constant of zero, but -0 + 0 must be +0.
    TANDEM_RETURN_IF_ERROR(kernels::CombineUnchecked(out, {}, addend, stream));
    return kernels::CombineUnchecked(out, {{sign, x}, {1, out}}, 0, stream);
  }
  if (std::abs(addend) < 1 || !IsOutOfRange(addend, x.dtype())) {
    return kernels::CombineUnchecked(out, {{sign, x}}, addend, stream);
  }
  // Add quarters. If even a quarter of the addend is out of range, the largest
  // float32 in its place still makes every finite element overflow.
  constexpr double kLargest = std::numeric_limits<float>::max();
  TANDEM_RETURN_IF_ERROR(kernels::CombineUnchecked(
      out, {{sign / 4, x}}, std::clamp(addend / 4, -kLargest, kLargest),
      stream));
  return kernels::CombineUnchecked(out, {{4, out}}, 0, stream);
}

// Returns a forward computation for Operation::Run, which allocates a tensor
// like `x` and has `compute(out, stream)` fill it.
template <typename F>
auto IntoNewTensor(const Variable& x, F compute) {
  return [&x, compute](const OpContext& op_context) {
    absl::StatusOr<Tensor> result = op_context.NewLike(x.value());
    if (!result.ok()) return result;
    absl::Status ran = compute(*result, op_context.stream);
    if (!ran.ok()) result = std::move(ran);
    return result;
  };
}

// Returns sign * x + addend, as an operation called `name`.
Variable Shift(const char* name, double sign, const Variable& x,
               double addend) {
  return Operation(name, {&x})
      .Run(IntoNewTensor(x,
                         [&](const Tensor& out, const Stream& stream) {
                           return AddNumber(out, sign, x.value(), addend,
                                            stream);
                         }),
           [sign](int /*operand*/, const Variable& gradient) {
             return sign == 1 ? gradient : -gradient;
           });
}

// Returns x * factor, as an operation called `name`.
Variable Scale(const char* name, const Variable& x, double factor) {
  return Operation(name, {&x})
      .Run(IntoNewTensor(x,
                         [&](const Tensor& out, const Stream& stream) {
                           return MultiplyByNumber(out, x.value(), factor,
                                                   stream);
                         }),
           [factor](int /*operand*/, const Variable& gradient) {
             return factor == 1 ? gradient : gradient * factor;
           });
}

}  // namespace

Variable operator-(const Variable& x) { return Scale("Negate", x, -1); }
Variable operator+(const Variable& a, double b) {
  return Shift("Add", 1, a, b);
}
Variable operator+(double a, const Variable& b) { return b + a; }
Variable operator-(const Variable& a, double b) {
  return Shift("Subtract", 1, a, -b);
}
Variable operator-(double a, const Variable& b) {
  return Shift("Subtract", -1, b, a);
}
Variable operator*(const Variable& a, double b) {
  return Scale("Multiply", a, b);
}
Variable operator*(double a, const Variable& b) { return b * a; }

Variable operator/(const Variable& a, double b) {
  return Operation("Divide", {&a})
      .Run(IntoNewTensor(a,
                         [&](const Tensor& out, const Stream& stream) {
                           return DivideByNumber(out, a.value(), b, stream);
                         }),
           [b](int /*operand*/, const Variable& gradient) {
             return b == 1 ? gradient : gradient / b;
           });
}

Variable operator/(double a, const Variable& b) {
  const double dividend = RoundIfInRange(a, b.value().dtype());
  return Operation("Divide", {&b})
      .Run(
          [&](const OpContext& op_context) {
            return Map(
                op_context, [dividend](double x) { return dividend / x; },
                b.value());
          },
          [dividend](int /*operand*/, const Variable& gradient,
                     const Variable& divisor) {
            return FusedMap(
                "Divide",
                [dividend](double g, auto x) {
                  return g * QuotientSlope(dividend, x);
                },
                [&] { return -gradient * (dividend / divisor / divisor); },
                gradient, divisor);
          },
          &b);
}

}  // namespace tandem::autograd
