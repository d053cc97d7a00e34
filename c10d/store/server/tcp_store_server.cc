#include "tandem/c10d/store/tcp_store_server.h"

#include <sys/resource.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <deque>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "asio/io_context.hpp"
#include "asio/ip/tcp.hpp"
#include "asio/post.hpp"
#include "asio/steady_timer.hpp"
#include "asio/write.hpp"
#include "tandem/c10d/store/server/key_table.h"
#include "tandem/c10d/store/wire/protocol.h"
#include "tandem/core/os/busy_poller.h"
#include "tandem/core/os/socket.h"
#include "tandem/core/status.h"
#include "tandem/core/threading/thread.h"

namespace tandem::c10d {
namespace {

using asio::ip::tcp;

constexpr size_t kMaxGuests = 64;

class Connection;

// What all connections share. One thread serves them, so it needs no lock.
struct Shared {
  explicit Shared(const TcpStoreServerOptions& limits)
      : options(limits), table(limits.max_bytes) {}

  const TcpStoreServerOptions options;
  int connections = 0;
  size_t buffered_bytes = 0;
  // Those beyond the limit, which stay only to be told so. Oldest first.
  std::deque<std::weak_ptr<Connection>> guests;
  KeyTable table;
  protocol::Request request;
  std::array<char, 65536> read_buffer;
};

// Kept alive by its pending handlers.
//
// It reads only while it has nothing to send, so a client that never reads
// holds one request and one batch of replies, and no more. Input lands in the
// shared buffer, so an idle client holds no buffer at all.
class Connection final : public KeyTable::Client,
                         public std::enable_shared_from_this<Connection> {
 public:
  Connection(tcp::socket socket, Shared& shared)
      : socket_(std::move(socket)),
        shared_(shared),
        is_guest_(shared.connections >= shared.options.max_connections) {
    if (!is_guest_) ++shared_.connections;
  }
  ~Connection() override { Close(); }

  bool is_guest() const { return is_guest_; }

  void Close() {
    if (!socket_.is_open()) return;
    asio::error_code ignored;
    socket_.close(ignored);  // NOLINT(bugprone-unused-return-value)
    if (!is_guest_) --shared_.connections;
    shared_.buffered_bytes -= std::exchange(charged_bytes_, 0);
    shared_.table.Disconnect(*this);
  }

  // Moves on until the socket would block.
  void Serve() {
    while (socket_.is_open() && sending_.empty()) {
      if (!output().empty()) {
        Send();
      } else if (!HandleRequests()) {
        AwaitInput();
        break;
      }
    }
    ChargeForBuffers();
  }

 private:
  static constexpr size_t kReplyBatchBytes = 65536;

  void OnWoken() override {
    asio::post(socket_.get_executor(),
               [self = shared_from_this()] { self->Serve(); });
  }

  // Returns false if it needs more input.
  bool HandleRequests() {
    size_t used = 0;
    while (input_.size() - used >= needed_ &&
           output().size() < kReplyBatchBytes) {
      const std::string_view rest = std::string_view(input_).substr(used);
      const absl::StatusOr<size_t> length =
          protocol::ParseRequest(rest, shared_.request);
      if (length.ok() && *length > rest.size()) {
        needed_ = *length;
        continue;
      }
      const absl::Status status =
          length.ok() ? Handle(shared_.request) : length.status();
      if (!status.ok()) {
        Refuse(status);
        return true;
      }
      used += *length;
      needed_ = 1;
    }
    input_.erase(0, used);
    if (input_.empty()) input_.shrink_to_fit();
    return used > 0;
  }

  void AwaitInput() {
    if (std::exchange(awaiting_input_, true)) return;
    socket_.async_wait(tcp::socket::wait_read,
                       [self = shared_from_this()](asio::error_code) {
                         self->awaiting_input_ = false;
                         self->Read();
                         self->Serve();
                       });
  }

  void Read() {
    asio::error_code error;
    const size_t count =
        socket_.read_some(asio::buffer(shared_.read_buffer), error);
    input_.append(shared_.read_buffer.data(), count);
    if (error && error != asio::error::would_block) Close();
  }

  void Send() {
    std::string replies = std::exchange(output(), {});
    asio::error_code error;
    const size_t sent = socket_.write_some(asio::buffer(replies), error);
    if (error && error != asio::error::would_block) return Close();
    if (sent == replies.size()) return;
    sending_ = std::move(replies);
    asio::async_write(socket_, asio::buffer(sending_) + sent,
                      [self = shared_from_this()](asio::error_code failure,
                                                  size_t /*count*/) {
                        std::string().swap(self->sending_);
                        if (failure) self->Close();
                        self->Serve();
                      });
  }

  absl::Status Handle(const protocol::Request& request) {
    using protocol::Opcode;
    const bool may_ask =
        !is_guest_ || request.opcode == Opcode::kValidate ||
        (request.opcode == Opcode::kGet &&
         request.keys[0].starts_with(protocol::kRefusalPrefix));
    // A ping gives the client the number under which it can ask why.
    if (may_ask || request.opcode == Opcode::kPing) {
      TANDEM_RETURN_IF_ERROR(shared_.table.Handle(request, *this));
    }
    if (may_ask) return absl::OkStatus();
    return ResourceExhausted(
        "the store has reached its limit of %d connections",
        shared_.options.max_connections);
  }

  void ChargeForBuffers() {
    constexpr size_t kFreeBytes = size_t{128} << 10;
    if (!socket_.is_open()) return;
    const size_t held =
        input_.size() + output().size() + sending_.size() + awaited_bytes();
    const size_t charge = held - std::min(held, kFreeBytes);
    shared_.buffered_bytes += charge - std::exchange(charged_bytes_, charge);
    if (charge > 0 && shared_.buffered_bytes > shared_.options.max_bytes) {
      Refuse(
          ResourceExhausted("requests and replies on their way exceed the "
                            "store's limit of %d bytes",
                            shared_.options.max_bytes));
    }
  }

  void Refuse(const absl::Status& reason) {
    shared_.table.NoteRefusal(*this, reason);
    Close();
  }

  tcp::socket socket_;
  Shared& shared_;
  const bool is_guest_;
  size_t charged_bytes_ = 0;
  std::string input_;
  size_t needed_ = 1;  // The next request is at least this long.
  bool awaiting_input_ = false;
  std::string sending_;
};

class Server final : public TcpStoreServer {
 public:
  explicit Server(const TcpStoreServerOptions& options) : shared_(options) {}
  ~Server() override {
    io_.stop();
    JoinUnlessSelf(thread_);
  }

