// The multi-process test harness: it runs a function as the ranks of a job,
// each in a real process. The function returns what its rank saw, and the test,
// in the parent process, asserts on that:
//
//   absl::StatusOr<int> Sum(const Rank& rank, int value) {
//     TANDEM_ASSIGN_OR_RETURN(const c10d::ProcessGroup group, rank.Join());
//     const Tensor tensor = Tensor::Borrow(absl::MakeSpan(&value, 1));
//     TANDEM_RETURN_IF_ERROR(group.AllReduce(tensor).Wait());
//     return value;
//   }
//
//   TEST(MyTest, Sums) {
//     EXPECT_THAT(RunRanks(3, Sum, 5), Each(IsOkAndHolds(15)));
//   }
//
// To test your own backend, pass its factory: rank.Join({.backend = factory}).
// To inject a fault, construct a Ranks instead of calling RunRanks, await a
// latch that the rank opens, and then kill or stop that rank.
//
// A rank is a fresh run of the test's executable, not a fork, so it sees only
// its arguments and its environment; codec.h lists the types that arguments and
// results may have. The harness supplies main(). docs/guides/testing.md is the
// guide.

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

// The harness's timeout: how long a wait for a latch or a rank may last before
// the test gives up. It is long enough that only a hang should reach it.
inline constexpr absl::Duration kPatience = absl::Seconds(60);

namespace internal {

// If this process was started as a rank, runs the rank's function and exits.
// Otherwise returns at once. The harness's main() calls this first.
void RunIfRank();

}  // namespace internal

// Named one-way signals with which the ranks and the parent order their steps
// without sleeping. A latch starts closed, and stays open once any process has
// opened it.
//
// A copyable, thread-safe handle.
class Latches {
 public:
  // Opens the latch called `name`. Fails the test if the store cannot be
  // reached.
  void Open(const std::string& name) const;

  // Blocks until the latch called `name` is open. Returns DeadlineExceeded
  // after kPatience. By convention, a rank that should idle until it is killed
  // awaits "never".
  absl::Status Await(const std::string& name) const;

  // Returns the store that holds the latches, which the parent hosts. The ranks
  // also rendezvous there, unless RanksOptions::rank_zero_hosts is set.
  const std::shared_ptr<c10d::Store>& store() const { return store_; }

 protected:
  std::shared_ptr<c10d::Store> store_;
};

// The first argument of a rank function: the rank's place in the job, and the
// latches.
class Rank : public Latches {
 public:
  Rank(int index, int size, std::shared_ptr<c10d::Store> store)
      : index_(index), size_(size) {
    store_ = std::move(store);
  }

  // index() is this rank's number, from 0, and size() the number of ranks.
  int index() const { return index_; }
  int size() const { return size_; }

  // Joins the group of all the job's ranks. It calls c10d::InitProcessGroup
  // with the timeout capped at kPatience, so that a hang fails the test.
  absl::StatusOr<c10d::ProcessGroup> Join(c10d::InitOptions options = {}) const;

 private:
  int index_;
  int size_;
};

// How to start a job. A number of ranks converts to it implicitly.
struct RanksOptions {
  // NOLINTNEXTLINE(google-explicit-constructor): a size alone is enough.
  RanksOptions(int world_size) : size(world_size) {}

  int size;
  // Whether rank 0 hosts the store at which the ranks rendezvous, as it does
  // with no launcher. Otherwise the parent hosts it, as a launcher does. The
  // latches stay in the parent's store either way.
  bool rank_zero_hosts = false;
  // Environment variables for every rank. They override those that the harness
  // sets as a launcher would: RANK, WORLD_SIZE, MASTER_PORT and so on.
  std::map<std::string, std::string> environment;
};

// The processes of a job: the part of Ranks that does not depend on what the
// rank function returns. Take it by reference in helpers that only signal ranks
// or use latches.
//
// The destructor kills the ranks that are still running. If the test fails, the
// output of every rank is printed when it ends.
//
// Thread-compatible.
class RankProcesses : public Latches {
 public:
  RankProcesses(const RankProcesses&) = delete;
  RankProcesses& operator=(const RankProcesses&) = delete;
  ~RankProcesses();

