#include "tandem/c10d/store/journal/table_journal.h"

#include <cstdio>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_format.h"
#include "tandem/core/status.h"

namespace tandem::c10d {
namespace {

using protocol::Opcode;
using protocol::Put;
using Outcome = SessionTable::Outcome;

// The first byte of a record's payload. All but kRequest make up a snapshot.
enum class RecordType : uint8_t {
  kRequest = 1,      // A write as it arrived, with its tag if it had one.
  kValue = 2,        // A key with its length, and then its value.
  kQueuedValue = 3,  // The same for the next value of a queue.
  kPositions = 4,    // The two positions of the SessionTable.
  kSession = 5,      // A LastWrite, an Outcome::Kind and the outcome's bytes.
};

// Returns the bytes of `fields`, which are integers or enumerators.
template <typename... Fields>
std::string EncodeFields(Fields... fields) {
  std::string bytes;
  (Put(bytes, fields), ...);
  return bytes;
}

// Moves the first bytes of `record` into `fields`.
template <typename... Fields>
absl::Status TakeFields(std::string_view& record, Fields&... fields) {
  if (record.size() < (sizeof(fields) + ...)) {
    return DataLoss("it is too short for its type");
  }
  const auto take = [&](auto& field) {
    record.remove_prefix(
        record.copy(reinterpret_cast<char*>(&field), sizeof(field)));
  };
  (take(fields), ...);
  return absl::OkStatus();
}

// The client on whose behalf the file is replayed.
class RecoveryClient final : public KeyTable::Client {
  void OnWoken() override {}
};

}  // namespace

absl::StatusOr<std::unique_ptr<TableJournal>> TableJournal::Open(
    const std::string& path, Deadline lock_deadline, KeyTable& table) {
  std::unique_ptr<TableJournal> journal(new TableJournal(path, table));
  RecoveryClient client;
  // Every logged write was within the limit that applied at the time.
  const absl::Cleanup restore = [&, max_bytes = table.max_bytes()] {
    table.set_max_bytes(max_bytes);
    table.Disconnect(client);
  };
  table.set_max_bytes(SIZE_MAX);
  // Every client must start with a VALIDATE, a Request's default opcode.
  TANDEM_RETURN_IF_ERROR(table.Handle({.number = protocol::kMagic}, client));
  auto file = CatchExceptions([&] {
    return RecordFile::Open(path, lock_deadline, [&](std::string_view record) {
      table.Disconnect(client);
      client.output().clear();
      return journal->Replay(record, client);
    });
  });
  TANDEM_RETURN_IF_ERROR(
      Annotate(file.status(), "cannot use the journal " + path));
  journal->file_ = *std::move(file);
  return journal;
}

absl::Status TableJournal::Replay(std::string_view record,
                                  KeyTable::Client& client) {
  RecordType type = RecordType::kRequest;
  TANDEM_RETURN_IF_ERROR(TakeFields(record, type));
  switch (type) {
    case RecordType::kRequest: {
      protocol::Request request;
      TANDEM_ASSIGN_OR_RETURN(const size_t length,
                              protocol::ParseRequest(record, request));
      if (length != record.size() || !protocol::Writes(request.opcode)) {
        return DataLoss("it does not hold exactly one write");
      }
      return Apply(request, client, absl::OkStatus);
    }
    case RecordType::kValue:
    case RecordType::kQueuedValue: {
      uint64_t key_bytes = 0;
      TANDEM_RETURN_IF_ERROR(TakeFields(record, key_bytes));
      if (key_bytes > record.size()) return DataLoss("its key is cut short");
      return table_.Handle(
          {.opcode =
               type == RecordType::kValue ? Opcode::kSet : Opcode::kQueuePush,
           .keys = {record.substr(0, key_bytes)},
           .values = {record.substr(key_bytes)}},
          client);
    }
    case RecordType::kPositions: {
      uint64_t position = 0;
      uint64_t forgotten_position = 0;
      TANDEM_RETURN_IF_ERROR(TakeFields(record, position, forgotten_position));
      sessions_.RestorePositions(position, forgotten_position);
      return absl::OkStatus();
    }
    case RecordType::kSession: {
      SessionTable::LastWrite write;
      Outcome::Kind kind = Outcome::Kind::kForgotten;
      TANDEM_RETURN_IF_ERROR(TakeFields(record, write.session, write.sequence,
                                        write.position, kind));
      if (kind > Outcome::Kind::kInBarrier) {
        return DataLoss("%d is not a kind of outcome", static_cast<int>(kind));
      }
      sessions_.Insert(write);
      sessions_.SetOutcome(write.session, {kind, record});
      return absl::OkStatus();
    }
  }
  return DataLoss("%d is not a type of record", static_cast<int>(type));
}

absl::Status TableJournal::WriteSnapshot(RecordFile::AddRecord add) const {
  TANDEM_RETURN_IF_ERROR(table_.ForEachValue(
      [&](std::string_view key, std::string_view value, bool is_queued) {
        const RecordType type =
            is_queued ? RecordType::kQueuedValue : RecordType::kValue;
        return add({EncodeFields(type, uint64_t{key.size()}), key, value});
      }));
  // The sessions come last, since replaying a barrier's key would open the
  // barrier for the sessions that are in it.
  TANDEM_RETURN_IF_ERROR(
      add({EncodeFields(RecordType::kPositions, sessions_.position(),
                        sessions_.forgotten_position())}));
  return sessions_.ForEach(
      [&](const SessionTable::LastWrite& write, const Outcome& outcome) {
        return add({EncodeFields(RecordType::kSession, write.session,
                                 write.sequence, write.position, outcome.kind),
                    outcome.bytes});
      });
}

absl::Status TableJournal::Handle(const protocol::Request& request,
                                  std::string_view bytes,
                                  KeyTable::Client& client) {
  // The table refuses whatever comes before VALIDATE.
  if (!client.validated()) return table_.Handle(request, client);
  if (request.tag) {
    // The end of that wait would be taken for a part of the write's reply.
    if (client.awaited_bytes() > 0) {
      return InvalidArgument("a tagged write came during a wait");
    }
    if (const auto outcome = sessions_.Find(*request.tag)) {
      return HandleRepeatedWrite(*outcome, client);
    }
  }
  if (protocol::Writes(request.opcode)) {
    return HandleNewWrite(request, bytes, client);
  }
  if (request.keys.size() == 1 && request.keys[0] == protocol::kJournalKey) {
    if (request.opcode == Opcode::kCheck) {
      Put(client.output(), protocol::kAllPresent);
      return absl::OkStatus();
    }
    if (request.opcode == Opcode::kGet) {
      protocol::PutBytes(client.output(),
                         EncodeFields(file_->store_id(), sessions_.position()));
      return absl::OkStatus();
    }
  }
  return table_.Handle(request, client);
}

absl::Status TableJournal::HandleNewWrite(const protocol::Request& request,
                                          std::string_view bytes,
                                          KeyTable::Client& client) {
  if (needs_rewrite_) TANDEM_RETURN_IF_ERROR(CannotWrite(Compact()));
  // If the write is refused, the server hangs up without sending this receipt.
  if (request.tag) {
    Put(client.output(), protocol::kWriteApplied);
    Put(client.output(), sessions_.position() + 1);
  }
  TANDEM_RETURN_IF_ERROR(Apply(request, client, [&] {
    absl::Status status = Log(bytes);
    // The file is now ahead of memory, and stays so if Apply throws.
    needs_rewrite_ = status.ok();
    return status;
  }));
  needs_rewrite_ = false;
  if (file_->size() > kMinBytesToCompact && IsMostlyGarbage()) CompactOrWarn();
  return absl::OkStatus();
}

absl::Status TableJournal::HandleRepeatedWrite(const Outcome& outcome,
                                               KeyTable::Client& client) {
  TANDEM_RETURN_IF_ERROR(client.MakeRoom(outcome.bytes.size()));
  Put(client.output(), outcome.kind == Outcome::Kind::kForgotten
                           ? protocol::kWriteForgotten
                           : protocol::kWriteApplied);
  Put(client.output(), sessions_.position());
  if (outcome.kind == Outcome::Kind::kReplied) {
    client.output().append(outcome.bytes);
  } else if (outcome.kind == Outcome::Kind::kInBarrier) {
    table_.AwaitBarrier(outcome.bytes, client);
  }
  return absl::OkStatus();
}

absl::Status TableJournal::Apply(const protocol::Request& request,
                                 KeyTable::Client& client,
                                 KeyTable::BeforeWrite log) {
  if (!request.tag) return table_.Handle(request, client, log);
  const protocol::WriteTag& tag = *request.tag;
  const size_t reply_start = client.output().size();
  const auto log_and_insert = [&] {
    TANDEM_RETURN_IF_ERROR(log());
    sessions_.Insert({tag.session, tag.sequence, sessions_.position() + 1});
    return absl::OkStatus();
  };
  TANDEM_RETURN_IF_ERROR(table_.Handle(request, client, log_and_insert));
  const std::string_view reply =
      std::string_view(client.output()).substr(reply_start);
  sessions_.SetOutcome(tag.session,
                       request.opcode == Opcode::kBarrier && reply.empty()
                           ? Outcome{Outcome::Kind::kInBarrier, request.keys[0]}
                           : Outcome{Outcome::Kind::kReplied, reply});
  return absl::OkStatus();
}

absl::Status TableJournal::Log(std::string_view request) {
  const std::string type = EncodeFields(RecordType::kRequest);
  absl::Status status = file_->Append({type, request});
  // A smaller file may leave room, under `ulimit -f` or a quota.
  if (!status.ok() && IsMostlyGarbage() && Compact().ok()) {
    status = file_->Append({type, request});
  }
  return CannotWrite(status);
}

bool TableJournal::IsMostlyGarbage() const {
  // The sum is at least the size of a snapshot, so compacting halves the file.
  constexpr size_t kEmptySnapshotBytes = 128;
  return file_->size() >
         2 * (kEmptySnapshotBytes + table_.bytes() + sessions_.bytes());
}

absl::Status TableJournal::Compact() {
  if (!next_compaction_.Expired()) return compaction_error_;
  compaction_error_ = CatchExceptions([&] {
    return file_->Rewrite(
        [&](RecordFile::AddRecord add) { return WriteSnapshot(add); });
  });
  if (compaction_error_.ok()) {
    needs_rewrite_ = false;
  } else {
    next_compaction_ = Deadline::After(absl::Seconds(1));
  }
  return compaction_error_;
}

void TableJournal::CompactOrWarn() {
  const bool was_failing = !compaction_error_.ok();
  if (Compact().ok() || was_failing) return;
  absl::FPrintF(stderr,
                "tandem: the store cannot compact its journal %s, which will "
                "grow meanwhile: %s\n",
                path_, compaction_error_.message());
}

absl::Status TableJournal::Sync() {
  if (needs_rewrite_) TANDEM_RETURN_IF_ERROR(CannotWrite(Compact()));
  const absl::Status status = file_->Sync();
  // After a failed sync the kernel may drop the pages that it could not write,
  // and then report success for the next sync.
  needs_rewrite_ = !status.ok();
  return CannotWrite(status);
}

absl::Status TableJournal::CannotWrite(const absl::Status& cause) const {
  if (cause.ok()) return cause;
  return ResourceExhausted("the store cannot write its journal %s: %s", path_,
                           cause.message());
}

}  // namespace tandem::c10d
