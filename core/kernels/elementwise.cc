#include "tandem/core/kernels/elementwise.h"

// Highway compiles the rest of this file once for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/kernels/elementwise.cc"
#include "hwy/foreach_target.h"  // IWYU pragma: keep
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace tandem::kernels::
    HWY_NAMESPACE {  // NOLINT(readability-identifier-naming)
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// Stores `function(a, b)` to `out`: whole vectors, then single lanes.
template <typename T, typename F>
HWY_INLINE void Map(const T* a, const T* b, T* out, size_t count, F function) {
  const hn::ScalableTag<T> wide;
  const hn::CappedTag<T, 1> one;
  size_t i = 0;
  for (; i + hn::Lanes(wide) <= count; i += hn::Lanes(wide)) {
    hn::StoreU(function(wide, hn::LoadU(wide, a + i), hn::LoadU(wide, b + i)),
               wide, out + i);
  }
  for (; i < count; ++i) {
    hn::StoreU(function(one, hn::LoadU(one, a + i), hn::LoadU(one, b + i)), one,
               out + i);
  }
}

template <typename T>
struct AddScaledLanes {
  template <typename D, typename V>
  HWY_INLINE V operator()(D d, V x, V y) const {
    return hn::Add(y, hn::Mul(hn::Set(d, scale), x));
  }

  T scale;
};

struct GateLanes {
  template <typename D, typename V>
  HWY_INLINE V operator()(D d, V gate, V x) const {
    return hn::IfThenZeroElse(hn::Le(gate, hn::Zero(d)), x);
  }
};

void AddScaledF32(float scale, const float* x, float* y, size_t count) {
  Map(x, y, y, count, AddScaledLanes<float>{scale});
}
void AddScaledF64(double scale, const double* x, double* y, size_t count) {
  Map(x, y, y, count, AddScaledLanes<double>{scale});
}
void GateF32(const float* gate, const float* x, float* out, size_t count) {
  Map(gate, x, out, count, GateLanes());
}
void GateF64(const double* gate, const double* x, double* out, size_t count) {
  Map(gate, x, out, count, GateLanes());
}

}  // namespace
}  // namespace tandem::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tandem::kernels {

HWY_EXPORT(AddScaledF32);
HWY_EXPORT(AddScaledF64);
HWY_EXPORT(GateF32);
HWY_EXPORT(GateF64);

void AddScaled(float scale, const float* x, float* y, size_t count) {
  HWY_DYNAMIC_DISPATCH(AddScaledF32)(scale, x, y, count);
}
void AddScaled(double scale, const double* x, double* y, size_t count) {
  HWY_DYNAMIC_DISPATCH(AddScaledF64)(scale, x, y, count);
}
void Gate(const float* gate, const float* x, float* out, size_t count) {
  HWY_DYNAMIC_DISPATCH(GateF32)(gate, x, out, count);
}
void Gate(const double* gate, const double* x, double* out, size_t count) {
  HWY_DYNAMIC_DISPATCH(GateF64)(gate, x, out, count);
}

}  // namespace tandem::kernels
#endif
