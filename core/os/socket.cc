#include "tandem/core/os/socket.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <memory>
#include <utility>

#include "absl/functional/function_ref.h"
#include "tandem/core/future.h"
#include "tandem/core/os/host.h"
#include "tandem/core/status.h"
#include "tandem/core/threading/thread.h"

namespace tandem {
namespace {

constexpr int kSocketFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;

using AddressList = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

// Calls getaddrinfo for stream sockets, with the AI_* options in `flags`.
absl::StatusOr<AddressList> LookUp(const std::string& host, int port,
                                   int flags) {
  const addrinfo hints = {.ai_flags = flags | AI_NUMERICSERV,
                          .ai_socktype = SOCK_STREAM};
  addrinfo* list = nullptr;
  errno = 0;
  const int error =
      getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &list);
  if (error == 0) return AddressList(list, freeaddrinfo);
  // With no descriptor for its files, getaddrinfo may call any name unknown.
  if (error == EAI_MEMORY || errno == EMFILE || errno == ENFILE) {
    return SystemError("getaddrinfo", error == EAI_MEMORY ? ENOMEM : errno);
  }
  return absl::Status(error == EAI_AGAIN ? absl::StatusCode::kUnavailable
                                         : absl::StatusCode::kInvalidArgument,
                      absl::StrFormat("cannot resolve the host \"%s\": %s",
                                      host, gai_strerror(error)));
}

// Looks up `host` and returns its addresses as text. Unless `flags` has
// AI_NUMERICHOST, this may block for as long as the name service takes.
absl::StatusOr<std::vector<std::string>> NumericAddresses(
    const std::string& host, int flags) {
  TANDEM_ASSIGN_OR_RETURN(const AddressList list, LookUp(host, 0, flags));
  std::vector<std::string> addresses;
  for (const addrinfo* entry = list.get(); entry != nullptr;
       entry = entry->ai_next) {
    std::array<char, NI_MAXHOST> text;
    if (getnameinfo(entry->ai_addr, entry->ai_addrlen, text.data(), text.size(),
                    nullptr, 0, NI_NUMERICHOST) == 0) {
      addresses.emplace_back(text.data());
    }
  }
  if (addresses.empty()) {
    return InvalidArgument("the host \"%s\" has no IP address", host);
  }
  return addresses;
}

// Returns the error for a connection that failed with the errno `error_number`,
// or with 0, that the peer closed. A lack of resources is not the peer's fault.
absl::Status Disconnected(int error_number) {
  absl::Status own = SystemError("socket", error_number);
  if (absl::IsResourceExhausted(own)) return own;
  return absl::UnavailableError(error_number == 0
                                    ? "the connection was closed"
                                    : std::strerror(error_number));
}

// Repeats `attempt`, a nonblocking send or receive, until it moves at least one
// byte, and returns how many it moved. Between attempts, waits for the poll()
// event `event`.
absl::StatusOr<size_t> RetryUntilProgress(
    const Fd& socket, int event, Deadline deadline,
    absl::FunctionRef<ssize_t()> attempt) {
  while (true) {
    const ssize_t count = attempt();
    if (count > 0) return count;
    if (count == 0) return Disconnected(0);
    if (errno == EAGAIN) {
      TANDEM_RETURN_IF_ERROR(AwaitReady(socket.get(), event, deadline));
    } else if (errno != EINTR) {
      return Disconnected(errno);
    }
  }
}

// Returns whether both ends of `socket` are the same. A client that keeps
// retrying a port of its own host with no listener is sooner or later given
// that very port as its source, and TCP then connects it to itself.
bool IsConnectedToItself(const Fd& socket) {
  sockaddr_storage local = {};
  sockaddr_storage remote = {};
  socklen_t length = sizeof(local);
  return getsockname(socket.get(), reinterpret_cast<sockaddr*>(&local),
                     &length) == 0 &&
         getpeername(socket.get(), reinterpret_cast<sockaddr*>(&remote),
                     &length) == 0 &&
         std::memcmp(static_cast<void*>(&local), static_cast<void*>(&remote),
                     length) == 0;
}

// Makes a local socket, and binds or connects it to the abstract name `name`.
absl::StatusOr<Fd> OpenLocalSocket(std::string_view name,
                                   int (*bind_or_connect)(int, const sockaddr*,
                                                          socklen_t)) {
  sockaddr_un address = {.sun_family = AF_UNIX};
  if (name.size() >= sizeof(address.sun_path)) {
    return InvalidArgument("the socket name \"%s\" is too long", name);
  }
  // A leading zero byte puts the name in the abstract namespace.
  name.copy(address.sun_path + 1, name.size());
  const auto length =
      static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + name.size());
  Fd local = NewSocket(AF_UNIX, SOCK_STREAM);
  if (!local.is_open()) return SystemError("socket");
  if (bind_or_connect(local.get(), reinterpret_cast<const sockaddr*>(&address),
                      length) != 0) {
    return SystemError(absl::StrFormat("local socket %s", name));
  }
  return local;
}

