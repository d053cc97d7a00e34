#include "tandem/c10d/nccl/library/watchdog.h"

#include <optional>
#include <thread>

#include "tandem/core/status.h"
#include "tandem/core/threading/exit_delay.h"
#include "tandem/core/threading/thread.h"

namespace tandem::c10d::nccl {
namespace {

// How often the thread looks at the front end and at the peers.
constexpr absl::Duration kWatchInterval = absl::Milliseconds(200);

// How long past the timeout the thread waits. A front end that is merely short
// of processor time can then still report the timeout itself.
constexpr absl::Duration kGracePeriod = absl::Seconds(1);

}  // namespace

absl::StatusOr<std::shared_ptr<Watchdog>> Watchdog::Start(
    Parts parts, const BackendContext& context) {
  std::shared_ptr<Watchdog> self(
      new Watchdog(std::move(parts), context.timeout()));
  Promise<> ready;
  const Future<> is_ready = ready.future();
  auto run = [self, rank = context.rank(), ready = std::move(ready)]() mutable {
    // Enter the context now, while no kernel of this group can block the
    // driver.
    std::optional<Communicator::ScopedContext> scope(
        std::in_place, *self->parts_.communicator);
    ready.Set();
    absl::Status cause = self->Watch();
    if (cause.ok()) cause = self->AwaitPeers(rank);
    const ExitDelay delay_exit;
    cause.ok() ? self->parts_.communicator->Destroy()
               : self->parts_.communicator->Abort(cause);
    scope.reset();
    self->ended_.Set();
  };
  TANDEM_ASSIGN_OR_RETURN(std::thread thread,
                          StartThread("tandem-nccl", std::move(run)));
  thread.detach();
  is_ready.Wait().IgnoreError();
  return self;
}

void Watchdog::Request(const absl::Status& cause) {
  if (!is_requested_.test_and_set()) request_.Set(cause);
}

absl::Status Watchdog::Watch() {
  const Future<> request = request_.future();
  // Counted in intervals and not by the clock, so that time in which the whole
  // process was suspended does not count.
  absl::Duration blocked_for;
  while (!request.WaitFor(kWatchInterval)) {
    const bool is_blocked =
        !has_been_active_.exchange(false) && has_pending_.load();
    blocked_for = is_blocked ? blocked_for + kWatchInterval : absl::Duration();
    if (!is_blocked && !has_captured_.load()) continue;
    TANDEM_RETURN_IF_ERROR(parts_.detector->reported_failure());
    TANDEM_RETURN_IF_ERROR(parts_.detector->OverdueDeath());
    if (is_blocked) {
      TANDEM_RETURN_IF_ERROR(parts_.agreement->CompareAndCheckForClosedPeers());
    }
    // NCCL's own error names no rank, so it must not overtake a recent death.
    const absl::Status nccl_error = parts_.communicator->Poll().status();
    if (!nccl_error.ok()) {
      TANDEM_RETURN_IF_ERROR(parts_.detector->failure());
      return nccl_error;
    }
    if (blocked_for >= timeout_ + kGracePeriod) {
      has_timed_out_.store(true);
      return DeadlineExceeded(
          "gave up after %s, in which a call to the GPU's driver did not "
          "return",
          absl::FormatDuration(timeout_));
    }
  }
  return request.Wait();
}

absl::Status Watchdog::AwaitPeers(int own_rank) {
  EventCount& news = parts_.detector->event_count();
  for (int peer = 0; peer < std::ssize(parts_.detector->members());) {
    const EventCount::Ticket ticket = news.PrepareWait();
    TANDEM_RETURN_IF_ERROR(parts_.detector->failure());
    if (peer == own_rank || parts_.detector->HasLeft(peer)) {
      ++peer;
    } else {
      news.Wait(ticket, Deadline::Never());
    }
  }
  return parts_.detector->failure();
}

}  // namespace tandem::c10d::nccl
