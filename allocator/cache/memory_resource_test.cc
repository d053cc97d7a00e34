// Tests MemoryResource, which adapts an allocator to std::pmr.

#include "tandem/allocator/memory_resource.h"

#include <memory_resource>
#include <vector>

#include "allocator/testing/helpers.h"
#include "tandem/allocator/caching_allocator.h"
#include "tandem/tests/harness/matchers.h"

namespace tandem::allocator {
namespace {

using absl::StatusCode;
using test::FailsWith;
using ::testing::HasSubstr;

TEST(MemoryResourceTest, ServesContainersAndAnyAlignment) {
  const CachingAllocator allocator = NewCpuAllocator({.limit_bytes = 4 * kMiB});
  ASSERT_OK_AND_ASSIGN(const auto resource, MemoryResource::Create(allocator));
  {
    std::pmr::vector<int> values(1000, 7, resource.get());
    // The 4000 bytes of the elements, and 64 of overhead.
    EXPECT_EQ(allocator.stats().live_bytes, 4064);
    void* aligned = resource->allocate(1, 8192);
    EXPECT_EQ(reinterpret_cast<uintptr_t>(aligned) % 8192, 0);
    resource->deallocate(aligned, 1, 8192);
    EXPECT_THAT([&] { values.resize(2 * kMiB); },
                ::testing::ThrowsMessage<std::bad_alloc>(
                    HasSubstr("4064 bytes are live")));
  }
  EXPECT_EQ(allocator.stats().live_bytes, 0);
  EXPECT_THAT(MemoryResource::Create(
                  CachingAllocator::Create(Device::HostStreams()).value()),
              FailsWith(StatusCode::kInvalidArgument, "not the CPU"));
}

}  // namespace
}  // namespace tandem::allocator
