#ifndef TANDEM_C10D_STORE_LOCAL_JOURNAL_H_
#define TANDEM_C10D_STORE_LOCAL_JOURNAL_H_

#include <sys/stat.h>

#include <array>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tandem/c10d/store/journal/file_io.h"
#include "tandem/core/deadline.h"
#include "tandem/core/fork_stamp.h"
#include "tandem/core/os/fd.h"

namespace tandem::c10d {

// The file behind a FileStore: a header, followed by a log of the requests that
// have changed the store. docs/reference/stores.md gives the format.
//
// A request is written first and the header last. The header says how many
// bytes of the log are valid, so a writer that is killed leaves either all of a
// request or none of it.
//
// Each open Journal is one user of the file. Users exclude each other with the
// file's lock. ReadNew, Append and RemoveUser require that lock, and after
// taking it a caller must call ReadNew before the other two.
//
// A child made by fork opens the file again, since a shared descriptor would
// share the parent's lock. It does not count as a user of its own, because
// children often end without running destructors.
//
// Thread-compatible.
class Journal {
 public:
  // Opens or creates the file, and registers as one of its users. `deadline`
  // bounds the wait for the lock. See FileStoreOptions for `reset_abandoned`.
  static absl::StatusOr<std::unique_ptr<Journal>> Open(const std::string& path,
                                                       bool reset_abandoned,
                                                       Deadline deadline);

  // Calls `attempt`, with growing pauses, until it returns true to say that it
  // got the file's lock, it fails, or `deadline` passes. The kernel's blocking
  // lock is not used since it has no deadline, and the holder may be stopped.
  static absl::Status RetryUntilLocked(
      Deadline deadline, absl::FunctionRef<absl::StatusOr<bool>()> attempt);

  // Takes the file's lock and returns true, or returns false if another user
  // holds it.
  absl::StatusOr<bool> TryLock();
  void Unlock();

  // Returns the requests in the log that this object has not yet read or
  // written. Returns DataLoss if the file is damaged.
  absl::StatusOr<std::string> ReadNew();

  // Adds the bytes of one request to the end of the log.
  absl::Status Append(std::string_view request);

  // Records that this user has closed the file properly. The last user also
  // erases the log if `store_is_empty`.
  absl::Status RemoveUser(bool store_is_empty);

  // Returns whether this is a child's copy, which must not call RemoveUser.
  bool is_inherited() const { return stamp_.inherited(); }

 private:
  // The start of the file. The defaults describe an empty log.
  struct Header {
    std::array<char, 12> magic = {'T', 'A', 'N', 'D', 'E', 'M',
                                  '-', 'S', 'T', 'O', 'R', 'E'};
    uint32_t version = 1;
    // The length of the log.
    uint64_t bytes = 0;
    // The 64-bit FNV-1a hash of the log.
    uint64_t checksum = kEmptyChecksum;
    // How many users have opened the file and not closed it, killed ones
    // included.
    uint64_t users = 0;
  };

  Journal(std::string path, Fd file, const struct stat& identity)
      : path_(std::move(path)), identity_(identity), file_(std::move(file)) {}

  // Opens the file again in a child. Fails if `path_` now names another file.
  absl::Status Reopen();

  // Counts this object as a user, and writes a header first if the file is new.
  // An abandoned file is emptied if `reset_abandoned`, and refused otherwise.
  // Requires the lock.
  absl::Status AddUser(bool reset_abandoned);

  // Reads the header, and checks its magic, its version and the log's length.
  absl::StatusOr<Header> ReadHeader() const;

  absl::Status WriteHeader(const Header& header) const;

  // Resets the file to an empty log with no users.
  absl::Status Clear() const;

  const std::string path_;  // Absolute.
  // The file's device and inode.
  const struct stat identity_;
  const tandem::internal::ForkStamp stamp_;
  Fd file_;
  // The header as of this object's last ReadNew or Append.
  Header seen_;
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_STORE_LOCAL_JOURNAL_H_
