// Implements boundary.h, and the functions of the C ABI for errors.

#include "tandem/capi/bindings/boundary.h"

#include <new>

#include "tandem/c10d/fault.h"

namespace tandem::capi {
namespace {

// A larger `struct_size` is taken for an uninitialised one.
constexpr size_t kMaxStructSize = 4096;

// Returns the error that stands in when there is no memory for another. It is
// never freed, and its message is short enough to need no allocation.
tandem_error* OutOfMemoryError() {
  static tandem_error error = {TANDEM_RESOURCE_EXHAUSTED, "out of memory"};
  return &error;
}

}  // namespace

tandem_error* ToError(const absl::Status& status) noexcept {
  if (status.ok()) return nullptr;
  try {
    return new tandem_error{static_cast<tandem_code>(status.code()),
                            std::string(MessageOf(status)),
                            c10d::RanksAtFault(status)};
  } catch (const std::bad_alloc&) {
    return OutOfMemoryError();
  }
}

absl::Status TakeError(tandem_error* error) {
  if (error == nullptr) return absl::OkStatus();
  const std::unique_ptr<tandem_error, void (*)(tandem_error*)> owner(
      error, tandem_error_free);
  return {static_cast<absl::StatusCode>(error->code), error->message};
}

absl::Status CheckStructSize(const void* given, size_t known_size,
                             const char* name) {
  const size_t size = *static_cast<const size_t*>(given);
  if (size < known_size || size > kMaxStructSize) {
    return InvalidArgument("set struct_size to sizeof(%s), not to %d", name,
                           size);
  }
  if (ToView(given, size).find_first_not_of('\0', known_size) ==
      std::string_view::npos) {
    return absl::OkStatus();
  }
  return Unimplemented(
      "this %s sets a field that libtandem.so %s lacks; use a later release",
      name, tandem_version());
}

}  // namespace tandem::capi

const char* tandem_version() { return "0.1.0"; }

tandem_code tandem_error_code(const tandem_error* error) {
  return error != nullptr ? error->code : TANDEM_OK;
}

const char* tandem_error_message(const tandem_error* error) {
  return error != nullptr ? error->message.c_str() : "";
}

size_t tandem_error_ranks(const tandem_error* error, const int** ranks) {
  if (ranks != nullptr) {
    *ranks = error != nullptr ? error->ranks.data() : nullptr;
  }
  return error != nullptr ? error->ranks.size() : 0;
}

int tandem_error_is_loss(const tandem_error* error, int own_rank) {
  return error != nullptr &&
         tandem::c10d::IsLossOfARank(static_cast<absl::StatusCode>(error->code),
                                     error->ranks, own_rank);
}

tandem_error* tandem_error_create(tandem_code code, const char* message) {
  const bool is_known = code >= TANDEM_OK && code <= TANDEM_UNAUTHENTICATED;
  return tandem::capi::Guard([&] {
    return absl::Status(
        static_cast<absl::StatusCode>(is_known ? code : TANDEM_UNKNOWN),
        message != nullptr ? message : "");
  });
}

void tandem_error_free(tandem_error* error) {
  if (error != tandem::capi::OutOfMemoryError()) delete error;
}
