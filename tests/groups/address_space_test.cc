// Tests shm groups and allocators under a limit on the process's address space,
// as `ulimit -v` sets.

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <string>
#include <vector>

#include "tandem/allocator/backing/host_backing.h"
#include "tandem/allocator/caching_allocator.h"
#include "tandem/c10d/fault.h"
#include "tandem/tests/fork/child.h"
#include "tandem/tests/harness/matchers.h"
#include "tandem/tests/harness/ranks.h"

namespace tandem::test {
namespace {

using absl::StatusCode;
using allocator::CachingAllocator;
using c10d::ProcessGroup;
using ::testing::Each;
using ::testing::IsEmpty;

constexpr size_t kMiB = 1 << 20;

// Lets this process map only `bytes` more than it has mapped so far.
void LeaveAddresses(size_t bytes) {
  size_t pages_in_use = 0;
  std::ifstream("/proc/self/statm") >> pages_in_use;
  rlimit limit = {};
  getrlimit(RLIMIT_AS, &limit);
  limit.rlim_cur = pages_in_use * getpagesize() + bytes;
  EXPECT_EQ(setrlimit(RLIMIT_AS, &limit), 0);
}

// Sums ones over two ranks in the last 64 KiB of a new block of `bytes` from
// the group's pool, which the peer must therefore map.
absl::Status SumInPool(const ProcessGroup& group, size_t bytes) {
  constexpr int64_t kCount = 64 << 10;
  const auto end = static_cast<int64_t>(bytes);
  TANDEM_ASSIGN_OR_RETURN(
      const Tensor block,
      Tensor::Empty({end}, DType::kUInt8, group.allocator()));
  TANDEM_ASSIGN_OR_RETURN(const Tensor tail, block.Slice(0, end - kCount, end));
  auto* const values = tail.data<uint8_t>();
  std::fill_n(values, kCount, 1);
  TANDEM_RETURN_IF_ERROR(group.AllReduce(tail).Wait());
  EXPECT_EQ(std::count(values, values + kCount, 2), kCount);
  return absl::OkStatus();
}

absl::Status MakeManyGroups(const Rank& rank) {
  rlimit descriptors = {};
  getrlimit(RLIMIT_NOFILE, &descriptors);
  descriptors.rlim_cur = descriptors.rlim_max;
  setrlimit(RLIMIT_NOFILE, &descriptors);
  LeaveAddresses(size_t{64'000'000} << 10);
  std::vector<ProcessGroup> groups;
  for (int i = 0; i < 200; ++i) {
    TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group,
                            rank.Join({.name = std::to_string(i)}));
    groups.push_back(group);
  }
  TANDEM_RETURN_IF_ERROR(SumInPool(groups.front(), 8 * kMiB));
  return SumInPool(groups.back(), 8 * kMiB);
}

TEST(AddressSpaceTest, HundredsOfGroupsFitUnderAClustersLimit) {
  EXPECT_THAT(RunRanks(2, MakeManyGroups), Each(IsOk()));
}

// Runs under a `ulimit -d` that leaves 64 MiB. Shared memory does not count
// towards it, in a rank or in the unused part of a child's copy of the pool.
absl::Status WorkUnderADataLimit(const Rank& rank) {
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group, rank.Join());
  size_t data_pages = 0;
  std::ifstream statm("/proc/self/statm");
  for (int field = 0; field < 6; ++field) statm >> data_pages;
  const rlimit limit = {data_pages * getpagesize() + 64 * kMiB, RLIM_INFINITY};
  EXPECT_EQ(setrlimit(RLIMIT_DATA, &limit), 0);
  EXPECT_OK(SumInPool(group, 96 * kMiB));
  group.TrimMemory();
  EXPECT_OK(InChild([] { return Allocator().Allocate(16 * kMiB).status(); }));

  // A caching allocator must stop while the heap can still grow.
  TANDEM_ASSIGN_OR_RETURN(const Allocator cache,
                          allocator::CachingAllocator::Create(Device::Cpu()));
  std::vector<Storage> blocks;
  do {
    blocks.push_back(cache.Allocate(2 * kMiB).value_or(Storage()));
  } while (blocks.back().size() > 0);
  void* const spare = std::malloc(4 * kMiB);
  EXPECT_NE(spare, nullptr);
  std::free(spare);
  return absl::OkStatus();
}

