#ifndef TANDEM_C10D_SCHEDULE_SCHEDULER_H_
#define TANDEM_C10D_SCHEDULE_SCHEDULER_H_

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "tandem/c10d/backend.h"
#include "tandem/c10d/flight_record/flight_recorder.h"
#include "tandem/c10d/flight_record/tick_clock.h"
#include "tandem/c10d/schedule/request.h"
#include "tandem/c10d/schedule/stage_list.h"
#include "tandem/c10d/schedule/work.h"
#include "tandem/core/future.h"
#include "tandem/core/threading/mutex.h"

namespace tandem::c10d {

// Runs a group's operations on its backend in order, enforces their deadlines,
// and makes their futures final.
//
// Queues. Each pending operation is a Work in one of two queues: one for
// collectives, and one for sends and receives. Work starts in the order of its
// queue, and the queues do not wait for each other. A device backend's stream
// puts all operations in one order, so it uses only the first queue.
//
// Polls. A Work has started once the one behind it may start. Any number of a
// host backend's transfers, or of a device backend's operations, may have
// started, so a poll steps only the Works that may be able to move:
//
//   - the first running transfer, and those that the backend reports finished.
//     If it does not report them, they are found by stepping each in turn
//     until Backend::AreTransfersQuiet;
//   - the finishing Works, up to the first whose event is still pending. Of
//     those that only the backend has yet to confirm, it steps the oldest, and
//     a few others in turn;
//   - the first Work of each queue that has not started.
//
// Threads. Work is advanced by whichever of these threads is available:
//
//   - the issuer: Submit advances the new work once before it returns, and
//     TryIssueInline may run a small operation to its end;
//   - a waiter: a thread that waits for a future advances all pending work,
//     first spinning, then yielding, then sleeping on the backend's event
//     count;
//   - the helper thread, for work that nobody waits for.
//
// Issuing and then waiting thus takes no wake-up, system call or heap
// allocation. The helper polls once a millisecond while the group is in use. If
// work has been pending since its previous poll and there is no waiter, it
// advances the work as a waiter would, until one comes. When the group is idle
// the helper parks: it sleeps until WakeHelper is called.
//
// Failure. Lost peers and deadlines are checked off the fast path, mainly
// before a thread sleeps. The first error goes to Fail, which fails all pending
// work and leaves the group permanently failed.
//
// Invariants:
//
//   - `mutex_` guards the queues and the Work in them, and is held for every
//     call to a non-const method of the backend other than doorbell() and
//     Interrupt.
//   - User code never runs under `mutex_`. Callbacks and deleters that become
//     due there are passed to Options::callbacks.
//   - While work is pending, either there is a waiter or the helper is not
//     parked, so work finishes whether or not anyone waits for it.
//   - After a failure both queues are empty, and stay so.
//
// The owner must call Drain and then Close. Thread-safe. Futures keep the
// scheduler alive, so that they can advance it.
class Scheduler : public std::enable_shared_from_this<Scheduler> {
 public:
  struct Options {
    // This rank, for the flight record and for error messages.
    Member self;
    // How long an operation may be pending once it is the oldest in its queue,
    // unless it has a timeout of its own.
    absl::Duration timeout;
    // Whether the ranks outnumber their cores, which makes spinning useless.
    bool oversubscribed;
    // Runs the user's callbacks and deleters. Must last until Close has
    // returned.
    Executor* callbacks;
    // The trace file to which a failure adds the flight record, or empty.
    std::string trace_path;
    // Whether a CPU quota gives this rank less than a core. Yielding on an idle
    // core then uses up time that the peers need.
    bool is_short_of_quota = false;
    // The size of the group.
    int ranks = 1;
  };

  // Creates a scheduler and starts its helper thread.
  static absl::StatusOr<std::shared_ptr<Scheduler>> Start(
      std::unique_ptr<Backend> backend, Options options);

  // Use Start instead: the constructor does not start the helper thread.
  Scheduler(std::unique_ptr<Backend> backend, Options options);
  ~Scheduler();

  const Backend& backend() const { return *backend_; }

  // Returns a Work for the caller to fill in and Submit. It reuses one from the
  // pool that nothing else refers to any more, if it can.
  Ref<Work> NewWork();

