#ifndef TANDEM_C10D_STORE_FILE_STORE_H_
#define TANDEM_C10D_STORE_FILE_STORE_H_

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "tandem/c10d/store/wire_store.h"  // IWYU pragma: export

namespace tandem::c10d {

struct FileStoreOptions {
  // The timeout for opening the file, and for each call that is given none.
  absl::Duration timeout = absl::Minutes(5);

  // Whether Open empties an abandoned file instead of refusing it. A file is
  // abandoned if no process has it open, but one that opened it never closed
  // it, as when a job is killed.
  bool reset_abandoned = false;
};

// A store kept in a file, for processes that share a file system with working
// locks.
//
// The keys outlast the processes. The file records every change, and so keeps
// growing until its last user closes it with no key left. A wait polls the
// file, since other processes cannot wake this one.
//
// Thread-safe.
class FileStore final : public WireStore {
 public:
  // Opens the store at `path`. If there is no such file, creates one that only
  // its owner can access. Returns FailedPrecondition if the file is not a store
  // or is abandoned (see `reset_abandoned`), and DataLoss if it is damaged.
  static absl::StatusOr<std::shared_ptr<FileStore>> Open(
      const std::string& path, const FileStoreOptions& options = {});

 private:
  using WireStore::WireStore;
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_STORE_FILE_STORE_H_
