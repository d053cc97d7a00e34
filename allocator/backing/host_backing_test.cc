// Tests the host memory that is shared between processes.

#include "tandem/allocator/backing/host_backing.h"

#include <algorithm>

#include "tandem/core/os/memory.h"
#include "tandem/tests/harness/matchers.h"

namespace tandem::allocator {
namespace {

using absl::StatusCode;
using test::FailsWith;

TEST(SharedBackingTest, AnotherMappingSeesItUntilPagesAreDetached) {
  ASSERT_OK_AND_ASSIGN(const auto backing, SharedBacking::Create(1));
  ASSERT_OK(backing->Commit(0, kHostPageSize));
  // A second mapping of the file stands in for another process.
  ASSERT_OK_AND_ASSIGN(const Mapping peer, Mapping::OfFile(backing->fd()));
  const std::byte* own = backing->layout().base;
  ASSERT_OK(backing->Detach(PageSize(), PageSize()));
  std::fill_n(peer.data(), 3 * PageSize(), std::byte{7});
  EXPECT_EQ(own[PageSize() - 1], std::byte{7});
  EXPECT_EQ(own[PageSize()], std::byte{0});
  EXPECT_EQ(own[2 * PageSize()], std::byte{7});
  backing->Release(0, kHostPageSize);
  EXPECT_EQ(peer.data()[0], std::byte{0});
}

// An importer reserves addresses for the size that the exporter reports, which
// may be any number.
TEST(MappingTest, RefusesASizeThatWouldWrapAround) {
  EXPECT_THAT(Mapping::Reserve(SIZE_MAX, PageSize()).status(),
              FailsWith(StatusCode::kResourceExhausted, "cannot reserve"));
}

}  // namespace
}  // namespace tandem::allocator