bool PeerIsSameUser(const Fd& socket) {
  ucred peer = {};
  socklen_t length = sizeof(peer);
  return getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &length) ==
             0 &&
         peer.uid == geteuid();
}

// The buffers for sending or receiving `bytes` with one descriptor.
struct FdMessage {
  explicit FdMessage(absl::Span<char> bytes)
      : data{bytes.data(), bytes.size()} {}

  iovec data;
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control = {};
  // The length leaves no room for a second descriptor, so the kernel drops one.
  msghdr header = {.msg_iov = &data,
                   .msg_iovlen = 1,
                   .msg_control = control.data(),
                   .msg_controllen = CMSG_LEN(sizeof(int))};
};

}  // namespace

Fd NewSocket(int family, int type) {
  return Fd::Open([&] { return socket(family, type | kSocketFlags, 0); });
}

Fd TryAccept(const Fd& listener) {
  return Fd::Open(
      [&] { return accept4(listener.get(), nullptr, nullptr, kSocketFlags); });
}

std::string HostPort(std::string_view host, int port) {
  const std::string name = NormalizeHost(host).value_or(std::string(host));
  return name.find(':') == std::string::npos
             ? absl::StrFormat("%s:%d", name, port)
             : absl::StrFormat("[%s]:%d", name, port);
}

absl::StatusOr<std::vector<std::string>> Resolve(std::string_view host,
                                                 Deadline deadline) {
  TANDEM_ASSIGN_OR_RETURN(const std::string name, NormalizeHost(host));
  if (auto numeric = NumericAddresses(name, AI_NUMERICHOST); numeric.ok()) {
    return numeric;
  }
  // getaddrinfo cannot be interrupted, so it runs on a thread that can be
  // abandoned at the deadline.
  Promise<std::vector<std::string>> promise;
  const auto addresses = promise.future();
  auto resolve = [name, promise = std::move(promise)]() mutable {
    promise.Set(NumericAddresses(name, 0));
  };
  TANDEM_ASSIGN_OR_RETURN(std::thread thread,
                          StartThread("tandem-resolve", std::move(resolve)));
  if (!addresses.WaitFor(deadline.Remaining())) {
    thread.detach();
    return DeadlineExceeded("timed out resolving the host \"%s\"", name);
  }
  thread.join();
  return addresses.Wait();
}

