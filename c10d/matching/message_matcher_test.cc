// Tests MessageMatcher on one thread, over links in memory. The matcher under
// test is rank 0, and each test plays the peers by writing to its links.

#include "tandem/c10d/matching/message_matcher.h"

#include <algorithm>
#include <array>
#include <deque>
#include <random>
#include <string>
#include <vector>

#include "tandem/tests/harness/matchers.h"

namespace tandem::c10d {
namespace {

using ::absl::StatusCode;
using ::tandem::test::FailsWith;
using ::tandem::test::IsOkAndHolds;
using ::testing::ElementsAre;
using ::testing::Optional;

constexpr int kRanks = 4;

// Returns the bytes of a message header, as a link carries them.
std::string Header(int tag, uint64_t bytes, DType dtype = DType::kInt32) {
  const struct {
    uint64_t bytes;
    int32_t tag;
    uint32_t dtype_code;
  } header = {bytes, tag, static_cast<uint32_t>(dtype)};
  return {reinterpret_cast<const char*>(&header), sizeof(header)};
}

// Returns the bytes of a whole message that holds one int32.
std::string Message(int tag, int32_t value) {
  return Header(tag, sizeof(value))
      .append(reinterpret_cast<const char*>(&value), sizeof(value));
}

// Rank 0's links, as strings.
class MemoryLinks final : public Links {
 public:
  struct Peer {
    std::string written;    // By the matcher.
    std::string incoming;   // For the matcher.
    size_t bytes_read = 0;  // Of `incoming`.
    bool has_ended = false;
  };

  size_t Write(int peer, Bytes bytes, Bytes /*next*/) override {
    const size_t count = std::min(bytes.size(), max_bytes_per_call);
    peers[peer].written.append(reinterpret_cast<char*>(bytes.data()), count);
    return count;
  }
  size_t Read(int peer, Bytes bytes) override {
    const size_t count = peers[peer].incoming.copy(
        reinterpret_cast<char*>(bytes.data()),
        std::min(bytes.size(), max_bytes_per_call), peers[peer].bytes_read);
    peers[peer].bytes_read += count;
    return count;
  }
  bool HasEnded(int peer, bool /*sends*/) const override {
    return peers[peer].has_ended;
  }

  std::array<Peer, kRanks> peers;
  size_t max_bytes_per_call = SIZE_MAX;
};

// States the matching rules in the plainest way, by searching two lists. A
// receive is identified by its number, and a message by its value.
class NaiveMatcher {
 public:
  struct Entry {
    int peer;
    int tag;
    int id;

    bool operator==(const Entry&) const = default;
  };

  void Post(const Entry& receive) {
    const auto message = std::ranges::find_if(
        messages_, [&](const Entry& each) { return Fits(receive, each); });
    if (message == messages_.end()) return receives_.push_back(receive);
    matches.emplace_back(receive.id, *message);
    messages_.erase(message);
  }

  void Arrive(const Entry& message) {
    const auto receive = std::ranges::find_if(
        receives_, [&](const Entry& each) { return Fits(each, message); });
    if (receive == receives_.end()) return messages_.push_back(message);
    matches.emplace_back(receive->id, message);
    receives_.erase(receive);
  }

  // Each matched receive's number, with its message.
  std::vector<std::pair<int, Entry>> matches;

 private:
  static bool Fits(const Entry& receive, const Entry& message) {
    return receive.tag == message.tag &&
           (receive.peer == kAnyRank || receive.peer == message.peer);
  }

  std::vector<Entry> receives_;
  std::vector<Entry> messages_;
};

class MessageMatcherTest : public testing::Test {
 protected:
  // Returns a transfer of one new int32, which starts as `value`.
  Transfer NewTransfer(bool sends, int peer, int tag, int32_t value = -1) {
    auto* data = reinterpret_cast<std::byte*>(&values_.emplace_back(value));
    return {sends, peer, tag, DType::kInt32, {data, sizeof(value)}};
  }

  Operation& Begin(std::vector<Transfer> transfers) {
    Operation& operation = operations_.emplace_back();
    operation.transfers = std::move(transfers);
    matcher_.Begin(operation);
    return operation;
  }
  Operation& Recv(int peer, int tag) {
    return Begin({NewTransfer(/*sends=*/false, peer, tag)});
  }
  Operation& Send(int peer, int tag, int32_t value) {
    return Begin({NewTransfer(/*sends=*/true, peer, tag, value)});
  }

