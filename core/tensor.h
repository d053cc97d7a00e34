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

// As "[2, 3]".
std::string ShapeToString(absl::Span<const int64_t> shape);

// The bytes that a tensor spans, from its lowest element to the end of its
// highest.
struct Footprint {
  size_t bytes = 0;
  size_t bytes_before = 0;  // Below the first element, by negative strides.
};

// Fails if no such tensor can exist. No strides means row-major order.
absl::StatusOr<Footprint> FootprintOf(absl::Span<const int64_t> shape,
                                      absl::Span<const int64_t> strides,
                                      DType dtype);

// A typed, strided view of a Storage. Copies and views share the elements.
//
// A copyable handle. Its methods are thread-safe; access to the elements is for
// the caller to synchronise.
class Tensor {
 public:
  // float32, of shape [0].
  Tensor() = default;

  // New contiguous tensors. Without an allocator they are in CPU memory.
  static absl::StatusOr<Tensor> Empty(absl::Span<const int64_t> shape,
                                      DType dtype);
  static absl::StatusOr<Tensor> Empty(absl::Span<const int64_t> shape,
                                      DType dtype, const Allocator& allocator);
  // Ready for work on `stream`, instead of the device's default one.
  static absl::StatusOr<Tensor> Empty(absl::Span<const int64_t> shape,
                                      DType dtype, const Allocator& allocator,
                                      const Stream& stream);
  static absl::StatusOr<Tensor> Zeros(absl::Span<const int64_t> shape,
                                      DType dtype,
                                      const Allocator& allocator = {});

  // A contiguous view of the start of `storage`.
  static absl::StatusOr<Tensor> View(Storage storage,
                                     absl::Span<const int64_t> shape,
                                     DType dtype);

  // Any view that lies inside `storage`. The strides are in elements, and none
  // means row-major order. The first element is `byte_offset` from the start.
  static absl::StatusOr<Tensor> View(Storage storage,
                                     absl::Span<const int64_t> shape,
                                     absl::Span<const int64_t> strides,
                                     size_t byte_offset, DType dtype);

  // A one-dimensional view of `values`, which the caller keeps alive until all
  // work on them has ended. If T is const, the tensor must only be read.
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
  // In elements.
  absl::Span<const int64_t> strides() const { return strides_; }
  int64_t numel() const { return numel_; }
  size_t nbytes() const { return numel_ * SizeOf(dtype_); }
  const Storage& storage() const { return storage_; }

  // Whether the elements lie in row-major order with no gaps.
  bool is_contiguous() const { return contiguous_; }

  // Fails unless the tensor can be an output: its memory is not read-only, and
  // no two indices name one element, as they do after Expand.
  absl::Status CheckWritable() const;

  // The first element. T is not checked against dtype().
  template <typename T = void>
  T* data() const {
    return static_cast<T*>(data_);
  }

  // The indices from `begin` up to `end` of dimension `dim`.
  absl::StatusOr<Tensor> Slice(int dim, int64_t begin, int64_t end) const;

  absl::StatusOr<Tensor> Transpose(int dim_a, int dim_b) const;

  // The same elements in another shape. Requires a contiguous tensor.
  absl::StatusOr<Tensor> Reshape(absl::Span<const int64_t> shape) const;

  // Broadcasts to `shape` by NumPy's rules, without copying.
  absl::StatusOr<Tensor> Expand(absl::Span<const int64_t> shape) const;

  // See Storage::RecordStream. It protects the whole block, not only this view.
  void RecordStream(const Stream& stream) const {
    storage_.RecordStream(stream);
  }

  // Call it after writing through data(), so that autograd notices if it had
  // saved the old elements. It stands for the whole block.
  void MarkChanged() const { storage_.MarkChanged(); }

  // The same view, which does not keep its memory. Queued work should hold one
  // of these after RecordStream: a block that it held could not be reused in
  // stream order.
  Tensor Unowned() const {
    return {Storage(), data_, dtype_, shape_, strides_};
  }

  // Overwrites the elements with those of `source`, which has the same type and
  // shape and does not overlap them. Both must be on the CPU.
  absl::Status CopyFrom(const Tensor& source) const;

  // As above in the order of `stream`, which is recorded on both. Each is on
  // the host or on that stream's device, and must be ready for work on it. A
  // GPU takes a call to its driver for each row of a strided tensor.
  Future<> CopyFrom(const Tensor& source, const Stream& stream) const;

  // A contiguous copy of a CPU tensor, from the same allocator.
  absl::StatusOr<Tensor> Clone() const;

  // This tensor if it is contiguous; otherwise Clone().
  absl::StatusOr<Tensor> Contiguous() const;

  // As "float32[2, 3]".
  std::string Describe() const;

 private:
  Tensor(Storage storage, void* data, DType dtype, Dims shape, Dims strides);

  absl::Status CheckDim(const char* operation, int dim) const;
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
