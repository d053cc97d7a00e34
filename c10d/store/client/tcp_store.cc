#include "tandem/c10d/store/tcp_store.h"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "absl/time/clock.h"
#include "tandem/c10d/store/client/connection_pool.h"
#include "tandem/c10d/store/wire/protocol.h"
#include "tandem/core/os/busy_poller.h"
#include "tandem/core/os/socket.h"
#include "tandem/core/status.h"

namespace tandem::c10d {
namespace {

class SocketConnection final : public StoreConnection {
 public:
  explicit SocketConnection(Fd socket) : socket_(std::move(socket)) {}

  absl::Status Send(std::string_view request) override {
    return tandem::Send(socket_, request, deadline());
  }
  void Interrupt() override { shutdown(socket_.get(), SHUT_RDWR); }

 private:
  absl::StatusOr<bool> AwaitReply() override {
    LookForReply();
    return AwaitReady(socket_.get(), POLLIN, deadline()).ok();
  }
  absl::StatusOr<size_t> ReceiveSome(absl::Span<char> buffer) override {
    LookForReply();
    return tandem::ReceiveSome(socket_, buffer, deadline());
  }

  void LookForReply() {
    pollfd input = {socket_.get(), POLLIN};
    busy_poller_.Begin();
    while (poll(&input, 1, 0) == 0 && busy_poller_.Continue()) {
    }
  }

  const Fd socket_;
  BusyPoller busy_poller_{protocol::kBusyPollTime};
};

// Short at first, so that a server which starts late is found within
// milliseconds; longer later, so that a long wait costs nothing.
absl::Duration RetryPause(absl::Duration waited) {
  return std::clamp(waited / 100, absl::Microseconds(500),
                    absl::Milliseconds(100));
}

ConnectionPool::Connect Connector(const std::string& address, int port) {
  return [address, port](Deadline deadline)
             -> absl::StatusOr<std::unique_ptr<StoreConnection>> {
    TANDEM_ASSIGN_OR_RETURN(Fd socket, ConnectTcp(address, port, deadline));
    return std::make_unique<SocketConnection>(std::move(socket));
  };
}

struct Contact {
  std::string address;  // The numeric one that answered.
  std::unique_ptr<StoreConnection> connection;
};

// Keeps trying while nothing listens.
absl::StatusOr<Contact> FindServer(std::string_view host, int port,
                                   const TcpStoreOptions& options) {
  const Stopwatch waited;
  const absl::Duration timeout =
      options.connect_timeout.value_or(options.timeout);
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
      auto socket = ConnectTcp(
          address, port,
          std::min(deadline, Deadline::After(options.handshake_timeout)));
      last_error = socket.status();
      if (absl::IsResourceExhausted(last_error)) return last_error;
      if (!socket.ok()) continue;

      // A store that is closing accepts and then hangs up, so that is retried.
      accepted = true;
      handshake_deadline = std::min(handshake_deadline,
                                    Deadline::After(options.handshake_timeout));
      auto connection = std::make_unique<SocketConnection>(*std::move(socket));
      connection->set_deadline(std::min(deadline, handshake_deadline));
      last_error = ConnectionPool::Explain(connection->Handshake(), *connection,
                                           Connector(address, port));
      if (absl::IsResourceExhausted(last_error)) return last_error;
      if (last_error.ok()) return Contact{address, std::move(connection)};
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

// The counter's key lacks the slash that starts every other.
absl::Status CountAsWorker(StoreConnection& connection) {
  std::string request;
  protocol::Put(request, protocol::Opcode::kAdd);
  protocol::PutBytes(request, "init/");
  protocol::Put<int64_t>(request, 1);
  TANDEM_RETURN_IF_ERROR(connection.Send(request));
  return connection.Read<int64_t>().status();
}

}  // namespace

absl::StatusOr<std::shared_ptr<TcpStore>> TcpStore::Connect(
    std::string_view host, int port, const TcpStoreOptions& options) {
  const std::string place = "at " + HostPort(host, port);
  const std::string context = "cannot connect to the store " + place;
  if (port < 1 || port > 65535) {
    return InvalidArgument("%s: a port is from 1 to 65535", context);
  }
  absl::StatusOr<Contact> contact = FindServer(host, port, options);
  TANDEM_RETURN_IF_ERROR(Annotate(contact.status(), context));
  if (options.counts_as_worker) {
    TANDEM_RETURN_IF_ERROR(
        Annotate(CountAsWorker(*contact->connection), context));
  }
  // The server has answered once, so from now on a refusal means it is gone.
  return std::shared_ptr<TcpStore>(new TcpStore(
      place, options.timeout,
      std::make_unique<ConnectionPool>(Connector(contact->address, port),
                                       std::move(contact->connection))));
}

}  // namespace tandem::c10d
