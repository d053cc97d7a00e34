// Tests the hosts that the TCP store's client and server accept. The names are
// those of fake_network.h.

#include <string>
#include <utility>
#include <vector>

#include "tandem/c10d/store/tcp_store.h"
#include "tandem/c10d/store/tcp_store_server.h"
#include "tandem/c10d/store/testing/fake_network.h"
#include "tandem/core/os/network.h"
#include "tandem/core/os/socket.h"
#include "tandem/tests/harness/matchers.h"
#include "tandem/tests/harness/process/reserved_port.h"

namespace tandem::c10d {
namespace {

using absl::StatusCode;
using test::FailsWith;
using test::IsOkAndHolds;

// Starts a server on `host`, and connects to it there.
absl::Status StartAndConnect(const std::string& host) {
  TANDEM_ASSIGN_OR_RETURN(const auto server, TcpStoreServer::Start(host));
  return TcpStore::Connect(host, server->port()).status();
}

TEST(HostTest, WhitespaceIsIgnored) {
  for (const char* host : {" 127.0.0.1 ", "127.0.0.1\r", "\tlocalhost\r\n"}) {
    EXPECT_OK(StartAndConnect(host)) << host;
  }
  EXPECT_THAT(AddressOfInterface(" lo\r"), IsOkAndHolds("127.0.0.1"));
}

TEST(HostTest, Ipv6MayHaveBrackets) {
  EXPECT_EQ(HostPort("[::1]", 80), "[::1]:80");
  EXPECT_EQ(HostPort(" [fe80::1%lo]", 80), "[fe80::1%lo]:80");
  if (!ListenTcp("::1").ok()) GTEST_SKIP() << "this host has no IPv6";
  for (const char* host : {"::1", "[::1]", " [::1]\r"}) {
    EXPECT_OK(StartAndConnect(host)) << host;
  }
}

TEST(HostTest, TextThatCanNeverResolveIsRefusedAtOnce) {
  const test::ReservedPort port;
  const std::vector<std::pair<std::string, std::string>> reasons = {
      {"127.0.0.1:29500", "\"127.0.0.1:29500\" has a port"},
      {"localhost:29500", "has a port"},
      {"[::1]:29500", "has a port"},
      {"::1:29500", "has a port"},
      {"tcp://localhost:29500", "has a scheme"},
      {" \r", "is empty"},
      {"[::1", "is not a host name"},
      {"[localhost]", "is not a host name"},
      {"node[1-4]", "is not a host name"},
      {"node1 node2", "is not a host name"},
      {"'localhost'", "is not a host name"},
      {"127.0.0.256", "is not a host name"},
      {std::string("localhost\0x", 11), "is not a host name"}};
  for (const auto& [host, reason] : reasons) {
    const auto refused = FailsWith(StatusCode::kInvalidArgument, reason);
    EXPECT_THAT(TcpStoreServer::Start(host), refused) << host;
    EXPECT_THAT(
        TcpStore::Connect(host, port.number(), {.timeout = absl::Seconds(1)}),
        refused)
        << host;
  }
}

TEST(HostTest, ClientWaitsForTheNameToResolve) {
  ASSERT_OK_AND_ASSIGN(const auto server, TcpStoreServer::Start());
  test::FailNextLookups(2);
  EXPECT_OK(TcpStore::Connect("late.test", server->port()));
  EXPECT_THAT(TcpStore::Connect("never.test", server->port(),
                                {.timeout = absl::Milliseconds(50)}),
              FailsWith(StatusCode::kDeadlineExceeded,
                        "within 50ms .*\"never.test\": Name or service not"));
}

}  // namespace
}  // namespace tandem::c10d
