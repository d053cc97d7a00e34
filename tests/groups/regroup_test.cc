// Regrouping when more goes wrong meanwhile, and the flight record.

#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <map>
#include <set>
#include <string>
#include <tuple>
#include <vector>

#include "nlohmann/json.hpp"
#include "tandem/core/os/unique_id.h"
#include "tandem/tests/harness/matchers.h"
#include "tandem/tests/harness/ranks.h"

namespace tandem::test {
namespace {

using absl::StatusCode;
using c10d::OperationRecord;
using c10d::OpKind;
using c10d::ProcessGroup;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::FieldsAre;
using ::testing::HasSubstr;

absl::StatusOr<std::vector<int>> MembersOf(
    const absl::StatusOr<ProcessGroup>& group) {
  TANDEM_RETURN_IF_ERROR(group.status());
  TANDEM_RETURN_IF_ERROR(group->Barrier().Wait());
  return std::vector(group->parent_ranks().begin(),
                     group->parent_ranks().end());
}

enum class Moment { kBeforeItCalls, kInItsBackend, kInPublish };

// Rank 3 dies first, and then `second`.
absl::StatusOr<std::vector<int>> LoseTwo(const Rank& rank, int second,
                                         Moment moment) {
  bool regrouping = false;
  const auto die_at = [&](Moment now) {
    if (regrouping && rank.index() == second && now == moment) _exit(1);
  };
  const auto backend = [&](c10d::BackendContext& context) {
    die_at(Moment::kInItsBackend);
    return c10d::ShmBackend()(context);
  };
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group,
                          rank.Join({.backend = backend}));
  TANDEM_RETURN_IF_ERROR(group.Barrier().Wait());
  if (rank.index() == 3) _exit(1);
  EXPECT_FALSE(group.Barrier().Wait().ok());
  regrouping = true;
  die_at(Moment::kBeforeItCalls);
  // Longer than the test may take, so no loss may be waited out.
  return MembersOf(group.Regroup(
      {.patience = absl::Hours(1),
       .publish = [&](const ProcessGroup&) { die_at(Moment::kInPublish); }}));
}

TEST(RegroupTest, SurvivorsAgreeThoughAnotherRankDiesMeanwhile) {
  for (const int second : {0, 1}) {
    for (const Moment moment :
         {Moment::kBeforeItCalls, Moment::kInItsBackend, Moment::kInPublish}) {
      Ranks ranks(4, LoseTwo, second, moment);
      for (const int survivor : {1 - second, 2}) {
        EXPECT_THAT(ranks.outcome(survivor),
                    IsOkAndHolds(ElementsAre(1 - second, 2)));
      }
    }
  }
}

// Ends the process once a number of exchanges have returned.
class DoomedContext final : public c10d::BackendContext {
 public:
  DoomedContext(BackendContext& real, int exchanges)
      : real_(real), exchanges_(exchanges) {}

  int rank() const override { return real_.rank(); }
  int size() const override { return real_.size(); }
  absl::StatusOr<absl::Span<const c10d::Member>> members() override {
    return real_.members();
  }
  Deadline deadline() const override { return real_.deadline(); }
  std::shared_ptr<c10d::Store> store() const override { return real_.store(); }
  std::optional<std::string> store_host() const override { return {}; }
  absl::StatusOr<std::vector<std::string>> Exchange(
      std::string_view value) override {
    auto values = real_.Exchange(value);
    if (--exchanges_ == 0) _exit(1);
    return values;
  }

 private:
  BackendContext& real_;
  int exchanges_;
};

absl::StatusOr<std::vector<int>> LoseOneWhileGlooConnects(const Rank& rank,
                                                          int doomed,
                                                          int exchanges) {
  bool is_doomed = false;
  const auto backend = [&](c10d::BackendContext& real) {
    DoomedContext context(real, is_doomed ? exchanges : -1);
    auto made = c10d::GlooBackend()(context);
    if (is_doomed) _exit(1);
    return made;
  };
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group,
                          rank.Join({.backend = backend}));
  TANDEM_RETURN_IF_ERROR(rank.store()->Barrier("joined", 3, kPatience));
  is_doomed = rank.index() == doomed;
  return MembersOf(group.Regroup({.patience = absl::Hours(1)}));
}

TEST(RegroupTest, ADeathWhileGlooConnectsIsNotWaitedOut) {
  for (const int doomed : {0, 2}) {
    for (const int exchanges : {3, 4}) {
      Ranks ranks(3, LoseOneWhileGlooConnects, doomed, exchanges);
      const std::vector survivors = {doomed == 0 ? 1 : 0, doomed == 0 ? 2 : 1};
      for (const int survivor : survivors) {
        EXPECT_THAT(ranks.outcome(survivor), IsOkAndHolds(survivors));
      }
    }
  }
}

// Rank 1 closes the group and lives on, as one on another host would seem to.
absl::StatusOr<std::vector<int>> RegroupWithoutOneThatLeft(const Rank& rank,
                                                           bool on_gloo) {
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group,
                          rank.Join({.backend = on_gloo ? c10d::GlooBackend()
                                                        : c10d::ShmBackend()}));
  if (rank.index() == 1) {
    group.Close().IgnoreError();
    return rank.Await("never");
  }
  return MembersOf(group.Regroup({.patience = absl::Hours(1)}));
}

