#include "tandem/integrations/pytorch/native/backend/store_adapter.h"

#include <cstdint>
#include <string>
#include <string_view>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>
#include <tuple>
#include <vector>

#include "tandem/integrations/pytorch/native/backend/errors.h"
#include "tandem/integrations/pytorch/native/backend/group_store.h"
#include "tandem/integrations/pytorch/native/backend/interpreter.h"

namespace tandem::pytorch {
namespace {

using Bytes = std::vector<uint8_t>;

Bytes ToBytes(const void* data, size_t size) {
  const auto* const first = static_cast<const uint8_t*>(data);
  return {first, first + size};
}

// Implements the callback `get`, which must not wait.
//
// PyTorch's get waits for a missing key, even one that a check has just found
// and another rank has since deleted. But a compareSet that fails returns the
// key's value, or the expected one if the key is missing.
tandem_error* GetAtOnce(c10d::Store& store, const char* key,
                        tandem_bytes** value) {
  constexpr std::string_view kNeverStored = "tandem: no such key";
  const Bytes missing = ToBytes(kNeverStored.data(), kNeverStored.size());
  const Bytes found = store.compareSet(key, missing, missing);
  if (found == missing) return nullptr;
  return tandem_bytes_create(found.data(), found.size(), value);
}

}  // namespace

template <typename F>
tandem_error* StoreAdapter::WithStore(void* context, F use,
                                      bool is_poll) noexcept {
  StoreAdapter& self = **static_cast<std::shared_ptr<StoreAdapter>*>(context);
  std::unique_lock lock(self.mutex_);
  const c10::intrusive_ptr<c10d::Store> store = self.store_;
  const std::function<void()> check = self.interrupt_check_;
  bool is_interrupted = self.interrupt_ != nullptr;
  lock.unlock();
  if (!store) {
    return tandem_error_create(TANDEM_UNAVAILABLE, "the group was destroyed");
  }
  try {
    CheckSignals();
    if (check && !is_interrupted) check();
  } catch (...) {
    lock.lock();
    self.interrupt_ = std::current_exception();
    lock.unlock();
    is_interrupted = true;
  }
  // Creation ignores some errors, so each poll fails until it has ended. Other
  // calls go on working, since they tell the peers.
  if (is_interrupted && is_poll) {
    return tandem_error_create(
        TANDEM_CANCELLED, "interrupted by a signal, or by the loss of a rank");
  }
  const auto failed = [](const std::string& reason) {
    return tandem_error_create(TANDEM_UNAVAILABLE,
                               ("PyTorch's store failed: " + reason).c_str());
  };
  try {
    return use(*store);
  } catch (const c10::Error& error) {
    return failed(error.msg());
  } catch (const std::exception& error) {
    return failed(error.what());
  }
}

Owned<tandem_store> StoreAdapter::Wrap(std::shared_ptr<StoreAdapter> adapter) {
  using c10d::Store;
  using Context = std::shared_ptr<StoreAdapter>;
  auto owner = std::make_unique<Context>(std::move(adapter));
  tandem_store_callbacks callbacks = {sizeof callbacks, owner.get()};
  callbacks.set = [](void* context, const char* key, const void* value,
                     size_t size) {
    return WithStore(context, [&](Store& store) {
      store.set(key, ToBytes(value, size));
      return nullptr;
    });
  };
  callbacks.get = [](void* context, const char* key, tandem_bytes** value) {
    return WithStore(
        context, [&](Store& store) { return GetAtOnce(store, key, value); },
        /*is_poll=*/true);
  };
  callbacks.add = [](void* context, const char* key, int64_t amount,
                     int64_t* total) {
    return WithStore(context, [&](Store& store) {
      *total = store.add(key, amount);
      return nullptr;
    });
  };
  callbacks.append = [](void* context, const char* key, const void* value,
                        size_t size) {
    return WithStore(context, [&](Store& store) {
      store.append(key, ToBytes(value, size));
      return nullptr;
    });
  };
  callbacks.compare_set = [](void* context, const char* key,
                             const void* expected, size_t expected_size,
                             const void* desired, size_t desired_size,
                             tandem_bytes** current) {
    return WithStore(context, [&](Store& store) {
      const Bytes value =
          store.compareSet(key, ToBytes(expected, expected_size),
                           ToBytes(desired, desired_size));
      return tandem_bytes_create(value.data(), value.size(), current);
    });
  };
  callbacks.remove = [](void* context, const char* key, int* existed) {
    return WithStore(context, [&](Store& store) {
      *existed = store.deleteKey(key) ? 1 : 0;
      return nullptr;
    });
  };
  callbacks.release = [](void* context) {
    delete static_cast<Context*>(context);
  };

  Owned<tandem_store> store;
  Check(tandem_store_from_callbacks(&callbacks, Out(store)));
  std::ignore = owner.release();  // The callback `release` now owns it.
  return store;
}

void StoreAdapter::Detach() {
  c10::intrusive_ptr<c10d::Store> store;  // Released after the lock.
  const std::lock_guard lock(mutex_);
  store.swap(store_);
}

void StoreAdapter::SetInterruptCheck(std::function<void()> check) {
  const std::lock_guard lock(mutex_);
  interrupt_check_ = std::move(check);
}

void StoreAdapter::RethrowInterrupt() {
  const std::lock_guard lock(mutex_);
  if (interrupt_) std::rethrow_exception(std::exchange(interrupt_, nullptr));
}

const char* HostOf(c10d::Store& store) {
  auto* const prefixed = dynamic_cast<c10d::PrefixStore*>(&store);
  const c10d::Store* const base =
      prefixed != nullptr ? prefixed->getUnderlyingNonPrefixStore().get()
                          : &store;
  if (const auto* const own = dynamic_cast<const GroupStore*>(base)) {
    return own->host().c_str();
  }
  const auto* const tcp = dynamic_cast<const c10d::TCPStore*>(base);
  return tcp != nullptr ? tcp->getHost().c_str() : nullptr;
}

}  // namespace tandem::pytorch
