// The parameters and body of the one kernel that Tandem runs on a GPU, which
// implements kernels::Combine. It adds, scales, fills, converts and copies
// strided tensors. It also averages integers, for the nccl backend.
//
// The real kernel (core/cuda/stream/combine.cu) and the CUDA double both use
// this code. nvcc compiles it, so it includes as little as possible.

#ifndef TANDEM_CORE_DEVICE_COMBINE_KERNEL_H_
#define TANDEM_CORE_DEVICE_COMBINE_KERNEL_H_

#include <cstdint>
#include <type_traits>

// Marks a function that is compiled for both the host and the GPU.
#ifdef __CUDACC__
#define TANDEM_ANY_DEVICE __host__ __device__
#else
#define TANDEM_ANY_DEVICE
#endif

namespace tandem::internal {

// The one argument of the kernel. For tensors of one shape, it describes
//
//   out = constant + terms[0].scale * terms[0] + terms[1].scale * terms[1]
//
// in which only the first `num_terms` terms take part.
//
// If `averaged_rows` is positive, it describes an average of integers instead.
// terms[0] then has that many rows of `count` elements, and `out` gets the
// average of each column. Both are contiguous, and have one type.
struct CombineParams {
  static constexpr int kMaxDims = 8;

  // The element types, with the values that they have in DType.
  enum Type : int32_t {
    kFloat32,
    kFloat64,
    kFloat16,
    kBFloat16,
    kInt8,
    kInt16,
    kInt32,
    kInt64,
    kUInt8,
    kUInt16,
    kUInt32,
    kUInt64
  };

  // A tensor that the kernel reads or writes.
  struct Operand {
    // Returns the offset from `data`, in elements, of the element that is
    // `index`th in row-major order.
    TANDEM_ANY_DEVICE int64_t OffsetOf(int64_t index,
                                       const CombineParams& params) const {
      int64_t offset = 0;
      for (int dim = params.ndim - 1; dim > 0; --dim) {
        offset += index % params.shape[dim] * strides[dim];
        index /= params.shape[dim];
      }
      return offset + index * strides[0];
    }

    void* data;
    Type type;
    double scale;               // Unused for the output.
    int64_t strides[kMaxDims];  // In elements.
  };

  Operand out;
  Operand terms[2];
  int32_t num_terms;
  int32_t ndim;  // At least 1.
  int64_t shape[kMaxDims];
  int64_t count;  // The number of elements in each operand.
  double constant;
  int32_t averaged_rows;
};

// Computes and stores the `index`th element of the output, with arithmetic in
// type T. `memory.Load<T>(operand, offset)` and `memory.Store(operand, offset,
// value)` access one element, and convert it from and to the operand's type.
template <typename T, typename Memory>
TANDEM_ANY_DEVICE void CombineElement(const CombineParams& params,
                                      int64_t index, Memory& memory) {
  auto total = static_cast<T>(params.constant);
  for (int i = 0; i < params.num_terms; ++i) {
    const CombineParams::Operand& term = params.terms[i];
    total += static_cast<T>(term.scale) *
             memory.template Load<T>(term, term.OffsetOf(index, params));
  }
  memory.Store(params.out, params.out.OffsetOf(index, params), total);
}

// Computes and stores the average of column `index`, whose integers have type
// T, rounded towards zero. It sums their quotients and their remainders apart,
// since neither sum can overflow.
template <typename T, typename Memory>
TANDEM_ANY_DEVICE void AverageColumn(const CombineParams& params, int64_t index,
                                     Memory& memory) {
  using Wide = std::conditional_t<std::is_signed_v<T>, int64_t, uint64_t>;
  const auto rows = static_cast<Wide>(params.averaged_rows);
  Wide quotient = 0;
  Wide remainder = 0;
  for (int row = 0; row < params.averaged_rows; ++row) {
    const T value =
        memory.template Load<T>(params.terms[0], row * params.count + index);
    quotient += value / rows;
    remainder += value % rows;
  }
  quotient += remainder / rows;
  remainder %= rows;
  if constexpr (std::is_signed_v<T>) {
    if (quotient > 0 && remainder < 0) --quotient;
    if (quotient < 0 && remainder > 0) ++quotient;
  }
  memory.Store(params.out, index, static_cast<T>(quotient));
}

// Computes and stores the `index`th element of the output. Floating-point
// arithmetic is in double if the output is float64, and otherwise in float.
template <typename Memory>
TANDEM_ANY_DEVICE void CombineAt(const CombineParams& params, int64_t index,
                                 Memory& memory) {
  switch (params.out.type) {
    case CombineParams::kFloat32:
    case CombineParams::kFloat16:
    case CombineParams::kBFloat16:
      return CombineElement<float>(params, index, memory);
    case CombineParams::kFloat64:
      return CombineElement<double>(params, index, memory);
    case CombineParams::kInt8:
      return AverageColumn<int8_t>(params, index, memory);
    case CombineParams::kInt16:
      return AverageColumn<int16_t>(params, index, memory);
    case CombineParams::kInt32:
      return AverageColumn<int32_t>(params, index, memory);
    case CombineParams::kInt64:
      return AverageColumn<int64_t>(params, index, memory);
    case CombineParams::kUInt8:
      return AverageColumn<uint8_t>(params, index, memory);
    case CombineParams::kUInt16:
      return AverageColumn<uint16_t>(params, index, memory);
    case CombineParams::kUInt32:
      return AverageColumn<uint32_t>(params, index, memory);
    case CombineParams::kUInt64:
      return AverageColumn<uint64_t>(params, index, memory);
  }
}

}  // namespace tandem::internal

#endif  // TANDEM_CORE_DEVICE_COMBINE_KERNEL_H_
