// Tests that a GPU's stream never waits for work that is not yet queued on the
// GPU, unless only the program's own code completes that work. A stream that
// did would deadlock with any call that waits for the whole GPU.

#include <functional>
#include <optional>
#include <vector>

#include "absl/time/clock.h"
#include "tandem/autograd/engine/engine.h"
#include "tests/devices/cuda/cuda_test.h"

namespace tandem::test {
namespace {

namespace engine = autograd::engine;

// Provides `stream_` with a block, and a host stream.
class QueuedWorkTest : public CudaTest {
 protected:
  const Storage block_ = NewAllocator().Allocate(64, stream_).value();
  const Stream host_ = Device::HostStreams().default_stream();
};

TEST_F(QueuedWorkTest,
       ResultOfACallbackThatCallsTheDriverIsWaitedForOnTheHost) {
  // The callback waits for the whole GPU, and so for any wait that is queued.
  const auto free_memory = [memory = DriverMemory()] {
    absl::SleepFor(kMoment);  // Lets a wrong WaitOn queue its wait first.
    memory.Free();
  };
  ThreadPool thread(1);
  Stall stall(stream_);
  const Future<> filled = Fill(block_, 1, stream_);
  filled.WaitOn(host_);
  const Future<> freed =
      JoinFailFast({JoinAll({host_.Record()})}).Then(thread, free_memory);
  stall.End();
  freed.WaitOn(other_);
  EXPECT_TRUE(freed.IsReady());
}

TEST_F(QueuedWorkTest, CallbackThatReturnsAFutureIsWaitedForAsThatIs) {
  // Here it returns the library's work, so the stream must not wait for a flag.
  ThreadPool thread(1);
  const Future<> outer = Future<>().Then([&] {
    return stream_.Record().Then(thread, [] { absl::SleepFor(kMoment); });
  });
  outer.WaitOn(other_);
  EXPECT_TRUE(outer.IsReady());

  // Here it returns the program's own promise, so the host must not block.
  const Event passed = stream_.Record();
  ASSERT_OK(passed.Wait());
  Promise<> promise;
  passed.Then([&] { return promise.future(); }).WaitOn(other_);
}

TEST_F(QueuedWorkTest, HostStreamThatOnceWaitedForAGpuDoesNotBlockTheHost) {
  Stall on_gpu(stream_);
  stream_.Record().WaitOn(host_);
  on_gpu.End();
  ASSERT_OK(host_.Synchronize());
  const Stall on_host(host_);
  host_.Record().WaitOn(stream_);
  EXPECT_FALSE(stream_.Record().WaitFor(kMoment));
}

TEST_F(QueuedWorkTest, JoinWaitsForTheProgramsOwnPromiseLast) {
  ThreadPool thread(1);
  Promise<> promise;
  const Future<> queued_late = stream_.Record().Then(thread, [&] {
    absl::SleepFor(kMoment);  // Lets a wrong WaitOn queue its wait first.
    EXPECT_TRUE(other_.Record().WaitFor(absl::Seconds(2)));
  });
  JoinAll({promise.future(), queued_late}).WaitOn(other_);
}

TEST_F(QueuedWorkTest, JoinsAndHostFunctionsDoNotBlockTheHost) {
  Stall stall(stream_);
  Promise<> promise;
  Future<> all = JoinAll({promise.future(), stream_.Enqueue([] {})});
  // Too deep for recursion, and with too many paths to follow each.
  for (int i = 0; i < 100'000; ++i) all = JoinAll({all, all});
  all.WaitOn(other_);
  const Event after = other_.Record();
  promise.Set();
  EXPECT_FALSE(after.WaitFor(kMoment));
  stall.End();
  EXPECT_OK(after.Wait());
  EXPECT_OK(all.Wait());
}

TEST_F(QueuedWorkTest, BlockThatAHostStreamUsesIsWithheldFromAGpu) {
  const Allocator allocator = NewAllocator();
  const Stall stall(host_);
  Storage block = allocator.Allocate(2 * kMiB, stream_).value();
  const void* const address = block.data();
  block.RecordStream(host_);
  block = {};
  EXPECT_NE(allocator.Allocate(2 * kMiB, stream_)->data(), address);
  EXPECT_TRUE(stream_.Record().WaitFor(absl::Seconds(10)));
}

// A gradient with no value.
class Token final : public engine::Gradient {
  absl::StatusOr<Ref<Gradient>> Plus(Ref<Gradient> other,
                                     const Stream& /*stream*/) override {
    return other;
  }
};

// A node that runs `body` and passes its gradient on.
class Relay final : public engine::Node {
 public:
  Relay(engine::Edges edges, const Stream& stream, std::function<void()> body)
      : Node(std::move(edges), 1, stream), body_(std::move(body)) {}

  std::string_view name() const override { return "Relay"; }

 private:
  absl::Status Apply(engine::Step& step) override {
    body_();
    for (auto& operand : step.operands()) operand = step.results()[0];
    return absl::OkStatus();
  }

  const std::function<void()> body_;
};

TEST_F(QueuedWorkTest, BackwardPassLeavesNoGpuWaitingForAHostStream) {
  // The GPU's stream is the consumer of the host stream's gradient, and then
  // only the caller's stream.
  for (const Stream& leaf_stream : {stream_, host_}) {
    std::optional<Stall> stall;
    Promise<> stalled;
    const auto leaf = MakeRef<Relay>(engine::Edges(), leaf_stream, [] {});
    const auto root = MakeRef<Relay>(engine::Edges{{leaf}}, host_, [&] {
      stall.emplace(host_);
      stalled.Set();
    });
    const auto pass =
        engine::Pass::Create({{{root}, MakeRef<Token>()}}, {.stream = stream_});
    const auto ended = pass.value()->Start();
    ASSERT_OK(stalled.future().Wait());
    EXPECT_FALSE(ended.WaitFor(kMoment));
    EXPECT_TRUE(stream_.Record().WaitFor(absl::Seconds(2)));
    stall->End();
    EXPECT_OK(ended.Wait());
  }
}

}  // namespace
}  // namespace tandem::test
