#include "tandem/autograd/ddp/hooks.h"

#include "tandem/autograd/ops/op_context.h"
#include "tandem/core/kernels/combine.h"
#include "tandem/core/status.h"

namespace tandem::autograd::ddp {
namespace {

absl::Status Convert(const Tensor& to, const Tensor& from) {
  return kernels::Combine(to, {{1, from}}, 0, to.storage().stream());
}

Future<Tensor> Compress(const c10d::ProcessGroup& group, const Tensor& values,
                        DType dtype) {
  const absl::StatusOr<Tensor> small =
      OpContext::Of(values).New(values.shape(), dtype);
  const absl::Status converted =
      small.ok() ? Convert(*small, values) : small.status();
  if (!converted.ok()) return Future<Tensor>(converted);
  return group.AllReduce(*small, ReduceOp::kAverage)
      .Then([values, small = *small]() -> absl::StatusOr<Tensor> {
        TANDEM_RETURN_IF_ERROR(Convert(values, small));
        return values;
      });
}

}  // namespace

Future<Tensor> CompressToFloat16(const c10d::ProcessGroup& group,
                                 const Bucket& bucket) {
  return Compress(group, bucket.values, DType::kFloat16);
}

Future<Tensor> CompressToBFloat16(const c10d::ProcessGroup& group,
                                  const Bucket& bucket) {
  return Compress(group, bucket.values, DType::kBFloat16);
}

}  // namespace tandem::autograd::ddp
