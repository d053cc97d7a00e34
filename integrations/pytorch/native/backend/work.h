// The handles that PyTorch gets for Tandem's operations.

#ifndef TANDEM_INTEGRATIONS_PYTORCH_NATIVE_BACKEND_WORK_H_
#define TANDEM_INTEGRATIONS_PYTORCH_NATIVE_BACKEND_WORK_H_

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <c10/util/SmallVector.h>

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <torch/csrc/distributed/c10d/Work.hpp>
#include <utility>
#include <vector>

#include "tandem/integrations/pytorch/native/backend/callback_order.h"
#include "tandem/integrations/pytorch/native/owned.h"

namespace tandem::pytorch {

using Tensors = std::vector<at::Tensor>;

// Advances `future` on this thread until it is final, without the GIL and
// letting Ctrl-C through. Throws if `timeout`, unless it is zero, passes first.
void AwaitFinal(tandem_future* future, std::chrono::milliseconds timeout = {});

// Each member's rank in the whole job, for a subgroup. It is empty for the
// default group.
using GlobalRanks = std::shared_ptr<const std::vector<int64_t>>;

// One call on the backend, which may consist of several of Tandem's operations.
//
// wait() advances the operations on the calling thread, and involves no other.
// PyTorch's future is made only if getFuture asks for it, and is completed by a
// callback on one of Tandem's threads.
//
// A program may drop a Work that is pending. Its tensors then stay alive until
// the operations have ended.
//
// The backend sets a Work up on one thread. From then on it is thread-safe.
class Work final : public c10d::Work {
 public:
  // `title` names the call in PyTorch's profiler, which shows the shapes of
  // `inputs`. `results` is what result() and the future give.
  Work(int rank, GlobalRanks global_ranks, c10d::OpType type, const char* title,
       c10::ArrayRef<at::Tensor> inputs, c10::ArrayRef<at::Tensor> results);
  ~Work() override;

  // Keeps the memory of `tensor` alive until the operations have ended, even if
  // the program gives the tensor another storage meanwhile.
  void Keep(const at::Tensor& tensor) { kept_.push_back(tensor.storage()); }

  // Adds the future of one operation. The Work ends once all have, and has the
  // error of the first that failed.
  void Add(Owned<tandem_future> future) {
    futures_.push_back(std::move(future));
  }

  // Runs `last_step` once the operations have succeeded, before the Work counts
  // as completed, and whether or not anyone waits. Call it after the last Add.
  void FinishBy(std::function<void()> last_step);

  // Blocks until the operations added so far have ended, and throws if one
  // failed.
  void AwaitSuccess() const;

  // These override c10d::Work.
  bool wait(std::chrono::milliseconds timeout) override;
  bool isCompleted() override;
  int sourceRank() const override;
  Tensors result() override;
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override;

 private:
  c10::intrusive_ptr<Work> Share() {
    return c10::intrusive_ptr<Work>::reclaim_copy(this);
  }

  // Returns whether the operations have ended, without waiting.
  bool HasEnded() const;

  // Blocks until the operations have ended. See AwaitFinal for `timeout`.
  void AwaitEnd(std::chrono::milliseconds timeout = {}) const;

  // Calls `callback` once the operations have ended. If they have, it does so
  // before it returns.
  void OnEnded(std::function<void()> callback);

  // Runs the last step, and records the outcome in the base class. Only the
  // first call does so, and the others wait for it. Requires HasEnded().
  void Complete();

  // Completes the Work and then PyTorch's future, unless another thread has
  // begun to. Requires HasEnded(), and that getFuture has made the future.
  void CompleteTorchFuture();

  const GlobalRanks global_ranks_;
  const Tensors results_;
  std::vector<c10::Storage> kept_;
  c10::SmallVector<Owned<tandem_future>, 1> futures_;
  std::function<void()> last_step_;
  std::once_flag complete_once_;

  // Null until getFuture sets it, under `mutex_`.
  c10::intrusive_ptr<c10::ivalue::Future> torch_future_;
  CallbackOrder callback_order_;
  std::atomic_flag torch_future_is_claimed_;
};

// The calls between startCoalescing and endCoalescing, as one Work.
class JoinedWork final : public c10d::Work {
 public:
  JoinedWork(int rank, std::vector<c10::intrusive_ptr<c10d::Work>> parts)
      : c10d::Work(rank, c10d::OpType::COALESCED), parts_(std::move(parts)) {}

  bool wait(std::chrono::milliseconds timeout) override;
  bool isCompleted() override;
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override;

 private:
  const std::vector<c10::intrusive_ptr<c10d::Work>> parts_;
};

}  // namespace tandem::pytorch

#endif  // TANDEM_INTEGRATIONS_PYTORCH_NATIVE_BACKEND_WORK_H_
