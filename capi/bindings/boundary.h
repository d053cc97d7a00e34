// What every function of the C ABI needs: the objects behind the handles, and
// conversions of errors, structs and times between C and C++.

#ifndef TANDEM_CAPI_BINDINGS_BOUNDARY_H_
#define TANDEM_CAPI_BINDINGS_BOUNDARY_H_

#include <cstddef>
#include <initializer_list>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "tandem/c10d/process_group.h"
#include "tandem/c10d/store/store.h"
#include "tandem/c10d/store/tcp_store_server.h"
#include "tandem/core/future.h"
#include "tandem/core/status.h"
#include "tandem/core/storage.h"
#include "tandem/tandem.h"

// NOLINTBEGIN(readability-identifier-naming): tandem.h fixes these names.
struct tandem_error {
  tandem_code code;
  std::string message;
  std::vector<int> ranks;
};
struct tandem_bytes {
  std::string value;
};
struct tandem_store {
  std::shared_ptr<tandem::c10d::Store> store;
};
struct tandem_store_server {
  std::unique_ptr<tandem::c10d::TcpStoreServer> server;
};
struct tandem_stream {
  tandem::Stream stream;
};
struct tandem_allocator {
  tandem::Allocator allocator;
};
struct tandem_block {
  tandem::Storage storage;
};
struct tandem_future {
  tandem::Future<> future;
  // The peer of a single receive, or null. The group writes it for a receive
  // from any rank, and may do so after this handle has been released.
  std::shared_ptr<int> sender;
};
struct tandem_group {
  tandem::c10d::ProcessGroup group;
  std::string backend_name{group.backend_name()};
};
// NOLINTEND(readability-identifier-naming)

namespace tandem::capi {

// Returns `status` as a new error, or null if it is OK.
tandem_error* ToError(const absl::Status& status) noexcept;

// Returns `error`, which may be null, as a Status, and frees it.
absl::Status TakeError(tandem_error* error);

// Runs the body of a C function, and returns its Status or exception as an
// error.
template <typename F>
tandem_error* Guard(F body) noexcept {
  const absl::Status status = CatchExceptions(std::move(body));
  return status.ok() ? nullptr : ToError(status);
}

// A pointer argument and its name. `is_needed` is false for an array that may
// be NULL because it is empty.
struct Argument {
  const void* pointer;
  const char* name;
  bool is_needed = true;
};

inline absl::Status NullArgument(const char* name) {
  return InvalidArgument("the argument `%s` is NULL", name);
}

// Returns InvalidArgument for the first of `arguments` that is NULL.
inline absl::Status CheckNotNull(std::initializer_list<Argument> arguments) {
  for (const Argument& argument : arguments) {
    if (argument.pointer == nullptr && argument.is_needed) {
      return NullArgument(argument.name);
    }
  }
  return absl::OkStatus();
}

// Works like Guard for a C function that makes a handle. `make` returns the
// object behind the handle, in a StatusOr.
template <typename Handle, typename F>
tandem_error* MakeHandle(Handle** result, F make) {
  return Guard([&]() -> absl::Status {
    if (result == nullptr) return NullArgument("result");
    *result = nullptr;
    TANDEM_ASSIGN_OR_RETURN(auto object, make());
    *result = new Handle{std::move(object)};
    return absl::OkStatus();
  });
}

inline absl::Duration ToDuration(tandem_milliseconds time) {
  return time < 0 ? absl::InfiniteDuration() : absl::Milliseconds(time);
}

inline std::string_view ToView(const void* data, size_t size) {
  return {static_cast<const char*>(data), size};
}

// Checks the `struct_size` of a struct that can grow. `known_size` is its size
// in this release. A program that was built against a later one may pass a
// larger struct, if it leaves the fields that this release lacks zero.
//
// No struct has grown yet. When one does, callers must accept its earlier size.
absl::Status CheckStructSize(const void* given, size_t known_size,
                             const char* name);

// Returns a copy of the caller's struct, or the defaults if `given` is NULL.
template <typename Struct>
absl::StatusOr<Struct> ReadStruct(const Struct* given, const char* name) {
  if (given == nullptr) return Struct{};
  if (given->struct_size != sizeof(Struct)) {
    TANDEM_RETURN_IF_ERROR(CheckStructSize(given, sizeof(Struct), name));
  }
  return *given;
}

}  // namespace tandem::capi

#endif  // TANDEM_CAPI_BINDINGS_BOUNDARY_H_
