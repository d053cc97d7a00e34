#ifndef TANDEM_C10D_STORE_CLIENT_CONNECTION_POOL_H_
#define TANDEM_C10D_STORE_CLIENT_CONNECTION_POOL_H_

#include <functional>
#include <memory>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tandem/c10d/store/client/connection.h"
#include "tandem/core/deadline.h"
#include "tandem/core/threading/mutex.h"

namespace tandem::c10d {

// The connections of one client. The protocol allows one pending wait on each,
// so every call in progress has its own.
//
// Thread-safe.
class ConnectionPool {
 public:
  using Connect =
      std::function<absl::StatusOr<std::unique_ptr<StoreConnection>>(Deadline)>;

  // `first` has made its handshake, or is null.
  explicit ConnectionPool(Connect connect,
                          std::unique_ptr<StoreConnection> first = nullptr);

  // Returns the server's reason, if `error` is that it hung up and it has one.
  static absl::Status Explain(const absl::Status& error,
                              const StoreConnection& dropped,
                              const Connect& connect);

  // Lends a connection to `use`, and drops it if that fails.
  absl::Status With(Deadline deadline,
                    absl::FunctionRef<absl::Status(StoreConnection&)> use);

  // Fails all calls, those in progress too, with Cancelled.
  void Close();

 private:
  absl::StatusOr<std::unique_ptr<StoreConnection>> Acquire(Deadline deadline);

  const Connect connect_;

  Mutex mutex_;
  std::vector<std::unique_ptr<StoreConnection>> idle_ ABSL_GUARDED_BY(mutex_);
  std::vector<StoreConnection*> lent_ ABSL_GUARDED_BY(mutex_);
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_STORE_CLIENT_CONNECTION_POOL_H_
