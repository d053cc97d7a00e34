#ifndef TANDEM_C10D_STORE_PREFIX_STORE_H_
#define TANDEM_C10D_STORE_PREFIX_STORE_H_

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "tandem/c10d/store/store.h"  // IWYU pragma: export

namespace tandem::c10d {

// A view of another store that puts a prefix and a slash before every key and
// queue name, like PyTorch's PrefixStore. The prefix and slash count towards
// the limit on a key's length.
//
// Thread-safe.
class PrefixStore : public Store {
 public:
  // `base` must not be null.
  PrefixStore(std::string_view prefix, std::shared_ptr<Store> base)
      : prefix_(std::string(prefix) + "/"), base_(std::move(base)) {}

  using Store::Get;
  absl::Duration timeout() const override { return base_->timeout(); }
  absl::Status Set(std::string_view key, std::string_view value) override {
    return base_->Set(WithPrefix(key), value);
  }
  absl::StatusOr<std::string> Get(std::string_view key,
                                  absl::Duration timeout) override {
    return base_->Get(WithPrefix(key), timeout);
  }
  absl::StatusOr<int64_t> Add(std::string_view key, int64_t amount) override {
    return base_->Add(WithPrefix(key), amount);
  }
  absl::Status Append(std::string_view key, std::string_view value) override {
    return base_->Append(WithPrefix(key), value);
  }
  absl::StatusOr<std::string> CompareSet(std::string_view key,
                                         std::string_view expected,
                                         std::string_view desired) override {
    return base_->CompareSet(WithPrefix(key), expected, desired);
  }
  absl::StatusOr<bool> Check(absl::Span<const std::string> keys) override {
    return base_->Check(WithPrefix(keys));
  }
  absl::Status Wait(absl::Span<const std::string> keys,
                    absl::Duration timeout) override {
    return base_->Wait(WithPrefix(keys), timeout);
  }
  absl::StatusOr<bool> Delete(std::string_view key) override {
    return base_->Delete(WithPrefix(key));
  }
  absl::StatusOr<std::vector<std::string>> ListKeys() override;
  absl::StatusOr<int64_t> NumKeys() override;
  absl::Status MultiSet(absl::Span<const std::string> keys,
                        absl::Span<const std::string> values) override {
    return base_->MultiSet(WithPrefix(keys), values);
  }
  absl::StatusOr<std::vector<std::string>> MultiGet(
      absl::Span<const std::string> keys, absl::Duration timeout) override {
    return base_->MultiGet(WithPrefix(keys), timeout);
  }
  absl::Status QueuePush(std::string_view name,
                         std::string_view value) override {
    return base_->QueuePush(WithPrefix(name), value);
  }
  absl::StatusOr<std::string> QueuePop(std::string_view name,
                                       absl::Duration timeout) override {
    return base_->QueuePop(WithPrefix(name), timeout);
  }
  absl::StatusOr<int64_t> QueueLength(std::string_view name) override {
    return base_->QueueLength(WithPrefix(name));
  }
  absl::Status Barrier(std::string_view key, int64_t size,
                       absl::Duration timeout) override {
    return base_->Barrier(WithPrefix(key), size, timeout);
  }

 private:
  // Returns the name that `key`, or each of `keys`, has in the base store.
  std::string WithPrefix(std::string_view key) const {
    return prefix_ + std::string(key);
  }
  std::vector<std::string> WithPrefix(absl::Span<const std::string> keys) const;

  // Includes the trailing slash.
  const std::string prefix_;
  const std::shared_ptr<Store> base_;
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_STORE_PREFIX_STORE_H_
