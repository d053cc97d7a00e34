#ifndef TANDEM_INTEGRATIONS_PYTORCH_NATIVE_BACKEND_STORE_ADAPTER_H_
#define TANDEM_INTEGRATIONS_PYTORCH_NATIVE_BACKEND_STORE_ADAPTER_H_

#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <utility>

#include "tandem/integrations/pytorch/native/owned.h"

namespace tandem::pytorch {

// Offers a store of PyTorch's to Tandem, through the callbacks of the C ABI.
//
// Thread-safe.
class StoreAdapter {
 public:
  explicit StoreAdapter(c10::intrusive_ptr<c10d::Store> store)
      : store_(std::move(store)) {}

  // Returns a store for the C ABI, which keeps `adapter` alive.
  static Owned<tandem_store> Wrap(std::shared_ptr<StoreAdapter> adapter);

  // Lets go of PyTorch's store, so that every later callback fails. Call it
  // before closing the group. Closing would otherwise delete the group's keys,
  // and PyTorch prints a stack trace if the store's host has exited by then.
  void Detach();

  // Has every later callback call `check`, unless that is empty. An exception
  // from it interrupts the wait for the store, as one from a signal's handler
  // does.
  void SetInterruptCheck(std::function<void()> check);

  // Throws the exception that interrupted a callback, if one did. Tandem itself
  // sees that only as a cancelled call.
  void RethrowInterrupt();

 private:
  // Implements a callback: calls `use` with PyTorch's store, and turns an
  // exception into an error. After an interrupt, a call that `is_poll` fails
  // instead.
  template <typename F>
  static tandem_error* WithStore(void* context, F use,
                                 bool is_poll = false) noexcept;

  std::mutex mutex_;
  c10::intrusive_ptr<c10d::Store> store_;  // Null once it is detached.
  std::function<void()> interrupt_check_;
  std::exception_ptr interrupt_;
};

// Returns the host of the TCP store behind `store`, or null if there is none.
// The text lasts as long as `store`.
const char* HostOf(c10d::Store& store);

}  // namespace tandem::pytorch

#endif  // TANDEM_INTEGRATIONS_PYTORCH_NATIVE_BACKEND_STORE_ADAPTER_H_
