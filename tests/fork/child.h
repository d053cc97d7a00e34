// Runs a function in a child made by fork, without exec.

#ifndef TANDEM_TESTS_FORK_CHILD_H_
#define TANDEM_TESTS_FORK_CHILD_H_

#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "gmock/gmock.h"
#include "tandem/c10d/fault.h"
#include "tandem/core/status.h"
#include "tandem/tests/harness/matchers.h"

namespace tandem::test {

// A child that runs `body` and then calls exit, so that exit handlers run too.
// A child that hangs is killed after 10 seconds. The parent and the child are
// linked by a socket, whose hang-up ends AwaitRelease.
class Child {
 public:
  explicit Child(absl::FunctionRef<absl::Status(const Child&)> body) {
    std::array<int, 2> ends = {};
    EXPECT_EQ(socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()), 0);
    std::fflush(nullptr);
    pid_ = fork();
    close(ends[pid_ == 0 ? 0 : 1]);
    socket_ = ends[pid_ == 0 ? 1 : 0];
    if (pid_ != 0) return;
    alarm(10);
    const std::string result = c10d::EncodeStatus(body(*this), 4096);
    std::exit(send(socket_, result.data(), result.size(), MSG_NOSIGNAL) < 0);
  }
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child() { close(socket_); }

  // In the child, blocks until the parent calls Finish or dies.
  void AwaitRelease() const {
    char byte = 0;
    recv(socket_, &byte, 1, 0);
  }

  // In the parent, releases the child, waits for it, and returns its result.
  absl::Status Finish() const {
    shutdown(socket_, SHUT_WR);
    int status = 0;
    if (waitpid(pid_, &status, 0) != pid_ || status != 0) {
      return absl::InternalError(
          absl::StrFormat("the child ended with wait status %d", status));
    }
    std::string result(4096, '\0');
    result.resize(recv(socket_, result.data(), result.size(), 0));
    return c10d::DecodeStatus(result);
  }

 private:
  pid_t pid_ = 0;
  int socket_ = -1;
};

// Runs `body` in a child, and returns its result.
inline absl::Status InChild(absl::FunctionRef<absl::Status()> body) {
  return Child([&](const Child&) { return body(); }).Finish();
}

// Returns an error that names `what` unless `condition` holds. A child uses it
// in place of an assertion, which the parent would not see.
inline absl::Status Require(bool condition, const char* what) {
  return condition ? absl::OkStatus() : absl::UnknownError(what);
}

// Matches the error that an inherited object gives in a child.
inline auto IsRefusedForFork() {
  return FailsWith(absl::StatusCode::kFailedPrecondition, "fork");
}

}  // namespace tandem::test

#endif  // TANDEM_TESTS_FORK_CHILD_H_
