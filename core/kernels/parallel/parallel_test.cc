// Tests the parallel loop. The target sets OMP_NUM_THREADS to 3.

#include "tandem/core/kernels/parallel.h"

#include <latch>
#include <stdexcept>
#include <thread>
#include <vector>

#include "tandem/tests/harness/matchers.h"

namespace tandem::kernels {
namespace {

using ::testing::Each;

// Returns how often a loop visits each index.
std::vector<int> CountVisits(int64_t count, int64_t grain) {
  std::vector<int> visits(count);
  ParallelFor(count, grain, [&](int64_t begin, int64_t end) {
    EXPECT_EQ(begin % grain, 0);
    for (int64_t i = begin; i < end; ++i) ++visits[i];
  });
  return visits;
}

TEST(ParallelForTest, VisitsEachIndexOnce) {
  for (const int64_t count : {0, 1, 2, 7, 64, 1001}) {
    for (const int64_t grain : {1, 3, 64}) {
      EXPECT_THAT(CountVisits(count, grain), Each(1))
          << count << " by " << grain;
    }
  }
}

TEST(ParallelForTest, UsesAllItsThreadsAndDoesNotNest) {
  ASSERT_EQ(ThreadCount(), 3);
  std::latch all_three(3);
  ParallelFor(3, 1, [&](int64_t, int64_t) {
    all_three.arrive_and_wait();
    EXPECT_EQ(ThreadCount(), 1);
    EXPECT_THAT(CountVisits(100, 1), Each(1));
  });
  EXPECT_EQ(ThreadCount(), 3);
}

TEST(ParallelForTest, ALimitHoldsForItsOwnThreadAndOnlyLowers) {
  std::thread([] {
    LimitThreads(1);
    LimitThreads(2);
    EXPECT_EQ(ThreadCount(), 1);
    ParallelFor(100, 1, [](int64_t begin, int64_t end) {
      EXPECT_EQ(end - begin, 100);
    });
  }).join();
  EXPECT_EQ(ThreadCount(), 3);
}

TEST(ParallelForTest, SeveralThreadsMayLoopAtOnce) {
  std::vector<std::jthread> threads(3);
  for (std::jthread& thread : threads) {
    thread = std::jthread([] {
      for (int i = 0; i < 300; ++i) EXPECT_THAT(CountVisits(20, 1), Each(1));
    });
  }
}

TEST(ParallelForTest, AWorkersExceptionOrErrorReachesTheCaller) {
  const auto throw_on_a_worker = [](const auto& loop) {
    std::latch both(2);
    const std::thread::id caller = std::this_thread::get_id();
    return loop(2, 1, [&](int64_t, int64_t) {
      both.arrive_and_wait();
      if (std::this_thread::get_id() != caller) {
        throw std::runtime_error("spilt");
      }
      return absl::OkStatus();
    });
  };
  EXPECT_THROW(throw_on_a_worker([](int count, int grain, auto body) {
                 ParallelFor(count, grain, [&](int64_t begin, int64_t end) {
                   body(begin, end).IgnoreError();
                 });
               }),
               std::runtime_error);
  EXPECT_THAT(throw_on_a_worker(TryParallelFor).ToString(),
              ::testing::HasSubstr("spilt"));
  EXPECT_THAT(CountVisits(100, 1), Each(1));
}

}  // namespace
}  // namespace tandem::kernels
