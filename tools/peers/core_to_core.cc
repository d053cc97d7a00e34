// The physical limit of an operation between two ranks: after one exchange of
// flags, each core reads the bytes that the other has just written. It checks,
// adds and keeps nothing.

#include <sched.h>
#include <sys/mman.h>

#include <atomic>
#include <iostream>
#include <string>
#include <thread>

#include "tandem/tools/collective_bench/method.h"

namespace {

namespace bench = tandem::bench;

// What one rank writes. Each of a pair serves every other call.
struct Side {
  alignas(128) std::atomic<uint64_t> arrivals = 0;
  alignas(128) double offered[2] = {};
  alignas(128) float* buffers[2] = {};
};

class Bare final : public bench::Subject {
 public:
  Bare(Side* sides, int rank, size_t count)
      : own_(sides[rank]), peer_(sides[1 - rank]), rank_(rank), count_(count) {}

  std::span<float> input() override { return {own_.buffers[0], count_}; }
  std::span<const float> output() override {
    return {peer_.buffers[0], count_};
  }
  float Expected(size_t index) override {
    return bench::InputValue(1 - rank_, index);
  }

  // The method itself writes a large input and reads a large result.
  void Run() override {
    if (count_ * sizeof(float) >= bench::kTimeUseFromBytes ||
        count_ <= kFloatsBesideTheFlag) {
      return Barrier();
    }
    const size_t turn = steps_ % 2;
    volatile float* const line = own_.buffers[turn];
    for (size_t i = 0; i < count_; i += kFloatsInALine) line[i] = line[i];
    Barrier();
    bench::ReadOnce({peer_.buffers[turn], count_});
  }

  void Barrier() override {
    own_.arrivals.store(++steps_, std::memory_order_release);
    while (peer_.arrivals.load(std::memory_order_acquire) < steps_) {
    }
  }

  double MaxOverRanks(double value) override {
    const size_t turn = steps_ % 2;
    own_.offered[turn] = value;
    Barrier();
    return std::max(value, peer_.offered[turn]);
  }

 private:
  static constexpr size_t kFloatsInALine = 16;
  static constexpr size_t kFloatsBesideTheFlag = 14;

  Side& own_;
  const Side& peer_;
  const int rank_;
  const size_t count_;
  uint64_t steps_ = 0;
};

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
  Side sides[2];
  for (Side& side : sides) {
    for (float*& buffer : side.buffers) {
      buffer =
          static_cast<float*>(mmap(nullptr, bytes + 1, PROT_READ | PROT_WRITE,
                                   MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
      madvise(buffer, bytes, MADV_HUGEPAGE);
    }
  }
  const auto play = [&](int rank) {
    PinToUsableCore(rank);
    Bare subject(sides, rank, bytes / sizeof(float));
    bench::RoundTripProbe probe(argv[3], rank);
    return Measure(subject, rank, probe);
  };
  const std::jthread other(play, 1);
  const auto samples = play(0);
  return !samples.empty() && bench::WriteReport(argv[2], {{bytes, samples}})
             ? 0
             : 1;
}
