#include "tandem/c10d/net/failure_detector.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <utility>

#include "tandem/c10d/net/peer_sockets.h"
#include "tandem/core/status.h"
#include "tandem/core/threading/thread.h"

namespace tandem::c10d {

using failure_detector::Encode;
using failure_detector::Topic;

absl::StatusOr<std::unique_ptr<FailureDetector>> FailureDetector::Connect(
    BackendContext& context, const std::string& address,
    EventCount* event_count) {
  TANDEM_ASSIGN_OR_RETURN(const absl::Span<const Member> members,
                          context.members());
  std::unique_ptr<FailureDetector> detector(
      new FailureDetector(members, event_count));
  TANDEM_ASSIGN_OR_RETURN(
      detector->wake_,
      Fd::FromCall(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "eventfd"));
  TANDEM_ASSIGN_OR_RETURN(std::vector<Fd> sockets,
                          ConnectPeersOverTcp(context, address));
  {
    const MutexLock lock(detector->mutex_);
    for (Fd& socket : sockets) detector->peers_.push_back({std::move(socket)});
  }
  TANDEM_ASSIGN_OR_RETURN(
      detector->thread_,
      StartThread("tandem-detector", [self = detector.get()] { self->Run(); }));
  return detector;
}

FailureDetector::FailureDetector(absl::Span<const Member> members,
                                 EventCount* event_count)
    : members_(members.begin(), members.end()),
      event_count_(event_count != nullptr ? *event_count : own_event_count_) {}

FailureDetector::~FailureDetector() {
  if (!thread_.joinable()) return;
  {
    const MutexLock lock(mutex_);
    stopping_ = true;
  }
  eventfd_write(wake_.get(), 1);
  thread_.join();
}

absl::Status FailureDetector::failure() const {
  const MutexLock lock(mutex_);
  return failure_.ok() ? death_ : failure_;
}

absl::Status FailureDetector::reported_failure() const {
  const MutexLock lock(mutex_);
  return failure_;
}

absl::Status FailureDetector::OverdueDeath() const {
  const MutexLock lock(mutex_);
  return death_is_overdue_.Expired() ? death_ : absl::OkStatus();
}

absl::Status FailureDetector::ExplainLeaving(int rank) const {
  const MutexLock lock(mutex_);
  if (!failure_.ok()) return failure_;
  return peers_[rank].heard.closed ? members_[rank].ClosedTooSoon()
                                   : members_[rank].Died();
}

bool FailureDetector::HasClosed(int rank) const {
  const MutexLock lock(mutex_);
  return peers_[rank].heard.closed;
}

bool FailureDetector::HasLeft(int rank) const {
  const MutexLock lock(mutex_);
  return peers_[rank].heard.closed || !peers_[rank].socket.is_open();
}

std::vector<Signature> FailureDetector::TakeNotesFrom(int rank) {
  const MutexLock lock(mutex_);
  return std::exchange(peers_[rank].heard.notes, {});
}

void FailureDetector::ReportFailure(const absl::Status& cause) {
  const std::string message = Encode(
      Topic::kFailure, EncodeStatus(cause, failure_detector::kMaxMessageBytes));
  const MutexLock lock(mutex_);
  for (Peer& peer : peers_) Post(peer, message);
}

void FailureDetector::ReportClose() {
  const MutexLock lock(mutex_);
  for (Peer& peer : peers_) Post(peer, Encode(Topic::kClose));
}

void FailureDetector::SendNote(int rank, const Signature& note) {
  const MutexLock lock(mutex_);
  Post(peers_[rank], Encode(Topic::kNote, note));
}

void FailureDetector::SetLastCollective(const Signature& signature) {
  const MutexLock lock(mutex_);
  last_collective_ = signature;
}

absl::Status FailureDetector::BlameStragglers(
    const Operation& operation, const std::optional<Signature>& last_seen) {
  QueryPeerProgress();
  const MutexLock lock(mutex_);
  std::vector<absl::Status> silent;
  std::vector<absl::Status> behind;
  for (size_t rank = 0; rank < peers_.size(); ++rank) {
    const Peer& peer = peers_[rank];
    const std::optional<Signature>& seen = peer.heard.last_seen;
    if (IsSilent(peer)) {
      silent.push_back(members_[rank].Absent("is stopped or cut off",
                                             seen ? seen : last_seen));
    } else if (peer.heard.answered &&
               (!seen || seen->sequence < operation.signature.sequence)) {
      behind.push_back(members_[rank].Absent("did not arrive", seen));
    }
  }
  if (!silent.empty()) return JoinFaults(silent);
  if (!IsCollective(operation.kind())) {
    return operation.BlameAwaitedPeers(members_);
  }
  if (!behind.empty()) return JoinFaults(behind);
  return DeadlineExceeded(
      "every rank has issued it and answers, but a stream or the network does "
      "not move");
}

void FailureDetector::QueryPeerProgress() {
  const Deadline deadline = Deadline::After(absl::Milliseconds(500));
  {
    const MutexLock lock(mutex_);
    for (Peer& peer : peers_) Post(peer, Encode(Topic::kQuestion));
  }
  while (!deadline.Expired()) {
    const EventCount::Ticket ticket = event_count_.PrepareWait();
    if (const MutexLock lock(mutex_);
        !failure_.ok() || std::ranges::none_of(peers_, IsSilent)) {
      return;
    }
    event_count_.Wait(ticket, deadline);
  }
}

bool FailureDetector::IsSilent(const Peer& peer) {
  return peer.socket.is_open() && !peer.heard.answered && !peer.heard.closed;
}

void FailureDetector::Run() {
  std::vector<pollfd> waits(members_.size() + 1);
  waits.back() = {wake_.get(), POLLIN};
  while (true) {
    {
      const MutexLock lock(mutex_);
      if (stopping_) return;
      for (int rank = 0; rank < std::ssize(peers_); ++rank) {
        Peer& peer = peers_[rank];
        if (waits[rank].revents != 0) Read(rank);
        Flush(peer);
        waits[rank] = {peer.socket.get(),
                       static_cast<int16_t>(
                           peer.output.empty() ? POLLIN : POLLIN | POLLOUT)};
      }
    }
    event_count_.NotifyAll();
    poll(waits.data(), waits.size(), -1);
    eventfd_t ignored = 0;
    if (waits.back().revents != 0) eventfd_read(wake_.get(), &ignored);
  }
}

void FailureDetector::Read(int rank) {
  Peer& peer = peers_[rank];
  std::array<char, 16384> buffer;
  const ssize_t count =
      recv(peer.socket.get(), buffer.data(), buffer.size(), 0);
  if (count < 0 && (errno == EAGAIN || errno == EINTR)) return;
  if (count > 0 &&
      peer.heard.Add({buffer.data(), static_cast<size_t>(count)})) {
    failure_.Update(peer.heard.failure);
    if (std::exchange(peer.heard.asked, false)) {
      Post(peer, Encode(Topic::kAnswer, last_collective_));
    }
    return;
  }
  if (count > 0) {
    failure_.Update(
        Blame(DataLoss("%s sent a damaged message", members_[rank].Describe()),
              {rank}));
  }
  if (!peer.heard.closed && death_.ok()) {
    death_ = members_[rank].Died();
    death_is_overdue_ = Deadline::After(absl::Milliseconds(500));
  }
  peer.socket = Fd();
  peer.output = {};
}

void FailureDetector::Post(Peer& peer, const std::string& message) {
  if (!peer.socket.is_open()) return;
  peer.output.Append(message);
  Flush(peer);
  if (!peer.output.empty()) eventfd_write(wake_.get(), 1);
}

// An error here shows when the socket is read.
void FailureDetector::Flush(Peer& peer) {
  if (peer.output.empty()) return;
  const std::string_view unsent = peer.output.unsent();
  const ssize_t sent =
      send(peer.socket.get(), unsent.data(), unsent.size(), MSG_NOSIGNAL);
  if (sent > 0) peer.output.MarkSent(sent);
}

}  // namespace tandem::c10d
