#ifndef TANDEM_TOOLS_COLLECTIVE_BENCH_ROUND_TRIP_PROBE_H_
#define TANDEM_TOOLS_COLLECTIVE_BENCH_ROUND_TRIP_PROBE_H_

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdint>
#include <string>

namespace tandem::bench {

// Measures how long a cache line takes from rank 0's core to rank 1's and back.
// The two ranks take turns to increment a counter in a shared file: rank 0 when
// it is even, and rank 1 when it is odd.
//
// At any moment, a hypervisor may move two virtual cores between physical cores
// that share a cache and ones that do not, which changes every shared-memory
// timing severalfold. The round trip tells those placements apart, in the same
// way for every library.
class RoundTripProbe {
 public:
  // Maps the file at `path`, which must be missing or empty before the two
  // ranks start. The probe does nothing if `path` is empty or cannot be mapped,
  // or if `rank` is above 1.
  RoundTripProbe(const std::string& path, int rank) : awaited_value_(rank) {
    const int fd = rank > 1 || path.empty()
                       ? -1
                       : open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (fd < 0) return;
    void* data = ftruncate(fd, sizeof(*counter_)) == 0
                     ? mmap(nullptr, sizeof(*counter_), PROT_READ | PROT_WRITE,
                            MAP_SHARED, fd, 0)
                     : MAP_FAILED;
    if (data != MAP_FAILED) {
      counter_ = static_cast<std::atomic<uint64_t>*>(data);
    }
    close(fd);
  }
  RoundTripProbe(const RoundTripProbe&) = delete;
  RoundTripProbe& operator=(const RoundTripProbe&) = delete;
  ~RoundTripProbe() {
    if (counter_ != nullptr) munmap(counter_, sizeof(*counter_));
  }

  // Returns the mean time of a round trip, or zero if the probe is not active.
  // Ranks 0 and 1 must call it together.
  double MeasureNanoseconds() {
    constexpr int kTrips = 50;
    // Two untimed round trips ensure that both ranks have arrived.
    if (!RunRoundTrips(2)) return 0;
    const auto start = Clock::now();
    if (!RunRoundTrips(kTrips)) return 0;
    return std::chrono::duration<double, std::nano>(Clock::now() - start)
               .count() /
           kTrips;
  }

 private:
  using Clock = std::chrono::steady_clock;

  // Takes this rank's next `trips` turns, spinning until each comes. Returns
  // whether the probe is still active: it stops permanently if the other rank
  // does not answer within a few seconds.
  bool RunRoundTrips(int trips) {
    constexpr uint64_t kMaxSpins = uint64_t{1} << 33;  // A few seconds.
    for (int trip = 0; trip < trips && is_active();
         ++trip, awaited_value_ += 2) {
      for (uint64_t spins = 0;
           is_active() &&
           counter_->load(std::memory_order_acquire) != awaited_value_;
           ++spins) {
        timed_out_ = spins == kMaxSpins;
      }
      counter_->store(awaited_value_ + 1, std::memory_order_release);
    }
    return is_active();
  }

  bool is_active() const { return counter_ != nullptr && !timed_out_; }

  // In the shared file; null if no file is mapped.
  std::atomic<uint64_t>* counter_ = nullptr;
  // The value of the counter at this rank's next turn.
  uint64_t awaited_value_;
  bool timed_out_ = false;
};

}  // namespace tandem::bench

#endif  // TANDEM_TOOLS_COLLECTIVE_BENCH_ROUND_TRIP_PROBE_H_
