// Building blocks for elementwise operations on the host: a loop over strided
// tensors, and a way to run such a loop in stream order.

#ifndef TANDEM_CORE_TENSOR_ROWS_H_
#define TANDEM_CORE_TENSOR_ROWS_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <utility>

#include "tandem/core/tensor.h"

namespace tandem {

// A run of evenly spaced elements of a tensor. `stride` is in elements.
template <typename T>
struct Row {
  T& operator[](int64_t index) const { return data[index * stride]; }

  T* data;
  int64_t stride;
};

// Walks `tensors`, which have one shape and elements of type T, together in
// row-major order. Calls `visit(const std::array<Row<T>, N>&, int64_t length)`
// with one row of each tensor at a time. Rows are as long as the strides allow,
// so contiguous tensors take a single call.
template <typename T, size_t N, typename F>
void ForEachRow(const std::array<const Tensor*, N>& tensors, F visit) {
  if (tensors[0]->numel() == 0) return;
  const absl::Span<const int64_t> shape = tensors[0]->shape();
  std::array<Row<T>, N> rows;
  for (size_t i = 0; i < N; ++i) rows[i] = {tensors[i]->template data<T>(), 1};

  // Merge dimensions into the row, innermost first, for as long as the elements
  // of every tensor stay evenly spaced.
  int64_t length = 1;
  size_t outer_dims = shape.size();
  for (; outer_dims > 0; --outer_dims) {
    const size_t dim = outer_dims - 1;
    if (shape[dim] == 1) continue;
    bool continues_row = true;
    for (size_t i = 0; i < N; ++i) {
      if (length == 1) rows[i].stride = tensors[i]->strides()[dim];
      continues_row &= tensors[i]->strides()[dim] == rows[i].stride * length;
    }
    if (!continues_row) break;
    length *= shape[dim];
  }

  // Step through the remaining outer dimensions like an odometer.
  Dims index(outer_dims, 0);
  const auto advance = [&](size_t dim, int64_t steps) {
    index[dim] += steps;
    for (size_t i = 0; i < N; ++i) {
      rows[i].data += steps * tensors[i]->strides()[dim];
    }
  };
  while (true) {
    visit(rows, length);
    size_t dim = outer_dims;
    for (; dim > 0 && index[dim - 1] + 1 == shape[dim - 1]; --dim) {
      advance(dim - 1, -index[dim - 1]);
    }
    if (dim == 0) return;
    advance(dim - 1, 1);
  }
}

// Calls `kernel(tensors...)`, which returns void or a Status, in the order of
// `stream`, and records that use on the tensors. They must be ready for work on
// `stream`. Fails if `stream` is on a GPU.
//
// On the CPU's stream the kernel runs at once, and its error is returned. On a
// host stream it is queued, and its error goes to Stream::Synchronize.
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
