#include "tandem/autograd/ops/op_context.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "tandem/core/kernels/combine/unchecked.h"
#include "tandem/core/status.h"

namespace tandem::autograd {
namespace {

// Queues a copy of `from` into `to` on `stream`, and does not wait for it.
// Returns only an error that is known at once.
absl::Status CopyOnDevice(const Tensor& to, const Tensor& from,
                          const Stream& stream) {
  if (!from.is_contiguous() && IsFloatingPoint(from.dtype())) {
    return kernels::CombineUnchecked(to, {{1, from}}, 0, stream);
  }
  const Future<> copied = to.CopyFrom(from, stream);
  return copied.HasFailed() ? copied.Wait() : absl::OkStatus();
}

}  // namespace

void OpContext::WaitAndRecordUse(const Tensor& tensor) const {
  const Stream source = tensor.storage().stream();
  if (source == stream) return;
  tandem::internal::OrderStreams(source, stream);
  tensor.RecordStream(stream);
}

absl::StatusOr<Tensor> OpContext::New(absl::Span<const int64_t> shape,
                                      DType dtype) const {
  if (stream.is_cpu()) return Tensor::Empty(shape, dtype, allocator);
  if (allocator.device() == stream.device()) {
    return Tensor::Empty(shape, dtype, allocator, stream);
  }
  if (!stream.device().has_host_memory()) {
    return FailedPrecondition(
        "no operand came from an allocator, so there is no memory on %s for "
        "the result",
        stream.device().name());
  }
  // There is no allocator for this device, but it can use host memory. Take
  // that from the heap, and tie it to the stream.
  TANDEM_ASSIGN_OR_RETURN(const Tensor heap, Tensor::Empty(shape, dtype));
  return Tensor::View(Storage::Wrap(
                          heap.data(), heap.nbytes(), [heap] {}, stream),
                      shape, dtype);
}

absl::StatusOr<Tensor> OpContext::Full(absl::Span<const int64_t> shape,
                                       DType dtype, double value) const {
  TANDEM_ASSIGN_OR_RETURN(Tensor tensor, New(shape, dtype));
  TANDEM_RETURN_IF_ERROR(kernels::CombineUnchecked(tensor, {}, value, stream));
  return tensor;
}

absl::StatusOr<Tensor> OpContext::Copy(const Tensor& tensor) const {
  TANDEM_ASSIGN_OR_RETURN(Tensor copy, NewLike(tensor));
  const OpContext source = Of(tensor);
  if (source.stream.device() == stream.device()) {
    WaitAndRecordUse(tensor);
    TANDEM_RETURN_IF_ERROR(CopyOnDevice(copy, tensor, stream));
  } else if (stream.is_cpu()) {
    TANDEM_RETURN_IF_ERROR(copy.CopyFrom(tensor, source.stream).Wait());
  } else {
    // Stage through a private copy on the CPU, since the caller may write
    // `tensor` before the stream runs.
    TANDEM_ASSIGN_OR_RETURN(const Tensor staged, OpContext().Copy(tensor));
    TANDEM_RETURN_IF_ERROR(CopyOnDevice(copy, staged, stream));
  }
  return copy;
}

absl::StatusOr<Tensor> OpContext::Contiguous(const Tensor& tensor) const {
  if (tensor.is_contiguous()) return tensor;
  return Copy(tensor);
}

absl::StatusOr<bool> HasNan(const Tensor& tensor) {
  TANDEM_ASSIGN_OR_RETURN(const Tensor copy, OpContext().Copy(tensor));
  return VisitFloatType(copy, [&]<typename T>(std::type_identity<T>) {
    return std::any_of(copy.data<T>(), copy.data<T>() + copy.numel(),
                       [](T value) { return std::isnan(value); });
  });
}

std::string DescribeWithDevice(const Tensor& tensor) {
  return tensor.Describe() + " on " + tensor.storage().stream().device().name();
}

bool SameShapeTypeAndDevice(const Tensor& a, const Tensor& b) {
  return a.dtype() == b.dtype() && a.shape() == b.shape() &&
         a.storage().stream().device() == b.storage().stream().device();
}

}  // namespace tandem::autograd
