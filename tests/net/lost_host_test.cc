// Tests that the failure detector finds a host that has stopped answering, and
// does not take a peer that merely stops reading for one.

#include <netinet/in.h>
#include <sys/socket.h>

#include <array>
#include <cstdlib>
#include <memory>
#include <string>

#include "tandem/c10d/net/failure/failure_detector.h"
#include "tandem/core/future.h"
#include "tandem/tests/harness/matchers.h"
#include "tests/net/thread_ranks.h"

namespace tandem::test {
namespace {

using c10d::net::FailureDetector;
using DetectorPair = std::array<std::unique_ptr<FailureDetector>, 2>;

DetectorPair ConnectPair() {
  DetectorPair pair;
  ThreadRanks(2).Run([&](c10d::BackendContext& context) {
    pair[context.rank()] =
        FailureDetector::Connect(context, {"127.0.0.1"}).value();
  });
  return pair;
}

// Makes every TCP socket of this process drop the packets that arrive, since
// none is sent with so high a time to live.
void CutAllConnections() {
  const int ttl = 255;
  for (int fd = 0; fd < 1024; ++fd) {
    setsockopt(fd, IPPROTO_IP, IP_MINTTL, &ttl, sizeof(ttl));
  }
}

absl::Status AwaitFailure(FailureDetector& detector) {
  const Deadline deadline = Deadline::After(kHangTimeout);
  while (true) {
    const auto ticket = detector.event_count().PrepareWait();
    if (!detector.failure().ok() || deadline.Expired()) {
      return detector.failure();
    }
    detector.event_count().Wait(ticket, deadline);
  }
}

TEST(LostHostTest, SilenceIsALossAndAFullWindowIsNot) {
  setenv("TANDEM_HOST_TIMEOUT", "2", /*overwrite=*/1);
  const DetectorPair idle = ConnectPair();
  const DetectorPair sending = ConnectPair();
  CutAllConnections();

  // Rank 1 of this pair reads nothing, as if it were stopped.
  const DetectorPair stalled = ConnectPair();
  Promise<> resume;
  stalled[1]->connector().loop().Post(
      [held = resume.future()] { held.Wait().IgnoreError(); });
  for (int i = 0; i < 8000; ++i) {
    stalled[0]->SendNote(1, std::string(1000, 'x'));
  }

  // Keepalive does not probe a connection that has data outstanding.
  sending[0]->SendNote(1, "unacknowledged");
  for (FailureDetector* detector : {idle[0].get(), sending[0].get()}) {
    const absl::Status failure = AwaitFailure(*detector);
    EXPECT_THAT(
        failure,
        FailsWith(absl::StatusCode::kUnavailable,
                  "runs rank 1, is down or cut off from rank 0: .* for 2 s"));
    EXPECT_EQ(c10d::RanksAtFault(failure), std::vector{1});
  }
  EXPECT_OK(stalled[0]->failure());
  resume.Set();
  unsetenv("TANDEM_HOST_TIMEOUT");
}

TEST(LostHostTest, ATimeoutThatIsNotValidIsRefused) {
  for (const char* value : {"1", "10s", "3601"}) {
    setenv("TANDEM_HOST_TIMEOUT", value, /*overwrite=*/1);
    ThreadRanks(1).Run([](c10d::BackendContext& context) {
      EXPECT_THAT(FailureDetector::Connect(context, {"127.0.0.1"}).status(),
                  FailsWith(absl::StatusCode::kInvalidArgument,
                            "TANDEM_HOST_TIMEOUT must be"));
    });
  }
  unsetenv("TANDEM_HOST_TIMEOUT");
}

}  // namespace
}  // namespace tandem::test
