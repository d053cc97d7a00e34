// Implements c10d/store/tcp_store_server.h. One thread runs an Asio event loop
// that accepts connections and serves them: see server_connection.h. Only that
// thread touches the server's state while it runs, so there are no locks.

#include "tandem/c10d/store/tcp_store_server.h"

#include <sys/eventfd.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "asio/io_context.hpp"
#include "asio/ip/tcp.hpp"
#include "asio/post.hpp"
#include "asio/steady_timer.hpp"
#include "tandem/c10d/store/journal/table_journal.h"
#include "tandem/c10d/store/server/server_connection.h"
#include "tandem/c10d/store/wire/protocol.h"
#include "tandem/core/fork/fork.h"
#include "tandem/core/os/back_off.h"
#include "tandem/core/os/busy_poller.h"
#include "tandem/core/os/host.h"
#include "tandem/core/os/limits.h"
#include "tandem/core/os/socket.h"
#include "tandem/core/status.h"
#include "tandem/core/threading/thread.h"

namespace tandem::c10d {
namespace {

using asio::ip::tcp;
using store_server::Connection;
using store_server::ConnectionsWithinUlimit;
using store_server::kMaxExcessConnections;
using store_server::Owned;
using store_server::ServerState;

// How long a server with a journal waits for a predecessor that has just been
// killed to release the journal, and after that the port.
constexpr absl::Duration kJournalLockTimeout = absl::Seconds(2);
constexpr absl::Duration kPortReleaseTimeout = absl::Milliseconds(500);

// Owns the listening socket, the event loop and the thread that runs it.
class Server {
 public:
  explicit Server(std::shared_ptr<ServerState> state)
      : state_(std::move(state)) {}
  ~Server() {
    io_.stop();
    JoinUnlessSelf(thread_);
  }

  int port() const { return endpoint_.port(); }

  // Binds to a numeric address and listens on it. Throws asio::system_error.
  void Listen(const std::string& address, int port) {
    const tcp::endpoint endpoint(asio::ip::make_address(address),
                                 static_cast<uint16_t>(port));
    Fd listener = NewSocket(endpoint.protocol().family(), SOCK_STREAM);
    if (!listener.is_open()) {
      throw asio::system_error(errno, asio::error::get_system_category());
    }
    acceptor_.emplace(io_, endpoint.protocol(), std::move(listener));
    acceptor_->set_option(tcp::acceptor::reuse_address(true));
    acceptor_->non_blocking(true);
    acceptor_->bind(endpoint);
    acceptor_->listen(SOMAXCONN);
    endpoint_ = acceptor_->local_endpoint();
    ReserveSpareFd();
  }

  // Starts the server's thread. An exception in a handler, such as bad_alloc,
  // loses only that handler's connection, and the loop continues.
  absl::Status Run() {
    TANDEM_ASSIGN_OR_RETURN(
        thread_, StartThread(
                     "tandem-store",
                     [this] {
                       AcceptAll();
                       while (!io_.stopped()) {
                         try {
                           ServeBurst();
                         } catch (...) {  // NOLINT(bugprone-empty-catch)
                         }
                       }
                     }));
    return absl::OkStatus();
  }

 private:
  // Sleeps until one handler has run, and then busy-polls for more until none
  // has been ready for protocol::kBusyPollTime.
  void ServeBurst() {
    io_.run_one();
    for (busy_poller_.StartPolling(); busy_poller_.YieldAndKeepPolling();) {
      if (io_.poll() > 0) busy_poller_.StartPolling();
    }
  }

  void ReserveSpareFd() {
    if (!spare_fd_.is_open()) spare_fd_ = Fd(eventfd(0, EFD_CLOEXEC));
  }

  // Accepts one connection from the backlog. Returns 0, or else the errno.
  int AcceptOne(const absl::Status& shortage) {
    Fd client = TryAccept(acceptor_->fd());
    if (!client.is_open()) return errno;
    asio::post(io_, [this, fd = std::move(client), shortage]() mutable {
      Admit(std::move(fd), shortage);
    });
    return 0;
  }

  // Accepts every connection in the backlog, and arranges to be called again.
  void AcceptAll() {
    ReserveSpareFd();
    int error = 0;
    while (error == 0) error = AcceptOne(absl::OkStatus());
    if ((error == EMFILE || error == ENFILE) && spare_fd_.is_open()) {
      spare_fd_ = Fd();
      error = AcceptOne(SystemError("its server cannot accept more", error));
      ReserveSpareFd();
    }
    const auto resume = [this](asio::error_code) { AcceptAll(); };
    if (error == EAGAIN) {
      return acceptor_->async_wait(tcp::acceptor::wait_read, resume);
    }
    // The process is most likely out of descriptors. Retry shortly; the clients
    // wait in the backlog meanwhile.
    accept_retry_timer_.expires_after(std::chrono::milliseconds(10));
    accept_retry_timer_.async_wait(resume);
  }

