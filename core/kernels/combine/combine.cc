// Implements core/kernels/combine.h and combine/unchecked.h. On the host it
// loops over rows with the vector kernels of cpu/elementwise.h; on a GPU it
// launches the kernel of core/device/combine_kernel.h.

#include "tandem/core/kernels/combine.h"

#include <algorithm>
#include <type_traits>

#include "tandem/core/device/combine_kernel.h"
#include "tandem/core/kernels/combine/unchecked.h"
#include "tandem/core/kernels/cpu/elementwise.h"
#include "tandem/core/kernels/parallel/rows.h"
#include "tandem/core/status.h"
#include "tandem/core/tensor/overlap.h"
#include "tandem/core/tensor/rows.h"

namespace tandem::kernels {
namespace {

using internal::CombineParams;

// Works like VisitDType, but instantiates `visit` only for floating-point
// types.
template <typename F>
void VisitFloatingPoint(DType dtype, F visit) {
  VisitDType(dtype, [&]<typename E>(std::type_identity<E> type) {
    if constexpr (!std::is_integral_v<E>) visit(type);
  });
}

// The type in which arithmetic on elements of type E is done.
template <typename E>
using ComputeType =
    std::conditional_t<std::is_same_v<E, double>, double, float>;

// Sets every element of `out` to `constant`.
void Fill(const Tensor& out, double constant) {
  VisitFloatingPoint(out.dtype(), [&]<typename E>(std::type_identity<E>) {
    ForEachRowInParallel<E, 1>({&out}, [value = ValueOf<E>(constant)](
                                           const auto& rows, int64_t length) {
      if (rows[0].stride == 1) {
        return void(std::fill_n(rows[0].data, length, value));
      }
      for (int64_t i = 0; i < length; ++i) rows[0][i] = value;
    });
  });
}

// Computes out = alpha * x + constant, for tensors of one type.
void AffineRows(const Tensor& out, const Tensor& x, double alpha,
                double constant) {
  VisitFloatingPoint(out.dtype(), [&]<typename E>(std::type_identity<E>) {
    ForEachRowInParallel<E, 2>(
        {&out, &x}, [&](const auto& rows, int64_t length) {
          using T = ComputeType<E>;
          const auto& [to, from] = rows;
          if constexpr (std::is_floating_point_v<E>) {
            if (to.stride == 1 && from.stride == 1) {
              return kernels::Affine(T(alpha), from.data, T(constant), to.data,
                                     length);
            }
          }
          for (int64_t i = 0; i < length; ++i) {
            to[i] = ValueOf<E>(T(alpha) * ValueOf<T>(from[i]) + T(constant));
          }
        });
  });
}

// Computes out = alpha * x + beta * y, for tensors of one type.
void LinearRows(const Tensor& out, const Tensor& x, const Tensor& y,
                double alpha, double beta) {
  VisitFloatingPoint(out.dtype(), [&]<typename E>(std::type_identity<E>) {
    ForEachRowInParallel<E, 3>(
        {&out, &x, &y}, [&](const auto& rows, int64_t length) {
          using T = ComputeType<E>;
          const auto& [to, a, b] = rows;
          if constexpr (std::is_floating_point_v<E>) {
            if (to.stride == 1 && a.stride == 1 && b.stride == 1) {
              return kernels::Linear(T(alpha), a.data, T(beta), b.data, to.data,
                                     length);
            }
          }
          for (int64_t i = 0; i < length; ++i) {
            to[i] = ValueOf<E>(T(alpha) * ValueOf<T>(a[i]) +
                               T(beta) * ValueOf<T>(b[i]));
          }
        });
  });
}

// Returns the address of the element that is `index`th in row-major order.
char* ElementAt(const Tensor& tensor, int64_t index) {
  int64_t offset = 0;
  for (int dim = tensor.ndim(); dim-- > 0; index /= tensor.shape()[dim]) {
    offset += index % tensor.shape()[dim] * tensor.strides()[dim];
  }
  return tensor.data<char>() +
         offset * static_cast<int64_t>(SizeOf(tensor.dtype()));
}

// Computes out = alpha * x + constant, for tensors of different types. Unless
// both are contiguous, it converts one element at a time.
void ConvertAffine(const Tensor& out, const Tensor& x, double alpha,
                   double constant) {
  const int64_t run_length =
      out.is_contiguous() && x.is_contiguous() ? out.numel() : 1;
  for (int64_t index = 0; index < out.numel(); index += run_length) {
    Convert(alpha, x.dtype(), ElementAt(x, index), out.dtype(),
            ElementAt(out, index), run_length);
  }
  if (constant != 0) AffineRows(out, out, 1, constant);
}

// Records `stream` on the tensors, and queues the GPU kernel on it.
absl::Status CombineOnGpu(const Tensor& out, std::initializer_list<Term> terms,
                          double constant, const Stream& stream) {
  const auto is_contiguous = [](const Term& term) {
    return term.tensor.is_contiguous();
  };
  // If all the tensors are contiguous, the kernel treats them as
  // one-dimensional.
  const bool is_flat =
      out.is_contiguous() && std::ranges::all_of(terms, is_contiguous);
  if (!is_flat && out.ndim() > CombineParams::kMaxDims) {
    return Unimplemented(
        "on a GPU, strided tensors have at most %d dimensions, unlike %s",
        CombineParams::kMaxDims, out.Describe());
  }
  const auto to_operand = [&](const Tensor& tensor, double scale) {
    tensor.RecordStream(stream);
    CombineParams::Operand operand = {
        tensor.data(),
        static_cast<CombineParams::Type>(tensor.dtype()),
        scale,
        {1}};
    if (!is_flat) std::ranges::copy(tensor.strides(), operand.strides);
    return operand;
  };
  CombineParams params = {.out = to_operand(out, 1),
                          .ndim = is_flat ? 1 : out.ndim(),
                          .shape = {out.numel()},
                          .count = out.numel(),
                          .constant = constant};
  if (!is_flat) std::ranges::copy(out.shape(), params.shape);
  for (const Term& term : terms) {
    params.terms[params.num_terms++] = to_operand(term.tensor, term.scale);
  }
  return stream.impl()->Combine(params);
}

// Fails unless `out` is writable, and each term is either `out` itself or
// shares no memory with it. The kernels visit the elements in no fixed order.
absl::Status CheckOutput(const Tensor& out, absl::Span<const Term> terms) {
  TANDEM_RETURN_IF_ERROR(out.CheckWritable());
  for (size_t index = 0; index < terms.size(); ++index) {
    const Tensor& term = terms[index].tensor;
    TANDEM_ASSIGN_OR_RETURN(const Overlap overlap, OverlapOf(out, term));
    if (overlap == Overlap::kPartial) {
      return InvalidArgument(
          "term %d, %s, overlaps the output, %s, and is not the same view",
          index, DescribeLayout(term), DescribeLayout(out));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CombineUnchecked(const Tensor& out,
                              std::initializer_list<Term> terms,
                              double constant, const Stream& stream) {
  if (out.numel() == 0) return absl::OkStatus();
  // Adding +0.0 would turn an element of -0.0 into +0.0; adding -0.0 changes no
  // element.
  if (constant == 0 && terms.size() > 0) constant = -0.0;
  if (!stream.is_cpu() && !stream.device().has_host_memory()) {
    return CombineOnGpu(out, terms, constant, stream);
  }
  const Term* const term = terms.begin();
  if (terms.size() == 2) {
    const auto linear = [alpha = term[0].scale,
                         beta = term[1].scale](const auto&... tensors) {
      LinearRows(tensors..., alpha, beta);
    };
    return RunOnHost(stream, linear, out, term[0].tensor, term[1].tensor);
  }
  if (terms.size() == 1) {
    const auto affine = [alpha = term->scale, constant](const Tensor& to,
                                                        const Tensor& x) {
      (to.dtype() == x.dtype() ? AffineRows : ConvertAffine)(to, x, alpha,
                                                             constant);
    };
    return RunOnHost(stream, affine, out, term->tensor);
  }
  return RunOnHost(
      stream, [constant](const Tensor& to) { Fill(to, constant); }, out);
}

absl::Status Combine(const Tensor& out, std::initializer_list<Term> terms,
                     double constant, const Stream& stream) {
  const auto check = [&](const Tensor& tensor) {
    const Device tensor_device = tensor.storage().stream().device();
    if (!IsFloatingPoint(tensor.dtype())) {
      return InvalidArgument("Combine: %s is not floating-point",
                             tensor.Describe());
    }
    if (tensor.shape() != out.shape() ||
        (terms.size() == 2 && tensor.dtype() != out.dtype())) {
      return InvalidArgument("Combine: %s does not fit %s", tensor.Describe(),
                             out.Describe());
    }
    if (tensor_device != stream.device()) {
      return InvalidArgument("Combine: a tensor is on %s, and the stream on %s",
                             tensor_device.name(), stream.device().name());
    }
    return absl::OkStatus();
  };
  if (terms.size() + (constant != 0 ? 1 : 0) > 2) {
    return InvalidArgument(
        "Combine: it adds at most two terms, of which a constant is one");
  }
  TANDEM_RETURN_IF_ERROR(check(out));
  for (const Term& term : terms) TANDEM_RETURN_IF_ERROR(check(term.tensor));
  TANDEM_RETURN_IF_ERROR(Annotate(CheckOutput(out, terms), "Combine"));
  out.MarkChanged();
  return CombineUnchecked(out, terms, constant, stream);
}

}  // namespace tandem::kernels
