// Tests what clients see when a server with a journal is killed, and comes back
// or does not.

#include <fcntl.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <cstdlib>
#include <future>
#include <string>
#include <thread>

#include "tandem/c10d/store/testing/journaled_server.h"
#include "tandem/c10d/store/testing/scoped_grace_period.h"
#include "tandem/core/os/process.h"
#include "tandem/tests/harness/matchers.h"

namespace tandem::c10d {
namespace {

using absl::StatusCode;
using test::FailsWith;
using test::IsOkAndHolds;

constexpr absl::Duration kRestartTimeout = absl::Minutes(1);

class RestartTest : public ::testing::Test {
 protected:
  // Sends SIGKILL to the server program, if it runs, and starts another without
  // waiting for the first to end.
  void KillAndStartProgram(bool sync = false) {
    if (program_ != nullptr) program_->Signal(SIGKILL);
    std::array<int, 2> ends;
    ASSERT_EQ(pipe2(ends.data(), O_CLOEXEC), 0);
    const Fd output(ends[0]);
    auto next = std::make_unique<Process>(
        Process::Spawn(
            {.command = {"tools/store_server/store_server",
                         "--port=" + std::to_string(server_.port()),
                         "--journal=" + server_.path(),
                         sync ? "--sync_journal" : "--nosync_journal"},
             .outputs = {Fd(ends[1]).get()}})
            .value());
    // The program prints its address once it is serving.
    char first = 0;
    EXPECT_EQ(read(output.get(), &first, 1), 1);
    program_ = std::move(next);
  }

