// The main() of every test that uses the harness. The same executable serves as
// the test and, when the test starts it again, as each of its ranks.

#include "absl/flags/parse.h"
#include "gmock/gmock.h"
#include "tandem/tests/harness/ranks.h"

int main(int argc, char** argv) {
  tandem::test::internal::RunIfRank();  // In a rank, it does not return.
  ::testing::InitGoogleMock(&argc, argv);
  absl::ParseCommandLine(argc, argv);
  return RUN_ALL_TESTS();
}
