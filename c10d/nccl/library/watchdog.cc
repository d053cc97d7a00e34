#include "tandem/c10d/nccl/library/watchdog.h"

#include <thread>

#include "absl/time/clock.h"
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

// How long the news of a failure gets to reach the peers before the abort,
// which may let their kernels finish with invalid data. It gets longer in a
// group so large that ranks must pass it on.
constexpr absl::Duration kWarningTime = absl::Milliseconds(50);
constexpr absl::Duration kFloodedWarningTime = absl::Milliseconds(150);

}  // namespace

absl::StatusOr<std::shared_ptr<Watchdog>> Watchdog::Start(
    Parts parts, const BackendContext& context) {
  std::shared_ptr<Watchdog> self(new Watchdog(std::move(parts), context));
  Promise<> ready;
  const Future<> is_ready = ready.future();
  auto run = [self, ready = std::move(ready)]() mutable {
    // Enter the context now, while no kernel of this group can block the
    // driver.
    auto scope = std::make_unique<Communicator::ScopedContext>(
        *self->parts_.communicator);
    ready.Set();
    const absl::Status cause = self->Watch();
    const ExitDelay delay_exit;
    self->End(cause);
    scope.reset();
    self->ended_.Set();
    // This may be the last owner of the failure detector, whose thread must be
    // joined before the process exits.
    self.reset();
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
  // These are counted in intervals and not by the clock, so that time in which
  // the whole process was suspended does not count.
  absl::Duration blocked_for;
  absl::Duration abandoned_for;
  while (!request.WaitFor(kWatchInterval)) {
    Agreement& agreement = *parts_.agreement;
    const bool is_blocked =
        !has_been_active_.exchange(false) && agreement.HasUnconfirmed();
    blocked_for = is_blocked ? blocked_for + kWatchInterval : absl::Duration();
    if (!is_blocked && !has_captured()) continue;
    TANDEM_RETURN_IF_ERROR(parts_.detector->reported_failure());
    TANDEM_RETURN_IF_ERROR(parts_.detector->OverdueDeath());
    if (is_blocked) {
      // The timeout is for each operation, so it starts again whenever the
      // peers arrive at another.
      const uint64_t agreed = agreement.CountAgreed();
      TANDEM_RETURN_IF_ERROR(agreement.CompareAndCheckForClosedPeers());
      if (agreement.CountAgreed() != agreed) blocked_for = absl::Duration();
    }
    if (blocked_for >= timeout_ + kGracePeriod) {
      return Annotate(
          agreement.BlameStragglers(nullptr),
          absl::StrFormat(
              "rank %d gave up after the GPU's driver had blocked it for %s",
              rank_, absl::FormatDuration(timeout_)));
    }
    // A peer that has left explains an error of NCCL's, which names no rank. A
    // replay that still needs that peer may also wait with no error at all.
    const absl::Status nccl_error = parts_.communicator->Poll().status();
    absl::Status leaver = ExplainFirstLeaver();
    if (leaver.ok()) {
      TANDEM_RETURN_IF_ERROR(nccl_error);
      continue;
    }
    if (has_captured()) abandoned_for += kWatchInterval;
    if (!nccl_error.ok() || abandoned_for >= timeout_) return leaver;
  }
  return request.Wait();
}

absl::Status Watchdog::ExplainFirstLeaver() const {
  TANDEM_RETURN_IF_ERROR(parts_.detector->failure());
  return parts_.agreement->ExplainFirstClose();
}

void Watchdog::End(const absl::Status& cause) {
  Communicator& communicator = *parts_.communicator;
  if (cause.ok()) {
    const absl::Status peers_left = AwaitPeers();
    return peers_left.ok() ? communicator.Destroy()
                           : communicator.Abort(peers_left);
  }
  parts_.agreement->Fail(cause);
  if (parts_.agreement->HasUnconfirmed()) {
    absl::SleepFor(parts_.agreement->is_all_pairs() ? kWarningTime
                                                    : kFloodedWarningTime);
  }
  communicator.Abort(cause);
}

absl::Status Watchdog::AwaitPeers() {
  const Deadline deadline = Deadline::After(timeout_);
  EventCount& news = parts_.detector->event_count();
  while (true) {
    const EventCount::Ticket ticket = news.PrepareWait();
    const bool have_all_closed = parts_.agreement->HaveAllClosed();
    TANDEM_RETURN_IF_ERROR(parts_.detector->failure());
    if (have_all_closed) return absl::OkStatus();
    if (deadline.Expired()) {
      return DeadlineExceeded("not every rank is known to have closed");
    }
    news.Wait(ticket, deadline);
  }
}

}  // namespace tandem::c10d::nccl
