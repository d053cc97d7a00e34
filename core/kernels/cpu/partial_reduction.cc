#include "tandem/core/kernels/cpu/partial_reduction.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <type_traits>

#include "tandem/core/kernels/reduce.h"

namespace tandem::kernels {
namespace {

// The type of floating-point arithmetic on elements of type T.
template <typename T>
using Real = std::conditional_t<std::is_same_v<T, double>, double, float>;

// Each of the next four structs is one form of partial result for elements of
// type T. It makes a Partial from an element, combines two, and turns the last
// into an element.

template <typename T, ReduceOp kOp>
struct HalfInFloat {
  using Element = T;
  using Partial = float;
  float Widen(T element) const { return element.ToFloat(); }
  float Combine(float a, float b) const {
    return kOp == ReduceOp::kSum ? a + b : a * b;
  }
  T Narrow(float total) const { return T::FromFloat(total); }
};

template <typename T>
struct IntegerSum {
  using Element = T;
  using Partial = std::conditional_t<sizeof(T) == 8, __int128, int64_t>;
  Partial Widen(T element) const { return +element; }
  Partial Combine(Partial a, Partial b) const { return a + b; }
  T Narrow(Partial sum) const { return static_cast<T>(sum / terms); }

  int terms;
};

template <typename T>
struct PlainSum {
  using Element = T;
  using Partial = Real<T>;
  Partial Widen(T element) const { return ValueOf<Partial>(element); }
  Partial Combine(Partial a, Partial b) const { return a + b; }
  T Narrow(Partial sum) const { return ValueOf<T>(sum / terms); }

  Partial terms;
};

template <typename T>
struct WideSum {
  using Element = T;
  struct Partial {
    Real<T> plain;
    Real<T> scaled;
  };
  Partial Widen(T element) const {
    const auto value = ValueOf<Real<T>>(element);
    return {value, value * scale};
  }
  Partial Combine(Partial a, Partial b) const {
    return {a.plain + b.plain, a.scaled + b.scaled};
  }
  T Narrow(Partial sum) const {
    return ValueOf<T>(std::isfinite(sum.plain) ? sum.plain / terms
                                               : sum.scaled / (scale * terms));
  }

  Real<T> terms;
  Real<T> scale;  // A power of two that keeps any sum in range.
};

// Calls `visit` with the form of the partial results of `reduction`, unless
// they are just elements. Returns whether it did.
template <typename Visitor>
bool VisitForm(const StagedReduction& reduction, Visitor visit) {
  const ReduceOp op = reduction.op;
  return VisitDType(reduction.dtype, [&]<typename T>(std::type_identity<T>) {
    if (op != ReduceOp::kAverage) {
      if constexpr (std::is_class_v<T>) {
        if (op == ReduceOp::kSum) visit(HalfInFloat<T, ReduceOp::kSum>());
        if (op == ReduceOp::kProduct) {
          visit(HalfInFloat<T, ReduceOp::kProduct>());
        }
        return op == ReduceOp::kSum || op == ReduceOp::kProduct;
      }
      return false;
    }
    if constexpr (std::is_integral_v<T>) {
      visit(IntegerSum<T>{reduction.terms});
    } else if (const auto terms = static_cast<Real<T>>(reduction.terms);
               reduction.has_wide_sums &&
               MayNeedWideSums(reduction.dtype, op)) {
      const auto power = static_cast<Real<T>>(
          std::bit_ceil(static_cast<unsigned>(reduction.terms)));
      visit(WideSum<T>{terms, 1 / power});
    } else {
      visit(PlainSum<T>{terms});
    }
    return true;
  });
}

// Implements ReduceStage with plain loops, which the compiler vectorises, over
// a block of results on the stack.
template <typename Form>
void ReduceInForm(const Form form, ReductionStage stage,
                  absl::Span<const void* const> inputs,
                  absl::Span<std::byte> output) {
  using Element = Form::Element;
  using Partial = Form::Partial;
  constexpr size_t kBlock = 512;
  const size_t count =
      output.size() / (stage.gives_partial ? sizeof(Partial) : sizeof(Element));
  std::array<Partial, kBlock> totals;
  for (size_t begin = 0; begin < count; begin += kBlock) {
    const size_t length = std::min(kBlock, count - begin);
    for (size_t k = 0; k < inputs.size(); ++k) {
      const auto add = [&](auto value_at) {
        for (size_t i = 0; i < length; ++i) {
          const Partial value = value_at(begin + i);
          totals[i] = k == 0 ? value : form.Combine(totals[i], value);
        }
      };
      const auto* partials = static_cast<const Partial*>(inputs[k]);
      const auto* elements = static_cast<const Element*>(inputs[k]);
      if (stage.takes_partials) {
        add([partials](size_t i) { return partials[i]; });
      } else {
        add([form, elements](size_t i) { return form.Widen(elements[i]); });
      }
    }
    if (stage.gives_partial) {
      std::copy_n(totals.begin(), length,
                  reinterpret_cast<Partial*>(output.data()) + begin);
      continue;
    }
    Element* const results = reinterpret_cast<Element*>(output.data()) + begin;
    for (size_t i = 0; i < length; ++i) results[i] = form.Narrow(totals[i]);
  }
}

// Returns whether `bytes` holds an element of type T with a magnitude above
// `limit`.
template <typename T>
bool HasElementBeyond(absl::Span<const std::byte> bytes, Real<T> limit) {
  // The loop vectorises only if it runs to the end, and keeps its answer in the
  // type that it compares.
  Real<T> found = 0;
  for (const T element :
       absl::MakeSpan(reinterpret_cast<const T*>(bytes.data()),
                      bytes.size() / sizeof(T))) {
    found = std::abs(ValueOf<Real<T>>(element)) > limit ? 1 : found;
  }
  return found != 0;
}

}  // namespace

size_t SizeOfPartial(DType dtype, ReduceOp op, bool wide) {
  size_t size = SizeOf(dtype);
  VisitForm({dtype, op, 1, wide}, [&]<typename Form>(const Form&) {
    size = sizeof(typename Form::Partial);
  });
  return size;
}

// No sum of float16 overflows a float.
bool MayNeedWideSums(DType dtype, ReduceOp op) {
  return op == ReduceOp::kAverage &&
         (dtype == DType::kFloat32 || dtype == DType::kFloat64 ||
          dtype == DType::kBFloat16);
}

// The limits leave half of the range for rounding errors.
bool SumMayOverflow(DType dtype, absl::Span<const std::byte> elements,
                    int terms) {
  if (dtype == DType::kFloat64) {
    return HasElementBeyond<double>(elements, 0x1p1023 / terms);
  }
  const float limit = 0x1p127F / static_cast<float>(terms);
  return dtype == DType::kFloat32 ? HasElementBeyond<float>(elements, limit)
                                  : HasElementBeyond<BFloat16>(elements, limit);
}

void ReduceStage(const StagedReduction& reduction, ReductionStage stage,
                 absl::Span<const void* const> inputs,
                 absl::Span<std::byte> output) {
  const bool is_only_stage = !stage.takes_partials && !stage.gives_partial;
  if (is_only_stage || !VisitForm(reduction, [&](const auto& form) {
        ReduceInForm(form, stage, inputs, output);
      })) {
    Reduce(reduction.dtype, reduction.op, inputs, {output.data()},
           output.size() / SizeOf(reduction.dtype));
  }
}

}  // namespace tandem::kernels
