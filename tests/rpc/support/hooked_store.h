#ifndef TANDEM_TESTS_RPC_SUPPORT_HOOKED_STORE_H_
#define TANDEM_TESTS_RPC_SUPPORT_HOOKED_STORE_H_

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "tandem/c10d/store/store.h"

namespace tandem::test {

// A Store that calls a hook before forwarding each request to another store.
// The hook is given the value if the request is an Append, and otherwise an
// empty string. Tests use it to delay or observe the steps of a rendezvous.
class HookedStore final : public c10d::Store {
 public:
  using Hook = std::function<void(std::string_view appended)>;
  using Key = std::string_view;
  using Keys = absl::Span<const std::string>;

  HookedStore(std::shared_ptr<Store> base, Hook hook)
      : base_(std::move(base)), hook_(std::move(hook)) {}

  absl::Duration timeout() const override { return base_->timeout(); }
  absl::Status Set(Key key, std::string_view value) override {
    return Base().Set(key, value);
  }
  absl::StatusOr<std::string> Get(Key key, absl::Duration timeout) override {
    return Base().Get(key, timeout);
  }
  absl::StatusOr<int64_t> Add(Key key, int64_t amount) override {
    return Base().Add(key, amount);
  }
  absl::Status Append(Key key, std::string_view value) override {
    return Base(value).Append(key, value);
  }
  absl::StatusOr<std::string> CompareSet(Key key, std::string_view expected,
                                         std::string_view desired) override {
    return Base().CompareSet(key, expected, desired);
  }
  absl::StatusOr<bool> Check(Keys keys) override { return Base().Check(keys); }
  absl::Status Wait(Keys keys, absl::Duration timeout) override {
    return Base().Wait(keys, timeout);
  }
  absl::StatusOr<bool> Delete(Key key) override { return Base().Delete(key); }
  absl::StatusOr<std::vector<std::string>> ListKeys() override {
    return Base().ListKeys();
  }
  absl::StatusOr<int64_t> NumKeys() override { return Base().NumKeys(); }
  absl::Status MultiSet(Keys keys, Keys values) override {
    return Base().MultiSet(keys, values);
  }
  absl::StatusOr<std::vector<std::string>> MultiGet(
      Keys keys, absl::Duration timeout) override {
    return Base().MultiGet(keys, timeout);
  }
  absl::Status QueuePush(Key name, std::string_view value) override {
    return Base().QueuePush(name, value);
  }
  absl::StatusOr<std::string> QueuePop(Key name,
                                       absl::Duration timeout) override {
    return Base().QueuePop(name, timeout);
  }
  absl::StatusOr<int64_t> QueueLength(Key name) override {
    return Base().QueueLength(name);
  }
  absl::Status Barrier(Key key, int64_t size, absl::Duration timeout) override {
    return Base().Barrier(key, size, timeout);
  }

 private:
  // Calls the hook, and returns the store to forward to.
  Store& Base(std::string_view appended = {}) {
    hook_(appended);
    return *base_;
  }

  const std::shared_ptr<Store> base_;
  const Hook hook_;
};

}  // namespace tandem::test

#endif  // TANDEM_TESTS_RPC_SUPPORT_HOOKED_STORE_H_
