#include "tandem/c10d/monitor.h"

#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <utility>

#include "tandem/c10d/peer_sockets.h"
#include "tandem/core/status.h"

namespace tandem::c10d {

absl::StatusOr<Monitor> Monitor::Connect(BackendContext& context,
                                         const std::string& address) {
  TANDEM_ASSIGN_OR_RETURN(const absl::Span<const Member> members,
                          context.members());
  TANDEM_ASSIGN_OR_RETURN(std::vector<Fd> sockets,
                          ConnectPeersOverTcp(context, address));
  return Monitor(members, std::move(sockets));
}

Monitor::Monitor(absl::Span<const Member> members, std::vector<Fd> sockets)
    : members_(members.begin(), members.end()), peers_(sockets.size()) {
  for (size_t rank = 0; rank < sockets.size(); ++rank) {
    peers_[rank].socket = std::move(sockets[rank]);
  }
}

absl::Status Monitor::Poll() {
  std::vector<pollfd> sockets;
  sockets.reserve(peers_.size());
  for (Peer& peer : peers_) {
    Flush(peer);
    sockets.push_back({.fd = peer.socket.get(), .events = POLLIN});
  }
  poll(sockets.data(), sockets.size(), 0);
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    if (sockets[rank].revents != 0) Read(rank);
  }
  return failure_.ok() ? death_ : failure_;
}

void Monitor::ReportFailure(const absl::Status& cause) {
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    Post(rank, Topic::kFailure, MessageOf(cause).substr(0, kMaxMessageBytes),
         cause.code());
  }
}

void Monitor::ReportClose() {
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    Post(rank, Topic::kClose, "");
  }
}

void Monitor::SendNote(int rank, const Signature& note) {
  Post(rank, Topic::kNote,
       {reinterpret_cast<const char*>(&note), sizeof(note)});
}

void Monitor::Post(int rank, Topic topic, std::string_view bytes,
                   absl::StatusCode code) {
  Peer& peer = peers_[rank];
  if (!peer.socket.is_open()) return;
  const Head head = {topic, static_cast<uint8_t>(code),
                     static_cast<uint16_t>(bytes.size())};
  peer.output.append(reinterpret_cast<const char*>(&head), sizeof(head))
      .append(bytes);
  Flush(peer);
}

// An error here shows when the socket is read.
void Monitor::Flush(Peer& peer) {
  if (peer.output.empty()) return;
  const ssize_t sent = send(peer.socket.get(), peer.output.data(),
                            peer.output.size(), MSG_NOSIGNAL);
  if (sent > 0) peer.output.erase(0, sent);
}

void Monitor::Read(int rank) {
  Peer& peer = peers_[rank];
  std::array<char, 4096> buffer;
  ssize_t count = 0;
  while ((count = recv(peer.socket.get(), buffer.data(), buffer.size(), 0)) >
         0) {
    peer.input.append(buffer.data(), count);
    Head head = {};
    std::string_view rest = peer.input;
    while (rest.copy(reinterpret_cast<char*>(&head), sizeof(head)) ==
               sizeof(head) &&
           rest.size() >= sizeof(head) + head.bytes) {
      if (!Handle(peer, head, rest.substr(sizeof(head), head.bytes))) {
        failure_.Update(
            DataLoss("%s sent a damaged message", members_[rank].Describe()));
      }
      rest.remove_prefix(sizeof(head) + head.bytes);
    }
    peer.input.erase(0, peer.input.size() - rest.size());
  }
  if (count < 0 && (errno == EAGAIN || errno == EINTR)) return;
  peer.socket = Fd();
  peer.output.clear();
  if (!peer.closed) death_.Update(members_[rank].Died());
}

bool Monitor::Handle(Peer& peer, const Head& head, std::string_view bytes) {
  switch (head.topic) {
    case Topic::kFailure:
      failure_.Update(
          {static_cast<absl::StatusCode>(head.code), std::string(bytes)});
      return head.code != 0;
    case Topic::kClose:
      peer.closed = true;
      return true;
    case Topic::kNote:
      if (bytes.size() != sizeof(Signature)) return false;
      std::memcpy(&peer.notes.emplace_back(), bytes.data(), bytes.size());
      return IsValid(peer.notes.back().dtype());
  }
  return false;
}

}  // namespace tandem::c10d
