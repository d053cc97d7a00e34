// Implements c10d/store/tcp_store.h: finding the server, and connections to it
// over TCP. The store's calls themselves are in wire_store.cc.

#include "tandem/c10d/store/tcp_store.h"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "tandem/c10d/store/client/connection_pool.h"
#include "tandem/c10d/store/client/name_lookup.h"
#include "tandem/c10d/store/wire/protocol.h"
#include "tandem/core/os/back_off.h"
#include "tandem/core/os/busy_poller.h"
#include "tandem/core/os/host.h"
#include "tandem/core/os/keepalive.h"
#include "tandem/core/os/socket.h"
#include "tandem/core/status.h"

namespace tandem::c10d {
namespace {

// A StoreConnection over a TCP socket.
class SocketConnection final : public StoreConnection {
 public:
  explicit SocketConnection(Fd socket) : socket_(std::move(socket)) {}

  absl::Status Send(std::string_view request) override {
    return tandem::Send(socket_, request, deadline());
  }
  bool HasHungUp() const override { return tandem::HasHungUp(socket_); }
  void Interrupt() override { shutdown(socket_.get(), SHUT_RDWR); }

 private:
  void WatchForSilence() override {
    EnableKeepalive(socket_);
    check_interval_ = kAcknowledgementInterval;
  }
  absl::StatusOr<bool> AwaitReply() override {
    if (BusyPollForReply()) return true;
    while (true) {
      const Deadline wake_at =
          std::min(deadline(), Deadline::After(check_interval_));
      const absl::Status ready = AwaitReady(socket_.get(), POLLIN, wake_at);
      if (!absl::IsDeadlineExceeded(ready) || deadline().Expired()) {
        return ready.ok();
      }
      if (IsUnacknowledged(socket_)) {
        return Unavailable("its host has not answered for %d s",
                           SilentSeconds());
      }
    }
  }
  absl::StatusOr<size_t> ReceiveSome(absl::Span<char> buffer) override {
    // A reply is seldom there at once, so wait before the first attempt. If
    // that times out, the attempt returns the error.
    TANDEM_RETURN_IF_ERROR(AwaitReply().status());
    return tandem::ReceiveSome(socket_, buffer, deadline());
  }

  // Polls the socket briefly before the caller sleeps on it, since a reply from
  // the same host often arrives sooner than a sleeping thread can be woken.
  // Returns whether one has.
  bool BusyPollForReply() {
    pollfd input = {socket_.get(), POLLIN};
    if (!busy_poller_.StartPolling()) return false;
    while (poll(&input, 1, 0) == 0) {
      if (!busy_poller_.YieldAndKeepPolling()) return false;
    }
    return input.revents != 0;
  }

