// Tests that a write to a server with a journal is applied exactly once, when
// its request or its reply is lost.

#include <poll.h>
#include <sys/wait.h>
#include <unistd.h>

#include <functional>
#include <string>
#include <utility>

#include "tandem/c10d/store/client/connection_pool.h"
#include "tandem/c10d/store/journal/session_table.h"
#include "tandem/c10d/store/testing/journaled_server.h"
#include "tandem/core/os/socket.h"
#include "tandem/tests/harness/matchers.h"

namespace tandem::c10d {
namespace {

using absl::StatusCode;
using test::FailsWith;
using test::IsOkAndHolds;

constexpr absl::Duration kRetryTimeout = absl::Minutes(1);

// What befalls the next tagged write of a LossyStore.
struct Loss {
  // If true the request is lost, and otherwise its reply.
  bool of_request = false;
  // Runs after the loss, before the client notices. Null if no loss is due.
  std::function<void()> meanwhile;
  // The bytes of the write that it befell.
  std::string request;
};

// A connection over loopback that breaks as `loss` says.
class LossyConnection final : public StoreConnection {
 public:
  LossyConnection(int port, Loss& loss)
      : socket_(ConnectTcp("127.0.0.1", port, Deadline::After(kRetryTimeout))
                    .value()),
        loss_(loss) {}

  absl::Status Send(std::string_view request) override {
    if (!loss_.meanwhile ||
        static_cast<uint8_t>(request[0]) != protocol::kTagOpcode) {
      return tandem::Send(socket_, request, deadline());
    }
    loss_.request = request;
    if (!loss_.of_request) {
      EXPECT_OK(tandem::Send(socket_, request, deadline()));
      EXPECT_THAT(AwaitReply(), IsOkAndHolds(true));
    }
    std::exchange(loss_.meanwhile, nullptr)();
    return absl::UnavailableError("the test broke the connection");
  }
  void Interrupt() override {}

 private:
  absl::StatusOr<bool> AwaitReply() override {
    return AwaitReady(socket_.get(), POLLIN, deadline()).ok();
  }
  absl::StatusOr<size_t> ReceiveSome(absl::Span<char> buffer) override {
    return tandem::ReceiveSome(socket_, buffer, deadline());
  }

  const Fd socket_;
  Loss& loss_;
};

// A client whose connections are all LossyConnections.
class LossyStore final : public WireStore {
 public:
  LossyStore(int port, Loss& loss)
      : WireStore("of the test", kRetryTimeout, NewPool(port, loss)) {}

 private:
  static std::unique_ptr<ConnectionPool> NewPool(int port, Loss& loss) {
    const auto connect = [port, &loss](Deadline) {
      return std::make_unique<LossyConnection>(port, loss);
    };
    auto first = connect(Deadline::Never());
    const auto store_id = first->HandshakeAndFindJournal().value();
    return std::make_unique<ConnectionPool>(connect, std::move(first),
                                            store_id);
  }
};

class RetryTest : public ::testing::Test {
 protected:
  // Sends `requests` on a connection of their own, and returns the first
  // `count` bytes of the replies.
  std::string SendRaw(const std::string& requests, size_t count) const {
    const Deadline deadline = Deadline::After(kRetryTimeout);
    const Fd socket = ConnectTcp("127.0.0.1", server_.port(), deadline).value();
    std::string validate;
    protocol::Put(validate, protocol::Opcode::kValidate);
    protocol::Put(validate, protocol::kMagic);
    EXPECT_OK(Send(socket, validate + requests, deadline));
    std::string replies(count, '\0');
    EXPECT_OK(Receive(socket, absl::MakeSpan(replies), deadline));
    return replies;
  }

  // Makes one write in each of as many new sessions as the server remembers.
  void CrowdOutSessions() {
    constexpr size_t kPerBatch = 1024;
    for (size_t done = 0; done < SessionTable::kMaxSessions;) {
      std::string requests;
      for (size_t i = 0; i < kPerBatch; ++i, ++done) {
        protocol::PutTag(requests, {.session = ++last_raw_session_,
                                    .sequence = 1,
                                    .seen_position = UINT64_MAX});
        protocol::Put(requests, protocol::Opcode::kSet);
        protocol::PutBytes(requests, "crowd");
        protocol::PutBytes(requests, "");
      }
      SendRaw(requests, kPerBatch * (1 + sizeof(uint64_t)));
    }
  }