  test::JournaledServer server_{::testing::TempDir()};
  std::unique_ptr<Process> program_;
};

TEST_F(RestartTest, CountsAreExactAfterKillsUnderLoad) {
  KillAndStartProgram();
  const auto store = server_.Connect();
  std::atomic<bool> stop = false;
  std::atomic<int64_t> rounds = 0;
  const auto work = [&](const std::string& name) {
    for (int64_t i = 0; !stop; ++i, ++rounds) {
      EXPECT_OK(store->Add("shared", 1));
      EXPECT_THAT(store->Add(name, 1), IsOkAndHolds(i + 1));
      EXPECT_OK(store->QueuePush(name + "'s queue", std::to_string(i)));
      EXPECT_THAT(store->QueuePop(name + "'s queue", kRestartTimeout),
                  IsOkAndHolds(std::to_string(i)));
      // This keeps the server compacting.
      EXPECT_OK(store->Set("garbage", std::string(50'000, 'g')));
    }
  };
  {
    const std::jthread a(work, "a"), b(work, "b"), c(work, "c");
    for (int kills = 0; kills < 8; ++kills) {
      for (const int64_t goal = rounds + 10 + kills; rounds < goal;) {
        std::this_thread::yield();
      }
      KillAndStartProgram(/*sync=*/kills % 4 == 0);
    }
    stop = true;
  }
  KillAndStartProgram();
  EXPECT_THAT(store->Add("shared", 0), IsOkAndHolds(rounds.load()));
}

TEST_F(RestartTest, WaitsAndBarriersContinue) {
  KillAndStartProgram();
  const auto store = server_.Connect();
  auto got = std::async(std::launch::async, [&] { return store->Get("key"); });
  auto popped = std::async(std::launch::async, [&] {
    return store->QueuePop("queue", kRestartTimeout);
  });
  auto passed = std::async(std::launch::async, [&] {
    return store->Barrier("barrier", 2, kRestartTimeout);
  });
  while (!store->Check({"barrier"}).value()) {
  }
  KillAndStartProgram();
  EXPECT_OK(store->Set("key", "value"));
  EXPECT_OK(store->QueuePush("queue", "item"));
  EXPECT_OK(store->Barrier("barrier", 2, kRestartTimeout));
  EXPECT_THAT(got.get(), IsOkAndHolds("value"));
  EXPECT_THAT(popped.get(), IsOkAndHolds("item"));
  EXPECT_OK(passed.get());
  EXPECT_THAT(store->Get("barrier"), IsOkAndHolds("2"));
}

// Makes this process's present connections to `port` drop every packet that
// arrives, as if the server's host had lost power. New connections work.
void SilenceConnectionsTo(int port) {
  for (int fd = 0; fd < 1024; ++fd) {
    sockaddr_in peer = {};
    socklen_t length = sizeof(peer);
    if (getpeername(fd, reinterpret_cast<sockaddr*>(&peer), &length) != 0 ||
        peer.sin_family != AF_INET || ntohs(peer.sin_port) != port) {
      continue;
    }
    const int ttl = 255;  // No packet is sent with so high a time to live.
    ASSERT_EQ(setsockopt(fd, IPPROTO_IP, IP_MINTTL, &ttl, sizeof(ttl)), 0);
  }
}

// A call that did not notice the silence would end at its timeout.
TEST_F(RestartTest, CallsReconnectIfTheServersHostFallsSilent) {
  setenv("TANDEM_HOST_TIMEOUT", "2", 1);
  KillAndStartProgram();
  const auto waiter = server_.Connect();
  const auto writer = server_.Connect();
  auto passed = std::async(std::launch::async, [&] {
    return waiter->Barrier("barrier", 2, kRestartTimeout);
  });
  while (!writer->Check({"barrier"}).value()) {
  }
  SilenceConnectionsTo(server_.port());
  // The barrier's connection is idle, and this one has unacknowledged data.
  EXPECT_THAT(writer->Add("count", 1), IsOkAndHolds(1));
  EXPECT_OK(writer->Barrier("barrier", 2, kRestartTimeout));
  EXPECT_OK(passed.get());
  unsetenv("TANDEM_HOST_TIMEOUT");
}

TEST_F(RestartTest, RestartWithoutTheJournalIsAnErrorAtOnce) {
  ASSERT_OK(server_.Restart());
  const auto store = server_.Connect();
  const auto lost =
      FailsWith(StatusCode::kUnavailable, "restarted without its journal$");
  server_.options().journal = server_.folder() / "another";
  ASSERT_OK(server_.Restart());
  EXPECT_THAT(store->Add("count", 1), lost);
  server_.options().journal = "";
  ASSERT_OK(server_.Restart());
  EXPECT_THAT(store->Barrier("barrier", 1, kRestartTimeout), lost);
  EXPECT_THAT(server_.Connect()->NumKeys(), IsOkAndHolds(0));
}

TEST_F(RestartTest, CallEndsIfTheServerDoesNotComeBack) {
  ASSERT_OK(server_.Restart());
  const auto store = server_.Connect(absl::Milliseconds(5));
  server_.Stop();
  {
    const test::ScopedGracePeriod grace_period(absl::Milliseconds(5));
    EXPECT_THAT(store->Set("key", "value"),
                FailsWith(StatusCode::kDeadlineExceeded, "did not come back"));
  }
  ASSERT_OK(server_.Restart());
  EXPECT_THAT(store->Wait({"key"}, absl::ZeroDuration()),
              FailsWith(StatusCode::kDeadlineExceeded, "not set"));
}

TEST_F(RestartTest, CloseEndsACallThatIsReconnecting) {
  KillAndStartProgram();
  const auto refused = server_.Connect(absl::InfiniteDuration());
  const auto unanswered = server_.Connect(absl::InfiniteDuration());
  const auto expect_close_to_end_a_call = [](TcpStore& store) {
    auto call = std::async(std::launch::async, [&] { return store.NumKeys(); });
    EXPECT_EQ(call.wait_for(std::chrono::milliseconds(10)),
              std::future_status::timeout);
    store.Close();
    EXPECT_THAT(call.get(), FailsWith(StatusCode::kCancelled, "closed"));
  };
  program_.reset();
  expect_close_to_end_a_call(*refused);
  // The kernel accepts connections for a stopped server, which never answers.
  KillAndStartProgram();
  program_->Stop();
  expect_close_to_end_a_call(*unanswered);
}

TEST_F(RestartTest, SyncNeedsAJournal) {
  server_.options() = {.sync_journal = true};
  EXPECT_THAT(server_.Restart(),
              FailsWith(StatusCode::kInvalidArgument, "needs a journal"));
}

}  // namespace
}  // namespace tandem::c10d
