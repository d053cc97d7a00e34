#include "tandem/integrations/pytorch/native/backend/tensors.h"

#include <ATen/ops/view_as_real.h>
#include <c10/core/GradMode.h>

#include <optional>

#include "tandem/integrations/pytorch/native/backend/errors.h"

namespace tandem::pytorch {
namespace {

// Returns Tandem's name for `type`, if it has that type.
std::optional<tandem_dtype> FindDType(at::ScalarType type) {
  switch (type) {
    case at::kFloat:
      return TANDEM_FLOAT32;
    case at::kDouble:
      return TANDEM_FLOAT64;
    case at::kHalf:
      return TANDEM_FLOAT16;
    case at::kBFloat16:
      return TANDEM_BFLOAT16;
    case at::kChar:
      return TANDEM_INT8;
    case at::kShort:
      return TANDEM_INT16;
    case at::kInt:
      return TANDEM_INT32;
    case at::kLong:
      return TANDEM_INT64;
    case at::kByte:
      return TANDEM_UINT8;
    case at::kUInt16:
      return TANDEM_UINT16;
    case at::kUInt32:
      return TANDEM_UINT32;
    case at::kUInt64:
      return TANDEM_UINT64;
    case at::kBool:
      return TANDEM_BOOL;
    default:
      return std::nullopt;
  }
}

tandem_dtype UnsignedOfSize(size_t bytes) {
  return bytes == 1   ? TANDEM_UINT8
         : bytes == 2 ? TANDEM_UINT16
         : bytes == 4 ? TANDEM_UINT32
                      : TANDEM_UINT64;
}

}  // namespace

tandem_tensor ToView(const at::Tensor& tensor) {
  if (!tensor.is_cpu()) {
    Fail(c10::str("a tensor is on ", tensor.device(),
                  ", and this backend takes only CPU tensors. A GPU job uses "
                  "the backend \"cpu:tandem,cuda:nccl\""));
  }
  if (tensor.layout() != at::kStrided || tensor.is_nested() ||
      tensor.is_quantized()) {
    Fail(c10::str("the operation takes dense tensors, and not ",
                  tensor.toString()));
  }
  return {tensor.data_ptr(),
          FindDType(tensor.scalar_type())
              .value_or(UnsignedOfSize(tensor.itemsize())),
          static_cast<int32_t>(tensor.dim()), tensor.sizes().data(),
          tensor.strides().data()};
}

at::Tensor AsReal(const at::Tensor& tensor) {
  const c10::NoGradGuard no_grad;
  return at::view_as_real(tensor);
}

int64_t CountOf(const at::Tensor& tensor) {
  return tensor.numel() * (tensor.is_complex() ? 2 : 1);
}

std::vector<int64_t> CountsOf(c10::ArrayRef<at::Tensor> tensors) {
  std::vector<int64_t> counts;
  counts.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) counts.push_back(CountOf(tensor));
  return counts;
}

tandem_reduce_op ToReduceOp(const c10d::ReduceOp& op, at::ScalarType type) {
  using Op = c10d::ReduceOp;
  if (!FindDType(c10::toRealValueType(type))) {
    Fail(c10::str("tensors of ", type, " can be copied, but not reduced"));
  }
  if (op.op_ == Op::SUM || op.op_ == Op::PREMUL_SUM) return TANDEM_SUM;
  if (op.op_ == Op::AVG) return TANDEM_AVERAGE;
  if (c10::isComplexType(type)) {
    Fail("complex tensors can only be summed or averaged");
  }
  switch (op.op_) {
    case Op::PRODUCT:
      return TANDEM_PRODUCT;
    case Op::MIN:
      return TANDEM_MIN;
    case Op::MAX:
      return TANDEM_MAX;
    case Op::BAND:
      return TANDEM_BIT_AND;
    case Op::BOR:
      return TANDEM_BIT_OR;
    case Op::BXOR:
      return TANDEM_BIT_XOR;
    default:
      Fail(c10::str("there is no reduction ", static_cast<int>(op.op_)));
  }
}

at::Tensor Premultiplied(const at::Tensor& tensor, const c10d::ReduceOp& op,
                         bool in_place) {
  if (op.op_ != c10d::ReduceOp::PREMUL_SUM) return tensor;
  if (!tensor.is_floating_point() && !tensor.is_complex()) {
    Fail(c10::str("PREMUL_SUM takes floating-point tensors, and not ",
                  tensor.scalar_type()));
  }
  const auto* const supplement =
      static_cast<c10d::NCCLPreMulSumSupplement*>(op.supplement_.get());
  if (supplement == nullptr) Fail("PREMUL_SUM needs a factor");
  const double factor = supplement->tensor_factor.defined()
                            ? supplement->tensor_factor.item<double>()
                            : supplement->double_factor;
  const c10::NoGradGuard no_grad;
  return in_place ? tensor.mul_(factor) : tensor.mul(factor);
}

}  // namespace tandem::pytorch
