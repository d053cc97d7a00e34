// Implements c10d/store/tcp_store_server.h. One thread runs an Asio event loop
// that accepts connections, parses their requests and passes them to a
// KeyTable. Only that thread touches the server's state while it runs, so there
// are no locks.

#include "tandem/c10d/store/tcp_store_server.h"

#include <sys/eventfd.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <deque>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "asio/io_context.hpp"
#include "asio/ip/tcp.hpp"
#include "asio/post.hpp"
#include "asio/steady_timer.hpp"
#include "tandem/c10d/store/server/input_buffer.h"
#include "tandem/c10d/store/server/key_table.h"
#include "tandem/c10d/store/server/transit_allowance.h"
#include "tandem/c10d/store/wire/protocol.h"
#include "tandem/core/fork/fork.h"
#include "tandem/core/os/busy_poller.h"
#include "tandem/core/os/host.h"
#include "tandem/core/os/limits.h"
#include "tandem/core/os/socket.h"
#include "tandem/core/status.h"
#include "tandem/core/threading/thread.h"

namespace tandem::c10d {
namespace {

using asio::ip::tcp;

// How many connections beyond max_connections may be open at once. Such an
// excess connection is accepted only so that its client can learn why it is
// refused.
constexpr size_t kMaxExcessConnections = 64;

// A connection that has moved no bytes for this long is among the first to be
// evicted when memory is short. See TransitAllowance.
constexpr absl::Duration kStallTime = absl::Milliseconds(100);

// An Asio socket or acceptor whose descriptor an Fd owns, so that a child made
// by fork closes it.
template <typename Socket>
class Owned : public Socket {
 public:
  Owned(asio::io_context& io, const tcp& protocol, Fd fd)
      : Socket(io, protocol, fd.get()), fd_(std::move(fd)) {}
  ~Owned() { Close(); }

  const Fd& fd() const { return fd_; }

  // Cancels the pending operations, and closes the descriptor.
  void Close() {
    asio::error_code ignored;
    Socket::release(ignored);
    fd_ = Fd();
  }

 private:
  Fd fd_;
};

// Returns how many connections `ulimit -n` allows. It leaves descriptors for
// the excess connections, and as many again for the rest of the process.
int ConnectionsWithinUlimit() {
  const size_t limit = MaxDescriptors();
  return static_cast<int>(limit -
                          std::min(2 * kMaxExcessConnections, limit / 2));
}

class Connection;

// The state that all connections of one server share.
struct ServerState {
  explicit ServerState(const TcpStoreServerOptions& limits)
      : options(limits),
        allowance(limits.max_bytes, kStallTime),
        table(limits.max_bytes) {}

