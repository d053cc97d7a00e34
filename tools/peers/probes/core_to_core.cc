// Measures the hardware's limit for an operation between two ranks on one host,
// which tools/compare prints as "limit". Two pinned threads stand in for the
// ranks. After one exchange of flags, each reads the bytes that the other has
// just written. Unlike a real collective, the exchange does not validate, sum
// or store them.

#include <sched.h>
#include <sys/mman.h>

#include <atomic>
#include <iostream>
#include <string>
#include <thread>

#include "tandem/tools/collective_bench/timing_loop.h"

namespace {

namespace bench = tandem::bench;

// The memory that one rank writes and the other reads. Successive calls
// alternate between the two elements of each array, so that a rank never
// overwrites what the other is still reading.
struct RankState {
  alignas(128) std::atomic<uint64_t> arrivals = 0;  // Barriers reached.
  alignas(128) double max_inputs[2] = {};
  alignas(128) float* buffers[2] = {};
};

// The least work that moves `count` floats from each rank to the other. A
// rank's result is its peer's input, read in place.
class BareExchange final : public bench::CollectiveUnderTest {
 public:
  BareExchange(RankState* states, int rank, size_t count)
      : own_(states[rank]),
        peer_(states[1 - rank]),
        rank_(rank),
        count_(count) {}

  std::span<float> input() override { return {own_.buffers[0], count_}; }
  std::span<const float> output() override {
    return {peer_.buffers[0], count_};
  }
  float Expected(size_t index) override {
    return bench::InputValue(1 - rank_, index);
  }

  void Run() override {
    // The barrier is enough for a large input, since the timing loop itself
    // writes the input and reads the result. It is also enough for a tiny one,
    // which could travel in the flag's cache line.
    if (count_ * sizeof(float) >= bench::kLargeInputBytes ||
        count_ <= kFloatsBesideTheFlag) {
      return Barrier();
    }
    const size_t parity = barriers_ % 2;
    // Dirty each cache line of this rank's buffer, and then read the peer's.
    volatile float* const line = own_.buffers[parity];
    for (size_t i = 0; i < count_; i += kFloatsPerCacheLine) line[i] = line[i];
    Barrier();
    bench::ReadEachCacheLine({peer_.buffers[parity], count_});
  }

  void Barrier() override {
    own_.arrivals.store(++barriers_, std::memory_order_release);
    while (peer_.arrivals.load(std::memory_order_acquire) < barriers_) {
    }
  }

  double MaxOverRanks(double value) override {
    const size_t parity = barriers_ % 2;
    own_.max_inputs[parity] = value;
    Barrier();
    return std::max(value, peer_.max_inputs[parity]);
  }

 private:
  static constexpr size_t kFloatsPerCacheLine = 16;
  // How many floats fit in one cache line together with the 8-byte flag.
  static constexpr size_t kFloatsBesideTheFlag = 14;

  RankState& own_;
  const RankState& peer_;
  const int rank_;
  const size_t count_;
  uint64_t barriers_ = 0;
};

// Pins the calling thread to the core with that `index` among those that it may
// use.
void PinToUsableCore(int index) {
  cpu_set_t cores;
  sched_getaffinity(0, sizeof(cores), &cores);
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &cores) && index-- != 0) CPU_CLR(core, &cores);
  }
  sched_setaffinity(0, sizeof(cores), &cores);
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 4) {
    std::cerr << "Usage: core_to_core BYTES REPORT PROBE\n";
    return 1;
  }
  const int64_t bytes = std::stoll(argv[1]);
  RankState states[2];
  for (RankState& state : states) {
    for (float*& buffer : state.buffers) {
      buffer =
          static_cast<float*>(mmap(nullptr, bytes + 1, PROT_READ | PROT_WRITE,
                                   MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
      madvise(buffer, bytes, MADV_HUGEPAGE);
    }
  }
  const auto run_rank = [&](int rank) {
    PinToUsableCore(rank);
    BareExchange collective(states, rank, bytes / sizeof(float));
    bench::RoundTripProbe probe(argv[3], rank);
    return Measure(collective, rank, probe);
  };
  const std::jthread other(run_rank, 1);
  const auto samples = run_rank(0);
  return !samples.empty() && bench::WriteReport(argv[2], {{bytes, samples}})
             ? 0
             : 1;
}
