// Tests whom a distributed pass blames when it times out, and an abort that
// reaches a worker before the pass does.

#include <algorithm>
#include <functional>
#include <string>
#include <vector>

#include "tandem/autograd/distributed/wire/protocol.h"
#include "tandem/autograd/testing/helpers.h"
#include "tests/rpc/support/job.h"

namespace tandem::test {
namespace {

using absl::StatusCode;
using ::testing::ElementsAre;

// Registers "pass on", which multiplies by a weight, and "stall", the identity.
// The backward step of "stall" opens `latch`, and blocks until "proceed" opens.
void RegisterStalling(Worker& worker) {
  worker.Register("pass on", [weight = Scalar(2)](const Variable& x) {
    return x * weight;
  });
  worker.Register("stall", [latches = worker.latches()](
                               const Variable& x, const std::string& latch) {
    return BackwardProbe::On(x, [=](const auto&, const Variable& gradient) {
      latches.Open(latch);
      Worker::Require(latches.Await("proceed"));
      return gradient;
    });
  });
}

Variable PassOn(const Job& job, int worker, const Variable& x) {
  return job->Call<Variable>(worker, "pass on", x).Wait().value();
}

// Returns `x` by way of `worker`, whose backward step stalls.
using Stall = std::function<Variable(int worker, const Variable& x)>;

// Returns the error of a pass from `make_loss(stall)` that has timed out after
// reaching every stall. On a slow machine, that takes longer and longer tries.
absl::Status TimeOutPass(
    const Job& job, const std::function<Variable(const Stall&)>& make_loss) {
  for (int milliseconds = 200; true; milliseconds *= 2) {
    const distributed::ScopedContext context(job.runtime());
    std::vector<std::string> latches;
    const Variable loss = make_loss([&](int worker, const Variable& x) {
      latches.push_back(absl::StrFormat("%d in %d", worker, context.id()));
      return job->Call<Variable>(worker, "stall", x, latches.back())
          .Wait()
          .value();
    });
    absl::Status error =
        context.Backward(loss, {.timeout = absl::Milliseconds(milliseconds)});
    if (!absl::IsDeadlineExceeded(error) ||
        std::ranges::all_of(latches, std::bind_front(&Job::IsOpen, &job))) {
      return error;
    }
  }
}

TEST(PassTimeoutTest, NamesTheSlowWorkersAndNotThoseThatWaitForThem) {
  const Job job = StartJob<RegisterStalling>({.size = 4});
  const absl::Status both = TimeOutPass(job, [&](const Stall& stall) {
    const Variable x = PassOn(job, 1, Scalar(5));
    return stall(2, x) + stall(3, x);
  });
  EXPECT_THAT(both, FailsWith(StatusCode::kDeadlineExceeded,
                              "held up by worker2, worker3$"));
  EXPECT_THAT(c10d::RanksAtFault(both), ElementsAre(2, 3));

  // Worker 2 is slow, and also awaits a gradient from worker 1.
  const absl::Status cycle = TimeOutPass(job, [&](const Stall& stall) {
    return stall(2, PassOn(job, 1, PassOn(job, 2, Scalar(5))));
  });
  EXPECT_THAT(c10d::RanksAtFault(cycle), ElementsAre(2)) << cycle;
  job.Open("proceed");
}

TEST(PassTimeoutTest, NamesEveryWorkerThatIsStoppedDuringMarking) {
  Job job = StartJob<RegisterStalling>({.size = 3});
  const distributed::ScopedContext context(job.runtime());
  const Variable loss = PassOn(job, 1, Scalar(5)) + PassOn(job, 2, Scalar(5));
  for (const int worker : {1, 2}) job.Stop(worker);
  const absl::Status error =
      context.Backward(loss, {.timeout = absl::Milliseconds(20)});
  for (const int worker : {1, 2}) job.Resume(worker);
  EXPECT_THAT(error, FailsWith(StatusCode::kDeadlineExceeded,
                               "within 20ms.*held up by worker1, worker2$"));
  EXPECT_THAT(c10d::RanksAtFault(error), ElementsAre(1, 2));
}

TEST(PassTimeoutTest, NamesAStoppedWorkerAndNotOneThatSendsItAGradient) {
  Job job = StartJob<RegisterStalling>({.size = 3});
  bool is_stopped = false;
  absl::Status error;
  // The pass must get as far as stopping worker 2 before it times out.
  for (int milliseconds = 200; !is_stopped; milliseconds *= 2) {
    const distributed::ScopedContext context(job.runtime());
    const Variable loss =
        BackwardProbe::On(PassOn(job, 2, PassOn(job, 1, Scalar(5))),
                          [&](const auto&, const Variable& gradient) {
                            job.Stop(2);
                            is_stopped = true;
                            return gradient;
                          });
    error =
        context.Backward(loss, {.timeout = absl::Milliseconds(milliseconds)});
  }
  job.Resume(2);
  EXPECT_THAT(c10d::RanksAtFault(error), ElementsAre(2)) << error;
}

// The test plays the leader, to deliver the two messages in the wrong order.
TEST(PassAbortTest, AnAbortThatOvertakesMarkingStillEndsThePass) {
  const Job job = StartJob<RegisterStalling>();
  const rpc::Client& client = job.runtime().client();
  const distributed::ScopedContext context(job.runtime());
  ASSERT_OK(PassOn(job, 1, Scalar(5)).status());
  const distributed::Id pass = distributed::MakeId(0, 1000);
  ASSERT_OK(distributed::ControlCall(client, {}, 1, distributed::kAbort,
                                     context.id(), pass,
                                     c10d::EncodeStatus(DataLoss("boom")))
                .Wait());
  EXPECT_THAT(distributed::ControlCall<distributed::Ids>(
                  client, {}, 1, distributed::kMark, context.id(), pass,
                  distributed::Ids())
                  .Wait(),
              FailsWith(StatusCode::kDataLoss, "boom"));
  EXPECT_THAT(distributed::ControlCall(client, {}, 1, distributed::kRun, pass,
                                       false, false)
                  .Wait(),
              FailsWith(StatusCode::kCancelled, "has ended here"));
}

}  // namespace
}  // namespace tandem::test
