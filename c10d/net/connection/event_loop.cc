#include "tandem/c10d/net/connection/event_loop.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <utility>

#include "absl/types/span.h"
#include "tandem/core/status.h"
#include "tandem/core/threading/thread.h"

namespace tandem::c10d::net {
namespace {

// Calls `function`, and goes on if that runs out of memory. Even reporting it
// would take memory, so what the function failed to do shows at a deadline.
template <typename F>
void RunUnlessOutOfMemory(F&& function) {
  try {
    function();
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch)
  }
}

}  // namespace

absl::StatusOr<std::unique_ptr<EventLoop>> EventLoop::Start(
    const Options& options) {
  std::unique_ptr<EventLoop> loop(new EventLoop);
  TANDEM_ASSIGN_OR_RETURN(
      loop->epoll_,
      Fd::FromCall(epoll_create1(EPOLL_CLOEXEC), "epoll_create1"));
  TANDEM_ASSIGN_OR_RETURN(
      loop->wake_,
      Fd::FromCall(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "eventfd"));
  // Each write to an eventfd is a new edge, so it need never be read.
  TANDEM_RETURN_IF_ERROR(
      loop->Watch(loop->wake_.get(), EPOLLIN | EPOLLET, [] {}));
  if (options.busy_poll_time > absl::ZeroDuration()) {
    loop->busy_poller_.emplace(options.busy_poll_time);
  }
  const auto run = [self = loop.get()] {
    while (self->RunOnce()) {
    }
  };
  TANDEM_ASSIGN_OR_RETURN(loop->thread_, StartThread(options.thread_name, run));
  return loop;
}

void EventLoop::Post(Task task, absl::Duration delay) {
  {
    const MutexLock lock(mutex_);
    const auto added = tasks_.emplace(Deadline::After(delay), std::move(task));
    // The thread already wakes for an earlier task.
    if (added != tasks_.begin()) return;
  }
  eventfd_write(wake_.get(), 1);
}

absl::Status EventLoop::Watch(int fd, uint32_t events,
                              std::function<void()> handler) {
  const MutexLock lock(mutex_);
  handlers_[fd] = std::move(handler);
  epoll_event event = {events, {.fd = fd}};
  if (epoll_ctl(epoll_.get(), EPOLL_CTL_MOD, fd, &event) == 0 ||
      (errno == ENOENT &&
       epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, fd, &event) == 0)) {
    return absl::OkStatus();
  }
  return SystemError("epoll_ctl");
}

void EventLoop::Forget(int fd) {
  const MutexLock lock(mutex_);
  if (handlers_.erase(fd) > 0) {
    epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, fd, nullptr);
  }
}

void EventLoop::Stop() {
  if (!thread_.joinable()) return;
  {
    const MutexLock lock(mutex_);
    is_stopping_ = true;
  }
  eventfd_write(wake_.get(), 1);
  thread_.join();
}

bool EventLoop::RunOnce() {
  // A task that is posted meanwhile waits until after the descriptors, or one
  // that posts itself could starve them.
  const Deadline now = Deadline::After(absl::ZeroDuration());
  Deadline next_task = Deadline::Never();
  while (true) {
    Task task;
    {
      const MutexLock lock(mutex_);
      if (is_stopping_) return false;
      next_task = tasks_.empty() ? Deadline::Never() : tasks_.begin()->first;
      if (next_task > now) break;
      task = std::move(tasks_.extract(tasks_.begin()).mapped());
    }
    RunUnlessOutOfMemory(task);
  }
  std::array<epoll_event, 64> events;
  const bool is_polling = busy_poller_ && busy_poller_->YieldAndKeepPolling();
  const int count =
      epoll_wait(epoll_.get(), events.data(), events.size(),
                 is_polling ? 0 : next_task.RemainingPollMillis());
  for (const epoll_event& event :
       absl::MakeSpan(events).first(std::max(count, 0))) {
    RunUnlessOutOfMemory([&] {
      std::function<void()> handler;
      {
        const MutexLock lock(mutex_);
        const auto found = handlers_.find(int{event.data.fd});
        if (found == handlers_.end()) return;
        handler = found->second;
      }
      handler();
    });
  }
  if (count > 0 && busy_poller_) busy_poller_->StartPolling();
  return true;
}

}  // namespace tandem::c10d::net
