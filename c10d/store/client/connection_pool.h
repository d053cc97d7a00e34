#ifndef TANDEM_C10D_STORE_CLIENT_CONNECTION_POOL_H_
#define TANDEM_C10D_STORE_CLIENT_CONNECTION_POOL_H_

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tandem/c10d/store/client/connection.h"
#include "tandem/core/deadline.h"
#include "tandem/core/fork/fork.h"
#include "tandem/core/threading/mutex.h"

namespace tandem::c10d {

// The connections of one store client. The protocol allows only one pending
// wait on a connection, so every call in progress has a connection to itself.
// Connections are opened on demand, and reused after a call that succeeds. A
// child made by fork opens its own, and so has its own sessions.
//
// If the server has a journal, a call whose connection breaks is repeated on a
// new one. Otherwise it fails, since the keys have gone with the server.
//
// Thread-safe. The mutex is not held while a connection is opened or used.
class ConnectionPool {
 public:
  // Opens a new connection by the deadline, without making the handshake.
  using Connect =
      std::function<absl::StatusOr<std::unique_ptr<StoreConnection>>(Deadline)>;

  // `first` is a connection that has already made its handshake, or null.
  // `store_id` is the id of the server's journal, if it has one.
  explicit ConnectionPool(Connect connect,
                          std::unique_ptr<StoreConnection> first = nullptr,
                          std::optional<uint64_t> store_id = std::nullopt);

  // Returns `error`, which came from the connection `dropped`, or a better one.
  // If `error` is Unavailable, this opens a connection with `connect` to ask
  // the server why it hung up, and returns the server's reason if it has one.
  static absl::Status WithRefusalReason(const absl::Status& error,
                                        const StoreConnection& dropped,
                                        const Connect& connect);

  // Calls `use` with a connection whose deadline is `deadline`, and returns its
  // status. If `use` fails, the connection is discarded.
  //
  // If server_has_journal(), `use` may be called again with another connection.
  // If that one has_unanswered_write(), `use` must send that write again.
  absl::Status WithConnection(
      Deadline deadline, absl::FunctionRef<absl::Status(StoreConnection&)> use);

  // Makes all later calls, and those in progress, fail with Cancelled.
  void Close();

  // Returns Cancelled if Close has been called.
  absl::Status CheckOpen();

  bool server_has_journal() const { return store_id_.has_value(); }

  // Whether the server has been found to have no BARRIER opcode.
  bool server_lacks_barrier() const { return server_lacks_barrier_.load(); }
  void set_server_lacks_barrier() { server_lacks_barrier_.store(true); }

 private:
  using Use = absl::FunctionRef<absl::Status(StoreConnection&)>;

  // What one call to a server with a journal keeps between its attempts.
  struct RetryState {
    // The session of a write that has been sent and not answered, if any.
    std::optional<WriteSession> unanswered;
    // Whether a server with another journal, or with none, has answered.
    bool found_other_store = false;
  };

  // Implements WithConnection for a server with a journal.
  absl::Status UseWithRetries(Deadline deadline, Use use);

  // Makes one attempt at such a call. Returns Unavailable if the connection
  // could not be opened, or broke.
  absl::Status TryOnce(Deadline deadline, Use use, RetryState& retry);

  // Calls `use` with `connection`, so that Close can interrupt it. Keeps the
  // connection for later calls if `use` succeeds.
  absl::Status UseAndRelease(std::unique_ptr<StoreConnection> connection,
                             Deadline deadline, Use use);

  // Takes an idle connection. Returns null if there is none.
  absl::StatusOr<std::unique_ptr<StoreConnection>> TakeIdle();

  // In a child made by fork, drops the parent's connections.
  void ResetIfInherited() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Takes an idle connection, or else opens one and makes its handshake.
  absl::StatusOr<std::unique_ptr<StoreConnection>> Acquire(Deadline deadline);

  const Connect connect_;
  const std::optional<uint64_t> store_id_;
  std::atomic<bool> server_lacks_barrier_ = false;

  ForkSafeMutex mutex_;
  // The process that opened the connections below.
  ForkStamp stamp_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::unique_ptr<StoreConnection>> idle_ ABSL_GUARDED_BY(mutex_);
  // Owned by the calls that are using them. Listed so that Close can interrupt
  // them.
  std::vector<StoreConnection*> in_use_ ABSL_GUARDED_BY(mutex_);
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_STORE_CLIENT_CONNECTION_POOL_H_
