// Tests the allocator of the C ABI, and its rules for structs that can grow.

#include <cstdint>

#include "tandem/tests/capi/c_handles.h"
#include "tandem/tests/harness/matchers.h"

namespace tandem::test {
namespace {

TEST(CAllocatorTest, CachesCountsLimitsAndTrims) {
  const tandem_allocator_options options = {sizeof options, 8 << 20, 4096};
  Owned<tandem_allocator> allocator;
  ASSERT_OK(StatusOf(tandem_allocator_create(&options, Out(allocator))));
  Owned<tandem_block> block;
  EXPECT_THAT(
      StatusOf(tandem_allocate(allocator.get(), 9 << 20, nullptr, Out(block))),
      FailsWith(absl::StatusCode::kResourceExhausted, "8388608"));
  ASSERT_OK(
      StatusOf(tandem_allocate(allocator.get(), 1000, nullptr, Out(block))));
  EXPECT_EQ(reinterpret_cast<uintptr_t>(tandem_block_data(block.get())) % 4096,
            0);
  block.reset();
  tandem_memory_stats stats = {sizeof stats};
  ASSERT_OK(StatusOf(tandem_allocator_stats(allocator.get(), &stats)));
  EXPECT_EQ(stats.live_bytes, 0);
  EXPECT_EQ(stats.peak_live_bytes, 1000);
  EXPECT_GT(stats.reserved_bytes, 0);
  ASSERT_OK(StatusOf(tandem_allocator_trim(allocator.get())));
  ASSERT_OK(StatusOf(tandem_allocator_stats(allocator.get(), &stats)));
  EXPECT_EQ(stats.reserved_bytes, 0);
}

TEST(CStructTest, ALaterReleasesStructWorksUnlessItSetsANewField) {
  struct {
    tandem_allocator_options known;
    size_t added;
  } later = {{sizeof later}, 0};
  Owned<tandem_allocator> allocator;
  EXPECT_OK(StatusOf(tandem_allocator_create(&later.known, Out(allocator))));
  later.added = 1;
  EXPECT_THAT(StatusOf(tandem_allocator_create(&later.known, Out(allocator))),
              FailsWith(absl::StatusCode::kUnimplemented, "a later release"));
  EXPECT_EQ(allocator, nullptr);
  later.known.struct_size = 0;
  EXPECT_THAT(StatusOf(tandem_allocator_create(&later.known, Out(allocator))),
              FailsWith(absl::StatusCode::kInvalidArgument, "set struct_size"));
}

}  // namespace
}  // namespace tandem::test
