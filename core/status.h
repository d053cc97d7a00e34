// Helpers for absl::Status, the one way in which Tandem reports errors.

#ifndef TANDEM_CORE_STATUS_H_
#define TANDEM_CORE_STATUS_H_

#include <cerrno>
#include <string>
#include <string_view>
#include <utility>

#include "absl/base/optimization.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_format.h"

// Returns from the enclosing function if the Status `expression` is an error.
#define TANDEM_RETURN_IF_ERROR(expression)         \
  do {                                             \
    ::absl::Status tandem_status = (expression);   \
    if (ABSL_PREDICT_FALSE(!tandem_status.ok())) { \
      return tandem_status;                        \
    }                                              \
  } while (false)

// Moves the value of the StatusOr `expression` into `target`, which may be a
// declaration, or returns its error from the enclosing function.
#define TANDEM_ASSIGN_OR_RETURN(target, expression)                     \
  TANDEM_ASSIGN_OR_RETURN_IMPL(TANDEM_CONCAT(tandem_result_, __LINE__), \
                               target, expression)

// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define TANDEM_ASSIGN_OR_RETURN_IMPL(result, target, expression) \
  auto result = (expression);                                    \
  if (ABSL_PREDICT_FALSE(!result.ok())) {                        \
    return std::move(result).status();                           \
  }                                                              \
  target = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)
#define TANDEM_CONCAT(a, b) TANDEM_CONCAT_IMPL(a, b)
#define TANDEM_CONCAT_IMPL(a, b) a##b

namespace tandem {

// Returns `status` with "`context`: " before its message. Keeps the code and
// the payloads; OK stays OK.
absl::Status Annotate(const absl::Status& status, std::string_view context);

// Returns the error for a failed system call. Its message is "`what`: <the
// errno's text>", and its code is the one that matches the errno. For a lack of
// descriptors or memory, it is ResourceExhausted and names the process's limit.
absl::Status SystemError(std::string_view what, int error_number = errno);

// Returns an error that describes the exception being handled. Call it only
// inside a catch block. The error is ResourceExhausted if the exception is for
// lack of memory, a descriptor or a thread.
absl::Status CurrentExceptionAsStatus();

// Calls `function`, which returns a Status or StatusOr, and turns an exception
// into an error. The library runs its users' code through this.
template <typename F>
auto CatchExceptions(F function) -> decltype(function()) {
  try {
    return function();
  } catch (...) {
    return CurrentExceptionAsStatus();
  }
}

// Returns the message of `status` as a std::string_view. Some builds of Abseil
// have a string_view of their own, which does not convert to the standard one.
inline std::string_view MessageOf(const absl::Status& status) {
  return {status.message().data(), status.message().size()};
}

// Defines one function for each common error code, which formats its message as
// absl::StrFormat does: `return InvalidArgument("bad rank %d", rank);`. The
// functions stay out of line, so that a check costs a fast path only its
// branch.
#define TANDEM_DEFINE_ERROR(Code)                                     \
  template <typename... Args>                                         \
  [[gnu::cold, gnu::noinline]] absl::Status Code(                     \
      const absl::FormatSpec<Args...>& format, const Args&... args) { \
    return absl::Code##Error(absl::StrFormat(format, args...));       \
  }
TANDEM_DEFINE_ERROR(Cancelled)
TANDEM_DEFINE_ERROR(DataLoss)
TANDEM_DEFINE_ERROR(DeadlineExceeded)
TANDEM_DEFINE_ERROR(FailedPrecondition)
TANDEM_DEFINE_ERROR(InvalidArgument)
TANDEM_DEFINE_ERROR(ResourceExhausted)
TANDEM_DEFINE_ERROR(Unavailable)
TANDEM_DEFINE_ERROR(Unimplemented)
#undef TANDEM_DEFINE_ERROR

}  // namespace tandem

#endif  // TANDEM_CORE_STATUS_H_
