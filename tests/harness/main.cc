#include "gmock/gmock.h"
#include "tandem/tests/harness/ranks.h"

int main(int argc, char** argv) {
  tandem::test::RankProcesses::RunIfRank();
  ::testing::InitGoogleMock(&argc, argv);
  return RUN_ALL_TESTS();
}
