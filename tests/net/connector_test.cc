// Tests the Connector: one connection for each pair, and none for a stranger.

#include "tandem/c10d/net/connection/connector.h"

#include <sys/socket.h>

#include <memory>
#include <string>
#include <vector>

#include "tandem/core/future.h"
#include "tandem/core/os/socket.h"
#include "tandem/tests/harness/matchers.h"
#include "tests/net/thread_ranks.h"

namespace tandem::test {
namespace {

using c10d::net::Connector;
using c10d::net::Hello;
using c10d::net::Listing;
using ::testing::HasSubstr;

constexpr auto kChannel = c10d::net::Channel::kTransfers;

Deadline HangDeadline() { return Deadline::After(kHangTimeout); }

// The parameter is whether the ranks use local sockets.
class ConnectorTest : public ::testing::TestWithParam<bool> {
 protected:
  // Creates the connectors of `ranks`. `while_forming` is called once they
  // listen, and before any accepts.
  void Create(int ranks, const std::function<void()>& while_forming = [] {}) {
    sockets_.resize(ranks);
    connectors_.resize(ranks);
    ThreadRanks threads(ranks);
    threads.on_exchange = [&](std::vector<std::string>& values) {
      listing_ = Listing::Parse(values[0]).value();
      while_forming();
    };
    threads.Run([&](c10d::BackendContext& context) {
      const int rank = context.rank();
      sockets_[rank].resize(ranks);
      connectors_[rank] =
          Connector::Create(context, {"127.0.0.1", GetParam()}).value();
      connectors_[rank]->Serve(
          kChannel, [this, rank](int peer, absl::StatusOr<Fd> socket) {
            EXPECT_EQ(sockets_[rank][peer].status().code(),
                      absl::StatusCode::kUnknown);
            sockets_[rank][peer] = std::move(socket);
          });
    });
  }

  // Connects ranks `a` and `b`, and checks that both have the same connection.
  void ExpectConnected(int a, int b) {
    ASSERT_OK(connectors_[std::max(a, b)]->ConnectAll(
        {std::min(a, b)}, kChannel, HangDeadline()));
    ASSERT_OK(connectors_[std::min(a, b)]->ConnectAll(
        {std::max(a, b)}, kChannel, HangDeadline()));
    ASSERT_OK(Send(*sockets_[a][b], "x", HangDeadline()));
    char byte = 0;
    ASSERT_OK(Receive(*sockets_[b][a], {&byte, 1}, HangDeadline()));
    EXPECT_EQ(byte, 'x');
  }

  // Connects to rank 0 as another program would, and sends `bytes`.
  Fd CallAsStranger(std::string_view bytes) const {
    Fd socket = (GetParam() ? ConnectLocal(listing_.local_name)
                            : ConnectTcp(listing_.address, listing_.port,
                                         HangDeadline()))
                    .value();
    EXPECT_OK(Send(socket, bytes, HangDeadline()));
    return socket;
  }

  static std::string BytesOf(const Hello& hello) {
    return {reinterpret_cast<const char*>(&hello), sizeof(hello)};
  }

  // Returns whether the other end closes `socket` without having sent a byte.
  static bool IsDropped(const Fd& socket) {
    char byte = 0;
    return absl::IsUnavailable(Receive(socket, {&byte, 1}, HangDeadline()));
  }

  Listing listing_;  // Of rank 0.
  // What each rank's handler has been given, by rank and peer.
  std::vector<std::vector<absl::StatusOr<Fd>>> sockets_;
  std::vector<std::unique_ptr<Connector>> connectors_;
};

INSTANTIATE_TEST_SUITE_P(, ConnectorTest, ::testing::Bool(),
                         [](const auto& test) {
                           return test.param ? "Local" : "Tcp";
                         });

TEST_P(ConnectorTest, RanksThatCallEachOtherAtOnceShareOneConnection) {
  constexpr int kRanks = 8;
  Create(kRanks);
  // Hold every loop, so that each has made all its calls before it accepts one.
  Promise<> release;
  for (int rank = 0; rank < kRanks; ++rank) {
    connectors_[rank]->loop().Post(
        [held = release.future()] { held.Wait().IgnoreError(); });
    for (int peer = 0; peer < kRanks; ++peer) {
      if (peer != rank) connectors_[rank]->Connect(peer, kChannel);
    }
  }
  release.Set();
  for (int a = 0; a < kRanks; ++a) {
    for (int b = 0; b < a; ++b) ExpectConnected(a, b);
  }
}

TEST_P(ConnectorTest, StrangersAreDroppedAndHarmNothing) {
  std::vector<Fd> talkers;
  std::vector<Fd> stallers;
  const auto call_in_every_way = [&] {
    Hello other_version = Hello::Make(listing_.secret, kChannel, 1, 0);
    other_version.version = 99;
    for (const std::string& bytes :
         {std::string(100, 'x'), BytesOf(other_version),
          BytesOf(Hello::Make(std::string(24, '0'), kChannel, 1, 0)),
          BytesOf(Hello::Make(listing_.secret, kChannel, 2, 0))}) {
      talkers.push_back(CallAsStranger(bytes));
    }
    stallers.push_back(CallAsStranger("tan"));
    const linger reset = {.l_onoff = 1, .l_linger = 0};
    setsockopt(CallAsStranger("").get(), SOL_SOCKET, SO_LINGER, &reset,
               sizeof(reset));
  };
  ::testing::internal::CaptureStderr();
  Create(2, call_in_every_way);
  call_in_every_way();
  for (const Fd& socket : talkers) EXPECT_TRUE(IsDropped(socket));
  // Silent callers cannot use up the rank's descriptors.
  for (int i = 0; i < 70; ++i) stallers.push_back(CallAsStranger(""));
  EXPECT_TRUE(IsDropped(stallers.front()));
  ExpectConnected(0, 1);

  const std::string log = ::testing::internal::GetCapturedStderr();
  for (const char* reason :
       {"does not speak Tandem's protocol", "speaks version 99",
        "lacks the group's secret", "names the wrong ranks"}) {
    EXPECT_THAT(log, HasSubstr(reason));
  }
  EXPECT_EQ(std::ranges::count(log, '\n'), 10);
}

TEST_P(ConnectorTest, ASecondCallCannotReplaceAConnection) {
  Create(2);
  ExpectConnected(0, 1);
  EXPECT_TRUE(IsDropped(
      CallAsStranger(BytesOf(Hello::Make(listing_.secret, kChannel, 1, 0)))));
  ExpectConnected(1, 0);
}

TEST_P(ConnectorTest, ARankThatHasLeftIsNamedWhicheverShouldHaveCalled) {
  Create(3);
  connectors_[1].reset();
  for (const int rank : {0, 2}) {
    EXPECT_THAT(connectors_[rank]->ConnectAll({1}, kChannel, HangDeadline()),
                FailsWith(absl::StatusCode::kUnavailable,
                          "cannot reach rank 1 .* refused"));
  }
}

TEST(ConnectorVersionTest, ARankOfAnotherVersionIsNamed) {
  ThreadRanks threads(2);
  threads.on_exchange = [](std::vector<std::string>& values) {
    values[1][0] = '9';
  };
  threads.Run([](c10d::BackendContext& context) {
    EXPECT_THAT(Connector::Create(context, {"127.0.0.1"}).status(),
                FailsWith(absl::StatusCode::kFailedPrecondition,
                          "rank 1 .* runs another version of Tandem"));
  });
}

}  // namespace
}  // namespace tandem::test
