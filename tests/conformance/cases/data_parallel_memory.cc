// Conformance cases for the group's memory under data parallel: what goes into
// it, and when it is given back.

#include <sys/stat.h>

#include <filesystem>
#include <optional>
#include <system_error>
#include <thread>

#include "tandem/autograd/ddp/collectives.h"
#include "tandem/autograd/ddp/data_parallel.h"
#include "tandem/autograd/optimizers.h"
#include "tandem/autograd/testing/helpers.h"
#include "tandem/tests/conformance/suite.h"

namespace tandem::test {
namespace {

using autograd::ddp::DataParallel;
using ::testing::Each;
using ::testing::ElementsAre;

// The unit in which a pool takes memory, and that many bytes as float32.
constexpr size_t kPageBytes = 2 << 20;
constexpr int64_t kPageFloats = kPageBytes / sizeof(float);

// Returns the memory that the kernel has given to this process's shm pools.
size_t PoolFileBytes() {
  size_t bytes = 0;
  for (const auto& fd : std::filesystem::directory_iterator("/proc/self/fd")) {
    std::error_code ignored;
    struct stat file = {};
    if (std::filesystem::read_symlink(fd, ignored)
            .string()
            .starts_with("/memfd:tandem-pool") &&
        stat(fd.path().c_str(), &file) == 0) {
      bytes += file.st_blocks * 512;
    }
  }
  return bytes;
}

// Returns whether the pools hold at most `pages`. A device frees memory in the
// order of its streams, so there the call waits for that.
bool PoolShrinksTo(const Player& player, size_t pages) {
  const Deadline deadline = Deadline::After(
      player.device.is_cpu() ? absl::ZeroDuration() : kPatience);
  while (PoolFileBytes() > pages * kPageBytes) {
    if (deadline.Expired()) return false;
    std::this_thread::yield();
  }
  return true;
}

// Steps a model of four parameters, each with a bucket of one page, in an order
// that makes the reducer lay its buckets out anew. Then destroys the wrapper.
absl::Status LayOutAnewAndDestroy(const Player& player) {
  const auto zeros = [&] {
    return Tensor::Zeros({kPageFloats}, DType::kFloat32, player.allocator)
        .value();
  };
  Variables p(4);
  for (Variable& parameter : p) parameter = Variable::Parameter(zeros());
  const auto add_to_gradient = [&](int index) {
    return autograd::Backward({autograd::Output{
        p[index], Variable::Constant(zeros()) + (index + player.index())}});
  };
  TANDEM_ASSIGN_OR_RETURN(
      std::optional<DataParallel> parallel,
      DataParallel::Create(player.group, p, {.bucket_bytes = kPageBytes}));
  for (int index = 1; index < 4; ++index) {
    const auto no_sync = parallel->NoSync();
    TANDEM_RETURN_IF_ERROR(add_to_gradient(index));
  }
  TANDEM_RETURN_IF_ERROR(add_to_gradient(0));
  EXPECT_THAT(parallel->reducer().buckets()[0], ElementsAre(0));
  EXPECT_TRUE(PoolShrinksTo(player, 4)) << PoolFileBytes();
  if (player.device.is_cpu()) {
    // Each old bucket was freed before the next new one was allocated.
    EXPECT_LE(player.group.memory_stats().peak_reserved_bytes, 5 * kPageBytes);
  }

  // A gradient that the program holds keeps only its own bucket.
  std::optional<Tensor> held = p[2].grad();
  parallel.reset();
  EXPECT_TRUE(PoolShrinksTo(player, 1)) << PoolFileBytes();
  EXPECT_THAT(Values(*held->Slice(0, 0, 1)), ElementsAre(2.5));
  held.reset();
  EXPECT_TRUE(PoolShrinksTo(player, 0)) << PoolFileBytes();
  for (int index = 0; index < 4; ++index) {
    EXPECT_THAT(Values(*p[index].grad()->Slice(0, 0, 1)),
                ElementsAre(index + 0.5));
  }
  return absl::OkStatus();
}

TEST_P(BackendTest, BucketsThatAreNoLongerUsedAreGivenBack) {
  EXPECT_THAT(Play<LayOutAnewAndDestroy>(2), Each(IsOk()));
}

// Allocates and frees a block of the group's memory, and checks the counters
// before and after a trim.
absl::Status CountAndTrim(const Player& player) {
  const c10d::ProcessGroup& group = player.group;
  group.TrimMemory();
  const allocator::Stats before = group.memory_stats();
  const size_t counted = group.allocator() == Allocator() ? 0 : 2 * kPageBytes;
  TANDEM_ASSIGN_OR_RETURN(Storage block,
                          group.allocator().Allocate(2 * kPageBytes));
  EXPECT_EQ(group.memory_stats().live_bytes, before.live_bytes + counted);
  block = Storage();
  TANDEM_RETURN_IF_ERROR(
      group.allocator().device().default_stream().Synchronize());
  EXPECT_GE(group.memory_stats().reserved_bytes, counted);
  group.TrimMemory();
  EXPECT_EQ(group.memory_stats().reserved_bytes, before.reserved_bytes);
  EXPECT_EQ(PoolFileBytes(), 0U);
  return absl::OkStatus();
}

TEST_P(BackendTest, TheGroupsMemoryIsCountedAndCanBeTrimmed) {
  EXPECT_THAT(Play<CountAndTrim>(1), Each(IsOk()));
}

// Computes on a gradient in a bucket, and on a tensor from the group's
// allocator, and checks from which allocator each result comes.
absl::Status ComputeOnGroupMemory(const Player& player) {
  const auto allocator_of = [](const Variable& x) {
    EXPECT_OK(x.status());
    return x.value().storage().allocator();
  };
  TANDEM_ASSIGN_OR_RETURN(const Allocator ordinary,
                          allocator::CachingAllocator::Create(player.device));
  const Variable weight = Scalar(1, ordinary);
  TANDEM_ASSIGN_OR_RETURN(const DataParallel parallel,
                          DataParallel::Create(player.group, {weight}));
  TANDEM_RETURN_IF_ERROR(Backward(weight * 2));
  const Variable g = Variable::Constant(*weight.grad());
  EXPECT_EQ(allocator_of(g + g), ordinary);
  EXPECT_EQ(allocator_of(AllReduce(player.group, g)), ordinary);
  if (!player.device.is_cpu()) return absl::OkStatus();
  EXPECT_EQ(allocator_of(Sum(g * g)), ordinary);
  EXPECT_EQ(g.value().Clone()->storage().allocator(), ordinary);

  // The rest applies only if the group has a pool.
  if (PoolFileBytes() == 0) return absl::OkStatus();
  const Variable pooled = Scalar(1, player.group.allocator());
  TANDEM_RETURN_IF_ERROR(Backward(pooled * pooled));
  autograd::Sgd sgd({pooled}, {.learning_rate = 1, .momentum = 0.5});
  for (const Tensor& result :
       {(pooled * pooled).value(), *pooled.value().Clone(), *pooled.grad(),
        sgd.state().value()[0]}) {
    EXPECT_EQ(result.storage().allocator(), Allocator());
  }
  return absl::OkStatus();
}

TEST_P(BackendTest, ResultsDoNotInheritTheGroupsMemory) {
  EXPECT_THAT(Play<ComputeOnGroupMemory>(1), Each(IsOk()));
}

}  // namespace
}  // namespace tandem::test