TEST(AddressSpaceTest, ADataLimitBindsOnlyPrivateMemory) {
  EXPECT_THAT(RunRanks(2, WorkUnderADataLimit), Each(IsOk()));
}

// Uses a pool of more than an eighth of the addresses that are left, growing it
// in steps. The threads' stacks and heaps need most of the rest.
absl::Status GrowOnePool(const Rank& rank) {
  LeaveAddresses(1024 * kMiB);
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group, rank.Join());
  for (const size_t mebibytes : {1, 5, 130}) {
    TANDEM_RETURN_IF_ERROR(SumInPool(group, mebibytes * kMiB));
  }
  return absl::OkStatus();
}

TEST(AddressSpaceTest, OneGroupMayUseALargeShare) {
  EXPECT_THAT(RunRanks(2, GrowOnePool), Each(IsOk()));
}

// Leaves rank 0 too few addresses for a block of its own, and then for rank 1's
// block. Returns the status of the allreduce on that block.
absl::Status RunOutOfAddresses(const Rank& rank) {
  LeaveAddresses(4096 * kMiB);
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group, rank.Join());
  if (rank.index() == 0) {
    LeaveAddresses(24 * kMiB);
    EXPECT_THAT(group.allocator().Allocate(32 * kMiB).status(),
                FailsWith(StatusCode::kResourceExhausted, "ulimit -v"));
  }
  return SumInPool(group, (rank.index() == 0 ? 1 : 32) * kMiB);
}

TEST(AddressSpaceTest, AFailureToMapBlamesNoRank) {
  for (const absl::Status& status : RunRanks(2, RunOutOfAddresses)) {
    EXPECT_THAT(status, FailsWith(StatusCode::kResourceExhausted,
                                  "rank 0 .*cannot map .*ulimit -v"));
    EXPECT_THAT(c10d::RanksAtFault(status), IsEmpty());
  }
}

// Detaches a page of a pool, and checks that it stays private when it is
// reused.
absl::Status ReuseADetachedPage(const Rank& /*rank*/) {
  LeaveAddresses(512 * kMiB);
  TANDEM_ASSIGN_OR_RETURN(const auto pool,
                          allocator::SharedBacking::Create(1024 * kMiB));
  TANDEM_RETURN_IF_ERROR(pool->Commit(0, allocator::kHostPageSize));
  TANDEM_RETURN_IF_ERROR(pool->Detach(0, PageSize()));
  pool->Release(0, allocator::kHostPageSize);
  TANDEM_RETURN_IF_ERROR(pool->Commit(0, allocator::kHostPageSize));
  // Write to the file, as a peer that resumes would.
  const std::string ones(2 * PageSize(), '\1');
  EXPECT_EQ(pwrite(pool->fd(), ones.data(), ones.size(), 0), std::ssize(ones));
  EXPECT_EQ(pool->layout().base[0], std::byte{0});
  EXPECT_EQ(pool->layout().base[PageSize()], std::byte{1});
  return absl::OkStatus();
}

TEST(AddressSpaceTest, DetachedPagesAreNeverSharedAgain) {
  EXPECT_THAT(RunRanks(1, ReuseADetachedPage), Each(IsOk()));
}

// Makes many allocators, and has each in turn take most of the addresses.
absl::Status TakeTurnsWithTheAddresses(const Rank& /*rank*/) {
  LeaveAddresses(512 * kMiB);
  std::vector<CachingAllocator> allocators;
  for (int i = 0; i < 300; ++i) {
    TANDEM_ASSIGN_OR_RETURN(const CachingAllocator allocator,
                            CachingAllocator::Create(Device::Cpu()));
    allocators.push_back(allocator);
    TANDEM_RETURN_IF_ERROR(allocator.Allocate(300 * kMiB).status());
    allocator.Trim();
  }
  // Destroying an allocator gives its addresses back too.
  while (!allocators.empty()) {
    TANDEM_RETURN_IF_ERROR(allocators.back().Allocate(300 * kMiB).status());
    allocators.pop_back();
  }
  TANDEM_ASSIGN_OR_RETURN(
      const CachingAllocator checked,
      CachingAllocator::Create(Device::Cpu(), {.check_streams = true}));
  return checked.Allocate(kMiB).status();
}

TEST(AddressSpaceTest, AnAllocatorTakesAddressesOnlyForItsMemory) {
  EXPECT_THAT(RunRanks(1, TakeTurnsWithTheAddresses), Each(IsOk()));
}

}  // namespace
}  // namespace tandem::test
