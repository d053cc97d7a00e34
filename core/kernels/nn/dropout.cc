#include "tandem/core/kernels/nn/dropout.h"

// Highway compiles the rest of this file once for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/kernels/nn/dropout.cc"
#include "hwy/foreach_target.h"  // IWYU pragma: keep
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
// NOLINTNEXTLINE(readability-identifier-naming)
namespace tandem::kernels::HWY_NAMESPACE {
namespace {

// The compiler vectorises this loop for each instruction set.
template <typename T>
HWY_INLINE void DropLoop(DropoutMask mask, uint64_t first_index, const T* x,
                         T* out, size_t count) {
  const auto threshold = static_cast<int64_t>(mask.probability * 0x1p53);
  const auto scale = static_cast<T>(1 / (1 - mask.probability));
  for (size_t i = 0; i < count; ++i) {
    const auto draw =
        static_cast<int64_t>(RandomBits(mask.key, first_index + i) >> 11);
    const T kept = x[i] * scale;
    out[i] = draw < threshold ? 0 : kept;
  }
}

void DropF32(DropoutMask mask, uint64_t first_index, const float* x, float* out,
             size_t count) {
  DropLoop(mask, first_index, x, out, count);
}

}  // namespace
}  // namespace tandem::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tandem::kernels {

HWY_EXPORT(DropF32);
void DropoutMask::Apply(uint64_t first_index, const float* x, float* out,
                        size_t count) const {
  HWY_DYNAMIC_DISPATCH(DropF32)(*this, first_index, x, out, count);
}

void DropoutMask::Apply(uint64_t first_index, const double* x, double* out,
                        size_t count) const {
  HWY_STATIC_DISPATCH(DropLoop)(*this, first_index, x, out, count);
}

}  // namespace tandem::kernels
#endif
