// Tests recording a Trace, and its CSV format.

#include "tandem/allocator/trace.h"

#include "allocator/testing/helpers.h"
#include "tandem/allocator/caching_allocator.h"
#include "tandem/tests/harness/matchers.h"

namespace tandem::allocator {
namespace {

using ::testing::ElementsAre;

TEST(TraceTest, StartsWithTheLiveBlocksAndStopsWhenFull) {
  const CachingAllocator allocator = NewCpuAllocator();
  // Block 1 is freed before recording starts, so it is not in the trace.
  ASSERT_OK(allocator.Allocate(1));
  Storage early = allocator.Allocate(100).value();
  allocator.StartTrace(/*max_events=*/4);
  const Storage empty = allocator.Allocate(0).value();
  early = Storage();
  // The allocation is the fourth event, and its free is dropped.
  ASSERT_OK(allocator.Allocate(7));
  const Trace trace = allocator.StopTrace();
  EXPECT_EQ(trace.ToCsv(),
            "Incomplete: the last 1 events were dropped\n"
            "op,id,bytes,stream\nalloc,2,100,0\nalloc,3,0,0\nfree,2,0,0\nalloc,"
            "4,7,0\n");
  EXPECT_EQ(trace.dropped_events, 1);
  EXPECT_THAT(allocator.StopTrace().events, ElementsAre());
}

}  // namespace
}  // namespace tandem::allocator
