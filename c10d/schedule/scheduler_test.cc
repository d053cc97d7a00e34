// Tests which operations the scheduler advances, and how often, on a fake
// backend. The scheduler has no helper thread here, so work moves only when a
// test submits or polls it, and the counts are exact.

#include "tandem/c10d/schedule/scheduler.h"

#include <algorithm>
#include <numeric>
#include <random>
#include <vector>

#include "tandem/tests/harness/matchers.h"

namespace tandem::c10d {
namespace {

using ::tandem::test::FailsWith;
using ::testing::ElementsAre;

// A backend whose sends and receives finish when a test says so. Collectives
// finish at once. An operation is identified by its sequence number.
class FakeBackend : public Backend {
 public:
  std::string_view name() const override { return "fake"; }
  EventCount& doorbell() override { return event_count_; }
  absl::Status CheckPeers() override { return absl::OkStatus(); }
  absl::Status BlameStragglers(const Operation& /*operation*/) override {
    return absl::DeadlineExceededError("late");
  }
  void Fail(const absl::Status& /*cause*/) override {}
  void Close() override {}

  void Begin(Operation& operation) override {
    if (!IsCollective(operation.kind())) begun.push_back(&operation);
  }

  absl::StatusOr<Progress> Advance(Operation& operation) override {
    ++advances;
    if (IsCollective(operation.kind())) return Progress::kDone;
    if (operation.signature.sequence == failing) {
      return absl::DataLossError("broken");
    }
    for (const int number : std::exchange(to_finish, {})) {
      begun[number]->transfers[0].done = true;
      ++unreported_;
      OnFinished(*begun[number]);
    }
    if (!operation.transfers[0].done) return Progress::kStalled;
    --unreported_;
    return Progress::kDone;
  }

  bool AreTransfersQuiet() override { return unreported_ == 0; }

  std::vector<Operation*> begun;    // The sends and receives, in order.
  std::vector<int> to_finish;       // Those that the next Advance finishes.
  std::optional<uint64_t> failing;  // The one whose Advance returns an error.
  int advances = 0;

 private:
  virtual void OnFinished(const Operation& /*operation*/) {}

  EventCount event_count_;
  int unreported_ = 0;
};

// A FakeBackend that tells the scheduler which operations have finished.
class ReportingBackend final : public FakeBackend {
 public:
  bool ReportFinishedTo(std::vector<const Operation*>& finished) override {
    finished_ = &finished;
    return true;
  }

 private:
  void OnFinished(const Operation& operation) override {
    if (finished_ != nullptr) finished_->push_back(&operation);
  }

  std::vector<const Operation*>* finished_ = nullptr;
};

// A FakeBackend that is cheap to poll, and whose operations stall for as long
// as a test says.
class PolledBackend final : public FakeBackend {
 public:
  bool IsCheapToPoll() const override { return true; }

  absl::StatusOr<Progress> Advance(Operation& /*operation*/) override {
    if (++advances <= stalls) return Progress::kStalled;
    TANDEM_RETURN_IF_ERROR(error);
    return Progress::kDone;
  }

  int stalls = 0;      // How many calls of Advance stall.
  absl::Status error;  // What the later ones return, if it is an error.
};

// A device whose one stream runs nothing. The stream's events become ready when
// a test says so, and count how often they are polled.
class FakeDevice final : public internal::DeviceImpl {
 public:
  class FakeEvent final : public internal::ValueState<void> {
   public:
    explicit FakeEvent(int& polls) : polls_(polls) {}
    void Poll() override { ++polls_; }
    void Pass() { Finalize(absl::OkStatus()); }

   private:
    int& polls_;
  };

  class FakeStream final : public internal::StreamImpl {
   public:
    Future<> Enqueue(HostFunction /*function*/) override { return {}; }
    Future<> Copy(void* /*to*/, const void* /*from*/,
                  size_t /*bytes*/) override {
      return {};
    }
    Future<> Fill(void* /*to*/, uint8_t /*value*/, size_t /*bytes*/) override {
      return {};
    }
    void Wait(Ref<internal::FutureState> /*state*/) override {}
    absl::Status Synchronize() override { return absl::OkStatus(); }
    Event Record() override {
      return Event::FromState(events.emplace_back(MakeRef<FakeEvent>(polls)));
    }