  void Arrive(int peer, const std::string& bytes) {
    links_.peers[peer].incoming += bytes;
  }

  // Advances `operation` until it is done or stalled.
  absl::StatusOr<Progress> Settle(Operation& operation) {
    while (true) {
      absl::StatusOr<Progress> progress = matcher_.Advance(operation);
      if (!progress.ok() || *progress != Progress::kMoved) return progress;
    }
  }

  // Returns the value that `receive` gets, or -1 if it stalls or fails.
  int32_t Received(Operation& receive) {
    return Settle(receive).value_or(Progress::kStalled) == Progress::kDone
               ? ValueOf(receive.transfers[0])
               : -1;
  }

  static int32_t ValueOf(const Transfer& transfer) {
    return *reinterpret_cast<int32_t*>(transfer.bytes.data());
  }

  MemoryLinks links_;
  MessageMatcher matcher_{links_, /*rank=*/0, kRanks};
  std::deque<int32_t> values_;
  std::deque<Operation> operations_;
};

// Posts random batches of receives and delivers random messages. Phases in
// which one or the other is more common let both kinds pile up and drain.
TEST_F(MessageMatcherTest, MatchesAsANaiveModelDoes) {
  std::mt19937 random(1);
  const auto below = [&](int end) { return static_cast<int>(random() % end); };
  // No message has this tag. Its receive keeps all links being read, so the
  // messages reach the matcher in the order in which they reach the model.
  Operation& never_done = Recv(kAnyRank, 99);
  NaiveMatcher model;
  std::vector<const Transfer*> receives;
  size_t checked = 0;
  for (int step = 0; step < 6000; ++step) {
    links_.max_bytes_per_call = 1 + below(20);
    if (below(100) < (step / 300 % 2 == 0 ? 50 : 5)) {
      std::vector<Transfer> batch(below(8) == 0 ? 1 + below(20) : 1);
      int number = static_cast<int>(receives.size());
      for (Transfer& receive : batch) {
        const int peer = below(kRanks);
        receive = NewTransfer(false, peer == 0 ? kAnyRank : peer, below(3));
        model.Post({receive.peer, receive.tag, number++});
      }
      for (const Transfer& receive : Begin(std::move(batch)).transfers) {
        receives.push_back(&receive);
      }
    } else {
      const NaiveMatcher::Entry message = {1 + below(3), below(3), step};
      Arrive(message.peer, Message(message.tag, message.id));
      model.Arrive(message);
    }
    ASSERT_THAT(Settle(never_done), IsOkAndHolds(Progress::kStalled));
    for (; checked < model.matches.size(); ++checked) {
      const auto& [number, message] = model.matches[checked];
      const Transfer& receive = *receives[number];
      ASSERT_TRUE(receive.done) << "step " << step;
      ASSERT_EQ(receive.peer, message.peer) << "step " << step;
      ASSERT_EQ(ValueOf(receive), message.id) << "step " << step;
    }
  }
  EXPECT_GT(checked, 3000);
  EXPECT_EQ(std::ranges::count(receives, true, &Transfer::done), checked);
  for (Operation& operation : operations_) {
    const bool done = std::ranges::all_of(operation.transfers, &Transfer::done);
    ASSERT_THAT(Settle(operation),
                IsOkAndHolds(done ? Progress::kDone : Progress::kStalled));
  }
}

TEST_F(MessageMatcherTest, GivesAMessageToTheOldestReceiveThatFits) {
  Operation& first = Recv(1, 7);
  Operation& second = Recv(kAnyRank, 7);
  Operation& third = Recv(1, 7);
  Arrive(1, Message(7, 10));
  EXPECT_EQ(Received(first), 10);
  // The newest receive does not take the place that the first has left.
  Operation& fourth = Recv(kAnyRank, 7);
  Arrive(1, Message(7, 11) + Message(7, 12) + Message(7, 13));
  EXPECT_EQ(Received(fourth), 13);
  EXPECT_EQ(Received(third), 12);
  EXPECT_EQ(Received(second), 11);
}

TEST_F(MessageMatcherTest, WritesSendsInOrderAndInPieces) {
  links_.max_bytes_per_call = 3;
  Operation& first = Send(1, 5, 10);
  Operation& second = Send(1, 4, 11);
  EXPECT_THAT(Settle(second), IsOkAndHolds(Progress::kDone));
  EXPECT_FALSE(matcher_.AreTransfersQuiet());
  EXPECT_THAT(matcher_.Advance(first), IsOkAndHolds(Progress::kDone));
  EXPECT_TRUE(matcher_.AreTransfersQuiet());
  EXPECT_EQ(links_.peers[1].written, Message(5, 10) + Message(4, 11));
}

TEST_F(MessageMatcherTest, ReportsAnOperationOnceItsLastTransferIsDone) {
  std::vector<const Operation*> finished;
  matcher_.ReportFinishedTo(finished);
  Operation& stalled = Recv(2, 0);
  for (const int size : {1, 2, 50}) {
    std::vector<Transfer> receives(size);
    for (Transfer& receive : receives) receive = NewTransfer(false, 1, 0);
    Operation& batch = Begin(std::move(receives));
    for (int i = 0; i < size; ++i) {
      EXPECT_TRUE(finished.empty() && matcher_.AreTransfersQuiet());
      Arrive(1, Message(0, i));
      ASSERT_OK(Settle(stalled));
    }
    EXPECT_THAT(std::exchange(finished, {}), ElementsAre(&batch));
    EXPECT_THAT(matcher_.Advance(batch), IsOkAndHolds(Progress::kDone));
  }
}

TEST_F(MessageMatcherTest, FinishesEmptyMessagesAndEmptyBatches) {
  Arrive(1, Header(1, 0) + Header(0, 0));
  for (const int tag : {0, 1}) {
    EXPECT_THAT(Settle(Begin({{false, 1, tag, DType::kInt32, {}}})),
                IsOkAndHolds(Progress::kDone));
  }
  EXPECT_THAT(Settle(Begin({})), IsOkAndHolds(Progress::kDone));
  EXPECT_TRUE(matcher_.AreTransfersQuiet());
}

TEST_F(MessageMatcherTest, ReadsOnlyTheLinksThatAReceiveCouldUse) {
  Arrive(1, Message(0, 10) + Message(0, 11));
  Arrive(2, Message(0, 20));
  EXPECT_EQ(Received(Recv(1, 0)), 10);
  EXPECT_EQ(Received(Recv(3, 0)), -1);
  EXPECT_EQ(links_.peers[1].bytes_read, Message(0, 10).size());
  EXPECT_EQ(links_.peers[2].bytes_read, 0);
}

TEST_F(MessageMatcherTest, MatchesAReceiveBegunWhileItsMessageIsBuffered) {
  const std::string message = Message(1, 10);
  Arrive(1, message.substr(0, message.size() - 1));
  EXPECT_EQ(Received(Recv(1, 0)), -1);
  Operation& receive = Recv(1, 1);
  Arrive(1, message.back() + Message(1, 11));
  EXPECT_EQ(Received(receive), 10);
  EXPECT_EQ(Received(Recv(1, 1)), 11);
}

TEST_F(MessageMatcherTest, StarvesNoSender) {
  for (int peer = 1; peer < kRanks; ++peer) {
    for (int i = 0; i < kRanks; ++i) Arrive(peer, Message(0, peer));
  }
  std::array<int32_t, kRanks> senders;
  for (int32_t& sender : senders) sender = Received(Recv(kAnyRank, 0));
  EXPECT_THAT(senders, testing::IsSupersetOf({1, 2, 3}));
}

TEST_F(MessageMatcherTest, RefusesAMessageOfAnotherSize) {
  Arrive(2, Header(0, 8));
  const absl::Status status = Settle(Recv(kAnyRank, 0)).status();
  EXPECT_THAT(status,
              FailsWith(StatusCode::kFailedPrecondition,
                        "rank 2 sends 2 int32; rank 0 receives 1 int32"));
  EXPECT_THAT(RanksAtFault(status), ElementsAre(0, 2));
}

TEST_F(MessageMatcherTest, RefusesABufferedMessageOfAnotherType) {
  Arrive(1, Header(1, 4, DType::kFloat32) + "four" + Message(0, 10));
  EXPECT_EQ(Received(Recv(1, 0)), 10);
  Operation& receive = Recv(1, 1);
  EXPECT_THAT(Settle(receive),
              FailsWith(StatusCode::kFailedPrecondition,
                        "rank 1 sends 1 float32; rank 0 receives 1 int32"));
  EXPECT_EQ(ValueOf(receive.transfers[0]), -1);
}

TEST_F(MessageMatcherTest, RefusesADamagedHeader) {
  std::string header = Header(0, 4);
  header.replace(header.size() - 4, 4, "~~~~");  // The element type.
  Arrive(3, header);
  EXPECT_THAT(Settle(Recv(3, 0)),
              FailsWith(StatusCode::kDataLoss, "rank 3 sent a damaged"));
}

TEST_F(MessageMatcherTest, LeavesAMessageInItsLinkIfTheBuffersAreFull) {
  // Rank 1's message reserves all but the room for one int32.
  Arrive(1, Header(9, MessageMatcher::kMaxUnexpectedBytes - 4));
  EXPECT_EQ(Received(Recv(1, 0)), -1);
  Arrive(2, Message(1, 21) + Message(2, 22) + Message(0, 20));
  Operation& last = Recv(2, 0);
  EXPECT_EQ(Received(last), -1);
  // Receiving the first message makes room to buffer the second.
  EXPECT_EQ(Received(Recv(2, 1)), 21);
  EXPECT_EQ(Received(last), 20);
  EXPECT_EQ(Received(Recv(2, 2)), 22);
}

TEST_F(MessageMatcherTest, NeverBuffersAMessageAboveTheLimit) {
  Arrive(1, Header(9, UINT64_MAX) + Message(0, 10));
  EXPECT_THAT(Settle(Recv(1, 0)), IsOkAndHolds(Progress::kStalled));
  EXPECT_EQ(links_.peers[1].bytes_read, Header(0, 0).size());
}

TEST_F(MessageMatcherTest, LosesOnlyAPeerThatATransferNeeds) {
  links_.peers[2].has_ended = links_.peers[3].has_ended = true;
  Recv(1, 0);
  EXPECT_EQ(matcher_.FindLostPeer(), std::nullopt);
  Send(3, 0, 30);
  EXPECT_THAT(matcher_.FindLostPeer(), Optional(3));
  Recv(2, 0);
  EXPECT_THAT(matcher_.FindLostPeer(), Optional(2));
}

TEST_F(MessageMatcherTest, LosesAReceiveFromAnyRankWithTheLastPeer) {
  Recv(kAnyRank, 0);
  links_.peers[1].has_ended = links_.peers[2].has_ended = true;
  EXPECT_EQ(matcher_.FindLostPeer(), std::nullopt);
  links_.peers[3].has_ended = true;
  EXPECT_NE(matcher_.FindLostPeer(), std::nullopt);
}

// The tests with this many messages take a fraction of a second. A search of
// the pending messages or transfers for each one would make that seconds or
// minutes.
constexpr int kMany = 100'000;

TEST_F(MessageMatcherTest, FindsEachOfManyBufferedMessages) {
  for (int tag = 0; tag < kMany; ++tag) Arrive(1, Message(tag, tag));
  for (int tag = kMany - 1; tag >= 0; --tag) {
    ASSERT_EQ(Received(Recv(tag % 2 == 0 ? 1 : kAnyRank, tag)), tag);
  }
}

TEST_F(MessageMatcherTest, FindsEachOfManyReceivesInABatch) {
  std::vector<Transfer> receives;
  receives.reserve(kMany);
  for (int tag = 0; tag < kMany; ++tag) {
    receives.push_back(NewTransfer(false, tag % 2 == 0 ? 1 : kAnyRank, tag));
    // The first half arrives in order, and the second half in reverse.
    const int sent = tag < kMany / 2 ? tag : kMany / 2 + kMany - 1 - tag;
    Arrive(1, Message(sent, sent));
  }
  Operation& batch = Begin(std::move(receives));
  ASSERT_THAT(Settle(batch), IsOkAndHolds(Progress::kDone));
  for (const Transfer& receive : batch.transfers) {
    ASSERT_EQ(ValueOf(receive), receive.tag);
  }
}

}  // namespace
}  // namespace tandem::c10d
