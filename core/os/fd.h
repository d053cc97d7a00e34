// An owner for file descriptors, and blocking I/O on them.

#ifndef TANDEM_CORE_OS_FD_H_
#define TANDEM_CORE_OS_FD_H_

#include <string>
#include <string_view>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tandem/core/deadline.h"
#include "tandem/core/fork_stamp.h"

namespace tandem {

// Owns a file descriptor. A child made by fork closes it at once, and its copy
// of this object is then not open. Move-only.
class Fd {
 public:
  Fd() = default;
  // Takes ownership of `fd`, unless it is negative. Keeps errno.
  explicit Fd(int fd) : Fd(Open([fd] { return fd; })) {}
  Fd(Fd&& other) noexcept
      : fd_(std::exchange(other.fd_, -1)), stamp_(other.stamp_) {}
  Fd& operator=(Fd other) noexcept {
    std::swap(fd_, other.fd_);
    std::swap(stamp_, other.stamp_);
    return *this;
  }
  ~Fd();

  // Takes ownership of `result`, which the system call named `what` has just
  // returned. If that is negative, returns an error for errno instead.
  static absl::StatusOr<Fd> FromCall(int result, std::string_view what);

  // Owns the descriptor that `open` returns, which must not block. If that is
  // negative, the result is not open, and errno is as `open` left it.
  //
  // Make sockets this way. With the constructor, another thread could fork just
  // before it, and the child would keep the socket.
  static Fd Open(absl::FunctionRef<int()> open);

  int get() const { return stamp_.inherited() ? -1 : fd_; }
  bool is_open() const { return get() >= 0; }

  // Gives up the descriptor without closing it.
  int release();

 private:
  int fd_ = -1;
  internal::ForkStamp stamp_;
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
