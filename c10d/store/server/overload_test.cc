// Tests that a TCP store serves ordinary clients while others take up its
// allowance for requests and replies, and that it serves very long requests.

#include <poll.h>

#include <string>
#include <vector>

#include "tandem/c10d/store/tcp_store.h"
#include "tandem/c10d/store/tcp_store_server.h"
#include "tandem/c10d/store/wire/protocol.h"
#include "tandem/core/os/socket.h"
#include "tandem/tests/harness/matchers.h"

namespace tandem::c10d {
namespace {

// Provides a server with a limit of 16 MiB, which holds 1 MiB under "big".
class OverloadTest : public ::testing::Test {
 protected:
  void SetUp() override { ASSERT_OK(store_->Set("big", big_)); }

  // Opens a connection that sends a request with `keys`, and never reads.
  // Returns once the server has answered or hung up.
  Fd AskAndStall(protocol::Opcode opcode,
                 const std::vector<std::string>& keys) const {
    std::string request;
    protocol::Put(request, protocol::Opcode::kValidate);
    protocol::Put(request, protocol::kMagic);
    protocol::Put(request, opcode);
    protocol::Put<uint64_t>(request, keys.size());
    for (const std::string& key : keys) protocol::PutBytes(request, key);
    protocol::Put(request, protocol::Opcode::kNumKeys);
    const Deadline deadline = Deadline::After(absl::Minutes(1));
    Fd socket = ConnectTcp("127.0.0.1", server_->port(), deadline).value();
    Send(socket, request, deadline).IgnoreError();
    EXPECT_OK(AwaitReady(socket.get(), POLLIN, deadline));
    return socket;
  }

  // Gets 12 MiB in one reply, which is more than a socket takes at once.
  void ExpectALargeReply() const {
    ASSERT_OK_AND_ASSIGN(const std::vector<std::string> values,
                         store_->MultiGet(std::vector<std::string>(12, "big"),
                                          absl::Minutes(1)));
    EXPECT_TRUE(values == std::vector(12, big_));
  }

  const std::string big_ = std::string(1 << 20, 'v');
  const std::unique_ptr<TcpStoreServer> server_ =
      TcpStoreServer::Start("127.0.0.1", 0, {.max_bytes = 16 << 20}).value();
  const std::shared_ptr<TcpStore> store_ =
      TcpStore::Connect("127.0.0.1", server_->port()).value();
};

TEST_F(OverloadTest, ClientsThatNeverReadMakeWay) {
  std::vector<Fd> stalled(3);
  for (Fd& socket : stalled) {
    socket = AskAndStall(protocol::Opcode::kMultiGet,
                         std::vector<std::string>(15, "/big"));
  }
  ExpectALargeReply();
}

TEST_F(OverloadTest, AClientThatWaitsForManyKeysMakesWay) {
  std::vector<std::string> keys(4000, std::string(1000, 'k'));
  for (size_t i = 0; i < keys.size(); ++i) keys[i] += std::to_string(i);
  const Fd stalled = AskAndStall(protocol::Opcode::kWait, keys);
  ExpectALargeReply();
}

TEST_F(OverloadTest, AReplyBeyondTheAllowanceIsRefused) {
  EXPECT_THAT(
      store_->MultiGet(std::vector<std::string>(17, "big"), absl::Minutes(1)),
      test::FailsWith(absl::StatusCode::kResourceExhausted, "on their way"));
  ExpectALargeReply();
}

// The server stops reading while it sends, so a client that was still sending
// would never get to read.
TEST(LongRequestTest, KeysAndValuesMayBothOverflowTheSockets) {
  ASSERT_OK_AND_ASSIGN(const auto server, TcpStoreServer::Start());
  ASSERT_OK_AND_ASSIGN(const auto store,
                       TcpStore::Connect("127.0.0.1", server->port()));
  const std::string text(8000, 'x');
  ASSERT_OK(store->MultiSet({text, "empty"}, {text, ""}));
  std::vector<std::string> keys(3000, text);
  keys.back() = "empty";
  ASSERT_OK_AND_ASSIGN(const std::vector<std::string> values,
                       store->MultiGet(keys, absl::Minutes(1)));
  keys.back() = "";
  EXPECT_TRUE(values == keys);
}

}  // namespace
}  // namespace tandem::c10d
