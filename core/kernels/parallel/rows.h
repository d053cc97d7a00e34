#ifndef TANDEM_CORE_KERNELS_PARALLEL_ROWS_H_
#define TANDEM_CORE_KERNELS_PARALLEL_ROWS_H_

#include <array>
#include <cstddef>
#include <cstdint>

#include "tandem/core/kernels/parallel.h"
#include "tandem/core/tensor/rows.h"

namespace tandem::kernels {

// Does what ForEachRow does, but divides each long row among the threads.
// `visit` must write each element at most once, so no output has a stride of 0.
template <typename T, size_t N, typename F>
void ForEachRowInParallel(const std::array<const Tensor*, N>& tensors,
                          F visit) {
  ForEachRow<T, N>(tensors, [&](const auto& rows, int64_t length) {
    ParallelFor(length, GrainFor(1), [&](int64_t begin, int64_t end) {
      std::array<Row<T>, N> parts = rows;
      for (Row<T>& part : parts) part.data += begin * part.stride;
      visit(parts, end - begin);
    });
  });
}

}  // namespace tandem::kernels

#endif  // TANDEM_CORE_KERNELS_PARALLEL_ROWS_H_
