// What the cases of the suite share. They touch tensors only through a stream,
// so that they run on any device.

#ifndef TANDEM_TESTS_CONFORMANCE_SUITE_H_
#define TANDEM_TESTS_CONFORMANCE_SUITE_H_

#include <string>
#include <string_view>
#include <vector>

#include "tandem/allocator/caching_allocator.h"
#include "tandem/tests/conformance/conformance.h"
#include "tandem/tests/harness/matchers.h"

namespace tandem::test {

// Long enough for work that is not held up to show that it is not.
inline constexpr absl::Duration kMoment = absl::Milliseconds(30);

// Elements enough to fill any buffer between two ranks.
inline constexpr int kLarge = 500'000;

// A tensor's elements in row-major order.
std::string BytesIn(const Tensor& tensor);
std::vector<int> IntsIn(const Tensor& tensor);
void Overwrite(const Tensor& tensor, std::string_view bytes);

// One rank of a case, with its group.
class Player : public Rank {
 public:
  Player(const Rank& rank, int backend_index);

  c10d::ProcessGroup NewGroup(std::string name,
                              absl::Duration timeout = kPatience) const;

  // A tensor of int32 on the device.
  Tensor Ints(const std::vector<int>& values) const;
  Tensor Counting(int count, int first) const;

  const BackendUnderTest backend;
  const Device device = backend.device();
  const Allocator allocator;  // Of that device, and not the group's.
  const c10d::ProcessGroup group = NewGroup("default");
};

// The parameter is an index into BackendsUnderTest().
class BackendTest : public ::testing::TestWithParam<int> {
 protected:
  // Starts `kPlay(player, arguments...)` on each rank.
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

  template <auto kPlay, typename... Args>
  auto Play(int ranks, const Args&... arguments) const {
    return Start<kPlay>(ranks, arguments...).outcomes();
  }

  const BackendUnderTest backend_ = BackendsUnderTest()[GetParam()];
  bool rank_zero_hosts_ = false;
};

}  // namespace tandem::test

#endif  // TANDEM_TESTS_CONFORMANCE_SUITE_H_
