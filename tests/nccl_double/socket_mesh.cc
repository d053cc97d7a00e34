#include "tests/nccl_double/socket_mesh.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <set>

namespace tandem::nccl_double {
namespace {

// The longest that any wait lasts before it checks for an abort.
constexpr int kAbortCheckMillis = 2;

// Makes a local socket, and binds or connects it to the abstract name `name`.
// Returns -1 on failure.
int OpenLocalSocket(const std::string& name,
                    int (*bind_or_connect)(int, const sockaddr*, socklen_t)) {
  sockaddr_un address = {.sun_family = AF_UNIX};
  name.copy(address.sun_path + 1, sizeof(address.sun_path) - 1);
  const int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (bind_or_connect(fd, reinterpret_cast<sockaddr*>(&address),
                      sizeof(address)) == 0) {
    return fd;
  }
  close(fd);
  return -1;
}

}  // namespace

SocketMesh::~SocketMesh() {
  for (const int fd : sockets_) {
    if (fd >= 0) close(fd);
  }
}

bool SocketMesh::Connect() {
  // Each rank connects to the lower ranks, and tells them its own number. It
  // then accepts a connection from each higher rank.
  pollfd listener = {OpenLocalSocket(id_ + std::to_string(rank_), bind),
                     POLLIN};
  listen(listener.fd, SOMAXCONN);
  for (int peer = 0; peer < rank_; ++peer) {
    while (!aborted() && (sockets_[peer] = OpenLocalSocket(
                              id_ + std::to_string(peer), connect)) < 0) {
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

bool SocketMesh::SendAndReceive(std::vector<Message> sends,
                                std::vector<Message> receives) {
  while (!aborted()) {
    std::vector<pollfd> waits;
    // Moves what it can without blocking, and adds to `waits` what to poll for.
    // Only the oldest unfinished message of each peer may move.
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
        if (is_dead) has_lost_a_peer_.store(true);
        bytes = bytes.subspan(std::max<ssize_t>(count, 0));
        if (bytes.empty()) {
          busy.erase(peer);
        } else {
          // poll() ignores -1, so a dead peer is waited for until an abort.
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

void SocketMesh::Disconnect() {
  for (const int fd : sockets_) shutdown(fd, SHUT_WR);
  for (const int fd : sockets_) {
    char byte = 0;
    while (recv(fd, &byte, 1, 0) > 0) {
    }
  }
}

void SocketMesh::Cut() {
  for (const int fd : sockets_) shutdown(fd, SHUT_RDWR);
}

}  // namespace tandem::nccl_double