absl::StatusOr<Fd> ConnectTcp(const std::string& address, int port,
                              Deadline deadline) {
  TANDEM_ASSIGN_OR_RETURN(const AddressList target,
                          LookUp(address, port, AI_NUMERICHOST));
  Fd tcp = NewSocket(target->ai_family, SOCK_STREAM);
  if (!tcp.is_open()) return SystemError("socket");
  const int on = 1;
  setsockopt(tcp.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
  // Without this, a socket that has connected to itself could keep the server
  // from binding that port.
  setsockopt(tcp.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
  int error =
      connect(tcp.get(), target->ai_addr, target->ai_addrlen) == 0 ? 0 : errno;
  if (error == EINPROGRESS) {
    TANDEM_RETURN_IF_ERROR(AwaitReady(tcp.get(), POLLOUT, deadline));
    socklen_t length = sizeof(error);
    getsockopt(tcp.get(), SOL_SOCKET, SO_ERROR, &error, &length);
  }
  if (error != 0) return Disconnected(error);
  if (IsConnectedToItself(tcp)) return Disconnected(ECONNREFUSED);
  return tcp;
}

absl::StatusOr<Fd> ListenLocal(std::string_view name) {
  TANDEM_ASSIGN_OR_RETURN(Fd listener, OpenLocalSocket(name, bind));
  if (listen(listener.get(), SOMAXCONN) != 0) return SystemError("listen");
  return listener;
}

absl::StatusOr<Fd> AcceptLocal(const Fd& listener, Deadline deadline) {
  while (true) {
    TANDEM_RETURN_IF_ERROR(AwaitReady(listener.get(), POLLIN, deadline));
    Fd peer = TryAccept(listener);
    if (peer.is_open()) {
      if (PeerIsSameUser(peer)) return peer;
    } else if (errno != EAGAIN && errno != EINTR && errno != ECONNABORTED) {
      return SystemError("accept");
    }
    if (deadline.Expired()) return absl::DeadlineExceededError("timed out");
  }
}

absl::StatusOr<Fd> ConnectLocal(std::string_view name) {
  TANDEM_ASSIGN_OR_RETURN(Fd peer, OpenLocalSocket(name, connect));
  if (!PeerIsSameUser(peer)) {
    return absl::PermissionDeniedError(
        absl::StrFormat("local socket %s belongs to another user", name));
  }
  return peer;
}

absl::StatusOr<bool> HasLocalListener(std::string_view name) {
  const auto connect_or_find_full = [](int fd, const sockaddr* address,
                                       socklen_t length) {
    return connect(fd, address, length) == 0 || errno == EAGAIN ? 0 : -1;
  };
  const absl::Status status =
      OpenLocalSocket(name, connect_or_find_full).status();
  if (absl::IsUnavailable(status)) return false;  // The connection was refused.
  TANDEM_RETURN_IF_ERROR(status);
  return true;
}

absl::Status Send(const Fd& socket, std::string_view bytes, Deadline deadline) {
  const auto attempt = [&] {
    return send(socket.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
  };
  while (!bytes.empty()) {
    TANDEM_ASSIGN_OR_RETURN(
        const size_t count,
        RetryUntilProgress(socket, POLLOUT, deadline, attempt));
    bytes.remove_prefix(count);
  }
  return absl::OkStatus();
}

absl::StatusOr<size_t> ReceiveSome(const Fd& socket, absl::Span<char> buffer,
                                   Deadline deadline) {
  return RetryUntilProgress(socket, POLLIN, deadline, [&] {
    return recv(socket.get(), buffer.data(), buffer.size(), 0);
  });
}

absl::Status Receive(const Fd& socket, absl::Span<char> buffer,
                     Deadline deadline) {
  while (!buffer.empty()) {
    TANDEM_ASSIGN_OR_RETURN(const size_t count,
                            ReceiveSome(socket, buffer, deadline));
    buffer.remove_prefix(count);
  }
  return absl::OkStatus();
}

ssize_t TrySendWithFd(const Fd& socket, std::string_view bytes, int fd) {
  FdMessage message({const_cast<char*>(bytes.data()), bytes.size()});
  const cmsghdr rights = {.cmsg_len = CMSG_LEN(sizeof(fd)),
                          .cmsg_level = SOL_SOCKET,
                          .cmsg_type = SCM_RIGHTS};
  std::memcpy(message.control.data(), &rights, sizeof(rights));
  std::memcpy(message.control.data() + CMSG_LEN(0), &fd, sizeof(fd));
  return sendmsg(socket.get(), &message.header, MSG_NOSIGNAL);
}

ssize_t TryReceiveWithFd(const Fd& socket, absl::Span<char> buffer, Fd& file) {
  FdMessage message(buffer);
  const ssize_t received =
      recvmsg(socket.get(), &message.header, MSG_CMSG_CLOEXEC);
  const cmsghdr* const rights =
      received > 0 ? CMSG_FIRSTHDR(&message.header) : nullptr;
  if (rights != nullptr && rights->cmsg_type == SCM_RIGHTS &&
      rights->cmsg_len == CMSG_LEN(sizeof(int))) {
    int fd = -1;
    std::memcpy(&fd, CMSG_DATA(rights), sizeof(fd));
    file = Fd(fd);
  }
  return received;
}

absl::Status SendFd(const Fd& socket, int fd, Deadline deadline) {
  // A descriptor must travel with at least one byte.
  const auto attempt = [&] { return TrySendWithFd(socket, ".", fd); };
  return RetryUntilProgress(socket, POLLOUT, deadline, attempt).status();
}

absl::StatusOr<Fd> ReceiveFd(const Fd& socket, Deadline deadline) {
  Fd file;
  char byte = 0;
  const auto attempt = [&] {
    return TryReceiveWithFd(socket, {&byte, 1}, file);
  };
  TANDEM_RETURN_IF_ERROR(
      RetryUntilProgress(socket, POLLIN, deadline, attempt).status());
  if (!file.is_open()) return SystemError("no descriptor arrived", EMFILE);
  return file;
}

bool HasHungUp(const Fd& socket) {
  pollfd request = {.fd = socket.get(), .events = POLLRDHUP};
  return poll(&request, 1, 0) > 0;
}

}  // namespace tandem
