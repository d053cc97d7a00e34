// Conformance cases for transfers, that is, sends and receives: their data,
// tags and batches, their independence from collectives, and their errors when
// a peer closes, dies or sends a message of the wrong size.

#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <tuple>

#include "tandem/tests/conformance/suite.h"

namespace tandem::test {
namespace {

using absl::StatusCode;
using c10d::OpKind;
using c10d::PeerOp;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::FieldsAre;
using ::testing::UnorderedElementsAre;

// Skips the current test if the backend lacks operations of that OpKind.
#define TANDEM_NEEDS(kind)    \
  if (backend_.lacks({kind})) \
  GTEST_SKIP() << "the backend lacks " << NameOf(kind)

// Sends a tensor to the next rank and receives one from the previous rank, in
// one batch, for each element type at three sizes. Half of the tensors are
// strided. Returns how many arrived intact.
absl::StatusOr<int> PassAroundARing(const Player& player) {
  const int next = (player.index() + 1) % player.size();
  const int previous = (player.index() + player.size() - 1) % player.size();
  int intact = 0;
  for (int type = 0; IsValid(static_cast<DType>(type)); ++type) {
    for (const int64_t count : {0, 5, type == 0 ? kLarge : 3000}) {
      const auto make = [&](int64_t width) {
        return Tensor::Empty({count, width}, static_cast<DType>(type),
                             player.allocator)
            ->Slice(1, 0, 1)
            .value();
      };
      const Tensor sent = make(1 + type % 2);
      const Tensor received = make(1 + type / 2 % 2);
      const auto bytes_of = [&](int rank) {
        std::string bytes(sent.nbytes(), '\0');
        const size_t range = sent.dtype() == DType::kBool ? 2 : 61;
        for (size_t i = 0; i < bytes.size(); ++i) {
          bytes[i] = static_cast<char>((i + rank) % range);
        }
        return bytes;
      };
      Overwrite(sent, bytes_of(player.index()));
      TANDEM_RETURN_IF_ERROR(player.group
                                 .Batch({PeerOp::Recv(received, previous),
                                         PeerOp::Send(sent, next)})
                                 .Wait());
      intact += BytesIn(received) == bytes_of(previous) ? 1 : 0;
    }
  }
  return intact;
}

TEST_P(BackendTest, ABatchPassesEveryTypeRoundARing) {
  TANDEM_NEEDS(OpKind::kBatch);
  for (const int ranks : {2, 3, 5}) {
    // There are 13 element types, and three sizes of each.
    EXPECT_THAT(Play<PassAroundARing>(ranks), Each(IsOkAndHolds(13 * 3)));
  }
}

// Has each of two ranks send the first `count` elements of a tensor, and
// receive as many into the same tensor from element `shift` on, in one batch.
// Does so for small and large counts, and with the send listed first and last.
// Returns the count and shift of each exchange that gave a wrong result.
absl::StatusOr<std::vector<std::tuple<int, int>>> SwapInPlace(
    const Player& player) {
  const int peer = 1 - player.index();
  const auto first_value = [](int rank) { return rank * 2 * kLarge; };
  std::vector<std::tuple<int, int>> wrong;
  for (const int count : {4, kLarge}) {
    for (const int shift : {0, 3}) {
      const Tensor tensor =
          player.Counting(count + shift, first_value(player.index()));
      const Tensor received = *tensor.Slice(0, shift, count + shift);
      std::array batch = {PeerOp::Recv(received, peer),
                          PeerOp::Send(*tensor.Slice(0, 0, count), peer)};
      if (shift != 0) std::swap(batch[0], batch[1]);
      // Let rank 1 start late, so that its message is waiting for it and can
      // arrive before it has sent its own.
      const std::string issued = absl::StrFormat("issued %d %d", count, shift);
      if (player.index() == 1) TANDEM_RETURN_IF_ERROR(player.Await(issued));
      const Future<> swapped = player.group.Batch(batch);
      if (player.index() == 0) player.Open(issued);
      TANDEM_RETURN_IF_ERROR(swapped.Wait());
      if (BytesIn(received) !=
          BytesIn(player.Counting(count, first_value(peer)))) {
        wrong.emplace_back(count, shift);
      }
    }
  }
  return wrong;
}

TEST_P(BackendTest, ABatchSendsTheDataAsItWasBeforeItsReceives) {
  TANDEM_NEEDS(OpKind::kBatch);
  EXPECT_THAT(Play<SwapInPlace>(2), Each(IsOkAndHolds(ElementsAre())));
}

// Has both ranks issue a send that is too large to buffer, and then a receive,
// before they wait for either. Returns whether the right data arrived.
absl::StatusOr<bool> SendLargeBothWays(const Player& player) {
  const int peer = 1 - player.index();
  const Tensor received = player.Counting(kLarge, 0);
  const Future<> send =
      player.group.Send(player.Counting(kLarge, 1 + player.index()), peer);
  const Future<> receive = player.group.Recv(received, peer);
  TANDEM_RETURN_IF_ERROR(send.Wait());
  TANDEM_RETURN_IF_ERROR(receive.Wait());
  return BytesIn(received) == BytesIn(player.Counting(kLarge, 1 + peer));
}

TEST_P(BackendTest, TwoRanksThatEachSendAndThenReceiveDoNotDeadlock) {
  TANDEM_NEEDS(OpKind::kSend);
  if (backend_.has_one_order) GTEST_SKIP() << "the backend needs a batch";
  EXPECT_THAT(Play<SendLargeBothWays>(2), Each(IsOkAndHolds(true)));
}

// Has rank 0 send four large messages, which end in the values 1 to 4 and have
// the tags 1, 2, 1 and 3. Rank 1 asks for the tags in another order, and
// returns the last element of each message that it receives.
absl::StatusOr<std::vector<int>> ReceiveTagsOutOfOrder(const Player& player) {
  std::vector<int> values;
  if (player.index() == 0) {
    int first = 0;
    for (const int tag : {1, 2, 1, 3}) {
      TANDEM_RETURN_IF_ERROR(
          player.group
              .Send(player.Counting(kLarge, ++first - kLarge + 1), 1, tag)
              .Wait());
    }
    return values;
  }
  for (const int tag : {3, 1, 1, 2}) {
    const Tensor tensor = player.Counting(kLarge, 0);
    TANDEM_RETURN_IF_ERROR(player.group.Recv(tensor, 0, tag).Wait());
    values.push_back(IntsIn(tensor).back());
  }
  return values;
}

TEST_P(BackendTest, TagsChooseAmongMessagesAndEachKeepsItsOrder) {
  const auto outcomes = Play<ReceiveTagsOutOfOrder>(2);
  if (backend_.lacks({.kind = OpKind::kSend, .has_tag = true})) {
    EXPECT_THAT(outcomes,
                Each(FailsWith(StatusCode::kUnimplemented, "backend")));
  } else {
    EXPECT_THAT(outcomes,
                ElementsAre(IsOk(), IsOkAndHolds(ElementsAre(4, 1, 3, 2))));
  }
}

// Has every other rank send ten times its index to rank 0, which receives with
// RecvFromAny. Rank 0 returns each message's sender and value.
absl::StatusOr<std::vector<std::tuple<int, int>>> ReceiveFromWhoeverSends(
    const Player& player) {
  std::vector<std::tuple<int, int>> arrivals;
  if (player.index() != 0 &&
      !player.backend.lacks({.kind = OpKind::kRecv, .from_any_rank = true})) {
    TANDEM_RETURN_IF_ERROR(player.Await("listening"));
    TANDEM_RETURN_IF_ERROR(
        player.group.Send(player.Ints({10 * player.index()}), 0).Wait());
  }
  for (int i = 1; i < player.size() && player.index() == 0; ++i) {
    const Tensor tensor = player.Ints({0});
    int sender = -1;
    const Future<> arrival = player.group.RecvFromAny(tensor, &sender);
    player.Open("listening");
    TANDEM_RETURN_IF_ERROR(arrival.Wait());
    arrivals.emplace_back(sender, IntsIn(tensor)[0]);
  }
  return arrivals;
}

TEST_P(BackendTest, AReceiveFromAnyRankNamesTheSender) {
  const auto outcome = Play<ReceiveFromWhoeverSends>(3)[0];
  if (backend_.lacks({.kind = OpKind::kRecv, .from_any_rank = true})) {
    EXPECT_THAT(outcome, FailsWith(StatusCode::kUnimplemented, "backend"));
  } else {
    EXPECT_THAT(outcome, IsOkAndHolds(UnorderedElementsAre(FieldsAre(1, 10),
                                                           FieldsAre(2, 20))));
  }
}

// Has rank 0 issue a receive before an allreduce, and rank 1 send only after
// that allreduce has finished. Returns the message, which is {8}.
absl::StatusOr<std::vector<int>> ReceiveAcrossACollective(
    const Player& player) {
  const Tensor message = player.Ints({player.index() + 7});
  const Future<> receive =
      player.index() == 0 ? player.group.Recv(message, 1) : Future<>();
  TANDEM_RETURN_IF_ERROR(player.group.AllReduce(player.Ints({1})).Wait());
  if (player.index() == 1) {
    TANDEM_RETURN_IF_ERROR(player.group.Send(message, 0).Wait());
  }
  TANDEM_RETURN_IF_ERROR(receive.Wait());
  return IntsIn(message);
}

TEST_P(BackendTest, APendingReceiveHoldsUpNoCollective) {
  TANDEM_NEEDS(OpKind::kRecv);
  if (backend_.has_one_order) GTEST_SKIP() << "the backend has one order";
  EXPECT_THAT(Play<ReceiveAcrossACollective>(2),
              Each(IsOkAndHolds(ElementsAre(8))));
}

// Closes rank 2 while rank 0 has a receive from rank 1 pending, which must not
// disturb it. Rank 1 then sends, and closes without waiting for the send. Rank
// 0 returns whether that message arrived intact and no sooner than it was sent,
// and the status of a further receive, from the closed rank 2.
absl::StatusOr<std::tuple<bool, absl::Status>> OutliveThePeers(
    const Player& player) {
  const Tensor message = player.Counting(kLarge, player.index());
  if (player.index() == 0) {
    const Future<> receive = player.group.Recv(message, 1);
    TANDEM_RETURN_IF_ERROR(player.Await("2 closed"));
    const bool ended_early = receive.WaitFor(4 * kMoment);
    player.Open("waited");
    TANDEM_RETURN_IF_ERROR(receive.Wait());
    const bool right =
        !ended_early && BytesIn(message) == BytesIn(player.Counting(kLarge, 1));
    return std::tuple(right, player.group.Recv(message, 2).Wait());
  }
  if (player.index() == 1) {
    TANDEM_RETURN_IF_ERROR(player.Await("waited"));
    player.group.Send(message, 0);
  }
  const absl::Status status = player.group.Close();
  player.Open("2 closed");
  return std::tuple(true, status);
}

TEST_P(BackendTest, APeerThatHasClosedFailsOnlyWhatNeedsIt) {
  TANDEM_NEEDS(OpKind::kRecv);
  EXPECT_THAT(Play<OutliveThePeers>(3)[0],
              IsOkAndHolds(FieldsAre(
                  true, FailsWith(StatusCode::kUnavailable,
                                  "Recv #1 \\(500000 int32 from rank 2, tag "
                                  "0\\): rank 2 .* has closed"))));
}

// Has rank 1 start a child process and then close the group. The child may
// inherit the backend's sockets and keep them open, yet rank 0 must notice the
// close. Rank 0 returns the status of a receive from rank 1.
absl::Status CloseWithAChildAlive(const Player& player) {
  if (player.index() == 0) {
    absl::Status status = player.group.Recv(player.Ints({0}), 1).Wait();
    player.Open("ended");
    return status;
  }
  std::string program = "sleep";
  std::string seconds = "100";
  const std::array<char*, 3> command = {program.data(), seconds.data()};
  pid_t child = 0;
  EXPECT_EQ(
      posix_spawnp(&child, "sleep", nullptr, nullptr, command.data(), environ),
      0);
  absl::Status status = player.group.Close();
  status.Update(player.Await("ended"));
  kill(child, SIGKILL);
  waitpid(child, nullptr, 0);
  return status;
}

TEST_P(BackendTest, ACloseIsNoticedThoughTheRankHasAChild) {
  TANDEM_NEEDS(OpKind::kRecv);
  EXPECT_THAT(
      Play<CloseWithAChildAlive>(2),
      ElementsAre(FailsWith(StatusCode::kUnavailable, "rank 1 .* has closed"),
                  IsOk()));
}

// Keeps ranks 0 and 1 exchanging messages without pause, while rank 0 has a
// receive pending from rank 2, which idles until the test kills it. Rank 0
// never stalls and never waits for that receive, yet must notice the death.
// Returns the error that ends the exchange.
absl::Status ChatWhileAReceiveIsPending(const Player& player) {
  const Tensor message = player.Ints({0});
  if (player.index() == 2) return player.Await("never");
  if (player.index() == 0) player.group.Recv(player.Ints({0}), 2);
  const int peer = 1 - player.index();
  for (int turn = 0;; ++turn) {
    if (turn == 100) player.Open("chatting");
    TANDEM_RETURN_IF_ERROR((turn % 2 == peer ? player.group.Send(message, peer)
                                             : player.group.Recv(message, peer))
                               .Wait());
  }
}

TEST_P(BackendTest, OtherTrafficDoesNotHideADeath) {
  TANDEM_NEEDS(OpKind::kRecv);
  if (backend_.has_one_order) GTEST_SKIP() << "the backend has one order";
  auto ranks = Start<ChatWhileAReceiveIsPending>(3);
  ASSERT_OK(ranks.Await("chatting"));
  ranks.Kill(2);
  EXPECT_THAT(ranks.outcome(0),
              FailsWith(StatusCode::kUnavailable, "rank 2 .* died"));
}

// Has rank 0 send a large message to rank 1, which has room for one element.
// Returns the status of this rank's transfer.
absl::Status ReceiveTooLittle(const Player& player) {
  if (player.index() == 1) return player.group.Recv(player.Ints({0}), 0).Wait();
  return player.group.Send(player.Counting(kLarge, 0), 1).Wait();
}

TEST_P(BackendTest, AMessageThatDoesNotFitIsAnError) {
  TANDEM_NEEDS(OpKind::kRecv);
  EXPECT_THAT(
      Play<ReceiveTooLittle>(2),
      Each(FailsWith(StatusCode::kFailedPrecondition,
                     "rank 0 sends 500000 int32; rank 1 receives 1 int32")));
}

// Returns the statuses of three invalid calls (a send to oneself, a receive
// from rank -1 and a negative tag), and of an allreduce after them.
absl::StatusOr<std::vector<absl::Status>> SendToNoOne(const Player& player) {
  const Tensor tensor = player.Ints({1});
  return std::vector{player.group.Send(tensor, player.index()).Wait(),
                     player.group.Recv(tensor, -1).Wait(),
                     player.group.Send(tensor, 1 - player.index(), -1).Wait(),
                     player.group.AllReduce(tensor).Wait()};
}

TEST_P(BackendTest, SendingToOneselfIsRefusedAndHarmsNothing) {
  const auto invalid = [](const char* pattern) {
    return FailsWith(StatusCode::kInvalidArgument, pattern);
  };
  EXPECT_THAT(
      Play<SendToNoOne>(2),
      Each(IsOkAndHolds(ElementsAre(
          invalid("Send: rank . cannot send to itself"),
          invalid("Recv: -1 is not a rank"), invalid("tag -1"), IsOk()))));
}

}  // namespace
}  // namespace tandem::test
