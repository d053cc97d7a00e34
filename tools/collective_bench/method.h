// How a collective is timed. Tandem and its MPI peers share this code, so it
// uses nothing but the standard library.

#ifndef TANDEM_TOOLS_COLLECTIVE_BENCH_METHOD_H_
#define TANDEM_TOOLS_COLLECTIVE_BENCH_METHOD_H_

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

// One rank's part in the collective under test.
class Subject {
 public:
  virtual ~Subject() = default;

  virtual std::span<float> input() = 0;
  virtual std::span<const float> output() = 0;  // May be the input, or empty.

  // For memory that the host cannot reach, these copy to it and from it.
  // Neither is timed.
  virtual void PublishInput() {}
  virtual std::span<const float> FetchOutput() { return output(); }

  // What Run leaves in element `index`, if each rank's input was InputValue.
  virtual float Expected(size_t index) = 0;

  virtual void Run() = 0;
  virtual void Barrier() = 0;
  virtual double MaxOverRanks(double value) = 0;
};

inline float InputValue(int rank, size_t index) {
  return static_cast<float>(rank * 1024 + index % 1021);
}

inline float ExpectedSum(int ranks, size_t index) {
  float sum = 0;
  for (int rank = 0; rank < ranks; ++rank) sum += InputValue(rank, index);
  return sum;
}

// From here up, back-to-back calls would flatter a scheme that works in place:
// with no one using the result, no data need cross between the cores.
inline constexpr size_t kTimeUseFromBytes = size_t{64} << 10;

// Reads one value from each cache line, which is what brings it to this core.
inline void ReadOnce(std::span<const float> values) {
  constexpr size_t kPerLine = 64 / sizeof(float);
  const volatile float* data = values.data();
  for (size_t i = 0; i < values.size(); i += kPerLine) {
    static_cast<void>(data[i] + 0);
  }
}

struct Sample {
  double microseconds;  // Of the slowest rank.
  // See RoundTripProbe.
  double round_trip_before;
  double round_trip_after;
};

// Returns no samples if a rank got a wrong result.
//
// A small collective runs back to back. For a large one each rank rewrites its
// input, untimed; then the collective and one read of the result are timed.
inline std::vector<Sample> Measure(Subject& subject, int rank,
                                   RoundTripProbe& probe) {
  const std::span<float> input = subject.input();
  for (size_t i = 0; i < input.size(); ++i) input[i] = InputValue(rank, i);
  subject.PublishInput();
  subject.Run();
  const std::span<const float> result = subject.FetchOutput();
  bool wrong = false;
  for (size_t i = 0; i < result.size(); ++i) {
    wrong |= result[i] != subject.Expected(i);
  }
  if (subject.MaxOverRanks(wrong ? 1 : 0) > 0) return {};

  const bool time_use = input.size_bytes() >= kTimeUseFromBytes;
  const int calls = time_use ? 1 : 200;
  std::vector<Sample> samples(
      time_use ? std::clamp<size_t>((size_t{512} << 20) / input.size_bytes(),
                                    12, 500)
               : 100);
  double round_trip = probe.MeasureNanoseconds();
  for (Sample& sample : samples) {
    // Zeros stay finite however often they are summed.
    std::fill(input.begin(), input.end(), time_use ? 1.0F : 0.0F);
    subject.PublishInput();
    subject.Barrier();
    const auto start = std::chrono::steady_clock::now();
    for (int call = 0; call < calls; ++call) subject.Run();
    if (time_use) ReadOnce(subject.output());
    const std::chrono::duration<double, std::micro> time =
        std::chrono::steady_clock::now() - start;
    sample.microseconds = subject.MaxOverRanks(time.count() / calls);
    sample.round_trip_before = round_trip;
    sample.round_trip_after = round_trip = probe.MeasureNanoseconds();
  }
  return samples;
}

// Writes a JSON object with each size's samples, each as an array of its
// fields.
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

#endif  // TANDEM_TOOLS_COLLECTIVE_BENCH_METHOD_H_