TEST(RegroupTest, DoesNotWaitForARankThatOnlyTheBackendSawLeave) {
  for (const bool on_gloo : {false, true}) {
    EXPECT_THAT(Ranks(2, RegroupWithoutOneThatLeft, on_gloo).outcome(0),
                IsOkAndHolds(ElementsAre(0)));
  }
}

absl::Status DivideAfterRegrouping(const Rank& rank) {
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup first,
                          rank.Join({.creation_timeout = absl::Seconds(3)}));
  TANDEM_RETURN_IF_ERROR(rank.store()->Barrier("joined", 2, kPatience));
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group,
                          first.Regroup({.patience = absl::Hours(1)}));
  return rank.index() == 0 ? rank.Await("never")
                           : group.Subgroup({0, 1}).status();
}

TEST(RegroupTest, TheNewGroupKeepsTheOldTimeoutForCreation) {
  EXPECT_THAT(Ranks(2, DivideAfterRegrouping).outcome(1),
              FailsWith(StatusCode::kDeadlineExceeded, "within 3s"));
}

TEST(RegroupTest, RefusesAStoreThatHasRestarted) {
  auto server = c10d::TcpStoreServer::Start().value();
  const int port = server->port();
  const auto store = c10d::TcpStore::Connect("127.0.0.1", port).value();
  ASSERT_OK_AND_ASSIGN(
      const ProcessGroup group,
      c10d::InitProcessGroup({.rank = 0, .size = 1, .store = store}));
  server.reset();
  store->Set("drops the old connection", "").IgnoreError();
  ASSERT_OK_AND_ASSIGN(server, c10d::TcpStoreServer::Start("127.0.0.1", port));
  EXPECT_THAT(group.Regroup(),
              FailsWith(StatusCode::kUnavailable, "has lost the group's keys"));
}

absl::StatusOr<std::vector<int>> ComeLate(const Rank& rank, int min_size) {
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group, rank.Join());
  if (rank.index() == 0) TANDEM_RETURN_IF_ERROR(rank.Await("done"));
  if (rank.index() != 0) {
    rank.Open("here " + std::to_string(rank.index()));
    TANDEM_RETURN_IF_ERROR(
        rank.Await("here " + std::to_string(3 - rank.index())));
  }
  auto members = MembersOf(
      group.Regroup({.patience = absl::Seconds(2), .min_size = min_size}));
  EXPECT_THAT(group.Regroup(), FailsWith(StatusCode::kFailedPrecondition,
                                         "called on this group before"));
  rank.Open("done");
  return members;
}

TEST(RegroupTest, ARankThatComesLateIsLeftOutAndFormsNoGroupOfItsOwn) {
  EXPECT_THAT(RunRanks(3, ComeLate, 1),
              ElementsAre(FailsWith(StatusCode::kAborted,
                                    "rank 0 was left out: ranks 1-2 went on"),
                          IsOkAndHolds(ElementsAre(1, 2)),
                          IsOkAndHolds(ElementsAre(1, 2))));
}

absl::Status BeTooFew(const Rank& rank) {
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group, rank.Join());
  TANDEM_RETURN_IF_ERROR(group.Barrier().Wait());
  if (rank.index() == 0) _exit(1);
  EXPECT_FALSE(group.Barrier().Wait().ok());
  return group.Regroup({.patience = absl::Hours(1), .min_size = 2}).status();
}

TEST(RegroupTest, NeedsEnoughRanksAndALiveStore) {
  EXPECT_THAT(RunRanks(2, BeTooFew)[1],
              FailsWith(StatusCode::kFailedPrecondition,
                        "only rank 1 can go on, and at least 2"));
  RanksOptions options(2);
  options.rank_zero_hosts = true;
  EXPECT_THAT(
      RunRanks(options, BeTooFew)[1],
      FailsWith(StatusCode::kUnavailable, "Regroup: it needs a live store"));
}

absl::Status DivideWithoutADeadRank(const Rank& rank, int dead) {
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group, rank.Join());
  TANDEM_RETURN_IF_ERROR(group.Barrier().Wait());
  if (rank.index() == dead) _exit(1);
  return group.Subgroup({0, 1, 2}).status();
}

TEST(RegroupTest, ASubgroupDoesNotWaitForADeadMember) {
  for (const int dead : {0, 1}) {
    EXPECT_THAT(RunRanks(3, DivideWithoutADeadRank, dead)[2],
                FailsWith(StatusCode::kUnavailable,
                          "rank " + std::to_string(dead) + " .* died"));
  }
}

using Entry =
    std::tuple<OpKind, uint64_t, uint64_t, int, OperationRecord::State>;