    std::vector<Ref<FakeEvent>> events;
    int polls = 0;
  };

  DeviceKind kind() const override { return DeviceKind::kHostStreams; }
  std::string name() const override { return "fake"; }
  Ref<internal::StreamImpl> default_stream() override { return stream; }
  absl::StatusOr<Ref<internal::StreamImpl>> NewStream() override {
    return default_stream();
  }

  const Ref<FakeStream> stream = MakeRef<FakeStream>();
};

// A FakeBackend on a FakeDevice, which queues each operation at once.
class QueueingBackend final : public FakeBackend {
 public:
  Stream stream() const override { return {device, device->stream}; }

  void Begin(Operation& operation) override {
    FakeBackend::Begin(operation);
    is_queueing_ = true;
  }
  absl::StatusOr<Progress> Advance(Operation& operation) override {
    if (std::exchange(is_queueing_, false)) return Progress::kQueued;
    return FakeBackend::Advance(operation);
  }
  bool AreTransfersQuiet() override { return false; }

  const Ref<FakeDevice> device = MakeRef<FakeDevice>();

 private:
  bool is_queueing_ = false;
};

class SchedulerTest : public testing::Test {
 protected:
  // The number of pending operations, and a bound on the backend calls or event
  // polls for them all that only linear growth meets.
  static constexpr int kCount = 500;
  static constexpr int kLinear = 6 * kCount;

  // A Work and its scheduler own each other until the scheduler is closed.
  void TearDown() override {
    scheduler_->Abort(absl::CancelledError("end"));
    scheduler_->Close().IgnoreError();
  }

  // Creates the scheduler on a new backend of type T, and returns the backend.
  template <typename T>
  T& Start() {
    auto backend = std::make_unique<T>();
    T& result = *backend;
    scheduler_ = std::make_shared<Scheduler>(
        std::move(backend),
        Scheduler::Options{
            .timeout = absl::Hours(1), .callbacks = &threads_, .ranks = 2});
    return result;
  }

  // Submits an operation that may start once `ready` is.
  Future<> Submit(OpKind kind, Event ready = {}) {
    Ref<Work> work = MakeRef<Work>(scheduler_, /*rank=*/0, /*ranks=*/2);
    work->call().operation.signature.kind = kind;
    work->call().operation.transfers.resize(IsCollective(kind) ? 0 : 1);
    work->call().ready = std::move(ready);
    return scheduler_->Submit(std::move(work));
  }

  std::vector<Future<>> SubmitReceives(int count) {
    std::vector<Future<>> receives(count);
    for (Future<>& receive : receives) receive = Submit(OpKind::kRecv);
    return receives;
  }