  // The fast path of a call. If nothing is pending and `request` is plain (see
  // plain_request.h), begins it and returns its future. Otherwise it returns
  // nullopt, and the caller must use NewWork, Prepare and Submit.
  //
  // An operation that finishes during this call is never queued, takes no
  // reference to its tensors, and has a future with no shared state. To give it
  // that chance, a small collective is polled for a microsecond or two.
  std::optional<Future<>> TryIssueInline(const Request& request);

  // Gives `work` its sequence number, queues it, advances it once, and returns
  // its future. Returns a failed future if the group is closed or has failed.
  Future<> Submit(Ref<Work> work);

  // Fails the group with `cause`. A group that is closed and has nothing
  // pending is not failed, but CheckPeers reports the abort.
  void Abort(const absl::Status& cause);

  // Fails the group unless it is already failed or closed, and returns its
  // failure. That is the one it already had, or else the one that
  // Backend::CheckPeers reports, or else `cause`.
  absl::Status EnsureFailed(const absl::Status& cause);

  // Returns how many collectives have been submitted.
  uint64_t num_collectives() const {
    return collectives_.load(std::memory_order_relaxed);
  }

  // Returns the recent and pending operations. If a peer has reported a
  // failure, the group fails first, so that the record shows it.
  FlightRecord flight_record();

  // Replaces Options::timeout, for the operations that have no deadline yet.
  void SetTimeout(absl::Duration timeout);

  // Refuses new work, and blocks until nothing is pending or `deadline` passes.
  // Returns whether nothing is pending.
  bool Drain(Deadline deadline = Deadline::Never());

  // Stops the helper thread and closes the backend. Returns the group's
  // failure, if it had one. Must be called once, after Drain has returned true.
  absl::Status Close();

  // Returns Cancelled if Abort has been called, and otherwise the result of
  // Backend::CheckPeers. After Close, the store's host polls this to learn that
  // it should stop waiting for the other ranks.
  absl::Status CheckPeers();

 private:
  friend class Work;
  class PriorityLock;

  // A doubly linked list of pending work, which starts in the order of its
  // issue.
  struct Queue {
    // The stage that a Work must reach before the one behind it may start.
    Work::Stage next_starts_at;

    Ref<Work> oldest;
    Work* newest = nullptr;

    // The oldest Work that has not reached `next_starts_at`, or null. All older
    // ones are in `running_` or `finishing_`, and all newer ones are kWaiting.
    Work* first_unstarted = nullptr;

    // The deadline of the oldest Work. CheckPeersAndDeadlines sets it when it
    // first sees that Work, which keeps the clock off the fast path.
    std::optional<Deadline> deadline;
    absl::Duration timeout;  // From which `deadline` was computed.
  };

  // Gives `operation` its sequence number, and counts it as issued. Returns its
  // Work::number.
  uint64_t CountIssued(Operation& operation)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Starts `work` as number `number`, and appends it to its queue, which it
  // returns.
  Queue& Enqueue(const Ref<Work>& work, uint64_t number)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Begins and advances the operation of `inline_work_`, and notes when it was
  // issued. Returns whether it is done.
  absl::StatusOr<bool> RunInline() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Queues `inline_work_`, which RunInline has left unfinished with `status`,
  // and returns its future. `number` is its Work::number.
  [[gnu::noinline]] Future<> QueueInlineWork(const Request& request,
                                             uint64_t number,
                                             const absl::Status& status)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Takes the lock, after any PriorityLock that is waiting for it, and calls
  // AdvanceLocked. While nothing moves, it repeats that up to `retries` times,
  // unless a PriorityLock is waiting.
  bool Advance(int retries = 0) ABSL_LOCKS_EXCLUDED(mutex_);