  // Makes the server compact its journal, and then restarts it.
  void CompactAndRestart() {
    const size_t size = 2 * std::filesystem::file_size(server_.path());
    EXPECT_OK(other_->Set("garbage", std::string(size + (1 << 20), 'g')));
    EXPECT_OK(other_->Delete("garbage"));
    EXPECT_LT(std::filesystem::file_size(server_.path()), size + 1000);
    EXPECT_OK(server_.Restart());
  }

  uint64_t last_raw_session_ = 0;
  test::JournaledServer server_{::testing::TempDir()};
  const absl::Status started_ = server_.Restart();
  const std::shared_ptr<TcpStore> other_ = server_.Connect();
  Loss loss_;
  LossyStore store_{server_.port(), loss_};
};

// The parameter names what happens between the loss and the retry.
class RetryEveryWriteTest : public RetryTest,
                            public ::testing::WithParamInterface<std::string> {
 protected:
  // Loses the reply to the next write, and then runs `also`.
  void LoseNextReply(const std::function<void()>& also = [] {}) {
    EXPECT_FALSE(loss_.meanwhile) << "the previous loss did not happen";
    loss_.meanwhile = [this, also] {
      also();
      if (GetParam() == "Restart") {
        EXPECT_OK(server_.Restart());
      }
      if (GetParam() == "Compaction") CompactAndRestart();
    };
  }
};
INSTANTIATE_TEST_SUITE_P(, RetryEveryWriteTest,
                         ::testing::Values("Nothing", "Restart", "Compaction"),
                         [](const auto& test) { return test.param; });

TEST_P(RetryEveryWriteTest, LostReplyIsReturnedAndTheWriteIsNotRepeated) {
  const auto overwrite = [&] { EXPECT_OK(other_->Set("key", "newer")); };
  LoseNextReply(overwrite);
  EXPECT_OK(store_.Set("key", "older"));
  EXPECT_THAT(store_.Get("key"), IsOkAndHolds("newer"));
  LoseNextReply(overwrite);
  EXPECT_OK(store_.MultiSet({"key", "second"}, {"older", "2"}));
  LoseNextReply();
  EXPECT_OK(store_.Append("key", "+"));
  LoseNextReply(overwrite);
  EXPECT_THAT(store_.CompareSet("key", "newer+", "won"), IsOkAndHolds("won"));
  LoseNextReply([&] { EXPECT_OK(other_->Set("key", "expected")); });
  EXPECT_THAT(store_.CompareSet("key", "expected", "x"), IsOkAndHolds("newer"));
  LoseNextReply(overwrite);
  EXPECT_THAT(store_.Delete("key"), IsOkAndHolds(true));
  EXPECT_THAT(store_.Get("key", absl::ZeroDuration()), IsOkAndHolds("newer"));
  LoseNextReply();
  EXPECT_THAT(store_.Add("second", 5), IsOkAndHolds(7));
  EXPECT_THAT(store_.Get("second"), IsOkAndHolds("7"));

  LoseNextReply();
  EXPECT_OK(store_.QueuePush("queue", "only"));
  EXPECT_THAT(store_.QueueLength("queue"), IsOkAndHolds(1));
  LoseNextReply();
  EXPECT_THAT(store_.QueuePop("queue", absl::ZeroDuration()),
              IsOkAndHolds("only"));
  EXPECT_FALSE(loss_.meanwhile);
}

TEST_P(RetryEveryWriteTest, BarrierWaitsAgainButCountsOnce) {
  LoseNextReply();
  EXPECT_THAT(store_.Barrier("closed", 2, absl::ZeroDuration()),
              FailsWith(StatusCode::kDeadlineExceeded, "not complete"));
  EXPECT_THAT(store_.Get("closed"), IsOkAndHolds("1"));

  // This barrier opens, and is cleared away, while the client is not there.
  loss_.meanwhile = [&] {
    if (GetParam() == "Compaction") CompactAndRestart();
    EXPECT_OK(other_->Barrier("opened", 2, kRetryTimeout));
    EXPECT_OK(other_->Delete("opened"));
    if (GetParam() != "Nothing") {
      EXPECT_OK(server_.Restart());
    }
  };
  EXPECT_OK(store_.Barrier("opened", 2, absl::ZeroDuration()));
  EXPECT_THAT(store_.Check({"opened"}), IsOkAndHolds(false));
}

TEST_F(RetryTest, LateCopyOfAWriteIsNeverApplied) {
  loss_ = {.of_request = true, .meanwhile = [] {}};
  EXPECT_THAT(store_.Add("count", 1), IsOkAndHolds(1));
  const std::string applied(1, protocol::kWriteApplied);
  const std::string forgotten(1, protocol::kWriteForgotten);
  EXPECT_EQ(SendRaw(loss_.request, 1), applied);
  EXPECT_THAT(store_.Add("count", 1), IsOkAndHolds(2));
  EXPECT_EQ(SendRaw(loss_.request, 1), forgotten);
  CrowdOutSessions();
  EXPECT_EQ(SendRaw(loss_.request, 1), forgotten);
  // The client's own session is forgotten too, which a new write survives.
  EXPECT_THAT(store_.Add("count", 1), IsOkAndHolds(3));
}

TEST_F(RetryTest, ForgottenSessionGivesAnUnknownOutcome) {
  loss_.meanwhile = [&] {
    CrowdOutSessions();
    CompactAndRestart();
  };
  EXPECT_THAT(store_.Add("count", 1),
              FailsWith(StatusCode::kUnknown, "Add.*outcome unknown"));
  EXPECT_THAT(store_.Add("count", 1), IsOkAndHolds(2));
}

TEST_F(RetryTest, RefusalIsReportedAndNotRetried) {
  ASSERT_OK(other_->Set("text", "abc"));
  EXPECT_THAT(other_->Add("text", 1),
              FailsWith(StatusCode::kInvalidArgument, "not a number$"));
}

TEST_F(RetryTest, ForkedChildHasSessionsOfItsOwn) {
  ASSERT_OK(other_->Add("count", 1));
  // Only this thread may be running at the fork, for the sanitizers' sake.
  server_.Stop();
  const pid_t child = fork();
  if (child == 0) _exit(other_->Add("count", 10).ok() ? 0 : 1);
  ASSERT_OK(server_.Restart());
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  EXPECT_THAT(other_->Add("count", 100), IsOkAndHolds(111));
}

TEST(SessionTableTest, StaysWithinItsLimits) {
  using Kind = SessionTable::Outcome::Kind;
  KeyTable keys;
  SessionTable sessions(keys);
  const auto write = [&](std::string_view reply) {
    const uint64_t id = sessions.position() + 1;
    sessions.Insert({.session = id, .sequence = 1, .position = id});
    sessions.SetOutcome(id, {Kind::kReplied, reply});
    return protocol::WriteTag{.session = id, .sequence = 1};
  };
  const protocol::WriteTag small = write("small");
  const std::string large(SessionTable::kMaxLargeOutcomeBytes / 2 + 1, 'l');
  const protocol::WriteTag older = write(large);
  const protocol::WriteTag newer = write(large);
  EXPECT_EQ(sessions.Find(small)->bytes, "small");
  EXPECT_EQ(sessions.Find(older)->kind, Kind::kForgotten);
  EXPECT_EQ(sessions.Find(newer)->bytes.size(), large.size());

  for (size_t i = 0; i < SessionTable::kMaxSessions; ++i) write("");
  const size_t bytes = sessions.bytes();
  EXPECT_LE(bytes, 1 << 20);
  for (int i = 0; i < 1000; ++i) write("");
  EXPECT_EQ(sessions.bytes(), bytes);
}

}  // namespace
}  // namespace tandem::c10d
