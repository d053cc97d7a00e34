#include "tandem/c10d/schedule/scheduler.h"

#include <algorithm>
#include <utility>

#include "tandem/c10d/schedule/spinner.h"
#include "tandem/core/async/user_code.h"
#include "tandem/core/futex.h"
#include "tandem/core/status.h"
#include "tandem/core/threading/thread.h"

namespace tandem::c10d {
namespace {

// How long each yields before it sleeps. A waiter has nothing else to do, and
// covers the usual skew between ranks; the helper may share its rank's core.
constexpr absl::Duration kWaiterPatience = absl::Milliseconds(1);
constexpr absl::Duration kHelperPatience = absl::Microseconds(50);

// A process that is killed rings no bell, so sleepers look this often.
constexpr absl::Duration kPeerCheckInterval = absl::Milliseconds(50);

// Nothing rings when a backend gets on with a stream's work.
constexpr absl::Duration kStreamPollInterval = absl::Milliseconds(1);

// How long WaitOn gives a backend to put the work on its stream.
constexpr absl::Duration kLaunchPatience = absl::Milliseconds(2);

// Work that later operations keep overtaking is inspected this often, since a
// rank that is busy with those never sleeps.
constexpr uint64_t kIssuesBetweenInspections = 64;

// A longer gap between two looks means that this process was suspended, as by
// Ctrl-Z. Its peers most likely were too, so the timeout starts again.
constexpr absl::Duration kSuspensionGap = absl::Seconds(1);

constexpr absl::Duration kHelperInterval = absl::Milliseconds(1);
constexpr int kIdleLooksBeforeParking = 4;

}  // namespace

// Takes the lock ahead of threads that advance a long operation, which would
// otherwise retake it between steps before a sleeper could wake.
class ABSL_SCOPED_LOCKABLE Scheduler::PriorityLock {
 public:
  explicit PriorityLock(Scheduler& scheduler)
      ABSL_EXCLUSIVE_LOCK_FUNCTION(scheduler.mutex_)
      : mutex_(scheduler.mutex_) {
    const bool contended = scheduler.HasPending();
    if (contended) scheduler.priority_callers_.fetch_add(1);
    scheduler.mutex_.lock();
    if (contended) scheduler.priority_callers_.fetch_sub(1);
  }
  ~PriorityLock() ABSL_UNLOCK_FUNCTION() { mutex_.unlock(); }

