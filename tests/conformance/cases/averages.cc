// Conformance cases for averages at both ends of each type's range. An average
// that fits its type must be right, even if the sum of the inputs does not fit.

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <limits>
#include <tuple>

#include "tandem/tests/conformance/suite.h"

namespace tandem::test {
namespace {

// Holds any element of any type exactly.
using Exact = long double;  // NOLINT(google-runtime-float)

// The inputs and the result for one element of an average.
struct AverageCase {
  Exact others;  // The input of every rank but the last.
  Exact last;    // The input of the last rank.
  Exact average;
  // Whether the case is lost by dividing each input before they are summed.
  bool needs_whole_inputs = false;
};

// The cases that share one tensor, and the relative error that they may have.
struct AverageCases {
  std::vector<AverageCase> cases;
  Exact tolerance = 0;
};

// Returns the cases of a floating-point type that has `digits` significant
// bits, and whose largest power of two is 2^`max_exponent`: first those with
// large inputs, and then those with small ones.
std::vector<AverageCases> FloatCases(int digits, int max_exponent, int ranks) {
  const Exact inf = std::numeric_limits<Exact>::infinity();
  const Exact nan = std::numeric_limits<Exact>::quiet_NaN();
  const Exact n = ranks;
  const Exact epsilon = std::ldexp(Exact{1}, 1 - digits);
  const Exact power = std::ldexp(Exact{1}, max_exponent);
  const Exact big = 1.25 * power;  // About 2e38, in float32.
  const Exact max = (2 - epsilon) * power;
  const Exact min_normal = 2 / power;
  const Exact tiny = min_normal * epsilon;
  return {{{{big, big, big},
            {-big, -big, -big},
            {max, max, max, true},
            {power, -power, power * (n - 2) / n},
            {big, -inf, -inf},
            {inf, -inf, nan},
            {big, nan, nan},
            {tiny, tiny, tiny, true},
            {1, 1 + n, 2}},
           n * epsilon},
          {{{tiny, tiny, tiny, true},
            {-3 * tiny, -3 * tiny, -3 * tiny, true},
            {tiny, (1 + n) * tiny, 2 * tiny, true},
            {min_normal, min_normal, min_normal, true},
            {1, 1 + n, 2}},
           n * epsilon}};
}

// Returns the cases of an integer type, large and then small. The average is
// rounded towards zero.
std::vector<AverageCases> IntegerCases(Exact min, Exact max, int ranks) {
  const Exact n = ranks;
  const Exact sign = min < 0 ? -1 : 1;
  return {{{{max, max, max},
            {min, min, min},
            {max, max - 1, max - 1},
            {min, min + 1, min < 0 ? min + 1 : 0},
            {max, max - n, max - 1}}},
          {{{3, 3 + n, 4}, {3, 2, 2}, {3 * sign, 2 * sign, 2 * sign}}}};
}

// Returns the lists of cases for `dtype`. Large and small inputs are in
// separate lists, since a backend may choose its algorithm by the magnitudes.
std::vector<AverageCases> CasesFor(DType dtype, int ranks) {
  if (dtype == DType::kFloat16) return FloatCases(11, 15, ranks);
  if (dtype == DType::kBFloat16) return FloatCases(8, 127, ranks);
  if (dtype == DType::kFloat32) return FloatCases(24, 127, ranks);
  if (dtype == DType::kFloat64) return FloatCases(53, 1023, ranks);
  const Exact values =
      std::ldexp(Exact{1}, static_cast<int>(8 * SizeOf(dtype)));
  return dtype >= DType::kUInt8
             ? IntegerCases(0, values - 1, ranks)
             : IntegerCases(-values / 2, values / 2 - 1, ranks);
}

// Returns the bytes of `value` as an element of `dtype`.
std::string ElementBytes(DType dtype, Exact value) {
  return VisitDType(dtype, [&]<typename T>(std::type_identity<T>) {
    const T element = ValueOf<T>(value);
    return std::string(reinterpret_cast<const char*>(&element), sizeof(T));
  });
}

// Returns the value of the element of `dtype` at `bytes`.
Exact ElementValue(DType dtype, const char* bytes) {
  return VisitDType(dtype, [&]<typename T>(std::type_identity<T>) {
    T element;
    std::memcpy(&element, bytes, sizeof(T));
    return ValueOf<Exact>(element);
  });
}

// Describes the first wrong element of `result`, which should hold the averages
// of `list` over and over. Returns an empty string if all are right.
std::string FindWrongAverage(DType dtype, const AverageCases& list,
                             const std::string& result) {
  for (size_t i = 0; i < result.size() / SizeOf(dtype); ++i) {
    const Exact wanted = list.cases[i % list.cases.size()].average;
    const Exact got = ElementValue(dtype, &result[i * SizeOf(dtype)]);
    const bool is_right =
        std::isfinite(wanted)
            ? std::abs(got - wanted) <= list.tolerance * std::abs(wanted)
            : got == wanted || (std::isnan(got) && std::isnan(wanted));
    if (!is_right) {
      return absl::StrFormat("element %d is %g, not %g", i, got, wanted);
    }
  }
  return "";
}

// One way to call for an average.
struct AverageCall {
  c10d::OpKind kind;
  // The least size of the result. Backends change their algorithm at 8 KiB.
  size_t bytes;
  bool is_pooled = false;
};

// Averages a tensor that repeats the inputs of `list`, and returns the bytes of
// this rank's result. They are empty if it gets none.
absl::StatusOr<std::string> AverageOnce(const Player& player, DType dtype,
                                        const AverageCases& list,
                                        const AverageCall& call) {
  const int last = player.size() - 1;
  std::string period;
  for (const AverageCase& each : list.cases) {
    period +=
        ElementBytes(dtype, player.index() == last ? each.last : each.others);
  }
  std::string part;
  while (part.size() < call.bytes) part += period;
  const auto count = static_cast<int64_t>(part.size() / SizeOf(dtype));
  const int parts = call.kind == c10d::OpKind::kReduceScatter ? last + 1 : 1;
  std::string whole;
  for (int i = 0; i < parts; ++i) whole += part;

  TANDEM_ASSIGN_OR_RETURN(
      const Tensor input,
      Tensor::Empty(
          {parts * count}, dtype,
          call.is_pooled ? player.group.allocator() : player.allocator));
  Overwrite(input, whole);
  const ReduceOp op = ReduceOp::kAverage;
  if (call.kind == c10d::OpKind::kAllReduce) {
    TANDEM_RETURN_IF_ERROR(player.group.AllReduce(input, op).Wait());
    return BytesIn(input);
  }
  if (call.kind == c10d::OpKind::kReduce) {
    TANDEM_RETURN_IF_ERROR(player.group.Reduce(input, last, op).Wait());
    return player.index() == last ? BytesIn(input) : "";
  }
  TANDEM_ASSIGN_OR_RETURN(const Tensor output,
                          Tensor::Empty({count}, dtype, player.allocator));
  TANDEM_RETURN_IF_ERROR(player.group.ReduceScatter(input, output, op).Wait());
  return BytesIn(output);
}

// Runs the cases through every collective that reduces. Returns
// descriptions of the wrong results, and a hash of each allreduce's result.
absl::StatusOr<std::tuple<std::vector<std::string>, std::vector<size_t>>>
AverageExtremes(const Player& player) {
  constexpr AverageCall kCalls[] = {{c10d::OpKind::kAllReduce, 1},
                                    {c10d::OpKind::kAllReduce, 9000},
                                    {c10d::OpKind::kAllReduce, 9000, true},
                                    {c10d::OpKind::kReduce, 9000},
                                    {c10d::OpKind::kReduceScatter, 300},
                                    {c10d::OpKind::kReduceScatter, 9000}};
  std::vector<std::string> errors;
  std::vector<size_t> hashes;
  // results.cc averages random values from the whole range of every integer
  // type, so three of those types are enough here.
  for (const DType dtype :
       {DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat64,
        DType::kInt8, DType::kInt64, DType::kUInt64}) {
    for (AverageCases& list : CasesFor(dtype, player.size())) {
      if (player.backend.divides_before_summing) {
        std::erase_if(list.cases,
                      std::mem_fn(&AverageCase::needs_whole_inputs));
      }
      for (const AverageCall& call : kCalls) {
        if (player.backend.lacks({call.kind, dtype, ReduceOp::kAverage})) {
          continue;
        }
        TANDEM_ASSIGN_OR_RETURN(const std::string result,
                                AverageOnce(player, dtype, list, call));
        if (call.kind == c10d::OpKind::kAllReduce) {
          hashes.push_back(std::hash<std::string>()(result));
        }
        const std::string error = FindWrongAverage(dtype, list, result);
        if (error.empty()) continue;
        errors.push_back(absl::StrFormat("%s of %d bytes of %s: %s",
                                         NameOf(call.kind), result.size(),
                                         NameOf(dtype), error));
      }
    }
  }
  return std::tuple(errors, hashes);
}

TEST_P(BackendTest, AnAverageIsRightAtBothEndsOfTheRange) {
  for (const int ranks : {2, 3}) {
    const auto outcomes = Play<AverageExtremes>(ranks);
    ASSERT_OK(outcomes[0].status());
    EXPECT_THAT(outcomes,
                ::testing::Each(IsOkAndHolds(::testing::FieldsAre(
                    ::testing::IsEmpty(), std::get<1>(*outcomes[0])))))
        << ranks << " ranks";
  }
}

}  // namespace
}  // namespace tandem::test
