#include "tests/nccl_double/fabric.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <set>

namespace tandem::nccl_double {
namespace {

constexpr int kAbortCheckMillis = 2;

int Attach(const std::string& name,
           int (*attach)(int, const sockaddr*, socklen_t)) {
  sockaddr_un address = {.sun_family = AF_UNIX};
  name.copy(address.sun_path + 1, sizeof(address.sun_path) - 1);
  const int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (attach(fd, reinterpret_cast<sockaddr*>(&address), sizeof(address)) == 0) {
    return fd;
  }
  close(fd);
  return -1;
}

}  // namespace

Fabric::~Fabric() {
  for (const int fd : sockets_) {
    if (fd >= 0) close(fd);
  }
}

bool Fabric::Connect() {
  pollfd listener = {Attach(id_ + std::to_string(rank_), bind), POLLIN};
  listen(listener.fd, SOMAXCONN);
  for (int peer = 0; peer < rank_; ++peer) {
    while (!aborted() &&
           (sockets_[peer] = Attach(id_ + std::to_string(peer), connect)) < 0) {
      poll(nullptr, 0, kAbortCheckMillis);
    }
    send(sockets_[peer], &rank_, sizeof(rank_), MSG_NOSIGNAL);
  }
  while (!aborted() && std::ranges::count(sockets_, -1) > 1) {
    if (poll(&listener, 1, kAbortCheckMillis) <= 0) continue;
    const int fd = accept4(listener.fd, nullptr, nullptr, SOCK_CLOEXEC);
    int peer = 0;
    if (recv(fd, &peer, sizeof(peer), MSG_WAITALL) == sizeof(peer)) {
      sockets_[peer] = fd;
    }
  }
  close(listener.fd);
  return !aborted();
}

bool Fabric::Move(std::vector<Message> sends, std::vector<Message> receives) {
  while (!aborted()) {
    std::vector<pollfd> waits;
    // Only the oldest message of each peer may move.
    const auto advance = [&](std::vector<Message>& messages, int16_t event) {
      std::set<int> busy;
      for (auto& [peer, bytes] : messages) {
        if (bytes.empty() || !busy.insert(peer).second) continue;
        const ssize_t count =
            event == POLLOUT ? send(sockets_[peer], bytes.data(), bytes.size(),
                                    MSG_DONTWAIT | MSG_NOSIGNAL)
                             : recv(sockets_[peer], bytes.data(), bytes.size(),
                                    MSG_DONTWAIT);
        const bool is_dead = count == 0 || (count < 0 && errno != EAGAIN);
        bytes = bytes.subspan(std::max<ssize_t>(count, 0));
        if (bytes.empty()) {
          busy.erase(peer);
        } else {
          waits.push_back({is_dead ? -1 : sockets_[peer], event});
        }
      }
    };
    advance(sends, POLLOUT);
    advance(receives, POLLIN);
    if (waits.empty()) return true;
    poll(waits.data(), waits.size(), kAbortCheckMillis);
  }
  return false;
}

}  // namespace tandem::nccl_double