  // Finishes the receives one at a time in a random order, and polls each once.
  static void FinishInRandomOrder(FakeBackend& backend,
                                  const std::vector<Future<>>& receives) {
    std::vector<int> order(receives.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::shuffle(order, std::mt19937(1));
    for (const int number : order) {
      ASSERT_FALSE(receives[number].IsReady());
      backend.to_finish = {number};
      ASSERT_TRUE(receives[number].IsReady());
      ASSERT_OK(receives[number].Wait());
    }
  }

  ThreadPool threads_{1};
  std::shared_ptr<Scheduler> scheduler_;
};

TEST_F(SchedulerTest, AdvancesOnlyTheTransfersThatAreReportedFinished) {
  FakeBackend& backend = Start<ReportingBackend>();
  FinishInRandomOrder(backend, SubmitReceives(kCount));
  EXPECT_LT(backend.advances, kLinear);
}

TEST_F(SchedulerTest, SearchesForFinishedTransfersThatAreNotReported) {
  auto& backend = Start<FakeBackend>();
  FinishInRandomOrder(backend, SubmitReceives(20));
}

TEST_F(SchedulerTest, EndsTheTransfersThatALaterSubmitFinishes) {
  FakeBackend& backend = Start<ReportingBackend>();
  const std::vector<Future<>> receives = SubmitReceives(3);
  backend.to_finish = {2, 3, 0};
  EXPECT_TRUE(Submit(OpKind::kRecv).IsReady());
  EXPECT_TRUE(receives[0].IsReady());
  EXPECT_FALSE(receives[1].IsReady());
  EXPECT_TRUE(receives[2].IsReady());
}

TEST_F(SchedulerTest, CollectivesDoNotAdvanceEachPendingTransfer) {
  auto& backend = Start<FakeBackend>();
  const std::vector<Future<>> receives = SubmitReceives(kCount);
  for (int i = 0; i < kCount; ++i) {
    Promise<> stream_arrival;
    const Future<> barrier = Submit(OpKind::kBarrier, stream_arrival.future());
    stream_arrival.Set(absl::OkStatus());
    ASSERT_TRUE(barrier.IsReady());
  }
  EXPECT_LT(backend.advances, kLinear);
}

TEST_F(SchedulerTest, ATransferThatWaitsForItsStreamCausesNoSearch) {
  auto& backend = Start<FakeBackend>();
  SubmitReceives(kCount);
  Promise<> stream_arrival;
  const Future<> waiting = Submit(OpKind::kRecv, stream_arrival.future());
  for (const Future<>& behind : SubmitReceives(kCount)) {
    ASSERT_FALSE(behind.IsReady());
  }
  EXPECT_EQ(backend.begun.size(), kCount);
  stream_arrival.Set(absl::OkStatus());
  EXPECT_FALSE(waiting.IsReady());
  EXPECT_LT(backend.advances, kLinear);
  ASSERT_EQ(backend.begun.size(), 2 * kCount + 1);
  EXPECT_TRUE(std::ranges::is_sorted(
      backend.begun, {},
      [](const Operation* each) { return each->signature.sequence; }));
}

TEST_F(SchedulerTest, AnErrorFailsRunningAndWaitingWork) {
  FakeBackend& backend = Start<ReportingBackend>();
  std::vector<Future<>> futures = SubmitReceives(3);
  Promise<> never;
  futures.push_back(Submit(OpKind::kRecv, never.future()));
  futures.push_back(Submit(OpKind::kBarrier, never.future()));
  backend.to_finish = {1, 2};
  backend.failing = 1;
  for (const Future<>& future : futures) {
    ASSERT_TRUE(future.IsReady());
    EXPECT_THAT(future.Wait(),
                FailsWith(absl::StatusCode::kDataLoss, "broken"));
  }
}

TEST_F(SchedulerTest, PollsOnlyTheOldestEventOnADevice) {
  auto& backend = Start<QueueingBackend>();
  FakeDevice::FakeStream& stream = *backend.device->stream;
  const std::vector<Future<>> receives = SubmitReceives(kCount);
  for (int i = 0; i < kCount; ++i) {
    backend.to_finish = {i};
    ASSERT_FALSE(receives[i].IsReady());
    stream.events[i]->Pass();
    ASSERT_TRUE(receives[i].IsReady());
  }
  EXPECT_LT(stream.polls, kLinear);
}

TEST_F(SchedulerTest, APollDoesNotAdvanceAllUnconfirmedWork) {
  auto& backend = Start<QueueingBackend>();
  const std::vector<Future<>> receives = SubmitReceives(kCount);
  for (const auto& event : backend.device->stream->events) event->Pass();
  for (int i = 0; i < kCount - 1; ++i) {
    backend.to_finish = {i};
    ASSERT_TRUE(receives[i].IsReady());
  }
  EXPECT_LT(backend.advances, 2 * kLinear);
}

TEST_F(SchedulerTest, PollsReachAllUnconfirmedWorkInTurn) {
  auto& backend = Start<QueueingBackend>();
  const std::vector<Future<>> receives = SubmitReceives(100);
  for (const auto& event : backend.device->stream->events) event->Pass();
  for (int i = 0; i < 100; ++i) {
    const int number = i * 37 % 100;
    backend.to_finish = {number};
    for (int polls = 0; !receives[number].IsReady(); ++polls) {
      ASSERT_LT(polls, 100);
    }
  }
}

TEST_F(SchedulerTest, ADeviceBackendMayConfirmWorkOutOfOrder) {
  auto& backend = Start<QueueingBackend>();
  const std::vector<Future<>> receives = SubmitReceives(3);
  backend.device->stream->events[0]->Pass();
  backend.device->stream->events[1]->Pass();
  backend.to_finish = {1, 2};
  const std::vector<bool> ready = {receives[0].IsReady(), receives[1].IsReady(),
                                   receives[2].IsReady()};
  EXPECT_THAT(ready, ElementsAre(false, true, false));

  // An event that stayed pending would keep the scheduler alive, through the
  // callback that the scheduler has added to it.
  backend.device->stream->events[2]->Pass();
  EXPECT_TRUE(receives[2].IsReady());
}

class InlineTest : public SchedulerTest {
 protected:
  std::optional<Future<>> TryAllReduce(const Tensor& tensor) {
    return scheduler_->TryIssueInline({.kind = OpKind::kAllReduce,
                                       .input = {&tensor, 1},
                                       .output = {&tensor, 1}});
  }

