#ifndef TANDEM_C10D_STORE_LOCAL_LOCAL_TABLE_H_
#define TANDEM_C10D_STORE_LOCAL_LOCAL_TABLE_H_

#include <memory>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "tandem/c10d/store/client/connection_pool.h"
#include "tandem/c10d/store/local/journal.h"
#include "tandem/c10d/store/server/key_table.h"
#include "tandem/core/deadline.h"
#include "tandem/core/threading/mutex.h"

namespace tandem::c10d {

// A store's server with no thread or socket: its clients run their own
// requests.
//
// With a journal, each process has a table of its own, which replays the
// others' requests before it answers one.
//
// Thread-safe.
class LocalTable {
 public:
  static std::unique_ptr<ConnectionPool> Pool(
      std::shared_ptr<LocalTable> table);

  explicit LocalTable(std::unique_ptr<Journal> journal = nullptr);
  ~LocalTable();

  // Catches up with the journal.
  absl::Status Refresh(Deadline deadline);

 private:
  class Connection;

  // Runs `body` on a table that is up to date, and that no one else can change.
  absl::Status Transact(Deadline deadline,
                        absl::FunctionRef<absl::Status()> body);

  // These run inside a transaction.
  absl::Status Replay();
  absl::Status Serve(std::string_view requests, KeyTable::Client& client);

  const std::unique_ptr<Journal> journal_;
  Mutex mutex_;
  KeyTable table_;
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_STORE_LOCAL_LOCAL_TABLE_H_
