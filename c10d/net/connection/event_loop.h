#ifndef TANDEM_C10D_NET_CONNECTION_EVENT_LOOP_H_
#define TANDEM_C10D_NET_CONNECTION_EVENT_LOOP_H_

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <thread>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/any_invocable.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tandem/core/deadline.h"
#include "tandem/core/os/busy_poller.h"
#include "tandem/core/os/fd.h"
#include "tandem/core/threading/mutex.h"

namespace tandem::c10d::net {

// One thread that waits for descriptors and timers with epoll, and runs their
// handlers one at a time. Handlers and tasks must not block, and are called
// with no lock held.
//
// Thread-safe.
class EventLoop {
 public:
  using Task = absl::AnyInvocable<void()>;

  struct Options {
    // The name under which debuggers show the thread.
    const char* thread_name = "tandem-net";
    // How long the thread keeps polling after an event, before it sleeps. See
    // BusyPoller for when that pays.
    absl::Duration busy_poll_time = absl::ZeroDuration();
  };

  // Starts the thread.
  static absl::StatusOr<std::unique_ptr<EventLoop>> Start(
      const Options& options);

  ~EventLoop() { Stop(); }

  // Runs `task` on the loop's thread, once `delay` has passed. Tasks with no
  // delay run in the order of the calls.
  void Post(Task task, absl::Duration delay = absl::ZeroDuration());

  // Runs `handler` on the loop's thread when `fd` has one of epoll's `events`,
  // which may include EPOLLET or EPOLLONESHOT. It replaces an earlier handler
  // of `fd`. A handler may be called although nothing is ready.
  absl::Status Watch(int fd, uint32_t events, std::function<void()> handler);

  // Undoes Watch. If another thread calls this, the handler may run once more.
  void Forget(int fd);

  // Joins the thread. No handler or task runs afterwards. It must not be called
  // on the loop's thread, nor on two threads at once.
  void Stop();

 private:
  EventLoop() = default;

  // Runs the tasks that are due, and then the handlers of one epoll_wait.
  // Returns false once Stop has been called.
  bool RunOnce();

  Fd epoll_;
  Fd wake_;  // An eventfd, which ends an epoll_wait.
  std::optional<BusyPoller> busy_poller_;  // Empty if the loop never polls.
  std::thread thread_;

  Mutex mutex_;
  std::multimap<Deadline, Task> tasks_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<int, std::function<void()>> handlers_
      ABSL_GUARDED_BY(mutex_);
  bool is_stopping_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace tandem::c10d::net

#endif  // TANDEM_C10D_NET_CONNECTION_EVENT_LOOP_H_
