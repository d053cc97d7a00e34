// Tests the behaviour that all stores share. Every test runs on the TCP, file,
// memory and prefix stores.

#include <future>
#include <string>
#include <thread>
#include <vector>

#include "tandem/c10d/store/file_store.h"
#include "tandem/c10d/store/memory_store.h"
#include "tandem/c10d/store/prefix_store.h"
#include "tandem/c10d/store/tcp_store.h"
#include "tandem/c10d/store/tcp_store_server.h"
#include "tandem/c10d/store/testing/scoped_grace_period.h"
#include "tandem/core/os/unique_id.h"
#include "tandem/tests/harness/matchers.h"

namespace tandem::c10d {
namespace {

using absl::StatusCode;
using test::FailsWith;
using test::IsOkAndHolds;
using ::testing::ElementsAre;
using ::testing::UnorderedElementsAre;

// Lets no test in this program depend on how soon a server or a lookup answers.
const test::ScopedGracePeriod long_grace_period(absl::Minutes(1));

// For calls that need not wait, or that are meant to time out.
constexpr absl::Duration kShortTimeout = absl::Milliseconds(5);
// For waits that another thread will end.
constexpr absl::Duration kLongTimeout = absl::Seconds(60);

// The parameter names the kind of store.
class StoreTest : public ::testing::TestWithParam<std::string> {
 protected:
  ~StoreTest() override { std::remove(path_.c_str()); }

  // Returns a handle to this test's store.
  std::shared_ptr<Store> Open() const {
    if (GetParam() == "Tcp" || GetParam() == "Journaled") {
      return TcpStore::Connect("127.0.0.1", server_->port()).value();
    }
    if (GetParam() == "File") return FileStore::Open(path_).value();
    if (GetParam() == "Memory") return memory_;
    // This key starts with "job" but not "job/", so the view must not list it.
    EXPECT_OK(memory_->Set("jobless", "is not under the prefix"));
    return std::make_shared<PrefixStore>("job", memory_);
  }

  const std::string path_ = ::testing::TempDir() + UniqueId();
  const std::unique_ptr<TcpStoreServer> server_ =
      TcpStoreServer::Start("127.0.0.1", 0,
                            {.journal = GetParam() == "Journaled" ? path_ : ""})
          .value();
  const std::shared_ptr<Store> memory_ = std::make_shared<MemoryStore>();

