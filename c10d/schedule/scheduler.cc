#include "tandem/c10d/schedule/scheduler.h"

#include <algorithm>
#include <utility>

#include "tandem/c10d/schedule/plain_request.h"
#include "tandem/c10d/schedule/spinner.h"
#include "tandem/core/async/user_code.h"
#include "tandem/core/fork/fork.h"
#include "tandem/core/futex.h"
#include "tandem/core/status.h"
#include "tandem/core/threading/thread.h"

namespace tandem::c10d {
namespace {

// How long a waiter and the helper yield before they sleep. A waiter has
// nothing else to do, so it yields for long enough to cover the usual skew
// between ranks. The helper stops sooner, as it may share its rank's core.
constexpr absl::Duration kWaiterYieldTime = absl::Milliseconds(1);
constexpr absl::Duration kHelperYieldTime = absl::Microseconds(50);

// The longest sleep while work is pending. A peer that is killed notifies no
// one, so sleepers must wake to check for that.
constexpr absl::Duration kPeerCheckInterval = absl::Milliseconds(50);

// The longest sleep while work waits for a device backend, whose library gives
// no notification when it makes progress.
constexpr absl::Duration kStreamPollInterval = absl::Milliseconds(1);

// How long Future::WaitOn for a host stream gives a backend on the same device
// to queue the work. After that, the stream waits for the future itself.
constexpr absl::Duration kLaunchTimeout = absl::Milliseconds(2);

// Submit checks peers and deadlines this often if the oldest pending work is at
// least this many operations old. A rank that is kept busy by later operations
// never sleeps, and so would never notice that the old one is stuck.
constexpr uint64_t kIssuesBetweenChecks = 64;

// A longer gap between two checks means that this process was suspended, as by
// Ctrl-Z. Its peers most likely were too, so the timeout starts again.
constexpr absl::Duration kSuspensionGap = absl::Seconds(1);

// The helper polls this often, and tries to park once this many polls in a row
// have found that nothing new was issued.
constexpr absl::Duration kHelperPollInterval = absl::Milliseconds(1);
constexpr int kIdlePollsBeforeParking = 4;

// The most operations that one poll asks a device backend to confirm in vain.
constexpr int kMaxUnconfirmedPerPoll = 8;

// Scheduler::retries_under_lock_ for a backend that is cheap to poll. That many
// polls take a microsecond or two, in which a small collective crosses even
// between distant cores.
constexpr int kRetriesUnderLock = 128;

// The largest input or output of a collective that is polled inline. A larger
// one takes longer than its caller should wait for the issuing call.
constexpr size_t kMaxInlineBytes = size_t{16} << 10;

}  // namespace

// Locks the scheduler's mutex ahead of the threads in Advance. A thread that
// advances a long operation would otherwise retake the mutex between steps,
// before a thread that is blocked on it could wake.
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
  std::shared_ptr<Scheduler> scheduler(
      new Scheduler(std::move(backend), std::move(options)),
      DeleteUnlessInherited());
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
      retries_under_lock_(backend_->IsCheapToPoll() && !options_.oversubscribed
                              ? kRetriesUnderLock
                              : 0),
      queues_{
          {{stream_.is_cpu() ? Work::Stage::kDone : Work::Stage::kFinishing},
           {Work::Stage::kRunning}}} {
  reported_.reserve(1);  // So that not even the first transfer allocates.
  backend_reports_finished_ = backend_->ReportFinishedTo(reported_);
}

Scheduler::~Scheduler() = default;

inline uint64_t Scheduler::CountIssued(Operation& operation) {
  const bool is_collective = IsCollective(operation.kind());
  const uint64_t issued = issued_.load(std::memory_order_relaxed);
  const uint64_t collectives = num_collectives();
  operation.signature.sequence =
      is_collective ? collectives : issued - collectives;
  collectives_.store(collectives + (is_collective ? 1 : 0),
                     std::memory_order_relaxed);
  issued_.store(issued + 1, std::memory_order_relaxed);
  return issued;
}

inline Scheduler::Queue& Scheduler::Enqueue(const Ref<Work>& work,
                                            uint64_t number) {
  work->Start(number, stream_);
  Queue& queue =
      IsCollective(work->operation().kind()) ? queues_[0] : transfer_queue();
  work->previous = std::exchange(queue.newest, work.get());
  (work->previous != nullptr ? work->previous->next : queue.oldest) = work;
  if (queue.first_unstarted == nullptr) queue.first_unstarted = work.get();
  return queue;
}

inline absl::StatusOr<bool> Scheduler::RunInline() {
  Operation& operation = inline_work_->call().operation;
  backend_->Begin(operation);
  TANDEM_ASSIGN_OR_RETURN(Progress progress, backend_->Advance(operation));
  // Read the clock only now, while the first message is already on its way.
  inline_work_->set_issued_ticks(TickClock::Now());
  // A receive is not polled, since its caller often has yet to issue the send
  // that the peer is waiting for.
  const bool is_small_collective =
      IsCollective(operation.kind()) &&
      std::max(operation.input.size(), operation.output.size()) <=
          kMaxInlineBytes;
  for (int retries = is_small_collective ? retries_under_lock_ : 0;
       retries > 0 && progress != Progress::kDone; --retries) {
    TANDEM_ASSIGN_OR_RETURN(progress, backend_->Advance(operation));
  }
  return progress == Progress::kDone;
}

std::optional<Future<>> Scheduler::TryIssueInline(const Request& request) {
  if (!stream_.is_cpu() || HasPending() ||
      internal::HostFunctionScope::active()) {
    return std::nullopt;
  }
  const PriorityLock lock(*this);
  if (HasPending() || closed_ || !failure_.ok()) return std::nullopt;
  if (!inline_work_) inline_work_ = NewWork();
  PreparedCall& call = inline_work_->call();
  if (!TryPreparePlain(request, call) ||
      !backend_->Supports(call.operation).ok()) {
    return std::nullopt;
  }
  const uint64_t number = CountIssued(call.operation);
  const internal::DeferUserCode defer(*options_.callbacks);
  const absl::StatusOr<bool> is_done = CatchExceptions(
      [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS { return RunInline(); });
  if (!is_done.ok() || !*is_done) {
    return QueueInlineWork(request, number, is_done.status());
  }
  reported_.clear();
  first_pending_.store(number + 1, std::memory_order_relaxed);
  // The record shows no duration, which saves reading the clock again.
  inline_work_->Describe(OperationRecord::State::kSucceeded,
                         inline_work_->issued_ticks(), recorder_.Next());
  return Future<>();
}

Future<> Scheduler::QueueInlineWork(const Request& request, uint64_t number,
                                    const absl::Status& status) {
  Ref<Work> work = std::move(inline_work_);
  KeepPlainTensorsAlive(request, work->call());
  Queue& queue = Enqueue(work, number);
  work->MarkBegun();
  work->set_issued_ticks(TickClock::Now());
  if (work->stage() >= queue.next_starts_at) {
    queue.first_unstarted = nullptr;
    AddToStage(*work);
  }
  if (!status.ok()) Fail(status);
  bool moved = false;
  if (!reported_.empty()) StepReported(moved);
  if (helper_parked_.load(std::memory_order_relaxed)) WakeHelper();
  return Future<>::FromState(std::move(work));
}

Future<> Scheduler::Submit(Ref<Work> work) {
  const PriorityLock lock(*this);
  Operation& operation = work->call().operation;
  if (closed_ || !failure_.ok()) {
    const internal::DeferUserCode defer(*options_.callbacks);
    work->Release();
    return Future<>(failure_.ok()
                        ? FailedPrecondition("%s: the group is closed",
                                             NameOf(operation.kind()))
                        : failure_);
  }
  const uint64_t issued = CountIssued(operation);
  if (!stream_.is_cpu()) backend_->Expect(operation);
  Queue& queue = Enqueue(work, issued);
  // A GPU's host function may not call the driver, which a step might do.
  if (!internal::HostFunctionScope::active()) {
    const internal::DeferUserCode defer(*options_.callbacks);
    bool moved = false;
    StepUnstarted(queue, moved);
    if (!reported_.empty()) StepReported(moved);
  }
  // Read the clock only after the first step, while the operation's first
  // message is already on its way.
  if (work->stage() != Work::Stage::kDone) {
    work->set_issued_ticks(TickClock::Now());
  }
  if (issued % kIssuesBetweenChecks == 0 &&
      first_pending_.load(std::memory_order_relaxed) + kIssuesBetweenChecks <=
          issued) {
    CheckPeersAndDeadlines();
  }
  WakeSleepers();
  // A device's launch may hold up those of other groups, so it must not be left
  // until the helper's next poll.
  if (helper_parked_.load(std::memory_order_relaxed) ||
      (!stream_.is_cpu() && !work->is_queued())) {
    WakeHelper();
  }
  return Future<>::FromState(std::move(work));
}

void Scheduler::Abort(const absl::Status& cause) {
  aborted_.store(true);
  // Close has begun, so nothing is pending. Do not wait for the lock, which
  // Close holds for as long as the backend takes to close.
  if (helper_stopping_.load()) return;
  if (HasPending()) backend_->Interrupt(cause);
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
  AdoptPeerFailure();
  return ReadFlightRecord();
}

void Scheduler::AdoptPeerFailure() {
  if (closed_ || !failure_.ok() || HasPending()) return;
  const absl::Status peers = backend_->CheckPeers();
  if (!peers.ok() && !absl::IsUnavailable(peers)) Fail(peers);
}

FlightRecord Scheduler::ReadFlightRecord() const {
  FlightRecord record = {options_.self, recorder_.Read(), failure_};
  const int64_t now = TickClock::Now();
  for (const Queue& queue : queues_) {
    for (const Work* work = queue.oldest.get(); work != nullptr;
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

void Scheduler::SetTimeout(absl::Duration timeout) {
  const PriorityLock lock(*this);
  timeout_ = timeout;
}

bool Scheduler::Drain(Deadline deadline) {
  {
    const MutexLock lock(mutex_);
    AdoptPeerFailure();
    closed_ = true;
  }
  // If the caller is a callback, pending work may depend on one queued behind
  // it.
  internal::RunQueuedUserCode();
  DriveAsWaiter(deadline, [this] { return !HasPending(); });
  return !HasPending();
}

absl::Status Scheduler::Close() {
  helper_stopping_.store(true);
  WakeHelper();
  if (helper_.joinable()) helper_.join();
  while (work_pool_in_use_.test_and_set()) std::this_thread::yield();
  // Each pooled Work owns a reference to this scheduler, so break that cycle.
  work_pool_ = {};
  const MutexLock lock(mutex_);
  inline_work_ = nullptr;
  backend_->Close();
  const internal::DeferUserCode defer(*options_.callbacks);
  buffers_held_until_close_.clear();
  return failure_;
}

absl::Status Scheduler::CheckPeers() {
  if (aborted_.load()) return Cancelled("aborted");
  const MutexLock lock(mutex_);
  return backend_->CheckPeers();
}

Ref<Work> Scheduler::NewWork() {
  const auto allocate = [this] {
    return MakeRef<Work>(shared_from_this(), options_.self.rank,
                         options_.ranks);
  };
  if (work_pool_in_use_.test_and_set(std::memory_order_acquire)) {
    return allocate();
  }
  auto spare = std::ranges::find_if(work_pool_, [](const Ref<Work>& work) {
    return !work || work->IsUnique();
  });
  // If all are in use, replace one, so that futures which the user keeps for
  // ever cannot fill the pool.
  if (spare == work_pool_.end()) {
    *(spare = &work_pool_[issued_.load() % work_pool_.size()]) = nullptr;
  }
  if (!*spare) *spare = allocate();
  Ref<Work> work = *spare;
  work_pool_in_use_.clear(std::memory_order_release);
  return work;
}

bool Scheduler::Advance(int retries) {
  while (priority_callers_.load(std::memory_order_relaxed) > 0) {
    std::this_thread::yield();
  }
  const MutexLock lock(mutex_);
  while (!AdvanceLocked()) {
    if (retries-- == 0 || !HasPending() ||
        priority_callers_.load(std::memory_order_relaxed) > 0) {
      return false;
    }
  }
  return true;
}

bool Scheduler::AdvanceLocked() {
  // A GPU's host function may not call the driver, which a step might do.
  if (internal::HostFunctionScope::active()) return false;
  const internal::DeferUserCode defer(*options_.callbacks);
  bool moved = false;
  if (finishing_.front() != nullptr) StepFinishing(moved);
  StepUnstarted(queues_[0], moved);
  if (queues_[1].oldest) {
    StepRunning(moved);
    StepUnstarted(queues_[1], moved);
    if (!reported_.empty()) StepReported(moved);
  }
  // The work that a sleeper waits for may have ended, or may be able to move.
  if (moved) WakeSleepers();
  return moved;
}

inline void Scheduler::StepRunning(bool& moved) {
  for (Work* work = running_.front(); work != nullptr && failure_.ok();) {
    Work* const next = work->next_at_stage;
    // A transfer that was already done tells nothing about the others, since
    // the backend need not have moved them.
    if (Step(transfer_queue(), *work, moved) == Work::Stage::kRunning &&
        (backend_reports_finished_ || backend_->AreTransfersQuiet())) {
      return;
    }
    work = next;
  }
}

void Scheduler::StepFinishing(bool& moved) {
  int unconfirmed = 0;
  for (Work* work = finishing_.front(); work != nullptr && failure_.ok();) {
    if (work == resume_finishing_at_) resume_finishing_at_ = nullptr;
    Work* next = work->next_at_stage;
    if (Step(transfer_queue(), *work, moved) != Work::Stage::kDone) {
      // A device backend's events become ready in this order. A host backend's
      // mark the end of copies that are already queued and wait for nothing
      // else, so an earlier one delays the others only briefly.
      if (!work->awaits_backend()) return;
      // The backend may confirm work in any order, so each poll takes up the
      // search where the last one left it.
      if (resume_finishing_at_ != nullptr) {
        next = std::exchange(resume_finishing_at_, nullptr);
      }
      if (++unconfirmed == kMaxUnconfirmedPerPoll) {
        resume_finishing_at_ = next;
        return;
      }
    }
    work = next;
  }
}

inline void Scheduler::StepUnstarted(Queue& queue, bool& moved) {
  while (queue.first_unstarted != nullptr &&
         Step(queue, *queue.first_unstarted, moved) >= queue.next_starts_at) {
  }
}

void Scheduler::StepReported(bool& moved) {
  // Not a range-based loop: Step may add to the vector, and Fail clears it.
  for (size_t i = 0; i < reported_.size(); ++i) {
    Work* work = running_.front();
    if (work == nullptr) break;
    if (&work->operation() != reported_[i]) {
      const auto found = running_by_operation_.find(reported_[i]);
      // An operation that finished in its own step is no longer running.
      if (found == running_by_operation_.end()) continue;
      work = found->second;
    }
    Step(transfer_queue(), *work, moved);
  }
  reported_.clear();
}

Work::Stage Scheduler::Step(Queue& queue, Work& work, bool& moved) {
  const Work::Stage before = work.stage();
  const absl::StatusOr<bool> step =
      CatchExceptions([&] { return work.Step(*backend_, stream_); });
  if (!step.ok()) {
    Fail(step.status());
    moved = true;
    return Work::Stage::kDone;
  }
  moved |= *step;
  const Work::Stage stage = work.stage();
  if (stage == before || stage < queue.next_starts_at) return stage;
  if (&work == queue.first_unstarted) {
    queue.first_unstarted = work.next.get();
  } else {
    RemoveFromStage(work, before);
  }
  if (stage == Work::Stage::kDone) {
    Finish(queue, work, absl::OkStatus());
  } else {
    AddToStage(work);
  }
  return stage;
}

inline void Scheduler::AddToStage(Work& work) {
  if (work.stage() == Work::Stage::kFinishing) return finishing_.Add(work);
  if (backend_reports_finished_ && running_.front() != nullptr) {
    AddToIndex(work);
  }
  running_.Add(work);
}

inline void Scheduler::RemoveFromStage(Work& work, Work::Stage stage) {
  if (stage == Work::Stage::kFinishing) return finishing_.Remove(work);
  running_.Remove(work);
  if (!running_by_operation_.empty()) RemoveFromIndex(work);
}

void Scheduler::AddToIndex(Work& work) {
  running_by_operation_[&work.operation()] = &work;
}

void Scheduler::RemoveFromIndex(const Work& work) {
  running_by_operation_.erase(&work.operation());
}

bool Scheduler::CheckPeersAndDeadlines() {
  // Check the peers first and advance afterwards. A peer may have done its part
  // just before it left, and then the work moves and nothing has failed.
  const absl::Status peers = backend_->CheckPeers();
  const bool moved = AdvanceLocked();
  if (!moved && !peers.ok() && HasPending()) Fail(peers);

  const bool was_suspended = suspension_deadline_.Expired();
  suspension_deadline_ = Deadline::After(kSuspensionGap);
  for (Queue& queue : queues_) {
    if (!queue.oldest) continue;
    if (!queue.deadline || was_suspended) {
      queue.timeout = queue.oldest->timeout().value_or(timeout_);
      queue.deadline = Deadline::After(queue.timeout);
    }
    if (queue.deadline->Expired()) Fail(ExplainTimeout(queue));
  }
  return moved || !failure_.ok();
}

absl::Status Scheduler::ExplainTimeout(const Queue& queue) {
  const Work& late = *queue.oldest;
  // On a host backend, work that is not running waits for this rank's own
  // stream or copies, so no peer is to blame.
  const bool has_begun =
      late.stage() == Work::Stage::kRunning || !stream_.is_cpu();
  const absl::Status stragglers =
      has_begun ? backend_->BlameStragglers(late.operation())
                : Blame(DeadlineExceeded("its own stream has not got this far"),
                        {options_.self.rank});
  // BlameStragglers takes time, in which a peer may have reported the real
  // cause.
  TANDEM_RETURN_IF_ERROR(backend_->CheckPeers());
  return Annotate(
      stragglers,
      absl::StrFormat("rank %d gave up after %s", options_.self.rank,
                      absl::FormatDuration(queue.timeout)));
}

void Scheduler::Drive(absl::Duration yield_time, Deadline deadline,
                      absl::FunctionRef<bool()> is_over) {
  Spinner spinner(options_.oversubscribed, yield_time, retries_under_lock_ > 0);
  do {
    if (Advance(spinner.is_spinning() ? retries_under_lock_ : 0) ||
        (!spinner.Pause() && CheckAndSleep(deadline, is_over))) {
      spinner.Reset();
    }
  } while (!is_over() &&
           (deadline == Deadline::Never() || !deadline.Expired()));
}

void Scheduler::DriveAsWaiter(Deadline deadline,
                              absl::FunctionRef<bool()> is_over) {
  waiters_.fetch_add(1);
  Drive(options_.is_short_of_quota ? kHelperYieldTime : kWaiterYieldTime,
        deadline, is_over);
  // A loop of short waits never gets as far as sleeping, and keeps the helper
  // away, so peers and deadlines must be checked here. `deadline` has passed,
  // so this does not sleep.
  if (!is_over()) CheckAndSleep(deadline, is_over);
  waiters_.fetch_sub(1);
  if (helper_parked_.load() && HasPending()) WakeHelper();
}

bool Scheduler::CheckAndSleep(Deadline deadline,
                              absl::FunctionRef<bool()> is_over) {
  EventCount& event_count = backend_->doorbell();
  const EventCount::Ticket ticket = event_count.PrepareWait();
  {
    const MutexLock lock(mutex_);
    if (!HasPending() || is_over() || CheckPeersAndDeadlines()) return true;
    deadline = std::min(deadline, NextPollTime());
    sleepers_.fetch_add(1, std::memory_order_relaxed);
  }
  event_count.Wait(ticket, deadline);
  sleepers_.fetch_sub(1, std::memory_order_relaxed);
  return false;
}

Deadline Scheduler::NextPollTime() const {
  Deadline poll_time = Deadline::After(kPeerCheckInterval);
  for (const Queue& queue : queues_) {
    poll_time = std::min(poll_time, queue.deadline.value_or(poll_time));
  }
  if (stream_.is_cpu()) return poll_time;
  // The stream passes work in order, so if any finishing work awaits the
  // backend, the first does.
  for (const Work* work : {finishing_.front(), queues_[0].first_unstarted}) {
    if (work != nullptr && work->awaits_backend()) {
      return std::min(poll_time, Deadline::After(kStreamPollInterval));
    }
  }
  return poll_time;
}

void Scheduler::WakeSleepers() {
  if (sleepers_.load(std::memory_order_relaxed) > 0) {
    backend_->doorbell().NotifyAll();
  }
}

bool Scheduler::OrderOnDevice(const Work& work, const Stream& stream) {
  const bool is_gpu = stream.device().kind() == DeviceKind::kCuda;
  if (internal::HostFunctionScope::active() ||
      (!is_gpu && stream.device() != stream_.device())) {
    return false;
  }
  const auto is_over = [&] { return work.is_queued() || work.IsFinal(); };
  if (!is_over()) {
    // Block as FutureState::Await does.
    internal::RunQueuedUserCode();
    const internal::WaitObserver::Waiting waiting;
    DriveAsWaiter(is_gpu ? Deadline::Never() : Deadline::After(kLaunchTimeout),
                  is_over);
    if (!is_over()) return false;
  }
  Event end;
  {
    const PriorityLock lock(*this);
    end = work.awaited_event();
  }
  end.WaitOn(stream);
  return true;
}

void Scheduler::Finish(Queue& queue, Work& work, absl::Status status) {
  Ref<Work>& link =
      work.previous != nullptr ? work.previous->next : queue.oldest;
  const Ref<Work> held = std::exchange(link, std::move(work.next));
  (link ? link->previous : queue.newest) = work.previous;
  if (work.previous == nullptr) queue.deadline.reset();
  uint64_t first_pending = issued_.load(std::memory_order_relaxed);
  for (const Queue& each : queues_) {
    if (each.oldest) {
      first_pending = std::min(first_pending, each.oldest->number());
    }
  }
  first_pending_.store(first_pending, std::memory_order_relaxed);
  work.Describe(status.ok() ? OperationRecord::State::kSucceeded
                            : OperationRecord::State::kFailed,
                TickClock::Now(), recorder_.Next());
  work.Finish(std::move(status));
}

void Scheduler::Fail(absl::Status cause) {
  if (!failure_.ok()) return;
  failure_ = Annotate(cause, "the group has failed");
  backend_->Fail(cause);
  // Write the trace before any future fails, since the program may exit as soon
  // as one does.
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
  running_ = finishing_ = {};
  resume_finishing_at_ = nullptr;
  running_by_operation_.clear();
  reported_.clear();
  for (Queue& queue : queues_) {
    queue.first_unstarted = nullptr;
    while (Work* work = queue.oldest.get()) {
      if (!stream_.is_cpu() && work->stage() == Work::Stage::kRunning) {
        buffers_held_until_close_.push_back(work->TakeBuffers());
      }
      Finish(queue, *work, Annotate(cause, work->operation().Describe()));
    }
  }
  backend_->doorbell().NotifyAll();
}

void Scheduler::RunHelper() {
  uint64_t issued_at_last_poll = 0;
  int idle_polls = 0;
  while (true) {
    const bool was_woken = helper_wake_requested_.exchange(0) != 0;
    if (helper_stopping_.load()) return;
    // Leave alone what was issued since the last poll, which will most likely
    // get a waiter, unless the helper was woken to take it over.
    const uint64_t issued = issued_.load();
    const bool has_stale_work =
        first_pending_.load() < (was_woken ? issued : issued_at_last_poll);
    if (has_stale_work && waiters_.load() == 0) {
      Drive(kHelperYieldTime, Deadline::Never(),
            [&] { return !HasPending() || waiters_.load() > 0; });
    }
    idle_polls = issued == issued_at_last_poll
                     ? std::min(idle_polls + 1, kIdlePollsBeforeParking)
                     : 0;
    issued_at_last_poll = issued;
    const bool parked = idle_polls == kIdlePollsBeforeParking && ParkHelper();
    tandem::internal::FutexWait(
        helper_wake_requested_, 0,
        parked ? Deadline::Never() : Deadline::After(kHelperPollInterval));
    helper_parked_.store(false);
  }
}

bool Scheduler::ParkHelper() {
  const MutexLock lock(mutex_);
  // Set the flag before reading `waiters_`. DriveAsWaiter does the reverse
  // without the lock, so at least one of the two sees the other's change.
  helper_parked_.store(true);
  const bool can_park = !HasPending() || waiters_.load() > 0;
  helper_parked_.store(can_park);
  return can_park;
}

void Scheduler::WakeHelper() {
  if (helper_wake_requested_.exchange(1) == 0) {
    tandem::internal::FutexWakeAll(helper_wake_requested_);
  }
}

}  // namespace tandem::c10d
