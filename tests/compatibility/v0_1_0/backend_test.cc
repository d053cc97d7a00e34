// Uses what //c10d:backend declared in release 0.1.0, as a backend's author
// would.

#include "tandem/c10d/backend.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "gtest/gtest.h"
#include "tandem/c10d/doorbell.h"
#include "tandem/c10d/fault.h"
#include "tandem/c10d/flight_record.h"
#include "tandem/c10d/member.h"
#include "tandem/c10d/operation.h"
#include "tandem/c10d/signature.h"
#include "tests/compatibility/v0_1_0/helpers.h"

namespace tandem::compatibility {
namespace {

using c10d::Member;
using c10d::OpKind;
using c10d::Progress;

// A backend for a group of one, with only the methods that it must have. Each
// operation stalls once, moves once, and is then done.
class MinimalBackend : public c10d::Backend {
 public:
  std::string_view name() const override { return "own"; }
  c10d::Doorbell& doorbell() override { return doorbell_; }
  void Begin(c10d::Operation& /*operation*/) override { advances_ = 0; }

  absl::StatusOr<Progress> Advance(c10d::Operation& operation) override {
    doorbell_.Ring();
    if (++advances_ == 1) return Progress::kStalled;
    if (advances_ == 2) return Progress::kMoved;
    TANDEM_RETURN_IF_ERROR(c10d::CheckAgreement({operation.signature}));
    const c10d::Bytes sent = operation.To(0);
    const c10d::Bytes received = operation.From(0);
    if (sent.data() != received.data()) {
      std::copy(sent.begin(), sent.end(), received.begin());
    }
    return stream().is_cpu() ? Progress::kDone : Progress::kQueued;
  }

  absl::Status CheckPeers() override { return absl::OkStatus(); }
  absl::Status BlameStragglers(const c10d::Operation& /*operation*/) override {
    return DeadlineExceeded("overdue");
  }
  void Fail(const absl::Status& /*cause*/) override {}
  void Close() override {}

 private:
  c10d::Doorbell doorbell_;
  int advances_ = 0;
};

// Overrides the optional methods too, and has no barrier.
class FullBackend final : public MinimalBackend {
 public:
  absl::Status Supports(const c10d::Operation& operation) const override {
    if (operation.kind() == OpKind::kBarrier) return Unimplemented("barrier");
    return Backend::Supports(operation);
  }
  Allocator allocator() const override { return Backend::allocator(); }
  Stream stream() const override { return Backend::stream(); }
  void Expect(c10d::Operation& operation) override {
    Backend::Expect(operation);
  }
  bool AreTransfersQuiet() override { return Backend::AreTransfersQuiet(); }
  bool HasLeft(int rank) const override { return Backend::HasLeft(rank); }
};

// A context such as a backend's unit test would give its factory.
class ContextOfOne final : public c10d::BackendContext {
 public:
  int rank() const override { return 0; }
  int size() const override { return 1; }
  absl::StatusOr<absl::Span<const Member>> members() override {
    return absl::MakeConstSpan(&self_, 1);
  }
  Deadline deadline() const override { return Deadline::After(kTimeout); }
  absl::StatusOr<std::vector<std::string>> Exchange(
      std::string_view value) override {
    return std::vector{std::string(value)};
  }
  std::shared_ptr<c10d::Store> store() const override { return store_; }
  std::optional<std::string> store_host() const override { return {}; }