  // Two handles to the same keys.
  const std::shared_ptr<Store> store_ = Open();
  const std::shared_ptr<Store> other_ = Open();
};
INSTANTIATE_TEST_SUITE_P(, StoreTest,
                         ::testing::Values("Tcp", "Journaled", "File", "Memory",
                                           "Prefix"),
                         [](const auto& test) { return test.param; });

TEST_P(StoreTest, KeepsValues) {
  const std::string binary("a\0b", 3);
  ASSERT_OK(store_->Set(binary, binary));
  ASSERT_OK(store_->Append(binary, "c"));
  ASSERT_OK(store_->Set("empty", ""));
  EXPECT_THAT(store_->Get(binary), IsOkAndHolds(binary + "c"));
  EXPECT_THAT(store_->Get("empty", absl::ZeroDuration()), IsOkAndHolds(""));
  EXPECT_THAT(store_->Add("count", -5), IsOkAndHolds(-5));
  EXPECT_THAT(store_->Get("count"), IsOkAndHolds("-5"));
  EXPECT_THAT(store_->Delete("count"), IsOkAndHolds(true));
  EXPECT_THAT(store_->Delete("count"), IsOkAndHolds(false));
  EXPECT_THAT(store_->Check({"empty", "count"}), IsOkAndHolds(false));
  EXPECT_THAT(store_->ListKeys(),
              IsOkAndHolds(UnorderedElementsAre(binary, "empty")));
}

TEST_P(StoreTest, CompareSetFollowsPyTorch) {
  EXPECT_THAT(store_->CompareSet("key", "expected", "a"),
              IsOkAndHolds("expected"));
  EXPECT_THAT(store_->Check({"key"}), IsOkAndHolds(false));
  EXPECT_THAT(store_->CompareSet("key", "", "a"), IsOkAndHolds("a"));
  EXPECT_THAT(store_->CompareSet("key", "", "b"), IsOkAndHolds("a"));
  EXPECT_THAT(store_->CompareSet("key", "a", "b"), IsOkAndHolds("b"));
}

TEST_P(StoreTest, TimedOutWaitLeavesTheClientUsable) {
  ASSERT_OK(store_->Set("early", "1"));
  EXPECT_THAT(
      store_->Wait({"early", "late"}, absl::Milliseconds(5)),
      FailsWith(StatusCode::kDeadlineExceeded, "early\" and 1 more.*5ms"));
  EXPECT_THAT(
      store_->Get("late", absl::Milliseconds(5)),
      FailsWith(StatusCode::kDeadlineExceeded, "Get\\(\"(job/)?late\"\\)"));
  ASSERT_OK(other_->Set("late", "2"));
  EXPECT_THAT(store_->Get("late"), IsOkAndHolds("2"));
  EXPECT_OK(store_->Wait({"early", "late"}, absl::Seconds(60)));
}

TEST_P(StoreTest, WaitingThreadsHoldUpNoOthers) {
  constexpr int kThreads = 8;
  std::vector<std::jthread> threads;
  threads.reserve(kThreads);
  for (int i = 0; i < kThreads; ++i) {
    threads.emplace_back([this] {
      if (store_->Add("arrived", 1).value_or(0) == kThreads) {
        EXPECT_OK(other_->Set("go", "now"));
      }
      EXPECT_THAT(store_->Get("go"), IsOkAndHolds("now"));
    });
  }
}

TEST_P(StoreTest, LimitsAreCheckedBeforeSending) {
  // The longest key allowed. The prefix "job/" takes four of its bytes.
  const std::string key(GetParam() == "Prefix" ? 8187 : 8191, 'k');
  const std::string value(8 << 20, 'v');
  ASSERT_OK(store_->Set(key, value));
  EXPECT_TRUE(store_->Get(key).value_or("") == value);
  EXPECT_THAT(store_->Set(key + "k", ""),
              FailsWith(StatusCode::kInvalidArgument,
                        "8192 bytes of key exceed the limit of 8191"));
  EXPECT_THAT(store_->Set("k", value + "v"),
              FailsWith(StatusCode::kInvalidArgument, "limit of 8388608"));
}

TEST_P(StoreTest, SetsAndGetsSeveralKeysAtOnce) {
  ASSERT_OK(store_->MultiSet({"a", "b"}, {"1", ""}));
  EXPECT_THAT(other_->MultiGet({"b", "a"}, kShortTimeout),
              IsOkAndHolds(ElementsAre("", "1")));
  EXPECT_THAT(other_->MultiGet({}, kShortTimeout), IsOkAndHolds(ElementsAre()));
  EXPECT_THAT(other_->MultiGet({"a", "c"}, kShortTimeout),
              FailsWith(StatusCode::kDeadlineExceeded, "MultiGet.*not set"));
  EXPECT_THAT(other_->NumKeys(), IsOkAndHolds(2));
  EXPECT_THAT(store_->MultiSet({"a", "b"}, {"1"}),
              FailsWith(StatusCode::kInvalidArgument, "2 keys have 1 values"));
}

TEST_P(StoreTest, QueuesAreFirstInFirstOutAndApartFromKeys) {
  ASSERT_OK(store_->QueuePush("q", "first"));
  ASSERT_OK(store_->QueuePush("q", ""));
  EXPECT_THAT(other_->QueueLength("q"), IsOkAndHolds(2));
  EXPECT_THAT(other_->ListKeys(), IsOkAndHolds(ElementsAre()));
  EXPECT_THAT(other_->QueuePop("q", kShortTimeout), IsOkAndHolds("first"));
  EXPECT_THAT(store_->QueuePop("q", kShortTimeout), IsOkAndHolds(""));
  ASSERT_OK(store_->Set("q", "a key of the same name"));
  EXPECT_THAT(store_->QueuePop("q", kShortTimeout),
              FailsWith(StatusCode::kDeadlineExceeded, "QueuePop"));
}

TEST_P(StoreTest, EachQueuedValueGoesToOneWaiter) {
  const auto pop = [](Store* store) {
    return store->QueuePop("q", kLongTimeout);
  };
  auto first = std::async(std::launch::async, pop, store_.get());
  auto second = std::async(std::launch::async, pop, other_.get());
  ASSERT_OK(store_->QueuePush("q", "a"));
  ASSERT_OK(store_->QueuePush("q", "b"));
  EXPECT_THAT((std::vector{first.get().value(), second.get().value()}),
              UnorderedElementsAre("a", "b"));
}

TEST_P(StoreTest, BarrierOpensWhenAllHaveArrived) {
  EXPECT_THAT(
      store_->Barrier("b", 3, kShortTimeout),
      FailsWith(StatusCode::kDeadlineExceeded, "not complete within 5ms"));
  auto second = std::async(std::launch::async, [&] {
    return other_->Barrier("b", 3, kLongTimeout);
  });
  EXPECT_OK(store_->Barrier("b", 3, kLongTimeout));
  EXPECT_OK(second.get());
  EXPECT_THAT(store_->Get("b"), IsOkAndHolds("3"));
}

TEST_P(StoreTest, AddIsAtomicAcrossHandlesAndRefusesText) {
  const auto count = [](Store* store) {
    for (int i = 0; i < 200; ++i) EXPECT_OK(store->Add("count", 1));
  };
  {
    const std::jthread first(count, store_.get());
    const std::jthread second(count, other_.get());
  }
  ASSERT_OK(store_->Set("text", "abc"));
  EXPECT_THAT(std::string(store_->Add("text", 1).status().message()),
              ::testing::HasSubstr("not a number"));
  EXPECT_THAT(other_->MultiGet({"count", "text"}, kShortTimeout),
              IsOkAndHolds(ElementsAre("400", "abc")));
}

}  // namespace
}  // namespace tandem::c10d
