// Tests futures and promises, the functions that join them, ThreadPool, and the
// streams of the CPU and of host-streams devices.

#include "tandem/core/future.h"

#include <atomic>
#include <memory>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "tandem/tests/harness/matchers.h"

namespace tandem {
namespace {

using absl::StatusCode;
using test::FailsWith;
using test::IsOkAndHolds;
using ::testing::ElementsAre;

TEST(FutureTest, GivesEveryWaiterTheValue) {
  Promise<std::string> promise;
  const Future<std::string> future = promise.future();
  std::vector<std::jthread> waiters;
  waiters.reserve(3);
  for (int i = 0; i < 3; ++i) {
    waiters.emplace_back(
        [future] { EXPECT_THAT(future.Wait(), IsOkAndHolds("done")); });
  }
  promise.Set("done");
}

TEST(FutureTest, GivingUpOnAWaitChangesNothing) {
  Promise<int> promise;
  EXPECT_FALSE(promise.future().WaitFor(absl::Milliseconds(1)));
  EXPECT_FALSE(promise.future().WaitFor(-absl::InfiniteDuration()));
  EXPECT_FALSE(promise.future().IsReady());
  promise.Set(4);
  EXPECT_TRUE(promise.future().WaitFor(absl::InfiniteDuration()));
  EXPECT_THAT(promise.future().Wait(), IsOkAndHolds(4));
}

TEST(FutureTest, OnlyTheFirstResultCounts) {
  Promise<int> promise;
  promise.Set(1);
  promise.Set(absl::InternalError("late"));
  EXPECT_THAT(promise.future().Wait(), IsOkAndHolds(1));
}

TEST(FutureTest, DroppedOrReplacedPromiseFailsItsFuture) {
  const Future<> dropped = Promise<>().future();
  EXPECT_THAT(dropped.Wait(), FailsWith(StatusCode::kCancelled, "dropped"));
  Promise<> promise;
  const Future<> replaced = promise.future();
  promise = Promise<>();
  EXPECT_THAT(replaced.Wait(), FailsWith(StatusCode::kCancelled, "dropped"));
}

TEST(FutureTest, ThenUnwrapsEveryKindOfReturn) {
  Promise<int> first;
  Promise<int> inner;
  // The callbacks return a value, a StatusOr, a Future and a Status.
  const Future<> last =
      first.future()
          .Then([](int x) { return x + 1; })
          .Then([](int x) -> absl::StatusOr<int> { return x * 10; })
          .Then([&](int x) {
            return inner.future().Then([x](int y) { return x + y; });
          })
          .Then([owned = std::make_unique<int>(23)](int x) {
            return x == *owned ? absl::OkStatus()
                               : absl::InternalError("wrong sum");
          });
  first.Set(1);
  EXPECT_FALSE(last.IsReady());
  inner.Set(3);
  EXPECT_OK(last.Wait());
}

TEST(FutureTest, ErrorSkipsThenAndReachesOnReady) {
  const Future<int> failed(absl::NotFoundError("gone"));
  const Future<int> skipped =
      failed.Then([](int) -> int { throw std::logic_error("ran"); });
  EXPECT_THAT(skipped.Wait(), FailsWith(StatusCode::kNotFound, "gone"));
  EXPECT_THAT(skipped
                  .OnReady([](const absl::StatusOr<int>& result) {
                    return result.value_or(7);
                  })
                  .Wait(),
              IsOkAndHolds(7));
}

TEST(FutureTest, ThrowingCallbackFailsTheDerivedFuture) {
  const Future<> derived =
      Future<>().Then([] { throw std::runtime_error("boom"); });
  EXPECT_THAT(derived.Wait(), FailsWith(StatusCode::kUnknown, "boom"));
}

TEST(FutureTest, CallbackMayWaitForOneQueuedBehindIt) {
  Promise<> promise;
  const Future<> first = promise.future().Then(
      [&] { return promise.future().Then([] {}).Wait(); });
  promise.Set();
  EXPECT_OK(first.Wait());
}

TEST(FutureTest, LongChainRunsAndIsFreedInConstantStack) {
  for (const bool fulfil : {true, false}) {
    auto promise = std::make_unique<Promise<int>>();
    Future<int> last = promise->future();
    for (int i = 0; i < 200'000; ++i) {
      last = last.Then([](int x) { return x + 1; });
    }
    if (fulfil) promise->Set(0);
    promise.reset();
    EXPECT_EQ(last.Wait().value_or(-1), fulfil ? 200'000 : -1);
  }
}

TEST(FutureTest, CallbackAddedWhileItIsFinalisedRunsOnce) {
  for (int trial = 0; trial < 500; ++trial) {
    Promise<> promise;
    const Future<> future = promise.future();
    std::atomic<int> calls = 0;
    std::jthread setter([&] { promise.Set(); });
    const Future<> derived = future.Then([&] { ++calls; });
    ASSERT_OK(derived.Wait());
    setter.join();
    ASSERT_EQ(calls, 1);
  }
}

TEST(FutureTest, ExecutorRunsTheCallbackEvenOfAFinalFuture) {
  ThreadPool pool(1);
  const auto here = std::this_thread::get_id();
  EXPECT_THAT(
      Future<int>(0)
          .Then(pool, [&](int) { return std::this_thread::get_id() != here; })
          .Wait(),
      IsOkAndHolds(true));
}

TEST(JoinTest, FailFastDoesNotWaitButJoinAllDoes) {
  Promise<> slow;
  const std::vector<Future<>> futures = {
      slow.future(), Future<>(absl::AbortedError("second"))};
  EXPECT_THAT(JoinFailFast(futures).Wait(),
              FailsWith(StatusCode::kAborted, "second"));
  const Future<> all = JoinAll(futures);
  EXPECT_FALSE(all.IsReady());
  slow.Set(absl::AbortedError("first"));
  EXPECT_THAT(all.Wait(), FailsWith(StatusCode::kAborted, "first"));
  EXPECT_OK(JoinAll({}).Wait());
}

TEST(JoinTest, CollectKeepsTheOrderOfItsList) {
  Promise<int> first;
  const auto values = Collect<int>({first.future(), Future<int>(2)});
  first.Set(1);
  EXPECT_THAT(values.Wait(), IsOkAndHolds(ElementsAre(1, 2)));
}

TEST(ThreadPoolTest, BlockedTasksDoNotHoldUpTheNext) {
  // Each task waits for the last one to start, which it can do only if all four
  // run at once.
  constexpr int kTasks = 4;
  Promise<> last_started;
  const Future<> all_running = last_started.future();
  std::atomic<int> started = 0;
  std::atomic<int> saw_all_running = 0;
  ThreadPool pool(kTasks);
  for (int i = 0; i < kTasks; ++i) {
    pool.Execute([&] {
      if (++started == kTasks) last_started.Set();
      if (all_running.WaitFor(absl::Seconds(10))) ++saw_all_running;
    });
  }
  pool.Join();
  EXPECT_EQ(saw_all_running, kTasks);
}

TEST(ThreadPoolTest, TasksMayWaitForEachOtherWhileItIsDestroyed) {
  for (int trial = 0; trial < 200; ++trial) {
    Promise<> second_ran;
    const Future<> second = second_ran.future();
    bool in_time = false;
    {
      ThreadPool pool(2);
      pool.Execute([&] { in_time = second.WaitFor(absl::Seconds(10)); });
      pool.Execute([&] { second_ran.Set(); });
    }
    ASSERT_TRUE(in_time);
  }
}

TEST(ThreadPoolTest, OneThreadKeepsOrderAndSurvivesAnException) {
  std::vector<int> order;
  {
    ThreadPool pool(1);
    pool.Execute([] { throw std::runtime_error("dropped"); });
    for (int i = 0; i < 3; ++i) {
      pool.Execute([&order, i] { order.push_back(i); });
    }
  }
  EXPECT_THAT(order, ElementsAre(0, 1, 2));
}

TEST(StreamTest, CpuStreamRunsWorkAtOnce) {
  ASSERT_OK_AND_ASSIGN(const Stream stream, Device::Cpu().NewStream());
  int value = 0;
  EXPECT_TRUE(stream
                  .Enqueue([&value, owned = std::make_unique<int>(5)] {
                    value = *owned;
                  })
                  .IsReady());
  EXPECT_EQ(value, 5);
  EXPECT_THAT(stream.Enqueue([] { throw std::runtime_error("boom"); }).Wait(),
              FailsWith(StatusCode::kUnknown, "boom"));
}

TEST(StreamTest, HostStreamWaitsForAnotherWithoutBlockingTheHost) {
  const Device device = Device::HostStreams();
  const Stream first = device.default_stream();
  ASSERT_OK_AND_ASSIGN(const Stream second, device.NewStream());
  // Until `stall` is set, `first` is held up, and so is `second` behind it.
  Promise<> stall;
  std::vector<int> order;
  stall.future().WaitOn(first);
  first.Enqueue([&] { order.push_back(1); });
  first.Record().WaitOn(second);
  const Future<> last = second.Enqueue([&] { order.push_back(2); });
  EXPECT_FALSE(last.WaitFor(absl::Milliseconds(5)));
  stall.Set();
  EXPECT_OK(second.Synchronize());
  EXPECT_THAT(order, ElementsAre(1, 2));
  EXPECT_NE(device, Device::HostStreams());
}

TEST(StreamTest, SynchronizeReportsAnErrorOnceAndLaterWorkRuns) {
  const Stream stream = Device::HostStreams().default_stream();
  // Synchronize from inside the stream fails, which gives it an error to
  // report.
  stream.Enqueue([&] { return stream.Synchronize(); });
  EXPECT_OK(stream.Enqueue([] {}).Wait());
  EXPECT_THAT(stream.Synchronize(), FailsWith(StatusCode::kFailedPrecondition,
                                              "cannot wait for that stream"));
  EXPECT_OK(stream.Synchronize());
}

}  // namespace
}  // namespace tandem