absl::StatusOr<std::vector<Entry>> RecordAfterManyBarriers(const Rank& rank) {
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group, rank.Join());
  const Tensor tensor = Tensor::Zeros({6}, DType::kInt16).value();
  const int64_t before = absl::GetCurrentTimeNanos();
  for (int i = 0; i < 300; ++i) TANDEM_RETURN_IF_ERROR(group.Barrier().Wait());
  TANDEM_RETURN_IF_ERROR(group.AllToAll(tensor, *tensor.Clone()).Wait());
  TANDEM_RETURN_IF_ERROR((rank.index() == 0 ? group.RecvFromAny(tensor, nullptr)
                                            : group.Send(tensor, 0))
                             .Wait());
  if (rank.index() == 1) return rank.Await("never");
  group.AllReduce(tensor);
  group.Broadcast(tensor, 1);
  const std::vector<OperationRecord> operations =
      group.flight_record().operations;
  const int64_t after = absl::GetCurrentTimeNanos();
  group.Abort("done");
  EXPECT_EQ(operations.size(), c10d::FlightRecord::kLength + 2);
  std::vector<Entry> last;
  for (const OperationRecord& one : absl::MakeSpan(operations).last(5)) {
    EXPECT_TRUE(before <= one.issued_nanos &&
                one.issued_nanos <= one.ended_nanos &&
                one.ended_nanos <= after);
    last.emplace_back(one.signature.kind, one.signature.sequence, one.bytes,
                      one.peer, one.state);
  }
  return last;
}

TEST(FlightRecordTest, KeepsTheLastOperationsAndThosePending) {
  using enum OperationRecord::State;
  EXPECT_THAT(Ranks(2, RecordAfterManyBarriers).outcome(0),
              IsOkAndHolds(ElementsAre(
                  Entry(OpKind::kBarrier, 299, 0, -1, kSucceeded),
                  Entry(OpKind::kAllToAll, 300, 12, -1, kSucceeded),
                  Entry(OpKind::kRecv, 0, 12, 1, kSucceeded),
                  Entry(OpKind::kAllReduce, 301, 12, -1, kRunning),
                  Entry(OpKind::kBroadcast, 302, 12, -1, kWaiting))));
}

absl::Status IdleThroughAnAbort(const Rank& rank, bool closes) {
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group, rank.Join());
  if (rank.index() == 1) {
    group.Abort(std::string_view("one\0two", 7));
    rank.Open("aborted");
  }
  TANDEM_RETURN_IF_ERROR(rank.Await("aborted"));
  return closes ? group.Close() : group.flight_record().failure;
}

TEST(FlightRecordTest, AnIdleRankLearnsOfAnAbortWhenItLooksOrCloses) {
  for (const bool closes : {false, true}) {
    EXPECT_THAT(RunRanks(2, IdleThroughAnAbort, closes)[0],
                FailsWith(StatusCode::kCancelled, "aborted: one two"));
  }
}

absl::Status FailWithAFolder(const Rank& rank, const std::string& folder) {
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group,
                          rank.Join({.flight_record_folder = folder}));
  TANDEM_RETURN_IF_ERROR(JoinAll({group.Barrier(), group.Barrier()}).Wait());
  rank.Open("passed " + std::to_string(rank.index()));
  if (rank.index() == 2 && rank.Await("passed 0").ok() &&
      rank.Await("passed 1").ok()) {
    group.Abort("\"}] \\ \n caf\xC3\xA9 \xFF");
  }
  return group.Recv(Tensor(), (rank.index() + 1) % 3).Wait();
}

TEST(FlightRecordTest, AFailureLeavesOneTraceWithATrackForEachRank) {
  const std::filesystem::path folder = ::testing::TempDir() + UniqueId();
  ASSERT_THAT(RunRanks(3, FailWithAFolder, folder / "new"),
              Each(FailsWith(StatusCode::kCancelled, "aborted")));
  const std::vector<std::filesystem::path> files(
      std::filesystem::directory_iterator(folder / "new"), {});
  ASSERT_EQ(files.size(), 1);
  const nlohmann::json trace = nlohmann::json::parse(std::ifstream(files[0]));
  std::map<int, std::string> phases;
  for (const nlohmann::json& event : trace["traceEvents"]) {
    phases[event["pid"]] += event["ph"];
    // Viewers read a fraction as a double, which is too coarse for the date.
    EXPECT_FALSE(event.contains("ts") && event["ts"].is_number_float());
    if (event["ph"] != "i") continue;
    EXPECT_THAT(event["args"]["cause"].get<std::string>(),
                HasSubstr("\"}] \\ \n caf\xC3\xA9 \xEF\xBF\xBD"));
  }
  EXPECT_THAT(phases,
              ElementsAre(FieldsAre(1, "MMXXbei"), FieldsAre(2, "MMXXbei"),
                          FieldsAre(3, "MMXXi")));

  const std::string notes = folder / "notes";
  std::ofstream(notes) << "mine";
  EXPECT_THAT(AddToChromeTrace(notes, c10d::FlightRecord()),
              FailsWith(StatusCode::kFailedPrecondition, "something other"));
  EXPECT_EQ(std::filesystem::file_size(notes), 4);
  EXPECT_THAT(RunRanks(1, FailWithAFolder, notes)[0].message(),
              HasSubstr("cannot write flight records in"));
  std::filesystem::remove_all(folder);
}

}  // namespace
}  // namespace tandem::test
