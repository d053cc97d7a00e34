// Implements c10d/store/file_store.h, as a WireStore whose requests are
// answered by a LocalTable with a Journal.

#include "tandem/c10d/store/file_store.h"

#include <utility>

#include "tandem/c10d/store/local/journal.h"
#include "tandem/c10d/store/local/local_table.h"
#include "tandem/core/status.h"

namespace tandem::c10d {

absl::StatusOr<std::shared_ptr<FileStore>> FileStore::Open(
    const std::string& path, const FileStoreOptions& options) {
  const std::string location = "in the file " + path;
  const Deadline deadline = Deadline::After(options.timeout);
  auto journal = Journal::Open(path, options.reset_abandoned, deadline);
  absl::Status status = journal.status();
  std::shared_ptr<LocalTable> table;
  if (status.ok()) {
    table = std::make_shared<LocalTable>(*std::move(journal));
    status = table->Refresh(deadline);
  }
  TANDEM_RETURN_IF_ERROR(Annotate(status, "cannot open the store " + location));
  return std::shared_ptr<FileStore>(
      new FileStore(location, options.timeout,
                    LocalTable::NewConnectionPool(std::move(table))));
}

}  // namespace tandem::c10d
