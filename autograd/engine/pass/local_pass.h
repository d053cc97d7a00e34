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

// The implementation of Pass.
//
// Every thread that touches the graph does so inside Work, which refuses once
// the pass has failed. The last to leave a pass that has failed or run all its
// tasks has it finished. Whatever waits in a queue or on a future holds the
// pass weakly and calls Work, so it does nothing if it comes too late.
//
// pass_lifetime.cc has that part, and pass_tasks.cc the running of tasks.
class LocalPass final : public Pass,
                        public std::enable_shared_from_this<LocalPass> {
 public:
  LocalPass(std::vector<Root> roots, Options options);

  absl::Status Prepare();

  absl::StatusOr<Gradients> Run() override;
  Future<Gradients> Start(Executor* executor) override;
  void Fail(absl::Status error) override;
  void AddFinalCallback(FinalCallback callback) override;
  Pass& outermost() override { return *outermost_; }
  const Options& options() const override { return options_; }

 private:
  class Frame;
  class BooksLock;

  enum class Phase { kPrepared, kRunning, kFinishing, kEnded };

  // The tasks that are ready for one thread. They are stacks, since the newest
  // gradient is still in the cache.
  struct Lane {
    Device device = Device::Cpu();
    std::vector<uint32_t> leaves;
    std::vector<uint32_t> others;
    bool is_served = false;  // A thread is at it, or has been asked to come.
  };

  absl::Status Claim();
  void Begin(Executor& executor);
  void Work(absl::FunctionRef<absl::Status()> work);
  void Leave(const absl::Status& outcome);
  void Finish();

  // Calls `work(const Result<T>&)` through Work once `future` is final.
  template <typename T, typename F>
  void Later(const Future<T>& future, F work) {
    if (is_solitary_) is_solitary_ = false;
    future.OnReady([weak = weak_from_this(),
                    work = std::move(work)](const Result<T>& result) mutable {
      if (const auto self = weak.lock()) {
        self->Work([&] { return work(result); });
      }
    });
  }

  absl::Status DeliverRoots();
  void AskToServe(Lane& lane);
  absl::Status Serve(Lane& lane);
  absl::Status RunTask(Plan::Task& task);
  void AwaitOperands(Plan::Task& task, const Future<Gradients>& operands);
  absl::Status Complete(Plan::Task& task, Step& step, bool has_run);
  absl::Status Deliver(uint32_t target, int result, Ref<Gradient> gradient,
                       const Stream& producer);
  absl::Status Accumulate(uint32_t target, int result, Ref<Gradient> gradient);
  absl::Status CheckNan(const Ref<Gradient>& gradient, const Stream& stream,
                        const char* what, size_t index) const;
  Lane& LaneOf(const Node& node);
  void CountFinishedTask();
  void JoinStreams();

  std::vector<Root> roots_;
  Options options_;
  Pass* outermost_ = this;
  Plan plan_;

  // The books: with the tasks' counts, what threads share while the pass runs.
  // As long as one thread is the only one that can, it takes no lock for them.
  bool is_solitary_ = true;
  Mutex books_mutex_;
  Gradients slots_;
  std::vector<Lane> lanes_;  // The first is the executor's.
  size_t unfinished_ = 0;

  std::atomic<bool> has_failed_ = false;
  std::atomic<bool> is_complete_ = false;
  Promise<Gradients> promise_;
  Executor* executor_ = nullptr;
  bool executor_is_foreign_ = false;
  CallerQueue caller_;

  Mutex mutex_;
  Phase phase_ ABSL_GUARDED_BY(mutex_) = Phase::kPrepared;
  int workers_ ABSL_GUARDED_BY(mutex_) = 0;  // Threads inside Work.
  absl::Status status_ ABSL_GUARDED_BY(mutex_);
  std::vector<FinalCallback> final_callbacks_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<LocalPass> self_ ABSL_GUARDED_BY(mutex_);  // While it runs.

  std::optional<ThreadPool> own_thread_;
};

}  // namespace tandem::autograd::engine

#endif  // TANDEM_AUTOGRAD_ENGINE_PASS_LOCAL_PASS_H_
