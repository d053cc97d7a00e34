#include "tandem/integrations/pytorch/native/backend/callback_order.h"

#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/graph_task.h>

#include <chrono>
#include <utility>
#include <vector>

#include "tandem/integrations/pytorch/native/backend/interpreter.h"

namespace tandem::pytorch {
namespace {

// What a thread is running: its own code, or the callbacks of one future.
struct Frame {
  bool is_hook_callback = false;
  // For each future that this code has made in a hook, the end of its
  // callbacks.
  std::vector<std::future<void>> unfinished;
};

thread_local Frame current_frame;

// Returns whether this thread may be running a communication hook. DDP calls
// those in a backward pass and, on a rank that has run out of inputs, from the
// function with which join() stands in for one.
bool MayBeInHook() {
  return (torch::autograd::get_current_graph_task_id() != -1 && HoldsGil()) ||
         IsInsidePythonFunction("_match_all_reduce_for_bwd_pass");
}

}  // namespace

void CallbackOrder::TakePartIfInHook() {
  if (current_frame.is_hook_callback || MayBeInHook()) {
    current_frame.unfinished.push_back(returned_.emplace().get_future());
  }
}

void CallbackOrder::RunCallbacks(const std::function<void()>& complete) {
  // The callbacks may run on the very thread that made the future, and must not
  // wait for themselves.
  Frame outer = std::exchange(current_frame, {returned_.has_value()});
  const auto restore = c10::make_scope_exit([&] {
    current_frame = std::move(outer);
    if (returned_) returned_->set_value();
  });
  complete();
  AwaitEarlierCallbacks();
}

void CallbackOrder::AwaitEarlierCallbacks() {
  for (const std::future<void>& returned :
       std::exchange(current_frame.unfinished, {})) {
    WaitInterruptibly([&](int64_t milliseconds) {
      return returned.wait_for(std::chrono::milliseconds(milliseconds)) ==
             std::future_status::ready;
    });
  }
}

}  // namespace tandem::pytorch
