// A randomised device conformance case for the caching allocator. Several
// threads allocate, fill, read and free blocks on several streams, while a
// model of the live blocks checks that none overlap, none is reused too early,
// and the statistics account for every byte.

#include <algorithm>
#include <array>
#include <iterator>
#include <map>
#include <random>
#include <thread>
#include <vector>

#include "absl/time/clock.h"
#include "tandem/core/threading/mutex.h"
#include "tandem/tests/devices/conformance/suite.h"

namespace tandem::test {
namespace {

using allocator::CachingAllocator;

constexpr int kThreads = 3;
constexpr int kStreams = 4;
constexpr int kSteps = 600;
constexpr size_t kMaxLiveBlocks = 6;  // For each thread.
// The allocator's limit. The live blocks always fit, even when fragmented.
constexpr size_t kLimit = 96 * kMiB;
// How many bytes of a block are read back before it is freed.
constexpr size_t kSampleBytes = 64;

// The model: the address ranges of the blocks that have a handle. Thread-safe.
class LiveRanges {
 public:
  // Records a new block, and expects it to overlap no other.
  void Add(const Storage& block) {
    const auto* begin = static_cast<const char*>(block.data());
    const MutexLock lock(mutex_);
    const auto next = ends_.lower_bound(begin);
    EXPECT_TRUE(next == ends_.end() || next->first >= begin + block.size());
    EXPECT_TRUE(next == ends_.begin() || std::prev(next)->second <= begin);
    ends_[begin] = begin + block.size();
  }

  void Remove(const Storage& block) {
    const MutexLock lock(mutex_);
    ends_.erase(static_cast<const char*>(block.data()));
  }

  size_t live_bytes() {
    const MutexLock lock(mutex_);
    size_t bytes = 0;
    for (const auto& [begin, end] : ends_) bytes += end - begin;
    return bytes;
  }

 private:
  Mutex mutex_;
  // Maps the start of each live block to its end.
  std::map<const char*, const char*> ends_;
};

// What all the workers share.
struct SharedState {
  CachingAllocator allocator;
  std::vector<Stream> streams;
  LiveRanges live_ranges;
  // Runs the sleeps with which workers hold up streams.
  ThreadPool delays{1};
};

// One thread's random use of the allocator. It fills each new block with a
// random byte, its mark, and before freeing it copies a sample from it on any
// stream. The host never waits for that copy, so if the block is reused too
// soon, the sample shows another block's mark.
class Worker {
 public:
  // `samples` is pinned host memory with room for one sample for each step.
  Worker(SharedState& shared, Storage samples, int seed)
      : shared_(shared), samples_(std::move(samples)), random_(seed) {}

  // Makes kSteps random steps.
  void Run() {
    for (int step = 0; step < kSteps; ++step) {
      const unsigned choice = random_() % 100;
      if (choice < 1) {
        shared_.allocator.Trim();
      } else if (choice < 10) {
        DelayAStream();
      } else if (live_.empty() ||
                 (choice < 60 && live_.size() < kMaxLiveBlocks)) {
        Allocate();
      } else {
        SampleAndFree();
      }
    }
  }

  // Expects each sample to hold its block's mark. The streams must be idle.
  void ExpectRightSamples() const {
    const auto* samples = static_cast<const uint8_t*>(samples_.data());
    for (size_t i = 0; i < marks_.size(); ++i) {
      const uint8_t* sample = samples + i * kSampleBytes;
      ASSERT_EQ(std::count(sample, sample + kSampleBytes, marks_[i]),
                kSampleBytes)
          << "sample " << i;
    }
  }

 private:
  struct MarkedBlock {
    Storage block;
    uint8_t mark;
    Future<> filled;
  };

  const Stream& AnyStream() { return shared_.streams[random_() % kStreams]; }

  // Holds up a random stream for 500 microseconds, so the host runs ahead of
  // it.
  void DelayAStream() {
    Future<>()
        .Then(shared_.delays, [] { absl::SleepFor(absl::Microseconds(500)); })
        .WaitOn(AnyStream());
  }

  // Allocates a block of up to about 2 MiB on a random stream, and marks it.
  void Allocate() {
    const size_t bytes =
        kSampleBytes + random_() % (size_t{1} << (8 + random_() % 14));
    const Stream& stream = AnyStream();
    ASSERT_OK_AND_ASSIGN(const Storage block,
                         shared_.allocator.Allocate(bytes, stream));
    EXPECT_EQ(reinterpret_cast<uintptr_t>(block.data()) % 64, 0);
    shared_.live_ranges.Add(block);
    const auto mark = static_cast<uint8_t>(1 + random_() % 255);
    live_.push_back({block, mark, Fill(block, mark, stream)});
  }

  // Queues a copy of part of a random live block on a random stream, and frees
  // the block at once.
  void SampleAndFree() {
    std::swap(live_[random_() % live_.size()], live_.back());
    const auto& [block, mark, filled] = live_.back();
    const Stream& reader = AnyStream();
    filled.WaitOn(reader);
    block.RecordStream(reader);
    const size_t offset = random_() % (block.size() - kSampleBytes + 1);
    reader.Copy(
        static_cast<char*>(samples_.data()) + marks_.size() * kSampleBytes,
        static_cast<char*>(block.data()) + offset, kSampleBytes);
    marks_.push_back(mark);
    shared_.live_ranges.Remove(block);
    live_.pop_back();
  }

  SharedState& shared_;
  const Storage samples_;
  std::mt19937 random_;
  std::vector<MarkedBlock> live_;
  std::vector<uint8_t> marks_;  // What each sample must hold.
};

TEST_P(MemoryKindTest, RandomUseHasNoOverlapEarlyReuseOrLostByte) {
  SharedState shared = {NewAllocator({.limit_bytes = kLimit})};
  for (int i = 0; i < kStreams; ++i) {
    shared.streams.push_back(device_.NewStream().value());
  }
  const CachingAllocator pinned =
      DeviceTest::NewAllocator({.memory = MemoryKind::kPinned});
  std::vector<Worker> workers;
  workers.reserve(kThreads);
  // --gtest_shuffle with --gtest_repeat tries other seeds.
  const int seed = ::testing::GTEST_FLAG(shuffle)
                       ? ::testing::UnitTest::GetInstance()->random_seed()
                       : 0;
  {
    std::array<std::jthread, kThreads> threads;
    for (int i = 0; i < kThreads; ++i) {
      workers.emplace_back(shared,
                           pinned.Allocate(kSteps * kSampleBytes).value(),
                           seed * kThreads + i);
      threads[i] = std::jthread(&Worker::Run, &workers.back());
    }
  }
  for (const Stream& stream : shared.streams) ASSERT_OK(stream.Synchronize());
  for (const Worker& worker : workers) worker.ExpectRightSamples();
  EXPECT_EQ(shared.allocator.stats().live_bytes,
            shared.live_ranges.live_bytes());

  // With every block freed, all the memory must be usable as a single block.
  workers.clear();
  EXPECT_OK(shared.allocator.Allocate(kLimit, stream_));
  ASSERT_OK(stream_.Synchronize());
  shared.allocator.Trim();
  EXPECT_EQ(shared.allocator.stats().live_bytes, 0);
  EXPECT_EQ(shared.allocator.stats().reserved_bytes, 0);
  EXPECT_EQ(shared.allocator.stats().peak_reserved_bytes, kLimit);
}

}  // namespace
}  // namespace tandem::test
