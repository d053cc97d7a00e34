#include "tandem/c10d/scheduler.h"

#include <algorithm>
#include <utility>

#include "tandem/c10d/spinner.h"
#include "tandem/core/futex.h"
#include "tandem/core/status.h"
#include "tandem/core/thread.h"
#include "tandem/core/user_code.h"

namespace tandem::c10d {
namespace {

// How long each yields before it sleeps. A waiter has nothing else to do, and
// covers the usual skew between ranks; the helper may share its rank's core.
constexpr absl::Duration kWaiterPatience = absl::Milliseconds(1);
constexpr absl::Duration kHelperPatience = absl::Microseconds(50);

// A process that is killed rings no bell, so sleepers look this often.
constexpr absl::Duration kPeerCheckInterval = absl::Milliseconds(50);

// A longer gap between two looks means that this process was suspended, as by
// Ctrl-Z. Its peers most likely were too, so the timeout starts again.
constexpr absl::Duration kSuspensionGap = absl::Seconds(1);

constexpr absl::Duration kHelperInterval = absl::Milliseconds(1);
constexpr int kIdleLooksBeforeParking = 4;

}  // namespace

// An operation, which is also the state of its future.
class Scheduler::Work final : public internal::ValueState<void> {
 public:
  explicit Work(std::shared_ptr<Scheduler> scheduler)
      : scheduler_(std::move(scheduler)) {}

  // `packed` is contiguous room for a strided tensor, or null.
  void Prepare(const Request& request, uint64_t sequence,
               const Tensor* packed) {
    Reset();
    operation = {.signature = request.signature};
    operation.signature.sequence = sequence;
    if (request.tensor == nullptr) return;
    const Tensor& contiguous = packed != nullptr ? *packed : *request.tensor;
    operation.data = contiguous.data<std::byte>();
    operation.bytes = contiguous.nbytes();
    storage_ = contiguous.storage();
    if (packed != nullptr) {
      packing_ = {*request.tensor, *packed, request.reads, request.writes};
    }
  }

  // Not done at issue: earlier operations may still be writing the tensor.
  void Pack() const {
    if (packing_ && packing_->reads) {
      packing_->packed.CopyFrom(packing_->strided).IgnoreError();
    }
  }

  void Finish(absl::Status status) {
    if (packing_ && packing_->writes && status.ok()) {
      status = packing_->strided.CopyFrom(packing_->packed);
    }
    packing_.reset();
    storage_ = Storage();
    Finalize(std::move(status));
  }

  void Poll() override { scheduler_->Advance(); }

  Operation operation;
  Ref<Work> next;

 private:
  struct Packing {
    Tensor strided;
    Tensor packed;
    bool reads;
    bool writes;
  };

  void Drive(Deadline deadline) override {
    scheduler_->DriveAsWaiter(*this, deadline);
  }
  void OnCallbackAdded() override { scheduler_->SummonHelper(); }

  const std::shared_ptr<Scheduler> scheduler_;
  Storage storage_;
  std::optional<Packing> packing_;
};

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
  auto scheduler = std::make_shared<Scheduler>(std::move(backend), options);
  TANDEM_ASSIGN_OR_RETURN(
      scheduler->helper_,
      StartThread(
          "tandem-group", [self = scheduler.get()] { self->RunHelper(); }));
  return scheduler;
}

Scheduler::Scheduler(std::unique_ptr<Backend> backend, Options options)
    : backend_(std::move(backend)), options_(options) {}

Scheduler::~Scheduler() = default;

Future<> Scheduler::Submit(const Request& request) {
  std::optional<Tensor> packed;
  if (request.tensor != nullptr && !request.tensor->is_contiguous()) {
    auto room = Tensor::Empty(request.tensor->shape(), request.tensor->dtype(),
                              backend_->allocator());
    if (!room.ok()) {
      return Refuse(Annotate(room.status(), "cannot pack a strided tensor"));
    }
    packed = *std::move(room);
  }

  const PriorityLock lock(*this);
  if (!failure_.ok()) return Future<>(failure_);
  if (closed_) {
    return Future<>(FailedPrecondition("%s: the group is closed",
                                       NameOf(request.signature.kind)));
  }
  Ref<Work> work = RecycledWork();
  const uint64_t sequence = issued_.load(std::memory_order_relaxed);
  work->Prepare(request, sequence, packed ? &*packed : nullptr);
  issued_.store(sequence + 1, std::memory_order_relaxed);
  if (Work* previous = std::exchange(newest_, work.get())) {
    previous->next = work;
  } else {
    oldest_ = work;
  }
  AdvanceLocked();
  if (helper_parked_.load(std::memory_order_relaxed)) SummonHelper();
  return Future<>::FromState(std::move(work));
}

Future<> Scheduler::Refuse(absl::Status error) {
  Submit({.signature = {.kind = Collective::kRefused}});
  return Future<>(std::move(error));
}