  int port() const override { return endpoint_.port(); }

  // Throws asio::system_error.
  void Listen(const std::string& address, int port) {
    const tcp::endpoint endpoint(asio::ip::make_address(address),
                                 static_cast<uint16_t>(port));
    // Asio's own sockets would be inherited by the programs that we start.
    const int listener =
        socket(endpoint.protocol().family(), SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (listener < 0) {
      throw asio::system_error(errno, asio::error::get_system_category());
    }
    acceptor_ = tcp::acceptor(io_, endpoint.protocol(), listener);
    acceptor_.set_option(tcp::acceptor::reuse_address(true));
    acceptor_.non_blocking(true);
    acceptor_.bind(endpoint);
    acceptor_.listen(SOMAXCONN);
    endpoint_ = acceptor_.local_endpoint();
  }

  absl::Status Run() {
    TANDEM_ASSIGN_OR_RETURN(
        thread_, StartThread(
                     "tandem-store",
                     [this] {
                       AcceptAll();
                       while (!io_.stopped()) {
                         try {
                           ServeBurst();
                         } catch (...) {  // NOLINT(bugprone-empty-catch):
                                          // it costs one connection.
                         }
                       }
                     }));
    return absl::OkStatus();
  }

 private:
  void ServeBurst() {
    io_.run_one();
    for (busy_poller_.Begin(); busy_poller_.Continue();) {
      if (io_.poll() > 0) busy_poller_.Begin();
    }
  }

  void AcceptAll() {
    while (true) {
      const int client =
          accept4(acceptor_.native_handle(), nullptr, nullptr, SOCK_CLOEXEC);
      if (client < 0) break;
      asio::post(io_,
                 [this, fd = Fd(client)]() mutable { Admit(std::move(fd)); });
    }
    const auto resume = [this](asio::error_code) { AcceptAll(); };
    if (errno == EAGAIN) {
      return acceptor_.async_wait(tcp::acceptor::wait_read, resume);
    }
    // Out of descriptors, most likely. The clients wait in the backlog.
    retry_.expires_after(std::chrono::milliseconds(10));
    retry_.async_wait(resume);
  }

  void Admit(Fd client) {
    tcp::socket socket(io_, endpoint_.protocol(), client.get());
    client.release();
    socket.non_blocking(true);
    socket.set_option(tcp::no_delay(true));
    const auto connection =
        std::make_shared<Connection>(std::move(socket), shared_);
    if (connection->is_guest()) shared_.guests.push_back(connection);
    if (shared_.guests.size() > kMaxGuests) {
      if (const auto oldest = shared_.guests.front().lock()) oldest->Close();
      shared_.guests.pop_front();
    }
    connection->Serve();
  }

  Shared shared_;  // Outlives the connections, which end with io_.
  BusyPoller busy_poller_{protocol::kBusyPollTime};
  asio::io_context io_{1};
  tcp::acceptor acceptor_{io_};
  asio::steady_timer retry_{io_};
  tcp::endpoint endpoint_;
  std::thread thread_;
};

absl::StatusOr<std::unique_ptr<TcpStoreServer>> StartOn(
    const std::string& address, int port,
    const TcpStoreServerOptions& options) {
  try {
    auto server = std::make_unique<Server>(options);
    server->Listen(address, port);
    TANDEM_RETURN_IF_ERROR(server->Run());
    return server;
  } catch (const asio::system_error& error) {
    if (error.code() == asio::error::address_in_use) {
      return absl::AlreadyExistsError(
          "the port is taken by another program or job");
    }
    return absl::UnavailableError(error.code().message());
  }
}

}  // namespace

absl::StatusOr<std::unique_ptr<TcpStoreServer>> TcpStoreServer::Start(
    std::string_view host, int port, const TcpStoreServerOptions& options) {
  const std::string context =
      absl::StrFormat("cannot host a store on %s", HostPort(host, port));
  if (port < 0 || port > 65535) {
    return InvalidArgument("%s: a port is from 0 to 65535", context);
  }
  if (options.max_connections < 1) {
    return InvalidArgument("%s: max_connections is %d", context,
                           options.max_connections);
  }
  rlimit descriptors = {};
  getrlimit(RLIMIT_NOFILE, &descriptors);
  const rlim_t spare =
      descriptors.rlim_cur -
      std::min<rlim_t>(2 * kMaxGuests, descriptors.rlim_cur / 2);
  TcpStoreServerOptions limits = options;
  limits.max_connections =
      static_cast<int>(std::min<rlim_t>(options.max_connections, spare));

  const auto addresses = Resolve(host, Deadline::After(absl::Seconds(30)));
  absl::Status error = addresses.status();
  // Clients try a name's addresses in the same order.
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
