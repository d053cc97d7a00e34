#include "absl/flags/parse.h"
#include "gmock/gmock.h"
#include "tandem/tests/harness/ranks.h"

int main(int argc, char** argv) {
  tandem::test::RankProcesses::RunIfRank();
  ::testing::InitGoogleMock(&argc, argv);
  absl::ParseCommandLine(argc, argv);
  return RUN_ALL_TESTS();
}
