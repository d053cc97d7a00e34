// Tests what is specific to the TCP store: lost servers, the server's limits,
// and connecting. store_test.cc covers the calls that all stores share.

#include "tandem/c10d/store/tcp_store.h"

#include <future>
#include <string>

#include "tandem/c10d/store/tcp_store_server.h"
#include "tandem/core/os/socket.h"
#include "tandem/tests/harness/matchers.h"
#include "tandem/tests/harness/process/reserved_port.h"

namespace tandem::c10d {
namespace {

using absl::StatusCode;
using test::FailsWith;
using test::IsOkAndHolds;

// Provides a server on loopback, and one client of it.
class TcpStoreTest : public ::testing::Test {
 protected:
  std::unique_ptr<TcpStoreServer> server_ = TcpStoreServer::Start().value();
  const std::shared_ptr<TcpStore> store_ =
      TcpStore::Connect("127.0.0.1", server_->port()).value();
};

TEST_F(TcpStoreTest, AddToTextIsAnErrorForThatCallAlone) {
  ASSERT_OK(store_->Set("text", "abc"));
  EXPECT_THAT(store_->Add("text", 1),
              FailsWith(StatusCode::kInvalidArgument, "Add.*not a number"));
  // The server hung up on that connection. So this also shows that a call with
  // a zero timeout is given time to open a new one.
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

TEST(TcpStoreLimitsTest, AFullStoreSaysSoAndLosesNothing) {
  ASSERT_OK_AND_ASSIGN(
      const auto server,
      TcpStoreServer::Start("127.0.0.1", 0, {.max_bytes = 10'000}));
  ASSERT_OK_AND_ASSIGN(const auto store,
                       TcpStore::Connect("127.0.0.1", server->port()));
  const std::string value(6000, 'v');
  const auto full = FailsWith(StatusCode::kResourceExhausted,
                              "holds 6130 bytes, .* its limit of 10000");
  ASSERT_OK(store->Set("a", value));
  EXPECT_THAT(store->Set("b", value), full);
  EXPECT_THAT(store->Append("a", value), full);
  EXPECT_THAT(store->QueuePush("a", value), full);
  EXPECT_THAT(store->CompareSet("b", "", value), full);
  EXPECT_THAT(store->Set("b", std::string(8 << 20, 'v')),
              FailsWith(StatusCode::kResourceExhausted, "on their way"));
  EXPECT_THAT(store->Get("a"), IsOkAndHolds(value));
  EXPECT_OK(store->Set("a", value));
  ASSERT_OK(store->Delete("a"));
  EXPECT_OK(store->Set("b", value));
}

TEST(TcpStoreLimitsTest, OneConnectionTooManyIsToldSo) {
  ASSERT_OK_AND_ASSIGN(
      const auto server,
      TcpStoreServer::Start("127.0.0.1", 0, {.max_connections = 1}));
  ASSERT_OK_AND_ASSIGN(const auto first,
                       TcpStore::Connect("127.0.0.1", server->port()));
  EXPECT_THAT(
      TcpStore::Connect("127.0.0.1", server->port()),
      FailsWith(StatusCode::kResourceExhausted, "limit of 1 connections"));
  EXPECT_OK(first->Set("key", ""));
  first->Close();
  // Retry until the server has noticed that the first client has gone.
  while (absl::IsResourceExhausted(
      TcpStore::Connect("127.0.0.1", server->port()).status())) {
  }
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
