// Implements core/tensor.h: creating tensors, views of them, and copies.

#include "tandem/core/tensor.h"

#include <algorithm>
#include <cstring>

#include "absl/strings/str_join.h"
#include "tandem/core/status.h"
#include "tandem/core/tensor/overlap.h"
#include "tandem/core/tensor/rows.h"

namespace tandem {
namespace {

// Returns the size in bytes of a contiguous tensor, or an error if the type or
// shape is invalid or too large.
absl::StatusOr<size_t> CountBytes(absl::Span<const int64_t> shape,
                                  DType dtype) {
  if (!IsValid(dtype)) {
    return InvalidArgument("%d is not a DType", static_cast<int>(dtype));
  }
  auto bytes = static_cast<int64_t>(SizeOf(dtype));
  bool empty = false;
  for (const int64_t extent : shape) {
    if (extent < 0) {
      return InvalidArgument("the shape %s has a negative extent",
                             ShapeToString(shape));
    }
    // A zero extent counts as 1, since an empty tensor's strides must fit too.
    if (__builtin_mul_overflow(bytes, std::max<int64_t>(extent, 1), &bytes)) {
      return InvalidArgument("the shape %s needs more than 2^63 bytes",
                             ShapeToString(shape));
    }
    empty |= extent == 0;
  }
  return empty ? 0 : static_cast<size_t>(bytes);
}

Dims ToDims(absl::Span<const int64_t> values) {
  return {values.begin(), values.end()};
}

// Returns the strides of a contiguous tensor, in elements.
Dims RowMajorStrides(absl::Span<const int64_t> shape) {
  Dims strides(shape.size());
  int64_t stride = 1;
  for (size_t dim = shape.size(); dim-- > 0;) {
    strides[dim] = stride;
    stride *= std::max<int64_t>(shape[dim], 1);
  }
  return strides;
}

// Copies between two tensors of one type and shape, on the calling thread.
void CopyElements(const Tensor& target, const Tensor& source) {
  VisitDType(target.dtype(), [&]<typename T>(std::type_identity<T>) {
    ForEachRow<T, 2>({&target, &source}, [](const auto& rows, int64_t length) {
      const auto& [to, from] = rows;
      if (to.stride == 1 && from.stride == 1) {
        std::memmove(to.data, from.data, length * sizeof(T));
      } else {
        for (int64_t i = 0; i < length; ++i) to[i] = from[i];
      }
    });
  });
}

// Works like CopyElements for tensors that may overlap: it reads all of
// `source` before it writes to `target`.
absl::Status CopyOverlapping(const Tensor& target, const Tensor& source) {
  if (target.is_contiguous() && source.is_contiguous()) {
    std::memmove(target.data(), source.data(), source.nbytes());
    return absl::OkStatus();
  }
  const absl::StatusOr<Tensor> saved =
      Tensor::Empty(source.shape(), source.dtype());
  TANDEM_RETURN_IF_ERROR(Annotate(saved.status(), "CopyFrom"));
  CopyElements(*saved, source);
  CopyElements(target, *saved);
  return absl::OkStatus();
}

// Queues a strided copy on a GPU's stream, one row at a time, since the copy
// engine handles only evenly spaced elements. Returns the future of the last
// row, or of the first that could not be queued.
Future<> CopyRows(const Tensor& target, const Tensor& source,
                  const Stream& stream) {
  Future<> last;
  VisitDType(target.dtype(), [&]<typename T>(std::type_identity<T>) {
    ForEachRow<T, 2>({&target, &source}, [&](const auto& rows, int64_t length) {
      if (last.HasFailed()) return;
      const auto& [to, from] = rows;
      constexpr ptrdiff_t kSize = sizeof(T);
      last = to.stride == 1 && from.stride == 1
                 ? stream.Copy(to.data, from.data, length * kSize)
                 : stream.impl()->CopyStrided(to.data, to.stride * kSize,
                                              from.data, from.stride * kSize,
                                              kSize, length);
    });
  });
  return last;
}

// Fails unless `stream` can reach the memory of `tensor`, which it can if that
// is host memory or on the stream's own device.
absl::Status CheckCanCopy(const Stream& stream, const Tensor& tensor) {
  const Device device = stream.device();
  const Device tensor_device = tensor.storage().stream().device();
  if (!tensor_device.has_host_memory() && tensor_device != device) {
    return InvalidArgument("CopyFrom: a tensor is on %s, and the stream on %s",
                           tensor_device.name(), device.name());
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Footprint> FootprintOf(absl::Span<const int64_t> shape,
                                      absl::Span<const int64_t> strides,
                                      DType dtype) {
  TANDEM_ASSIGN_OR_RETURN(const size_t packed_bytes, CountBytes(shape, dtype));
  if (strides.empty()) return Footprint{packed_bytes};
  if (strides.size() != shape.size()) {
    return InvalidArgument("the strides %s do not fit the shape %s",
                           ShapeToString(strides), ShapeToString(shape));
  }
  if (packed_bytes == 0) return Footprint();
  Footprint footprint = {SizeOf(dtype)};
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    const auto stride = static_cast<size_t>(strides[dim]);
    size_t span_bytes = 0;
    if (__builtin_mul_overflow(strides[dim] < 0 ? -stride : stride,
                               (shape[dim] - 1) * SizeOf(dtype), &span_bytes) ||
        span_bytes > INT64_MAX - footprint.bytes) {
      return InvalidArgument("the strides %s span more than 2^63 bytes",
                             ShapeToString(strides));
    }
    footprint.bytes += span_bytes;
    if (strides[dim] < 0) footprint.bytes_before += span_bytes;
  }
  return footprint;
}

std::string ShapeToString(absl::Span<const int64_t> shape) {
  return absl::StrFormat("[%s]", absl::StrJoin(shape, ", "));
}

Tensor::Tensor(Storage storage, void* data, DType dtype, Dims shape,
               Dims strides)
    : storage_(std::move(storage)),
      data_(data),
      shape_(std::move(shape)),
      strides_(std::move(strides)),
      numel_(1),
      dtype_(dtype) {
  for (int dim = ndim(); dim-- > 0;) {
    contiguous_ &= shape_[dim] == 1 || strides_[dim] == numel_;
    numel_ *= shape_[dim];
  }
  contiguous_ |= numel_ == 0;
}

absl::StatusOr<Tensor> Tensor::Empty(absl::Span<const int64_t> shape,
                                     DType dtype) {
  return Empty(shape, dtype, Allocator());
}

absl::StatusOr<Tensor> Tensor::Empty(absl::Span<const int64_t> shape,
                                     DType dtype, const Allocator& allocator) {
  TANDEM_ASSIGN_OR_RETURN(const size_t bytes, CountBytes(shape, dtype));
  TANDEM_ASSIGN_OR_RETURN(Storage storage, allocator.Allocate(bytes));
  void* data = storage.data();
  return Tensor(std::move(storage), data, dtype, ToDims(shape),
                RowMajorStrides(shape));
}

absl::StatusOr<Tensor> Tensor::Empty(absl::Span<const int64_t> shape,
                                     DType dtype, const Allocator& allocator,
                                     const Stream& stream) {
  TANDEM_ASSIGN_OR_RETURN(const size_t bytes, CountBytes(shape, dtype));
  TANDEM_ASSIGN_OR_RETURN(Storage storage, allocator.Allocate(bytes, stream));
  void* data = storage.data();
  return Tensor(std::move(storage), data, dtype, ToDims(shape),
                RowMajorStrides(shape));
}

absl::StatusOr<Tensor> Tensor::Zeros(absl::Span<const int64_t> shape,
                                     DType dtype, const Allocator& allocator) {
  TANDEM_ASSIGN_OR_RETURN(Tensor tensor, Empty(shape, dtype, allocator));
  const Future<> filled =
      tensor.storage().stream().Fill(tensor.data(), 0, tensor.nbytes());
  // Report an error that is already known, but do not wait for a queued fill.
  if (filled.IsReady()) TANDEM_RETURN_IF_ERROR(filled.Wait());
  return tensor;
}

absl::StatusOr<Tensor> Tensor::View(Storage storage,
                                    absl::Span<const int64_t> shape,
                                    DType dtype) {
  return View(std::move(storage), shape, {}, 0, dtype);
}

absl::StatusOr<Tensor> Tensor::View(Storage storage,
                                    absl::Span<const int64_t> shape,
                                    absl::Span<const int64_t> strides,
                                    size_t byte_offset, DType dtype) {
  TANDEM_ASSIGN_OR_RETURN(const Footprint footprint,
                          FootprintOf(shape, strides, dtype));
  const size_t lowest = byte_offset - footprint.bytes_before;
  if (byte_offset < footprint.bytes_before || lowest > storage.size()) {
    return InvalidArgument(
        "View: at offset %d, %s%s starts outside the storage's %d bytes",
        byte_offset, NameOf(dtype), ShapeToString(shape), storage.size());
  }
  if (footprint.bytes > storage.size() - lowest) {
    return InvalidArgument("View: %s%s needs %d bytes, and the storage has %d",
                           NameOf(dtype), ShapeToString(shape),
                           lowest + footprint.bytes, storage.size());
  }
  void* data = static_cast<char*>(storage.data()) + byte_offset;
  if (reinterpret_cast<uintptr_t>(data) % SizeOf(dtype) != 0) {
    return InvalidArgument("View: the address %p is not aligned for %s", data,
                           NameOf(dtype));
  }
  return Tensor(std::move(storage), data, dtype, ToDims(shape),
                strides.empty() ? RowMajorStrides(shape) : ToDims(strides));
}

absl::Status Tensor::CheckWritable() const {
  if (storage_.is_read_only()) {
    return InvalidArgument("this %s borrows read-only memory", Describe());
  }
  if (contiguous_) return absl::OkStatus();
  TANDEM_ASSIGN_OR_RETURN(const bool repeats, OverlapsItself(*this));
  if (!repeats) return absl::OkStatus();
  return InvalidArgument(
      "this %s repeats its elements, so it cannot be written",
      DescribeLayout(*this));
}

absl::Status Tensor::CheckDim(const char* operation, int dim) const {
  if (dim >= 0 && dim < ndim()) return absl::OkStatus();
  return InvalidArgument("%s: %s has no dimension %d", operation, Describe(),
                         dim);
}

absl::StatusOr<Tensor> Tensor::Slice(int dim, int64_t begin,
                                     int64_t end) const {
  TANDEM_RETURN_IF_ERROR(CheckDim("Slice", dim));
  if (begin < 0 || begin > end || end > shape_[dim]) {
    return InvalidArgument(
        "Slice: [%d, %d) is not a range of dimension %d of %s", begin, end, dim,
        Describe());
  }
  Dims shape = shape_;
  shape[dim] = end - begin;
  const int64_t skipped =
      numel_ == 0 || begin == end ? 0 : begin * strides_[dim];
  return Tensor(storage_, data<char>() + skipped * SizeOf(dtype_), dtype_,
                std::move(shape), strides_);
}

absl::StatusOr<Tensor> Tensor::Transpose(int dim_a, int dim_b) const {
  TANDEM_RETURN_IF_ERROR(CheckDim("Transpose", dim_a));
  TANDEM_RETURN_IF_ERROR(CheckDim("Transpose", dim_b));
  Dims shape = shape_;
  Dims strides = strides_;
  std::swap(shape[dim_a], shape[dim_b]);
  std::swap(strides[dim_a], strides[dim_b]);
  return Tensor(storage_, data_, dtype_, std::move(shape), std::move(strides));
}

absl::StatusOr<Tensor> Tensor::Reshape(absl::Span<const int64_t> shape) const {
  TANDEM_ASSIGN_OR_RETURN(const size_t bytes, CountBytes(shape, dtype_));
  if (bytes != nbytes()) {
    return InvalidArgument(
        "Reshape: %s and %s differ in their number of elements", Describe(),
        ShapeToString(shape));
  }
  if (!contiguous_) {
    return InvalidArgument("Reshape: this %s is not contiguous", Describe());
  }
  return Tensor(storage_, data_, dtype_, ToDims(shape), RowMajorStrides(shape));
}

absl::StatusOr<Tensor> Tensor::Expand(absl::Span<const int64_t> shape) const {
  TANDEM_RETURN_IF_ERROR(CountBytes(shape, dtype_).status());
  const int added = static_cast<int>(shape.size()) - ndim();
  Dims strides(shape.size(), 0);
  for (int dim = 0; dim < ndim(); ++dim) {
    if (added < 0 || (shape_[dim] != 1 && shape_[dim] != shape[added + dim])) {
      return InvalidArgument("Expand: %s does not broadcast to %s", Describe(),
                             ShapeToString(shape));
    }
    if (shape_[dim] != 1) strides[added + dim] = strides_[dim];
  }
  return Tensor(storage_, data_, dtype_, ToDims(shape), std::move(strides));
}

absl::Status Tensor::CheckCopyFrom(const Tensor& source) const {
  if (dtype_ != source.dtype_ || shape_ != source.shape_) {
    return InvalidArgument("CopyFrom: cannot copy %s into %s",
                           source.Describe(), Describe());
  }
  return Annotate(CheckWritable(), "CopyFrom");
}

absl::Status Tensor::CopyFrom(const Tensor& source) const {
  TANDEM_RETURN_IF_ERROR(CheckCopyFrom(source));
  if (!storage_.is_cpu() || !source.storage_.is_cpu()) {
    return InvalidArgument("CopyFrom: a tensor on a device needs a stream");
  }
  MarkChanged();
  // CopyOverlapping is also right for layouts that are too complex to check.
  const Overlap overlap = OverlapOf(*this, source).value_or(Overlap::kPartial);
  if (overlap == Overlap::kPartial) return CopyOverlapping(*this, source);
  if (overlap == Overlap::kNone) CopyElements(*this, source);
  return absl::OkStatus();
}

Future<> Tensor::CopyFrom(const Tensor& source, const Stream& stream) const {
  absl::Status status = CheckCopyFrom(source);
  status.Update(CheckCanCopy(stream, *this));
  status.Update(CheckCanCopy(stream, source));
  if (!status.ok()) return Future<>(status);
  const absl::StatusOr<Overlap> checked = OverlapOf(*this, source);
  const Overlap overlap = checked.value_or(Overlap::kPartial);
  if (overlap == Overlap::kPartial && !stream.device().has_host_memory()) {
    return Future<>(
        checked.ok()
            ? InvalidArgument("CopyFrom: the source, %s, overlaps the target, "
                              "%s, which is not supported on %s",
                              DescribeLayout(source), DescribeLayout(*this),
                              stream.device().name())
            : Annotate(checked.status(), "CopyFrom"));
  }
  MarkChanged();
  RecordStream(stream);
  source.RecordStream(stream);
  if (overlap == Overlap::kSameView) return stream.Record();
  if (overlap == Overlap::kPartial) {
    return stream.Enqueue([to = Unowned(), from = source.Unowned()] {
      return CopyOverlapping(to, from);
    });
  }
  if (contiguous_ && source.contiguous_) {
    return stream.Copy(data_, source.data_, nbytes());
  }
  if (!stream.device().has_host_memory()) {
    return CopyRows(*this, source, stream);
  }
  return stream.Enqueue(
      [to = Unowned(), from = source.Unowned()] { CopyElements(to, from); });
}

absl::StatusOr<Tensor> Tensor::Clone() const {
  TANDEM_ASSIGN_OR_RETURN(
      Tensor copy, Empty(shape_, dtype_, storage_.allocator_for_results()));
  TANDEM_RETURN_IF_ERROR(copy.CopyFrom(*this));
  return copy;
}

absl::StatusOr<Tensor> Tensor::Contiguous() const {
  if (contiguous_) return *this;
  return Clone();
}

std::string Tensor::Describe() const {
  return absl::StrFormat("%s%s", NameOf(dtype_), ShapeToString(shape_));
}

}  // namespace tandem
