// GoogleMock matchers for Status and StatusOr, which older Abseils lack.

#ifndef TANDEM_TESTS_HARNESS_MATCHERS_H_
#define TANDEM_TESTS_HARNESS_MATCHERS_H_

#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tandem/core/status.h"

#ifndef EXPECT_OK
#define EXPECT_OK(expression) EXPECT_THAT(expression, ::tandem::test::IsOk())
#define ASSERT_OK(expression) ASSERT_THAT(expression, ::tandem::test::IsOk())
#endif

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

inline absl::Status StatusOf(const absl::Status& status) { return status; }
template <typename T>
absl::Status StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

MATCHER(IsOk, "") {
  *result_listener << "whose status is " << StatusOf(arg);
  return arg.ok();
}

MATCHER_P(IsOkAndHolds, value_matcher, "") {
  if (!arg.ok()) {
    *result_listener << "whose status is " << arg.status();
    return false;
  }
  *result_listener << "which holds " << ::testing::PrintToString(*arg) << " ";
  return ::testing::ExplainMatchResult(value_matcher, *arg, result_listener);
}

// Matches an error with that code, whose message contains a match of the
// extended regular expression.
MATCHER_P2(FailsWith, code, pattern, "") {
  *result_listener << "whose status is " << StatusOf(arg);
  return StatusOf(arg).code() == code &&
         ::testing::Value(std::string(StatusOf(arg).message()),
                          ::testing::ContainsRegex(pattern));
}

}  // namespace tandem::test

#endif  // TANDEM_TESTS_HARNESS_MATCHERS_H_
