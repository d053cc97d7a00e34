// GoogleMock matchers for absl::Status and absl::StatusOr, which older versions
// of Abseil lack:
//
//   EXPECT_OK(group.Barrier().Wait());
//   ASSERT_OK_AND_ASSIGN(const Tensor tensor, Tensor::Zeros({4}, dtype));
//   EXPECT_THAT(store->Add("key", 2), IsOkAndHolds(2));
//   EXPECT_THAT(status, FailsWith(StatusCode::kUnavailable, "rank 1 .* died"));

#ifndef TANDEM_TESTS_HARNESS_MATCHERS_H_
#define TANDEM_TESTS_HARNESS_MATCHERS_H_

#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tandem/core/status.h"

// EXPECT_OK and ASSERT_OK check that a Status or StatusOr is OK. Like
// ASSERT_OK_AND_ASSIGN, they yield to an earlier definition of the same name.
#ifndef EXPECT_OK
#define EXPECT_OK(expression) EXPECT_THAT(expression, ::tandem::test::IsOk())
#define ASSERT_OK(expression) ASSERT_THAT(expression, ::tandem::test::IsOk())
#endif

// Asserts that the StatusOr `expression` is OK, and moves its value to
// `target`, which may be a declaration.
#ifndef ASSERT_OK_AND_ASSIGN
#define ASSERT_OK_AND_ASSIGN(target, expression)                             \
  ASSERT_OK_AND_ASSIGN_IMPL(TANDEM_CONCAT(tandem_result_, __LINE__), target, \
                            expression)

// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define ASSERT_OK_AND_ASSIGN_IMPL(result, target, expression) \
  auto result = (expression);                                 \
  ASSERT_OK(result.status());                                 \
  target = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)
#endif

namespace tandem::test {

// Returns the status of a Status or a StatusOr, so that a matcher takes both.
inline absl::Status StatusOf(const absl::Status& status) { return status; }
template <typename T>
absl::Status StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

// Matches a Status or StatusOr that is OK.
MATCHER(IsOk, "") {
  *result_listener << "whose status is " << StatusOf(arg);
  return arg.ok();
}

// Matches a StatusOr that is OK, and whose value matches `value_matcher`.
MATCHER_P(IsOkAndHolds, value_matcher, "") {
  if (!arg.ok()) {
    *result_listener << "whose status is " << arg.status();
    return false;
  }
  *result_listener << "which holds " << ::testing::PrintToString(*arg) << " ";
  return ::testing::ExplainMatchResult(value_matcher, *arg, result_listener);
}

// Matches a Status or StatusOr with the error code `code`, whose message
// contains a match of `pattern`, a POSIX extended regular expression.
MATCHER_P2(FailsWith, code, pattern, "") {
  *result_listener << "whose status is " << StatusOf(arg);
  return StatusOf(arg).code() == code &&
         ::testing::Value(std::string(StatusOf(arg).message()),
                          ::testing::ContainsRegex(pattern));
}

}  // namespace tandem::test

#endif  // TANDEM_TESTS_HARNESS_MATCHERS_H_
