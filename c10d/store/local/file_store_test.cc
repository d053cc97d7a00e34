// Tests what is specific to the file store: persistence, abandoned and damaged
// files, locking, and the file format. client/store_test.cc covers the calls
// that all stores share.

#include "tandem/c10d/store/file_store.h"

#include <fcntl.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <string>

#include "tandem/c10d/store/testing/scoped_grace_period.h"
#include "tandem/core/os/fd.h"
#include "tandem/core/os/unique_id.h"
#include "tandem/tests/harness/matchers.h"

namespace tandem::c10d {
namespace {

using absl::StatusCode;
using test::FailsWith;
using test::IsOkAndHolds;
using ::testing::ElementsAre;

// Provides a fresh path for a store, and raw access to the file's bytes.
class FileStoreTest : public ::testing::Test {
 protected:
  ~FileStoreTest() override { std::filesystem::remove(path_); }

  std::string Contents() const {
    std::ifstream file(path_);
    return {std::istreambuf_iterator<char>(file), {}};
  }
  void Overwrite(const std::string& bytes) const {
    std::ofstream(path_) << bytes;
  }

  const std::string path_ = ::testing::TempDir() + UniqueId();
};

TEST_F(FileStoreTest, KeysOutlastTheirUsersAndHistoryDoesNot) {
  ASSERT_OK(FileStore::Open(path_).value()->Set("key", "value"));
  EXPECT_THAT(FileStore::Open(path_).value()->Get("key"),
              IsOkAndHolds("value"));
  ASSERT_OK(FileStore::Open(path_).value()->Delete("key"));
  // Only the header remains.
  EXPECT_EQ(Contents().size(), 40);
}

// A copy of the file taken while it is open is what a killed job leaves behind.
TEST_F(FileStoreTest, FileOfAKilledJobIsRefusedOrReset) {
  std::string while_open;
  {
    ASSERT_OK_AND_ASSIGN(const auto store, FileStore::Open(path_));
    ASSERT_OK(store->Set("stale", "1"));
    while_open = Contents();
  }
  Overwrite(while_open);
  EXPECT_THAT(FileStore::Open(path_),
              FailsWith(StatusCode::kFailedPrecondition, "left over"));
  EXPECT_EQ(Contents(), while_open);

  ASSERT_OK_AND_ASSIGN(const auto first,
                       FileStore::Open(path_, {.reset_abandoned = true}));
  ASSERT_OK(first->Set("fresh", "1"));
  // The file is not abandoned while `first` has it open, so it is not reset.
  ASSERT_OK_AND_ASSIGN(const auto second,
                       FileStore::Open(path_, {.reset_abandoned = true}));
  EXPECT_THAT(second->ListKeys(), IsOkAndHolds(ElementsAre("fresh")));
}

TEST_F(FileStoreTest, OtherFilesAreRefusedAndLeftAsTheyWere) {
  ASSERT_OK(FileStore::Open(path_).value()->Set("key", "value"));
  const std::string intact = Contents();
  const auto with_byte_changed = [&](size_t index) {
    std::string bytes = intact;
    ++bytes[index];
    return bytes;
  };
  // Byte 12 is the start of the header's version, and the last byte is in the
  // log.
  for (const auto& [bytes, code, pattern] :
       {std::tuple(std::string("notes"), StatusCode::kFailedPrecondition,
                   "other than a store"),
        {with_byte_changed(12), StatusCode::kFailedPrecondition, "version 2"},
        {with_byte_changed(intact.size() - 1), StatusCode::kDataLoss,
         "damaged"},
        {intact.substr(0, intact.size() - 1), StatusCode::kDataLoss,
         "damaged"}}) {
    Overwrite(bytes);
    EXPECT_THAT(FileStore::Open(path_, {.reset_abandoned = true}),
                FailsWith(code, pattern));
    EXPECT_EQ(Contents(), bytes);
  }
  EXPECT_THAT(FileStore::Open("/dev/null"),
              FailsWith(StatusCode::kInvalidArgument, "no regular file"));
}

TEST_F(FileStoreTest, HalfWrittenRequestIsIgnored) {
  ASSERT_OK(FileStore::Open(path_).value()->Set("key", "a"));
  // The first bytes of a SET, from a writer killed before it updated the
  // header.
  Overwrite(Contents() + "\1\4");
  ASSERT_OK(FileStore::Open(path_).value()->Append("key", "b"));
  EXPECT_THAT(FileStore::Open(path_).value()->Get("key"), IsOkAndHolds("ab"));
}

TEST_F(FileStoreTest, LockThatIsNeverReleasedEndsInATimeout) {
  ASSERT_OK_AND_ASSIGN(const auto store, FileStore::Open(path_));
  const test::ScopedGracePeriod grace_period(absl::Milliseconds(5));
  // Hold the access lock, on byte 0, as a stopped process would.
  const Fd stopped_holder(open(path_.c_str(), O_RDWR));
  const struct flock lock = {.l_type = F_WRLCK, .l_len = 1};
  ASSERT_EQ(fcntl(stopped_holder.get(), F_OFD_SETLK, &lock), 0);
  EXPECT_THAT(
      store->Get("key", absl::ZeroDuration()),
      FailsWith(StatusCode::kDeadlineExceeded, "keeps the file locked"));
}

TEST_F(FileStoreTest, OpensFormatVersion1) {
  std::ofstream(path_)
      << std::ifstream("c10d/store/testdata/version_1.store").rdbuf();
  ASSERT_OK_AND_ASSIGN(const auto store, FileStore::Open(path_));
  EXPECT_THAT(store->MultiGet({"text", "count"}, absl::ZeroDuration()),
              IsOkAndHolds(ElementsAre("ab", "-7")));
  EXPECT_THAT(store->QueuePop("queue", absl::ZeroDuration()),
              IsOkAndHolds("item"));
  EXPECT_THAT(store->NumKeys(), IsOkAndHolds(2));
}

}  // namespace
}  // namespace tandem::c10d
