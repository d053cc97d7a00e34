#ifndef TANDEM_C10D_STORE_CONNECTION_POOL_H_
#define TANDEM_C10D_STORE_CONNECTION_POOL_H_

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/time/time.h"
#include "tandem/c10d/store/connection.h"
#include "tandem/core/deadline.h"
#include "tandem/core/mutex.h"

namespace tandem::c10d {

// The connections of one client. The protocol allows one pending wait on each,
// so every call in progress has its own.
//
// Thread-safe, once Open has returned.
class ConnectionPool {
 public:
  explicit ConnectionPool(int port) : port_(port) {}

  // Makes the first connection, and keeps trying while nothing listens. Gives
  // up on a listener that has not answered as a store for `handshake_timeout`.
  absl::Status Open(std::string_view host, absl::Duration timeout,
                    absl::Duration handshake_timeout);

  // Lends a connection to `use`, and drops it if that fails.
  absl::Status With(Deadline deadline,
                    absl::FunctionRef<absl::Status(StoreConnection&)> use);

  // Fails all calls, those in progress too, with Cancelled.
  void Close();

 private:
  absl::StatusOr<std::unique_ptr<StoreConnection>> Acquire(Deadline deadline);

  const int port_;
  std::string address_;  // The numeric address that answered.

  Mutex mutex_;
  std::vector<std::unique_ptr<StoreConnection>> idle_ ABSL_GUARDED_BY(mutex_);
  std::vector<StoreConnection*> lent_ ABSL_GUARDED_BY(mutex_);
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_STORE_CONNECTION_POOL_H_
