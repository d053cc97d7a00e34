// Implements core/status.h: errors made from other errors, errnos and
// exceptions.

#include "tandem/core/status.h"

#include <exception>
#include <new>

#include "absl/strings/cord.h"

namespace tandem {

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
  return absl::ErrnoToStatus(error_number, std::string(what));
}

absl::Status CurrentExceptionAsStatus() {
  try {
    throw;
  } catch (const std::bad_alloc&) {
    return absl::ResourceExhaustedError("uncaught exception: out of memory");
  } catch (const std::exception& exception) {
    return absl::UnknownError(
        absl::StrFormat("uncaught exception: %s", exception.what()));
  } catch (...) {
    return absl::UnknownError("uncaught exception of unknown type");
  }
}

}  // namespace tandem