  // Starts to serve an accepted socket. Closes the oldest excess connection if
  // there are too many.
  void Admit(Fd client, const absl::Status& shortage) {
    const auto connection = std::make_shared<Connection>(
        io_, endpoint_.protocol(), std::move(client), *state_, shortage);
    if (connection->is_excess()) {
      state_->excess_connections.push_back(connection);
    }
    if (state_->excess_connections.size() > kMaxExcessConnections) {
      if (const auto oldest = state_->excess_connections.front().lock()) {
        oldest->Close();
      }
      state_->excess_connections.pop_front();
    }
    connection->Serve();
  }

  // Declared before io_, so that it outlives the connections that io_ owns.
  const std::shared_ptr<ServerState> state_;
  BusyPoller busy_poller_{protocol::kBusyPollTime};
  asio::io_context io_{1};
  std::optional<Owned<tcp::acceptor>> acceptor_;
  asio::steady_timer accept_retry_timer_{io_};
  tcp::endpoint endpoint_;
  // Reserves a descriptor with which to tell a client that no other is left.
  Fd spare_fd_;
  std::thread thread_;
};

// The user's handle to a Server. Dropping it in a child leaves the server
// alone.
struct ServerHandle final : TcpStoreServer {
  explicit ServerHandle(std::shared_ptr<ServerState> state)
      : server(new Server(std::move(state))) {}
  int port() const override { return server->port(); }

  const std::unique_ptr<Server, DeleteUnlessInherited> server;
};

// Starts a server on one numeric address, and converts Asio's exceptions to a
// Status.
absl::StatusOr<std::unique_ptr<TcpStoreServer>> StartOn(
    const std::string& address, int port,
    const std::shared_ptr<ServerState>& state) {
  try {
    auto handle = std::make_unique<ServerHandle>(state);
    handle->server->Listen(address, port);
    TANDEM_RETURN_IF_ERROR(handle->server->Run());
    return handle;
  } catch (const asio::system_error& error) {
    if (error.code() == asio::error::address_in_use) {
      return absl::AlreadyExistsError(
          "the port is taken by another program or job");
    }
    absl::Status shortage = SystemError("listen", error.code().value());
    if (absl::IsResourceExhausted(shortage)) return shortage;
    return absl::UnavailableError(error.code().message());
  }
}

// Replays the journal that the options name into the table.
absl::Status OpenJournal(ServerState& state) {
  TANDEM_ASSIGN_OR_RETURN(
      state.journal,
      TableJournal::Open(state.options.journal,
                         Deadline::After(kJournalLockTimeout), state.table));
  return state.options.sync_journal ? state.journal->Sync() : absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::unique_ptr<TcpStoreServer>> TcpStoreServer::Start(
    std::string_view host, int port, const TcpStoreServerOptions& options) {
  TANDEM_RETURN_IF_ERROR(
      Annotate(NormalizeHost(host).status(), "cannot host a store"));
  const std::string context =
      absl::StrFormat("cannot host a store on %s", HostPort(host, port));
  if (port < 0 || port > 65535) {
    return InvalidArgument("%s: a port is from 0 to 65535", context);
  }
  if (options.max_connections < 1) {
    return InvalidArgument("%s: max_connections is %d", context,
                           options.max_connections);
  }
  if (options.sync_journal && options.journal.empty()) {
    return InvalidArgument("%s: sync_journal needs a journal", context);
  }
  TcpStoreServerOptions limits = options;
  limits.max_connections =
      std::min(options.max_connections, ConnectionsWithinUlimit());
  // The server may hold twice max_bytes, and the rest of the process needs
  // some.
  if (options.max_bytes == TcpStoreServerOptions().max_bytes) {
    limits.max_bytes = std::min(options.max_bytes, UsableMemoryBytes() / 4);
  }

  const auto addresses = Resolve(host, Deadline::After(absl::Seconds(30)));
  TANDEM_RETURN_IF_ERROR(Annotate(addresses.status(), context));
  const auto state = std::make_shared<ServerState>(limits);
  const bool has_journal = !options.journal.empty();
  if (has_journal) {
    TANDEM_RETURN_IF_ERROR(Annotate(OpenJournal(*state), context));
  }
  const Deadline port_deadline =
      Deadline::After(has_journal ? kPortReleaseTimeout : absl::ZeroDuration());
  const BackOff back_off(absl::Milliseconds(1), absl::Milliseconds(20));
  absl::Status error;
  // Listen on the first address that works. Clients try a name's addresses in
  // the same order, so they would reach whatever holds the port on an earlier
  // one: stop if the port is taken.
  for (const std::string& address : *addresses) {
    auto server = StartOn(address, port, state);
    while (absl::IsAlreadyExists(server.status()) && !port_deadline.Expired()) {
      back_off.Sleep(port_deadline);
      server = StartOn(address, port, state);
    }
    if (server.ok()) return server;
    error = server.status();
    if (absl::IsAlreadyExists(error)) break;
  }
  return Annotate(error, context);
}

}  // namespace tandem::c10d