  // Advances both queues once, and returns whether anything changed.
  bool AdvanceLocked() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // The four parts of a poll. Each sets `moved` if anything changed, and must
  // be called within a DeferUserCode and outside a GPU's host function.
  //
  // StepRunning steps the running transfers until the backend has moved them
  // all. StepFinishing steps the finishing Works whose events are ready.
  // StepUnstarted starts as many of the Works in `queue` as it can.
  // StepReported steps the transfers in `reported_`, and empties that.
  void StepRunning(bool& moved) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void StepFinishing(bool& moved) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void StepUnstarted(Queue& queue, bool& moved)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void StepReported(bool& moved) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Steps `work`, which has started or is the next of `queue` to start, and
  // sets `moved` if anything changed. It finishes the Work if that is done, and
  // fails the group on an error. Returns the Work's new stage. If that is
  // kDone, the Work may have been destroyed, and after a failure all others
  // too.
  Work::Stage Step(Queue& queue, Work& work, bool& moved)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // AddToStage adds started `work` to the list for its stage, which is kRunning
  // or kFinishing. RemoveFromStage undoes that for a Work that was at `stage`.
  void AddToStage(Work& work) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void RemoveFromStage(Work& work, Work::Stage stage)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // AddToIndex and RemoveFromIndex update `running_by_operation_`. They are out
  // of line to keep Step short.
  [[gnu::noinline]] void AddToIndex(Work& work)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  [[gnu::noinline]] void RemoveFromIndex(const Work& work)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Returns the queue for sends and receives. It is the only one in which a
  // Work can have started without being done.
  Queue& transfer_queue() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return queues_[stream_.is_cpu() ? 1 : 0];
  }

  // Advances both queues, and fails the group if work is stalled on a lost peer
  // or has passed its deadline. Returns whether anything moved or the group has
  // failed.
  bool CheckPeersAndDeadlines() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Advances the queues until `is_over` returns true or `deadline` passes.
  // While nothing moves it spins, then yields for `yield_time`, and then
  // sleeps. `is_over` may be called with or without the lock.
  void Drive(absl::Duration yield_time, Deadline deadline,
             absl::FunctionRef<bool()> is_over);

  // Calls Drive for a thread that waits for a future or for Drain. The helper
  // leaves the work to that thread meanwhile.
  void DriveAsWaiter(Deadline deadline, absl::FunctionRef<bool()> is_over);

  // The slow path of Drive. Returns true at once if there is nothing left to
  // wait for, or if CheckPeersAndDeadlines changes anything. Otherwise it
  // sleeps on the backend's event count, at most until `deadline` or the next
  // poll time, and returns false.
  bool CheckAndSleep(Deadline deadline, absl::FunctionRef<bool()> is_over)
      ABSL_LOCKS_EXCLUDED(mutex_);

  // Returns when a sleeping thread must wake even if it is not notified: to
  // check the peers, to enforce a deadline, or to poll a device backend.
  Deadline NextPollTime() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Wakes the threads that sleep in CheckAndSleep, if there are any.
  void WakeSleepers() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Blocks until the last command of `work` has been queued on a device, and
  // makes `stream` wait for it there. For a host backend, that command is the
  // copy of the result. Returns false if `stream` should wait for the future
  // instead, which a GPU's stream never does.
  bool OrderOnDevice(const Work& work, const Stream& stream)
      ABSL_LOCKS_EXCLUDED(mutex_);

  // Removes `work` from `queue`, adds it to the flight record, and makes its
  // future final with `status`.
  void Finish(Queue& queue, Work& work, absl::Status status)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Handles every failure of the group; only the first call has any effect. It
  // records `cause`, stops the backend, writes the flight record, and only then
  // fails all pending work, which releases its buffers.
  void Fail(absl::Status cause) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Fails an idle group if a peer has reported a failure, which no pending
  // operation would discover. It ignores a peer that is merely gone
  // (Unavailable): that peer may have done all its part, and only an operation
  // that stalls can tell otherwise.
  void AdoptPeerFailure() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Returns the records of the finished operations and of all pending work.
  FlightRecord ReadFlightRecord() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Returns the error with which to fail the group now that the oldest Work of
  // `queue` has passed its deadline. It names the ranks that hold the operation
  // up, unless a peer has reported a cause meanwhile.
  absl::Status ExplainTimeout(const Queue& queue)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Returns whether any work is pending. It does not need the lock.
  bool HasPending() const { return first_pending_.load() != issued_.load(); }

  // The body of the helper thread. Returns once Close has been called.
  void RunHelper();

