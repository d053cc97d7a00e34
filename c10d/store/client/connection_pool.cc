#include "tandem/c10d/store/client/connection_pool.h"

#include <utility>

#include "tandem/c10d/store/client/grace_period.h"
#include "tandem/core/os/back_off.h"
#include "tandem/core/status.h"

namespace tandem::c10d {
namespace {

absl::Status ClosedError() { return Cancelled("this client was closed"); }

}  // namespace

ConnectionPool::ConnectionPool(Connect connect,
                               std::unique_ptr<StoreConnection> first,
                               std::optional<uint64_t> store_id)
    : connect_(std::move(connect)), store_id_(store_id) {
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
  if (server_has_journal()) return UseWithRetries(deadline, use);
  TANDEM_ASSIGN_OR_RETURN(std::unique_ptr<StoreConnection> connection,
                          Acquire(deadline));
  return UseAndRelease(std::move(connection), deadline, use);
}

absl::Status ConnectionPool::UseWithRetries(Deadline deadline, Use use) {
  RetryState retry;
  absl::Status status = TryOnce(deadline, use, retry);
  if (!absl::IsUnavailable(status)) return status;

  const BackOff back_off(absl::Microseconds(500), absl::Milliseconds(50));
  const Deadline give_up =
      Deadline::After(deadline.Remaining() + GracePeriod());
  while (absl::IsUnavailable(status) && !retry.found_other_store) {
    if (give_up.Expired()) {
      status = DeadlineExceeded("the store did not come back in time (%s)",
                                status.message());
      break;
    }
    back_off.Sleep(give_up);
    status = TryOnce(deadline, use, retry);
  }
  if (status.ok() || absl::IsUnknown(status) || !retry.unanswered) {
    return status;
  }
  return {status.code(),
          absl::StrFormat("%s; the write may or may not have taken effect",
                          status.message())};
}

absl::Status ConnectionPool::TryOnce(Deadline deadline, Use use,
                                     RetryState& retry) {
  // Skip the idle connections that an earlier server left. A write sent on one
  // would count as unanswered, though it never reached a server.
  std::unique_ptr<StoreConnection> connection;
  do {
    TANDEM_ASSIGN_OR_RETURN(connection, TakeIdle());
  } while (connection != nullptr && connection->HasHungUp());

  if (connection == nullptr) {
    // Close cannot interrupt this step, so it is kept short.
    auto opened = connect_(Deadline::After(GracePeriod()));
    if (absl::IsDeadlineExceeded(opened.status())) {
      return Unavailable("connecting timed out");
    }
    TANDEM_ASSIGN_OR_RETURN(connection, std::move(opened));
  }
  const auto resume = [&](StoreConnection& current) -> absl::Status {
    if (!current.session()) {
      current.set_deadline(WithGracePeriod(deadline));
      TANDEM_ASSIGN_OR_RETURN(const std::optional<uint64_t> store_id,
                              current.HandshakeAndFindJournal());
      if (store_id != store_id_) {
        retry.found_other_store = true;
        return Unavailable("the store has restarted without its journal");
      }
      current.set_deadline(deadline);
    }
    if (retry.unanswered) current.session() = retry.unanswered;
    absl::Status status = use(current);
    if (status.ok()) current.MarkWriteAnswered();
    retry.unanswered =
        current.has_unanswered_write() ? current.session() : std::nullopt;
    return status;
  };
  return UseAndRelease(std::move(connection), deadline, resume);
}

absl::Status ConnectionPool::UseAndRelease(
    std::unique_ptr<StoreConnection> connection, Deadline deadline, Use use) {
  {
    const MutexLock lock(mutex_);
    if (closed_) return ClosedError();
    in_use_.push_back(connection.get());
  }
  connection->set_deadline(deadline);
  absl::Status status = CatchExceptions([&] { return use(*connection); });
  // A call that Close has interrupted has no need of the server's reason.
  if (!status.ok() && CheckOpen().ok()) {
    status = WithRefusalReason(status, *connection, connect_);
  }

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

absl::StatusOr<std::unique_ptr<StoreConnection>> ConnectionPool::TakeIdle() {
  const MutexLock lock(mutex_);
  if (closed_) return ClosedError();
  ResetIfInherited();
  if (idle_.empty()) return nullptr;
  std::unique_ptr<StoreConnection> connection = std::move(idle_.back());
  idle_.pop_back();
  return connection;
}

absl::StatusOr<std::unique_ptr<StoreConnection>> ConnectionPool::Acquire(
    Deadline deadline) {
  TANDEM_ASSIGN_OR_RETURN(std::unique_ptr<StoreConnection> idle, TakeIdle());
  if (idle != nullptr) return idle;
  deadline = WithGracePeriod(deadline);
  TANDEM_ASSIGN_OR_RETURN(std::unique_ptr<StoreConnection> connection,
                          connect_(deadline));
  connection->set_deadline(deadline);
  TANDEM_RETURN_IF_ERROR(
      WithRefusalReason(connection->Handshake(), *connection, connect_));
  return connection;
}

}  // namespace tandem::c10d
