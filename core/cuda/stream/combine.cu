// It is compiled to PTX, which the driver compiles for the GPU at hand.

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "core/device/combination.h"

namespace {

using tandem::internal::Combination;

struct GlobalMemory {
  template <typename T>
  __device__ T Load(const Combination::Operand& from, int64_t offset) const {
    switch (from.type) {
      case Combination::kFloat32:
        return static_cast<const float*>(from.data)[offset];
      case Combination::kFloat64:
        return static_cast<const double*>(from.data)[offset];
      case Combination::kFloat16:
        return __half2float(static_cast<const __half*>(from.data)[offset]);
      default:
        return __bfloat162float(
            static_cast<const __nv_bfloat16*>(from.data)[offset]);
    }
  }

  template <typename T>
  __device__ void Store(const Combination::Operand& to, int64_t offset,
                        T value) const {
    switch (to.type) {
      case Combination::kFloat32:
        static_cast<float*>(to.data)[offset] = value;
        break;
      case Combination::kFloat64:
        static_cast<double*>(to.data)[offset] = value;
        break;
      case Combination::kFloat16:
        static_cast<__half*>(to.data)[offset] = __float2half_rn(value);
        break;
      default:
        static_cast<__nv_bfloat16*>(to.data)[offset] =
            __float2bfloat16_rn(value);
    }
  }
};

}  // namespace

extern "C" __global__ void tandem_combine(
    const __grid_constant__ Combination whole) {
  const GlobalMemory memory;
  const int64_t threads = int64_t{gridDim.x} * blockDim.x;
  for (int64_t index = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
       index < whole.count; index += threads) {
    tandem::internal::CombineAt(whole, index, memory);
  }
}
