// Implements core/kernels/reduce.h. There is one kernel for each element type,
// reduction and instruction set, built from three loops: ReduceFloats for float
// and double, ReduceBFloat16Pairs for bfloat16, and ReduceBlocks for the rest.

#include "tandem/core/kernels/reduce.h"

#include <algorithm>
#include <array>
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

// Reduces the elements from `begin` on, for as long as a whole vector of the
// Highway tag `d` fits below `count`. Returns the first element not reduced.
template <ReduceOp op, typename D, typename Inputs, typename Outputs>
HWY_INLINE size_t ReduceVectors(D d, const Inputs& inputs,
                                const Outputs& outputs, size_t begin,
                                size_t count) {
  using T = hn::TFromD<D>;
  const auto divisor = hn::Set(d, static_cast<T>(inputs.size()));
  size_t i = begin;
  for (; i + hn::Lanes(d) <= count; i += hn::Lanes(d)) {
    auto result = hn::LoadU(d, static_cast<const T*>(inputs[0]) + i);
    for (size_t k = 1; k < inputs.size(); ++k) {
      result = CombineVectors<op>(
          result, hn::LoadU(d, static_cast<const T*>(inputs[k]) + i));
    }
    if constexpr (op == ReduceOp::kAverage) result = hn::Div(result, divisor);
    for (void* output : outputs) {
      hn::StoreU(result, d, static_cast<T*>(output) + i);
    }
  }
  return i;
}

// Reduces arrays of float or double: in whole vectors first, and then the
// remainder one lane at a time.
template <ReduceOp op, typename T>
void ReduceFloats(absl::Span<const void* const> inputs,
                  absl::Span<void* const> outputs, size_t count) {
  const hn::ScalableTag<T> full_vector;
  size_t done = 0;
  // Two inputs are given to ReduceVectors as arrays of fixed size, so that the
  // pointers stay in registers and the inner loops unroll.
  if (inputs.size() == 2 && (outputs.size() == 1 || outputs.size() == 2)) {
    const std::array two_inputs = {inputs[0], inputs[1]};
    done =
        outputs.size() == 1
            ? ReduceVectors<op>(full_vector, two_inputs, std::array{outputs[0]},
                                0, count)
            : ReduceVectors<op>(full_vector, two_inputs,
                                std::array{outputs[0], outputs[1]}, 0, count);
  } else {
    done = ReduceVectors<op>(full_vector, inputs, outputs, 0, count);
  }
  ReduceVectors<op>(hn::CappedTag<T, 1>(), inputs, outputs, done, count);
}

// Rounds floats as BFloat16::FromFloat does. Each result is in the upper half
// of its 32-bit lane, and the lower half is garbage.
template <typename V>
HWY_INLINE auto RoundToBFloat16(V value) {
  const hn::ScalableTag<uint32_t> words;
  const auto word = hn::BitCast(words, value);
  const auto odd = hn::And(hn::ShiftRight<16>(word), hn::Set(words, 1));
  return hn::IfThenElse(hn::RebindMask(words, hn::IsNaN(value)),
                        hn::Or(word, hn::Set(words, 0x00400000)),
                        hn::Add(word, hn::Add(odd, hn::Set(words, 0x7FFF))));
}

// Reduces as many bfloat16 elements as fill whole vectors, and returns how
// many. Each 32-bit lane holds two elements, and a mask or a shift turns either
// into a float, so nothing is shuffled or stored on the way.
template <ReduceOp op>
size_t ReduceBFloat16Pairs(absl::Span<const void* const> inputs,
                           absl::Span<void* const> outputs, size_t count) {
  const hn::ScalableTag<uint16_t> halves;
  const hn::ScalableTag<uint32_t> words;
  const hn::ScalableTag<float> floats;
  const auto upper = hn::Set(words, 0xFFFF0000);
  const auto divisor = hn::Set(floats, static_cast<float>(inputs.size()));
  size_t i = 0;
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
      high = hn::Div(high, divisor);
      low = hn::Div(low, divisor);
    }
    const auto pair = hn::Or(hn::And(RoundToBFloat16(high), upper),
                             hn::ShiftRight<16>(RoundToBFloat16(low)));
    for (void* output : outputs) {
      hn::StoreU(hn::BitCast(halves, pair), halves,
                 static_cast<uint16_t*>(output) + i);
    }
  }
  return i;
}

// Applies `op` to two elements. An average is summed here, and the caller
// divides.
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
  constexpr bool kIsHalf = std::is_class_v<T>;
  using Accumulator = std::conditional_t<kIsHalf, float, T>;
  using Divisor = std::conditional_t<
      kIsHalf, float,
      std::conditional_t<std::is_signed_v<T>, int64_t, uint64_t>>;
  constexpr size_t kBlock = 512;
  HWY_ALIGN std::array<Accumulator, kBlock> totals;
  HWY_ALIGN std::array<T, kBlock> results;
  for (size_t begin = first; begin < count; begin += kBlock) {
    const size_t length = std::min(kBlock, count - begin);
    for (size_t k = 0; k < inputs.size(); ++k) {
      const T* input = static_cast<const T*>(inputs[k]) + begin;
      for (size_t i = 0; i < length; ++i) {
        Accumulator value;
        if constexpr (kIsHalf) {
          value = input[i].ToFloat();
        } else {
          value = input[i];
        }
        totals[i] = k == 0 ? value : CombineScalars<op>(totals[i], value);
      }
    }
    for (size_t i = 0; i < length; ++i) {
      Accumulator total = totals[i];
      if constexpr (op == ReduceOp::kAverage) {
        total = static_cast<Accumulator>(total /
                                         static_cast<Divisor>(inputs.size()));
      }
      if constexpr (kIsHalf) {
        results[i] = T::FromFloat(total);
      } else {
        results[i] = total;
      }
    }
    for (void* output : outputs) {
      std::memcpy(static_cast<T*>(output) + begin, results.data(),
                  length * sizeof(T));
    }
  }
}

// Implements Reduce for one reduction and element type, by choosing the loop
// that suits them.
template <ReduceOp op, typename T>
void ReduceAs(absl::Span<const void* const> inputs,
              absl::Span<void* const> outputs, size_t count) {
  if constexpr (!IsDefinedFor(op, DTypeOf<T>())) {
    return;
  } else if constexpr (std::is_floating_point_v<T>) {
    ReduceFloats<op, T>(inputs, outputs, count);
  } else if constexpr (std::is_same_v<T, bool>) {
    // A bool is a byte that is 0 or 1, and its sum ("or") is the maximum.
    ReduceAs<op == ReduceOp::kSum ? ReduceOp::kMax : op, uint8_t>(
        inputs, outputs, count);
  } else if constexpr (std::is_signed_v<T> && op != ReduceOp::kMin &&
                       op != ReduceOp::kMax && op != ReduceOp::kAverage) {
    // The bits do not depend on the sign, so one copy of the code serves both.
    ReduceAs<op, std::make_unsigned_t<T>>(inputs, outputs, count);
  } else if constexpr (std::is_same_v<T, BFloat16> &&
                       HWY_TARGET != HWY_SCALAR) {
    ReduceBlocks<op, T>(inputs, outputs,
                        ReduceBFloat16Pairs<op>(inputs, outputs, count), count);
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
