// Implements NewTcpStream of byte_stream.h.

#include <linux/sockios.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <cerrno>
#include <cstring>
#include <string_view>
#include <utility>

#include "tandem/c10d/net/transport/byte_stream.h"
#include "tandem/core/os/network.h"
#include "tandem/core/os/socket.h"
#include "tandem/core/status.h"

namespace tandem::c10d::net {
namespace {

// The kernel takes no more once it holds this many bytes that it cannot send
// yet. Data in flight does not count, so this does not limit the rate. It keeps
// the kernel's copy in the cache, and the connections of a rank in step.
constexpr int kMaxUnsentBytes = 256 << 10;

class TcpStream final : public ByteStream {
 public:
  explicit TcpStream(Fd socket) : socket_(std::move(socket)) {
    setsockopt(socket_.get(), IPPROTO_TCP, TCP_NOTSENT_LOWAT, &kMaxUnsentBytes,
               sizeof(kMaxUnsentBytes));
    // Loopback has no congestion to control, and a system default that paces
    // its packets, as BBR does, slows it by a fifth. Every kernel offers Reno.
    // On any other interface, the administrator's choice stands.
    if (IsOnLoopback(socket_)) {
      constexpr std::string_view kUnpaced = "reno";
      setsockopt(socket_.get(), IPPROTO_TCP, TCP_CONGESTION, kUnpaced.data(),
                 kUnpaced.size());
    }
  }

  // Closing a socket that has unread bytes resets the connection, which loses
  // those that are still on their way to the peer. So discard the unread ones.
  ~TcpStream() override { recv(socket_.get(), nullptr, INT32_MAX, MSG_TRUNC); }

  absl::StatusOr<size_t> Write(absl::Span<const iovec> pieces) override {
    const msghdr message = MessageFor(pieces);
    return Interpret(sendmsg(socket_.get(), &message, MSG_NOSIGNAL));
  }

  absl::StatusOr<size_t> Read(absl::Span<const iovec> pieces) override {
    // Most polls have one piece, for which recv is the cheaper call.
    if (pieces.size() == 1) {
      return Interpret(
          recv(socket_.get(), pieces[0].iov_base, pieces[0].iov_len, 0));
    }
    msghdr message = MessageFor(pieces);
    return Interpret(recvmsg(socket_.get(), &message, 0));
  }

  uint32_t PrepareToSleep(bool writes, bool reads) override {
    return (writes ? uint32_t{EPOLLOUT} : 0) | (reads ? uint32_t{EPOLLIN} : 0);
  }

  const Fd& socket() const override { return socket_; }

  bool IsFlushed() const override {
    int unsent = 0;
    return ioctl(socket_.get(), SIOCOUTQNSD, &unsent) != 0 || unsent == 0 ||
           HasHungUp(socket_);
  }

 private:
  static msghdr MessageFor(absl::Span<const iovec> pieces) {
    return {.msg_iov = const_cast<iovec*>(pieces.data()),
            .msg_iovlen = pieces.size()};
  }

  // Turns what a send or receive has returned into the result of Write or Read.
  static absl::StatusOr<size_t> Interpret(ssize_t count) {
    if (count > 0) return count;
    if (count == 0) return absl::UnavailableError("it was closed");
    if (errno == EAGAIN || errno == EINTR) return 0;
    if (errno == ENOMEM || errno == ENOBUFS || errno == EFAULT) {
      return SystemError("socket");
    }
    return absl::UnavailableError(std::strerror(errno));
  }

  const Fd socket_;
};

}  // namespace

std::unique_ptr<ByteStream> NewTcpStream(Fd socket) {
  return std::make_unique<TcpStream>(std::move(socket));
}

}  // namespace tandem::c10d::net