void Scheduler::Abort(const absl::Status& cause) {
  const PriorityLock lock(*this);
  if (oldest_ || !closed_) Fail(cause);
}

void Scheduler::Drain() {
  Ref<Work> last;
  {
    const MutexLock lock(mutex_);
    closed_ = true;
    last = Ref<Work>::Share(newest_);
  }
  if (last) last->Await(Deadline::Never());
}

absl::Status Scheduler::Close() {
  helper_stopping_.store(true);
  SummonHelper();
  helper_.join();
  const MutexLock lock(mutex_);
  recent_ = {};  // They refer back to this object.
  backend_->Close();
  return failure_;
}

absl::Status Scheduler::CheckPeers() {
  const MutexLock lock(mutex_);
  return backend_->CheckPeers();
}

Ref<Scheduler::Work> Scheduler::RecycledWork() {
  for (Ref<Work>& work : recent_) {
    if (!work) work = MakeRef<Work>(shared_from_this());
    if (work->IsUnique()) return work;
  }
  // Replacing one keeps futures that the user holds for ever from clogging
  // this.
  return recent_[issued_.load() % recent_.size()] =
             MakeRef<Work>(shared_from_this());
}

bool Scheduler::Advance() {
  while (priority_callers_.load(std::memory_order_relaxed) > 0) {
    std::this_thread::yield();
  }
  const MutexLock lock(mutex_);
  return AdvanceLocked();
}

bool Scheduler::AdvanceLocked() {
  if (!oldest_) return false;
  if (!std::exchange(oldest_has_begun_, true)) {
    oldest_->Pack();
    backend_->Begin(oldest_->operation);
  }
  const absl::StatusOr<Progress> progress = backend_->Advance();
  if (!progress.ok()) {
    Fail(progress.status());
  } else if (*progress == Progress::kDone) {
    FinishOldest(absl::OkStatus());
  }
  return !progress.ok() || *progress != Progress::kStalled;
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

void Scheduler::DriveAsWaiter(const Work& work, Deadline deadline) {
  waiters_.fetch_add(1);
  const auto is_over = [&] { return work.IsFinal(); };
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
  Doorbell& doorbell = backend_->doorbell();
  const Doorbell::Ticket ticket = doorbell.Listen();
  {
    const MutexLock lock(mutex_);
    if (!oldest_ || is_over()) return true;
    // In this order: a peer that left after doing its part has failed no one.
    const absl::Status peers = backend_->CheckPeers();
    if (AdvanceLocked()) return true;
    if (!deadline_ || next_look_.Expired()) {
      deadline_ = Deadline::After(options_.timeout);
    }
    next_look_ = Deadline::After(kSuspensionGap);
    if (!peers.ok()) {
      Fail(peers);
    } else if (deadline_->Expired()) {
      Fail(DeadlineExceeded("rank %d gave up after %s: %s", options_.rank,
                            absl::FormatDuration(options_.timeout),
                            backend_->DescribeStragglers()));
    }
    if (!failure_.ok()) return true;
    deadline =
        std::min({deadline, *deadline_, Deadline::After(kPeerCheckInterval)});
  }
  doorbell.Wait(ticket, deadline);
  return false;
}

void Scheduler::FinishOldest(absl::Status status) {
  const internal::DeferUserCode defer(*options_.callbacks);
  const Ref<Work> work = std::move(oldest_);
  oldest_ = std::move(work->next);
  if (!oldest_) newest_ = nullptr;
  oldest_has_begun_ = false;
  deadline_.reset();
  finished_.store(finished_.load(std::memory_order_relaxed) + 1,
                  std::memory_order_relaxed);
  work->Finish(std::move(status));
}

// The one routine for every failure: record it, stop the transport, and only
// then give the buffers back.
void Scheduler::Fail(const absl::Status& cause) {
  if (!failure_.ok()) return;
  failure_ = Annotate(cause, "the group has failed");
  backend_->Fail(cause);
  while (oldest_) {
    FinishOldest(Annotate(cause, oldest_->operation.signature.Describe()));
  }
  backend_->doorbell().Ring();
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
        finished_.load() < (summoned ? issued : issued_at_last_look);
    if (neglected && waiters_.load() == 0) {
      Drive(kHelperPatience, Deadline::Never(),
            [&] { return !HasPending() || waiters_.load() > 0; });
    }
    idle_looks = issued == issued_at_last_look
                     ? std::min(idle_looks + 1, kIdleLooksBeforeParking)
                     : 0;
    issued_at_last_look = issued;
    const bool parked = idle_looks == kIdleLooksBeforeParking && ParkHelper();
    FutexWait(helper_summoned_, 0,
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
  if (helper_summoned_.exchange(1) == 0) FutexWakeAll(helper_summoned_);
}

}  // namespace tandem::c10d
