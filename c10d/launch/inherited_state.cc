#include "tandem/c10d/launch/inherited_state.h"

#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <utility>

#include "tandem/core/status.h"

namespace tandem::c10d {

InheritedState::InheritedState() {
  // The kernel queues a blocked signal even if its action is to ignore it, so
  // the actions of these signals do not matter.
  sigemptyset(&watched_signals_);
  for (const int number : {SIGINT, SIGTERM, SIGQUIT, SIGPIPE, SIGUSR1, SIGUSR2,
                           SIGTSTP, SIGCHLD}) {
    sigaddset(&watched_signals_, number);
  }
  struct sigaction hangup = {};
  sigaction(SIGHUP, nullptr, &hangup);
  if (hangup.sa_handler != SIG_IGN) sigaddset(&watched_signals_, SIGHUP);
  pthread_sigmask(SIG_BLOCK, &watched_signals_, &previous_mask_);

  struct sigaction default_action = {};
  default_action.sa_handler = SIG_DFL;
  sigaction(SIGCHLD, &default_action, &previous_child_action_);
}

InheritedState::~InheritedState() {
  for (const int fd : nonblocking_) {
    fcntl(fd, F_SETFL, fcntl(fd, F_GETFL) | O_NONBLOCK);
  }

  // The caller's own children may have ended meanwhile. Do for them what its
  // action would have done: reap them, run its handler, or both. It may
  // also wait for the signal with SIGCHLD blocked.
  const struct sigaction& action = previous_child_action_;
  sigaction(SIGCHLD, &action, nullptr);
  if (action.sa_handler == SIG_IGN || (action.sa_flags & SA_NOCLDWAIT) != 0) {
    while (waitpid(-1, nullptr, WNOHANG) > 0) {
    }
  }
  if ((action.sa_handler != SIG_IGN && action.sa_handler != SIG_DFL) ||
      sigismember(&previous_mask_, SIGCHLD) == 1) {
    kill(getpid(), SIGCHLD);
  }

  pthread_sigmask(SIG_SETMASK, &previous_mask_, nullptr);
}

absl::Status InheritedState::OpenStandardDescriptors() {
  for (const int fd : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (fcntl(fd, F_GETFD) >= 0) continue;
    // open() takes the lowest free number, which is `fd`. There is no
    // O_CLOEXEC, because ranks may inherit the descriptor.
    TANDEM_ASSIGN_OR_RETURN(
        Fd placeholder, Fd::FromCall(open("/dev/null", O_RDWR), "/dev/null"));
    placeholders_.push_back(std::move(placeholder));
  }
  return absl::OkStatus();
}

void InheritedState::MakeOutputsBlocking() {
  for (const int fd : {STDOUT_FILENO, STDERR_FILENO}) {
    const int flags = fcntl(fd, F_GETFL);
    if (flags < 0 || (flags & O_NONBLOCK) == 0) continue;
    fcntl(fd, F_SETFL, flags & ~O_NONBLOCK);
    nonblocking_.push_back(fd);
  }
}

}  // namespace tandem::c10d
