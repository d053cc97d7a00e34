#include "tandem/c10d/net/failure/failure_detector.h"

#include <sys/epoll.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <utility>

#include "tandem/c10d/algorithms/topology.h"
#include "tandem/core/os/keepalive.h"
#include "tandem/core/status.h"

namespace tandem::c10d::net {
namespace {

// How long a death is left to the operations that need the rank to discover.
constexpr absl::Duration kDeathGrace = absl::Milliseconds(500);

// How long news gets to flood the group.
constexpr absl::Duration kFloodTime = absl::Milliseconds(150);

// How long a neighbour has to answer the question of how far it has got.
constexpr absl::Duration kAnswerTime = absl::Milliseconds(350);

}  // namespace

size_t FailureDetector::DescriptorsFor(int ranks) {
  return Connector::kOwnDescriptors +
         algorithms::Topology::Flat(ranks).NeighboursOf(0).size();
}

absl::StatusOr<std::unique_ptr<FailureDetector>> FailureDetector::Connect(
    BackendContext& context, const Connector::Options& options) {
  TANDEM_ASSIGN_OR_RETURN(std::unique_ptr<Connector> connector,
                          Connector::Create(context, options));
  std::unique_ptr<FailureDetector> detector(
      new FailureDetector(std::move(connector)));
  FailureDetector* const self = detector.get();
  self->connector().Serve(Channel::kControl,
                          [self](int peer, absl::StatusOr<Fd> socket) {
                            self->OnConnected(peer, std::move(socket));
                          });
  absl::Status status = self->connector().ConnectAll(
      algorithms::Topology::Flat(context.size()).NeighboursOf(context.rank()),
      Channel::kControl, context.deadline());
  if (!status.ok()) {
    // The neighbours that did connect must not take this rank for dead.
    self->ReportFailure(status);
    return status;
  }
  self->connector().loop().Post([self] { self->CheckAcknowledgements(); },
                                kAcknowledgementInterval);
  return detector;
}

FailureDetector::FailureDetector(std::unique_ptr<Connector> connector)
    : connector_(std::move(connector)),
      protocol_(connector_->members(), connector_->rank(),
                [this](int peer, std::string_view bytes)
                    ABSL_NO_THREAD_SAFETY_ANALYSIS { Send(peer, bytes); }) {}

void FailureDetector::Watch(int peer) {
  const MutexLock lock(mutex_);
  if (protocol_.AddLink(peer)) connector_->Connect(peer, Channel::kControl);
}

absl::Status FailureDetector::reported_failure() const {
  const MutexLock lock(mutex_);
  return protocol_.failure();
}

absl::Status FailureDetector::failure() const {
  const MutexLock lock(mutex_);
  TANDEM_RETURN_IF_ERROR(protocol_.failure());
  const std::optional<int> dead = protocol_.first_death();
  return dead ? members()[*dead].Died() : absl::OkStatus();
}

absl::Status FailureDetector::OverdueDeath() const {
  const MutexLock lock(mutex_);
  return death_is_overdue_ && death_is_overdue_->Expired()
             ? members()[*protocol_.first_death()].Died()
             : absl::OkStatus();
}

bool FailureDetector::HasClosed(int peer) const {
  const MutexLock lock(mutex_);
  return protocol_.HasClosed(peer);
}

bool FailureDetector::HasLeft(int peer) const {
  const MutexLock lock(mutex_);
  return protocol_.HasLeft(peer);
}

absl::Status FailureDetector::ExplainLeaving(int peer) const {
  const MutexLock lock(mutex_);
  return protocol_.ExplainLeaving(peer);
}

void FailureDetector::ReportFailure(const absl::Status& cause) {
  const MutexLock lock(mutex_);
  protocol_.ReportFailure(cause);
}

void FailureDetector::ReportClose() {
  const MutexLock lock(mutex_);
  protocol_.ReportClose();
}

void FailureDetector::SendNote(int peer, std::string_view bytes) {
  Watch(peer);
  const MutexLock lock(mutex_);
  protocol_.SendNote(peer, bytes);
}

std::vector<FailureProtocol::Note> FailureDetector::TakeNotes() {
  const MutexLock lock(mutex_);
  return protocol_.TakeNotes();
}

void FailureDetector::SetNoteHandler(std::function<void()> handler) {
  connector_->loop().Post([this, handler = std::move(handler)]() mutable {
    note_handler_ = std::move(handler);
    note_handler_();
  });
}

void FailureDetector::SetLastCollective(const Signature& signature) {
  const MutexLock lock(mutex_);
  protocol_.SetLastCollective(signature);
}

absl::Status FailureDetector::BlameStragglers(
    const Operation& operation, const std::optional<Signature>& last_seen) {
  const Deadline deadline = Deadline::After(kAnswerTime + kFloodTime);
  {
    const MutexLock lock(mutex_);
    protocol_.Ask(operation);
    OnNews();
  }
  while (true) {
    const EventCount::Ticket ticket = event_count_.PrepareWait();
    if (const MutexLock lock(mutex_); !protocol_.failure().ok() ||
                                      protocol_.HaveAllAnswered() ||
                                      deadline.Expired()) {
      return protocol_.BlameStragglers(operation, last_seen);
    }
    event_count_.Wait(ticket, deadline);
  }
}

void FailureDetector::Send(int peer, std::string_view bytes) {
  Connection& connection = connections_[peer];
  connection.output.Append(bytes);
  if (!connection.socket.is_open() || connection.output.empty()) return;
  const std::string_view unsent = connection.output.unsent();
  const ssize_t sent =
      send(connection.socket.get(), unsent.data(), unsent.size(), MSG_NOSIGNAL);
  // An error also makes the socket ready, and OnReady deals with it.
  if (sent > 0) connection.output.MarkSent(sent);
  if (sent < 0 && errno != EAGAIN && connection.send_error == 0) {
    connection.send_error = errno;
  }
}

void FailureDetector::OnConnected(int peer, absl::StatusOr<Fd> socket) {
  const MutexLock lock(mutex_);
  protocol_.AddLink(peer);
  absl::Status status = socket.status();
  if (status.ok()) {
    EnableKeepalive(*socket);
    const auto on_ready = [this, peer] {
      OnReady(peer);
      note_handler_();
    };
    status = connector_->loop().Watch(socket->get(),
                                      EPOLLIN | EPOLLOUT | EPOLLET, on_ready);
    connections_[peer].socket = *std::move(socket);
    Send(peer, "");
  }
  if (absl::IsUnavailable(status)) {
    protocol_.OnRefusal(peer);
    const auto assume_closed = [this, peer] {
      const MutexLock later(mutex_);
      protocol_.AssumeClosed(peer);
      OnNews();
    };
    connector_->loop().Post(assume_closed, kFloodTime);
  } else if (absl::IsDeadlineExceeded(status)) {
    protocol_.OnUnreachable(peer, MessageOf(status));
  } else if (!status.ok()) {
    protocol_.OnOwnError(
        Annotate(status, members()[connector_->rank()].Describe()));
  }
  OnNews();
}

void FailureDetector::OnReady(int peer) {
  const MutexLock lock(mutex_);
  const int fd = connections_[peer].socket.get();
  if (fd < 0) return;
  std::array<char, 16384> buffer;
  while (true) {
    // NOLINTNEXTLINE(clang-analyzer-unix.BlockInCriticalSection): no wait.
    const ssize_t count = recv(fd, buffer.data(), buffer.size(), 0);
    const int error = count < 0 ? errno : 0;
    if (error == EAGAIN) {
      Send(peer, "");
      break;
    }
    if (count <= 0 ||
        !protocol_.OnBytes(peer, {buffer.data(), static_cast<size_t>(count)})) {
      Disconnect(peer, error != 0 ? error : connections_[peer].send_error);
      break;
    }
  }
  OnNews();
}

void FailureDetector::Disconnect(int peer, int error_number) {
  Connection& connection = connections_[peer];
  connector_->loop().Forget(connection.socket.get());
  connection = {};
  if (IsHangUp(error_number)) {
    protocol_.OnHangUp(peer);
  } else {
    protocol_.OnUnreachable(
        peer, absl::StrFormat("it has not answered for %d s", SilentSeconds()));
  }
}

void FailureDetector::CheckAcknowledgements() {
  const MutexLock lock(mutex_);
  std::vector<int> lost;
  for (const auto& [peer, connection] : connections_) {
    if (IsUnacknowledged(connection.socket)) lost.push_back(peer);
  }
  for (const int peer : lost) Disconnect(peer, ETIMEDOUT);
  if (!lost.empty()) OnNews();
  connector_->loop().Post([this] { CheckAcknowledgements(); },
                          kAcknowledgementInterval);
}

void FailureDetector::OnNews() {
  if (protocol_.first_death() && !death_is_overdue_) {
    death_is_overdue_ = Deadline::After(kDeathGrace);
  }
  if (protocol_.was_asked() && !awaits_answers_) {
    awaits_answers_ = true;
    const auto report_silence = [this] {
      const MutexLock later(mutex_);
      protocol_.ReportSilentLinks();
    };
    connector_->loop().Post(report_silence, kAnswerTime);
  }
  event_count_.NotifyAll();
}

}  // namespace tandem::c10d::net
