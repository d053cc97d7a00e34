#ifndef TANDEM_C10D_LAUNCH_INHERITED_STATE_H_
#define TANDEM_C10D_LAUNCH_INHERITED_STATE_H_

#include <csignal>
#include <vector>

#include "absl/status/status.h"
#include "tandem/core/os/fd.h"

namespace tandem::c10d {

// Replaces the process state that the launcher inherits with the state that it
// needs, and puts the original back when it is destroyed.
//
// Create it before the launcher's descriptors, threads and children, and
// destroy it after them, on the same thread.
class InheritedState {
 public:
  // Blocks watched_signals() on this thread, and gives SIGCHLD its default
  // action, so that neither the kernel nor a handler reaps a rank.
  InheritedState();
  InheritedState(const InheritedState&) = delete;
  InheritedState& operator=(const InheritedState&) = delete;
  ~InheritedState();

  // Returns the signals that the launcher reads from a signalfd: SIGCHLD, and
  // those that it passes on to the ranks. SIGHUP is left out if it is being
  // ignored, as under nohup.
  const sigset_t& watched_signals() const { return watched_signals_; }

  // Opens /dev/null on each of descriptors 0 to 2 that is closed. Otherwise one
  // of the launcher's own descriptors would take its number.
  absl::Status OpenStandardDescriptors();

  // Clears O_NONBLOCK on standard output and error, for ranks that write to
  // them directly: stdio drops what such a descriptor does not take at once.
  void MakeOutputsBlocking();

 private:
  sigset_t watched_signals_;
  sigset_t previous_mask_;
  struct sigaction previous_child_action_ = {};
  std::vector<Fd> placeholders_;  // What OpenStandardDescriptors opened.
  std::vector<int> nonblocking_;  // What MakeOutputsBlocking changed.
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_LAUNCH_INHERITED_STATE_H_
