#include "tandem/c10d/rpc/transport/network.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <array>
#include <utility>

#include "tandem/core/async/user_code.h"
#include "tandem/core/os/busy_poller.h"
#include "tandem/core/threading/thread.h"

namespace tandem::c10d::rpc::internal {
namespace {

// The epoll tag of the eventfd. A link's tag is its peer's rank.
constexpr uint64_t kWakeTag = UINT64_MAX;

// How long the I/O thread keeps polling after an event before it sleeps. One
// frame is usually soon followed by another, and waking an idle core takes
// longer than a call on one host.
constexpr absl::Duration kBusyPollTime = absl::Microseconds(100);

}  // namespace

absl::Status Network::Start(Mesh& mesh, const Allocator& heap,
                            Listener& listener, Executor& callbacks) {
  TANDEM_ASSIGN_OR_RETURN(
      epoll_, Fd::FromCall(epoll_create1(EPOLL_CLOEXEC), "epoll_create1"));
  TANDEM_ASSIGN_OR_RETURN(
      wake_, Fd::FromCall(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "eventfd"));
  epoll_event event = {EPOLLIN, {.u64 = kWakeTag}};
  if (epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, wake_.get(), &event) != 0) {
    return SystemError("epoll_ctl");
  }
  busy_polls_ = QuotaShare(mesh.members, mesh.rank) >= 1;
  links_.resize(mesh.connections.size());
  for (int peer = 0; peer < std::ssize(links_); ++peer) {
    if (peer == mesh.rank) continue;
    TANDEM_ASSIGN_OR_RETURN(
        links_[peer],
        Link::Create(std::move(mesh.connections[peer]), mesh.max_message_bytes,
                     heap, epoll_.get(), peer));
  }
  TANDEM_ASSIGN_OR_RETURN(
      thread_, StartThread(
                   "tandem-rpc",
                   [this, &listener, &callbacks] {
                     const tandem::internal::DeferUserCode defer(callbacks);
                     // Even reporting an error takes memory. If there is none,
                     // start the loop again rather than abort.
                     while (!is_stopping_) {
                       tandem::internal::RunIgnoringExceptions(
                           [this, &listener] { Run(listener); });
                     }
                   }));
  return absl::OkStatus();
}

void Network::Wake() { eventfd_write(wake_.get(), 1); }

void Network::Stop() {
  is_stopping_ = true;
  Wake();
  thread_.join();
  for (const std::shared_ptr<Link>& each : links_) {
    if (each != nullptr) each->Close();
  }
}

void Network::Run(Listener& listener) {
  std::array<epoll_event, 64> events;
  Deadline timer_deadline = listener.OnTimer();
  BusyPoller busy_poller(kBusyPollTime);
  while (!is_stopping_) {
    const bool is_busy_polling = busy_poller.YieldAndKeepPolling();
    if (timer_deadline.Expired()) timer_deadline = listener.OnTimer();
    const int count =
        epoll_wait(epoll_.get(), events.data(), events.size(),
                   is_busy_polling ? 0 : timer_deadline.RemainingPollMillis());
    for (const epoll_event& event :
         absl::MakeSpan(events).first(std::max(count, 0))) {
      if (event.data.u64 == kWakeTag) {
        eventfd_t ignored = 0;
        eventfd_read(wake_.get(), &ignored);
        timer_deadline = listener.OnTimer();
      } else {
        ServeLink(static_cast<int>(event.data.u64), event.events, listener);
      }
    }
    if (count > 0 && busy_polls_) busy_poller.StartPolling();
  }
}

void Network::ServeLink(int peer, uint32_t events, Listener& listener) {
  Link& link = *links_[peer];
  if ((events & EPOLLOUT) != 0) link.Flush();
  const absl::Status status = CatchExceptions([&] {
    return link.Receive(absl::MakeSpan(scratch_), [&](Frame frame) {
      return listener.OnFrame(peer, std::move(frame));
    });
  });
  if (status.ok()) return;
  link.Close();
  listener.OnClosed(peer, status);
}

}  // namespace tandem::c10d::rpc::internal
