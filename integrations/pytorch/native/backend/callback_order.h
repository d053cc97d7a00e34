#ifndef TANDEM_INTEGRATIONS_PYTORCH_NATIVE_BACKEND_CALLBACK_ORDER_H_
#define TANDEM_INTEGRATIONS_PYTORCH_NATIVE_BACKEND_CALLBACK_ORDER_H_

#include <functional>
#include <future>
#include <optional>

namespace tandem::pytorch {

// Keeps the collectives of a DDP communication hook in one order on all ranks.
//
// A hook such as PowerSGD issues collectives from its futures' callbacks, while
// the backward pass goes on and issues those of the next bucket. Timing would
// decide their order, differently on each rank. On a GPU it does not, because
// there a callback runs as soon as it is attached.
//
// This class gives the same order without that wait. Once a thread has made a
// future in a hook, its next collective waits until that future's callbacks
// have returned. A bucket's communication thus still overlaps the computation
// of the next bucket. DDP's own allreduce is no hook, and never waits.
//
// An object stands for one future.
class CallbackOrder {
 public:
  // Call it on the thread that makes a collective's future. The future takes
  // part only if that thread is running a hook, or a callback of a hook's
  // future.
  void TakePartIfInHook();

  // Calls `complete`, which completes the future and so runs its callbacks.
  void RunCallbacks(const std::function<void()>& complete);

  // Blocks until the callbacks of the futures that this thread has made in
  // hooks have returned. Call it before issuing a collective.
  static void AwaitEarlierCallbacks();

 private:
  // Set once the callbacks have returned. Empty if this takes no part.
  std::optional<std::promise<void>> returned_;
};

}  // namespace tandem::pytorch

#endif  // TANDEM_INTEGRATIONS_PYTORCH_NATIVE_BACKEND_CALLBACK_ORDER_H_
