// Tests PageTable, which tracks the committed pages of a backing.

#include "tandem/allocator/address/page_table.h"

#include "tandem/tests/harness/matchers.h"

namespace tandem::allocator {
namespace {

using ::testing::ElementsAre;
using ::testing::FieldsAre;

TEST(PageTableTest, FindsTheRunsThatWouldChange) {
  PageTable pages(/*base=*/1000, /*page_size=*/16);
  pages.SetCommitted({1000, 80}, /*committed=*/true);
  EXPECT_THAT(pages.CommittedRunsWithin(1001, 1049),
              ElementsAre(FieldsAre(1016, 32)));
  pages.SetCommitted({1016, 32}, /*committed=*/false);
  EXPECT_EQ(pages.MissingBytes(1000, 1096), 48);
  EXPECT_EQ(pages.MissingBytes(1016, 1017), 16);
  EXPECT_THAT(pages.MissingRuns(1001, 1081),
              ElementsAre(FieldsAre(1016, 32), FieldsAre(1080, 16)));
}

}  // namespace
}  // namespace tandem::allocator
