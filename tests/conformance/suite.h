// The fixture and helpers with which the conformance cases are written. A
// backend's author needs this header only to add cases; conformance.h is enough
// to run the existing ones.
//
// A case has two halves. A rank function runs in each rank's process and
// returns what it saw, and the test, in the parent process, asserts on that:
//
//   absl::StatusOr<std::vector<int>> SumOnes(const Player& player) {
//     const Tensor tensor = player.Ints({1});
//     TANDEM_RETURN_IF_ERROR(player.group.AllReduce(tensor).Wait());
//     return IntsIn(tensor);
//   }
//
//   TEST_P(BackendTest, Sums) {
//     EXPECT_THAT(Play<SumOnes>(3), Each(IsOkAndHolds(ElementsAre(3))));
//   }
//
// The helpers read and write tensors only through a stream, so that a case runs
// on any device.

#ifndef TANDEM_TESTS_CONFORMANCE_SUITE_H_
#define TANDEM_TESTS_CONFORMANCE_SUITE_H_

#include <string>
#include <string_view>
#include <vector>

#include "tandem/allocator/caching_allocator.h"
#include "tandem/tests/conformance/conformance.h"
#include "tandem/tests/harness/matchers.h"

namespace tandem::test {

// How long a case waits to show that work is blocked. Work that was wrongly
// free to run would finish within this time.
inline constexpr absl::Duration kMoment = absl::Milliseconds(30);

// A number of int32 elements (2 MB) that is enough to fill any buffer between
// two ranks.
inline constexpr int kLarge = 500'000;

// Copies a tensor's elements to the host in row-major order. BytesIn returns
// their bytes, and IntsIn, for a tensor of int32, their values. Both wait for
// the work queued on the tensor's allocation stream.
std::string BytesIn(const Tensor& tensor);
std::vector<int> IntsIn(const Tensor& tensor);

// Sets a tensor's elements, in row-major order, and waits for the copy.
void Overwrite(const Tensor& tensor, std::string_view bytes);

// The argument of a case's rank function: one rank, which has already joined a
// group of all ranks on the backend under test. From Rank it inherits its
// index, and the latches (Open and Await) that order events across processes.
class Player : public Rank {
 public:
  // Joins the group. `backend_index` is an index into BackendsUnderTest().
  Player(const Rank& rank, int backend_index);

  // Creates another group of all ranks on the same backend. Every rank calls it
  // with the same `name`. `timeout` applies to the group's operations only, not
  // to its creation. Throws if creation fails, which fails the test.
  c10d::ProcessGroup NewGroup(std::string name,
                              absl::Duration timeout = kPatience) const;

  // Returns a tensor of int32 on `device` that holds `values`.
  Tensor Ints(const std::vector<int>& values) const;
  // Returns a tensor of `count` int32 on `device`: first, first + 1, and so on.
  Tensor Counting(int count, int first) const;

  const BackendUnderTest backend;
  const Device device = backend.device();
  // Allocates ordinary memory on `device`, unlike group.allocator().
  const Allocator allocator;
  const c10d::ProcessGroup group = NewGroup("default");
};

// The fixture of every case, instantiated once for each backend under test. The
// test's parameter is an index into BackendsUnderTest().
class BackendTest : public ::testing::TestWithParam<int> {
 protected:
  // Starts `ranks` processes, each running `kPlay(player, arguments...)`, and
  // returns at once. The result is a Ranks (see tests/harness/ranks.h), with
  // which the test can kill or stop a rank and collect outcomes.
  template <auto kPlay, typename... Args>
  auto Start(int ranks, const Args&... arguments) const {
    RanksOptions options(ranks);
    options.environment = backend_.environment;
    options.rank_zero_hosts = rank_zero_hosts_;
    const auto play =
        +[](const Rank& rank, int backend_index, const Args&... values) {
          return kPlay(Player(rank, backend_index), values...);
        };
    return Ranks(options, play, GetParam(), arguments...);
  }

  // Starts the ranks as Start does, waits for all to exit, and returns what
  // `kPlay` returned on each, by rank.
  template <auto kPlay, typename... Args>
  auto Play(int ranks, const Args&... arguments) const {
    return Start<kPlay>(ranks, arguments...).outcomes();
  }

  const BackendUnderTest backend_ = BackendsUnderTest()[GetParam()];
  // Set this before Start or Play to make rank 0 host the store at which the
  // ranks meet. By default the parent process hosts it.
  bool rank_zero_hosts_ = false;
};

}  // namespace tandem::test

#endif  // TANDEM_TESTS_CONFORMANCE_SUITE_H_
