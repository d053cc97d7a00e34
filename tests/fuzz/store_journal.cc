// Fuzzes the replay of a store server's journal. Random bytes never have the
// right checksums, so the input is the payloads of the file's records.

#include <unistd.h>

#include <filesystem>
#include <string>

#include "tandem/c10d/store/journal/record_file.h"
#include "tandem/c10d/store/journal/table_journal.h"
#include "tests/fuzz/input.h"

namespace tandem::fuzz {

// The first byte says how much to cut from the end of the file, as a kill
// would. The journal must open or be refused as damaged, and one that opens
// must do so again with as much data.
void Fuzz(Input input) {
  // The file is in memory, since each input creates it anew.
  static const std::string path =
      "/dev/shm/tandem-fuzzed-journal." + std::to_string(getpid());
  const uint8_t torn_bytes = input.Next() % 24;  // Leaves the magic whole.
  {
    const auto file =
        c10d::RecordFile::Open(path, Deadline::Never(), [](std::string_view) {
          return absl::OkStatus();
        }).value();
    while (!input.empty()) Require(file->Append({input.TakeSome()}).ok());
    std::filesystem::resize_file(path, file->size() - torn_bytes);
  }
  const auto replay = []() -> absl::StatusOr<size_t> {
    c10d::KeyTable table;
    const auto journal =
        c10d::TableJournal::Open(path, Deadline::Never(), table);
    if (!journal.ok()) return journal.status();
    return table.bytes();
  };
  const absl::StatusOr<size_t> bytes = replay();
  Require(bytes.ok() ? replay() == bytes : absl::IsDataLoss(bytes.status()));
  std::filesystem::remove(path);
}

}  // namespace tandem::fuzz
