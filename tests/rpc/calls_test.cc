// Tests RPC calls over local sockets and over TCP: the values that they carry,
// their errors, cancellation, nesting, and the loss of a worker.

#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <map>
#include <numeric>
#include <stdexcept>
#include <stop_token>
#include <string>
#include <thread>
#include <tuple>
#include <vector>

#include "tandem/allocator/caching_allocator.h"
#include "tandem/autograd/testing/helpers.h"
#include "tests/rpc/support/job.h"

namespace tandem::test {
namespace {

using absl::StatusCode;
using ::testing::ElementsAre;

enum class Colour : uint8_t { kRed, kBlue };

// A user's struct that can be sent because it lists its fields.
struct Point {
  static constexpr char kRpcName[] = "point";
  static auto Fields(auto& self) { return std::tie(self.x, self.label); }
  bool operator==(const Point&) const = default;

  double x = 0;
  std::string label;
};

// One value that exercises the codecs of scalars, strings and containers.
using Everything =
    std::tuple<bool, int8_t, uint64_t, float, Colour, std::string,
               std::vector<bool>, std::map<std::string, std::vector<Point>>,
               std::optional<std::pair<int, int>>>;

// Returns `count` consecutive integers, starting at `first`.
Tensor Iota(int64_t count, int64_t first = 0) {
  const Tensor tensor = Tensor::Empty({count}, DType::kInt64).value();
  std::iota(tensor.data<int64_t>(), tensor.data<int64_t>() + count, first);
  return tensor;
}

// Returns whether two contiguous CPU tensors have the same shape, dtype and
// bytes.
bool AreEqual(const Tensor& a, const Tensor& b) {
  return a.shape() == b.shape() && a.dtype() == b.dtype() &&
         std::equal(a.data<char>(), a.data<char>() + a.nbytes(),
                    b.data<char>());
}

// Registers the functions that CallsTest calls.
void RegisterBasics(Worker& worker) {
  const rpc::Client client = worker.agent();
  const Latches latches = worker.latches();
  worker.Register("pid", [] { return getpid(); });
  worker.Register("caller",
                  [](const rpc::Request& request) { return request.caller; });
  worker.Register("echo", [](const Everything& value) { return value; });
  worker.Register("echo tensor", [](const Tensor& tensor) { return tensor; });
  worker.Register("add", [](int a, int b) { return a + b; });
  worker.Register("iota", [](int64_t count) { return Iota(count); });
  worker.Register("throw", []() -> int { throw std::runtime_error("boom"); });
  worker.Register("refuse", [] { return absl::OutOfRangeError("not today"); });
  // Returns a future whose promise is destroyed without being set.
  worker.Register("drop", [] { return Promise<int>().future(); });
  worker.Register("shut down", [&worker] { return worker.agent().Shutdown(); });
  // Occupies a handler thread until the test opens "proceed".
  worker.Register("hold", [latches] {
    latches.Open("holding");
    return latches.Await("proceed");
  });
  // Opens "awaiting", and then "stopped" once the caller has given up.
  worker.Register("await stop", [latches](const rpc::Request& request) {
    Promise<> stopped;
    const Future<> future = stopped.future();
    const std::stop_callback on_stop(request.stop, [&] { stopped.Set(); });
    latches.Open("awaiting");
    if (future.WaitFor(kPatience)) latches.Open("stopped");
  });
  worker.Register("call back",
                  [client] { return client.Call(0, "await stop"); });
  // The last three functions pass a call from each worker to the next.
  // "descend" blocks on each nested call, "forward" returns its future, and
  // "relay" uses Notify.
  const int next = (client.rank() + 1) % client.size();
  worker.Register("descend", [client, next](int depth) -> absl::StatusOr<int> {
    if (depth == 0) return 0;
    TANDEM_ASSIGN_OR_RETURN(const int below, client.Call<int>(next, "descend", depth - 1).Wait());
    return below + 1;
  });
  worker.Register("forward", [client, next](int depth) {
    if (depth == 0) return Future<int>(0);
    return client.Call<int>(next, "forward", depth - 1).Then([](int below) {
      return below + 1;
    });
  });
  worker.Register("relay", [client, next, latches](int hops) {
    if (hops > 0) return client.Notify(next, "relay", hops - 1);
    latches.Open("arrived");
    return absl::OkStatus();
  });
}

// The parameter says whether the workers use TCP rather than local sockets.
class CallsTest : public ::testing::TestWithParam<bool> {
 protected:
  static Job Start(JobOptions options = {}) {
    options.always_use_tcp = GetParam();
    return StartJob<RegisterBasics>(options);
  }
};
INSTANTIATE_TEST_SUITE_P(, CallsTest, ::testing::Bool(), [](const auto& each) {
  return each.param ? "Tcp" : "Local";
});

TEST_P(CallsTest, ReachAWorkerByNameOrRank) {
  const Job job = Start();
  EXPECT_THAT(job->names(), ElementsAre("worker0", "worker1"));
  EXPECT_THAT(job->Call<int>("worker0", "pid").Wait(), IsOkAndHolds(getpid()));
  EXPECT_THAT(job->Call<int>("worker1", "pid").Wait(),
              IsOkAndHolds(::testing::Ne(getpid())));
  EXPECT_THAT(job->Call<int>(1, "caller").Wait(), IsOkAndHolds(0));
  const Everything value = {true,
                            -128,
                            UINT64_MAX,
                            0.5F,
                            Colour::kBlue,
                            std::string("a\0b", 3),
                            {true, false},
                            {{"p", {{1, "x"}, {2, ""}}}, {"", {}}},
                            std::pair(-1, 2)};
  for (const int to : {0, 1}) {
    EXPECT_TRUE(job->Call<Everything>(to, "echo", value).Wait().value() ==
                value);
  }
}

TEST_P(CallsTest, CarryTensorsOfAnyLayoutAndDevice) {
  const Job job = Start();
  const Allocator on_streams =
      allocator::CachingAllocator::Create(Device::HostStreams()).value();
  // The sizes lie on both sides of 32 KiB, from which a tensor travels as a
  // blob.
  for (const int64_t rows : {0, 1, 100, 2048, 300'000}) {
    const Tensor matrix = *Iota(2 * rows).Reshape({rows, 2});
    for (const Tensor& sent :
         {matrix, *matrix.Transpose(0, 1), *matrix.Slice(1, 1, 2),
          CopyOf(matrix, on_streams)}) {
      for (const int to : {0, 1}) {
        ASSERT_OK_AND_ASSIGN(const Tensor back,
                             job->Call<Tensor>(to, "echo tensor", sent).Wait());
        EXPECT_TRUE(AreEqual(back, CopyOf(sent, {}))) << sent.Describe();
      }
    }
  }
}

TEST_P(CallsTest, ArgumentsAreCopiedAndResultsOutliveTheirSender) {
  Tensor kept;
  {
    Job job = Start();
    const Tensor sent = Iota(100'000);
    const Future<Tensor> echo = job->Call<Tensor>(1, "echo tensor", sent);
    std::fill_n(sent.data<int64_t>(), sent.numel(), 0);
    kept = echo.Wait().value();
    ASSERT_OK(job->Call<Tensor>(1, "echo tensor", sent).Wait());
  }
  EXPECT_TRUE(AreEqual(kept, Iota(100'000)));
}

TEST_P(CallsTest, ManyThreadsCallAtOnce) {
  const Job job = Start({.size = 3});
  std::vector<std::jthread> threads;
  threads.reserve(4);
  for (int thread = 0; thread < 4; ++thread) {
    threads.emplace_back([&, thread] {
      std::vector<std::pair<Tensor, Future<Tensor>>> calls;
      for (int i = 0; i < 40; ++i) {
        const Tensor sent = Iota(i * i * 30, thread * 1000 + i);
        calls.emplace_back(sent, job->Call<Tensor>(i % 3, "echo tensor", sent));
      }
      for (const auto& [sent, echo] : calls) {
        EXPECT_TRUE(AreEqual(echo.Wait().value(), sent));
      }
    });
  }
}

TEST_P(CallsTest, AnErrorIsThatCallsAlone) {
  const Job job = Start({.max_message_bytes = 1 << 20});
  // This call stays in flight through all the failures, and must still succeed.
  const Future<> bystander = job->Call(1, "hold");
  EXPECT_THAT(
      job->Call(1, "nothing").Wait(),
      FailsWith(StatusCode::kNotFound, "nothing on worker1: no function"));
  EXPECT_THAT(
      job->Call("nobody", "pid").Wait(),
      FailsWith(StatusCode::kNotFound, "no worker is named \"nobody\""));
  EXPECT_THAT(job->Call(2, "pid").Wait(),
              FailsWith(StatusCode::kNotFound, "no rank 2"));
  EXPECT_THAT(
      job->Call<int>(1, "add", 1, "two").Wait(),
      FailsWith(StatusCode::kInvalidArgument,
                R"(\(integer, integer\) -> integer.*\(integer, string\))"));
  EXPECT_THAT(job->Call<double>(1, "add", 1, 2).Wait(),
              FailsWith(StatusCode::kInvalidArgument, "-> real"));
  EXPECT_THAT(
      job->Call<int>(1, "add", int64_t{1} << 40, 2).Wait(),
      FailsWith(StatusCode::kOutOfRange, "1099511627776 does not fit int32"));
  EXPECT_THAT(job->Call<uint8_t>(1, "add", -3, 2).Wait(),
              FailsWith(StatusCode::kOutOfRange, "-1 does not fit uint8"));
  EXPECT_THAT(job->Call<Tensor>(1, "echo tensor", Iota(1 << 17)).Wait(),
              FailsWith(StatusCode::kResourceExhausted, "request.*1048576"));
  EXPECT_THAT(job->Call<Tensor>(1, "iota", 1 << 17).Wait(),
              FailsWith(StatusCode::kResourceExhausted, "reply.*1048576"));
  EXPECT_THAT(job->Call<int>(1, "throw").Wait(),
              FailsWith(StatusCode::kUnknown, "throw on worker1.*boom"));
  EXPECT_THAT(job->Call(1, "refuse").Wait(),
              FailsWith(StatusCode::kOutOfRange, "not today"));
  EXPECT_THAT(job->Call<int>(1, "drop").Wait(),
              FailsWith(StatusCode::kCancelled, "dropped"));
  EXPECT_THAT(job->Call(1, "shut down").Wait(),
              FailsWith(StatusCode::kFailedPrecondition, "ShutdownNow"));
  EXPECT_THAT(job->Register("add", [] {}),
              FailsWith(StatusCode::kAlreadyExists, "\"add\""));
  job.Open("proceed");
  EXPECT_OK(bystander.Wait());
  EXPECT_THAT(job->Call<int>(1, "add", 1, 2).Wait(), IsOkAndHolds(3));
}

TEST_P(CallsTest, ACancelledCallStopsItsHandler) {
  const Job job = Start();
  std::stop_source source;
  const Future<> call =
      job->CallWith({.stop = source.get_token()}, 1, "await stop");
  ASSERT_OK(job.Await("awaiting"));
  source.request_stop();
  EXPECT_THAT(call.Wait(),
              FailsWith(StatusCode::kCancelled, "await stop on worker1"));
  EXPECT_OK(job.Await("stopped"));
}

TEST_P(CallsTest, ADeadlineNamesAStoppedWorkerWhichThenGoesOn) {
  Job job = Start();
  job.Stop(1);
  // The request is larger than the socket's buffer, so it is left half sent.
  const std::string text(8 << 20, 'x');
  EXPECT_THAT(
      job->CallWith({.timeout = absl::Milliseconds(50)}, 1, "nothing", text)
          .Wait(),
      FailsWith(StatusCode::kDeadlineExceeded,
                "on worker1: no reply came within 50ms"));
  job.Resume(1);
  EXPECT_THAT(job->Call<int>(1, "add", 1, 2).Wait(), IsOkAndHolds(3));
}

TEST_P(CallsTest, HandlersNestDeeperThanAPoolOfOne) {
  const Job job = Start({.threads = 1});
  EXPECT_THAT(job->Call<int>(1, "descend", 60).Wait(), IsOkAndHolds(60));
  EXPECT_THAT(job->Call<int>(1, "forward", 500).Wait(), IsOkAndHolds(500));
}

TEST_P(CallsTest, RepliesNeedNoHandlerThread) {
  const Job job = Start({.threads = 1});
  // Occupy this worker's only handler thread.
  const Future<> own = job->Call(0, "hold");
  ASSERT_OK(job.Await("holding"));
  const Future<int> queued = job->Call<int>(0, "add", 1, 1);
  EXPECT_THAT(
      job->Call<int>(1, "add", 1, 2).Then([](int sum) { return sum; }).Wait(),
      IsOkAndHolds(3));
  EXPECT_FALSE(queued.IsReady());
  job.Open("proceed");
  EXPECT_THAT(queued.Wait(), IsOkAndHolds(2));
}

TEST_P(CallsTest, ShutdownWaitsForCallsThatNoOneAwaits) {
  Job job = Start({.size = 3});
  ASSERT_OK(job->Notify(1, "relay", 500));
  const Future<int> call = job->Call<int>(2, "forward", 100);
  job.Shutdown();
  EXPECT_TRUE(job.IsOpen("arrived"));
  EXPECT_THAT(call.Wait(), IsOkAndHolds(100));
  EXPECT_THAT(job->Call<int>(1, "pid").Wait(),
              FailsWith(StatusCode::kFailedPrecondition, "has shut down"));
}

TEST_P(CallsTest, AKilledWorkerIsNamedAndTheRestGoOn) {
  Job job = Start({.size = 3});
  const Future<> pending = job->Call(2, "hold");
  ASSERT_OK(job.Await("holding"));
  job.Kill(2);
  // The calls are one that was pending, a new one, and one nested through
  // worker 1.
  for (const absl::Status& error :
       {pending.Wait(), job->Call(2, "hold").Wait(),
        job->Call<int>(1, "descend", 1).Wait().status()}) {
    EXPECT_THAT(error, FailsWith(StatusCode::kUnavailable,
                                 "worker2, rank 2 .*pid.* died"));
    EXPECT_THAT(c10d::RanksAtFault(error), ElementsAre(2));
  }
  EXPECT_THAT(job->Call<int>(1, "add", 1, 2).Wait(), IsOkAndHolds(3));
}

TEST_P(CallsTest, ACallersDeathStopsItsHandlers) {
  Job job = Start();
  const Future<> call = job->Call(1, "call back");
  ASSERT_OK(job.Await("awaiting"));
  job.Kill(1);
  EXPECT_OK(job.Await("stopped"));
}

// A recursive struct whose fields have non-empty defaults, which decoding must
// replace rather than add to.
struct Tree {
  static constexpr char kRpcName[] = "tree";
  static auto Fields(auto& self) {
    return std::tie(self.widths, self.limit, self.rates, self.branches);
  }
  bool operator==(const Tree&) const = default;

  std::vector<int> widths = {784, 10};
  std::optional<int> limit = 5;
  std::map<std::string, double> rates = {{"rate", 0.5}};
  std::vector<Tree> branches;
};

void RegisterTreeEcho(Worker& worker) {
  worker.Register("echo", [](Tree tree) { return tree; });
}

TEST(CodecTest, AStructMayHaveDefaultsAndContainItself) {
  const Tree tree = {{3}, std::nullopt, {{"rate", 2}}, {Tree(), {{}, 1, {}}}};
  EXPECT_TRUE(StartJob<RegisterTreeEcho>()
                  ->Call<Tree>(1, "echo", tree)
                  .Wait()
                  .value() == tree);
}

}  // namespace
}  // namespace tandem::test
