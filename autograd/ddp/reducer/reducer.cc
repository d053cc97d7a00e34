// Implements autograd/ddp/reducer.h: checks that the ranks' parameters match,
// and creates the BucketReducer that does the work.

#include "tandem/autograd/ddp/reducer.h"

#include <utility>

#include "tandem/autograd/ddp/reducer/bucket_layout.h"
#include "tandem/autograd/ddp/reducer/bucket_reducer.h"
#include "tandem/autograd/ddp/reducer/metadata_collectives.h"
#include "tandem/core/status.h"

namespace tandem::autograd::ddp {
namespace {

using c10d::ProcessGroup;

// Creates the reducer, with rank 0's bucket size, and allocates its buckets. An
// error here may be this rank's alone.
absl::StatusOr<std::unique_ptr<BucketReducer>> CreateBucketReducer(
    const ProcessGroup& group, const MetadataCollectives& metadata,
    absl::Span<const Tensor> parameters, const ReducerOptions& options) {
  std::vector<GradientSpec> specs;
  for (const Tensor& parameter : parameters) {
    specs.push_back({{parameter.shape().begin(), parameter.shape().end()},
                     parameter.dtype(),
                     OpContext::Of(parameter)});
  }
  TANDEM_ASSIGN_OR_RETURN(const MetadataCollectives::Numbers bytes,
                          metadata.BroadcastFromRankZero(
                              {static_cast<int64_t>(options.bucket_bytes)}));
  auto reducer = std::make_unique<BucketReducer>(
      group, metadata, std::move(specs), bytes[0],
      options.allocator.value_or(group.allocator()), options.hook);
  TANDEM_RETURN_IF_ERROR(reducer->Prepare());
  return reducer;
}

}  // namespace

Tensor Reducer::view(size_t index, const Stream& stream) const {
  Tensor tensor = view(index);
  OpContext{stream}.WaitAndRecordUse(tensor);
  return tensor;
}

absl::StatusOr<std::unique_ptr<Reducer>> Reducer::Create(
    const ProcessGroup& group, absl::Span<const Tensor> parameters,
    const ReducerOptions& options) {
  return BucketReducer::Create(group, parameters, options);
}

absl::StatusOr<std::unique_ptr<BucketReducer>> BucketReducer::Create(
    const ProcessGroup& group, absl::Span<const Tensor> parameters,
    const ReducerOptions& options) {
  const absl::StatusOr<MetadataCollectives> metadata =
      MetadataCollectives::Create(group);
  TANDEM_RETURN_IF_ERROR(AbortGroupOnError(group, metadata.status()));
  // The two checks of the parameters fail on every rank, so they need not
  // abort.
  TANDEM_RETURN_IF_ERROR(
      metadata->CheckParametersMatch(parameters, options.names));
  for (size_t index = 0; index < parameters.size(); ++index) {
    if (IsFloatingPoint(parameters[index].dtype())) continue;
    return InvalidArgument("parameter %d is %s, which is not floating-point",
                           index, parameters[index].Describe());
  }
  auto reducer = CreateBucketReducer(group, *metadata, parameters, options);
  TANDEM_RETURN_IF_ERROR(AbortGroupOnError(group, reducer.status()));
  return reducer;
}

}  // namespace tandem::autograd::ddp
