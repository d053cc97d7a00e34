#include "tandem/c10d/store/client/connection_pool.h"

#include <algorithm>
#include <utility>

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

absl::Status ConnectionPool::Explain(const absl::Status& error,
                                     const StoreConnection& dropped,
                                     const Connect& connect) {
  if (!absl::IsUnavailable(error)) return error;
  const auto messenger = connect(Deadline::After(StoreConnection::kGrace));
  absl::Status reason = messenger.ok() ? (*messenger)->AskWhyItDropped(dropped)
                                       : absl::OkStatus();
  reason.Update(error);
  return reason;
}

absl::Status ConnectionPool::With(
    Deadline deadline, absl::FunctionRef<absl::Status(StoreConnection&)> use) {
  TANDEM_ASSIGN_OR_RETURN(std::unique_ptr<StoreConnection> connection,
                          Acquire(deadline));
  {
    const MutexLock lock(mutex_);
    if (closed_) return ClosedError();
    lent_.push_back(connection.get());
  }
  connection->set_deadline(deadline);
  absl::Status status = Explain(use(*connection), *connection, connect_);

  const MutexLock lock(mutex_);
  std::erase(lent_, connection.get());
  if (closed_) return status.ok() ? status : ClosedError();
  if (status.ok()) idle_.push_back(std::move(connection));
  return status;
}

void ConnectionPool::Close() {
  const MutexLock lock(mutex_);
  closed_ = true;
  idle_.clear();
  for (StoreConnection* connection : lent_) connection->Interrupt();
}

absl::StatusOr<std::unique_ptr<StoreConnection>> ConnectionPool::Acquire(
    Deadline deadline) {
  {
    const MutexLock lock(mutex_);
    if (closed_) return ClosedError();
    if (!idle_.empty()) {
      std::unique_ptr<StoreConnection> connection = std::move(idle_.back());
      idle_.pop_back();
      return connection;
    }
  }
  deadline = std::max(deadline, Deadline::After(StoreConnection::kGrace));
  TANDEM_ASSIGN_OR_RETURN(std::unique_ptr<StoreConnection> connection,
                          connect_(deadline));
  connection->set_deadline(deadline);
  TANDEM_RETURN_IF_ERROR(
      Explain(connection->Handshake(), *connection, connect_));
  return connection;
}

}  // namespace tandem::c10d
