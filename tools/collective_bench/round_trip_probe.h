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
//
// A hypervisor may move virtual cores between one shared cache and two at any
// moment, which changes every shared-memory figure severalfold. This tells the
// two placements apart, the same way for every library.
class RoundTripProbe {
 public:
  // Both ranks map `path`, which starts out missing or empty. With no path, or
  // on another rank, the probe does nothing.
  RoundTripProbe(const std::string& path, int rank) : turn_(rank) {
    const int fd = rank > 1 || path.empty()
                       ? -1
                       : open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (fd < 0) return;
    void* data = ftruncate(fd, sizeof(*ball_)) == 0
                     ? mmap(nullptr, sizeof(*ball_), PROT_READ | PROT_WRITE,
                            MAP_SHARED, fd, 0)
                     : MAP_FAILED;
    if (data != MAP_FAILED) ball_ = static_cast<std::atomic<uint64_t>*>(data);
    close(fd);
  }
  RoundTripProbe(const RoundTripProbe&) = delete;
  RoundTripProbe& operator=(const RoundTripProbe&) = delete;
  ~RoundTripProbe() {
    if (ball_ != nullptr) munmap(ball_, sizeof(*ball_));
  }

  // Both ranks call it together. Zero means that there is no measurement.
  double MeasureNanoseconds() {
    constexpr int kTrips = 50;
    if (!Volley(2)) return 0;  // Until both have arrived.
    const auto start = Clock::now();
    if (!Volley(kTrips)) return 0;
    return std::chrono::duration<double, std::nano>(Clock::now() - start)
               .count() /
           kTrips;
  }

 private:
  using Clock = std::chrono::steady_clock;

  // Gives up for good if the other rank does not play.
  bool Volley(int trips) {
    constexpr uint64_t kMaxSpins = uint64_t{1} << 33;  // A few seconds.
    for (int trip = 0; trip < trips && playing(); ++trip, turn_ += 2) {
      for (uint64_t spins = 0;
           playing() && ball_->load(std::memory_order_acquire) != turn_;
           ++spins) {
        abandoned_ = spins == kMaxSpins;
      }
      ball_->store(turn_ + 1, std::memory_order_release);
    }
    return playing();
  }

  bool playing() const { return ball_ != nullptr && !abandoned_; }

  std::atomic<uint64_t>* ball_ = nullptr;
  uint64_t turn_;
  bool abandoned_ = false;
};

}  // namespace tandem::bench

#endif  // TANDEM_TOOLS_COLLECTIVE_BENCH_ROUND_TRIP_PROBE_H_
