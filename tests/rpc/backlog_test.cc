// Tests the bounds on what an agent holds for its peers: the backlog of
// requests, the replies that a caller has not read, and handlers' threads.

#include <atomic>
#include <memory>
#include <stop_token>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "tests/rpc/support/job.h"

namespace tandem::test {
namespace {

using absl::StatusCode;

constexpr size_t kBacklogBytes = size_t{1} << 20;

// Returns a tensor that travels as a blob, and of which 16 fill a backlog.
Tensor SixteenthOfBacklog() {
  return Tensor::Zeros({kBacklogBytes / 16}, DType::kUInt8).value();
}

// What holds up the handlers of one worker until its function "open" is called.
struct Gate {
  Promise<> promise;
  const Future<> opened = promise.future();
  std::atomic<bool> is_open = false;
  std::atomic<int> num_counted = 0;  // Runs of "count" and "large reply".
};

void RegisterGatedHandlers(Worker& worker) {
  const rpc::Client client = worker.agent();
  const auto gate = std::make_shared<Gate>();
  const auto open = [gate] {
    gate->is_open = true;
    gate->is_open.notify_all();
    gate->promise.Set();
  };
  worker.Register("open", open, {.is_urgent = true});
  worker.Register("open in turn", open);
  worker.Register("nothing", [] {}, {.is_urgent = true});

  // The three ways in which a request can stay unfinished.
  const auto wait = [gate](const Tensor&) { return gate->opened.Wait(); };
  worker.Register("block",
                  [gate](const Tensor&) { gate->is_open.wait(false); });
  worker.Register("wait", wait);
  worker.Register("wait urgently", wait, {.is_urgent = true});
  worker.Register("defer", [gate](const Tensor&) { return gate->opened; });

  worker.Register("count", [gate] { ++gate->num_counted; });
  worker.Register("counted", [gate] { return gate->num_counted.load(); });
  worker.Register("large reply", [gate] {
    ++gate->num_counted;
    return SixteenthOfBacklog();
  });
  worker.Register("call back", [client] { return client.Call(0, "nothing"); },
                  {.is_urgent = true});

  // Asks worker 0 for `count` large replies, and opens "asked" once that worker
  // has all the requests.
  worker.Register("ask", [client, latches = worker.latches()](int count) {
    std::vector<Future<Tensor>> replies;
    replies.reserve(count);
    for (int i = 0; i < count; ++i) {
      replies.push_back(client.Call<Tensor>(0, "large reply"));
    }
    Worker::Require(client.Call(0, "nothing").Wait());
    latches.Open("asked");
    return Collect(std::move(replies)).Wait().status();
  });

  // Both functions pass `load` to and fro between two workers, `depth` times.
  // "bounce" waits for its nested call. "bounce later" makes that call from a
  // callback, and returns its future.
  const int other = 1 - client.rank();
  worker.Register("bounce", [=](int depth, const Tensor& load) {
    if (depth == 0) return absl::OkStatus();
    return client.Call(other, "bounce", depth - 1, load).Wait();
  });
  worker.Register("bounce later", [=](int depth, const Tensor& load) {
    if (depth == 0) return Future<>();
    return client.Call(other, "nothing").Then([=] {
      return client.Call(other, "bounce later", depth - 1, load);
    });
  });
}

// Sends `load` to `function` on worker `to` until a request would have to wait,
// and returns how many were sent. Gives up after 2000.
int FillBacklog(const Job& job, int to, const char* function,
                const Tensor& load = SixteenthOfBacklog()) {
  int sent = 0;
  while (sent < 2000 &&
         job->NotifyWith({absl::ZeroDuration()}, to, function, load).ok()) {
    ++sent;
  }
  return sent;
}

absl::Status OpenGate(const Job& job, int worker) {
  return job->CallWith({.is_urgent = true}, worker, "open").Wait();
}

// The parameter says whether the workers use TCP rather than local sockets.
class BacklogTest : public ::testing::TestWithParam<bool> {
 protected:
  static Job Start() {
    return StartJob<RegisterGatedHandlers>(
        {.threads = 1,
         .always_use_tcp = GetParam(),
         .max_backlog_bytes = kBacklogBytes});
  }
};
INSTANTIATE_TEST_SUITE_P(, BacklogTest, ::testing::Bool(),
                         [](const auto& each) {
                           return each.param ? "Tcp" : "Local";
                         });

TEST_P(BacklogTest, IsBoundedHoweverHandlersAreHeldUp) {
  for (const char* function : {"block", "wait", "wait urgently", "defer"}) {
    const Job job = Start();
    for (const int to : {0, 1}) {
      EXPECT_EQ(FillBacklog(job, to, function), 16) << function;
      EXPECT_OK(OpenGate(job, to));
    }
  }
}

TEST_P(BacklogTest, CountsTinyRequestsAndHoldsSixteenHugeOnes) {
  const Job job = Start();
  const Tensor tiny = Tensor::Zeros({1}, DType::kUInt8).value();
  const Tensor huge = Tensor::Zeros({kBacklogBytes}, DType::kUInt8).value();
  EXPECT_THAT(FillBacklog(job, 1, "block", tiny),
              ::testing::AllOf(::testing::Gt(900), ::testing::Le(1024)));
  EXPECT_OK(OpenGate(job, 1));
  EXPECT_EQ(FillBacklog(job, 0, "block", huge), 16);
  EXPECT_OK(OpenGate(job, 0));
}

TEST_P(BacklogTest, SendersWaitAndEveryCallSucceeds) {
  const Job job = Start();
  EXPECT_EQ(FillBacklog(job, 1, "block"), 16);
  std::vector<std::jthread> senders;
  senders.reserve(3);
  for (int sender = 0; sender < 3; ++sender) {
    senders.emplace_back([&] {
      std::vector<Future<>> calls;
      calls.reserve(200);
      for (int i = 0; i < 200; ++i) {
        calls.push_back(job->Call(1, "block", SixteenthOfBacklog()));
      }
      EXPECT_OK(JoinAll(calls).Wait());
    });
  }
  EXPECT_OK(OpenGate(job, 1));
}

TEST_P(BacklogTest, AWaitEndsByTimeoutCancellationOrDeath) {
  Job job = Start();
  EXPECT_EQ(FillBacklog(job, 1, "block"), 16);
  std::stop_source source;
  absl::Status cancelled;
  absl::Status lost;
  std::thread to_cancel([&] {
    cancelled = job->CallWith({.stop = source.get_token()}, 1, "count").Wait();
  });
  std::thread to_lose([&] { lost = job->Notify(1, "count"); });
  EXPECT_THAT(job->CallWith({absl::Milliseconds(20)}, 1, "count").Wait(),
              FailsWith(StatusCode::kDeadlineExceeded,
                        "count on worker1: .*max_backlog_bytes is 1048576"));
  source.request_stop();
  to_cancel.join();
  EXPECT_THAT(cancelled, FailsWith(StatusCode::kCancelled, "was cancelled"));
  job.Kill(1);
  to_lose.join();
  EXPECT_THAT(lost, FailsWith(StatusCode::kUnavailable, "worker1.* died"));
}

TEST_P(BacklogTest, CallsThatTimedOutStillCount) {
  const Job job = Start();
  ASSERT_OK(job->Notify(1, "block", SixteenthOfBacklog()));
  for (int i = 0; i < 10; ++i) {
    job->CallWith({absl::ZeroDuration()}, 1, "block", SixteenthOfBacklog())
        .Wait()
        .IgnoreError();
  }
  EXPECT_EQ(FillBacklog(job, 1, "block"), 5);
  EXPECT_OK(OpenGate(job, 1));
}

TEST_P(BacklogTest, RepliesAndUrgentCallsDoNotWait) {
  const Job job = Start();
  EXPECT_EQ(FillBacklog(job, 1, "block"), 16);
  EXPECT_OK(job->CallWith({.is_urgent = true}, 1, "call back").Wait());
  EXPECT_OK(OpenGate(job, 1));
}

TEST_P(BacklogTest, NestedCallsDoNotWaitForTheCallsThatMadeThem) {
  const Job job = Start();
  for (const char* function : {"bounce", "bounce later"}) {
    std::vector<Future<>> calls;
    calls.reserve(40);
    for (int i = 0; i < 40; ++i) {
      calls.push_back(job->Call(1, function, 6, SixteenthOfBacklog()));
    }
    EXPECT_OK(JoinAll(calls).Wait()) << function;
  }
}

TEST_P(BacklogTest, ACallerThatDoesNotReadGetsFewReplies) {
  Job job = Start();
  // Hold up this worker's only handler thread until the caller is stopped.
  ASSERT_OK(job->Notify(0, "block", SixteenthOfBacklog()));
  const Future<> asked = job->Call(1, "ask", 100);
  EXPECT_OK(job.Await("asked"));
  job.Stop(1);
  EXPECT_OK(OpenGate(job, 0));
  // This call is queued behind all of the caller's.
  EXPECT_THAT(job->Call<int>(0, "counted").Wait(), IsOkAndHolds(16));
  job.Resume(1);
  EXPECT_OK(asked.Wait());
}

TEST(HandlerThreadsTest, ACallFailsWhileAllOfThemWait) {
  // Each kind of handler is released by the other kind, which still has
  // threads.
  for (const auto& [function, opener] :
       {std::pair("wait", "open"),
        std::pair("wait urgently", "open in turn")}) {
    const Job job = StartJob<RegisterGatedHandlers>({.max_handler_threads = 4});
    for (int i = 0; i < 4; ++i) ASSERT_OK(job->Notify(1, function, Tensor()));
    EXPECT_THAT(job->Call(1, function, Tensor()).Wait(),
                FailsWith(StatusCode::kResourceExhausted,
                          "on worker1: .*waiting.*max_handler_threads is 4"));
    EXPECT_OK(job->Call(1, opener).Wait());
  }
}

TEST(HandlerThreadsTest, ARequestThatCannotBeAnsweredIsKept) {
  const Job job =
      StartJob<RegisterGatedHandlers>({.threads = 1, .max_handler_threads = 1});
  ASSERT_OK(job->Notify(1, "wait", Tensor()));
  ASSERT_OK(job->Notify(1, "count"));
  EXPECT_THAT(job->Call(1, "count").Wait(),
              FailsWith(StatusCode::kResourceExhausted, "threads"));
  ASSERT_OK(OpenGate(job, 1));
  // Calls are refused until the waiting handler has woken.
  absl::StatusOr<int> counted;
  do {
    counted = job->Call<int>(1, "counted").Wait();
  } while (absl::IsResourceExhausted(counted.status()));
  EXPECT_THAT(counted, IsOkAndHolds(1));
}

}  // namespace
}  // namespace tandem::test
