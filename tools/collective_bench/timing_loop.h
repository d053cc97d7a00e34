// The loop that checks and times a collective. Tandem and the programs that it
// is compared with (tools/peers) share this code, so that all are measured
// alike. It therefore uses no part of Tandem's libraries.

#ifndef TANDEM_TOOLS_COLLECTIVE_BENCH_TIMING_LOOP_H_
#define TANDEM_TOOLS_COLLECTIVE_BENCH_TIMING_LOOP_H_

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <fstream>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "tandem/tools/collective_bench/round_trip_probe.h"

namespace tandem::bench {

// One rank's side of the collective that is being timed, in any library. Every
// rank calls Run, Barrier and MaxOverRanks in the same order.
class CollectiveUnderTest {
 public:
  virtual ~CollectiveUnderTest() = default;

  // Returns this rank's input, in host memory.
  virtual std::span<float> input() = 0;

  // Returns this rank's result of the latest Run, which may be the same memory
  // as the input. It is empty if the rank has no result, or the host cannot
  // read it.
  virtual std::span<const float> output() = 0;

  // For a library whose buffers the host cannot reach: PublishInput copies
  // input() to the device, and FetchOutput copies the result back and returns
  // it. Neither is timed.
  virtual void PublishInput() {}
  virtual std::span<const float> FetchOutput() { return output(); }

  // Returns what the first Run should leave in element `index` of the result,
  // if every rank's input was filled with InputValue.
  virtual float Expected(size_t index) = 0;

  // Runs the collective once, and blocks until it has finished on this rank.
  //
  // If it has a root, that is rank 0 in the first call and the next rank in
  // each later one. With a fixed root, a library whose root does not wait would
  // overlap successive calls, and the loop would time only their throughput.
  virtual void Run() = 0;

  // Blocks until every rank has called it.
  virtual void Barrier() = 0;

  // Returns the largest `value` that any rank passed.
  virtual double MaxOverRanks(double value) = 0;
};

// Returns element `index` of a rank's input in the correctness check. The
// values differ between ranks and between nearby elements, and are small whole
// numbers so that their sums are exact.
inline float InputValue(int rank, size_t index) {
  return static_cast<float>(rank * 1024 + index % 1021);
}

// Returns the sum of InputValue over `ranks` ranks.
inline float ExpectedSum(int ranks, size_t index) {
  float sum = 0;
  for (int rank = 0; rank < ranks; ++rank) sum += InputValue(rank, index);
  return sum;
}

// From this input size up, each call is timed alone, together with a read of
// its result. Back-to-back calls would flatter a library that works in place:
// with nothing using the result, no data need cross between the cores.
inline constexpr size_t kLargeInputBytes = size_t{64} << 10;

// Reads one value from each cache line of `values`, which brings the line to
// this core.
inline void ReadEachCacheLine(std::span<const float> values) {
  constexpr size_t kPerLine = 64 / sizeof(float);
  const volatile float* data = values.data();
  for (size_t i = 0; i < values.size(); i += kPerLine) {
    static_cast<void>(data[i] + 0);
  }
}

// One timing of a collective.
struct Sample {
  double microseconds;  // For one call, on the slowest rank.
  // The RoundTripProbe's nanoseconds just before and just after the timing, or
  // zero if there is no probe.
  double round_trip_before;
  double round_trip_after;
};

// Checks the collective's result once, and then times it repeatedly. All ranks
// call this together. Returns no samples if any rank got a wrong result.
//
// A sample of a small collective is the mean of 200 back-to-back calls. For a
// large one (see kLargeInputBytes), each rank rewrites its input, untimed, and
// then one call and one read of the result are timed. With `num_samples` of 0,
// the number of samples depends on the size.
inline std::vector<Sample> Measure(CollectiveUnderTest& collective, int rank,
                                   RoundTripProbe& probe,
                                   size_t num_samples = 0) {
  const std::span<float> input = collective.input();
  for (size_t i = 0; i < input.size(); ++i) input[i] = InputValue(rank, i);
  collective.PublishInput();
  collective.Run();
  const std::span<const float> result = collective.FetchOutput();
  bool wrong = false;
  for (size_t i = 0; i < result.size(); ++i) {
    wrong |= result[i] != collective.Expected(i);
  }
  if (collective.MaxOverRanks(wrong ? 1 : 0) > 0) return {};

  const bool is_large = input.size_bytes() >= kLargeInputBytes;
  const int calls = is_large ? 1 : 200;
  if (num_samples == 0) {
    // For a large input, take as many samples as make 512 MiB, within bounds.
    num_samples = is_large
                      ? std::clamp<size_t>(
                            (size_t{512} << 20) / input.size_bytes(), 12, 500)
                      : 100;
  }
  std::vector<Sample> samples(num_samples);
  double round_trip = probe.MeasureNanoseconds();
  for (Sample& sample : samples) {
    // Back-to-back calls get zeros, which stay finite however often they are
    // summed in place.
    std::fill(input.begin(), input.end(), is_large ? 1.0F : 0.0F);
    collective.PublishInput();
    collective.Barrier();
    const auto start = std::chrono::steady_clock::now();
    for (int call = 0; call < calls; ++call) collective.Run();
    if (is_large) ReadEachCacheLine(collective.output());
    const std::chrono::duration<double, std::micro> time =
        std::chrono::steady_clock::now() - start;
    sample.microseconds = collective.MaxOverRanks(time.count() / calls);
    sample.round_trip_before = round_trip;
    sample.round_trip_after = round_trip = probe.MeasureNanoseconds();
  }
  return samples;
}

// Writes the samples to `path` as JSON, and returns whether that succeeded:
//
//   {"BYTES": [[microseconds, round_trip_before, round_trip_after], ...], ...}
inline bool WriteReport(const std::string& path,
                        const std::map<int64_t, std::vector<Sample>>& by_size) {
  std::ofstream file(path);
  file << '{';
  for (const auto& [bytes, samples] : by_size) {
    file << (bytes == by_size.begin()->first ? "\"" : ", \"") << bytes
         << "\": [";
    for (const Sample& sample : samples) {
      file << (&sample == samples.data() ? "[" : ", [") << sample.microseconds
           << ", " << sample.round_trip_before << ", "
           << sample.round_trip_after << ']';
    }
    file << ']';
  }
  return static_cast<bool>(file << "}\n" << std::flush);
}

}  // namespace tandem::bench

#endif  // TANDEM_TOOLS_COLLECTIVE_BENCH_TIMING_LOOP_H_