 private:
  Mutex& mutex_;
};

absl::StatusOr<std::shared_ptr<Scheduler>> Scheduler::Start(
    std::unique_ptr<Backend> backend, Options options) {
  auto scheduler =
      std::make_shared<Scheduler>(std::move(backend), std::move(options));
  TANDEM_ASSIGN_OR_RETURN(
      scheduler->helper_,
      StartThread(
          "tandem-group", [self = scheduler.get()] { self->RunHelper(); }));
  return scheduler;
}

Scheduler::Scheduler(std::unique_ptr<Backend> backend, Options options)
    : backend_(std::move(backend)),
      stream_(backend_->stream()),
      options_(std::move(options)),
      lanes_{{{stream_.is_cpu() ? Work::Stage::kDone : Work::Stage::kStoring},
              {Work::Stage::kRunning}}} {}

Scheduler::~Scheduler() = default;

Future<> Scheduler::Submit(Ref<Work> work) {
  const PriorityLock lock(*this);
  Signature& signature = work->job().operation.signature;
  if (closed_ || !failure_.ok()) {
    const internal::DeferUserCode defer(*options_.callbacks);
    work->Release();
    return Future<>(failure_.ok()
                        ? FailedPrecondition("%s: the group is closed",
                                             NameOf(signature.kind))
                        : failure_);
  }
  const bool is_collective = IsCollective(signature.kind);
  const uint64_t issued = issued_.load(std::memory_order_relaxed);
  const uint64_t collectives = num_collectives();
  signature.sequence = is_collective ? collectives : issued - collectives;
  collectives_.store(collectives + (is_collective ? 1 : 0),
                     std::memory_order_relaxed);
  issued_.store(issued + 1, std::memory_order_relaxed);

  work->Start(issued);
  if (!stream_.is_cpu()) backend_->Expect(work->job().operation);
  Lane& lane = lanes_[is_collective || !stream_.is_cpu() ? 0 : 1];
  ++lane.not_running;
  work->previous = std::exchange(lane.newest, work.get());
  (work->previous != nullptr ? work->previous->next : lane.oldest) = work;
  // Only the new one is touched if it can start, so that issuing many takes
  // linear time.
  const bool can_start =
      work->previous == nullptr || work->previous->stage() >= lane.handover;
  AdvanceFrom(lane, can_start ? work.get() : lane.oldest.get());
  // Only now, so that the clock is read while the first message is on its way.
  if (work->stage() != Work::Stage::kDone) {
    work->set_issued_ticks(TickClock::Now());
  }
  if (issued % kIssuesBetweenInspections == 0 &&
      settled_.load(std::memory_order_relaxed) + kIssuesBetweenInspections <=
          issued) {
    Inspect();
  }
  WakeSleepers();
  if (helper_parked_.load(std::memory_order_relaxed)) SummonHelper();
  return Future<>::FromState(std::move(work));
}

void Scheduler::Abort(const absl::Status& cause) {
  aborted_.store(true);
  // Nothing is pending then, and the backend may be taking its time to close.
  if (helper_stopping_.load()) return;
  const PriorityLock lock(*this);
  if (HasPending() || !closed_) Fail(cause);
}

absl::Status Scheduler::EnsureFailed(const absl::Status& cause) {
  const PriorityLock lock(*this);
  if (failure_.ok() && !closed_) {
    const absl::Status peers = backend_->CheckPeers();
    Fail(peers.ok() ? cause : peers);
  }
  return failure_.ok() ? cause : failure_;
}

FlightRecord Scheduler::flight_record() {
  const PriorityLock lock(*this);
  NoticeReportedFailure();
  return ReadFlightRecord();
}

// A peer that is merely gone may have done all its part, so only an operation
// that stalls can tell whether that is a failure.
void Scheduler::NoticeReportedFailure() {
  if (closed_ || !failure_.ok() || HasPending()) return;
  const absl::Status peers = backend_->CheckPeers();
  if (!peers.ok() && !absl::IsUnavailable(peers)) Fail(peers);
}

FlightRecord Scheduler::ReadFlightRecord() const {
  FlightRecord record = {options_.self, recorder_.Read(), failure_};
  const int64_t now = TickClock::Now();
  for (const Lane& lane : lanes_) {
    for (const Work* work = lane.oldest.get(); work != nullptr;
         work = work->next.get()) {
      using State = OperationRecord::State;
      work->Describe(!failure_.ok()                          ? State::kFailed
                     : work->stage() < Work::Stage::kRunning ? State::kWaiting
                                                             : State::kRunning,
                     now, record.operations.emplace_back());
    }
  }
  clock_.Convert(absl::MakeSpan(record.operations));
  return record;
}

void Scheduler::Drain() {
  {
    const MutexLock lock(mutex_);
    NoticeReportedFailure();
    closed_ = true;
  }
  internal::RunQueuedUserCode();
  DriveAsWaiter(Deadline::Never(), [this] { return !HasPending(); });
}

absl::Status Scheduler::Close() {
  helper_stopping_.store(true);
  SummonHelper();
  helper_.join();
  while (recycling_.test_and_set()) std::this_thread::yield();
  recent_ = {};  // They refer back to this object.
  const MutexLock lock(mutex_);
  backend_->Close();
  const internal::DeferUserCode defer(*options_.callbacks);
  stranded_.clear();
  return failure_;
}

absl::Status Scheduler::CheckPeers() {
  if (aborted_.load()) return Cancelled("aborted");
  const MutexLock lock(mutex_);
  return backend_->CheckPeers();
}

Ref<Work> Scheduler::NewWork() {
  if (recycling_.test_and_set(std::memory_order_acquire)) {
    return MakeRef<Work>(shared_from_this());
  }
  auto spare = std::ranges::find_if(
      recent_, [](const Ref<Work>& work) { return !work || work->IsUnique(); });
  // Replacing one keeps futures that the user holds for ever from clogging
  // this.
  if (spare == recent_.end()) {
    *(spare = &recent_[issued_.load() % recent_.size()]) = nullptr;
  }
  if (!*spare) *spare = MakeRef<Work>(shared_from_this());
  Ref<Work> work = *spare;
  recycling_.clear(std::memory_order_release);
  return work;
}

bool Scheduler::Advance() {
  while (priority_callers_.load(std::memory_order_relaxed) > 0) {
    std::this_thread::yield();
  }
  const MutexLock lock(mutex_);
  return AdvanceLocked();
}

bool Scheduler::AdvanceLocked() {
  bool moved = false;
  for (Lane& lane : lanes_) {
    if (lane.oldest) moved |= AdvanceFrom(lane, lane.oldest.get());
  }
  // What they wait for may have ended, or may now be able to move.
  if (moved) WakeSleepers();
  return moved;
}

bool Scheduler::AdvanceFrom(Lane& lane, Work* work) {
  if (internal::HostFunctionScope::active()) return false;
  const internal::DeferUserCode defer(*options_.callbacks);
  bool moved = false;
  while (work != nullptr) {
    const bool was_running = work->stage() == Work::Stage::kRunning;
    const absl::StatusOr<bool> step = work->Step(*backend_, stream_);
    lane.not_running +=
        int{was_running} - int{work->stage() == Work::Stage::kRunning};
    if (!step.ok()) {
      Fail(step.status());
      return true;
    }
    moved |= *step;
    if (work->stage() < lane.handover ||
        (lane.not_running == 0 && backend_->AreTransfersQuiet())) {
      break;
    }
    Work* const next = work->next.get();
    if (work->stage() == Work::Stage::kDone) {
      Finish(lane, *work, absl::OkStatus());
    }
    work = next;
  }
  return moved;
}

// Looks for lost peers and overdue work.
bool Scheduler::Inspect() {
  // In this order: a peer that left after doing its part has failed no one.
  const absl::Status peers = backend_->CheckPeers();
  const bool moved = AdvanceLocked();
  if (!moved && !peers.ok() && HasPending()) Fail(peers);

  const bool was_suspended = suspension_.Expired();
  suspension_ = Deadline::After(kSuspensionGap);
  for (Lane& lane : lanes_) {
    if (!lane.oldest) continue;
    if (!lane.deadline || was_suspended) {
      lane.deadline = Deadline::After(options_.timeout);
    }
    if (lane.deadline->Expired()) Fail(GiveUpOn(*lane.oldest));
  }
  return moved || !failure_.ok();
}

absl::Status Scheduler::GiveUpOn(const Work& late) {
  const bool has_begun =
      late.stage() == Work::Stage::kRunning || !stream_.is_cpu();
  const absl::Status stragglers =
      has_begun ? backend_->BlameStragglers(late.operation())
                : Blame(DeadlineExceeded("its own stream has not got this far"),
                        {options_.self.rank});
  // Asking takes time, in which a peer may have found the cause.
  TANDEM_RETURN_IF_ERROR(backend_->CheckPeers());
  return Annotate(
      stragglers,
      absl::StrFormat("rank %d gave up after %s", options_.self.rank,
                      absl::FormatDuration(options_.timeout)));
}

void Scheduler::Drive(absl::Duration patience, Deadline deadline,
                      absl::FunctionRef<bool()> is_over) {
  Spinner spinner(options_.crowded, patience);
  do {
    if (Advance() || (!spinner.Pause() && SleepOrGiveUp(deadline, is_over))) {
      spinner.Reset();
    }
  } while (!is_over() &&
           (deadline == Deadline::Never() || !deadline.Expired()));
}

void Scheduler::DriveAsWaiter(Deadline deadline,
                              absl::FunctionRef<bool()> is_over) {
  waiters_.fetch_add(1);
  Drive(kWaiterPatience, deadline, is_over);
  // A loop of short waits never gets as far as sleeping, and keeps the helper
  // away, so it must look for failures here. The deadline has passed.
  if (!is_over()) SleepOrGiveUp(deadline, is_over);
  waiters_.fetch_sub(1);
  if (helper_parked_.load() && HasPending()) SummonHelper();
}

// The slow path of a stalled operation. Returns whether it moved after all.
bool Scheduler::SleepOrGiveUp(Deadline deadline,
                              absl::FunctionRef<bool()> is_over) {
  EventCount& event_count = backend_->doorbell();
  const EventCount::Ticket ticket = event_count.PrepareWait();
  {
    const MutexLock lock(mutex_);
    if (!HasPending() || is_over() || Inspect()) return true;
    deadline = std::min(deadline, NextLook());
    sleepers_.fetch_add(1, std::memory_order_relaxed);
  }
  event_count.Wait(ticket, deadline);
  sleepers_.fetch_sub(1, std::memory_order_relaxed);
  return false;
}

Deadline Scheduler::NextLook() const {
  Deadline look = Deadline::After(kPeerCheckInterval);
  for (const Lane& lane : lanes_) {
    look = std::min(look, lane.deadline.value_or(look));
  }
  if (stream_.is_cpu()) return look;
  for (const Work* work = lanes_[0].oldest.get(); work != nullptr;
       work = work->next.get()) {
    if (work->awaits_backend()) {
      return std::min(look, Deadline::After(kStreamPollInterval));
    }
  }
  return look;
}

void Scheduler::WakeSleepers() {
  if (sleepers_.load(std::memory_order_relaxed) > 0) {
    backend_->doorbell().NotifyAll();
  }
}

bool Scheduler::OrderOnDevice(const Work& work, const Stream& stream) {
  if (stream_.is_cpu() || stream.device() != stream_.device()) return false;
  std::optional<Event> end;
  for (const Deadline deadline = Deadline::After(kLaunchPatience); !end;
       std::this_thread::yield()) {
    if (deadline.Expired()) return false;
    const MutexLock lock(mutex_);
    if (work.stage() < Work::Stage::kStoring) AdvanceLocked();
    if (work.stage() >= Work::Stage::kStoring) end = work.gate();
  }
  end->WaitOn(stream);
  return true;
}

void Scheduler::Finish(Lane& lane, Work& work, absl::Status status) {
  Ref<Work>& link =
      work.previous != nullptr ? work.previous->next : lane.oldest;
  const Ref<Work> held = std::exchange(link, std::move(work.next));
  (link ? link->previous : lane.newest) = work.previous;
  if (work.previous == nullptr) lane.deadline.reset();
  if (work.stage() != Work::Stage::kRunning) --lane.not_running;
  uint64_t settled = issued_.load(std::memory_order_relaxed);
  for (const Lane& each : lanes_) {
    if (each.oldest) settled = std::min(settled, each.oldest->number());
  }
  settled_.store(settled, std::memory_order_relaxed);
  work.Describe(status.ok() ? OperationRecord::State::kSucceeded
                            : OperationRecord::State::kFailed,
                TickClock::Now(), recorder_.Next());
  work.Finish(std::move(status));
}

// The one routine for every failure: record it, stop the transport, and only
// then give the buffers back.
void Scheduler::Fail(absl::Status cause) {
  if (!failure_.ok()) return;
  failure_ = Annotate(cause, "the group has failed");
  backend_->Fail(cause);
  // Before any future says so, after which the program may well exit.
  const absl::Status written =
      options_.trace_path.empty()
          ? absl::OkStatus()
          : AddToChromeTrace(options_.trace_path, ReadFlightRecord());
  if (!written.ok()) {
    cause = Blame({cause.code(), absl::StrFormat("%s (%s)", cause.message(),
                                                 written.message())},
                  RanksAtFault(cause));
  }
  const internal::DeferUserCode defer(*options_.callbacks);
  for (Lane& lane : lanes_) {
    while (Work* work = lane.oldest.get()) {
      if (!stream_.is_cpu() && work->stage() == Work::Stage::kRunning) {
        stranded_.push_back(work->TakeBuffers());
      }
      Finish(lane, *work, Annotate(cause, work->operation().Describe()));
    }
  }
  backend_->doorbell().NotifyAll();
}

void Scheduler::RunHelper() {
  uint64_t issued_at_last_look = 0;
  int idle_looks = 0;
  while (true) {
    const bool summoned = helper_summoned_.exchange(0) != 0;
    if (helper_stopping_.load()) return;
    // What was issued since the last look will most likely get a waiter.
    const uint64_t issued = issued_.load();
    const bool neglected =
        settled_.load() < (summoned ? issued : issued_at_last_look);
    if (neglected && waiters_.load() == 0) {
      Drive(kHelperPatience, Deadline::Never(),
            [&] { return !HasPending() || waiters_.load() > 0; });
    }
    idle_looks = issued == issued_at_last_look
                     ? std::min(idle_looks + 1, kIdleLooksBeforeParking)
                     : 0;
    issued_at_last_look = issued;
    const bool parked = idle_looks == kIdleLooksBeforeParking && ParkHelper();
    tandem::internal::FutexWait(
        helper_summoned_, 0,
        parked ? Deadline::Never() : Deadline::After(kHelperInterval));
    helper_parked_.store(false);
  }
}

// Whoever then issues work, or stops waiting while some is pending, sees the
// flag and summons the helper.
bool Scheduler::ParkHelper() {
  const MutexLock lock(mutex_);
  helper_parked_.store(true);
  const bool needless = !HasPending() || waiters_.load() > 0;
  helper_parked_.store(needless);
  return needless;
}

void Scheduler::SummonHelper() {
  if (helper_summoned_.exchange(1) == 0)
    tandem::internal::FutexWakeAll(helper_summoned_);
}

}  // namespace tandem::c10d
