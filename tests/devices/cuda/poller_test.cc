// Tests which futures a Poller polls, and how often. The futures are fakes, so
// these tests make no call to the driver.

#include "tandem/core/cuda/stream/poller.h"

#include <atomic>
#include <functional>
#include <utility>
#include <vector>

#include "tandem/core/future.h"
#include "tandem/tests/harness/matchers.h"

namespace tandem::test {
namespace {

// The state of a future that a poll finalises if `has_ended` returns true.
class PolledState final : public tandem::internal::ValueState<void> {
 public:
  explicit PolledState(std::function<bool()> has_ended)
      : has_ended_(std::move(has_ended)) {}

  void Poll() override {
    if (!IsFinal() && has_ended_()) Finalize(absl::OkStatus());
  }

 private:
  const std::function<bool()> has_ended_;
};

// Returns a future of work on `stream` that only a Poller can finalise.
Future<> WatchOn(const void* stream, std::function<bool()> has_ended) {
  static cuda::Poller& poller = *new cuda::Poller;
  const auto state = MakeRef<PolledState>(std::move(has_ended));
  poller.Watch(state, stream);
  return Future<>::FromState(state);
}

TEST(PollerTest, AStalledStreamDoesNotSlowTheOthers) {
  constexpr int kStalled = 2000;
  constexpr int kRounds = 20;
  const char streams[2] = {};
  std::atomic<bool> released = false;
  // Only the poller's thread changes these three.
  int stalled_polls = 0;
  int rounds = 0;
  int polls_during_rounds = 0;

  std::vector<Future<>> stalled(kStalled);
  for (Future<>& future : stalled) {
    future = WatchOn(&streams[0], [&] {
      ++stalled_polls;
      return released.load();
    });
  }
  EXPECT_OK(WatchOn(&streams[1], [&] {
              if (rounds++ == 0) stalled_polls = 0;
              polls_during_rounds = stalled_polls;
              return rounds == kRounds;
            }).Wait());
  EXPECT_LT(polls_during_rounds, kRounds * kStalled / 10);

  // A future that ends out of order is found too, though not on its first poll.
  EXPECT_OK(WatchOn(&streams[0], [polls = 0]() mutable {
              return ++polls == 2;
            }).Wait());
  released.store(true);
  EXPECT_OK(JoinAll(stalled).Wait());
}

}  // namespace
}  // namespace tandem::test
