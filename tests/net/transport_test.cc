// The suite that every Transport must pass. Three ranks are created on threads,
// and the test's own thread then drives them all.

#include <array>
#include <deque>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "tandem/c10d/gloo/transport/gloo_transport.h"
#include "tandem/c10d/hybrid/ring/ring_stream.h"
#include "tandem/c10d/net/transport/stream_transport.h"
#include "tandem/c10d/ucx/transport/ucx_transport.h"
#include "tandem/tests/harness/matchers.h"
#include "tandem/tools/simulate/in_process_network.h"
#include "tests/net/thread_ranks.h"

namespace tandem::test {
namespace {

using c10d::net::Channel;
using c10d::net::FailureDetector;
using c10d::net::Message;
using c10d::net::Transport;

// More than any transport buffers.
constexpr size_t kHugeBytes = size_t{6} << 20;

// A message that owns its bytes.
struct OwnedMessage {
  Message message;
  std::string bytes;
};

std::string Pattern(size_t bytes, char first) {
  std::string period(251, '\0');
  for (char& byte : period) byte = first++;
  std::string text;
  while (text.size() < bytes) text += period;
  return text.substr(0, bytes);
}

// The parameter is the transport's name. Ranks 0 and 1 are neighbours, and rank
// 2 connects on first use.
class TransportTest : public ::testing::TestWithParam<std::string> {
 protected:
  TransportTest() {
    if (is_in_process()) return;
    ThreadRanks(3).Run([this](c10d::BackendContext& context) {
      const int rank = context.rank();
      detectors_[rank] = FailureDetector::Connect(
                             context, {"127.0.0.1", GetParam() == "Rings"})
                             .value();
      transports_[rank] = Connect(context, *detectors_[rank]).value();
    });
  }

  bool is_in_process() const { return GetParam() == "InProcess"; }

  absl::StatusOr<std::unique_ptr<Transport>> Connect(
      c10d::BackendContext& context, FailureDetector& detector) {
    std::vector<int> neighbours;
    if (context.rank() < 2) neighbours = {1 - context.rank()};
    if (GetParam() == "Gloo") {
      return c10d::gloo::ConnectTransport(context, "127.0.0.1", detector);
    }
    if (GetParam() == "Ucx") {
      return c10d::ucx::ConnectTransport(context, "127.0.0.1", detector,
                                         neighbours);
    }
    return c10d::net::ConnectStreamTransport(
        detector, neighbours, context.deadline(),
        [has_rings = GetParam() == "Rings"](int /*peer*/, Fd socket) {
          return has_rings
                     ? c10d::hybrid::NewRingStream(std::move(socket), 64 << 10)
                     : c10d::net::NewTcpStream(std::move(socket));
        });
  }

  Transport& transport(int rank) {
    return is_in_process() ? in_process_.transport(rank) : *transports_[rank];
  }

  OwnedMessage& Post(int rank, int peer, Channel channel, bool sends,
                     std::string bytes) {
    OwnedMessage& owned = messages_.emplace_back();
    owned.bytes = std::move(bytes);
    owned.message = {
        peer,
        channel,
        sends,
        {reinterpret_cast<std::byte*>(owned.bytes.data()), owned.bytes.size()}};
    transport(rank).Post(owned.message);
    return owned;
  }
  OwnedMessage& Send(int from, int to, Channel channel, std::string bytes) {
    return Post(from, to, channel, true, std::move(bytes));
  }
  OwnedMessage& Receive(int to, int from, Channel channel, size_t room) {
    return Post(to, from, channel, false, std::string(room, '\0'));
  }

  // Polls every rank that has not left until `is_over`. Returns the first
  // error.
  absl::Status PollUntil(const std::function<bool()>& is_over) {
    for (const Deadline deadline = Deadline::After(kHangTimeout); !is_over();) {
      if (deadline.Expired()) return absl::DeadlineExceededError("it has hung");
      in_process_.DeliverRound();
      for (int rank = 0; rank < 3; ++rank) {
        if (has_left_[rank]) continue;
        TANDEM_RETURN_IF_ERROR(
            transport(rank).Poll(Channel::kCollectives).status());
        TANDEM_RETURN_IF_ERROR(
            transport(rank).Poll(Channel::kTransfers).status());
      }
      std::this_thread::yield();
    }
    return absl::OkStatus();
  }
  absl::Status Complete(const OwnedMessage& owned) {
    return PollUntil([&] { return owned.message.done; });
  }

  // Closes `rank` as its backend would.
  void Leave(int rank) {
    if (!is_in_process()) detectors_[rank]->ReportClose();
    transport(rank).Abort();
    has_left_[rank] = true;
  }

