// Sum and Mean of autograd/ops.h, and SumTo of elementwise.h.

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <vector>

#include "tandem/autograd/ops.h"
#include "tandem/autograd/ops/elementwise.h"
#include "tandem/core/kernels/cpu/elementwise.h"

namespace tandem::autograd {
namespace {

// Adds each element of `x`, times `scale`, to the element of `sums` that
// broadcasts to it.
template <typename T>
absl::Status AddInto(const Tensor& sums, const Tensor& x, T scale) {
  TANDEM_ASSIGN_OR_RETURN(const Tensor expanded, sums.Expand(x.shape()));
  ForEachRow<T, 2>({&expanded, &x}, [&](const auto& rows, int64_t length) {
    const auto& [to, from] = rows;
    if (to.stride == 1 && from.stride == 1) {
      kernels::Linear(T{1}, to.data, scale, from.data, to.data, length);
    } else if (to.stride == 0) {
      double total = to[0];
      for (int64_t i = 0; i < length; ++i) total += scale * from[i];
      to[0] = static_cast<T>(total);
    } else {
      for (int64_t i = 0; i < length; ++i) to[i] += scale * from[i];
    }
  });
  return absl::OkStatus();
}

// Sets `sums`, which is contiguous, to `scale` times `x` summed down to its
// shape. A long sum in float32 would lose its small terms, so a sum of more
// than kMaxTermsPerSum terms is split into halves, recursively (pairwise
// summation).
template <typename T>
absl::Status SumInto(const Tensor& sums, const Tensor& x, T scale) {
  constexpr int64_t kMaxTermsPerSum = 1024;
  std::fill_n(sums.data<T>(), sums.numel(), 0);
  const int extra_dims = x.ndim() - sums.ndim();
  // Find the outermost dimension that is summed over. The last dimension never
  // needs splitting, since AddInto sums along it in double.
  int dim = 0;
  while (dim < x.ndim() &&
         (x.shape()[dim] == 1 ||
          (dim >= extra_dims && sums.shape()[dim - extra_dims] != 1))) {
    ++dim;
  }
  if (dim >= x.ndim() - 1 || x.numel() <= kMaxTermsPerSum * sums.numel()) {
    return AddInto<T>(sums, x, scale);
  }
  const int64_t extent = x.shape()[dim];
  TANDEM_ASSIGN_OR_RETURN(const Tensor second_half,
                          Tensor::Empty(sums.shape(), sums.dtype()));
  TANDEM_RETURN_IF_ERROR(SumInto<T>(sums, *x.Slice(dim, 0, extent / 2), scale));
  TANDEM_RETURN_IF_ERROR(
      SumInto<T>(second_half, *x.Slice(dim, extent / 2, extent), scale));
  return AddInto<T>(sums, second_half, 1);
}

// Sets `out`, which is contiguous, to `x` summed down to its shape and divided
// by `divisor`. A partial sum may overflow even though the result fits, so any
// result that is not finite is computed again from terms that are scaled down.
template <typename T>
absl::Status SumAndDivide(const Tensor& out, const Tensor& x, T divisor) {
  TANDEM_RETURN_IF_ERROR(SumInto<T>(out, x, 1));
  const absl::Span<T> results(out.data<T>(), out.numel());
  if (divisor != 1) {
    kernels::Divide(results.data(), divisor, results.data(), results.size());
  }
  const auto is_finite = [](T value) { return std::isfinite(value); };
  if (std::ranges::all_of(results, is_finite)) return absl::OkStatus();

  // A power of two, so that scaling is exact, and at least twice the number of
  // terms in each sum.
  const T headroom = T{2} * std::bit_ceil<uint64_t>(x.numel() / out.numel());
  TANDEM_ASSIGN_OR_RETURN(const Tensor scaled,
                          Tensor::Empty(out.shape(), out.dtype()));
  TANDEM_RETURN_IF_ERROR(SumInto<T>(scaled, x, 1 / headroom));
  for (size_t i = 0; i < results.size(); ++i) {
    if (is_finite(results[i])) continue;
    results[i] = scaled.data<T>()[i] / divisor * headroom;
  }
  return absl::OkStatus();
}

// Implements Sum and, if `takes_mean` is set, Mean.
Variable Reduce(const char* name, const Variable& x, absl::Span<const int> dims,
                bool keep_dims, bool takes_mean) {
  const Operation checked(name, {&x});
  if (!checked.ok()) return checked.Fail();
  std::vector<bool> is_summed(x.shape().size());
  for (const int given : dims) {
    const absl::StatusOr<int> dim = ResolveDim(x.value(), given);
    if (!dim.ok()) return checked.Fail(dim.status());
    if (is_summed[*dim]) {
      return checked.Fail(InvalidArgument("dimension %d of %s is given twice",
                                          *dim, x.value().Describe()));
    }
    is_summed[*dim] = true;
  }
  Dims shape_with_ones = ShapeOf(x);
  Dims shape_without_dims;
  double count = 1;
  for (size_t dim = 0; dim < shape_with_ones.size(); ++dim) {
    if (is_summed[dim]) {
      count *= std::exchange(shape_with_ones[dim], 1);
    } else {
      shape_without_dims.push_back(shape_with_ones[dim]);
    }
  }
  Variable result =
      SumTo(name, x,
            !keep_dims && shape_without_dims.empty() ? shape_without_dims
                                                     : shape_with_ones,
            takes_mean ? count : 1);
  if (!keep_dims && !shape_without_dims.empty()) {
    result = Reshape(result, shape_without_dims);
  }
  return result;
}

// Returns 0, 1, ... for every dimension of `x`.
std::vector<int> AllDims(const Variable& x) {
  std::vector<int> dims(x.shape().size());
  std::iota(dims.begin(), dims.end(), 0);
  return dims;
}

}  // namespace

Variable SumTo(const char* name, const Variable& x, const Dims& shape,
               double divisor) {
  const auto kernel = [divisor](const Tensor& sums, const Tensor& terms) {
    return VisitFloatType(sums, [&]<typename T>(std::type_identity<T>) {
      return SumAndDivide(sums, terms, static_cast<T>(divisor));
    });
  };
  return Operation(name, {&x})
      .Run(
          [&](const OpContext& op_context) -> absl::StatusOr<Tensor> {
            TANDEM_ASSIGN_OR_RETURN(Tensor sums,
                                    op_context.New(shape, x.value().dtype()));
            TANDEM_RETURN_IF_ERROR(
                RunOnHost(op_context.stream, kernel, sums, x.value()));
            return sums;
          },
          [whole = ShapeOf(x), divisor](int /*operand*/,
                                        const Variable& gradient) {
            return Expand(divisor == 1 ? gradient : gradient / divisor, whole);
          });
}

Variable Sum(const Variable& x) { return Sum(x, AllDims(x)); }
Variable Mean(const Variable& x) { return Mean(x, AllDims(x)); }

Variable Sum(const Variable& x, absl::Span<const int> dims, bool keep_dims) {
  return Reduce("Sum", x, dims, keep_dims, /*takes_mean=*/false);
}

Variable Mean(const Variable& x, absl::Span<const int> dims, bool keep_dims) {
  return Reduce("Mean", x, dims, keep_dims, /*takes_mean=*/true);
}

}  // namespace tandem::autograd
