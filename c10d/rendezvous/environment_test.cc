// Tests rendezvous in the environments that deployments give it: launchers'
// variables, the store's address, and older store servers. The ranks are
// threads, and the host names are those of fake_network.h.

#include <cstdlib>
#include <future>
#include <map>
#include <memory>
#include <string>
#include <utility>

#include "tandem/c10d/launch/placement.h"
#include "tandem/c10d/launcher_environment.h"
#include "tandem/c10d/net/connection/address.h"
#include "tandem/c10d/rendezvous/rendezvous.h"
#include "tandem/c10d/store/tcp_store.h"
#include "tandem/c10d/store/testing/fake_network.h"
#include "tandem/c10d/store/testing/old_server.h"
#include "tandem/c10d/store/testing/scoped_grace_period.h"
#include "tandem/core/os/socket.h"
#include "tandem/tests/harness/matchers.h"
#include "tandem/tests/harness/process/reserved_port.h"

namespace tandem::c10d {
namespace {

using absl::StatusCode;
using test::FailsWith;
using test::IsOkAndHolds;
using ::testing::FieldsAre;

using Variables = std::map<std::string, std::string>;

constexpr absl::Duration kTimeout = absl::Seconds(20);

// Lets no test in this program depend on how soon a server or a lookup answers.
const test::ScopedGracePeriod long_grace_period(absl::Minutes(1));

// Replaces the process's whole environment with `variables`.
void SetEnvironment(const Variables& variables) {
  clearenv();
  for (const auto& [name, value] : variables) {
    setenv(name.c_str(), value.c_str(), 1);
  }
}

absl::StatusOr<Placement> PlacementFrom(const Variables& variables) {
  SetEnvironment(variables);
  return PlacementFromEnvironment();
}

TEST(PlacementTest, FirstCompletePairWins) {
  const auto third_of_four = IsOkAndHolds(FieldsAre(2, 4));
  EXPECT_THAT(PlacementFrom({{"WORLD_SIZE", "8"},
                             {"SLURM_PROCID", "2"},
                             {"SLURM_STEP_NUM_TASKS", "4"}}),
              third_of_four);
  EXPECT_THAT(PlacementFrom({{"RANK", "0"},
                             {"OMPI_COMM_WORLD_RANK", "2"},
                             {"OMPI_COMM_WORLD_SIZE", "4"},
                             {"PMI_RANK", "0"},
                             {"PMI_SIZE", "1"}}),
              third_of_four);
  // A script's `export RANK=$UNSET` leaves an empty value.
  EXPECT_THAT(PlacementFrom({{"RANK", ""},
                             {"WORLD_SIZE", "4"},
                             {"PMI_RANK", " 2"},
                             {"PMI_SIZE", "4\r"}}),
              third_of_four);
}

TEST(PlacementTest, HalfAPairIsNamed) {
  EXPECT_THAT(PlacementFrom({{"WORLD_SIZE", "4"}, {"PMI_RANK", "1"}}),
              FailsWith(StatusCode::kInvalidArgument,
                        "RANK is not set and WORLD_SIZE is \"4\"; "
                        "PMI_RANK is \"1\" and PMI_SIZE is not set"));
  // Otherwise each process would go on to start a job of its own.
  EXPECT_TRUE(StartedByLauncher());
}

TEST(PlacementTest, StoreAddressIsNormalised) {
  SetEnvironment({{"MASTER_ADDR", " [::1]\r"},
                  {"MASTER_PORT", " 29500\r"},
                  {"TORCHELASTIC_USE_AGENT_STORE", "True\r"}});
  ASSERT_OK_AND_ASSIGN(const StoreAddress address,
                       StoreAddressFromEnvironment());
  EXPECT_EQ(address.host, "::1");
  EXPECT_EQ(address.port, 29500);
  EXPECT_TRUE(address.hosted_by_launcher);

  SetEnvironment({{"MASTER_ADDR", "localhost:29500"}});
  EXPECT_THAT(
      StoreAddressFromEnvironment(),
      FailsWith(StatusCode::kInvalidArgument, "MASTER_ADDR.*has a port"));
}

// Tests a group of one rank, which hosts the store on a reserved port.
class HostingTest : public ::testing::Test {
 protected:
  // Joins the group, with `variables` and the port as the environment.
  absl::StatusOr<std::shared_ptr<Rendezvous>> JoinWith(
      Variables variables, absl::Duration timeout = kTimeout) {
    variables["MASTER_PORT"] = std::to_string(port_.number());
    SetEnvironment(variables);
    return Rendezvous::Join({.placement = {0, 1}, .timeout = timeout});
  }

