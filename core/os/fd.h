// An owner for file descriptors, and blocking I/O on them.

#ifndef TANDEM_CORE_OS_FD_H_
#define TANDEM_CORE_OS_FD_H_

#include <string>
#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tandem/core/deadline.h"

namespace tandem {

// Owns a file descriptor. Move-only.
class Fd {
 public:
  Fd() = default;
  explicit Fd(int fd) : fd_(fd) {}
  Fd(Fd&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Fd& operator=(Fd other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Fd();

  // Takes ownership of `result`, which the system call named `what` has just
  // returned. If that is negative, returns an error for errno instead.
  static absl::StatusOr<Fd> FromCall(int result, std::string_view what);

  int get() const { return fd_; }
  bool is_open() const { return fd_ >= 0; }

  // Gives up the descriptor without closing it.
  int release() { return std::exchange(fd_, -1); }

 private:
  int fd_ = -1;
};

// Blocks until `fd` has one of poll()'s `events`, an error or a hang-up.
// Returns DeadlineExceeded if `deadline` passes first.
absl::Status AwaitReady(int fd, int events, Deadline deadline);

// Writes all of `bytes` to a file, pipe or terminal, however long that takes.
absl::Status WriteAll(int fd, std::string_view bytes);

// Returns all the content of a file, without using or changing its offset.
absl::StatusOr<std::string> ReadWholeFile(int fd);

}  // namespace tandem

#endif  // TANDEM_CORE_OS_FD_H_
