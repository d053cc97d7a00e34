#include "tandem/c10d/job/job_keys.h"

#include <charconv>
#include <vector>

#include "absl/strings/str_split.h"
#include "tandem/core/status.h"

namespace tandem::c10d {

absl::StatusOr<std::set<std::string>> ReadIds(Store& store,
                                              const std::string& key) {
  const absl::StatusOr<std::string> list = store.Get(key, absl::ZeroDuration());
  if (absl::IsDeadlineExceeded(list.status())) return std::set<std::string>();
  TANDEM_RETURN_IF_ERROR(list.status());
  return std::set<std::string>(absl::StrSplit(*list, ' ', absl::SkipEmpty()));
}

absl::StatusOr<std::set<std::string>> EnsureListed(Store& store,
                                                   const std::string& key,
                                                   const std::string& id) {
  TANDEM_ASSIGN_OR_RETURN(std::set<std::string> ids, ReadIds(store, key));
  if (ids.insert(id).second) {
    TANDEM_RETURN_IF_ERROR(store.Append(key, id + " "));
  }
  return ids;
}

void DeleteEndedEpochs(Store& store, const JobKeys& keys, int64_t epoch) {
  const std::string job_prefix = keys.Prefix();
  const std::string epoch_prefix = job_prefix + "epoch/";
  store.Delete(keys.Present(epoch)).IgnoreError();
  for (const std::string& key :
       store.ListKeys().value_or(std::vector<std::string>())) {
    if (!key.starts_with(job_prefix) || key == keys.Record()) continue;
    int64_t key_epoch = 0;
    if (key.starts_with(epoch_prefix)) {
      std::from_chars(key.data() + epoch_prefix.size(), key.data() + key.size(),
                      key_epoch);
    }
    if (key_epoch < epoch && !store.Delete(key).ok()) return;
  }
}

}  // namespace tandem::c10d
