// The one kernel that Tandem runs on a GPU. It adds, scales, fills, converts
// and copies strided tensors. nvcc compiles this file too, so it includes
// little.

#ifndef TANDEM_CORE_DEVICE_COMBINATION_H_
#define TANDEM_CORE_DEVICE_COMBINATION_H_

#include <cstdint>

#ifdef __CUDACC__
#define TANDEM_ANY_DEVICE __host__ __device__
#else
#define TANDEM_ANY_DEVICE
#endif

namespace tandem::internal {

// out = constant + the sum of scale * term, for tensors of one shape.
struct Combination {
  static constexpr int kMaxDims = 8;

  // The first four of DType.
  enum Type : int32_t { kFloat32, kFloat64, kFloat16, kBFloat16 };

  struct Operand {
    // Of the element that is `index`th in row-major order.
    TANDEM_ANY_DEVICE int64_t OffsetOf(int64_t index,
                                       const Combination& whole) const {
      int64_t offset = 0;
      for (int dim = whole.ndim - 1; dim > 0; --dim) {
        offset += index % whole.shape[dim] * strides[dim];
        index /= whole.shape[dim];
      }
      return offset + index * strides[0];
    }

    void* data;
    Type type;
    double scale;
    int64_t strides[kMaxDims];
  };

  Operand out;
  Operand terms[2];
  int32_t num_terms;
  int32_t ndim;  // At least 1.
  int64_t shape[kMaxDims];
  int64_t count;
  double constant;
};

// Computes one element. `memory.Load<T>(operand, offset)` and
// `memory.Store(operand, offset, value)` convert to and from the operand's
// type.
template <typename T, typename Memory>
TANDEM_ANY_DEVICE void CombineElement(const Combination& whole, int64_t index,
                                      Memory& memory) {
  auto total = static_cast<T>(whole.constant);
  for (int i = 0; i < whole.num_terms; ++i) {
    const Combination::Operand& term = whole.terms[i];
    total += static_cast<T>(term.scale) *
             memory.template Load<T>(term, term.OffsetOf(index, whole));
  }
  memory.Store(whole.out, whole.out.OffsetOf(index, whole), total);
}

// The same, in the precision that the output needs.
template <typename Memory>
TANDEM_ANY_DEVICE void CombineAt(const Combination& whole, int64_t index,
                                 Memory& memory) {
  if (whole.out.type == Combination::kFloat64) {
    CombineElement<double>(whole, index, memory);
  } else {
    CombineElement<float>(whole, index, memory);
  }
}

}  // namespace tandem::internal

#endif  // TANDEM_CORE_DEVICE_COMBINATION_H_
