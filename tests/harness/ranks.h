// Runs a function as the ranks of a job, in real processes, for the test to
// assert on what they return. docs/testing.md is the guide.

#ifndef TANDEM_TESTS_HARNESS_RANKS_H_
#define TANDEM_TESTS_HARNESS_RANKS_H_

#include <sys/types.h>

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tandem/c10d/c10d.h"
#include "tandem/tests/harness/codec.h"

namespace tandem::test {

// How long a latch or a rank may take before the test gives up on it.
inline constexpr absl::Duration kPatience = absl::Seconds(60);

// Named one-way signals between the ranks and their test. A copyable,
// thread-safe handle.
class Latches {
 public:
  void Open(const std::string& name) const;
  absl::Status Await(const std::string& name) const;

  // The store behind them, at which the ranks also meet by default.
  const std::shared_ptr<c10d::Store>& store() const { return store_; }

 protected:
  std::shared_ptr<c10d::Store> store_;
};

// What the function of a rank is given.
class Rank : public Latches {
 public:
  Rank(int index, int size, std::shared_ptr<c10d::Store> store)
      : index_(index), size_(size) {
    store_ = std::move(store);
  }

  int index() const { return index_; }
  int size() const { return size_; }

  // InitProcessGroup, with a timeout of at most kPatience.
  absl::StatusOr<c10d::ProcessGroup> Join(c10d::InitOptions options = {}) const;

 private:
  int index_;
  int size_;
};

struct RanksOptions {
  // NOLINTNEXTLINE(google-explicit-constructor): a size alone is enough.
  RanksOptions(int world_size) : size(world_size) {}

  int size;
  // Whether rank 0 hosts the job's store, as it does with no launcher.
  bool rank_zero_hosts = false;
  // Set for every rank, on top of a launcher's variables.
  std::map<std::string, std::string> environment;
};

// The processes of a job, whatever their function returns. Those that still run
// when it is destroyed are killed. Their output is shown if the test fails.
//
// Thread-compatible.
class RankProcesses : public Latches {
 public:
  RankProcesses(const RankProcesses&) = delete;
  RankProcesses& operator=(const RankProcesses&) = delete;
  ~RankProcesses();

  pid_t pid(int rank) const;

  // Each returns once it has taken effect.
  void Kill(int rank);
  void Stop(int rank);
  void Resume(int rank);

  // For Tandem's own components. In a process started as a rank, it runs the
  // function and exits.
  static void RunIfRank();

 protected:
  using AnyFunction = void (*)();
  using Trampoline = std::string (*)(AnyFunction, const Rank&,
                                     std::string_view arguments);

  RankProcesses(const RanksOptions& options, Trampoline trampoline,
                AnyFunction function, const std::string& arguments);

  int size() const { return size_; }

  // Waits for the rank to exit. Internal, if it did not do so cleanly.
  absl::StatusOr<std::string> AwaitResult(int rank);

 private:
  struct State;

  const int size_;
  const std::unique_ptr<State> state_;
};

// Starts `function(rank, arguments...)` in each of several new processes.
//
// `Outcome` is a Status or StatusOr. The function is part of the test's own
// executable; a lambda that captures nothing will do, with a "+" before it.
template <typename Outcome>
class Ranks : public RankProcesses {
 public:
  template <typename... Args>
  Ranks(const RanksOptions& options, Outcome (*function)(const Rank&, Args...),
        const std::decay_t<Args>&... arguments)
      : RankProcesses(options, Call<Args...>,
                      reinterpret_cast<AnyFunction>(function),
                      Encode(std::tuple(arguments...))) {}

  // Waits for one rank, or for all.
  Outcome outcome(int rank) {
    const absl::StatusOr<std::string> bytes = AwaitResult(rank);
    if (!bytes.ok()) return bytes.status();
    std::string_view rest = *bytes;
    return Codec<Outcome>::Decode(rest);
  }
  std::vector<Outcome> outcomes() {
    std::vector<Outcome> all;
    all.reserve(size());
    for (int rank = 0; rank < size(); ++rank) all.push_back(outcome(rank));
    return all;
  }

 private:
  template <typename T>
  static std::string Encode(const T& value) {
    std::string bytes;
    Codec<T>::Encode(value, bytes);
    return bytes;
  }

  template <typename... Args>
  static std::string Call(AnyFunction erased, const Rank& rank,
                          std::string_view arguments) {
    const auto function =
        reinterpret_cast<Outcome (*)(const Rank&, Args...)>(erased);
    return Encode(std::apply(
        [&](const auto&... values) { return function(rank, values...); },
        Codec<std::tuple<std::decay_t<Args>...>>::Decode(arguments)));
  }
};

// Runs the ranks to their end, and returns their outcomes by rank.
template <typename Outcome, typename... Args>
std::vector<Outcome> RunRanks(const RanksOptions& options,
                              Outcome (*function)(const Rank&, Args...),
                              const std::decay_t<Args>&... arguments) {
  return Ranks<Outcome>(options, function, arguments...).outcomes();
}

}  // namespace tandem::test

#endif  // TANDEM_TESTS_HARNESS_RANKS_H_
