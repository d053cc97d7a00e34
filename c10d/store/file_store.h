#ifndef TANDEM_C10D_STORE_FILE_STORE_H_
#define TANDEM_C10D_STORE_FILE_STORE_H_

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "tandem/c10d/store/wire_store.h"  // IWYU pragma: export

namespace tandem::c10d {

struct FileStoreOptions {
  // For each call that is given no timeout of its own.
  absl::Duration timeout = absl::Minutes(5);

  // Empties a file that a killed job left behind, instead of refusing it.
  bool reset_abandoned = false;
};

// A store in a file, for processes that share a file system with working locks.
//
// The keys outlast the processes. The file keeps every change, and so grows,
// until its last user closes it with no key left.
//
// Thread-safe.
class FileStore final : public WireStore {
 public:
  // Creates the file, for its owner alone, if there is none. FailedPrecondition
  // if it is no store, or if no one has it open and someone never closed it.
  static absl::StatusOr<std::shared_ptr<FileStore>> Open(
      const std::string& path, const FileStoreOptions& options = {});

 private:
  using WireStore::WireStore;
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_STORE_FILE_STORE_H_