 private:
  const Member self_ = Member::ThisProcess(0);
  const std::shared_ptr<c10d::Store> store_ =
      std::make_shared<c10d::MemoryStore>();
};

// Checks the context of a group of one, and returns a FullBackend.
absl::StatusOr<std::unique_ptr<c10d::Backend>> NewFullBackend(
    c10d::BackendContext& context) {
  EXPECT_TRUE(context.rank() == 0 && context.size() == 1);
  EXPECT_EQ(context.members().value().size(), 1);
  EXPECT_EQ(context.Exchange("a").value().at(0), "a");
  EXPECT_FALSE(context.store()->Check({"a"}).value());
  EXPECT_FALSE(context.deadline().Expired() || context.store_host());
  return std::make_unique<FullBackend>();
}

TEST(OwnBackendTest, RunsUnderAGroup) {
  const c10d::ProcessGroup full = GroupOfOne(NewFullBackend);
  EXPECT_EQ(full.backend_name(), "own");
  const Tensor output = Floats({0});
  EXPECT_TRUE(Succeeds(full.AllGather(Floats({3}), output)));
  EXPECT_TRUE(Holds(output, {3}));
  EXPECT_TRUE(absl::IsUnimplemented(full.Barrier().Wait()));

  const c10d::ProcessGroup minimal = GroupOfOne(
      [](c10d::BackendContext&) { return std::make_unique<MinimalBackend>(); });
  EXPECT_TRUE(Succeeds(minimal.Barrier()));
}

TEST(OwnBackendTest, FactoriesTakeAContextOfOnesOwn) {
  ContextOfOne context;
  EXPECT_TRUE(NewFullBackend(context).ok());
  const auto shm = c10d::ShmBackend()(context).value();
  EXPECT_EQ(shm->name(), "shm");
  shm->Close();
}

TEST(OwnBackendTest, Doorbell) {
  c10d::Doorbell doorbell;
  const c10d::Doorbell::Ticket ticket = doorbell.Listen();
  EXPECT_TRUE(doorbell.HasListener());
  doorbell.Ring();
  doorbell.Wait(ticket, Deadline::Never());
  EXPECT_FALSE(doorbell.HasListener());
}

TEST(OwnBackendTest, Signatures) {
  std::string kinds;
  for (const OpKind kind :
       {OpKind::kBarrier, OpKind::kBroadcast, OpKind::kAllReduce,
        OpKind::kReduce, OpKind::kAllGather, OpKind::kGather, OpKind::kScatter,
        OpKind::kReduceScatter, OpKind::kAllToAll, OpKind::kRefused,
        OpKind::kSend, OpKind::kRecv, OpKind::kBatch}) {
    EXPECT_FALSE(c10d::NameOf(kind).empty());
    kinds += c10d::Reduces(kind) ? 'r' : c10d::IsCollective(kind) ? 'c' : 't';
  }
  EXPECT_EQ(kinds, "ccrrcccrccttt");

  const c10d::Signature signature = {
      .sequence = 7,
      .count = 1024,
      .root = 0,
      .kind = OpKind::kAllReduce,
      .dtype_code = static_cast<uint8_t>(DType::kFloat32),
      .op_code = static_cast<uint8_t>(c10d::ReduceOp::kSum),
      .uneven = 0};
  EXPECT_TRUE(signature.dtype() == DType::kFloat32 &&
              signature.op() == ReduceOp::kSum);
  EXPECT_TRUE(signature.is_shared() && signature != c10d::Signature());
  EXPECT_EQ(signature.Describe(), "AllReduce #7 (sum of 1024 float32)");
  EXPECT_TRUE(absl::IsFailedPrecondition(
      c10d::CheckAgreement({signature, c10d::Signature()})));
}

TEST(OwnBackendTest, Operations) {
  std::array<std::byte, 4> memory = {};
  const c10d::Bytes bytes = absl::MakeSpan(memory);
  const c10d::Transfer transfer = {.sends = false,
                                   .peer = 1,
                                   .tag = 0,
                                   .dtype = DType::kInt32,
                                   .bytes = bytes,
                                   .done = false};
  const c10d::Operation operation = {.signature = {.kind = OpKind::kRecv},
                                     .rank = 0,
                                     .ranks = 2,
                                     .input = {},
                                     .output = bytes,
                                     .input_ends = {},
                                     .output_ends = {},
                                     .transfers = {transfer}};
  EXPECT_TRUE(operation.tensor().data() == memory.data());
  EXPECT_FALSE(operation.Describe().empty());
  EXPECT_TRUE(c10d::RanksAtFault(operation.BlameAwaitedPeers(
                  {Member::ThisProcess(0), Member::ThisProcess(1)})) ==
              std::vector{1});
  EXPECT_TRUE(Succeeds(
      c10d::Transfer::CheckFit(1, DType::kInt32, 4, 0, DType::kInt32, 4)));
  static_assert(c10d::kAnyRank < -1);
}

TEST(OwnBackendTest, MembersAndFaults) {
  const Member self = Member::ThisProcess(0);
  const Member remote = {.rank = 2,
                         .pid = 4711,
                         .host = "node7",
                         .kernel_id = "kernel",
                         .network_id = "network",
                         .pid_space_id = "pids",
                         .core_mask = "\x03"};
  EXPECT_EQ(remote.Describe(), "rank 2 (pid 4711 on node7)");
  EXPECT_TRUE(Member::Parse(self.Serialize()).value().IsSameProcessAs(self));
  EXPECT_FALSE(self.IsLocalTo(remote) || c10d::AreOnOneHost({self, remote}));
  EXPECT_FALSE(self.SeesDead(remote) || self.SeesStopped(remote));
  EXPECT_EQ(c10d::CoreShare({self, remote}, 1), 2.0);
  EXPECT_TRUE(absl::IsUnavailable(remote.ClosedTooSoon()));
  EXPECT_TRUE(absl::IsDeadlineExceeded(remote.Absent("is late", std::nullopt)));

  const absl::Status both =
      c10d::JoinFaults({remote.Died(), c10d::Blame(Unavailable("a"), {0})});
  EXPECT_TRUE(c10d::RanksAtFault(both) == std::vector({0, 2}));
  EXPECT_EQ(c10d::DecodeStatus(c10d::EncodeStatus(both)), both);
  EXPECT_TRUE(c10d::EncodeStatus(both, 64).size() <= 64);
  EXPECT_EQ(c10d::DescribeRanks({0, 3, 4, 5}), "ranks 0, 3-5");
}

TEST(OwnBackendTest, FlightRecords) {
  using State = c10d::OperationRecord::State;
  c10d::FlightRecord record = {.self = Member::ThisProcess(0),
                               .operations = {},
                               .failure = absl::OkStatus()};
  for (const State state :
       {State::kSucceeded, State::kFailed, State::kRunning, State::kWaiting}) {
    record.operations.push_back({.signature = {.kind = OpKind::kSend},
                                 .bytes = 4,
                                 .peer = 1,
                                 .state = state,
                                 .issued_nanos = 1000,
                                 .ended_nanos = 2000});
  }
  static_assert(c10d::FlightRecord::kLength >= 256);
  EXPECT_TRUE(c10d::ToChromeTrace({record}).find("Send") != std::string::npos);
  const std::string path = NewPath("flight.json");
  EXPECT_TRUE(Succeeds(c10d::AddToChromeTrace(path, record)));
  EXPECT_TRUE(ReadFile(path).find("Send") != std::string::npos);
}

}  // namespace
}  // namespace tandem::compatibility
