// Codecs, which serialise the arguments and results of calls. This file has
// them for numbers, enums, strings and tensors, and for vectors, maps, pairs,
// tuples and optionals of supported types.
//
// To send a struct of your own, give it a name and list its fields:
//
//   struct Point {
//     static constexpr char kRpcName[] = "point";
//     static auto Fields(auto& self) { return std::tie(self.x, self.y); }
//     double x, y;
//   };
//
// To send any other type that has a default constructor, specialise Codec with
//
//   static std::string Name();  // Caller and handler must agree on it.
//   static void Write(Writer&, const T&);  // Must write at least one value.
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

// Whether decoding a T runs only the library's code. Such a reply is decoded on
// the I/O thread; any other is handed to a callback thread.
template <typename T>
concept BuiltIn = Codec<T>::kIsBuiltIn;

// The base of the library's codecs. A container's codec lists the types of its
// `Elements`, and counts as built in only if they all do.
template <typename... Elements>
struct BuiltInCodec {
  static constexpr bool kIsBuiltIn = (BuiltIn<Elements> && ...);
};

// Returns the codec names of `Ts`, separated by commas.
template <typename... Ts>
std::string NamesOf() {
  std::string names;
  ((names += (names.empty() ? "" : ", ") + Codec<Ts>::Name()), ...);
  return names;
}

}  // namespace internal

template <>
struct Codec<void> : internal::BuiltInCodec<> {
  static std::string Name() { return "void"; }
};

template <>
struct Codec<bool> : internal::BuiltInCodec<> {
  static std::string Name() { return "bool"; }
  static void Write(Writer& out, bool value) {
    out.WritePlain<uint8_t>(value ? 1 : 0);
  }
  static void Read(Reader& in, bool& value) {
    value = in.ReadPlain<uint8_t>() != 0;
  }
};

// Sends an integer of any type as a sign and 64 bits, so the caller and the
// handler may use different integer types. Reading fails with OutOfRange if the
// value does not fit the reader's type.
template <std::integral T>
struct Codec<T> : internal::BuiltInCodec<> {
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

// Sends any floating-point type as a double.
template <std::floating_point T>
struct Codec<T> : internal::BuiltInCodec<> {
  static std::string Name() { return "real"; }
  static void Write(Writer& out, T value) { out.WritePlain<double>(value); }
  static void Read(Reader& in, T& value) {
    value = static_cast<T>(in.ReadPlain<double>());
  }
};

// Sends an enum as its underlying integer. All enum types share one name.
template <typename T>
  requires std::is_enum_v<T>
struct Codec<T> : internal::BuiltInCodec<> {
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

// Sends strings, string views and literals. The receiver gets a std::string.
template <std::convertible_to<std::string_view> T>
struct Codec<T> : internal::BuiltInCodec<> {
  static std::string Name() { return "string"; }
  static void Write(Writer& out, std::string_view text) { out.WriteText(text); }
  static void Read(Reader& in, std::string& text) { text = in.ReadText(); }
};

// Copies a tensor's elements during the call, after waiting for the work queued
// on its stream. The tensor arrives contiguous, on the CPU.
template <>
struct Codec<Tensor> : internal::BuiltInCodec<> {
  static std::string Name() { return "tensor"; }
  static void Write(Writer& out, const Tensor& tensor) {
    out.WriteTensor(tensor);
  }
  static void Read(Reader& in, Tensor& tensor) { tensor = in.ReadTensor(); }
};

template <typename T>
struct Codec<std::optional<T>> : internal::BuiltInCodec<T> {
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
struct Codec<std::vector<T>> : internal::BuiltInCodec<T> {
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
struct Codec<std::map<K, V>> : internal::BuiltInCodec<K, V> {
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

// Write and Read accept anything that std::apply does, so pairs and the fields
// of structs use them too.
template <typename... Ts>
struct Codec<std::tuple<Ts...>> : internal::BuiltInCodec<Ts...> {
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

// Sends a struct that lists its fields, as at the top of this file. Its name is
// kRpcName followed by the names of the fields' types.
template <typename T>
  requires requires(T& value) { T::Fields(value); }
struct Codec<T> {
  static std::string Name() {
    // Stops the recursion for a struct that contains itself.
    static thread_local bool is_naming = false;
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
