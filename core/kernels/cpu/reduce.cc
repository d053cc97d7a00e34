// Implements core/kernels/reduce.h. There is one kernel for each element type,
// reduction and instruction set, built from three loops: ReduceFloats for float
// and double, ReduceBFloat16Pairs for bfloat16, and ReduceBlocks for the rest.
//
// An average must be right even if the sum of its inputs overflows. Its vector
// loops therefore stop at a sum that is not finite, and AverageBlock, which is
// right for all inputs, takes over for a while. Both give the same bits.

#include "tandem/core/kernels/reduce.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <span>
#include <type_traits>

// Highway compiles the rest of this file once for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/kernels/cpu/reduce.cc"
#include "hwy/foreach_target.h"  // IWYU pragma: keep
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace tandem::kernels::
    HWY_NAMESPACE {  // NOLINT(readability-identifier-naming)
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// The type of the arithmetic on elements of type T: float for the
// half-precision types, and otherwise T.
template <typename T>
using Arithmetic = std::conditional_t<std::is_class_v<T>, float, T>;

// How many elements ReduceBlocks and AverageBlock hold on the stack at once.
constexpr size_t kBlock = 512;

// Applies `op` to two floating-point vectors. An average is summed here, and
// the caller divides.
template <ReduceOp op, typename V>
HWY_INLINE V CombineVectors(V a, V b) {
  if constexpr (op == ReduceOp::kProduct) {
    return hn::Mul(a, b);
  } else if constexpr (op == ReduceOp::kMin) {
    return hn::IfThenElse(hn::Or(hn::Lt(a, b), hn::IsNaN(a)), a, b);
  } else if constexpr (op == ReduceOp::kMax) {
    return hn::IfThenElse(hn::Or(hn::Gt(a, b), hn::IsNaN(a)), a, b);
  } else {
    return hn::Add(a, b);
  }
}

template <typename D, typename V>
HWY_INLINE bool AllFinite(D d, V values) {
  return hn::AllTrue(d, hn::IsFinite(values));
}

// Averages the elements from `begin` on, for as long as four whole vectors fit
// below `count` and their sums are finite. Returns the first element not
// averaged. Four vectors share one check, so that it costs no time.
template <typename D, typename Inputs, typename Outputs>
HWY_INLINE size_t AverageFourAtATime(D d, const Inputs& inputs,
                                     const Outputs& outputs, size_t begin,
                                     size_t count) {
  using T = hn::TFromD<D>;
  const size_t lanes = hn::Lanes(d);
  const auto divisor = hn::Set(d, static_cast<T>(inputs.size()));
  size_t i = begin;
  for (; i + 4 * lanes <= count; i += 4 * lanes) {
    const T* from = static_cast<const T*>(inputs[0]) + i;
    auto v0 = hn::LoadU(d, from);
    auto v1 = hn::LoadU(d, from + lanes);
    auto v2 = hn::LoadU(d, from + 2 * lanes);
    auto v3 = hn::LoadU(d, from + 3 * lanes);
    for (size_t k = 1; k < inputs.size(); ++k) {
      from = static_cast<const T*>(inputs[k]) + i;
      v0 = hn::Add(v0, hn::LoadU(d, from));
      v1 = hn::Add(v1, hn::LoadU(d, from + lanes));
      v2 = hn::Add(v2, hn::LoadU(d, from + 2 * lanes));
      v3 = hn::Add(v3, hn::LoadU(d, from + 3 * lanes));
    }
    if (!AllFinite(d, hn::Add(hn::Add(v0, v1), hn::Add(v2, v3)))) break;
    v0 = hn::Div(v0, divisor);
    v1 = hn::Div(v1, divisor);
    v2 = hn::Div(v2, divisor);
    v3 = hn::Div(v3, divisor);
    for (void* output : outputs) {
      T* const to = static_cast<T*>(output) + i;
      hn::StoreU(v0, d, to);
      hn::StoreU(v1, d, to + lanes);
      hn::StoreU(v2, d, to + 2 * lanes);
      hn::StoreU(v3, d, to + 3 * lanes);
    }
  }
  return i;
}

// Reduces the elements from `begin` on, for as long as a whole vector of the
// Highway tag `d` fits below `count`. An average also stops at a sum that is
// not finite. Returns the first element not reduced.
template <ReduceOp op, typename D, typename Inputs, typename Outputs>
HWY_INLINE size_t ReduceVectors(D d, const Inputs& inputs,
                                const Outputs& outputs, size_t begin,
                                size_t count) {
  using T = hn::TFromD<D>;
  const auto divisor = hn::Set(d, static_cast<T>(inputs.size()));
  size_t i = begin;
  if constexpr (op == ReduceOp::kAverage) {
    i = AverageFourAtATime(d, inputs, outputs, begin, count);
  }
  for (; i + hn::Lanes(d) <= count; i += hn::Lanes(d)) {
    auto result = hn::LoadU(d, static_cast<const T*>(inputs[0]) + i);
    for (size_t k = 1; k < inputs.size(); ++k) {
      result = CombineVectors<op>(
          result, hn::LoadU(d, static_cast<const T*>(inputs[k]) + i));
    }
    if constexpr (op == ReduceOp::kAverage) {
      if (!AllFinite(d, result)) break;
      result = hn::Div(result, divisor);
    }
    for (void* output : outputs) {
      hn::StoreU(result, d, static_cast<T*>(output) + i);
    }
  }
  return i;
}

// Reduces arrays of float or double from element `begin` on: in whole vectors
// first, and then the remainder one lane at a time. Returns the first element
// not reduced, which is `count` unless an average has stopped.
template <ReduceOp op, typename T>
HWY_INLINE size_t ReduceFloats(absl::Span<const void* const> inputs,
                               absl::Span<void* const> outputs, size_t begin,
                               size_t count) {
  const hn::ScalableTag<T> full_vector;
  size_t done = 0;
  // Two inputs are given to ReduceVectors as arrays of fixed size, so that the
  // pointers stay in registers and the inner loops unroll.
  if (inputs.size() == 2 && (outputs.size() == 1 || outputs.size() == 2)) {
    const std::array two_inputs = {inputs[0], inputs[1]};
    done = outputs.size() == 1
               ? ReduceVectors<op>(full_vector, two_inputs,
                                   std::array{outputs[0]}, begin, count)
               : ReduceVectors<op>(full_vector, two_inputs,
                                   std::array{outputs[0], outputs[1]}, begin,
                                   count);
  } else {
    done = ReduceVectors<op>(full_vector, inputs, outputs, begin, count);
  }
  return ReduceVectors<op>(hn::CappedTag<T, 1>(), inputs, outputs, done, count);
}

// Rounds floats as BFloat16::FromFloat does. Each result is in the upper half
// of its 32-bit lane, and the lower half is garbage.
template <bool kMayBeNan, typename V>
HWY_INLINE auto RoundToBFloat16(V value) {
  const hn::ScalableTag<uint32_t> words;
  const auto word = hn::BitCast(words, value);
  const auto odd = hn::And(hn::ShiftRight<16>(word), hn::Set(words, 1));
  const auto rounded = hn::Add(word, hn::Add(odd, hn::Set(words, 0x7FFF)));
  if constexpr (!kMayBeNan) return rounded;
  return hn::IfThenElse(hn::RebindMask(words, hn::IsNaN(value)),
                        hn::Or(word, hn::Set(words, 0x00400000)), rounded);
}

// Reduces bfloat16 elements in whole vectors, from `begin` on, and returns the
// first element not reduced. An average stops at a sum that is not finite. Each
// 32-bit lane holds two elements, and a mask or a shift turns either into a
// float, so nothing is shuffled or stored on the way.
template <ReduceOp op>
size_t ReduceBFloat16Pairs(absl::Span<const void* const> inputs,
                           absl::Span<void* const> outputs, size_t begin,
                           size_t count) {
  constexpr bool kMayBeNan = op != ReduceOp::kAverage;
  const hn::ScalableTag<uint16_t> halves;
  const hn::ScalableTag<uint32_t> words;
  const hn::ScalableTag<float> floats;
  const auto upper = hn::Set(words, 0xFFFF0000);
  const auto divisor = hn::Set(floats, static_cast<float>(inputs.size()));
  size_t i = begin;
  for (; i + hn::Lanes(halves) <= count; i += hn::Lanes(halves)) {
    auto high = hn::Zero(floats);
    auto low = high;
    for (size_t k = 0; k < inputs.size(); ++k) {
      const auto pair = hn::BitCast(
          words,
          hn::LoadU(halves, static_cast<const uint16_t*>(inputs[k]) + i));
      const auto first = hn::BitCast(floats, hn::And(pair, upper));
      const auto second = hn::BitCast(floats, hn::ShiftLeft<16>(pair));
      high = k == 0 ? first : CombineVectors<op>(high, first);
      low = k == 0 ? second : CombineVectors<op>(low, second);
    }
    if constexpr (op == ReduceOp::kAverage) {
      if (!AllFinite(floats, hn::Add(high, low))) break;
      high = hn::Div(high, divisor);
      low = hn::Div(low, divisor);
    }
    const auto pair =
        hn::Or(hn::And(RoundToBFloat16<kMayBeNan>(high), upper),
               hn::ShiftRight<16>(RoundToBFloat16<kMayBeNan>(low)));
    for (void* output : outputs) {
      hn::StoreU(hn::BitCast(halves, pair), halves,
                 static_cast<uint16_t*>(output) + i);
    }
  }
  return i;
}

// Applies `op`, which is not an average, to two elements.
template <ReduceOp op, typename T>
HWY_INLINE T CombineScalars(T a, T b) {
  // Integers are computed in an unsigned type at least as wide as int, so that
  // overflow wraps.
  using Wrapping = std::conditional_t<
      std::is_floating_point_v<T>, T,
      std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>>;
  // NOLINTBEGIN(misc-redundant-expression,bugprone-signed-char-misuse): a != a
  // finds NaN.
  if constexpr (op == ReduceOp::kMin) {
    return a < b || a != a ? a : b;
  } else if constexpr (op == ReduceOp::kMax) {
    return a > b || a != a ? a : b;
  } else if constexpr (op == ReduceOp::kProduct) {
    return static_cast<T>(static_cast<Wrapping>(a) * static_cast<Wrapping>(b));
  } else if constexpr (op == ReduceOp::kBitAnd) {
    return a & b;
  } else if constexpr (op == ReduceOp::kBitOr) {
    return a | b;
  } else if constexpr (op == ReduceOp::kBitXor) {
    return a ^ b;
  } else {
    return static_cast<T>(static_cast<Wrapping>(a) + static_cast<Wrapping>(b));
  }
  // NOLINTEND(misc-redundant-expression,bugprone-signed-char-misuse)
}

// Reduces the elements [first, count) with plain loops, a block of them at a
// time through buffers on the stack. This serves integers and half-precision
// types, for which Highway lacks some operations or rounds differently. The
// compiler vectorises the loops for each instruction set.
template <ReduceOp op, typename T>
void ReduceBlocks(absl::Span<const void* const> inputs,
                  absl::Span<void* const> outputs, size_t first, size_t count) {
  HWY_ALIGN std::array<Arithmetic<T>, kBlock> totals;
  HWY_ALIGN std::array<T, kBlock> results;
  for (size_t begin = first; begin < count; begin += kBlock) {
    const size_t length = std::min(kBlock, count - begin);
    for (size_t k = 0; k < inputs.size(); ++k) {
      const T* input = static_cast<const T*>(inputs[k]) + begin;
      for (size_t i = 0; i < length; ++i) {
        const auto value = ValueOf<Arithmetic<T>>(input[i]);
        totals[i] = k == 0 ? value : CombineScalars<op>(totals[i], value);
      }
    }
    for (size_t i = 0; i < length; ++i) {
      results[i] = ValueOf<T>(totals[i]);
    }
    for (void* output : outputs) {
      std::memcpy(static_cast<T*>(output) + begin, results.data(),
                  length * sizeof(T));
    }
  }
}

// Sets `sums` to the sums of the `length` elements from `begin` on. Each input
// is first multiplied by `scale`.
template <typename T, typename Sum>
HWY_INLINE void SumBlock(absl::Span<const void* const> inputs, size_t begin,
                         size_t length, Sum scale, Sum* sums) {
  for (size_t k = 0; k < inputs.size(); ++k) {
    const T* input = static_cast<const T*>(inputs[k]) + begin;
    for (size_t i = 0; i < length; ++i) {
      const Sum value = scale * ValueOf<Arithmetic<T>>(input[i]);
      sums[i] = k == 0 ? value : sums[i] + value;
    }
  }
}

// Sets `results` to the averages of `length` integers, from `begin` on. It sums
// them in a type that is too wide to overflow.
template <typename T>
HWY_INLINE void AverageIntegers(absl::Span<const void* const> inputs,
                                size_t begin, size_t length, T* results) {
  using Sum = std::conditional_t<sizeof(T) == 8, __int128, int64_t>;
  HWY_ALIGN std::array<Sum, kBlock> sums;
  SumBlock<T>(inputs, begin, length, Sum{1}, sums.data());
  const auto divisor = static_cast<int64_t>(inputs.size());
  for (size_t i = 0; i < length; ++i) {
    // A division of 128 bits is slow, so avoid it where 64 will do.
    const auto narrow = static_cast<int64_t>(sums[i]);
    results[i] = static_cast<T>(narrow == sums[i] ? narrow / divisor
                                                  : sums[i] / divisor);
  }
}

// Sets `results` to the averages of `length` floating-point elements, from
// `begin` on. Where a sum is not finite, it sums again with the inputs scaled
// down by a power of two. Scaling all elements would lose the smallest ones.
template <typename T>
HWY_INLINE void AverageFloats(absl::Span<const void* const> inputs,
                              size_t begin, size_t length, T* results) {
  using Sum = Arithmetic<T>;
  const auto divisor = static_cast<Sum>(inputs.size());
  HWY_ALIGN std::array<Sum, kBlock> sums;
  SumBlock<T>(inputs, begin, length, Sum{1}, sums.data());
  // Not a bool, with which the loop would not vectorise.
  int not_finite = 0;
  for (size_t i = 0; i < length; ++i) {
    results[i] = ValueOf<T>(sums[i] / divisor);
    not_finite |= std::isfinite(sums[i]) ? 0 : 1;
  }
  // No sum of float16 overflows a float.
  if (std::is_same_v<T, Float16> || not_finite == 0) return;

  const Sum scale = 1 / static_cast<Sum>(std::bit_ceil(inputs.size()));
  HWY_ALIGN std::array<Sum, kBlock> scaled_sums;
  SumBlock<T>(inputs, begin, length, scale, scaled_sums.data());
  for (size_t i = 0; i < length; ++i) {
    const T rescued = ValueOf<T>(scaled_sums[i] / (scale * divisor));
    results[i] = std::isfinite(sums[i]) ? results[i] : rescued;
  }
}

// Averages one block of the elements [begin, count), whatever their values.
// Returns the first element not averaged.
template <typename T>
HWY_NOINLINE size_t AverageBlock(absl::Span<const void* const> inputs,
                                 absl::Span<void* const> outputs, size_t begin,
                                 size_t count) {
  const size_t length = std::min(kBlock, count - begin);
  HWY_ALIGN std::array<T, kBlock> results;
  if constexpr (std::is_integral_v<T>) {
    AverageIntegers(inputs, begin, length, results.data());
  } else {
    AverageFloats(inputs, begin, length, results.data());
  }
  for (void* output : outputs) {
    std::memcpy(static_cast<T*>(output) + begin, results.data(),
                length * sizeof(T));
  }
  return begin + length;
}

// Whether T is reduced by ReduceBFloat16Pairs, which needs real vectors.
template <typename T>
constexpr bool kIsReducedInPairs =
    std::is_same_v<T, BFloat16> && HWY_TARGET != HWY_SCALAR;

// Averages with the vector loop for T, if there is one, and with AverageBlock
// wherever that loop stops.
template <typename T>
void Average(absl::Span<const void* const> inputs,
             absl::Span<void* const> outputs, size_t count) {
  for (size_t done = 0; done < count;) {
    if constexpr (std::is_floating_point_v<T>) {
      done = ReduceFloats<ReduceOp::kAverage, T>(inputs, outputs, done, count);
    } else if constexpr (kIsReducedInPairs<T>) {
      done =
          ReduceBFloat16Pairs<ReduceOp::kAverage>(inputs, outputs, done, count);
    }
    if (done < count) done = AverageBlock<T>(inputs, outputs, done, count);
  }
}

// Implements Reduce for one reduction and element type, by choosing the loop
// that suits them.
template <ReduceOp op, typename T>
void ReduceAs(absl::Span<const void* const> inputs,
              absl::Span<void* const> outputs, size_t count) {
  if constexpr (!IsDefinedFor(op, DTypeOf<T>())) {
    return;
  } else if constexpr (op == ReduceOp::kAverage) {
    Average<T>(inputs, outputs, count);
  } else if constexpr (std::is_floating_point_v<T>) {
    ReduceFloats<op, T>(inputs, outputs, 0, count);
  } else if constexpr (std::is_same_v<T, bool>) {
    // A bool is a byte that is 0 or 1, and its sum ("or") is the maximum.
    ReduceAs<op == ReduceOp::kSum ? ReduceOp::kMax : op, uint8_t>(
        inputs, outputs, count);
  } else if constexpr (std::is_signed_v<T> && op != ReduceOp::kMin &&
                       op != ReduceOp::kMax) {
    // The bits do not depend on the sign, so one copy of the code serves both.
    ReduceAs<op, std::make_unsigned_t<T>>(inputs, outputs, count);
  } else if constexpr (kIsReducedInPairs<T>) {
    ReduceBlocks<op, T>(inputs, outputs,
                        ReduceBFloat16Pairs<op>(inputs, outputs, 0, count),
                        count);
  } else {
    ReduceBlocks<op, T>(inputs, outputs, 0, count);
  }
}

using Kernel = void (*)(absl::Span<const void* const>, absl::Span<void* const>,
                        size_t);

// The kernels for elements of type T, in the order of ReduceOp.
template <typename T>
constexpr std::array<Kernel, 8> kKernels = {
    ReduceAs<ReduceOp::kSum, T>,     ReduceAs<ReduceOp::kAverage, T>,
    ReduceAs<ReduceOp::kProduct, T>, ReduceAs<ReduceOp::kMin, T>,
    ReduceAs<ReduceOp::kMax, T>,     ReduceAs<ReduceOp::kBitAnd, T>,
    ReduceAs<ReduceOp::kBitOr, T>,   ReduceAs<ReduceOp::kBitXor, T>};

// Returns this instruction set's kernel for `dtype` and `op`.
Kernel FindKernel(DType dtype, ReduceOp op) {
  return VisitDType(dtype, [op]<typename T>(std::type_identity<T>) {
    return kKernels<T>[static_cast<size_t>(op)];
  });
}

}  // namespace
}  // namespace tandem::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tandem::kernels {

HWY_EXPORT(FindKernel);

void Reduce(DType dtype, ReduceOp op, absl::Span<const void* const> inputs,
            absl::Span<void* const> outputs, size_t count) {
  HWY_DYNAMIC_DISPATCH(FindKernel)(dtype, op)(inputs, outputs, count);
}

}  // namespace tandem::kernels
#endif
