#include "tandem/autograd/optim/gradient_norm.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "tandem/autograd/ops/op_context.h"
#include "tandem/core/kernels/combine/unchecked.h"
#include "tandem/core/kernels/cpu/elementwise.h"
#include "tandem/core/kernels/parallel.h"
#include "tandem/core/status.h"

namespace tandem::autograd {

absl::StatusOr<double> SumOfSquares(const Tensor& tensor) {
  constexpr int64_t kBlockSize = 1 << 16;
  TANDEM_ASSIGN_OR_RETURN(const Tensor dense, tensor.storage().is_cpu()
                                                  ? tensor.Contiguous()
                                                  : OpContext().Copy(tensor));
  std::vector<double> sums((dense.numel() + kBlockSize - 1) / kBlockSize);
  kernels::ParallelFor(std::ssize(sums), 1, [&](int64_t begin, int64_t end) {
    VisitFloatType(dense, [&]<typename T>(std::type_identity<T>) {
      for (int64_t block = begin; block < end; ++block) {
        const int64_t first = block * kBlockSize;
        sums[block] =
            kernels::SumOfSquares(dense.data<T>() + first,
                                  std::min(kBlockSize, dense.numel() - first));
      }
    });
  });
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

absl::StatusOr<double> ScaleToNorm(absl::Span<const Tensor> gradients,
                                   double max_norm, const Variables& parameters,
                                   absl::Span<const double> squares) {
  if (!(max_norm > 0)) {
    return InvalidArgument("the largest norm must be positive, and is %g",
                           max_norm);
  }
  double total = 0;
  for (size_t i = 0; i < squares.size(); ++i) {
    total += squares[i];
    if (std::isfinite(total)) continue;
    return absl::OutOfRangeError(
        absl::StrFormat("the gradient of %s makes the norm %g",
                        parameters[i].edge().node->name(), std::fabs(total)));
  }
  const double norm = std::sqrt(total);
  const double scale = max_norm / (norm + 1e-6);  // As in PyTorch.
  if (scale >= 1) return norm;
  for (const Tensor& gradient : gradients) {
    gradient.MarkChanged();
    TANDEM_RETURN_IF_ERROR(kernels::CombineUnchecked(
        gradient, {{scale, gradient}}, 0, gradient.storage().stream()));
  }
  return norm;
}

}  // namespace tandem::autograd
