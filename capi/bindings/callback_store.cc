#include "tandem/capi/bindings/callback_store.h"

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "tandem/capi/bindings/boundary.h"
#include "tandem/core/deadline.h"
#include "tandem/core/os/back_off.h"

namespace tandem::capi {
namespace {

// The limits on the pause between two polls for a key.
constexpr absl::Duration kShortestPause = absl::Microseconds(50);
constexpr absl::Duration kLongestPause = absl::Milliseconds(50);

class CallbackStore final : public c10d::Store {
 public:
  explicit CallbackStore(const tandem_store_callbacks& callbacks)
      : callbacks_(callbacks) {}

  ~CallbackStore() override {
    if (callbacks_.release != nullptr) callbacks_.release(callbacks_.context);
  }

  absl::Duration timeout() const override { return absl::Minutes(5); }

  absl::Status Set(std::string_view key, std::string_view value) override {
    return Call(callbacks_.set, key, value.data(), value.size());
  }

  absl::StatusOr<std::string> Get(std::string_view key,
                                  absl::Duration timeout) override {
    const Deadline deadline = Deadline::After(timeout);
    const BackOff back_off(kShortestPause, kLongestPause);
    while (true) {
      TANDEM_ASSIGN_OR_RETURN(std::optional<std::string> value, Find(key));
      if (value) return *std::move(value);
      if (deadline.Expired()) {
        return DeadlineExceeded("the key \"%s\" did not appear within %s", key,
                                absl::FormatDuration(timeout));
      }
      back_off.Sleep(deadline);
    }
  }

  absl::StatusOr<int64_t> Add(std::string_view key, int64_t amount) override {
    int64_t total = 0;
    TANDEM_RETURN_IF_ERROR(Call(callbacks_.add, key, amount, &total));
    return total;
  }

  absl::Status Append(std::string_view key, std::string_view value) override {
    return Call(callbacks_.append, key, value.data(), value.size());
  }

  absl::StatusOr<std::string> CompareSet(std::string_view key,
                                         std::string_view expected,
                                         std::string_view desired) override {
    TANDEM_ASSIGN_OR_RETURN(
        std::optional<std::string> current,
        CallForValue(callbacks_.compare_set, key, expected.data(),
                     expected.size(), desired.data(), desired.size()));
    if (current) return *std::move(current);
    return InvalidArgument("the store's compare_set returned no value");
  }

  absl::StatusOr<bool> Check(absl::Span<const std::string> keys) override {
    for (const std::string& key : keys) {
      TANDEM_ASSIGN_OR_RETURN(const auto value, Find(key));
      if (!value) return false;
    }
    return true;
  }

  absl::Status Wait(absl::Span<const std::string> keys,
                    absl::Duration timeout) override {
    // With no keys, the call asks whether the store answers.
    return keys.empty() ? Find("tandem/ping").status()
                        : MultiGet(keys, timeout).status();
  }

  absl::StatusOr<bool> Delete(std::string_view key) override {
    int existed = 0;
    TANDEM_RETURN_IF_ERROR(Call(callbacks_.remove, key, &existed));
    return existed != 0;
  }

  absl::StatusOr<std::vector<std::string>> MultiGet(
      absl::Span<const std::string> keys, absl::Duration timeout) override {
    const Deadline deadline = Deadline::After(timeout);
    std::vector<std::string> values;
    for (const std::string& key : keys) {
      TANDEM_ASSIGN_OR_RETURN(values.emplace_back(),
                              Get(key, deadline.Remaining()));
    }
    return values;
  }

  absl::StatusOr<std::vector<std::string>> ListKeys() override {
    return Lacks("ListKeys");
  }
  absl::StatusOr<int64_t> NumKeys() override { return Lacks("NumKeys"); }
  absl::Status MultiSet(absl::Span<const std::string> /*keys*/,
                        absl::Span<const std::string> /*values*/) override {
    return Lacks("MultiSet");
  }
  absl::Status QueuePush(std::string_view /*name*/,
                         std::string_view /*value*/) override {
    return Lacks("QueuePush");
  }
  absl::StatusOr<std::string> QueuePop(std::string_view /*name*/,
                                       absl::Duration /*timeout*/) override {
    return Lacks("QueuePop");
  }
  absl::StatusOr<int64_t> QueueLength(std::string_view /*name*/) override {
    return Lacks("QueueLength");
  }
  absl::Status Barrier(std::string_view /*key*/, int64_t /*size*/,
                       absl::Duration /*timeout*/) override {
    return Lacks("Barrier");
  }

 private:
  static absl::Status Lacks(const char* method) {
    return Unimplemented("a store made of callbacks has no %s", method);
  }

  // Calls one of the callbacks with the context, `key` and `arguments`.
  template <typename F, typename... Args>
  absl::Status Call(F callback, std::string_view key, Args... arguments) const {
    return TakeError(
        callback(callbacks_.context, std::string(key).c_str(), arguments...));
  }

  // Works like Call for a callback whose last argument receives a value, and
  // returns that value if there is one.
  template <typename F, typename... Args>
  absl::StatusOr<std::optional<std::string>> CallForValue(
      F callback, std::string_view key, Args... arguments) const {
    tandem_bytes* bytes = nullptr;
    const absl::Status status = Call(callback, key, arguments..., &bytes);
    const std::unique_ptr<tandem_bytes> owner(bytes);
    TANDEM_RETURN_IF_ERROR(status);
    if (bytes == nullptr) return std::nullopt;
    return std::move(bytes->value);
  }

  // Returns the value of `key`, or nullopt if it is missing.
  absl::StatusOr<std::optional<std::string>> Find(std::string_view key) const {
    return CallForValue(callbacks_.get, key);
  }

  const tandem_store_callbacks callbacks_;
};

}  // namespace

absl::StatusOr<std::shared_ptr<c10d::Store>> NewCallbackStore(
    const tandem_store_callbacks& callbacks) {
  if (callbacks.set == nullptr || callbacks.get == nullptr ||
      callbacks.add == nullptr || callbacks.append == nullptr ||
      callbacks.compare_set == nullptr || callbacks.remove == nullptr) {
    return InvalidArgument(
        "a store needs the callbacks set, get, add, append, compare_set and "
        "remove");
  }
  return std::make_shared<CallbackStore>(callbacks);
}

}  // namespace tandem::capi