  pid_t pid(int rank) const;

  // Kill sends SIGKILL to a rank, Stop sends SIGSTOP, and Resume sends SIGCONT.
  // Each returns once the signal has taken effect.
  void Kill(int rank);
  void Stop(int rank);
  void Resume(int rank);

 protected:
  // A rank function whose type has been erased.
  using AnyFunction = void (*)();
  // Runs in the rank's process: restores the function's type, decodes its
  // arguments, calls it, and returns its encoded result.
  using Trampoline = std::string (*)(AnyFunction, const Rank&,
                                     std::string_view arguments);

  // Starts the store and the processes. Throws if it cannot, which fails the
  // test.
  RankProcesses(const RanksOptions& options, Trampoline trampoline,
                AnyFunction function, const std::string& arguments);

  int size() const { return size_; }

  // Waits for the rank to exit, and returns its encoded result. Returns an
  // Internal error if it crashed, failed an expectation, exited without
  // returning, or had to be killed for taking too long.
  absl::StatusOr<std::string> AwaitResult(int rank);

 private:
  friend void internal::RunIfRank();

  struct State;

  const int size_;
  const std::unique_ptr<State> state_;
};

// A running job. The constructor starts `function(rank, arguments...)` in each
// of several new processes, and returns without waiting for them:
//
//   Ranks ranks(3, ReduceForever);
//   ASSERT_OK(ranks.Await("reducing"));
//   ranks.Kill(1);
//   EXPECT_THAT(ranks.outcome(0), FailsWith(StatusCode::kUnavailable, "died"));
//
// `Outcome` is what the function returns: a Status or a StatusOr. The function
// must be part of the test's own executable, not of a shared library. A lambda
// that captures nothing will do, with a "+" before it.
template <typename Outcome>
class Ranks : public RankProcesses {
 public:
  template <typename... Args>
  Ranks(const RanksOptions& options, Outcome (*function)(const Rank&, Args...),
        const std::decay_t<Args>&... arguments)
      : RankProcesses(options, Call<Args...>,
                      reinterpret_cast<AnyFunction>(function),
                      Encode(std::tuple(arguments...))) {}

  // Waits for `rank` to exit, and returns what its function returned. A rank
  // that did not exit cleanly, or in which an expectation failed, yields an
  // Internal error.
  Outcome outcome(int rank) {
    const absl::StatusOr<std::string> bytes = AwaitResult(rank);
    if (!bytes.ok()) return bytes.status();
    std::string_view rest = *bytes;
    return internal::Codec<Outcome>::Decode(rest);
  }

  // Waits for every rank, and returns their outcomes by rank.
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
    internal::Codec<T>::Encode(value, bytes);
    return bytes;
  }

  // The Trampoline for a function that takes `Args`.
  template <typename... Args>
  static std::string Call(AnyFunction erased, const Rank& rank,
                          std::string_view arguments) {
    const auto function =
        reinterpret_cast<Outcome (*)(const Rank&, Args...)>(erased);
    return Encode(std::apply(
        [&](const auto&... values) { return function(rank, values...); },
        internal::Codec<std::tuple<std::decay_t<Args>...>>::Decode(arguments)));
  }
};

// Runs `function(rank, arguments...)` in each rank's process, waits for all to
// exit, and returns their outcomes by rank. See Ranks for the requirements.
template <typename Outcome, typename... Args>
std::vector<Outcome> RunRanks(const RanksOptions& options,
                              Outcome (*function)(const Rank&, Args...),
                              const std::decay_t<Args>&... arguments) {
  return Ranks<Outcome>(options, function, arguments...).outcomes();
}

}  // namespace tandem::test

#endif  // TANDEM_TESTS_HARNESS_RANKS_H_