  const test::ReservedPort port_;
};

TEST_F(HostingTest, RankZeroWaitsForItsOwnName) {
  test::FailNextLookups(2);
  EXPECT_OK(JoinWith({{"MASTER_ADDR", "late.test"}}));
  EXPECT_THAT(JoinWith({{"MASTER_ADDR", "never.test"}}, absl::Milliseconds(50)),
              FailsWith(StatusCode::kDeadlineExceeded,
                        "MASTER_ADDR.*\"never.test\": Name or service not"));
}

TEST_F(HostingTest, ForeignAddressNeedsAnAddressToListenOn) {
  Variables variables = {{"MASTER_ADDR", test::kForeignAddress}};
  EXPECT_THAT(JoinWith(variables),
              FailsWith(StatusCode::kUnavailable,
                        "127.0.0.9.*set TANDEM_STORE_LISTEN_ADDRESS"));
  variables["TANDEM_STORE_LISTEN_ADDRESS"] = "127.0.0.1:1";
  EXPECT_THAT(JoinWith(variables),
              FailsWith(StatusCode::kInvalidArgument,
                        "TANDEM_STORE_LISTEN_ADDRESS.*has a port"));

  variables["TANDEM_STORE_LISTEN_ADDRESS"] = "127.0.0.1\r";
  ASSERT_OK_AND_ASSIGN(const auto group, JoinWith(variables));
  EXPECT_OK(TcpStore::Connect("127.0.0.1", port_.number()));
  EXPECT_THAT(
      ConnectTcp("127.0.0.2", port_.number(), Deadline::After(kTimeout)),
      FailsWith(StatusCode::kUnavailable, "refused"));
}

TEST_F(HostingTest, TwoNamesOfOneAddressShareAServer) {
  ASSERT_OK_AND_ASSIGN(const auto first,
                       JoinWith({{"MASTER_ADDR", "localhost"}}));
  EXPECT_OK(JoinWith({{"MASTER_ADDR", "127.0.0.1"}}));
}

TEST_F(HostingTest, AddressForPeersIsNormalised) {
  ASSERT_OK_AND_ASSIGN(const auto group,
                       JoinWith({{"MASTER_ADDR", "127.0.0.1"}}));
  EXPECT_THAT(net::ChooseAddress(*group, {.address = " localhost\r"}),
              IsOkAndHolds("127.0.0.1"));
  EXPECT_THAT(net::ChooseAddress(*group, {.address = "127.0.0.1:80"}),
              FailsWith(StatusCode::kInvalidArgument, "has a port"));
}

// Takes one of two ranks through the life of a group and of a subgroup.
absl::Status CreateSplitAndClose(int rank, std::shared_ptr<Store> store) {
  TANDEM_ASSIGN_OR_RETURN(const auto group,
                          Rendezvous::Join({.placement = {rank, 2},
                                            .timeout = kTimeout,
                                            .store = std::move(store)}));
  TANDEM_RETURN_IF_ERROR(group->Exchange("value").status());
  TANDEM_RETURN_IF_ERROR(group->PassFinalBarrier());
  TANDEM_ASSIGN_OR_RETURN(Rendezvous::Options options,
                          group->ForSubgroup({0, 1}, "subgroup"));
  TANDEM_ASSIGN_OR_RETURN(const auto subgroup,
                          Rendezvous::Join(std::move(options)));
  TANDEM_RETURN_IF_ERROR(subgroup->PassFinalBarrier());
  TANDEM_RETURN_IF_ERROR(group->CheckStore(kTimeout));
  TANDEM_RETURN_IF_ERROR(subgroup->Leave(absl::OkStatus(), absl::OkStatus));
  return group->Leave(absl::OkStatus(), absl::OkStatus);
}

TEST(OldStoreTest, GroupsNeedNoOpcodeAfterPingAndNoEmptyKeyList) {
  const test::OldServer server({.last_opcode = 13});
  auto other =
      std::async(std::launch::async, CreateSplitAndClose, 1, server.Connect());
  EXPECT_OK(CreateSplitAndClose(0, server.Connect()));
  EXPECT_OK(other.get());
  EXPECT_EQ(server.refusals(), 0);
  EXPECT_THAT(server.Connect()->NumKeys(), IsOkAndHolds(0));
}

TEST(OldStoreTest, RanksMeetEvenIfTheServerWakesNoWaiter) {
  const test::OldServer server({.wakes_waiters = false});
  const auto create = [&](int rank) -> absl::Status {
    TANDEM_ASSIGN_OR_RETURN(const auto group,
                            Rendezvous::Join({.placement = {rank, 2},
                                              .timeout = kTimeout,
                                              .store = server.Connect()}));
    return group->PassFinalBarrier();
  };
  auto other = std::async(std::launch::async, create, 1);
  EXPECT_OK(create(0));
  EXPECT_OK(other.get());
}

}  // namespace
}  // namespace tandem::c10d
