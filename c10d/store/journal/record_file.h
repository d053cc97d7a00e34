#ifndef TANDEM_C10D_STORE_JOURNAL_RECORD_FILE_H_
#define TANDEM_C10D_STORE_JOURNAL_RECORD_FILE_H_

#include <cstdint>
#include <filesystem>
#include <initializer_list>
#include <memory>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tandem/core/deadline.h"
#include "tandem/core/os/fd.h"

namespace tandem::c10d {

// The file of a server's journal: a header, the records of a snapshot, and the
// records appended since. This class frames, checks and locks them, and knows
// nothing of what they hold. docs/reference/stores.md gives the format.
//
// A process that is killed at any moment leaves a file that Open accepts, with
// every record for which Append had returned OK.
//
// Thread-compatible.
class RecordFile {
 public:
  // The payload of one record, as pieces to be concatenated.
  using Pieces = std::initializer_list<std::string_view>;
  using AddRecord = absl::FunctionRef<absl::Status(Pieces)>;

  // Opens and locks the file at `path`, and calls `visit` with the payload of
  // each record in order. A missing or empty file gets a header with a new
  // store id. A last record that is cut short is removed.
  //
  // Returns DataLoss if the file is damaged or `visit` fails, and
  // FailedPrecondition if it is another kind of file, has a newer version, or
  // is still locked at `lock_deadline`. The file is then left as it is.
  static absl::StatusOr<std::unique_ptr<RecordFile>> Open(
      const std::string& path, Deadline lock_deadline,
      absl::FunctionRef<absl::Status(std::string_view)> visit);

  // The random number that was chosen when the file was created.
  uint64_t store_id() const { return store_id_; }

  // The size of the file in bytes.
  uint64_t size() const { return size_; }

  // Adds a record. After an error, the file has the same records as before.
  absl::Status Append(Pieces payload);

  // Replaces all records with those that `write_snapshot` adds. After an error,
  // the file is as it was.
  absl::Status Rewrite(
      absl::FunctionRef<absl::Status(AddRecord)> write_snapshot);

  // Returns whether everything written so far would survive a loss of power.
  bool is_synced() const { return is_data_synced_ && is_name_synced_; }

  // Blocks until is_synced().
  absl::Status Sync();

 private:
  RecordFile(std::filesystem::path path, Fd file);

  // Writes the header of a new store to the empty file.
  absl::Status Create();

  // Checks the header and the records of a file of `file_size` bytes, passes
  // them to `visit`, and sets size_ to the end of the last whole record.
  absl::Status Load(uint64_t file_size,
                    absl::FunctionRef<absl::Status(std::string_view)> visit);

  // Removes what follows the last whole record, if anything may.
  absl::Status RemoveTornTail();

  // Has no symbolic links, so that Rewrite replaces the file and not a link.
  const std::filesystem::path path_;
  // Where Rewrite builds the new file. The name is fixed, so that servers which
  // are killed meanwhile leave one such file at most.
  const std::filesystem::path scratch_path_;
  Fd file_;  // Holds the lock.
  uint64_t store_id_ = 0;
  uint64_t size_ = 0;
  bool has_torn_tail_ = false;
  // Whether the file's bytes, and its entry in the folder, are on the disk.
  bool is_data_synced_ = false;
  bool is_name_synced_ = false;
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_STORE_JOURNAL_RECORD_FILE_H_
