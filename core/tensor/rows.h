// The one loop over strided tensors, on which elementwise operations are built.

#ifndef TANDEM_CORE_TENSOR_ROWS_H_
#define TANDEM_CORE_TENSOR_ROWS_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <utility>

#include "tandem/core/tensor.h"

namespace tandem {

// Evenly spaced elements of a tensor.
template <typename T>
struct Row {
  T& operator[](int64_t index) const { return data[index * stride]; }

  T* data;
  int64_t stride;
};

// Walks `tensors`, which have one shape and elements of type T, in row-major
// order. Calls `visit(const std::array<Row<T>, N>&, int64_t length)` with rows
// that are as long as their strides allow: contiguous tensors make one.
template <typename T, size_t N, typename F>
void ForEachRow(const std::array<const Tensor*, N>& tensors, F visit) {
  if (tensors[0]->numel() == 0) return;
  const absl::Span<const int64_t> shape = tensors[0]->shape();
  std::array<Row<T>, N> rows;
  for (size_t i = 0; i < N; ++i) rows[i] = {tensors[i]->template data<T>(), 1};

  // Merge inner dimensions into the row for as long as each continues it.
  int64_t length = 1;
  size_t outer_dims = shape.size();
  for (; outer_dims > 0; --outer_dims) {
    const size_t dim = outer_dims - 1;
    if (shape[dim] == 1) continue;
    bool continues = true;
    for (size_t i = 0; i < N; ++i) {
      if (length == 1) rows[i].stride = tensors[i]->strides()[dim];
      continues &= tensors[i]->strides()[dim] == rows[i].stride * length;
    }
    if (!continues) break;
    length *= shape[dim];
  }

  Dims index(outer_dims, 0);
  const auto move = [&](size_t dim, int64_t steps) {
    index[dim] += steps;
    for (size_t i = 0; i < N; ++i) {
      rows[i].data += steps * tensors[i]->strides()[dim];
    }
  };
  while (true) {
    visit(rows, length);
    size_t dim = outer_dims;
    for (; dim > 0 && index[dim - 1] + 1 == shape[dim - 1]; --dim) {
      move(dim - 1, -index[dim - 1]);
    }
    if (dim == 0) return;
    move(dim - 1, 1);
  }
}

// Calls `kernel(tensors...)`, which returns void or a Status, in the order of
// `stream`, and records that use. They must be ready for work on it. The error
// of a kernel that is queued goes to Stream::Synchronize.
template <typename F, typename... Tensors>
absl::Status RunOnHost(const Stream& stream, F kernel,
                       const Tensors&... tensors) {
  if (stream.is_cpu()) {
    if constexpr (std::is_void_v<decltype(kernel(tensors...))>) {
      kernel(tensors...);
      return absl::OkStatus();
    } else {
      return kernel(tensors...);
    }
  }
  if (!stream.device().has_host_memory()) {
    return absl::UnimplementedError("there is no kernel for it on " +
                                    stream.device().name());
  }
  (tensors.RecordStream(stream), ...);
  stream.Enqueue([kernel = std::move(kernel), ... views = tensors.Unowned()] {
    return kernel(views...);
  });
  return absl::OkStatus();
}

}  // namespace tandem

#endif  // TANDEM_CORE_TENSOR_ROWS_H_
