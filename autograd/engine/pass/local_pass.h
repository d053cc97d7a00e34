#ifndef TANDEM_AUTOGRAD_ENGINE_PASS_LOCAL_PASS_H_
#define TANDEM_AUTOGRAD_ENGINE_PASS_LOCAL_PASS_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "tandem/autograd/engine/engine.h"
#include "tandem/autograd/engine/graph/plan.h"
#include "tandem/autograd/engine/pass/caller_queue.h"
#include "tandem/core/threading/mutex.h"

namespace tandem::autograd::engine {

// The implementation of Pass. pass_lifetime.cc has how a pass starts, fails and
// ends, and pass_tasks.cc has how it runs its nodes.
//
// Running tasks. The Plan has one task for each node. A gradient that is
// delivered to a task is added into one of the task's slots, and counts down
// its dependencies. At zero the task joins a ReadyQueue. There is one queue for
// the pass's executor, and one for each device's worker thread; at most one
// thread at a time drains each. Running a task delivers gradients to further
// tasks.
//
// Phases.
//
//   kPrepared -> kRunning -> kFinishing -> kEnded
//
// Run or Start makes the first transition. While the pass is running, a thread
// touches the graph only inside Begin or Enter, and Enter refuses once the pass
// has failed. When the pass has failed or run all its tasks, the last thread to
// leave moves it to kFinishing and has Finish called. Finish therefore runs
// exactly once, with no node running. It calls the final callbacks, moves to
// kEnded and sets the promise.
//
// Lifetime. The pass owns itself, through `self_`, while it is running.
// Whatever waits in an executor or on a future holds the pass weakly and goes
// through Enter, so it does nothing if it comes too late. A failed pass thus
// never has to wait for a queue or a future.
//
// Locks. `mutex_` guards the phase and the error. TaskStateLock guards the
// slots, the queues and the counts. Neither is held while a node, a hook, a
// callback or Gradient::Plus runs.
class LocalPass final : public Pass,
                        public std::enable_shared_from_this<LocalPass> {
 public:
  LocalPass(std::vector<Root> roots, Options options);

  // Builds the plan. Pass::Create calls it once, before anything else.
  absl::Status Prepare();

  absl::StatusOr<Gradients> Run() override;
  Future<Gradients> Start(Executor* executor) override;
  void Fail(absl::Status error) override;
  void AddFinalCallback(FinalCallback callback) override;
  Pass& outermost() override { return *outermost_; }
  const Options& options() const override { return options_; }

 private:
  class CurrentPassScope;
  class TaskStateLock;

  enum class Phase { kPrepared, kRunning, kFinishing, kEnded };

  // The tasks that are ready to run on one thread. Leaves run first. Each list
  // is used as a stack, since the newest gradient is still in the cache.
  struct ReadyQueue {
    Device device = Device::Cpu();  // The CPU stands for the pass's executor.
    std::vector<uint32_t> leaves;
    std::vector<uint32_t> non_leaves;

    // Whether a thread is draining the queue, or has been scheduled to.
    bool is_draining = false;
  };

  // Moves to kRunning and creates the queues. Fails if the pass has been
  // started before. On success the caller counts as inside the pass, and must
  // call Begin.
  absl::Status MarkStarted();

  // Calls Node::Expect on the leaves, delivers the roots' gradients, and leaves
  // the pass. `executor` will run the CPU's tasks and Finish.
  void Begin(Executor& executor);

  // Runs `work` inside the pass, which cannot finish meanwhile. An error or an
  // exception from `work` fails the pass. Does nothing if the pass is not
  // running or has failed.
  void Enter(absl::FunctionRef<absl::Status()> work);

  // Counts the calling thread out of the pass, and records `outcome` if it is
  // the first error. Arranges for Finish if the pass is over and no other
  // thread is inside.
  void Leave(const absl::Status& outcome);

  // Runs the final callbacks, releases the graph and sets the promise.
  void Finish();

  // Calls `work(const Result<T>&)` through Enter once `future` is final. That
  // may be on any thread, so the pass stops being single-threaded.
  template <typename T, typename F>
  void EnterWhenFinal(const Future<T>& future, F work) {
    if (is_single_threaded_) is_single_threaded_ = false;
    future.OnReady([weak = weak_from_this(),
                    work = std::move(work)](const Result<T>& result) mutable {
      if (const auto self = weak.lock()) {
        self->Enter([&] { return work(result); });
      }
    });
  }

  // Delivers each root's gradient, at once or when its future is final, and
  // schedules the executor's queue.
  absl::Status DeliverRoots();

  // Asks the executor or worker thread of `queue` to call Drain. The caller
  // must have set `queue.is_draining`. Fails if there is no thread for it.
  absl::Status ScheduleDrain(ReadyQueue& queue);

  // Runs the tasks in `queue` until it is empty or the pass fails.
  absl::Status Drain(ReadyQueue& queue);

  // Runs the kBefore hooks and the node of a ready task. Then completes the
  // task, at once or when the future that the node gave to Step::FinishLater is
  // final.
  absl::Status RunTask(Plan::Task& task);

  // Completes `task` once `operands` is final. Does not block.
  void AwaitOperands(Plan::Task& task, const Future<Gradients>& operands);

  // Runs the node's kAfter hooks if `has_run`, delivers the gradients in
  // step.operands(), unblocks the next task in turn, and counts `task` as
  // finished.
  absl::Status CompleteTask(Plan::Task& task, Step& step, bool has_run);

  // Orders the stream of task `target` after `producer`, on which `gradient` is
  // ready, and then calls Accumulate. Does nothing if `target` is Plan::kNone.
  absl::Status Deliver(uint32_t target, int result, Ref<Gradient> gradient,
                       const Stream& producer);

  // Adds `gradient`, which may be null, into the slot for `result` of task
  // `target`. Counts down the task's dependencies, and queues it at zero.
  absl::Status Accumulate(uint32_t target, int result, Ref<Gradient> gradient);

  // Fails if Options::check_nan is set and `gradient` holds a NaN. The error
  // describes the gradient by `what` and `index`.
  absl::Status CheckNan(const Ref<Gradient>& gradient, const Stream& stream,
                        const char* what, size_t index) const;

  // Returns the queue of the thread that must run `node`.
  ReadyQueue& QueueOf(const Node& node);

  // Counts one task as finished, and calls JoinStreams after the last.
  void CountFinishedTask();

  // Orders the caller's stream and the leaves' streams after all the streams of
  // the pass, and sets `is_complete_`. If the caller's stream is the CPU's, the
  // pass is complete only once those streams have done their work.
  void JoinStreams();

  std::vector<Root> roots_;
  Options options_;
  Pass* outermost_ = this;
  Plan plan_;

  // True while only one thread at a time can run tasks or deliver gradients, in
  // which case TaskStateLock takes no lock. That one thread clears it, before
  // it lets any other in.
  bool is_single_threaded_ = true;

  // Guards the three members below and each Plan::Task::dependencies. A task
  // that is ready uses its own slots without the lock, since nothing more is
  // delivered to them.
  Mutex task_state_mutex_;
  Gradients slots_;                 // Indexed by the plan's slot numbers.
  std::vector<ReadyQueue> queues_;  // The first is the executor's.
  size_t unfinished_tasks_ = 0;

  // Whether `status_` is an error, for threads to read without `mutex_`.
  std::atomic<bool> has_failed_ = false;

  // Whether every task has finished and the streams have been joined.
  std::atomic<bool> is_complete_ = false;

  Promise<Gradients> promise_{
      ::tandem::internal::NewState<Gradients>(/*awaits_library=*/true)};

  // Runs the CPU's tasks: `caller_queue_`, `own_thread_` or the user's
  // executor.
  Executor* executor_ = nullptr;
  bool has_user_executor_ = false;
  CallerQueue caller_queue_;  // Used by Run.

  Mutex mutex_;
  Phase phase_ ABSL_GUARDED_BY(mutex_) = Phase::kPrepared;
  int threads_inside_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Status status_ ABSL_GUARDED_BY(mutex_);  // The first error.
  std::vector<FinalCallback> final_callbacks_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<LocalPass> self_ ABSL_GUARDED_BY(mutex_);  // While it runs.

  std::optional<ThreadPool> own_thread_;  // Used by Start with no executor.
};

}  // namespace tandem::autograd::engine

#endif  // TANDEM_AUTOGRAD_ENGINE_PASS_LOCAL_PASS_H_
