#include "tandem/c10d/rpc/transport/link_stream.h"

#include <sys/socket.h>

#include <cerrno>

#include "tandem/core/deadline.h"
#include "tandem/core/os/keepalive.h"
#include "tandem/core/os/socket.h"
#include "tandem/core/status.h"

namespace tandem::c10d::rpc::internal {
namespace {

// Returns the error for a link whose peer's host has vanished.
absl::Status HostIsSilent() {
  return DeadlineExceeded("its host has not answered for %d s",
                          SilentSeconds());
}

}  // namespace

void LinkStream::Close() {
  shutdown(socket_.get(), SHUT_RDWR);
  socket_ = Fd();
}

absl::Status LinkStream::CheckAcknowledged() const {
  return IsUnacknowledged(socket_) ? HostIsSilent() : absl::OkStatus();
}

size_t LinkStream::Write(std::string_view bytes) {
  if (!writes_to_ring_) return CountSent(Send(bytes), bytes.size());
  const auto write_from = [&](size_t offset) {
    return outgoing_.Write(
        {{const_cast<char*>(bytes.data()) + offset, bytes.size() - offset}});
  };
  size_t written = write_from(0);
  if (written < bytes.size()) {
    outgoing_.writer_is_asleep().Set();
    written += write_from(written);
  }
  if (written > 0) WakeReader();
  return written;
}

void LinkStream::WakeReader() {
  // If the reader has only paused its polling, spin until it resumes, for 5
  // microseconds at most. Sending a wake-up instead would take so long that the
  // answer would come before this worker was polling. The answer would then
  // need a wake-up too, and so would every later frame.
  constexpr absl::Duration kTimeToResume = absl::Microseconds(5);
  net::ByteRing::SleepFlag& reader_is_asleep = outgoing_.reader_is_asleep();
  if (reader_is_asleep.IsBrief()) {
    const Deadline deadline = Deadline::After(kTimeToResume);
    while (reader_is_asleep.IsBrief() && !deadline.Expired()) {
    }
  }
  if (reader_is_asleep.Take()) WakePeer();
}

std::optional<size_t> LinkStream::WriteWithFd(std::string_view bytes, int fd) {
  const ssize_t result = TrySendWithFd(socket_, bytes, fd);
  if (result < 0 && errno == ETOOMANYREFS) return std::nullopt;
  return CountSent(result, bytes.size());
}

ssize_t LinkStream::Send(std::string_view bytes) const {
  return send(socket_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
}

size_t LinkStream::CountSent(ssize_t result, size_t size) {
  if (result >= 0) return result;
  if (errno == EAGAIN || errno == EINTR) return 0;
  if (send_error_ == 0) send_error_ = errno;
  // These bytes are discarded, so no later ones may reach the peer.
  shutdown(socket_.get(), SHUT_WR);
  return size;
}

bool LinkStream::MapOutgoingRing(const Fd& file) {
  if (outgoing_.is_mapped()) return false;
  absl::StatusOr<net::ByteRing> ring = net::ByteRing::Map(file, kRingBytes);
  if (ring.ok()) outgoing_ = *std::move(ring);
  return outgoing_.is_mapped();
}

absl::StatusOr<Fd> LinkStream::CreateIncomingRing() {
  TANDEM_ASSIGN_OR_RETURN(Fd file, net::ByteRing::CreateFile(kRingBytes));
  TANDEM_ASSIGN_OR_RETURN(incoming_, net::ByteRing::Map(file, kRingBytes));
  return file;
}

absl::Status LinkStream::StartReadingRing() {
  if (!incoming_.is_mapped()) return DataLoss("no ring was offered");
  reads_ring_ = true;
  return absl::OkStatus();
}

absl::StatusOr<size_t> LinkStream::ReadSocket(absl::Span<char> buffer,
                                              Fd& file) {
  const ssize_t received =
      is_local_ && !reads_ring_
          ? TryReceiveWithFd(socket_, buffer, file)
          : recv(socket_.get(), buffer.data(), buffer.size(), 0);
  if (received > 0) return received;
  if (received < 0 && (errno == EAGAIN || errno == EINTR)) return 0;
  const int cause = received < 0 ? errno : send_error_.load();
  if (cause == ENOMEM || cause == ENOBUFS) return SystemError("socket", cause);
  return is_local_ || IsHangUp(cause) ? absl::UnavailableError("it hung up")
                                      : HostIsSilent();
}

size_t LinkStream::ReadRing(absl::Span<char> buffer) const {
  return incoming_.Read({{buffer.data(), buffer.size()}});
}

bool LinkStream::BeginPolling() {
  if (!reads_ring_ || is_polled_.exchange(true)) return false;
  incoming_.reader_is_asleep().Take();
  return true;
}

void LinkStream::EndPolling(bool resumes_soon) {
  // RequestWakeUp leaves the flag to this thread only if it saw `is_polled_`
  // set, so the flag must be set after that is cleared.
  is_polled_ = false;
  incoming_.reader_is_asleep().Set(/*is_brief=*/resumes_soon);
}

}  // namespace tandem::c10d::rpc::internal
