#include "tandem/c10d/store/file_store.h"

#include <fcntl.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <string>

#include "tandem/core/os/fd.h"
#include "tandem/core/os/unique_id.h"
#include "tandem/tests/harness/matchers.h"

namespace tandem::c10d {
namespace {

using absl::StatusCode;
using test::FailsWith;
using test::IsOkAndHolds;
using ::testing::ElementsAre;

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
  EXPECT_EQ(Contents().size(), 40);
}

// What a killed job leaves is the file as it is while that job has it open.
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
  ASSERT_OK_AND_ASSIGN(const auto second,
                       FileStore::Open(path_, {.reset_abandoned = true}));
  EXPECT_THAT(second->ListKeys(), IsOkAndHolds(ElementsAre("fresh")));
}

TEST_F(FileStoreTest, OtherFilesAreRefusedAndLeftAsTheyWere) {
  ASSERT_OK(FileStore::Open(path_).value()->Set("key", "value"));
  const std::string sound = Contents();
  const auto changed = [&](size_t index) {
    std::string bytes = sound;
    ++bytes[index];
    return bytes;
  };
  for (const auto& [bytes, code, pattern] :
       {std::tuple(std::string("notes"), StatusCode::kFailedPrecondition,
                   "other than a store"),
        {changed(12), StatusCode::kFailedPrecondition, "version 2"},
        {changed(sound.size() - 1), StatusCode::kDataLoss, "damaged"},
        {sound.substr(0, sound.size() - 1), StatusCode::kDataLoss,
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
  Overwrite(Contents() + "\1\4");
  ASSERT_OK(FileStore::Open(path_).value()->Append("key", "b"));
  EXPECT_THAT(FileStore::Open(path_).value()->Get("key"), IsOkAndHolds("ab"));
}

TEST_F(FileStoreTest, LockThatIsNeverReleasedEndsInATimeout) {
  ASSERT_OK_AND_ASSIGN(const auto store, FileStore::Open(path_));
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
