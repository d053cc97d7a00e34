#include "tandem/tests/conformance/reference.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <memory>
#include <type_traits>

#include "absl/strings/str_format.h"

namespace tandem::test {
namespace {

using c10d::OpKind;

// Whether T is a floating-point element type. The types that are classes are
// the 16-bit ones, Float16 and BFloat16.
template <typename T>
constexpr bool kIsFloat = std::is_floating_point_v<T> || std::is_class_v<T>;

template <typename T>
double ToDouble(T value) {
  if constexpr (std::is_class_v<T>) {
    return value.ToFloat();
  } else {
    return static_cast<double>(value);
  }
}

template <typename T>
T FromDouble(double value) {
  if constexpr (std::is_class_v<T>) {
    return T::FromFloat(static_cast<float>(value));
  } else {
    return static_cast<T>(value);
  }
}

// Returns element `index` of the input of `rank`, from a hash of the two. The
// values vary as much as their type allows while sums and products of up to
// five stay exact, so that a result does not depend on the order of reduction.
// Integer factors are odd, so that a product never wraps to zero.
template <typename T>
T ValueAt(int rank, int64_t index, ReduceOp op) {
  uint64_t bits = (uint64_t{1} + index * 64 + rank) * 0x9E3779B97F4A7C15;
  bits = (bits ^ (bits >> 31)) * 0xD6E8FEB86659FD93;
  bits ^= bits >> 32;
  if constexpr (std::is_same_v<T, bool>) {
    return bits % 2 == 0;
  } else if constexpr (kIsFloat<T>) {
    static constexpr auto kFactors =
        std::to_array<double>({-2, -1, -0.5, 0.5, 1, 2, 3});
    const int range = std::is_class_v<T> ? 51 : 3'000'000;
    return FromDouble<T>(op == ReduceOp::kProduct
                             ? kFactors[bits % kFactors.size()]
                             : static_cast<double>(bits % (2 * range + 1)) -
                                   range);
  } else {
    return static_cast<T>(op == ReduceOp::kProduct ? bits | 1 : bits);
  }
}

// Applies `op` to two elements. Integers wrap around. A floating-point average
// is summed here, and divided by ReduceAt.
template <typename T>
T Combine(ReduceOp op, T a, T b) {
  if constexpr (kIsFloat<T>) {
    const double x = ToDouble(a);
    const double y = ToDouble(b);
    return FromDouble<T>(op == ReduceOp::kMin       ? std::min(x, y)
                         : op == ReduceOp::kMax     ? std::max(x, y)
                         : op == ReduceOp::kProduct ? x * y
                                                    : x + y);
  } else {
    const auto x = static_cast<uint64_t>(+a);
    const auto y = static_cast<uint64_t>(+b);
    switch (op) {
      case ReduceOp::kMin:
        return std::min(a, b);
      case ReduceOp::kMax:
        return std::max(a, b);
      case ReduceOp::kBitAnd:
        return static_cast<T>(x & y);
      case ReduceOp::kBitOr:
        return static_cast<T>(x | y);
      case ReduceOp::kBitXor:
        return static_cast<T>(x ^ y);
      case ReduceOp::kProduct:
        return static_cast<T>(std::multiplies()(x, y));
      default:
        return static_cast<T>(x + y);
    }
  }
}

// Returns the reduction of element `index` over the inputs of all ranks.
template <typename T>
T ReduceAt(int ranks, int64_t index, ReduceOp op) {
  if constexpr (!kIsFloat<T>) {
    if (op == ReduceOp::kAverage) {
      __int128 sum = 0;
      for (int rank = 0; rank < ranks; ++rank) {
        sum += +ValueAt<T>(rank, index, op);
      }
      return static_cast<T>(sum / ranks);
    }
  }
  T total = ValueAt<T>(0, index, op);
  for (int rank = 1; rank < ranks; ++rank) {
    total = Combine(op, total, ValueAt<T>(rank, index, op));
  }
  return op == ReduceOp::kAverage ? FromDouble<T>(ToDouble(total) / ranks)
                                  : total;
}

// Appends to `bytes` the `count` elements from index `first` of the input of
// `rank`. If `rank` is nullopt, appends those of the reduction over all ranks.
void Append(const Scenario& scenario, std::optional<int> rank, int64_t first,
            int64_t count, std::string& bytes) {
  VisitDType(scenario.dtype, [&]<typename T>(std::type_identity<T>) {
    // For speed under sanitizers, this captures nothing and fills a typed
    // array: they would check each read of a capture, and each small memcpy.
    const auto fill = [](T* values, int64_t from, int64_t size, int source,
                         int ranks, ReduceOp op) {
      for (int64_t i = 0; i < size; ++i) {
        values[i] = source >= 0 ? ValueAt<T>(source, from + i, op)
                                : ReduceAt<T>(ranks, from + i, op);
      }
    };
    const auto values = std::make_unique_for_overwrite<T[]>(count);
    fill(values.get(), first, count, rank.value_or(-1), scenario.ranks,
         scenario.op);
    bytes.append(reinterpret_cast<char*>(values.get()), count * sizeof(T));
  });
}

// Returns whether the collective splits a rank's input into a part for each
// rank, instead of sending all of it to each receiver.
bool DividesInput(OpKind kind) {
  return kind == OpKind::kScatter || kind == OpKind::kReduceScatter ||
         kind == OpKind::kAllToAll;
}

}  // namespace

std::vector<Scenario> Scenario::AllForms(int ranks) {
  std::vector<Scenario> forms;
  for (const OpKind kind :
       {OpKind::kBroadcast, OpKind::kAllReduce, OpKind::kReduce,
        OpKind::kAllGather, OpKind::kGather, OpKind::kScatter,
        OpKind::kReduceScatter, OpKind::kAllToAll}) {
    forms.push_back(
        {kind, false, ranks, static_cast<int>(forms.size()) % ranks});
    if (!forms.back().has_one_tensor()) {
      forms.push_back({kind, true, ranks, ranks - 1});
    }
  }
  return forms;
}

// Uneven parts cycle through four sizes, so that they include empty parts, and
// small ones beside large ones.
int64_t Scenario::Count(int from, int to) const {
  if (!uneven) return count;
  const int turn = kind == OpKind::kAllToAll ? 2 * from + to
                   : DividesInput(kind)      ? to
                                             : from;
  return std::array{count + count / 3, count / 100, count,
                    int64_t{0}}[turn % 4];
}

int64_t Scenario::OffsetInInput(int from, int to) const {
  int64_t offset = 0;
  for (int peer = 0; peer < to && DividesInput(kind); ++peer) {
    offset += Count(from, peer);
  }
  return offset;
}

int64_t Scenario::OwnOffset(int rank) const {
  int64_t offset = 0;
  for (int peer = 0; peer < rank; ++peer) offset += Count(peer, peer);
  return offset;
}

std::string Scenario::Input(int rank) const {
  std::string bytes;
  if (kind == OpKind::kScatter && rank != root) return bytes;
  Append(*this, rank, 0,
         DividesInput(kind) ? OffsetInInput(rank, ranks) : Count(rank, rank),
         bytes);
  return bytes;
}

std::string Scenario::Expected(int rank) const {
  std::string bytes;
  if (kind == OpKind::kReduce && rank != root) return Input(rank);
  if (kind == OpKind::kGather && rank != root) return bytes;
  if (Reduces(kind)) {
    Append(*this, std::nullopt, OffsetInInput(0, rank), Count(0, rank), bytes);
    return bytes;
  }
  const bool from_root = kind == OpKind::kBroadcast || kind == OpKind::kScatter;
  for (int from = 0; from < ranks; ++from) {
    if (from_root && from != root) continue;
    Append(*this, from, OffsetInInput(from, rank), Count(from, rank), bytes);
  }
  return bytes;
}

std::string Scenario::Judge(int rank, std::string_view result) const {
  const std::string expected = Expected(rank);
  if (result == expected) return "";
  if (result.size() != expected.size()) return "the result has another size";
  return VisitDType(
      dtype, [&]<typename T>(std::type_identity<T>) -> std::string {
        // A backend may divide an average before it sums, which rounds each
        // term. No difference is below the tolerance of -1 for other results.
        const double tolerance = !kIsFloat<T> || op != ReduceOp::kAverage ? -1
                                 : sizeof(T) == 8                         ? 1e-8
                                                                          : 1;
        for (size_t offset = 0; offset < result.size(); offset += sizeof(T)) {
          if (result.substr(offset, sizeof(T)) ==
              expected.substr(offset, sizeof(T))) {
            continue;
          }
          // A wrong result may hold a byte that is not a valid bool.
          using Raw = std::conditional_t<std::is_same_v<T, bool>, uint8_t, T>;
          Raw got;
          Raw wanted;
          std::memcpy(&got, &result[offset], sizeof(T));
          std::memcpy(&wanted, &expected[offset], sizeof(T));
          if (std::abs(ToDouble(got) - ToDouble(wanted)) < tolerance) continue;
          return absl::StrFormat("element %d is %g, not %g", offset / sizeof(T),
                                 ToDouble(got), ToDouble(wanted));
        }
        return "";
      });
}

Future<> Scenario::Issue(const c10d::ProcessGroup& group, const Tensor& input,
                         const Tensor& output) const {
  std::vector<int64_t> parts(ranks);
  std::vector<int64_t> sent(ranks);
  std::vector<int64_t> received(ranks);
  for (int peer = 0; peer < ranks; ++peer) {
    parts[peer] = Count(peer, peer);
    sent[peer] = Count(group.rank(), peer);
    received[peer] = Count(peer, group.rank());
  }
  switch (kind) {
    case OpKind::kBroadcast:
      return group.Broadcast(input, root);
    case OpKind::kAllReduce:
      return group.AllReduce(input, op);
    case OpKind::kReduce:
      return group.Reduce(input, root, op);
    case OpKind::kAllGather:
      return uneven ? group.AllGather(input, output, parts)
                    : group.AllGather(input, output);
    case OpKind::kGather:
      return uneven ? group.Gather(input, output, root, parts)
                    : group.Gather(input, output, root);
    case OpKind::kScatter:
      return uneven ? group.Scatter(input, output, root, parts)
                    : group.Scatter(input, output, root);
    case OpKind::kReduceScatter:
      return uneven ? group.ReduceScatter(input, output, parts, op)
                    : group.ReduceScatter(input, output, op);
    default:
      return uneven ? group.AllToAll(input, output, sent, received)
                    : group.AllToAll(input, output);
  }
}

std::string Scenario::Describe() const {
  return absl::StrFormat("%s%s, %d %s, %s, root %d", uneven ? "uneven " : "",
                         NameOf(kind), count, NameOf(dtype), NameOf(op), root);
}

}  // namespace tandem::test
