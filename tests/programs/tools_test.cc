// Tests the collective benchmark and the store server by running them as a user
// would.

#include <csignal>
#include <string>

#include "tandem/c10d/store/tcp_store.h"
#include "tandem/tests/harness/matchers.h"
#include "tandem/tests/harness/process/command.h"
#include "tandem/tests/harness/process/reserved_port.h"

namespace tandem::test {
namespace {

using ::testing::ContainsRegex;
using ::testing::FieldsAre;
using ::testing::HasSubstr;

TEST(CollectiveBenchTest, ChecksAndTimesEachOperation) {
  const auto bench = [](const std::string& name, const std::string& backend,
                        const std::string& size) {
    return Command({"tools/collective_bench/collective_bench",
                    "--collective=" + name, "--backend=" + backend,
                    "--sizes=" + size, "--samples=2"})
        .Finish();
  };
  // Matches success, with a heading for `backend` and a row of timings.
  const auto table = [](const std::string& backend) {
    return FieldsAre(0, ContainsRegex("on 2 ranks over " + backend +
                                      "\n.*\n +[0-9]+ +[0-9]+\\.[0-9]+ "));
  };
  for (const char* name :
       {"allreduce", "broadcast", "reduce", "allgather", "gather", "scatter",
        "reducescatter", "alltoall", "barrier", "send"}) {
    EXPECT_THAT(bench(name, "", "8"), table("shm"));
  }
  EXPECT_THAT(bench("alltoall", "gloo", "65536"), table("gloo"));
  EXPECT_THAT(bench("scan", "", "8"),
              FieldsAre(1, HasSubstr("there is no \"scan\"")));
}

TEST(CollectiveBenchTest, ProbeOverwritesNoFile) {
  EXPECT_THAT(Command({"tools/collective_bench/collective_bench",
                       "--probe=tools/launch/launch"})
                  .Finish(),
              FieldsAre(1, HasSubstr("would be overwritten")));
}

TEST(StoreServerTest, ServesUntilItIsToldToStop) {
  constexpr char kServer[] = "tools/store_server/store_server";
  const ReservedPort port;
  const std::string flag = "--port=" + std::to_string(port.number());
  Command server({kServer, flag});
  ASSERT_TRUE(server.ReadUntil("serving a store at 127.0.0.1:"));
  EXPECT_THAT(c10d::TcpStore::Connect("127.0.0.1", port.number())
                  .value()
                  ->Add("key", 2),
              IsOkAndHolds(2));
  EXPECT_THAT(Command({kServer, flag}).Finish(),
              FieldsAre(1, HasSubstr("port is taken")));
  server.process().Signal(SIGTERM);
  EXPECT_EQ(server.Finish().code, 0);
}

}  // namespace
}  // namespace tandem::test
