// The types that arguments and results may have: numbers, enums, strings,
// tensors, and vectors, maps, pairs, tuples and optionals of them.
//
// For a struct of your own, give it a name and list its fields:
//
//   struct Point {
//     static constexpr char kRpcName[] = "point";
//     static auto Fields(auto& self) { return std::tie(self.x, self.y); }
//     double x, y;
//   };
//
// For any other type that has a default constructor, specialise Codec with
//
//   static std::string Name();  // Caller and handler must agree on it.
//   static void Write(Writer&, const T&);  // At least one value.
//   static void Read(Reader&, T&);

#ifndef TANDEM_C10D_RPC_CODEC_H_
#define TANDEM_C10D_RPC_CODEC_H_

#include <concepts>
#include <cstdint>
#include <limits>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "tandem/c10d/rpc/message.h"  // IWYU pragma: export
#include "tandem/core/status.h"

namespace tandem::c10d::rpc {
namespace internal {

// Whether reading a T runs none of the user's code, so that any thread may.
template <typename T>
concept BuiltIn = Codec<T>::kIsBuiltIn;

// The base of the library's codecs, which are made of those of `Parts`.
template <typename... Parts>
struct MadeOf {
  static constexpr bool kIsBuiltIn = (BuiltIn<Parts> && ...);
};

template <typename... Ts>
std::string NamesOf() {
  std::string names;
  ((names += (names.empty() ? "" : ", ") + Codec<Ts>::Name()), ...);
  return names;
}

}  // namespace internal

template <>
struct Codec<void> : internal::MadeOf<> {
  static std::string Name() { return "void"; }
};

template <>
struct Codec<bool> : internal::MadeOf<> {
  static std::string Name() { return "bool"; }
  static void Write(Writer& out, bool value) {
    out.WritePlain<uint8_t>(value ? 1 : 0);
  }
  static void Read(Reader& in, bool& value) {
    value = in.ReadPlain<uint8_t>() != 0;
  }
};

// Any two integer types agree. A value that does not fit is an error.
template <std::integral T>
struct Codec<T> : internal::MadeOf<> {
  static std::string Name() { return "integer"; }
  static void Write(Writer& out, T value) {
    out.Write(std::cmp_less(+value, 0));
    out.WritePlain(static_cast<uint64_t>(+value));
  }
  static void Read(Reader& in, T& value) {
    bool is_negative = false;
    in.Read(is_negative);
    const auto bits = in.ReadPlain<uint64_t>();
    value = static_cast<T>(bits);
    if (static_cast<uint64_t>(+value) == bits &&
        std::cmp_less(+value, 0) == is_negative) {
      return;
    }
    in.Fail(absl::OutOfRangeError(
        absl::StrFormat("%s%d does not fit %s", is_negative ? "-" : "",
                        is_negative ? -bits : bits, NameOf(DTypeOf<T>()))));
  }
};

template <std::floating_point T>
struct Codec<T> : internal::MadeOf<> {
  static std::string Name() { return "real"; }
  static void Write(Writer& out, T value) { out.WritePlain<double>(value); }
  static void Read(Reader& in, T& value) {
    value = static_cast<T>(in.ReadPlain<double>());
  }
};

template <typename T>
  requires std::is_enum_v<T>
struct Codec<T> : internal::MadeOf<> {
  static std::string Name() { return "enum"; }
  static void Write(Writer& out, T value) {
    out.Write(static_cast<std::underlying_type_t<T>>(value));
  }
  static void Read(Reader& in, T& value) {
    std::underlying_type_t<T> number = {};
    in.Read(number);
    value = static_cast<T>(number);
  }
};

// Views and literals can be sent; what is received is a std::string.
template <std::convertible_to<std::string_view> T>
struct Codec<T> : internal::MadeOf<> {
  static std::string Name() { return "string"; }
  static void Write(Writer& out, std::string_view text) { out.WriteText(text); }
  static void Read(Reader& in, std::string& text) { text = in.ReadText(); }
};

// It is copied during the call, after its stream has passed, and arrives
// contiguous on the CPU.
template <>
struct Codec<Tensor> : internal::MadeOf<> {
  static std::string Name() { return "tensor"; }
  static void Write(Writer& out, const Tensor& tensor) {
    out.WriteTensor(tensor);
  }
  static void Read(Reader& in, Tensor& tensor) { tensor = in.ReadTensor(); }
};

template <typename T>
struct Codec<std::optional<T>> : internal::MadeOf<T> {
  static std::string Name() { return "optional<" + Codec<T>::Name() + ">"; }
  static void Write(Writer& out, const std::optional<T>& value) {
    out.Write(value.has_value());
    if (value) out.Write(*value);
  }
  static void Read(Reader& in, std::optional<T>& value) {
    value.reset();
    if (in.ReadPlain<uint8_t>() != 0) in.Read(value.emplace());
  }
};

template <typename T>
struct Codec<std::vector<T>> : internal::MadeOf<T> {
  static std::string Name() { return "vector<" + Codec<T>::Name() + ">"; }
  static void Write(Writer& out, const std::vector<T>& values) {
    out.WritePlain<uint64_t>(values.size());
    for (const T& value : values) out.Write(value);
  }
  static void Read(Reader& in, std::vector<T>& values) {
    values.clear();
    for (size_t left = in.ReadCount(); left > 0 && in.status().ok(); --left) {
      T value = {};
      in.Read(value);
      values.push_back(std::move(value));
    }
  }
};

template <typename K, typename V>
struct Codec<std::map<K, V>> : internal::MadeOf<K, V> {
  static std::string Name() { return "map<" + internal::NamesOf<K, V>() + ">"; }
  static void Write(Writer& out, const std::map<K, V>& entries) {
    out.WritePlain<uint64_t>(entries.size());
    for (const auto& [key, value] : entries) out.Write(key, value);
  }
  static void Read(Reader& in, std::map<K, V>& entries) {
    entries.clear();
    for (size_t left = in.ReadCount(); left > 0 && in.status().ok(); --left) {
      std::pair<K, V> entry;
      in.Read(entry);
      entries.insert(std::move(entry));
    }
  }
};

template <typename... Ts>
struct Codec<std::tuple<Ts...>> : internal::MadeOf<Ts...> {
  static std::string Name() { return "(" + internal::NamesOf<Ts...>() + ")"; }
  static void Write(Writer& out, const auto& tuple) {
    std::apply([&](const auto&... values) { out.Write(values...); }, tuple);
  }
  static void Read(Reader& in, auto& tuple) {
    std::apply([&](auto&... values) { in.Read(values...); }, tuple);
  }
};

template <typename A, typename B>
struct Codec<std::pair<A, B>> : Codec<std::tuple<A, B>> {};

template <typename T>
  requires requires(T& value) { T::Fields(value); }
struct Codec<T> {
  static std::string Name() {
    static thread_local bool is_naming = false;  // It may contain itself.
    if (std::exchange(is_naming, true)) return T::kRpcName;
    std::string name = std::apply(
        []<typename... Fields>(const Fields&...) {
          return T::kRpcName + Codec<std::tuple<Fields...>>::Name();
        },
        T::Fields(static_cast<const T&>(T())));
    is_naming = false;
    return name;
  }
  static void Write(Writer& out, const T& value) {
    Codec<std::tuple<>>::Write(out, T::Fields(value));
  }
  static void Read(Reader& in, T& value) {
    auto fields = T::Fields(value);
    Codec<std::tuple<>>::Read(in, fields);
  }
};

}  // namespace tandem::c10d::rpc

#endif  // TANDEM_C10D_RPC_CODEC_H_
