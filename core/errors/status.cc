// Implements core/status.h: errors made from other errors, errnos and
// exceptions.

#include "tandem/core/status.h"

#include <exception>
#include <new>
#include <optional>
#include <string>
#include <system_error>

#include "absl/strings/cord.h"
#include "tandem/core/os/limits.h"

namespace tandem {
namespace {

// If the errno `error_number` means that descriptors or memory ran out, returns
// the end of an error message that names the limits on them.
std::optional<std::string> LimitsBehind(int error_number) {
  switch (error_number) {
    case EMFILE:
    case ETOOMANYREFS:  // Too many descriptors are on their way over sockets.
      return DescribeDescriptorLimit();
    case ENFILE:
      return " (see the host's fs.file-max)";
    case ENOMEM:
    case ENOBUFS:
      return DescribeMemoryLimits();
    default:
      return std::nullopt;
  }
}

// Does the work of CurrentExceptionAsStatus, and may itself run out of memory.
absl::Status DescribeCurrentException() {
  try {
    throw;
  } catch (const std::bad_alloc&) {
    return ResourceExhausted("uncaught exception: out of memory%s",
                             DescribeMemoryLimits());
  } catch (const std::system_error& error) {
    // EAGAIN is what std::thread throws when it is refused.
    const std::error_condition code = error.code().default_error_condition();
    std::optional<std::string> limits;
    if (code.category() == std::generic_category()) {
      limits = code.value() == EAGAIN ? DescribeThreadLimits()
                                      : LimitsBehind(code.value());
    }
    return {limits ? absl::StatusCode::kResourceExhausted
                   : absl::StatusCode::kUnknown,
            absl::StrFormat("uncaught exception: %s%s", error.what(),
                            limits.value_or(""))};
  } catch (const std::exception& exception) {
    return absl::UnknownError(
        absl::StrFormat("uncaught exception: %s", exception.what()));
  } catch (...) {
    return absl::UnknownError("uncaught exception of unknown type");
  }
}

}  // namespace

absl::Status Annotate(const absl::Status& status, std::string_view context) {
  if (status.ok()) return status;
  absl::Status annotated(status.code(),
                         absl::StrFormat("%s: %s", context, status.message()));
  status.ForEachPayload([&](absl::string_view type, const absl::Cord& payload) {
    annotated.SetPayload(type, payload);
  });
  return annotated;
}

absl::Status SystemError(std::string_view what, int error_number) {
  if (error_number == 0) return absl::UnknownError(std::string(what));
  absl::Status error = absl::ErrnoToStatus(error_number, std::string(what));
  const std::optional<std::string> limits = LimitsBehind(error_number);
  return limits ? ResourceExhausted("%s%s", error.message(), *limits) : error;
}

absl::Status CurrentExceptionAsStatus() {
  try {
    return DescribeCurrentException();
  } catch (const std::bad_alloc&) {
    return absl::ResourceExhaustedError("");  // This takes no memory.
  }
}

}  // namespace tandem
