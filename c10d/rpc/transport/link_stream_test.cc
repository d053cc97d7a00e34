// Tests when the two ends of a LinkStream wake each other. One thread plays
// both.

#include "tandem/c10d/rpc/transport/link_stream.h"

#include <sys/socket.h>

#include <array>
#include <string>

#include "tandem/tests/harness/matchers.h"

namespace tandem::c10d::rpc::internal {
namespace {

using ::tandem::test::FailsWith;
using ::tandem::test::IsOkAndHolds;

class LinkStreamTest : public ::testing::Test {
 protected:
  // Connects the ends, and moves the direction from the writer to a ring.
  void SetUp() override {
    std::array<int, 2> sockets = {};
    ASSERT_EQ(
        socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, sockets.data()), 0);
    writer_.Open(Fd(sockets[0]));
    reader_.Open(Fd(sockets[1]));
    ASSERT_TRUE(writer_.MapOutgoingRing(reader_.CreateIncomingRing().value()));
    writer_.StartWritingToRing();
    ASSERT_OK(reader_.StartReadingRing());
    reader_.RequestWakeUp();
  }

  // Returns how many wake-ups the reader has got since the last call.
  absl::StatusOr<size_t> TakeWakeUps() {
    std::array<char, 16> bytes;
    Fd file;
    return reader_.ReadSocket(absl::MakeSpan(bytes), file);
  }

  std::string ReadRing() {
    std::string bytes(2 * LinkStream::kRingBytes, '\0');
    bytes.resize(reader_.ReadRing(absl::MakeSpan(bytes)));
    return bytes;
  }

  LinkStream writer_{/*is_local=*/true};
  LinkStream reader_{/*is_local=*/true};
};

TEST_F(LinkStreamTest, ASleepingReaderIsWokenOnce) {
  writer_.Write("ab");
  writer_.Write("c");
  EXPECT_THAT(TakeWakeUps(), IsOkAndHolds(1));
  EXPECT_EQ(ReadRing(), "abc");
}

TEST_F(LinkStreamTest, APollingReaderIsNotWoken) {
  ASSERT_TRUE(reader_.BeginPolling());
  EXPECT_FALSE(reader_.BeginPolling());
  reader_.RequestWakeUp();
  writer_.Write("a");
  EXPECT_TRUE(reader_.HasBytesInRing());
  EXPECT_THAT(TakeWakeUps(), IsOkAndHolds(0));
}

TEST_F(LinkStreamTest, AReaderThatDoesNotResumePollingIsWoken) {
  for (const bool resumes_soon : {false, true}) {
    ASSERT_TRUE(reader_.BeginPolling());
    reader_.EndPolling(resumes_soon);
    writer_.Write("a");
    EXPECT_THAT(TakeWakeUps(), IsOkAndHolds(1));
  }
}

TEST_F(LinkStreamTest, AWriterThatFillsTheRingAsksToBeWoken) {
  EXPECT_EQ(writer_.Write(std::string(LinkStream::kRingBytes, 'a')),
            LinkStream::kRingBytes);
  EXPECT_FALSE(reader_.TakeWriterIsAsleep());
  EXPECT_EQ(writer_.Write("b"), 0);
  EXPECT_EQ(ReadRing().size(), LinkStream::kRingBytes);
  EXPECT_TRUE(reader_.TakeWriterIsAsleep());
  EXPECT_EQ(writer_.Write("b"), 1);
}

TEST_F(LinkStreamTest, BytesInTheRingOutlastTheWritersHangUp) {
  ASSERT_TRUE(reader_.BeginPolling());
  writer_.Write("last");
  writer_.Close();
  EXPECT_THAT(TakeWakeUps().status(),
              FailsWith(absl::StatusCode::kUnavailable, "hung up"));
  EXPECT_EQ(ReadRing(), "last");
}

}  // namespace
}  // namespace tandem::c10d::rpc::internal
