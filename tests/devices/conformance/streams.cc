// Device conformance cases for streams: host functions, events and waits,
// copies, and memory that is exchanged with other libraries, directly or
// through DLPack.

#include <memory>
#include <stdexcept>
#include <vector>

#include "tandem/core/dlpack.h"
#include "tandem/tests/devices/conformance/suite.h"

namespace tandem::test {
namespace {

using absl::StatusCode;
using ::testing::ElementsAre;

TEST_F(DeviceTest, HostFunctionsRunInStreamOrder) {
  std::vector<int> order;
  Stall stall(stream_);
  for (int i = 0; i < 3; ++i) {
    // The unique_ptr checks that a host function may be move-only.
    stream_.Enqueue([&, i = std::make_unique<int>(i)] { order.push_back(*i); });
  }
  const Future<> last = stream_.Enqueue([] {});
  EXPECT_FALSE(last.WaitFor(kMoment));
  stall.End();
  ASSERT_OK(stream_.Synchronize());
  EXPECT_TRUE(last.IsReady());
  EXPECT_THAT(order, ElementsAre(0, 1, 2));
}

TEST_F(DeviceTest, FailedHostFunctionIsReportedOnceAndLaterWorkRuns) {
  const Future<> thrown =
      stream_.Enqueue([] { throw std::runtime_error("broken"); });
  EXPECT_OK(stream_.Enqueue([] {}).Wait());
  EXPECT_OK(stream_.Record().Wait());
  EXPECT_THAT(thrown.Wait(), FailsWith(StatusCode::kUnknown, "broken"));
  EXPECT_THAT(stream_.Synchronize(), FailsWith(StatusCode::kUnknown, "broken"));
  EXPECT_OK(stream_.Synchronize());
}

TEST_F(DeviceTest, HostFunctionCannotWaitForItsOwnStream) {
  EXPECT_THAT(stream_.Enqueue([&] { return stream_.Synchronize(); }).Wait(),
              FailsWith(StatusCode::kFailedPrecondition, "Synchronize"));
}

TEST_F(DeviceTest, StalledStreamHoldsUpNoOther) {
  if (HasOneHardwareQueue()) GTEST_SKIP() << kNeedsSeveralQueues;
  const Stall stall(stream_);
  EXPECT_OK(other_.Enqueue([] {}).Wait());
}

TEST_F(DeviceTest, StreamWaitsForAnotherWithoutBlockingTheHost) {
  const Storage block = NewAllocator().Allocate(kMiB, stream_).value();
  block.RecordStream(other_);
  Stall stall(stream_);
  Fill(block, 1, stream_).WaitOn(other_);
  const Future<> second = Fill(block, 2, other_);
  EXPECT_FALSE(second.WaitFor(kMoment));
  stall.End();
  ASSERT_OK(stream_.Synchronize());
  EXPECT_THAT(ValuesIn(block, other_), ElementsAre(2));
}

TEST_F(DeviceTest, StreamGoesOnAfterAFutureThatFailed) {
  Promise<> promise;
  promise.future().WaitOn(stream_);
  const Event after = stream_.Record();
  EXPECT_FALSE(after.IsReady());
  promise.Set(absl::CancelledError("no"));
  EXPECT_OK(after.Wait());
}

TEST_F(DeviceTest, EventCompletesWithNoWaiterAndAfterItsStreamIsDropped) {
  Promise<> promise;
  Future<> called;
  {
    const Stream stream = device_.NewStream().value();
    promise.future().WaitOn(stream);
    called = stream.Record().Then([] {});
  }
  EXPECT_FALSE(called.WaitFor(kMoment));
  promise.Set();
  EXPECT_OK(called.Wait());
}

TEST_F(DeviceTest, CallbackMayWaitForLaterWorkOfItsStream) {
  Stall stall(stream_);
  const auto synchronize = [&] { return stream_.Synchronize(); };
  const Future<> after_event = stream_.Record().Then(synchronize);
  const Future<> after_function = stream_.Enqueue([] {}).Then(synchronize);
  stall.End();
  EXPECT_OK(after_event.Wait());
  EXPECT_OK(after_function.Wait());
}

TEST_F(DeviceTest, CopiesThroughPinnedMemoryDoNotBlockTheHost) {
  // The limit holds two blocks, so a third could only reuse one of them.
  const auto pinned = NewAllocator({.limit_bytes = 8 * kMiB,
                                    .memory = MemoryKind::kPinned,
                                    .reclaim_timeout = kMoment});
  const auto allocator = NewAllocator();
  const Tensor on_device =
      BytesOf(allocator.Allocate(3 * kMiB, stream_).value());
  const Tensor back = BytesOf(pinned.Allocate(3 * kMiB).value());
  Tensor source = BytesOf(pinned.Allocate(3 * kMiB).value());
  Fill(source.storage(), 7, Stream());

  Stall stall(stream_);
  on_device.CopyFrom(source, stream_);
  const Future<> copied = back.CopyFrom(on_device, stream_);
  // The copy has yet to read the source, so its memory must not be reused.
  source = Tensor();
  EXPECT_THAT(pinned.Allocate(3 * kMiB),
              FailsWith(StatusCode::kResourceExhausted, "3145728 pending"));
  EXPECT_FALSE(copied.IsReady());
  stall.End();
  ASSERT_OK(copied.Wait());
  EXPECT_THAT(ValuesIn(back.storage(), Stream()), ElementsAre(7));
}

TEST_F(DeviceTest, ZerosAreWrittenOnTheDevice) {
  const auto allocator = NewAllocator();
  const Stream stream = device_.default_stream();
  // Dirty the memory that Zeros is about to be given.
  Fill(allocator.Allocate(4000).value(), 9, stream);
  ASSERT_OK_AND_ASSIGN(const Tensor zeros,
                       Tensor::Zeros({1000}, DType::kFloat32, allocator));
  EXPECT_THAT(ValuesIn(zeros.storage(), stream), ElementsAre(0));
}

TEST_F(DeviceTest, ForeignMemoryIsReleasedOnlyAfterARecordedStreamPasses) {
  // This block stands for memory of another library, whose allocator knows
  // nothing of the second stream.
  const Storage theirs = NewAllocator().Allocate(4096, stream_).value();
  Promise<> released;
  Stall stall(other_);
  {
    const Storage wrapped = Storage::Wrap(
        theirs.data(), theirs.size(), [&] { released.Set(); }, stream_);
    BytesOf(wrapped).Slice(0, 100, 200)->RecordStream(other_);
  }
  EXPECT_FALSE(released.future().WaitFor(kMoment));
  stall.End();
  EXPECT_OK(released.future().Wait());
}

TEST_F(DeviceTest, StreamCanBeRecordedOnAnEmptyTensor) {
  const auto allocator = NewAllocator();
  const Stall stall(other_);
  Tensor().RecordStream(other_);
  Tensor::Empty({0, 3}, DType::kInt8, allocator)->RecordStream(other_);
  EXPECT_OK(allocator.Allocate(0, other_));
  EXPECT_EQ(allocator.stats().reserved_bytes, 0);
}

TEST_F(DeviceTest, DlpackOrdersAndRecordsTheConsumersStream) {
  const auto allocator = NewAllocator();
  Tensor tensor = BytesOf(allocator.Allocate(2 * kMiB, stream_).value());
  // First, the consumer's stream must wait for the producer's pending write.
  Stall producer(stream_);
  Fill(tensor.storage(), 5, stream_);
  ASSERT_OK_AND_ASSIGN(DLManagedTensor* const exported,
                       ToDlpack(tensor, other_));
  EXPECT_EQ(exported->dl_tensor.device.device_type,
            device_.has_host_memory() ? kDLCPU : kDLCUDA);
  EXPECT_FALSE(other_.Record().WaitFor(kMoment));
  producer.End();
  tensor = Tensor();
  const Storage theirs = Storage::Borrow(exported->dl_tensor.data, 2 * kMiB);
  EXPECT_THAT(ValuesIn(theirs, other_), ElementsAre(5));

  // Second, the block's next owner must wait for the consumer's pending write.
  Stall consumer(other_);
  Fill(theirs, 6, other_);
  exported->deleter(exported);
  const Storage next = allocator.Allocate(2 * kMiB, stream_).value();
  Fill(next, 7, stream_).WaitFor(kMoment);
  consumer.End();
  ASSERT_OK(other_.Synchronize());
  EXPECT_THAT(ValuesIn(next, stream_), ElementsAre(7));
}

TEST_F(DeviceTest, DlpackTensorComesBackOnItsDevice) {
  const Tensor tensor =
      Tensor::Zeros({2, 3}, DType::kFloat32, NewAllocator()).value();
  ASSERT_OK_AND_ASSIGN(DLManagedTensor* const exported,
                       ToDlpack(tensor, other_));
  if (!device_.has_host_memory()) {
    EXPECT_THAT(FromDlpack(exported),
                FailsWith(StatusCode::kInvalidArgument,
                          "on cuda:0, and the stream on cpu"));
  }
  ASSERT_OK_AND_ASSIGN(const Tensor back, FromDlpack(exported, other_));
  EXPECT_EQ(back.data(), tensor.data());
  EXPECT_THAT(ValuesIn(back.storage(), other_), ElementsAre(0));
}

TEST_F(DeviceTest, TensorsWithAnyStridesAreCopied) {
  const std::vector<int> values = {1, 2, 3, 4, 5, 6};
  const Tensor host =
      Tensor::Borrow(absl::MakeSpan(values)).Reshape({2, 3}).value();
  const Tensor matrix =
      Tensor::Empty({2, 3}, DType::kInt32, NewAllocator()).value();
  const Stream stream = device_.default_stream();
  matrix.CopyFrom(host, stream);
  const auto read = [&](const Tensor& view) {
    const Tensor copy = Tensor::Empty(view.shape(), view.dtype()).value();
    EXPECT_OK(copy.CopyFrom(view, stream).Wait());
    return std::vector(copy.data<int>(), copy.data<int>() + copy.numel());
  };
  EXPECT_THAT(read(*matrix.Transpose(0, 1)), ElementsAre(1, 4, 2, 5, 3, 6));
  EXPECT_THAT(read(*matrix.Slice(1, 1, 3)), ElementsAre(2, 3, 5, 6));
  EXPECT_THAT(
      read(*Tensor::View(matrix.storage(), {3}, {-2}, 16, DType::kInt32)),
      ElementsAre(5, 3, 1));
  matrix.Slice(1, 0, 1)->CopyFrom(*matrix.Slice(1, 2, 3), stream);
  EXPECT_THAT(read(matrix), ElementsAre(3, 2, 3, 6, 5, 6));
  EXPECT_THAT(matrix.CopyFrom(*host.Slice(0, 0, 1), stream).Wait(),
              FailsWith(StatusCode::kInvalidArgument, "cannot copy"));
}

}  // namespace
}  // namespace tandem::test