  const Fd socket_;
  // How often a wait for a reply checks that the request was acknowledged.
  absl::Duration check_interval_ = absl::InfiniteDuration();
  BusyPoller busy_poller_{protocol::kBusyPollTime};
};

// Returns a function that makes one attempt to connect to a numeric address.
ConnectionPool::Connect Connector(const std::string& address, int port) {
  return [address, port](Deadline deadline)
             -> absl::StatusOr<std::unique_ptr<StoreConnection>> {
    TANDEM_ASSIGN_OR_RETURN(Fd socket, ConnectTcp(address, port, deadline));
    return std::make_unique<SocketConnection>(std::move(socket));
  };
}

// A server that has answered the handshake.
struct FoundServer {
  // The numeric address at which it answered.
  std::string address;
  std::unique_ptr<StoreConnection> connection;
  // The id of its journal, if it has one.
  std::optional<uint64_t> store_id;
};

// Tries each address of `host` until a store answers, and keeps retrying until
// the connect timeout while the name does not resolve or nothing listens. Gives
// up early if the listener is not a store, or a limit on connections or
// descriptors is reached.
absl::StatusOr<FoundServer> FindServer(std::string_view host, int port,
                                       const TcpStoreOptions& options) {
  // The pauses grow slowly, so that a server which starts late is found within
  // milliseconds.
  const BackOff back_off(absl::Microseconds(500), absl::Milliseconds(100),
                         /*divisor=*/100);
  const absl::Duration timeout =
      options.connect_timeout.value_or(options.timeout);
  const Deadline deadline = Deadline::After(timeout);
  // Runs for as long as something accepts connections but fails the handshake.
  Deadline handshake_deadline = Deadline::Never();
  auto addresses = ResolveWithRetries(host, deadline);
  absl::Status last_error = addresses.status();
  if (absl::IsResourceExhausted(last_error)) return last_error;
  while (addresses.ok()) {
    bool accepted = false;
    for (const std::string& address : *addresses) {
      // Limit each attempt, so that an address that silently drops packets
      // leaves time for the others.
      auto socket = ConnectTcp(
          address, port,
          std::min(deadline, Deadline::After(options.handshake_timeout)));
      last_error = socket.status();
      if (absl::IsResourceExhausted(last_error)) return last_error;
      if (!socket.ok()) continue;

      // A store that is closing accepts and then hangs up, so a failed
      // handshake is retried until handshake_deadline.
      accepted = true;
      handshake_deadline = std::min(handshake_deadline,
                                    Deadline::After(options.handshake_timeout));
      auto connection = std::make_unique<SocketConnection>(*std::move(socket));
      connection->set_deadline(std::min(deadline, handshake_deadline));
      const auto store_id = connection->HandshakeAndFindJournal();
      last_error = ConnectionPool::WithRefusalReason(
          store_id.status(), *connection, Connector(address, port));
      if (absl::IsResourceExhausted(last_error)) return last_error;
      if (last_error.ok()) {
        return FoundServer{address, std::move(connection), *store_id};
      }
      if (absl::IsDataLoss(last_error) || handshake_deadline.Expired()) {
        return FailedPrecondition(
            "the port is taken by something that does not answer as a store "
            "(%s)",
            last_error.message());
      }
    }
    if (!accepted) handshake_deadline = Deadline::Never();
    back_off.Sleep(deadline);
    // The name may move to another address, as when its host is replaced.
    if (!deadline.Expired()) {
      if (auto latest = Resolve(host, deadline); latest.ok()) {
        addresses = std::move(latest);
      }
    }
    if (deadline.Expired()) break;
  }
  return DeadlineExceeded("no store answered within %s (%s)",
                          absl::FormatDuration(timeout), last_error.message());
}

// Increments the counter by which a PyTorch host counts its workers. Unlike
// users' keys, that counter's key has no leading slash.
absl::Status CountAsWorker(StoreConnection& connection) {
  std::string request;
  protocol::Put(request, protocol::Opcode::kAdd);
  protocol::PutBytes(request, "init/");
  protocol::Put<int64_t>(request, 1);
  TANDEM_RETURN_IF_ERROR(connection.SendRequest(request));
  return connection.Read<int64_t>().status();
}

}  // namespace

absl::StatusOr<std::shared_ptr<TcpStore>> TcpStore::Connect(
    std::string_view host, int port, const TcpStoreOptions& options) {
  TANDEM_RETURN_IF_ERROR(
      Annotate(NormalizeHost(host).status(), "cannot connect to the store"));
  const std::string location = "at " + HostPort(host, port);
  const std::string context = "cannot connect to the store " + location;
  if (port < 1 || port > 65535) {
    return InvalidArgument("%s: a port is from 1 to 65535", context);
  }
  absl::StatusOr<FoundServer> server = FindServer(host, port, options);
  TANDEM_RETURN_IF_ERROR(Annotate(server.status(), context));
  // Without a journal nothing is retried: the server has answered once, so a
  // later failure to connect means that it has gone.
  if (options.counts_as_worker && !server->store_id) {
    TANDEM_RETURN_IF_ERROR(
        Annotate(CountAsWorker(*server->connection), context));
  }
  auto pool = std::make_unique<ConnectionPool>(Connector(server->address, port),
                                               std::move(server->connection),
                                               server->store_id);
  if (options.counts_as_worker && server->store_id) {
    TANDEM_RETURN_IF_ERROR(Annotate(
        pool->WithConnection(Deadline::After(options.timeout), CountAsWorker),
        context));
  }
  return std::shared_ptr<TcpStore>(
      new TcpStore(location, options.timeout, std::move(pool)));
}

}  // namespace tandem::c10d
