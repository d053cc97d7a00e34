// Helpers for float32 kernels that are written with Highway. This is the one
// public header that includes Highway. Include it after hwy/foreach_target.h,
// which compiles it once for each instruction set: examples/fused_op shows how.

// Highway's form of include guard, which lets each instruction set in once.
#if defined(TANDEM_CORE_KERNELS_VECTORS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef TANDEM_CORE_KERNELS_VECTORS_INL_H_
#undef TANDEM_CORE_KERNELS_VECTORS_INL_H_
#else
#define TANDEM_CORE_KERNELS_VECTORS_INL_H_
#endif

#include <array>
#include <cstddef>
#include <cstring>

#include "hwy/contrib/math/math-inl.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
// NOLINTNEXTLINE(readability-identifier-naming)
namespace tandem::kernels::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// The widest vector of floats that the instruction set has.
using FloatTag = hn::ScalableTag<float>;
using Floats = hn::Vec<FloatTag>;

// Returns a vector with `value` in every lane.
HWY_INLINE Floats Splat(float value) { return hn::Set(FloatTag(), value); }

HWY_INLINE float SumOf(Floats values) {
  return hn::GetLane(hn::SumOfLanes(FloatTag(), values));
}

// Returns e to the power of each lane, which must be at most 88. A lane below
// `lowest` gives 0. Unlike Highway's own Exp, it keeps NaN.
HWY_INLINE Floats Exponential(Floats x, float lowest = -104) {
  const auto in_range = hn::Ge(x, Splat(lowest));
  return hn::IfThenElse(in_range,
                        hn::Exp(FloatTag(), hn::IfThenElseZero(in_range, x)),
                        hn::IfThenZeroElse(hn::Lt(x, Splat(lowest)), x));
}

// The position of one vector in a loop over arrays. The last vector of a loop
// may have fewer elements than lanes.
struct VectorAt {
  // Returns this position's elements of `array`, with `padding` in any lanes
  // beyond them.
  HWY_INLINE Floats Load(const float* array, float padding = 0) const {
    if (count >= hn::Lanes(FloatTag())) {
      return hn::LoadU(FloatTag(), array + first);
    }
    std::array<float, hn::MaxLanes(FloatTag())> lanes;
    hn::StoreU(Splat(padding), FloatTag(), lanes.data());
    std::memcpy(lanes.data(), array + first, count * sizeof(float));
    return hn::LoadU(FloatTag(), lanes.data());
  }

  // Writes `values` to this position's elements of `array`.
  HWY_INLINE void Store(Floats values, float* array) const {
    if (count >= hn::Lanes(FloatTag())) {
      return hn::StoreU(values, FloatTag(), array + first);
    }
    std::array<float, hn::MaxLanes(FloatTag())> lanes;
    hn::StoreU(values, FloatTag(), lanes.data());
    std::memcpy(array + first, lanes.data(), count * sizeof(float));
  }

  size_t first;
  size_t count;
};

// Calls `body(VectorAt)` for each vector of an array of `count` elements. The
// last elements take the same instructions as the others, so a result does not
// depend on where its element lies. Mark a lambda with HWY_ATTR.
template <typename F>
HWY_INLINE HWY_FLATTEN void ForEachVector(size_t count, F body) {
  const size_t lanes = hn::Lanes(FloatTag());
  size_t first = 0;
  for (; first + lanes <= count; first += lanes) body(VectorAt{first, lanes});
  if (first < count) body(VectorAt{first, count - first});
}

}  // namespace tandem::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // TANDEM_CORE_KERNELS_VECTORS_INL_H_
