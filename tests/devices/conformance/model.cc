// Random use from several threads and streams, checked against a model.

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
constexpr size_t kLimit = 96 * kMiB;  // They always fit, with room to scatter.
constexpr size_t kSampleBytes = 64;

// The blocks that have a handle.
class Model {
 public:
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
  std::map<const char*, const char*> ends_;
};

struct World {
  CachingAllocator allocator;
  std::vector<Stream> streams;
  Model model;
  ThreadPool delays{1};
};

// Fills each block with a mark, and later samples it from any stream. The host
// never waits, so a block that is reused too soon shows another's mark.
class Worker {
 public:
  Worker(World& world, Storage samples, int seed)
      : world_(world), samples_(std::move(samples)), random_(seed) {}

  void Run() {
    for (int step = 0; step < kSteps; ++step) {
      const unsigned choice = random_() % 100;
      if (choice < 1) {
        world_.allocator.Trim();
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

  // Once the streams are idle.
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
  struct Marked {
    Storage block;
    uint8_t mark;
    Future<> filled;
  };

  const Stream& AnyStream() { return world_.streams[random_() % kStreams]; }

  void DelayAStream() {
    Future<>()
        .Then(world_.delays, [] { absl::SleepFor(absl::Microseconds(500)); })
        .WaitOn(AnyStream());
  }

  void Allocate() {
    const size_t bytes =
        kSampleBytes + random_() % (size_t{1} << (8 + random_() % 14));
    const Stream& stream = AnyStream();
    ASSERT_OK_AND_ASSIGN(const Storage block,
                         world_.allocator.Allocate(bytes, stream));
    EXPECT_EQ(reinterpret_cast<uintptr_t>(block.data()) % 64, 0);
    world_.model.Add(block);
    const auto mark = static_cast<uint8_t>(1 + random_() % 255);
    live_.push_back({block, mark, Fill(block, mark, stream)});
  }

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
    world_.model.Remove(block);
    live_.pop_back();
  }

  World& world_;
  const Storage samples_;
  std::mt19937 random_;
  std::vector<Marked> live_;
  std::vector<uint8_t> marks_;  // What each sample must hold.
};

TEST_P(MemoryKindTest, RandomUseHasNoOverlapEarlyReuseOrLostByte) {
  World world = {NewAllocator({.limit_bytes = kLimit})};
  for (int i = 0; i < kStreams; ++i) {
    world.streams.push_back(device_.NewStream().value());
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
      workers.emplace_back(world,
                           pinned.Allocate(kSteps * kSampleBytes).value(),
                           seed * kThreads + i);
      threads[i] = std::jthread(&Worker::Run, &workers.back());
    }
  }
  for (const Stream& stream : world.streams) ASSERT_OK(stream.Synchronize());
  for (const Worker& worker : workers) worker.ExpectRightSamples();
  EXPECT_EQ(world.allocator.stats().live_bytes, world.model.live_bytes());

  workers.clear();
  EXPECT_OK(world.allocator.Allocate(kLimit, stream_));
  ASSERT_OK(stream_.Synchronize());
  world.allocator.Trim();
  EXPECT_EQ(world.allocator.stats().live_bytes, 0);
  EXPECT_EQ(world.allocator.stats().reserved_bytes, 0);
  EXPECT_EQ(world.allocator.stats().peak_reserved_bytes, kLimit);
}

}  // namespace
}  // namespace tandem::test