  // Marks the helper as parked if nothing is pending or a waiter is advancing
  // the work, and returns whether it did. A thread that then issues work, or
  // stops waiting while some is pending, sees the mark and wakes the helper.
  bool ParkHelper() ABSL_LOCKS_EXCLUDED(mutex_);

  // Makes the helper poll at once, and take over any work that has no waiter.
  void WakeHelper();

  const std::unique_ptr<Backend> backend_;
  const Stream stream_;  // The backend's; the CPU's for a host backend.
  const Options options_;
  const TickClock clock_;
  // How often a thread that holds the lock repeats a poll that moved nothing.
  // It is zero unless polling is cheap and this rank has a core to itself.
  const int retries_under_lock_;

  Mutex mutex_;

  // The queue of collectives, and the queue of sends and receives. With a
  // device backend, the first holds both kinds.
  std::array<Queue, 2> queues_ ABSL_GUARDED_BY(mutex_);

  // The Works that have started, by stage.
  StageList running_ ABSL_GUARDED_BY(mutex_);
  StageList finishing_ ABSL_GUARDED_BY(mutex_);

  // What Backend::ReportFinishedTo returned. Only the constructor sets it.
  bool backend_reports_finished_ = false;

  // The operations that the backend has reported finished. Empty whenever the
  // lock is free, so no entry is left by the time that its Work is reused.
  std::vector<const Operation*> reported_ ABSL_GUARDED_BY(mutex_);

  // Finds the Work of an entry of `reported_`. It leaves out a Work that was
  // added to an empty `running_`, so a lone transfer costs no hashing.
  absl::flat_hash_map<const Operation*, Work*> running_by_operation_
      ABSL_GUARDED_BY(mutex_);

  // How many collectives have been submitted. Written under the lock.
  std::atomic<uint64_t> collectives_ = 0;

  // kSuspensionGap after the last CheckPeersAndDeadlines. If the next check
  // finds it expired, the process is taken to have been suspended.
  Deadline suspension_deadline_ ABSL_GUARDED_BY(mutex_) = Deadline::Never();

  // Options::timeout, or what SetTimeout has replaced it with.
  absl::Duration timeout_ ABSL_GUARDED_BY(mutex_) = options_.timeout;

  // The group's first error, or OK.
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);

  // The buffers of work that failed while a device backend was putting it on
  // its stream. The device may touch them until the backend has closed.
  std::vector<Buffers> buffers_held_until_close_ ABSL_GUARDED_BY(mutex_);

  FlightRecorder recorder_ ABSL_GUARDED_BY(mutex_);
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;  // Set by Drain.

  // Works that NewWork reuses, to avoid a heap allocation for each operation.
  // The thread that sets the flag has the pool to itself. NewWork never waits
  // for the flag, and allocates instead. Close leaves it set.
  std::atomic_flag work_pool_in_use_;
  std::array<Ref<Work>, 16> work_pool_;

  // The Work that TryIssueInline fills in, or null. It stays here for the next
  // call unless it has to be queued.
  Ref<Work> inline_work_ ABSL_GUARDED_BY(mutex_);

  // How many operations of any kind have been submitted, and the number of the
  // oldest that is pending (`issued_`, if none is). Both are written under the
  // lock. The helper reads them without it, so that it never holds up a busy
  // rank.
  std::atomic<uint64_t> issued_ = 0;
  std::atomic<uint64_t> first_pending_ = 0;

  std::atomic<bool> aborted_ = false;      // Whether Abort has been called.
  std::atomic<int> priority_callers_ = 0;  // Threads awaiting a PriorityLock.
  std::atomic<int> waiters_ = 0;           // Threads in DriveAsWaiter.
  std::atomic<int> sleepers_ = 0;          // Threads asleep in CheckAndSleep.

  std::atomic<bool> helper_parked_ = false;
  std::atomic<bool> helper_stopping_ = false;
  // The futex on which the helper sleeps. WakeHelper sets it to 1.
  std::atomic<uint32_t> helper_wake_requested_ = 0;
  std::thread helper_;

  // The Work in `finishing_` with which StepFinishing goes on, once it has met
  // one that the backend does not confirm. If null, it goes on with the next.
  Work* resume_finishing_at_ ABSL_GUARDED_BY(mutex_) = nullptr;
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_SCHEDULE_SCHEDULER_H_
