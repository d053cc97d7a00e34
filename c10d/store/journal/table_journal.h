#ifndef TANDEM_C10D_STORE_JOURNAL_TABLE_JOURNAL_H_
#define TANDEM_C10D_STORE_JOURNAL_TABLE_JOURNAL_H_

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tandem/c10d/store/journal/record_file.h"
#include "tandem/c10d/store/journal/session_table.h"
#include "tandem/c10d/store/server/key_table.h"
#include "tandem/c10d/store/wire/protocol.h"
#include "tandem/core/deadline.h"

namespace tandem::c10d {

// Makes a server's KeyTable survive the server: a write-ahead log of its
// requests, and the sessions by which a repeated write is applied only once.
//
// A write is logged after the table has accepted it and before the table
// changes. So the file holds no refused request, and no reply or wake-up can
// reveal a write that the file lacks. Replaying the requests rebuilds their
// replies too, so only snapshots spell those out.
//
// Thread-compatible.
class TableJournal {
 public:
  // The file is compacted when it exceeds both this size and twice the live
  // data.
  static constexpr uint64_t kMinBytesToCompact = uint64_t{1} << 20;

  // Opens the journal at `path`, and replays it into `table`, whatever its
  // limit on bytes. `table` must be empty, and must outlive the journal. Errors
  // are those of RecordFile::Open, and name the file.
  static absl::StatusOr<std::unique_ptr<TableJournal>> Open(
      const std::string& path, Deadline lock_deadline, KeyTable& table);

  // Works like KeyTable::Handle, and also handles tags and
  // protocol::kJournalKey. `bytes` is what `request` was parsed from. Returns
  // ResourceExhausted, and changes nothing, if a write cannot be logged.
  absl::Status Handle(const protocol::Request& request, std::string_view bytes,
                      KeyTable::Client& client);

  // Returns whether every write so far would survive a loss of power.
  bool is_synced() const { return !needs_rewrite_ && file_->is_synced(); }

  // Blocks until is_synced(). Returns ResourceExhausted if that fails.
  absl::Status Sync();

 private:
  TableJournal(std::string path, KeyTable& table)
      : path_(std::move(path)), table_(table), sessions_(table) {}

  // Applies one record of the file, on behalf of `client`.
  absl::Status Replay(std::string_view record, KeyTable::Client& client);

  // Logs and applies a write that has not been applied before.
  absl::Status HandleNewWrite(const protocol::Request& request,
                              std::string_view bytes, KeyTable::Client& client);

  // Answers a tagged write that has been, or may have been, applied before.
  absl::Status HandleRepeatedWrite(const SessionTable::Outcome& outcome,
                                   KeyTable::Client& client);

  // Passes a write to the table, and records it in its session if it has a tag.
  absl::Status Apply(const protocol::Request& request, KeyTable::Client& client,
                     KeyTable::BeforeWrite log);

  // Appends the bytes of a request to the file.
  absl::Status Log(std::string_view request);

  // Returns whether most of the file is data that is no longer needed.
  bool IsMostlyGarbage() const;

  // Replaces the file with a snapshot of the table and the sessions. After a
  // failure it returns the same error for a second, without trying again.
  absl::Status Compact();
  absl::Status WriteSnapshot(RecordFile::AddRecord add) const;

  // Works like Compact, for when the file is good and only larger than need be.
  // No client is owed an error then, so the first of a run of failures is
  // printed on stderr.
  void CompactOrWarn();

  // Returns the error with which a request is refused because of `cause`.
  absl::Status CannotWrite(const absl::Status& cause) const;

  const std::string path_;
  KeyTable& table_;
  SessionTable sessions_;
  std::unique_ptr<RecordFile> file_;
  // Whether the file may differ from memory, because a sync failed or a logged
  // write ran out of memory. Only a snapshot makes them equal again.
  bool needs_rewrite_ = false;
  absl::Status compaction_error_;
  Deadline next_compaction_ = Deadline::After(absl::ZeroDuration());
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_STORE_JOURNAL_TABLE_JOURNAL_H_
