// Tests the file of a server's journal: what a restart recovers from it, which
// files are refused, and compaction.

#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <string>
#include <vector>

#include "tandem/c10d/store/file_store.h"
#include "tandem/c10d/store/journal/record_file.h"
#include "tandem/c10d/store/journal/table_journal.h"
#include "tandem/c10d/store/testing/journaled_server.h"
#include "tandem/tests/harness/matchers.h"

namespace {
std::atomic<bool> next_sync_fails = false;
}  // namespace

// The linker sends the journal's calls of fdatasync here, so that a test can
// make one fail as a faulty disk would.
// NOLINTBEGIN(bugprone-reserved-identifier): the linker fixes these names.
extern "C" int __real_fdatasync(int fd);
extern "C" int __wrap_fdatasync(int fd) {
  if (!next_sync_fails.exchange(false)) return __real_fdatasync(fd);
  errno = EIO;
  return -1;
}
// NOLINTEND(bugprone-reserved-identifier)

namespace tandem::c10d {
namespace {

using absl::StatusCode;
using test::FailsWith;
using test::IsOkAndHolds;

constexpr size_t kFileHeaderBytes = 40;
constexpr size_t kRecordHeaderBytes = 24;

class JournalFileTest : public ::testing::Test {
 protected:
  std::string Content() const {
    std::string bytes(std::filesystem::file_size(path_), '\0');
    std::ifstream(path_).read(bytes.data(), std::ssize(bytes));
    return bytes;
  }
  void SetContent(const std::string& bytes) const {
    std::filesystem::remove(path_);
    std::ofstream(path_) << bytes;
  }

  // Opens the file, and sets records_ to its records, each followed by ";".
  absl::StatusOr<std::unique_ptr<RecordFile>> Open() {
    records_.clear();
    return RecordFile::Open(path_, Deadline::After(absl::ZeroDuration()),
                            [&](std::string_view record) {
                              records_.append(record).append(";");
                              return absl::OkStatus();
                            });
  }

  // Makes a file with the records "first" and "second", and returns its bytes.
  std::string WriteTwoRecords() {
    const auto file = Open().value();
    EXPECT_OK(file->Append({"first"}));
    EXPECT_OK(file->Append({"sec", "ond"}));
    return Content();
  }

  int64_t FilesInFolder() const {
    return std::distance(std::filesystem::directory_iterator(server_.folder()),
                         {});
  }

