#include "tandem/core/os/fd.h"

#include <poll.h>
#include <unistd.h>

#include <array>
#include <cerrno>

#include "tandem/core/fork/shared_resources.h"
#include "tandem/core/status.h"

namespace tandem {

Fd::~Fd() {
  if (is_open()) SharedResources::RemoveDescriptor(fd_, /*close=*/true);
}

Fd Fd::Open(absl::FunctionRef<int()> open) {
  Fd opened;
  opened.fd_ = SharedResources::OpenDescriptor(open);
  return opened;
}

int Fd::release() {
  if (!is_open()) return -1;
  SharedResources::RemoveDescriptor(fd_, /*close=*/false);
  return std::exchange(fd_, -1);
}

absl::StatusOr<Fd> Fd::FromCall(int result, std::string_view what) {
  if (result < 0) return SystemError(what);
  return Fd(result);
}

absl::Status AwaitReady(int fd, int events, Deadline deadline) {
  pollfd request = {.fd = fd, .events = static_cast<int16_t>(events)};
  while (true) {
    const int ready = poll(&request, 1, deadline.RemainingPollMillis());
    if (ready > 0) return absl::OkStatus();
    if (ready < 0 && errno != EINTR) return SystemError("poll");
    if (deadline.Expired()) return absl::DeadlineExceededError("timed out");
  }
}

absl::Status WriteAll(int fd, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = write(fd, bytes.data(), bytes.size());
    if (written >= 0) {
      bytes.remove_prefix(written);
    } else if (errno == EAGAIN) {
      TANDEM_RETURN_IF_ERROR(AwaitReady(fd, POLLOUT, Deadline::Never()));
    } else if (errno != EINTR) {
      return SystemError("write");
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> ReadWholeFile(int fd) {
  std::string content;
  std::array<char, 16384> buffer;
  while (true) {
    const ssize_t count = pread(fd, buffer.data(), buffer.size(),
                                static_cast<off_t>(content.size()));
    if (count == 0) return content;
    if (count > 0) {
      content.append(buffer.data(), count);
    } else if (errno != EINTR) {
      return SystemError("read");
    }
  }
}

}  // namespace tandem
