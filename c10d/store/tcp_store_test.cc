#include "tandem/c10d/store/tcp_store.h"

#include <future>
#include <string>

#include "tandem/c10d/store/tcp_store_server.h"
#include "tandem/core/os/socket.h"
#include "tandem/tests/harness/matchers.h"
#include "tandem/tests/harness/reserved_port.h"

namespace tandem::c10d {
namespace {

using absl::StatusCode;
using test::FailsWith;
using test::IsOkAndHolds;

class TcpStoreTest : public ::testing::Test {
 protected:
  std::unique_ptr<TcpStoreServer> server_ = TcpStoreServer::Start().value();
  const std::shared_ptr<TcpStore> store_ =
      TcpStore::Connect("127.0.0.1", server_->port()).value();
};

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