  const TcpStoreServerOptions options;
  // The open connections, not counting the excess ones.
  int connections = 0;
  TransitAllowance allowance;
  // The most recent connections beyond the limit, oldest first.
  std::deque<std::weak_ptr<Connection>> excess_connections;
  KeyTable table;
  // Scratch space for the request being handled, and for reads from sockets.
  protocol::Request request;
  std::array<char, 65536> read_buffer;
};

// The server's end of one client's connection. Its pending Asio handlers own
// it, so it is destroyed when none is left.
//
// It reads only while it has nothing to send, so a client that never reads its
// replies makes the server hold one request and one batch of replies at most.
// Reads go through the shared buffer, so an idle client holds no buffer at all.
// What it does hold is charged to the allowance before it is allocated.
class Connection final : public KeyTable::Client,
                         public TransitAllowance::Holder,
                         public std::enable_shared_from_this<Connection> {
 public:
  // `shortage` is an error if the process had no descriptor for `socket` but
  // its spare one.
  Connection(asio::io_context& io, const tcp& protocol, Fd socket,
             ServerState& state, absl::Status shortage)
      : socket_(io, protocol, std::move(socket)),
        state_(state),
        shortage_(std::move(shortage)),
        is_excess_(!shortage_.ok() ||
                   state.connections >= state.options.max_connections) {
    socket_.non_blocking(true);
    socket_.set_option(tcp::no_delay(true));
    if (!is_excess_) ++state_.connections;
  }
  ~Connection() override { Close(); }

  // Returns whether the connection arrived when max_connections were open, or
  // no descriptor was left.
  bool is_excess() const { return is_excess_; }

  // Closes the socket, cancels any pending wait, frees the buffers and releases
  // the connection's share of the limits. Does nothing if the socket is already
  // closed.
  void Close() {
    if (!socket_.is_open()) return;
    socket_.Close();
    if (!is_excess_) --state_.connections;
    state_.table.Disconnect(*this);
    input_.Clear();
    std::string().swap(output());
    std::string().swap(sending_);
    state_.allowance.Release(*this);
  }

  // Sends replies and handles requests until the socket would block, and
  // arranges to be called again when it is ready.
  void Serve() {
    while (socket_.is_open() && sending_.empty()) {
      if (!output().empty()) {
        sending_.swap(output());
        Send();
      } else if (!HandleRequests()) {
        AwaitInput();
        break;
      }
    }
    if (!socket_.is_open()) return;
    // Give back what has been freed, and show that this connection is active.
    if (const absl::Status status = MakeRoom(0); !status.ok()) Refuse(status);
  }

 private:
  // Once this many bytes of replies have built up, they are sent before more
  // requests are handled. One read and one batch of small replies then fit in
  // TransitAllowance::kUnchargedBytes.
  static constexpr size_t kReplyBatchBytes = 16384;

  void OnWoken() override {
    asio::post(socket_.get_executor(),
               [self = shared_from_this()] { self->Serve(); });
  }

  absl::Status MakeRoom(size_t bytes) override {
    return state_.allowance.Charge(*this, input_.size() + output().capacity() +
                                              sending_.capacity() +
                                              awaited_bytes() + bytes);
  }

  void Evict(const absl::Status& reason) override { Refuse(reason); }

  // Handles the complete requests in input_, up to one batch of replies.
  // Refuses the client if a request fails. Returns false if there was no
  // complete request.
  bool HandleRequests() {
    size_t used = 0;
    while (used < input_.size() && output().size() < kReplyBatchBytes) {
      const std::string_view rest = input_.view().substr(used);
      const absl::StatusOr<size_t> length =
          protocol::ParseRequest(rest, state_.request, parse_progress_);
      if (length.ok() && *length > rest.size()) break;
      const absl::Status status =
          length.ok() ? Handle(state_.request) : length.status();
      if (!status.ok()) {
        Refuse(status);
        return true;
      }
      used += *length;
    }
    input_.RemovePrefix(used);
    return used > 0;
  }

  // Arranges for Read and Serve to run when the socket becomes readable, unless
  // that is already arranged.
  void AwaitInput() {
    if (std::exchange(awaiting_input_, true)) return;
    socket_.async_wait(tcp::socket::wait_read,
                       [self = shared_from_this()](asio::error_code) {
                         self->awaiting_input_ = false;
                         self->Read();
                         self->Serve();
                       });
  }

  // Appends the available bytes to input_, or closes the connection if the
  // client has hung up.
  void Read() {
    asio::error_code error;
    const size_t count =
        socket_.read_some(asio::buffer(state_.read_buffer), error);
    if (error && error != asio::error::would_block) return Close();
    absl::Status status = MakeRoom(count);
    if (status.ok()) status = input_.Append({state_.read_buffer.data(), count});
    if (!status.ok()) Refuse(status);
  }

  // Writes the rest of sending_, and frees it. If the socket does not take it
  // all, arranges for Send and Serve to run when the socket becomes writable.
  void Send() {
    asio::error_code error;
    sent_ += socket_.write_some(asio::buffer(sending_) + sent_, error);
    if (error && error != asio::error::would_block) return Close();
    if (sent_ == sending_.size()) {
      sent_ = 0;
      return std::string().swap(sending_);
    }
    socket_.async_wait(tcp::socket::wait_write,
                       [self = shared_from_this()](asio::error_code) {
                         self->Send();
                         self->Serve();
                       });
  }

  // Passes `request` to the table. An excess connection may only validate and
  // get a refusal key; any other request fails with ResourceExhausted.
  absl::Status Handle(const protocol::Request& request) {
    using protocol::Opcode;
    const bool is_allowed =
        !is_excess_ || request.opcode == Opcode::kValidate ||
        (request.opcode == Opcode::kGet &&
         request.keys[0].starts_with(protocol::kRefusalPrefix));
    // The table sees even an excess connection's PING, since its number names
    // the key under which the refusal is recorded.
    if (is_allowed || request.opcode == Opcode::kPing) {
      TANDEM_RETURN_IF_ERROR(state_.table.Handle(request, *this));
    }
    if (is_allowed) return absl::OkStatus();
    TANDEM_RETURN_IF_ERROR(shortage_);
    const int limit = state_.options.max_connections;
    return ResourceExhausted(
        "the store has reached its limit of %d connections%s", limit,
        limit == ConnectionsWithinUlimit() ? DescribeDescriptorLimit() : "");
  }

  // Hangs up on the client, and records `reason` for it to ask about.
  void Refuse(const absl::Status& reason) {
    state_.table.RecordRefusal(*this, reason);
    Close();
  }

  Owned<tcp::socket> socket_;
  ServerState& state_;
  const absl::Status shortage_;
  const bool is_excess_;
  InputBuffer input_;
  // Of the incomplete request at the start of input_.
  protocol::ParseProgress parse_progress_;
  bool awaiting_input_ = false;
  // The replies that are being sent, if any, and how many of their bytes have
  // gone.
  std::string sending_;
  size_t sent_ = 0;
};

// Owns the listening socket, the event loop and the thread that runs it.
class Server {
 public:
  explicit Server(const TcpStoreServerOptions& options) : state_(options) {}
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
        io_, endpoint_.protocol(), std::move(client), state_, shortage);
    if (connection->is_excess()) {
      state_.excess_connections.push_back(connection);
    }
    if (state_.excess_connections.size() > kMaxExcessConnections) {
      if (const auto oldest = state_.excess_connections.front().lock()) {
        oldest->Close();
      }
      state_.excess_connections.pop_front();
    }
    connection->Serve();
  }

