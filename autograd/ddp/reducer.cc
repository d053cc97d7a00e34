#include "tandem/autograd/ddp/reducer.h"

#include <cstdint>
#include <optional>
#include <utility>

#include "tandem/core/status.h"

namespace tandem::autograd::ddp {
namespace {

// The first index at which the ranks' `values` differ. They have equally many.
absl::StatusOr<std::optional<size_t>> FirstDifference(
    const c10d::ProcessGroup& group, std::vector<uint64_t> values) {
  std::vector<uint64_t> largest = values;
  TANDEM_RETURN_IF_ERROR(
      group.AllReduce(Tensor::Borrow(absl::MakeSpan(values)), ReduceOp::kMin)
          .Wait());
  TANDEM_RETURN_IF_ERROR(
      group.AllReduce(Tensor::Borrow(absl::MakeSpan(largest)), ReduceOp::kMax)
          .Wait());
  for (size_t i = 0; i < values.size(); ++i) {
    if (values[i] != largest[i]) return i;
  }
  return std::nullopt;
}

// Of the type and shape. Abseil's hashes differ between processes.
uint64_t Fingerprint(const Tensor& tensor) {
  constexpr uint64_t kOddMultiplier = 0x9E3779B97F4A7C15;
  uint64_t hash = static_cast<uint64_t>(tensor.dtype()) + 1;
  for (const int64_t extent : tensor.shape()) {
    hash = hash * kOddMultiplier + static_cast<uint64_t>(extent) + 1;
  }
  return hash;
}

absl::Status CheckRanksAgree(const c10d::ProcessGroup& group,
                             absl::Span<const Tensor> parameters) {
  TANDEM_ASSIGN_OR_RETURN(std::optional<size_t> index,
                          FirstDifference(group, {parameters.size()}));
  if (index) {
    return FailedPrecondition(
        "ranks disagree on the number of parameters: rank %d has %d",
        group.rank(), parameters.size());
  }
  std::vector<uint64_t> fingerprints;
  for (const Tensor& parameter : parameters) {
    fingerprints.push_back(Fingerprint(parameter));
  }
  TANDEM_ASSIGN_OR_RETURN(index,
                          FirstDifference(group, std::move(fingerprints)));
  if (index) {
    return FailedPrecondition("ranks disagree on parameter %d: rank %d has %s",
                              *index, group.rank(),
                              parameters[*index].Describe());
  }
  return absl::OkStatus();
}

// The elements that a gradient takes up, so that the next starts a cache line.
int64_t PaddedCount(const Tensor& parameter) {
  const auto per_line = static_cast<int64_t>(64 / SizeOf(parameter.dtype()));
  return (parameter.numel() + per_line - 1) / per_line * per_line;
}

}  // namespace

absl::StatusOr<Reducer> Reducer::Create(c10d::ProcessGroup group,
                                        absl::Span<const Tensor> parameters,
                                        const ReducerOptions& options) {
  TANDEM_RETURN_IF_ERROR(CheckRanksAgree(group, parameters));
  uint64_t bucket_bytes = options.bucket_bytes;
  TANDEM_RETURN_IF_ERROR(
      group.Broadcast(Tensor::Borrow(absl::MakeSpan(&bucket_bytes, 1)), 0)
          .Wait());

  Reducer reducer(std::move(group));
  reducer.gradients_.resize(parameters.size());
  size_t end = parameters.size();
  size_t bytes = 0;
  for (size_t index = end; index-- > 0;) {
    const Tensor& parameter = parameters[index];
    if (!IsFloatingPoint(parameter.dtype())) {
      return InvalidArgument("parameter %d is %s, which is not floating-point",
                             index, parameter.Describe());
    }
    bytes += parameter.nbytes();
    if (index == 0 || bytes >= bucket_bytes ||
        parameters[index - 1].dtype() != parameter.dtype()) {
      TANDEM_RETURN_IF_ERROR(
          reducer.AddBucket(parameters, index, std::exchange(end, index)));
      bytes = 0;
    }
  }
  return reducer;
}

absl::Status Reducer::AddBucket(absl::Span<const Tensor> parameters,
                                size_t begin, size_t end) {
  int64_t count = 0;
  for (size_t index = begin; index < end; ++index) {
    count += PaddedCount(parameters[index]);
  }
  TANDEM_ASSIGN_OR_RETURN(
      Tensor values,
      Tensor::Zeros({count}, parameters[begin].dtype(), group_.allocator()));
  int64_t offset = 0;
  for (size_t index = begin; index < end; ++index) {
    const Tensor& parameter = parameters[index];
    TANDEM_ASSIGN_OR_RETURN(
        const Tensor flat, values.Slice(0, offset, offset + parameter.numel()));
    TANDEM_ASSIGN_OR_RETURN(gradients_[index].view,
                            flat.Reshape(parameter.shape()));
    gradients_[index].bucket = buckets_.size();
    offset += PaddedCount(parameter);
  }
  buckets_.push_back({std::move(values), end - begin});
  return absl::OkStatus();
}

absl::Status Reducer::MarkReady(size_t index) {
  if (index >= gradients_.size()) {
    return InvalidArgument("there is no gradient %d among %d", index,
                           gradients_.size());
  }
  Slot& slot = gradients_[index];
  if (std::exchange(slot.ready, true)) {
    return FailedPrecondition("gradient %d was marked ready twice in one step",
                              index);
  }
  ++buckets_[slot.bucket].ready;
  while (started_.size() < buckets_.size()) {
    const Bucket& next = buckets_[started_.size()];
    if (next.ready < next.size) break;
    started_.push_back(group_.AllReduce(next.values, ReduceOp::kAverage));
  }
  return absl::OkStatus();
}

absl::Status Reducer::Finish() {
  for (size_t index = 0; index < gradients_.size(); ++index) {
    if (gradients_[index].ready) continue;
    const absl::Status error =
        FailedPrecondition("gradient %d was never marked ready", index);
    Abort(error);
    return error;
  }
  return EndStep();
}

void Reducer::Abort(const absl::Status& cause) {
  group_.Abort(MessageOf(cause));
  EndStep().IgnoreError();
}

absl::Status Reducer::EndStep() {
  absl::Status status;
  for (const Future<>& reduction : started_) status.Update(reduction.Wait());
  started_.clear();
  for (Slot& slot : gradients_) slot.ready = false;
  for (Bucket& bucket : buckets_) bucket.ready = 0;
  return status;
}

}  // namespace tandem::autograd::ddp
