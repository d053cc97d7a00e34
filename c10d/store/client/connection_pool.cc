#include "tandem/c10d/store/client/connection_pool.h"

#include <utility>

#include "tandem/c10d/store/client/grace_period.h"
#include "tandem/core/status.h"

namespace tandem::c10d {
namespace {

absl::Status ClosedError() { return Cancelled("this client was closed"); }

}  // namespace

ConnectionPool::ConnectionPool(Connect connect,
                               std::unique_ptr<StoreConnection> first)
    : connect_(std::move(connect)) {
  if (first != nullptr) idle_.push_back(std::move(first));
}

absl::Status ConnectionPool::WithRefusalReason(const absl::Status& error,
                                               const StoreConnection& dropped,
                                               const Connect& connect) {
  if (!absl::IsUnavailable(error)) return error;
  const auto new_connection = connect(Deadline::After(GracePeriod()));
  absl::Status reason = new_connection.ok()
                            ? (*new_connection)->QueryRefusalReason(dropped)
                            : absl::OkStatus();
  reason.Update(error);
  return reason;
}

absl::Status ConnectionPool::WithConnection(
    Deadline deadline, absl::FunctionRef<absl::Status(StoreConnection&)> use) {
  TANDEM_ASSIGN_OR_RETURN(std::unique_ptr<StoreConnection> connection,
                          Acquire(deadline));
  {
    const MutexLock lock(mutex_);
    if (closed_) return ClosedError();
    in_use_.push_back(connection.get());
  }
  connection->set_deadline(deadline);
  absl::Status status = WithRefusalReason(
      CatchExceptions([&] { return use(*connection); }), *connection, connect_);

  const MutexLock lock(mutex_);
  std::erase(in_use_, connection.get());
  if (closed_) return status.ok() ? status : ClosedError();
  if (status.ok()) idle_.push_back(std::move(connection));
  return status;
}

void ConnectionPool::Close() {
  const MutexLock lock(mutex_);
  ResetIfInherited();
  closed_ = true;
  idle_.clear();
  for (StoreConnection* connection : in_use_) connection->Interrupt();
}

void ConnectionPool::ResetIfInherited() {
  if (!stamp_.inherited()) return;
  stamp_ = {};
  idle_.clear();
  in_use_.clear();
}

absl::Status ConnectionPool::CheckOpen() {
  const MutexLock lock(mutex_);
  return closed_ ? ClosedError() : absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<StoreConnection>> ConnectionPool::Acquire(
    Deadline deadline) {
  {
    const MutexLock lock(mutex_);
    if (closed_) return ClosedError();
    ResetIfInherited();
    if (!idle_.empty()) {
      std::unique_ptr<StoreConnection> connection = std::move(idle_.back());
      idle_.pop_back();
      return connection;
    }
  }
  deadline = WithGracePeriod(deadline);
  TANDEM_ASSIGN_OR_RETURN(std::unique_ptr<StoreConnection> connection,
                          connect_(deadline));
  connection->set_deadline(deadline);
  TANDEM_RETURN_IF_ERROR(
      WithRefusalReason(connection->Handshake(), *connection, connect_));
  return connection;
}

}  // namespace tandem::c10d