  // Declared before io_, so that it outlives the connections that io_ owns.
  ServerState state_;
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
  explicit ServerHandle(const TcpStoreServerOptions& options)
      : server(new Server(options)) {}
  int port() const override { return server->port(); }

  const std::unique_ptr<Server, DeleteUnlessInherited> server;
};

// Starts a server on one numeric address, and converts Asio's exceptions to a
// Status.
absl::StatusOr<std::unique_ptr<TcpStoreServer>> StartOn(
    const std::string& address, int port,
    const TcpStoreServerOptions& options) {
  try {
    auto handle = std::make_unique<ServerHandle>(options);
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
  TcpStoreServerOptions limits = options;
  limits.max_connections =
      std::min(options.max_connections, ConnectionsWithinUlimit());
  // The server may hold twice max_bytes, and the rest of the process needs
  // some.
  if (options.max_bytes == TcpStoreServerOptions().max_bytes) {
    limits.max_bytes = std::min(options.max_bytes, UsableMemoryBytes() / 4);
  }

  const auto addresses = Resolve(host, Deadline::After(absl::Seconds(30)));
  absl::Status error = addresses.status();
  // Listen on the first address that works. Clients try a name's addresses in
  // the same order, so they would reach whatever holds the port on an earlier
  // one: stop if the port is taken.
  for (const std::string& address :
       addresses.value_or(std::vector<std::string>())) {
    auto server = StartOn(address, port, limits);
    if (server.ok()) return server;
    error = server.status();
    if (absl::IsAlreadyExists(error)) break;
  }
  return Annotate(error, context);
}

}  // namespace tandem::c10d
