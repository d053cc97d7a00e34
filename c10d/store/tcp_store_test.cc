#include "tandem/c10d/store/tcp_store.h"

#include <future>
#include <string>
#include <thread>
#include <vector>

#include "tandem/c10d/store/tcp_store_server.h"
#include "tandem/core/os/socket.h"
#include "tandem/tests/harness/matchers.h"
#include "tandem/tests/harness/reserved_port.h"

namespace tandem::c10d {
namespace {

using absl::StatusCode;
using test::FailsWith;
using test::IsOkAndHolds;
using ::testing::UnorderedElementsAre;

class TcpStoreTest : public ::testing::Test {
 protected:
  std::unique_ptr<TcpStoreServer> server_ = TcpStoreServer::Start().value();
  const std::shared_ptr<TcpStore> store_ =
      TcpStore::Connect("127.0.0.1", server_->port()).value();
};

TEST_F(TcpStoreTest, KeepsValues) {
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

TEST_F(TcpStoreTest, CompareSetFollowsPyTorch) {
  EXPECT_THAT(store_->CompareSet("key", "expected", "a"),
              IsOkAndHolds("expected"));
  EXPECT_THAT(store_->Check({"key"}), IsOkAndHolds(false));
  EXPECT_THAT(store_->CompareSet("key", "", "a"), IsOkAndHolds("a"));
  EXPECT_THAT(store_->CompareSet("key", "", "b"), IsOkAndHolds("a"));
  EXPECT_THAT(store_->CompareSet("key", "a", "b"), IsOkAndHolds("b"));
}

TEST_F(TcpStoreTest, TimedOutWaitLeavesTheClientUsable) {
  ASSERT_OK(store_->Set("early", "1"));
  EXPECT_THAT(
      store_->Wait({"early", "late"}, absl::Milliseconds(5)),
      FailsWith(StatusCode::kDeadlineExceeded, "\"early\" and 1 more.*5ms"));
  EXPECT_THAT(store_->Get("late", absl::Milliseconds(5)),
              FailsWith(StatusCode::kDeadlineExceeded, "Get\\(\"late\"\\)"));
  ASSERT_OK(store_->Set("late", "2"));
  EXPECT_THAT(store_->Get("late"), IsOkAndHolds("2"));
  EXPECT_OK(store_->Wait({"early", "late"}, absl::Seconds(60)));
}

TEST_F(TcpStoreTest, WaitingThreadsHoldUpNoOthers) {
  constexpr int kThreads = 8;
  std::vector<std::jthread> threads;
  threads.reserve(kThreads);
  for (int i = 0; i < kThreads; ++i) {
    threads.emplace_back([this] {
      if (store_->Add("arrived", 1).value_or(0) == kThreads) {
        EXPECT_OK(store_->Set("go", "now"));
      }
      EXPECT_THAT(store_->Get("go"), IsOkAndHolds("now"));
    });
  }
}

TEST_F(TcpStoreTest, LimitsAreCheckedBeforeSending) {
  const std::string key(8191, 'k');
  const std::string value(8 << 20, 'v');
  ASSERT_OK(store_->Set(key, value));
  EXPECT_TRUE(store_->Get(key).value_or("") == value);
  EXPECT_THAT(store_->Set(key + "k", ""),
              FailsWith(StatusCode::kInvalidArgument,
                        "8192 bytes of key exceed the limit of 8191"));
  EXPECT_THAT(store_->Set("k", value + "v"),
              FailsWith(StatusCode::kInvalidArgument, "limit of 8388608"));
}

TEST_F(TcpStoreTest, AddToTextIsAnErrorForThatCallAlone) {
  ASSERT_OK(store_->Set("text", "abc"));
  EXPECT_THAT(store_->Add("text", 1),
              FailsWith(StatusCode::kUnavailable, "Add.*not a number"));
  // That cost the connection, so this also shows that a new one is given time.
  EXPECT_THAT(store_->Get("text", absl::ZeroDuration()), IsOkAndHolds("abc"));
}

TEST_F(TcpStoreTest, LostServerAndCloseEndAWait) {
  ASSERT_OK_AND_ASSIGN(const auto other,
                       TcpStore::Connect("127.0.0.1", server_->port()));
  auto cancelled =
      std::async(std::launch::async, [&] { return other->Get("never"); });
  auto orphaned =
      std::async(std::launch::async, [&] { return store_->Get("never"); });
  other->Close();
  EXPECT_THAT(cancelled.get(), FailsWith(StatusCode::kCancelled, "closed"));
  server_.reset();
  EXPECT_THAT(orphaned.get(),
              FailsWith(StatusCode::kUnavailable, "store at 127.0.0.1:"));
}

TEST_F(TcpStoreTest, TakenPortIsAnError) {
  EXPECT_THAT(TcpStoreServer::Start("127.0.0.1", server_->port()),
              FailsWith(StatusCode::kAlreadyExists, "port is taken"));
}

TEST_F(TcpStoreTest, ListensOnlyOnItsAddress) {
  EXPECT_THAT(ConnectTcp("127.0.0.2", server_->port(),
                         Deadline::After(absl::Seconds(60))),
              FailsWith(StatusCode::kUnavailable, "refused"));
}

TEST(TcpStoreConnectTest, ClientMayStartBeforeTheServer) {
  const test::ReservedPort port;
  EXPECT_THAT(
      TcpStore::Connect("127.0.0.1", port.number(),
                        {.timeout = absl::Milliseconds(5)}),
      FailsWith(StatusCode::kDeadlineExceeded, "no store answered within 5ms"));
  auto client = std::async(std::launch::async, [&] {
    return TcpStore::Connect("localhost", port.number());
  });
  EXPECT_EQ(client.wait_for(std::chrono::milliseconds(10)),
            std::future_status::timeout);
  ASSERT_OK_AND_ASSIGN(const auto server,
                       TcpStoreServer::Start("127.0.0.1", port.number()));
  EXPECT_OK(client.get());
}

TEST(TcpStoreConnectTest, SilentListenerIsNotWaitedFor) {
  const test::ReservedPort port;
  port.Listen();
  EXPECT_THAT(
      TcpStore::Connect("127.0.0.1", port.number(),
                        {.handshake_timeout = absl::Milliseconds(50)}),
      FailsWith(StatusCode::kFailedPrecondition, "does not answer as a store"));
  EXPECT_THAT(TcpStore::Connect("127.0.0.1", 65536),
              FailsWith(StatusCode::kInvalidArgument, "1 to 65535"));
}

}  // namespace
}  // namespace tandem::c10d
