// Tests what a CachingAllocator does when memory runs short: the callback
// Options::on_pressure, and the errors from the limit and from the backing.

#include <memory>
#include <stdexcept>
#include <vector>

#include "allocator/testing/helpers.h"
#include "tandem/allocator/caching_allocator.h"
#include "tandem/core/os/memory.h"
#include "tandem/tests/harness/matchers.h"

namespace tandem::allocator {
namespace {

using absl::StatusCode;
using test::FailsWith;
using ::testing::ElementsAre;

// Models one device whose memory several allocators compete for: each commit is
// charged to `free_bytes`, which they share. It touches no memory.
class SharedBudgetBacking final : public PagedBacking {
 public:
  explicit SharedBudgetBacking(size_t& free_bytes) : free_bytes_(free_bytes) {}
  Layout layout() const override {
    return {addresses_.data(), addresses_.size(), kMiB};
  }
  absl::Status Commit(size_t /*offset*/, size_t bytes) override {
    if (bytes > free_bytes_) {
      return absl::ResourceExhaustedError("the device is full");
    }
    free_bytes_ -= bytes;
    return absl::OkStatus();
  }
  void Release(size_t /*offset*/, size_t bytes) override {
    free_bytes_ += bytes;
  }

 private:
  size_t& free_bytes_;
  const Mapping addresses_ = Mapping::Reserve(1024 * kMiB, kMiB).value();
};

TEST(PressureTest, TwoLibrariesShareOneDevice) {
  size_t free_bytes = 100 * kMiB;
  const CachingAllocator first = NewCpuAllocator(
      {.backing = std::make_shared<SharedBudgetBacking>(free_bytes)});
  std::vector<size_t> requests;
  const auto on_pressure = [&](size_t bytes) {
    requests.push_back(bytes);
    first.Trim();
  };
  const CachingAllocator second = NewCpuAllocator(
      {.backing = std::make_shared<SharedBudgetBacking>(free_bytes),
       .on_pressure = on_pressure});
  ASSERT_OK(first.Allocate(80 * kMiB));
  ASSERT_OK_AND_ASSIGN(const Storage held, second.Allocate(20 * kMiB));
  EXPECT_THAT(requests, ElementsAre());
  EXPECT_OK(second.Allocate(80 * kMiB));
  EXPECT_THAT(second.Allocate(81 * kMiB),
              FailsWith(StatusCode::kResourceExhausted, "the device is full"));
  EXPECT_THAT(requests, ElementsAre(80 * kMiB, 81 * kMiB));
}

TEST(PressureTest, CallbackMayFreeAllocateAndThrow) {
  const CachingAllocator* self = nullptr;
  Storage cached;
  int calls = 0;
  const auto on_pressure = [&](size_t bytes) {
    ++calls;
    // This request fails without calling the callback again.
    EXPECT_FALSE(self->Allocate(bytes).ok());
    if (cached.size() == 0) throw std::runtime_error("nothing to give");
    cached = Storage();
  };
  const CachingAllocator allocator =
      NewCpuAllocator({.limit_bytes = 2 * kMiB, .on_pressure = on_pressure});
  self = &allocator;
  cached = allocator.Allocate(2 * kMiB).value();
  ASSERT_OK_AND_ASSIGN(const Storage block, allocator.Allocate(2 * kMiB));
  EXPECT_THAT(allocator.Allocate(1),
              FailsWith(StatusCode::kResourceExhausted,
                        "pressure callback.*nothing to give"));
  EXPECT_EQ(calls, 2);
}

TEST(PressureTest, CallbackRunsAgainWhileItFreesSomething) {
  std::vector<Storage> cached;
  const CachingAllocator allocator =
      NewCpuAllocator({.limit_bytes = 8 * kMiB,
                       .on_pressure = [&](size_t) { cached.pop_back(); }});
  while (cached.size() < 4) {
    cached.push_back(allocator.Allocate(2 * kMiB).value());
  }
  EXPECT_OK(allocator.Allocate(6 * kMiB));
  EXPECT_EQ(cached.size(), 1);
}

TEST(PressureTest, LimitThatIsNoWholePageIsExplained) {
  EXPECT_THAT(NewCpuAllocator({.limit_bytes = kMiB}).Allocate(64),
              FailsWith(StatusCode::kResourceExhausted,
                        "run is 0 and the limit 1048576, which is 0 in whole "
                        "units of 2097152"));
}

TEST(PressureTest, BackingThatThrowsIsAnErrorAndServesOneAllocator) {
  class Throwing final : public SegmentBacking {
    absl::StatusOr<std::byte*> Allocate(size_t /*bytes*/) override {
      throw std::runtime_error("no more");
    }
    void Free(std::byte* /*data*/, size_t /*bytes*/) override {}
  };
  const Options options = {.backing = std::make_shared<Throwing>()};
  EXPECT_THAT(NewCpuAllocator(options).Allocate(64),
              FailsWith(StatusCode::kResourceExhausted, "no more"));
  EXPECT_THAT(CachingAllocator::Create(Device::Cpu(), options),
              FailsWith(StatusCode::kInvalidArgument, "another allocator"));
}

}  // namespace
}  // namespace tandem::allocator
