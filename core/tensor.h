// Tensor, and helpers for shapes and strides.

#ifndef TANDEM_CORE_TENSOR_H_
#define TANDEM_CORE_TENSOR_H_

#include <cstddef>
#include <cstdint>
#include <string>
#include <type_traits>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "tandem/core/device.h"
#include "tandem/core/dtype.h"
#include "tandem/core/storage.h"

namespace tandem {

// One number for each dimension of a tensor.
using Dims = absl::InlinedVector<int64_t, 4>;

// Formats `shape` like "[2, 3]".
std::string ShapeToString(absl::Span<const int64_t> shape);

// The range of memory that a tensor spans.
struct Footprint {
  // From the element with the lowest address to the end of the highest.
  size_t bytes = 0;
  // How many of those bytes lie below the first element. This is zero unless a
  // stride is negative.
  size_t bytes_before = 0;
};

// Returns the footprint of a tensor with this layout, or an error if no such
// tensor can exist. Strides are in elements; empty `strides` mean row-major
// order.
absl::StatusOr<Footprint> FootprintOf(absl::Span<const int64_t> shape,
                                      absl::Span<const int64_t> strides,
                                      DType dtype);

// A typed, strided view of a Storage. Copies and views share the elements.
//
// A copyable handle. Its methods are thread-safe; access to the elements is for
// the caller to synchronise.
class Tensor {
 public:
  // Makes a float32 tensor of shape [0].
  Tensor() = default;

  // Allocates a contiguous tensor with uninitialised elements. Without an
  // allocator it is in CPU memory. It is ready for work on `stream`, or if none
  // is given, on the default stream of the allocator's device.
  static absl::StatusOr<Tensor> Empty(absl::Span<const int64_t> shape,
                                      DType dtype);
  static absl::StatusOr<Tensor> Empty(absl::Span<const int64_t> shape,
                                      DType dtype, const Allocator& allocator);
  static absl::StatusOr<Tensor> Empty(absl::Span<const int64_t> shape,
                                      DType dtype, const Allocator& allocator,
                                      const Stream& stream);

  // Allocates a contiguous tensor of zeros. On a device, the fill is queued on
  // the default stream and may not have run yet.
  static absl::StatusOr<Tensor> Zeros(absl::Span<const int64_t> shape,
                                      DType dtype,
                                      const Allocator& allocator = {});

  // Returns a contiguous view of the start of `storage`.
  static absl::StatusOr<Tensor> View(Storage storage,
                                     absl::Span<const int64_t> shape,
                                     DType dtype);

  // Returns a strided view, which must lie inside `storage`. Strides are in
  // elements; empty `strides` mean row-major order. The first element is
  // `byte_offset` bytes from the start of the storage.
  static absl::StatusOr<Tensor> View(Storage storage,
                                     absl::Span<const int64_t> shape,
                                     absl::Span<const int64_t> strides,
                                     size_t byte_offset, DType dtype);

  // Returns a one-dimensional view of `values`, which the caller keeps alive
  // until all work on them has ended. If T is const, the tensor must only be
  // read.
  template <typename T>
  static Tensor Borrow(absl::Span<T> values) {
    auto* data = const_cast<std::remove_cv_t<T>*>(values.data());
    const auto count = static_cast<int64_t>(values.size());
    return Tensor(Storage::Borrow(values.data(), values.size() * sizeof(T)),
                  data, DTypeOf<T>(), {count}, {1});
  }

  DType dtype() const { return dtype_; }
  int ndim() const { return static_cast<int>(shape_.size()); }
  absl::Span<const int64_t> shape() const { return shape_; }
  // Strides are in elements, and may be zero or negative.
  absl::Span<const int64_t> strides() const { return strides_; }
  int64_t numel() const { return numel_; }
  size_t nbytes() const { return numel_ * SizeOf(dtype_); }
  const Storage& storage() const { return storage_; }

  // Returns whether the elements lie in row-major order with no gaps.
  bool is_contiguous() const { return contiguous_; }

  // Fails if the tensor cannot be an output: if its memory is read-only, or if
  // two indices name one element, as after Expand.
  absl::Status CheckWritable() const;

  // Returns the address of the first element. T is not checked against dtype().
  template <typename T = void>
  T* data() const {
    return static_cast<T*>(data_);
  }

  // Returns a view of the indices [begin, end) of dimension `dim`.
  absl::StatusOr<Tensor> Slice(int dim, int64_t begin, int64_t end) const;

  // Returns a view with two dimensions swapped.
  absl::StatusOr<Tensor> Transpose(int dim_a, int dim_b) const;

  // Returns a view of the same elements in another shape. Fails unless this
  // tensor is contiguous.
  absl::StatusOr<Tensor> Reshape(absl::Span<const int64_t> shape) const;

  // Returns a view that is broadcast to `shape` by NumPy's rules.
  absl::StatusOr<Tensor> Expand(absl::Span<const int64_t> shape) const;

  // Records a use by `stream`; see Storage::RecordStream. This protects the
  // whole block, not only the part that this view covers.
  void RecordStream(const Stream& stream) const {
    storage_.RecordStream(stream);
  }

  // Increments the version of the whole storage. Call it after writing through
  // data(), so that autograd notices if it had saved the old elements.
  void MarkChanged() const { storage_.MarkChanged(); }

  // Returns the same view without a reference to the storage. Queued work
  // should call RecordStream and then capture this view: capturing the tensor
  // itself would keep its block allocated until the work ran, so that the block
  // could not be reused in stream order.
  Tensor Unowned() const {
    return {Storage(), data_, dtype_, shape_, strides_};
  }

  // Overwrites the elements with those of `source`, which has the same type and
  // shape. Both must be on the CPU. If they overlap, `source` is read first.
  absl::Status CopyFrom(const Tensor& source) const;

  // Does the same copy in the order of `stream`, which is recorded on both
  // tensors. Each tensor is on the host or on that stream's device, and must be
  // ready for work on the stream. On a GPU, a strided tensor takes at least one
  // call to the driver for each row, and any overlap but that of the very same
  // view is InvalidArgument.
  Future<> CopyFrom(const Tensor& source, const Stream& stream) const;

  // Returns a contiguous copy of a CPU tensor, from its storage's
  // allocator_for_results().
  absl::StatusOr<Tensor> Clone() const;

  // Returns this tensor if it is contiguous, and otherwise Clone().
  absl::StatusOr<Tensor> Contiguous() const;

  // Returns the type and shape, like "float32[2, 3]".
  std::string Describe() const;

 private:
  // Makes a view without validating it.
  Tensor(Storage storage, void* data, DType dtype, Dims shape, Dims strides);

  // Fails unless `dim` is one of the dimensions. The error names `operation`.
  absl::Status CheckDim(const char* operation, int dim) const;

  // Fails unless this tensor is writable and has the type and shape of
  // `source`.
  absl::Status CheckCopyFrom(const Tensor& source) const;

  Storage storage_;
  void* data_ = nullptr;
  Dims shape_ = {0};
  Dims strides_ = {1};
  int64_t numel_ = 0;
  DType dtype_ = DType::kFloat32;
  bool contiguous_ = true;
};

}  // namespace tandem

#endif  // TANDEM_CORE_TENSOR_H_
