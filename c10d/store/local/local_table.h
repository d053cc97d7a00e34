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
#include "tandem/core/fork/fork.h"
#include "tandem/core/threading/mutex.h"

namespace tandem::c10d {

// A store server with no thread or socket, behind MemoryStore and FileStore.
// Each client applies its own requests to the KeyTable, on its own thread and
// under mutex_.
//
// With a journal, every open FileStore has its own table, and the journal keeps
// the tables equal. Under the file's lock, a client first replays the requests
// that other users have logged, and then logs each of its own writes before
// applying it. The file's lock is taken after mutex_.
//
// Thread-safe.
class LocalTable {
 public:
  // Returns a pool of connections to `table`, which keeps the table alive.
  static std::unique_ptr<ConnectionPool> NewConnectionPool(
      std::shared_ptr<LocalTable> table);

  // Without a journal, the keys exist only in this object.
  explicit LocalTable(std::unique_ptr<Journal> journal = nullptr);

  // Removes this user from the journal, and waits a few seconds at most for the
  // file's lock.
  ~LocalTable();

  // Applies the requests that other users have added to the journal, if there
  // is one. `deadline` bounds the wait for the file's lock.
  absl::Status Refresh(Deadline deadline);

 private:
  class Connection;

  // Runs `body` with the table up to date, and locked against other threads and
  // processes. `deadline` bounds the wait for the file's lock.
  absl::Status Transact(Deadline deadline,
                        absl::FunctionRef<absl::Status()> body);

  // Applies the journal's new requests to the table. Requires a journal, its
  // lock, and exclusive access to the table.
  absl::Status Replay();

  // Applies the encoded `requests` of `client`, and logs those that write. Must
  // run inside Transact.
  absl::Status Serve(std::string_view requests, KeyTable::Client& client);

  const std::unique_ptr<Journal> journal_;
  // Guards table_, its clients' output, and the use of journal_.
  ForkSafeMutex mutex_;
  KeyTable table_;
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_STORE_LOCAL_LOCAL_TABLE_H_
