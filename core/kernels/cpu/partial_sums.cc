#include "tandem/core/kernels/cpu/partial_sums.h"

#include <limits>
#include <type_traits>
#include <utility>

namespace tandem::kernels {
namespace {

// The type of the arithmetic on elements of type T: float for the
// half-precision types, and otherwise T but no narrower than int.
template <typename T>
using Arithmetic =
    std::common_type_t<std::conditional_t<std::is_class_v<T>, float, T>, int>;

// Returns the elements of type T that `bytes` holds.
template <typename T, typename Byte>
absl::Span<T> ElementsIn(absl::Span<Byte> bytes) {
  return absl::MakeSpan(reinterpret_cast<T*>(bytes.data()),
                        bytes.size() / sizeof(T));
}

// Returns the lowest and the highest sum that T can safely hold. For a
// floating-point type it leaves half of the range for rounding errors.
template <typename T>
std::pair<Arithmetic<T>, Arithmetic<T>> RangeOfSums() {
  if constexpr (std::is_integral_v<T>) {
    return {std::numeric_limits<T>::min(), std::numeric_limits<T>::max()};
  } else if constexpr (std::is_same_v<T, double>) {
    return {-0x1p1023, 0x1p1023};
  } else if constexpr (std::is_same_v<T, Float16>) {
    return {-0x1p15F, 0x1p15F};
  } else {
    return {-0x1p127F, 0x1p127F};
  }
}

}  // namespace

bool SumMayOverflow(DType dtype, absl::Span<const std::byte> elements,
                    int terms) {
  return VisitDType(dtype, [=]<typename T>(std::type_identity<T>) {
    using Value = Arithmetic<T>;
    const Value lowest = RangeOfSums<T>().first / static_cast<Value>(terms);
    const Value highest = RangeOfSums<T>().second / static_cast<Value>(terms);
    // The loop vectorises only if it runs to the end, and keeps its answer in
    // the type that it compares.
    Value found = 0;
    for (const T element : ElementsIn<const T>(elements)) {
      const auto value = ValueOf<Value>(element);
      found = value < lowest || value > highest ? 1 : found;
    }
    return found != 0;
  });
}

void DivideSums(DType dtype, absl::Span<std::byte> sums, int terms) {
  VisitDType(dtype, [=]<typename T>(std::type_identity<T>) {
    const auto divisor = static_cast<Arithmetic<T>>(terms);
    for (T& sum : ElementsIn<T>(sums)) {
      sum = ValueOf<T>(ValueOf<Arithmetic<T>>(sum) / divisor);
    }
  });
}

}  // namespace tandem::kernels
