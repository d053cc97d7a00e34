#include "tandem/autograd/ddp/hooks.h"

#include "tandem/autograd/ops/op_context.h"
#include "tandem/core/kernels/combine.h"
#include "tandem/core/status.h"

namespace tandem::autograd::ddp {
namespace {

// Copies `from` into `to`, converting the element type, on the stream of `to`.
absl::Status Convert(const Tensor& to, const Tensor& from) {
  return kernels::Combine(to, {{1, from}}, 0, to.storage().stream());
}

// Converts `values` to `dtype`, averages that copy over the group, and converts
// the average back into `values`.
Future<Tensor> AverageAs(const c10d::ProcessGroup& group, const Tensor& values,
                         DType dtype) {
  // The copy comes from the same memory as the bucket, where the group can
  // reduce it in place.
  const OpContext bucket_context = {values.storage().stream(),
                                    values.storage().allocator()};
  const absl::StatusOr<Tensor> compressed =
      bucket_context.New(values.shape(), dtype);
  const absl::Status converted =
      compressed.ok() ? Convert(*compressed, values) : compressed.status();
  if (!converted.ok()) return Future<Tensor>(converted);
  return group.AllReduce(*compressed, ReduceOp::kAverage)
      .Then([values, compressed = *compressed]() -> absl::StatusOr<Tensor> {
        TANDEM_RETURN_IF_ERROR(Convert(values, compressed));
        return values;
      });
}

}  // namespace

Future<Tensor> CompressToFloat16(const c10d::ProcessGroup& group,
                                 const Bucket& bucket) {
  return AverageAs(group, bucket.values, DType::kFloat16);
}

Future<Tensor> CompressToBFloat16(const c10d::ProcessGroup& group,
                                  const Bucket& bucket) {
  return AverageAs(group, bucket.values, DType::kBFloat16);
}

}  // namespace tandem::autograd::ddp
