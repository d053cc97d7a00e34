// Tests that TCP keepalive breaks an idle link to a host that has vanished.

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <memory>
#include <thread>
#include <vector>

#include "tandem/c10d/store/memory_store.h"
#include "tests/rpc/support/job.h"

namespace tandem::test {
namespace {

// Returns the value of an integer socket option, or -1 if `fd` has none such.
int SocketOption(int fd, int level, int option) {
  int value = 0;
  socklen_t length = sizeof(value);
  return getsockopt(fd, level, option, &value, &length) == 0 ? value : -1;
}

// Returns the descriptors of this process's TCP sockets, except listeners.
std::vector<int> TcpSockets() {
  std::vector<int> sockets;
  for (int fd = 0; fd < 1024; ++fd) {
    if (SocketOption(fd, SOL_SOCKET, SO_PROTOCOL) == IPPROTO_TCP &&
        SocketOption(fd, SOL_SOCKET, SO_ACCEPTCONN) == 0) {
      sockets.push_back(fd);
    }
  }
  return sockets;
}

// Makes `fd` drop every packet that arrives, as if the other host had vanished.
// Also shortens its keepalive to 2 s, but does not turn keepalive on.
void DropIncomingPackets(int fd) {
  // No packet is sent with so high a time to live.
  const int ttl = 255;
  ASSERT_EQ(setsockopt(fd, IPPROTO_IP, IP_MINTTL, &ttl, sizeof(ttl)), 0);
  const int one = 1;
  for (const int option : {TCP_KEEPCNT, TCP_KEEPINTVL, TCP_KEEPIDLE}) {
    ASSERT_EQ(setsockopt(fd, IPPROTO_TCP, option, &one, sizeof(one)), 0);
  }
}

TEST(KeepaliveTest, AnIdleLinkToAVanishedHostBreaks) {
  const std::vector<int> earlier = TcpSockets();
  const auto store = std::make_shared<c10d::MemoryStore>();
  const auto join = [&](int rank) {
    return rpc::Agent::Create({.rank = rank,
                               .size = 2,
                               .store = store,
                               .always_use_tcp = true})
        .value();
  };
  std::unique_ptr<rpc::Agent> callee;
  std::thread other([&] { callee = join(1); });
  const std::unique_ptr<rpc::Agent> caller = join(0);
  other.join();
  const auto never = std::make_shared<Promise<>>();
  ASSERT_OK(callee->Register("never", [never] { return never->future(); }));
  ASSERT_OK(callee->Register("nothing", [] {}));
  callee->Start();
  const Future<> pending = caller->Call(1, "never");
  // This reply acknowledges both requests, so that the caller's end is idle.
  ASSERT_OK(caller->Call(1, "nothing").Wait());

  std::vector<int> ends = TcpSockets();
  for (const int fd : earlier) std::erase(ends, fd);
  ASSERT_EQ(ends.size(), 2);
  for (const int fd : ends) {
    // The guide promises ten seconds.
    EXPECT_EQ(SocketOption(fd, IPPROTO_TCP, TCP_KEEPIDLE) +
                  SocketOption(fd, IPPROTO_TCP, TCP_KEEPCNT) *
                      SocketOption(fd, IPPROTO_TCP, TCP_KEEPINTVL),
              10);
    DropIncomingPackets(fd);
  }
  EXPECT_THAT(pending.Wait(), FailsWith(absl::StatusCode::kUnavailable,
                                        "worker1, rank 1.* has not answered"));
}

}  // namespace
}  // namespace tandem::test
