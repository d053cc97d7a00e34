// Serialises the arguments that a test gives its ranks, and the results that
// they return. ranks.h uses it; tests need only know which types can cross:
// trivially copyable values other than pointers, std::string, std::vector,
// std::tuple, absl::Status and absl::StatusOr, nested in any way.
//
// Both ends run the same executable, so plain values travel as their bytes, and
// nothing is validated.

#ifndef TANDEM_TESTS_HARNESS_CODEC_H_
#define TANDEM_TESTS_HARNESS_CODEC_H_

#include <cstring>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tandem/c10d/fault.h"

namespace tandem::test::internal {

// Converts a T to bytes and back. Encode appends a value to `out`, and Decode
// removes one from the front of `in`. This primary template copies the bytes of
// the value; the specialisations below handle the other types.
template <typename T>
struct Codec {
  static_assert(std::is_trivially_copyable_v<T> && !std::is_pointer_v<T>,
                "only plain values, strings, vectors, tuples and statuses can "
                "cross between processes");

  static void Encode(const T& value, std::string& out) {
    out.append(reinterpret_cast<const char*>(&value), sizeof(T));
  }
  static T Decode(std::string_view& in) {
    T value = {};
    in.remove_prefix(in.copy(reinterpret_cast<char*>(&value), sizeof(T)));
    return value;
  }
};

// Encodes a string or a vector as its length, followed by its elements.
template <typename Sequence>
struct SequenceCodec {
  using Element = typename Sequence::value_type;

  static void Encode(const Sequence& values, std::string& out) {
    Codec<size_t>::Encode(values.size(), out);
    for (const Element& value : values) Codec<Element>::Encode(value, out);
  }
  static Sequence Decode(std::string_view& in) {
    Sequence values;
    for (size_t count = Codec<size_t>::Decode(in); count > 0; --count) {
      values.push_back(Codec<Element>::Decode(in));
    }
    return values;
  }
};
template <>
struct Codec<std::string> : SequenceCodec<std::string> {};
template <typename T>
struct Codec<std::vector<T>> : SequenceCodec<std::vector<T>> {};

template <typename... T>
struct Codec<std::tuple<T...>> {
  static void Encode(const std::tuple<T...>& values, std::string& out) {
    std::apply([&](const T&... value) { (Codec<T>::Encode(value, out), ...); },
               values);
  }
  // The braces guarantee that the elements are decoded from left to right.
  static std::tuple<T...> Decode([[maybe_unused]] std::string_view& in) {
    return std::tuple<T...>{Codec<T>::Decode(in)...};
  }
};

// Encodes a Status as its code, its message and the ranks that it blames, so
// that c10d::RanksAtFault works in the parent. Other payloads are dropped.
template <>
struct Codec<absl::Status> {
  using Fields =
      Codec<std::tuple<absl::StatusCode, std::string, std::vector<int>>>;

  static void Encode(const absl::Status& status, std::string& out) {
    Fields::Encode({status.code(), std::string(status.message()),
                    c10d::RanksAtFault(status)},
                   out);
  }
  static absl::Status Decode(std::string_view& in) {
    const auto [code, message, ranks] = Fields::Decode(in);
    return c10d::Blame({code, message}, ranks);
  }
};

template <typename T>
struct Codec<absl::StatusOr<T>> {
  static void Encode(const absl::StatusOr<T>& result, std::string& out) {
    Codec<absl::Status>::Encode(result.status(), out);
    if (result.ok()) Codec<T>::Encode(*result, out);
  }
  static absl::StatusOr<T> Decode(std::string_view& in) {
    absl::Status status = Codec<absl::Status>::Decode(in);
    if (!status.ok()) return status;
    return Codec<T>::Decode(in);
  }
};

}  // namespace tandem::test::internal

#endif  // TANDEM_TESTS_HARNESS_CODEC_H_
