#include "tandem/c10d/store/connection_pool.h"

#include <algorithm>
#include <utility>

#include "absl/time/clock.h"
#include "tandem/core/os/socket.h"
#include "tandem/core/status.h"

namespace tandem::c10d {
namespace {

absl::Status ClosedError() { return Cancelled("this client was closed"); }

// Short at first, so that a server which starts late is found within
// milliseconds; longer later, so that a long wait costs nothing.
absl::Duration RetryPause(absl::Duration waited) {
  return std::clamp(waited / 100, absl::Microseconds(500),
                    absl::Milliseconds(100));
}

}  // namespace

absl::Status ConnectionPool::Open(std::string_view host, absl::Duration timeout,
                                  absl::Duration handshake_timeout) {
  const Stopwatch waited;
  const Deadline deadline = Deadline::After(timeout);
  Deadline handshake_deadline = Deadline::Never();
  absl::Status last_error;
  do {
    const auto addresses = Resolve(host, deadline);
    if (absl::IsInvalidArgument(addresses.status())) return addresses.status();
    if (!addresses.ok()) last_error = addresses.status();
    bool accepted = false;
    for (const std::string& address :
         addresses.value_or(std::vector<std::string>())) {
      // One address that swallows packets must not starve the others.
      auto socket =
          ConnectTcp(address, port_,
                     std::min(deadline, Deadline::After(handshake_timeout)));
      last_error = socket.status();
      if (absl::IsResourceExhausted(last_error)) return last_error;
      if (!socket.ok()) continue;

      // A store that is closing accepts and then hangs up, so that is retried.
      accepted = true;
      handshake_deadline =
          std::min(handshake_deadline, Deadline::After(handshake_timeout));
      auto connection = std::make_unique<StoreConnection>(*std::move(socket));
      connection->set_deadline(std::min(deadline, handshake_deadline));
      last_error = connection->Handshake();
      if (last_error.ok()) {
        address_ = address;
        const MutexLock lock(mutex_);
        idle_.push_back(std::move(connection));
        return absl::OkStatus();
      }
      if (absl::IsDataLoss(last_error) || handshake_deadline.Expired()) {
        return FailedPrecondition(
            "the port is taken by something that does not answer as a store "
            "(%s)",
            last_error.message());
      }
    }
    if (!accepted) handshake_deadline = Deadline::Never();
    absl::SleepFor(
        std::min(RetryPause(waited.Elapsed()), deadline.Remaining()));
  } while (!deadline.Expired());
  return DeadlineExceeded("no store answered within %s (%s)",
                          absl::FormatDuration(timeout), last_error.message());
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
  absl::Status status = use(*connection);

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
  // The server has answered before, so a refusal means that it is gone.
  TANDEM_ASSIGN_OR_RETURN(Fd socket, ConnectTcp(address_, port_, deadline));
  auto connection = std::make_unique<StoreConnection>(std::move(socket));
  connection->set_deadline(deadline);
  TANDEM_RETURN_IF_ERROR(connection->Handshake());
  return connection;
}

}  // namespace tandem::c10d
