// Tests how the hybrid backend divides a group by host.

#include "c10d/hybrid/topology/hosts.h"

#include <memory>
#include <string>
#include <vector>

#include "tandem/c10d/store/memory_store.h"
#include "tandem/tests/harness/matchers.h"

namespace tandem::c10d::hybrid {
namespace {

using ::testing::ElementsAre;
using ::testing::Field;

// Returns one member for each letter of `kernels`, which names its host.
std::vector<Member> MembersOn(std::string_view kernels) {
  std::vector<Member> members;
  for (const char kernel : kernels) {
    members.push_back({.rank = static_cast<int>(members.size()),
                       .kernel_id = std::string(1, kernel)});
  }
  return members;
}

TEST(HostsTest, AreNumberedInTheOrderOfTheirLowestRanks) {
  const Hosts hosts(MembersOn("cacbac"), /*rank=*/4);
  EXPECT_THAT(hosts.host_of, ElementsAre(0, 1, 0, 2, 1, 0));
  EXPECT_THAT(hosts.leaders, ElementsAre(0, 1, 3));
  EXPECT_THAT(hosts.local_ranks, ElementsAre(1, 4));
}

TEST(HostsTest, OneHostMayHaveAllRanksOrOnlyOne) {
  const Hosts together(MembersOn("aaa"), /*rank=*/2);
  EXPECT_THAT(together.leaders, ElementsAre(0));
  EXPECT_THAT(together.local_ranks, ElementsAre(0, 1, 2));
  const Hosts apart(MembersOn("abc"), /*rank=*/2);
  EXPECT_THAT(apart.leaders, ElementsAre(0, 1, 2));
  EXPECT_THAT(apart.local_ranks, ElementsAre(2));
}

TEST(HostsTest, NetworkNamespacesDivideAHostButNamesDoNot) {
  std::vector<Member> members = MembersOn("aaa");
  members[1].network_id = "container";
  members[2].host = "another name";
  EXPECT_THAT(Hosts(members, /*rank=*/0).host_of, ElementsAre(0, 1, 0));
}

// The context of one rank in a group of five, of which ranks 1, 3 and 4 share a
// host. In an exchange, each rank seems to give the value and then its number.
class FakeGroupContext final : public BackendContext {
 public:
  explicit FakeGroupContext(int rank) : rank_(rank) {}

  int rank() const override { return rank_; }
  int size() const override { return static_cast<int>(members_.size()); }
  absl::StatusOr<absl::Span<const Member>> members() override {
    return members_;
  }
  Deadline deadline() const override { return Deadline::Never(); }
  absl::StatusOr<std::vector<std::string>> Exchange(
      std::string_view value) override {
    if (value.empty()) return absl::UnavailableError("a rank gave up");
    std::vector<std::string> values;
    values.reserve(members_.size());
    for (const Member& member : members_) {
      values.push_back(std::string(value) + std::to_string(member.rank));
    }
    return values;
  }
  std::shared_ptr<Store> store() const override { return store_; }
  std::optional<std::string> store_host() const override { return "master"; }

  // Returns the context of the host of `rank`.
  HostContext HostOf(int rank) {
    return {*this, members_, Hosts(members_, rank)};
  }

 private:
  const int rank_;
  const std::vector<Member> members_ = MembersOn("ababb");
  const std::shared_ptr<Store> store_ = std::make_shared<MemoryStore>();
};

TEST(HostContextTest, CountsLocalRanksButKeepsTheirNumbersForErrors) {
  FakeGroupContext group(3);
  HostContext host = group.HostOf(3);
  EXPECT_EQ(host.rank(), 1);
  EXPECT_EQ(host.size(), 3);
  EXPECT_THAT(host.members().value(),
              ElementsAre(Field(&Member::rank, 1), Field(&Member::rank, 3),
                          Field(&Member::rank, 4)));
  EXPECT_EQ(host.store_host(), "master");
}

TEST(HostContextTest, AnExchangeGivesOnlyTheLocalValues) {
  FakeGroupContext group(3);
  HostContext host = group.HostOf(3);
  EXPECT_THAT(host.Exchange("v"),
              test::IsOkAndHolds(ElementsAre("v1", "v3", "v4")));
  EXPECT_THAT(host.Exchange(""),
              test::FailsWith(absl::StatusCode::kUnavailable, "gave up"));
}

TEST(HostContextTest, OnlyTheRanksOfOneHostShareKeys) {
  FakeGroupContext group(3);
  ASSERT_OK(group.HostOf(3).store()->Set("key", "value"));
  EXPECT_THAT(group.HostOf(1).store()->Check({"key"}),
              test::IsOkAndHolds(true));
  EXPECT_THAT(group.HostOf(2).store()->Check({"key"}),
              test::IsOkAndHolds(false));
}

}  // namespace
}  // namespace tandem::c10d::hybrid
