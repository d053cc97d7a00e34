// Tests allocating and freeing while a CUDA graph is captured.

#include <memory>
#include <optional>

#include "tests/devices/cuda/cuda_test.h"

namespace tandem::test {
namespace {

using absl::StatusCode;
using allocator::CachingAllocator;
using ::testing::ElementsAre;

// Provides `allocator_`, which takes the blocks that are requested on a
// capturing stream from the private pool `pool_`.
class GraphTest : public CudaTest {
 protected:
  GraphTest() { EXPECT_OK(allocator_.RouteCaptures(pool_)); }

  // Copies through a temporary block, as an operation with a workspace would.
  void CopyThroughTemporary(const Storage& to, const Storage& from,
                            const Stream& stream) const {
    const Tensor temporary =
        BytesOf(allocator_.Allocate(from.size(), stream).value());
    temporary.CopyFrom(BytesOf(from), stream);
    BytesOf(to).CopyFrom(temporary, stream);
  }

  // Returns a block of 2 MiB, with a fill of `value` queued on `stream_`.
  Storage Filled(uint8_t value) const {
    Storage block = allocator_.Allocate(2 * kMiB, stream_).value();
    Fill(block, value, stream_);
    return block;
  }

  const CachingAllocator allocator_ = NewAllocator();
  const CachingAllocator pool_ = NewAllocator({.for_graphs = true});
};

TEST_F(GraphTest, BlockThatAHostFunctionDropsDrawsNoStreamIntoACapture) {
  Storage block = Filled(1);
  ASSERT_OK(stream_.Synchronize());
  const Graph graph(stream_, [&] {
    ASSERT_OK(other_.Enqueue([&] { block = Storage(); }).Wait());
    ASSERT_TRUE(Eventually([&] { return allocator_.stats().live_bytes == 0; }));
    EXPECT_OK(allocator_.Allocate(2 * kMiB, other_));
    EXPECT_FALSE(other_.IsCapturing());
  });
}

TEST_F(GraphTest, ReplaysNeverMeetOrdinaryBlocks) {
  const Storage input = Filled(1);
  const Storage output = Filled(0);
  const Graph graph(stream_, [&] {
    for (int i = 0; i < 10; ++i) CopyThroughTemporary(output, input, stream_);
  });
  EXPECT_EQ(pool_.stats().live_bytes, 0);
  ASSERT_OK(stream_.Synchronize());
  pool_.Trim();
  EXPECT_EQ(pool_.stats().reserved_bytes, 2 * kMiB);

  const Storage ordinary_block = Filled(9);
  for (const uint8_t value : {2, 3}) {
    Fill(input, value, stream_);
    graph.Launch();
    EXPECT_THAT(ValuesIn(output, stream_), ElementsAre(value));
    EXPECT_THAT(ValuesIn(ordinary_block, stream_), ElementsAre(9));
  }
}

TEST_F(GraphTest, GraphsShareAPoolOnAnyStream) {
  const Storage input = Filled(1);
  const Storage middle = Filled(0);
  const Storage output = Filled(0);
  const Graph first(stream_,
                    [&] { CopyThroughTemporary(middle, input, stream_); });
  const Graph second(other_,
                     [&] { CopyThroughTemporary(output, middle, other_); });
  const Graph third(other_,
                    [&] { CopyThroughTemporary(input, output, other_); });
  EXPECT_EQ(pool_.stats().reserved_bytes, 2 * kMiB);
  first.Launch();
  stream_.Record().WaitOn(other_);
  second.Launch();
  EXPECT_THAT(ValuesIn(output, other_), ElementsAre(1));
}

TEST_F(GraphTest, BlockMovesBetweenBranchesByAnEdge) {
  const Storage one = Filled(1);
  const Storage two = Filled(2);
  const Storage copy_of_one = Filled(0);
  const Storage copy_of_two = Filled(0);
  const Graph graph(stream_, [&] {
    stream_.Record().WaitOn(other_);
    // `other_` has joined the capture. It reuses a block that `stream_` frees,
    // so the graph needs an edge between the two branches.
    Storage temporary = allocator_.Allocate(2 * kMiB, stream_).value();
    const void* const first_address = temporary.data();
    BytesOf(temporary).CopyFrom(BytesOf(one), stream_);
    BytesOf(copy_of_one).CopyFrom(BytesOf(temporary), stream_);
    temporary = Storage();
    const Storage reused = allocator_.Allocate(2 * kMiB, other_).value();
    EXPECT_EQ(reused.data(), first_address);
    BytesOf(reused).CopyFrom(BytesOf(two), other_);
    other_.Record().WaitOn(stream_);
    BytesOf(copy_of_two).CopyFrom(BytesOf(reused), stream_);
  });
  graph.Launch();
  EXPECT_THAT(ValuesIn(copy_of_one, stream_), ElementsAre(1));
  EXPECT_THAT(ValuesIn(copy_of_two, stream_), ElementsAre(2));
}

TEST_F(GraphTest, OtherStreamsGoOnDuringACapture) {
  const Storage output = Filled(0);
  const Graph graph(stream_, [&] {
    Fill(output, 1, stream_);
    const Storage block = allocator_.Allocate(8 * kMiB, other_).value();
    EXPECT_OK(Fill(block, 2, other_).Then([] {}).Wait());
    allocator_.Trim();
  });
  graph.Launch();
  EXPECT_THAT(ValuesIn(output, stream_), ElementsAre(1));
}

TEST_F(GraphTest, OrdinaryBlockFreedDuringACaptureIsWithheldUntilItEnds) {
  WarmUp(allocator_, {2 * kMiB, 2 * kMiB}, stream_);
  Stall stall(stream_);
  std::optional<Storage> block = Filled(1);
  const void* const address = block->data();
  Storage allocated_during_capture;
  const Graph graph(stream_, [&] {
    block.reset();
    allocated_during_capture = allocator_.Allocate(2 * kMiB, other_).value();
    EXPECT_NE(allocated_during_capture.data(), address);
    EXPECT_FALSE(other_.IsCapturing());
    stall.End();  // Instantiating the graph may allocate.
  });
  EXPECT_TRUE(Eventually([&] {
    return allocator_.Allocate(2 * kMiB, other_)->data() == address;
  }));
}

TEST_F(GraphTest, BlockFreedJustBeforeACaptureServesAnotherStream) {
  const void* const address = allocator_.Allocate(2 * kMiB, stream_)->data();
  const Graph graph(stream_, [&] {
    EXPECT_EQ(allocator_.Allocate(2 * kMiB, other_)->data(), address);
    EXPECT_FALSE(other_.IsCapturing());
  });
}

// The capture begins through a handle from before the free, so Tandem has had
// no chance to record the free's event.
TEST_F(GraphTest, BlockWhoseEventIsNotRecordedIsWithheldDuringACapture) {
  CUstream_st* const origin = cuda::NativeStream(stream_);
  const void* const address = Filled(1).data();
  ASSERT_CU(cuStreamBeginCapture, origin, CU_STREAM_CAPTURE_MODE_GLOBAL);
  const Storage held = allocator_.Allocate(2 * kMiB, other_).value();
  EXPECT_NE(held.data(), address);
  EXPECT_FALSE(other_.IsCapturing());
  CUgraph graph = nullptr;
  ASSERT_CU(cuStreamEndCapture, origin, &graph);
  EXPECT_CU(cuGraphDestroy, graph);
  EXPECT_TRUE(Eventually([&] {
    return allocator_.Allocate(2 * kMiB, other_)->data() == address;
  }));
}

TEST_F(GraphTest, LegacyStreamGetsNoBlockThatItCannotWaitFor) {
  CUstream own = nullptr;
  ASSERT_CU(cuStreamCreate, &own, CU_STREAM_DEFAULT);
  const Stream blocking = cuda::WrapStream(device_, own).value();
  CUstream_st* const origin = cuda::NativeStream(stream_);
  const void* const address = Filled(1).data();
  // The legacy stream can wait for nothing during a blocking stream's capture,
  // and the block's own stream can record nothing during its own.
  const Graph graph(blocking, [&] {
    ASSERT_CU(cuStreamBeginCapture, origin, CU_STREAM_CAPTURE_MODE_RELAXED);
    EXPECT_NE(allocator_.Allocate(2 * kMiB)->data(), address);
    CUgraph inner = nullptr;
    ASSERT_CU(cuStreamEndCapture, origin, &inner);
    EXPECT_CU(cuGraphDestroy, inner);
  });
}

TEST_F(GraphTest, BlockOfTheLegacyStreamIsFreedDuringABlockingCapture) {
  CUstream own = nullptr;
  ASSERT_CU(cuStreamCreate, &own, CU_STREAM_DEFAULT);
  const Stream blocking = cuda::WrapStream(device_, own).value();
  std::optional<Storage> block = allocator_.Allocate(64).value();
  const Graph graph(blocking, [&] { block.reset(); });
  graph.Launch();
  EXPECT_OK(blocking.Synchronize());
}

TEST_F(GraphTest, WhatCannotBeCapturedIsRefusedAndSparesTheCapture) {
  const CachingAllocator unrouted = NewAllocator();
  const Storage output = Filled(0);
  Future<> filled;
  const Graph graph(stream_, [&] {
    filled = Fill(output, 1, stream_);
    EXPECT_FALSE(filled.IsReady());
    EXPECT_THAT(unrouted.Allocate(64, stream_),
                FailsWith(StatusCode::kFailedPrecondition, "private pool"));
    EXPECT_THAT(stream_.Enqueue([] {}).Wait(),
                FailsWith(StatusCode::kFailedPrecondition, "capturing"));
    EXPECT_THAT(stream_.Synchronize(),
                FailsWith(StatusCode::kFailedPrecondition, "capturing"));
  });
  EXPECT_OK(filled.Wait());
  EXPECT_THAT(pool_.Allocate(64, stream_),
              FailsWith(StatusCode::kFailedPrecondition, "not capturing"));
  EXPECT_THAT(allocator_.RouteCaptures(unrouted),
              FailsWith(StatusCode::kInvalidArgument, "for_graphs"));
  EXPECT_THAT(CachingAllocator::Create(Device::Cpu(), {.for_graphs = true}),
              FailsWith(StatusCode::kInvalidArgument, "GPU"));
  graph.Launch();
  EXPECT_THAT(ValuesIn(output, stream_), ElementsAre(1));
}

}  // namespace
}  // namespace tandem::test
