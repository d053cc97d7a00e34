// Tests how a process's cgroup limits are found, in fake trees of /proc and
// /sys that are laid out as hosts and container runtimes lay them out.

#include "tandem/core/os/cgroup.h"

#include <cstdint>

#include "gmock/gmock.h"
#include "tandem/c10d/member.h"
#include "tests/limits/fake_system.h"

namespace tandem::test {
namespace {

using ::testing::_;
using ::testing::FieldsAre;
using ::testing::IsEmpty;
using ::testing::Pair;
using ::testing::UnorderedElementsAre;

CgroupLimits LimitsIn(const std::map<std::string, std::string>& files) {
  return ReadCgroupLimits(FakeSystem(files).root());
}

TEST(CgroupTest, Version2HasTheLimitsOfEveryAncestor) {
  EXPECT_THAT(
      LimitsIn({
          {"/proc/self/cgroup", "0::/job/step/task:1"},
          {"/proc/self/mountinfo",
           "1 0 8:1 / / rw - ext4 /dev/sda1 rw\n"
           "2 1 0:2 / /my\\040cgroup rw shared:4 - cgroup2 cgroup2 rw"},
          {"/my cgroup/job/cpu.max", "200000 100000"},
          {"/my cgroup/job/memory.max", "1000"},
          {"/my cgroup/job/step/cpu.max", "max 100000"},
          {"/my cgroup/job/step/memory.max", "max"},
          {"/my cgroup/job/step/pids.max", "50"},
          {"/my cgroup/job/step/task:1/cpu.max", "175000 50000"},
          {"/my cgroup/job/step/task:1/memory.max", "2000"},
          {"/my cgroup/other/memory.max", "1"},
      }),
      FieldsAre(UnorderedElementsAre(Pair(_, 2), Pair(_, 3.5)), 1000, 50));
}

// Without a cgroup namespace, Docker mounts only the container's own cgroup,
// but /proc has its full path.
TEST(CgroupTest, Version1IsFoundBelowTheTopOfItsMount) {
  EXPECT_THAT(LimitsIn({
                  {"/proc/self/cgroup",
                   "3:cpuset:/\n2:cpu,cpuacct:/docker/a/b\n"
                   "1:memory:/docker/a\n0::/"},
                  {"/proc/self/mountinfo",
                   "2 1 0:2 /docker/a /cpu ro - cgroup cgroup rw,cpu,cpuacct\n"
                   "3 1 0:3 /docker/a /memory ro - cgroup cgroup rw,memory\n"
                   "4 1 0:4 / /unified ro - cgroup2 cgroup2 rw"},
                  {"/cpu/cpu.cfs_quota_us", "-1"},
                  {"/cpu/cpu.cfs_period_us", "100000"},
                  {"/cpu/b/cpu.cfs_quota_us", "150000"},
                  {"/cpu/b/cpu.cfs_period_us", "100000"},
                  {"/memory/memory.limit_in_bytes", "4096"},
                  {"/memory/b/memory.limit_in_bytes", "1"},
              }),
              FieldsAre(UnorderedElementsAre(Pair(_, 1.5)), 4096, SIZE_MAX));
}

TEST(CgroupTest, WhatIsMissingDamagedOrAnothersSetsNoLimit) {
  const auto none = FieldsAre(IsEmpty(), SIZE_MAX, SIZE_MAX);
  EXPECT_THAT(LimitsIn({}), none);
  EXPECT_THAT(LimitsIn({
                  {"/proc/self/cgroup", "nonsense\n0::/"},
                  {"/proc/self/mountinfo",
                   " - cgroup\n2 1 0:2 / /c rw - cgroup2 cgroup2 rw"},
                  {"/c/cpu.max", "100 0"},
                  {"/c/memory.max", ""},
              }),
              none);
  for (const std::string cgroup : {"0::/ab", "0::/../a", "0::/"}) {
    EXPECT_THAT(
        LimitsIn({
            {"/proc/self/cgroup", cgroup},
            {"/proc/self/mountinfo", "2 1 0:2 /a /c rw - cgroup2 cgroup2 rw"},
            {"/c/memory.max", "1"},
        }),
        none);
  }
}

// The members may use 64 cores. The first three are on one host, in a job with
// 6 cores, and the last has the same ids on another host.
TEST(CgroupTest, MembersDivideEachQuotaThatTheyShare) {
  std::vector<c10d::Member> members;
  for (const auto& [kernel, own_id, own_cores] :
       {std::tuple("a", 2, 4.0), {"a", 3, 3.0}, {"a", 3, 3.0}, {"b", 3, 3.0}}) {
    const c10d::Member member = {.host = "a host",
                                 .kernel_id = kernel,
                                 .core_mask = std::string(8, '\xFF'),
                                 .cpu_quotas = {{1, 6}, {own_id, own_cores}}};
    members.push_back(c10d::Member::Parse(member.Serialize()).value());
  }
  EXPECT_EQ(c10d::CoreShare(members, 0), 2);
  EXPECT_EQ(c10d::CoreShare(members, 1), 1.5);
  EXPECT_EQ(c10d::CoreShare(members, 3), 3);
}

}  // namespace
}  // namespace tandem::test
