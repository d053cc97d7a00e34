// Implements the methods of c10d/store/prefix_store.h that do more than forward
// a call.

#include "tandem/c10d/store/prefix_store.h"

#include "tandem/core/status.h"

namespace tandem::c10d {

absl::StatusOr<std::vector<std::string>> PrefixStore::ListKeys() {
  TANDEM_ASSIGN_OR_RETURN(std::vector<std::string> keys, base_->ListKeys());
  std::erase_if(
      keys, [&](const std::string& key) { return !key.starts_with(prefix_); });
  for (std::string& key : keys) key.erase(0, prefix_.size());
  return keys;
}

absl::StatusOr<int64_t> PrefixStore::NumKeys() {
  TANDEM_ASSIGN_OR_RETURN(const std::vector<std::string> keys, ListKeys());
  return std::ssize(keys);
}

std::vector<std::string> PrefixStore::WithPrefix(
    absl::Span<const std::string> keys) const {
  std::vector<std::string> prefixed;
  prefixed.reserve(keys.size());
  for (const std::string& key : keys) prefixed.push_back(WithPrefix(key));
  return prefixed;
}

}  // namespace tandem::c10d
