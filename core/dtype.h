// The element types of tensors, and conversions between them and C++ types.

#ifndef TANDEM_CORE_DTYPE_H_
#define TANDEM_CORE_DTYPE_H_

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <type_traits>

namespace tandem {

// The type of a tensor's elements.
enum class DType {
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
  kUInt64,
  kBool
};

// An IEEE 754 half-precision number. FromFloat rounds to nearest, ties to even.
//
// Both conversions compute every case and then select one, instead of
// branching, so that loops over them vectorise.
struct Float16 {
  static constexpr Float16 FromFloat(float value) {
    const auto word = std::bit_cast<uint32_t>(value);
    const uint32_t magnitude = word & 0x7FFFFFFF;
    // Rebias the exponent from 127 to 15 and round away 13 bits.
    const uint32_t normal =
        (magnitude - (112U << 23) + 0xFFF + ((magnitude >> 13) & 1)) >> 13;
    // Floats just above 0.5 are 2^-24 apart, as subnormal halves are. Adding
    // 0.5 therefore does the rounding, and leaves the half in the lowest bits.
    const uint32_t subnormal =
        std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) -
        std::bit_cast<uint32_t>(0.5F);
    uint32_t half =
        magnitude < std::bit_cast<uint32_t>(0x1p-14F) ? subnormal : normal;
    // Values that are too large become infinity (0x7C00); NaN becomes 0x7E00.
    half = magnitude >= std::bit_cast<uint32_t>(0x1p16F) ? 0x7C00 : half;
    half = magnitude > 0x7F800000 ? 0x7E00 : half;
    return {static_cast<uint16_t>(half | ((word >> 16) & 0x8000))};
  }

  constexpr float ToFloat() const {
    const uint32_t magnitude = bits & 0x7FFFU;
    const auto subnormal = std::bit_cast<uint32_t>(
        static_cast<float>(static_cast<int32_t>(magnitude)) * 0x1p-24F);
    // Rebias the exponent from 15 to 127, or from 31 to 255 for infinity and
    // NaN.
    uint32_t word =
        (magnitude << 13) + ((magnitude >= 0x7C00 ? 224U : 112U) << 23);
    word = magnitude < 0x0400 ? subnormal : word;
    return std::bit_cast<float>(word | ((bits & 0x8000U) << 16));
  }

  uint16_t bits;
};

// A bfloat16 number: the upper 16 bits of a float. FromFloat rounds to nearest,
// ties to even.
struct BFloat16 {
  static constexpr BFloat16 FromFloat(float value) {
    const auto word = std::bit_cast<uint32_t>(value);
    const bool is_nan = (word & 0x7FFFFFFF) > 0x7F800000;
    // A NaN gets its quiet bit set, so that it is still a NaN once truncated.
    const uint32_t rounded =
        is_nan ? word | 0x00400000 : word + 0x7FFF + ((word >> 16) & 1);
    return {static_cast<uint16_t>(rounded >> 16)};
  }

  constexpr float ToFloat() const {
    return std::bit_cast<float>(uint32_t{bits} << 16);
  }

  uint16_t bits;
};

// Converts `value` to the element type To. This is a static_cast that also
// handles Float16 and BFloat16, by way of float.
template <typename To, typename From>
constexpr To ValueOf(From value) {
  if constexpr (!std::is_arithmetic_v<From>) {
    return ValueOf<To>(value.ToFloat());
  } else if constexpr (!std::is_arithmetic_v<To>) {
    return To::FromFloat(static_cast<float>(value));
  } else {
    return static_cast<To>(value);
  }
}

namespace internal {

struct DTypeInfo {
  std::string_view name;
  size_t size;
};

// The name and size in bytes of each DType, in the order of the enumerators.
inline constexpr std::array<DTypeInfo, 13> kDTypeInfo = {{
    {"float32", 4},
    {"float64", 8},
    {"float16", 2},
    {"bfloat16", 2},
    {"int8", 1},
    {"int16", 2},
    {"int32", 4},
    {"int64", 8},
    {"uint8", 1},
    {"uint16", 2},
    {"uint32", 4},
    {"uint64", 8},
    {"bool", 1},
}};

}  // namespace internal

// Returns whether `dtype` is one of the enumerators.
constexpr bool IsValid(DType dtype) {
  return static_cast<size_t>(dtype) < internal::kDTypeInfo.size();
}

// Returns a name such as "float32", or "invalid".
constexpr std::string_view NameOf(DType dtype) {
  return IsValid(dtype) ? internal::kDTypeInfo[static_cast<size_t>(dtype)].name
                        : "invalid";
}

// Returns the size of one element in bytes. Requires IsValid(dtype).
constexpr size_t SizeOf(DType dtype) {
  return internal::kDTypeInfo[static_cast<size_t>(dtype)].size;
}

constexpr bool IsFloatingPoint(DType dtype) {
  return dtype <= DType::kBFloat16;
}

// Returns the DType of the C++ type T.
template <typename T>
constexpr DType DTypeOf() {
  using U = std::remove_cv_t<T>;
  if constexpr (std::is_same_v<U, float>) {
    return DType::kFloat32;
  } else if constexpr (std::is_same_v<U, double>) {
    return DType::kFloat64;
  } else if constexpr (std::is_same_v<U, Float16>) {
    return DType::kFloat16;
  } else if constexpr (std::is_same_v<U, BFloat16>) {
    return DType::kBFloat16;
  } else if constexpr (std::is_same_v<U, bool>) {
    return DType::kBool;
  } else {
    static_assert(std::is_integral_v<U> && sizeof(U) <= 8,
                  "no DType stands for this type");
    // The integer enumerators of each sign are in order of doubling size.
    const DType narrowest = std::is_signed_v<U> ? DType::kInt8 : DType::kUInt8;
    return static_cast<DType>(static_cast<int>(narrowest) +
                              std::countr_zero(sizeof(U)));
  }
}

// Calls `visit(std::type_identity<T>())` with the C++ type of a valid `dtype`.
template <typename F>
constexpr auto VisitDType(DType dtype, F visit) {
  switch (dtype) {
    case DType::kFloat32:
      return visit(std::type_identity<float>());
    case DType::kFloat64:
      return visit(std::type_identity<double>());
    case DType::kFloat16:
      return visit(std::type_identity<Float16>());
    case DType::kBFloat16:
      return visit(std::type_identity<BFloat16>());
    case DType::kInt8:
      return visit(std::type_identity<int8_t>());
    case DType::kInt16:
      return visit(std::type_identity<int16_t>());
    case DType::kInt32:
      return visit(std::type_identity<int32_t>());
    case DType::kInt64:
      return visit(std::type_identity<int64_t>());
    case DType::kUInt8:
      return visit(std::type_identity<uint8_t>());
    case DType::kUInt16:
      return visit(std::type_identity<uint16_t>());
    case DType::kUInt32:
      return visit(std::type_identity<uint32_t>());
    case DType::kUInt64:
      return visit(std::type_identity<uint64_t>());
    case DType::kBool:
      break;
  }
  return visit(std::type_identity<bool>());
}

}  // namespace tandem

#endif  // TANDEM_CORE_DTYPE_H_
