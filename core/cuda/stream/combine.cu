// The GPU kernel behind kernels::Combine, whose arithmetic is in
// core/device/combine_kernel.h. The build compiles this file to PTX and embeds
// that in the library; the driver then compiles the PTX for the GPU at hand.

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "core/device/combine_kernel.h"

namespace {

using tandem::internal::CombineParams;

// Loads and stores elements of GPU memory for CombineAt, converting between an
// operand's type and the type T of the arithmetic. An integer T is the
// operand's own type.
struct GlobalMemory {
  template <typename T>
  __device__ T Load(const CombineParams::Operand& from, int64_t offset) const {
    if (std::is_integral_v<T>) return static_cast<const T*>(from.data)[offset];
    switch (from.type) {
      case CombineParams::kFloat32:
        return static_cast<const float*>(from.data)[offset];
      case CombineParams::kFloat64:
        return static_cast<const double*>(from.data)[offset];
      case CombineParams::kFloat16:
        return __half2float(static_cast<const __half*>(from.data)[offset]);
      default:
        return __bfloat162float(
            static_cast<const __nv_bfloat16*>(from.data)[offset]);
    }
  }

  template <typename T>
  __device__ void Store(const CombineParams::Operand& to, int64_t offset,
                        T value) const {
    if constexpr (std::is_integral_v<T>) {
      static_cast<T*>(to.data)[offset] = value;
    } else {
      switch (to.type) {
        case CombineParams::kFloat32:
          static_cast<float*>(to.data)[offset] = value;
          break;
        case CombineParams::kFloat64:
          static_cast<double*>(to.data)[offset] = value;
          break;
        case CombineParams::kFloat16:
          static_cast<__half*>(to.data)[offset] = __float2half_rn(value);
          break;
        default:
          static_cast<__nv_bfloat16*>(to.data)[offset] =
              __float2bfloat16_rn(value);
      }
    }
  }
};

}  // namespace

// Each thread computes one element, and then steps on by the size of the grid.
extern "C" __global__ void tandem_combine(
    const __grid_constant__ CombineParams params) {
  const GlobalMemory memory;
  const int64_t threads = int64_t{gridDim.x} * blockDim.x;
  for (int64_t index = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
       index < params.count; index += threads) {
    tandem::internal::CombineAt(params, index, memory);
  }
}