  std::deque<OwnedMessage> messages_;
  std::array<std::unique_ptr<FailureDetector>, 3> detectors_;
  std::array<std::unique_ptr<Transport>, 3> transports_;
  simulate::InProcessNetwork in_process_{3};
  std::array<bool, 3> has_left_ = {};
};

INSTANTIATE_TEST_SUITE_P(, TransportTest,
                         ::testing::Values("Tcp", "Rings", "Ucx", "Gloo",
                                           "InProcess"),
                         [](const auto& test) { return test.param; });

TEST_P(TransportTest, MessagesOfEverySizeArriveInOrderBothWays) {
  for (const int peer : {1, 2}) {
    std::vector<std::pair<OwnedMessage*, OwnedMessage*>> pairs;
    char first = 0;
    // The sizes are about those of a length, of reading ahead, and of a ring.
    for (const size_t bytes :
         {1, 7, 8, 9, 16376, 1, 16384, 16385, 3, 65528, 65537, 1000000, 2}) {
      for (const auto& [from, to] : {std::pair{0, peer}, {peer, 0}}) {
        pairs.emplace_back(
            &Send(from, to, Channel::kCollectives, Pattern(bytes, ++first)),
            &Receive(to, from, Channel::kCollectives, bytes));
      }
    }
    for (const auto& [send, receive] : pairs) {
      ASSERT_OK(Complete(*send));
      ASSERT_OK(Complete(*receive));
      EXPECT_TRUE(receive->bytes == send->bytes) << send->bytes.size();
    }
  }
}

TEST_P(TransportTest, AReceiveMayHaveMoreRoomThanItsMessage) {
  Send(0, 1, Channel::kCollectives, "short");
  Send(0, 1, Channel::kCollectives, "next");
  const OwnedMessage& first = Receive(1, 0, Channel::kCollectives, 8000);
  const OwnedMessage& second = Receive(1, 0, Channel::kCollectives, 4);
  ASSERT_OK(Complete(first));
  ASSERT_OK(Complete(second));
  EXPECT_EQ(first.bytes.substr(0, 5), "short");
  EXPECT_EQ(second.bytes, "next");
}

TEST_P(TransportTest, AMessageThatIsTooLongIsAnError) {
  if (GetParam() == "Gloo") GTEST_SKIP() << "Gloo would end the process";
  Send(0, 1, Channel::kTransfers, "too long");
  EXPECT_THAT(Complete(Receive(1, 0, Channel::kTransfers, 7)),
              FailsWith(absl::StatusCode::kDataLoss, "rank 0 sent"));
}

TEST_P(TransportTest, ABlockedChannelDoesNotHoldUpTheOther) {
  const OwnedMessage& blocked =
      Send(0, 1, Channel::kTransfers, Pattern(kHugeBytes, 1));
  Send(0, 1, Channel::kCollectives, "passes");
  ASSERT_OK(Complete(Receive(1, 0, Channel::kCollectives, 6)));
  EXPECT_FALSE(blocked.message.done);
  const OwnedMessage& late = Receive(1, 0, Channel::kTransfers, kHugeBytes);
  ASSERT_OK(Complete(late));
  EXPECT_TRUE(late.bytes == blocked.bytes);
}

TEST_P(TransportTest, APeerThatHasLeftEndsItsLinksAndNoOthers) {
  for (const int peer : {1, 2}) {
    Receive(0, peer, Channel::kTransfers, 1);
    Send(0, peer, Channel::kTransfers, Pattern(kHugeBytes, 1));
  }
  for (const int peer : {1, 2}) {
    EXPECT_OK(transport(0).CheckLink(peer, Channel::kTransfers, false));
    Leave(peer);
    EXPECT_OK(PollUntil([&] {
      transport(0).PrepareToSleep(Channel::kTransfers);
      return !transport(0).CheckLink(peer, Channel::kTransfers, false).ok() &&
             !transport(0).CheckLink(peer, Channel::kTransfers, true).ok();
    }));
  }
}

TEST_P(TransportTest, APeerNeverReceivesWhatWasWrittenAfterAnAbort) {
  OwnedMessage& send =
      Send(0, 1, Channel::kCollectives, Pattern(kHugeBytes, 1));
  // This message is behind whatever announces the large one.
  Send(0, 1, Channel::kTransfers, "!");
  ASSERT_OK(Complete(Receive(1, 0, Channel::kTransfers, 1)));
  Leave(0);
  std::ranges::fill(send.bytes, 'x');
  const OwnedMessage& receive =
      Receive(1, 0, Channel::kCollectives, kHugeBytes);
  EXPECT_OK(PollUntil([&] {
    transport(1).PrepareToSleep(Channel::kCollectives);
    return receive.message.done ||
           !transport(1).CheckLink(0, Channel::kCollectives, false).ok();
  }));
  EXPECT_FALSE(receive.message.done);
}

// Each side sleeps whenever it cannot move, and has nothing but its
// notifications to wake it.
TEST_P(TransportTest, ASleeperIsWokenWhenItCanMove) {
  if (is_in_process()) GTEST_SKIP() << "it has no threads";
  const std::array messages = {
      &Send(0, 1, Channel::kTransfers, Pattern(kHugeBytes, 1)),
      &Receive(1, 0, Channel::kTransfers, kHugeBytes)};
  const auto sleep_until_done = [&](int rank) {
    c10d::EventCount& event_count = detectors_[rank]->event_count();
    const Deadline deadline = Deadline::After(kHangTimeout);
    while (!messages[rank]->message.done && !deadline.Expired()) {
      const auto ticket = event_count.PrepareWait();
      transport(rank).PrepareToSleep(Channel::kTransfers);
      if (!transport(rank).Poll(Channel::kTransfers).value()) {
        event_count.Wait(ticket, deadline);
      }
    }
    EXPECT_FALSE(deadline.Expired());
  };
  {
    const std::jthread sender(sleep_until_done, 0);
    sleep_until_done(1);
  }
  EXPECT_TRUE(messages[0]->bytes == messages[1]->bytes);
}

}  // namespace
}  // namespace tandem::test