  test::JournaledServer server_{::testing::TempDir()};
  const std::string path_ = server_.path();
  std::string records_;
};

TEST_F(JournalFileTest, TornLastRecordIsDroppedWhereverItEnds) {
  const std::string whole = WriteTwoRecords();
  const size_t last_start = kFileHeaderBytes + kRecordHeaderBytes + 5;
  for (size_t size = last_start; size < whole.size(); ++size) {
    SetContent(whole.substr(0, size));
    {
      ASSERT_OK_AND_ASSIGN(const auto file, Open());
      EXPECT_EQ(Content(), whole.substr(0, last_start));
      ASSERT_OK(file->Append({"3"}));
    }
    ASSERT_OK(Open());
    EXPECT_EQ(records_, "first;3;") << size;
  }
}

TEST_F(JournalFileTest, FlippedByteIsRefusedWhereverItIs) {
  const std::string whole = WriteTwoRecords();
  for (size_t at = 0; at < whole.size(); ++at) {
    std::string damaged = whole;
    damaged[at] ^= 0x40;
    SetContent(damaged);
    const char* const cause = at < 14   ? "something other than a journal"
                              : at < 16 ? "version .* newer Tandem"
                              : at < 40 ? "header at byte 0 is damaged"
                              : at < 64 ? "record 1 at byte 40 .* header"
                              : at < 69 ? "record 1 at byte 40 .* payload"
                                        : "record 2 at byte 69 .* checksum";
    EXPECT_THAT(Open(), FailsWith(at < 16 ? StatusCode::kFailedPrecondition
                                          : StatusCode::kDataLoss,
                                  cause))
        << at;
    EXPECT_EQ(Content(), damaged);
  }
}

TEST_F(JournalFileTest, RecordThatIsNoWriteIsRefusedByName) {
  WriteTwoRecords();
  EXPECT_THAT(server_.Restart(),
              FailsWith(StatusCode::kDataLoss,
                        "/journal: record 1 at byte 40 .* not a type"));
}

TEST_F(JournalFileTest, CutSnapshotIsDamageAndNotATornRecord) {
  ASSERT_OK(Open().value()->Rewrite(
      [](RecordFile::AddRecord add) { return add({"snapshot"}); }));
  std::filesystem::resize_file(path_, Content().size() - 1);
  EXPECT_THAT(Open(), FailsWith(StatusCode::kDataLoss, "within its snapshot"));
}

TEST_F(JournalFileTest, FileOfAFileStoreIsRefused) {
  ASSERT_OK(FileStore::Open(path_).value()->Set("key", "value"));
  const std::string before = Content();
  EXPECT_THAT(server_.Restart(), FailsWith(StatusCode::kFailedPrecondition,
                                           "/journal: it holds a FileStore"));
  EXPECT_EQ(Content(), before);
}

TEST_F(JournalFileTest, SecondServerIsRefusedEvenAfterACompaction) {
  ASSERT_OK_AND_ASSIGN(auto first, Open());
  const auto in_use = FailsWith(StatusCode::kFailedPrecondition, "in use");
  EXPECT_THAT(Open(), in_use);
  ASSERT_OK(first->Rewrite([](RecordFile::AddRecord add) { return add({}); }));
  EXPECT_THAT(Open(), in_use);
  const uint64_t store_id = first->store_id();
  first.reset();
  EXPECT_EQ(Open().value()->store_id(), store_id);
}

TEST_F(JournalFileTest, KillDuringCompactionLosesAndLeavesNothing) {
  WriteTwoRecords();
  for (int kills = 0; kills < 2; ++kills) {
    const pid_t child = fork();
    if (child == 0) {
      const auto die_halfway = [](RecordFile::AddRecord add) {
        absl::Status status = add({std::string(1 << 20, 's')});
        raise(SIGKILL);
        return status;
      };
      _exit(Open().value()->Rewrite(die_halfway).raw_code());
    }
    int status = 0;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, SIGKILL);
    EXPECT_EQ(FilesInFolder(), 2);
  }
  ASSERT_OK(Open());
  EXPECT_EQ(records_, "first;second;");
  EXPECT_EQ(FilesInFolder(), 1);
}

TEST_F(JournalFileTest, CompactionBoundsTheFileAndKeepsALink) {
  server_.options().journal = server_.folder() / "link";
  server_.options().sync_journal = true;
  std::filesystem::create_symlink("journal", server_.options().journal);
  ASSERT_OK(server_.Restart());
  const auto store = server_.Connect();
  for (int i = 0; i < 30; ++i) {
    ASSERT_OK(store->Set("key", std::string(100'000, 'v') + std::to_string(i)));
    EXPECT_LE(std::filesystem::file_size(path_),
              TableJournal::kMinBytesToCompact);
  }
  ASSERT_OK(server_.Restart());
  EXPECT_THAT(store->Get("key"), IsOkAndHolds(::testing::EndsWith("v29")));
  EXPECT_TRUE(std::filesystem::is_symlink(server_.options().journal));
  EXPECT_EQ(FilesInFolder(), 2);
}

TEST_F(JournalFileTest, SnapshotKeepsAValueTooLongForOneRequest) {
  ASSERT_OK(server_.Restart());
  const auto store = server_.Connect();
  const std::string largest(protocol::kMaxValueBytes, 'v');
  ASSERT_OK(store->Set("grown", largest));
  ASSERT_OK(store->Append("grown", "!"));
  for (int i = 0; i < 2; ++i) {
    ASSERT_OK(store->Set("garbage", largest.substr(0, 5 << 20)));
    ASSERT_OK(store->Delete("garbage"));
  }
  EXPECT_LT(std::filesystem::file_size(path_), largest.size() + 1000);
  ASSERT_OK(server_.Restart());
  EXPECT_TRUE(store->Get("grown").value_or("") == largest + "!");
}

TEST_F(JournalFileTest, ReplayDoesNotDependOnMaxBytes) {
  server_.options().max_bytes = 10'000;
  ASSERT_OK(server_.Restart());
  const auto store = server_.Connect();
  const std::string value(6000, 'v');
  const auto full = FailsWith(StatusCode::kResourceExhausted, "limit of");
  ASSERT_OK(store->Set("accepted", value));
  EXPECT_THAT(store->Set("refused", value), full);
  for (const size_t max_bytes : {100'000, 1000}) {
    server_.options().max_bytes = max_bytes;
    ASSERT_OK(server_.Restart());
    EXPECT_THAT(store->Get("accepted"), IsOkAndHolds(value));
    EXPECT_THAT(store->NumKeys(), IsOkAndHolds(1));
  }
  EXPECT_THAT(store->Set("more", ""), full);
}

TEST_F(JournalFileTest, WriteThatCannotBeLoggedIsRefusedAndLeavesNoTrace) {
  ASSERT_OK(server_.Restart());
  const auto store = server_.Connect();
  ASSERT_OK(store->Set("key", "kept"));
  const std::string before = Content();
  rlimit outer = {};
  getrlimit(RLIMIT_FSIZE, &outer);
  const rlimit tight = {100'000, outer.rlim_max};
  setrlimit(RLIMIT_FSIZE, &tight);
  // The start of this record fits, and so has to be removed again.
  const absl::Status too_large = store->Set("key", std::string(300'000, 'v'));
  const std::string after = Content();
  // These fit only because a full file is compacted.
  absl::Status small;
  for (int i = 0; i < 20; ++i) {
    small.Update(store->Set("small", std::string(10'000, 'v')));
  }
  setrlimit(RLIMIT_FSIZE, &outer);

  EXPECT_THAT(too_large, FailsWith(StatusCode::kResourceExhausted,
                                   "cannot write its journal .* ulimit -f"));
  EXPECT_EQ(after, before);
  EXPECT_OK(small);
  EXPECT_THAT(store->Get("key"), IsOkAndHolds("kept"));
  ASSERT_OK(server_.Restart());
  EXPECT_THAT(store->Get("key"), IsOkAndHolds("kept"));
}

TEST_F(JournalFileTest, FailedSyncIsReportedAndTheFileIsWrittenAnew) {
  server_.options().sync_journal = true;
  ASSERT_OK(server_.Restart());
  const auto store = server_.Connect();
  ASSERT_OK(store->Set("key", "kept"));
  next_sync_fails = true;
  EXPECT_THAT(store->Set("other", "unsure"),
              FailsWith(StatusCode::kResourceExhausted,
                        "journal .* fdatasync: Input/output error"));
  // The kernel may have dropped any page that it could not write.
  std::filesystem::resize_file(path_, kFileHeaderBytes);
  ASSERT_OK(store->Set("later", "value"));
  ASSERT_OK(server_.Restart());
  EXPECT_THAT(store->MultiGet({"key", "later"}, absl::ZeroDuration()),
              IsOkAndHolds(::testing::ElementsAre("kept", "value")));
}

TEST_F(JournalFileTest, FailedCompactionIsReportedOnceAndLosesNothing) {
  ASSERT_OK(server_.Restart());
  const auto store = server_.Connect();
  std::filesystem::create_directory(path_ + ".compacting");
  ::testing::internal::CaptureStderr();
  for (int i = 0; i < 30; ++i) {
    EXPECT_OK(store->Set("key", std::string(100'000, 'v') + std::to_string(i)));
  }
  EXPECT_THAT(::testing::internal::GetCapturedStderr(),
              ::testing::MatchesRegex("tandem: the store cannot compact its "
                                      "journal [^\n]*File exists[^\n]*\n"));
  ASSERT_OK(server_.Restart());
  EXPECT_THAT(store->Get("key"), IsOkAndHolds(::testing::EndsWith("v29")));
}

// The sample has every type of record: a snapshot with values, a queue and two
// sessions, and after it an untagged write and a tagged one.
TEST_F(JournalFileTest, ReadsVersion1) {
  std::filesystem::copy_file("c10d/store/testdata/version_1.journal", path_);
  std::filesystem::permissions(path_, std::filesystem::perms::owner_all);
  struct SampleClient final : KeyTable::Client {
    void OnWoken() override {}
  } client;
  KeyTable table;
  ASSERT_OK_AND_ASSIGN(const auto journal,
                       TableJournal::Open(path_, Deadline::Never(), table));
  ASSERT_OK(table.Handle({.number = protocol::kMagic}, client));
  // Returns the reply, after the receipt, to a repeat of a session's write.
  const auto repeat = [&](uint64_t session) {
    client.output().clear();
    EXPECT_OK(journal->Handle({.opcode = protocol::Opcode::kAdd,
                               .keys = {"unused"},
                               .tag = {{.session = session, .sequence = 1}}},
                              "", client));
    EXPECT_EQ(client.output()[0], protocol::kWriteApplied);
    return client.output().substr(1 + sizeof(uint64_t));
  };
  EXPECT_EQ(repeat(1), std::string("\5\0\0\0\0\0\0\0", 8));
  EXPECT_EQ(repeat(3), std::string("\7\0\0\0\0\0\0\0", 8));
  EXPECT_EQ(repeat(2), "");
  EXPECT_GT(client.awaited_bytes(), 0) << "session 2 is in a barrier";
  table.Disconnect(client);

  std::vector<std::string> values;
  std::string queued;
  ASSERT_OK(table.ForEachValue([&](auto key, auto value, bool is_queued) {
    const std::string entry = std::string(key).append("=").append(value);
    if (is_queued) {
      queued += entry + ";";
    } else {
      values.push_back(entry);
    }
    return absl::OkStatus();
  }));
  EXPECT_THAT(values,
              ::testing::UnorderedElementsAre("/key=value+more", "/count=7",
                                              "/barrier=1", "init/=1"));
  EXPECT_EQ(queued, "/queue=first;/queue=second;");
}

}  // namespace
}  // namespace tandem::c10d
