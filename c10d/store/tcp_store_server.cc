#include "tandem/c10d/store/tcp_store_server.h"

#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <chrono>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "asio/io_context.hpp"
#include "asio/ip/tcp.hpp"
#include "asio/post.hpp"
#include "asio/steady_timer.hpp"
#include "asio/write.hpp"
#include "tandem/c10d/store/key_table.h"
#include "tandem/c10d/store/protocol.h"
#include "tandem/core/os/socket.h"
#include "tandem/core/status.h"
#include "tandem/core/thread.h"

namespace tandem::c10d {
namespace {

using asio::ip::tcp;

// What all connections share. One thread serves them, so it needs no lock.
struct Shared {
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
      : socket_(std::move(socket)), shared_(shared) {}
  ~Connection() override { shared_.table.Disconnect(*this); }

  // Moves on until the socket would block.
  void Serve() {
    while (socket_.is_open() && sending_.empty()) {
      if (!output().empty()) {
        Send();
      } else if (!HandleRequests()) {
        return AwaitInput();
      }
    }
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
      } else if (length.ok() &&
                 shared_.table.Handle(shared_.request, *this).ok()) {
        used += *length;
        needed_ = 1;
      } else {
        Close();
        return true;
      }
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

  void Close() {
    asio::error_code ignored;
    socket_.close(ignored);  // NOLINT(bugprone-unused-return-value)
  }

  tcp::socket socket_;
  Shared& shared_;
  std::string input_;
  size_t needed_ = 1;  // The next request is at least this long.
  bool awaiting_input_ = false;
  std::string sending_;
};

class Server final : public TcpStoreServer {
 public:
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
                           io_.run();
                         } catch (...) {  // NOLINT(bugprone-empty-catch):
                                          // it costs one connection.
                         }
                       }
                     }));
    return absl::OkStatus();
  }

 private:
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
    std::make_shared<Connection>(std::move(socket), shared_)->Serve();
  }

  Shared shared_;  // Outlives the connections, which end with io_.
  asio::io_context io_{1};
  tcp::acceptor acceptor_{io_};
  asio::steady_timer retry_{io_};
  tcp::endpoint endpoint_;
  std::thread thread_;
};

absl::StatusOr<std::unique_ptr<TcpStoreServer>> StartOn(
    const std::string& address, int port) {
  try {
    auto server = std::make_unique<Server>();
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
    std::string_view host, int port) {
  const std::string context =
      absl::StrFormat("cannot host a store on %s", HostPort(host, port));
  if (port < 0 || port > 65535) {
    return InvalidArgument("%s: a port is from 0 to 65535", context);
  }
  const auto addresses = Resolve(host, Deadline::After(absl::Seconds(30)));
  absl::Status error = addresses.status();
  // Clients try a name's addresses in the same order.
  for (const std::string& address :
       addresses.value_or(std::vector<std::string>())) {
    auto server = StartOn(address, port);
    if (server.ok()) return server;
    error = server.status();
    if (absl::IsAlreadyExists(error)) break;
  }
  return Annotate(error, context);
}

}  // namespace tandem::c10d