  static Tensor Floats(int64_t count) {
    return Tensor::Empty({count}, DType::kFloat32).value();
  }

  PolledBackend& backend_ = Start<PolledBackend>();
  const Tensor tensor_ = Floats(4);
};

TEST_F(InlineTest, ASmallCollectiveWhosePeersArriveInTimeHasNoSharedState) {
  backend_.stalls = 10;
  const Future<> future =
      TryAllReduce(tensor_).value_or(Future<>(DataLoss("")));
  EXPECT_FALSE(future.state());
  EXPECT_EQ(tensor_.storage().version(), 1);
  EXPECT_EQ(scheduler_->num_collectives(), 1);
  const FlightRecord record = scheduler_->flight_record();
  ASSERT_EQ(record.operations.size(), 1);
  EXPECT_EQ(record.operations[0].state, OperationRecord::State::kSucceeded);
  EXPECT_EQ(record.operations[0].bytes, tensor_.nbytes());
}

TEST_F(InlineTest, OtherwiseItIsQueuedAndHoldsItsTensor) {
  backend_.stalls = 100'000;
  const Future<> future = TryAllReduce(tensor_).value_or(Future<>());
  EXPECT_FALSE(future.IsReady());
  EXPECT_FALSE(tensor_.storage().is_unique());
  EXPECT_FALSE(TryAllReduce(tensor_)) << "it must not overtake pending work";
  backend_.stalls = 0;
  EXPECT_TRUE(future.IsReady());
  EXPECT_TRUE(tensor_.storage().is_unique());
}

TEST_F(InlineTest, ALargeCollectiveIsAdvancedOnlyOnce) {
  backend_.stalls = 1;
  EXPECT_TRUE(TryAllReduce(Floats(1 << 20)));
  EXPECT_EQ(backend_.advances, 1);
}

TEST_F(InlineTest, SoIsAReceive) {
  backend_.stalls = 1;
  const TransferRequest receive = {&tensor_, /*sends=*/false, /*peer=*/1};
  const Future<> future =
      scheduler_
          ->TryIssueInline({.kind = OpKind::kRecv, .transfers = {&receive, 1}})
          .value_or(Future<>());
  EXPECT_EQ(backend_.advances, 1);
  EXPECT_TRUE(future.state() && future.IsReady());
}

TEST_F(InlineTest, AnErrorFailsTheCallAndTheGroup) {
  backend_.stalls = 2;
  backend_.error = absl::DataLossError("broken");
  EXPECT_THAT(TryAllReduce(tensor_).value_or(Future<>()).Wait(),
              FailsWith(absl::StatusCode::kDataLoss, "AllReduce #0.*broken"));
  EXPECT_FALSE(TryAllReduce(tensor_));
  EXPECT_THAT(Submit(OpKind::kBarrier).Wait(),
              FailsWith(absl::StatusCode::kDataLoss, "has failed"));
}

}  // namespace
}  // namespace tandem::c10d
