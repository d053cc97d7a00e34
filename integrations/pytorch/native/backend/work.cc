#include "tandem/integrations/pytorch/native/backend/work.h"

#include <ATen/record_function.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <exception>
#include <memory>
#include <optional>
#include <ranges>

#include "tandem/integrations/pytorch/native/backend/errors.h"
#include "tandem/integrations/pytorch/native/backend/interpreter.h"

namespace tandem::pytorch {
namespace {

bool IsFinal(const Owned<tandem_future>& future) {
  return tandem_future_wait_for(future.get(), 0) != 0;
}

}  // namespace

void AwaitFinal(tandem_future* future, std::chrono::milliseconds timeout) {
  // Giving up the GIL for nothing could deadlock Complete, which holds a lock.
  if (tandem_future_wait_for(future, 0) != 0) return;
  const auto wait_for = [future](int64_t milliseconds) {
    return tandem_future_wait_for(future, milliseconds) != 0;
  };
  if (!WaitInterruptibly(wait_for, timeout)) {
    Fail(c10::str("wait() timed out after ", timeout.count(),
                  " ms. The operation goes on until the group's timeout"));
  }
}

// Without a profiler, the base class gets neither the title nor the inputs,
// which spares it two allocations.
Work::Work(int rank, GlobalRanks global_ranks, c10d::OpType type,
           const char* title, c10::ArrayRef<at::Tensor> inputs,
           c10::ArrayRef<at::Tensor> results)
    : c10d::Work(
          rank, type, at::hasCallbacks() ? title : nullptr,
          at::hasCallbacks() ? std::optional(inputs.vec()) : std::nullopt),
      global_ranks_(std::move(global_ranks)),
      results_(results.vec()) {}

Work::~Work() {
  if (!HasEnded()) OnEnded([storages = std::move(kept_)] {});
}

void Work::FinishBy(std::function<void()> last_step) {
  last_step_ = std::move(last_step);
  OnEnded([self = Share()] { self->Complete(); });
}

void Work::AwaitSuccess() const {
  AwaitEnd();
  for (const auto& future : futures_) {
    Check(tandem_future_wait(future.get()), *global_ranks_, rank_);
  }
}

bool Work::wait(std::chrono::milliseconds timeout) {
  AwaitEnd(timeout);
  Complete();
  std::unique_lock lock(mutex_);
  const c10::intrusive_ptr<c10::ivalue::Future> torch_future = torch_future_;
  const std::exception_ptr error = exception_;
  lock.unlock();
  // As on Gloo, the future has its value once wait() has returned.
  if (torch_future) WithoutGil([&] { torch_future->wait(); });
  if (error) std::rethrow_exception(error);
  return true;
}

bool Work::isCompleted() {
  if (!HasEnded()) return false;
  Complete();
  return true;
}

int Work::sourceRank() const {
  const int sender =
      futures_.empty() ? -1 : tandem_future_sender(futures_[0].get());
  if (sender < 0) Fail("only a receive that has succeeded has a source rank");
  return sender;
}

Tensors Work::result() {
  if (!isCompleted()) Fail("call wait() before result()");
  return results_;
}

c10::intrusive_ptr<c10::ivalue::Future> Work::getFuture() {
  std::unique_lock lock(mutex_);
  if (torch_future_) return torch_future_;
  torch_future_ =
      c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
  lock.unlock();
  if (!c10d::isP2POp(opType_)) callback_order_.TakePartIfInHook();
  OnEnded([self = Share()] { self->CompleteTorchFuture(); });

  // C++ code that asks for a future in a backward pass is DDP's reducer, which
  // sleeps on it when the pass ends. That thread finishes the work first, which
  // is faster than two other threads waking each other and then it.
  if (!HoldsGil() && torch::autograd::get_current_graph_task_id() != -1) {
    torch::autograd::Engine::get_default_engine().queue_callback(
        [self = Share()] {
          self->AwaitEnd();
          self->CompleteTorchFuture();
        });
  }
  return torch_future_;
}

bool Work::HasEnded() const { return std::ranges::all_of(futures_, IsFinal); }

void Work::AwaitEnd(std::chrono::milliseconds timeout) const {
  for (const auto& future : futures_) AwaitFinal(future.get(), timeout);
}

void Work::OnEnded(std::function<void()> callback) {
  // A group's pending collectives end in order, so only the last one matters.
  auto newest_first = futures_ | std::views::reverse;
  const auto pending = std::ranges::find_if_not(newest_first, IsFinal);
  if (pending == newest_first.end()) return callback();
  using Callback = std::function<void()>;
  auto owner = std::make_unique<Callback>(std::move(callback));
  Check(tandem_future_on_ready(
      pending->get(),
      [](void* context, const tandem_error* /*error*/) {
        const std::unique_ptr<Callback> function(
            static_cast<Callback*>(context));
        (*function)();
      },
      owner.release()));
}

void Work::Complete() {
  const auto complete = [this] {
    std::exception_ptr error;
    try {
      AwaitSuccess();
      if (last_step_) last_step_();
    } catch (...) {
      error = std::current_exception();
    }
    finish(error);
  };
  // The thread that runs the last step may need the GIL, as to free a tensor.
  if (!last_step_) return std::call_once(complete_once_, complete);
  WithoutGil([&] { std::call_once(complete_once_, complete); });
}

void Work::CompleteTorchFuture() {
  if (torch_future_is_claimed_.test_and_set()) return;
  Complete();
  callback_order_.RunCallbacks([this] {
    if (const std::exception_ptr error = exception()) {
      torch_future_->setError(error);
    } else {
      torch_future_->markCompleted(results_);
    }
  });
}

bool JoinedWork::wait(std::chrono::milliseconds timeout) {
  for (const auto& part : parts_) part->wait(timeout);
  return true;
}

bool JoinedWork::isCompleted() {
  return std::ranges::all_of(
      parts_, [](const auto& part) { return part->isCompleted(); });
}

c10::intrusive_ptr<c10::ivalue::Future> JoinedWork::getFuture() {
  c10::List<c10::intrusive_ptr<c10::ivalue::Future>> futures(
      c10::FutureType::create(c10::ListType::ofTensors()));
  for (const auto& part : parts_) futures.push_back(part->getFuture());
  return c10::collectAll(futures)->then(
      [](c10::ivalue::Future& all) {
        Tensors results;
        for (const c10::IValue& part : all.value().toListRef()) {
          const Tensors tensors = part.toFuture()->value().toTensorVector();
          results.insert(results.end(), tensors.begin(), tensors.end());
        }
        return c10::IValue(results);
      },
      c10::ListType::ofTensors());
}

}  // namespace tandem::pytorch
