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

// The keys of another store that start with a prefix and a slash, as in
// PyTorch's PrefixStore. Those count towards a key's length.
//
// Thread-safe.
class PrefixStore final : public Store {
 public:
  // `base` is not null.
  PrefixStore(std::string_view prefix, std::shared_ptr<Store> base)
      : prefix_(std::string(prefix) + "/"), base_(std::move(base)) {}

  using Store::Get;
  absl::Duration timeout() const override { return base_->timeout(); }
  absl::Status Set(std::string_view key, std::string_view value) override {
    return base_->Set(Full(key), value);
  }
  absl::StatusOr<std::string> Get(std::string_view key,
                                  absl::Duration timeout) override {
    return base_->Get(Full(key), timeout);
  }
  absl::StatusOr<int64_t> Add(std::string_view key, int64_t amount) override {
    return base_->Add(Full(key), amount);
  }
  absl::Status Append(std::string_view key, std::string_view value) override {
    return base_->Append(Full(key), value);
  }
  absl::StatusOr<std::string> CompareSet(std::string_view key,
                                         std::string_view expected,
                                         std::string_view desired) override {
    return base_->CompareSet(Full(key), expected, desired);
  }
  absl::StatusOr<bool> Check(absl::Span<const std::string> keys) override {
    return base_->Check(Full(keys));
  }
  absl::Status Wait(absl::Span<const std::string> keys,
                    absl::Duration timeout) override {
    return base_->Wait(Full(keys), timeout);
  }
  absl::StatusOr<bool> Delete(std::string_view key) override {
    return base_->Delete(Full(key));
  }
  absl::StatusOr<std::vector<std::string>> ListKeys() override;
  absl::StatusOr<int64_t> NumKeys() override;
  absl::Status MultiSet(absl::Span<const std::string> keys,
                        absl::Span<const std::string> values) override {
    return base_->MultiSet(Full(keys), values);
  }
  absl::StatusOr<std::vector<std::string>> MultiGet(
      absl::Span<const std::string> keys, absl::Duration timeout) override {
    return base_->MultiGet(Full(keys), timeout);
  }
  absl::Status QueuePush(std::string_view name,
                         std::string_view value) override {
    return base_->QueuePush(Full(name), value);
  }
  absl::StatusOr<std::string> QueuePop(std::string_view name,
                                       absl::Duration timeout) override {
    return base_->QueuePop(Full(name), timeout);
  }
  absl::StatusOr<int64_t> QueueLength(std::string_view name) override {
    return base_->QueueLength(Full(name));
  }
  absl::Status Barrier(std::string_view key, int64_t size,
                       absl::Duration timeout) override {
    return base_->Barrier(Full(key), size, timeout);
  }

 private:
  std::string Full(std::string_view key) const {
    return prefix_ + std::string(key);
  }
  std::vector<std::string> Full(absl::Span<const std::string> keys) const;

  const std::string prefix_;
  const std::shared_ptr<Store> base_;
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_STORE_PREFIX_STORE_H_
