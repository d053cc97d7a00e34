// Tests the TCP store's client against servers that, like PyTorch's, lack some
// opcodes or cannot take an empty list of keys.

#include "tandem/c10d/store/testing/old_server.h"

#include <future>
#include <string>

#include "tandem/tests/harness/matchers.h"

namespace tandem::c10d {
namespace {

using absl::StatusCode;
using test::FailsWith;
using test::IsOkAndHolds;
using test::OldServer;
using ::testing::ElementsAre;

TEST(OldServerTest, NoRequestHasAnEmptyKeyList) {
  const OldServer server;
  const auto store = server.Connect();
  EXPECT_OK(store->Wait({}, absl::Minutes(1)));
  EXPECT_THAT(store->Check({}), IsOkAndHolds(true));
  EXPECT_OK(store->MultiSet({}, {}));
  EXPECT_THAT(store->MultiGet({}, absl::Minutes(1)),
              IsOkAndHolds(ElementsAre()));
  EXPECT_EQ(server.refusals(), 0);
}

TEST(OldServerTest, EmptyWaitNoticesALostServerAndEmptyCallsAClose) {
  // The server is a temporary, so it has gone by the next line.
  const auto store = OldServer().Connect();
  EXPECT_THAT(store->Wait({}, absl::Minutes(1)),
              FailsWith(StatusCode::kUnavailable, "Wait"));
  store->Close();
  const auto closed = FailsWith(StatusCode::kCancelled, "closed");
  EXPECT_THAT(store->Check({}), closed);
  EXPECT_THAT(store->MultiSet({}, {}), closed);
  EXPECT_THAT(store->MultiGet({}, absl::Minutes(1)), closed);
}

TEST(OldServerTest, BarrierWorksWithoutItsOpcode) {
  const OldServer server;
  const auto first = server.Connect();
  const auto second = server.Connect();
  // The second time, the first barrier's keys must not release anyone.
  for (int use = 0; use < 2; ++use) {
    ASSERT_THAT(
        first->Barrier("b", 3, absl::Milliseconds(5)),
        FailsWith(StatusCode::kDeadlineExceeded, "not complete within 5ms"));
    auto waiter = std::async(std::launch::async, [&] {
      return second->Barrier("b", 3, absl::Minutes(1));
    });
    EXPECT_OK(first->Barrier("b", 3, absl::Minutes(1)));
    EXPECT_OK(waiter.get());
    EXPECT_THAT(first->Get("b"), IsOkAndHolds("3"));
    EXPECT_OK(first->Barrier("b", 3, absl::Minutes(1)));
    EXPECT_THAT(first->ListKeys(), IsOkAndHolds(ElementsAre("b")));
    ASSERT_OK(first->Delete("b"));
  }
  // Each client sent BARRIER only for its first call, and once to confirm.
  EXPECT_EQ(server.refusals(), 4);
  EXPECT_OK(first->Barrier(std::string(8159, 'k'), 1, absl::Minutes(1)));
  EXPECT_THAT(first->Barrier(std::string(8160, 'k'), 1, absl::Minutes(1)),
              FailsWith(StatusCode::kInvalidArgument, "only 8159 bytes"));
}

TEST(OldServerTest, MissingOperationIsNamedAsACause) {
  const OldServer server({.last_opcode = 13});
  const auto store = server.Connect();
  const auto named =
      FailsWith(StatusCode::kUnavailable, "lacks this operation");
  EXPECT_THAT(store->ListKeys(), named);
  EXPECT_THAT(store->QueuePush("q", "value"), named);
  EXPECT_THAT(store->QueueLength("q"), named);
  EXPECT_OK(store->Set("key", "value"));
}

TEST(OldServerTest, GetNeverReadsAMissingKeyThere) {
  const OldServer server;
  EXPECT_THAT(server.Connect()->Get("k", absl::ZeroDuration()),
              FailsWith(StatusCode::kDeadlineExceeded, "not set"));
  EXPECT_EQ(server.refusals(), 0);
}

TEST(OldServerTest, GetTakesOneRoundTripOnAServerThatAllowsThat) {
  const OldServer server({.reads_missing_keys = true});
  const auto store = server.Connect();
  EXPECT_THAT(store->Get("k", absl::ZeroDuration()),
              FailsWith(StatusCode::kDeadlineExceeded, "not set"));
  ASSERT_OK(store->Set("k", "v"));
  const int before = server.receives();
  EXPECT_THAT(store->Get("k"), IsOkAndHolds("v"));
  EXPECT_EQ(server.receives() - before, 1);
}

}  // namespace
}  // namespace tandem::c10d
