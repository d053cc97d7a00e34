// Tests ProcessGroup::Regroup when more goes wrong while it runs, and the
// flight record, which lists a rank's recent operations.
//
// Many cases give Regroup a timeout of an hour, longer than the test may take.
// They pass only if it detects each lost rank instead of waiting for it.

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

// Checks with a barrier that a new group works, and returns its members' ranks
// in the parent group.
absl::StatusOr<std::vector<int>> MembersOf(
    const absl::StatusOr<ProcessGroup>& group) {
  TANDEM_RETURN_IF_ERROR(group.status());
  TANDEM_RETURN_IF_ERROR(group->Barrier().Wait());
  return std::vector(group->parent_ranks().begin(),
                     group->parent_ranks().end());
}

// The points of regrouping at which a rank can be made to die: before it calls
// Regroup, in the new group's backend factory, or in the `publish` callback.
enum class Moment { kBeforeItCalls, kInItsBackend, kInPublish };

// Has rank 3 die, and then rank `second` too, at `moment` of the regrouping
// that follows. The survivors return the old ranks of the new group's members.
absl::StatusOr<std::vector<int>> RegroupWhileASecondRankDies(const Rank& rank,
                                                             int second,
                                                             Moment moment) {
  bool regrouping = false;
  const auto die_at = [&](Moment when) {
    if (regrouping && rank.index() == second && when == moment) _exit(1);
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
  return MembersOf(group.Regroup(
      {.patience = absl::Hours(1),
       .publish = [&](const ProcessGroup&) { die_at(Moment::kInPublish); }}));
}

TEST(RegroupTest, SurvivorsAgreeThoughAnotherRankDiesMeanwhile) {
  for (const int second : {0, 1}) {
    for (const Moment moment :
         {Moment::kBeforeItCalls, Moment::kInItsBackend, Moment::kInPublish}) {
      Ranks ranks(4, RegroupWhileASecondRankDies, second, moment);
      for (const int survivor : {1 - second, 2}) {
        EXPECT_THAT(ranks.outcome(survivor),
                    IsOkAndHolds(ElementsAre(1 - second, 2)));
      }
    }
  }
}

// Wraps a real context, and exits the process as soon as `exchanges` calls of
// Exchange have returned. With a negative number it never does.
class DyingContext final : public c10d::BackendContext {
 public:
  DyingContext(BackendContext& real, int exchanges)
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

// Regroups three ranks over Gloo. Rank `victim` dies while the new backend is
// being set up: after `exchanges` exchanges through the store, or at the latest
// when its factory ends. The survivors return the members' old ranks.
absl::StatusOr<std::vector<int>> LoseOneWhileGlooConnects(const Rank& rank,
                                                          int victim,
                                                          int exchanges) {
  bool is_victim = false;
  const auto backend = [&](c10d::BackendContext& real) {
    DyingContext context(real, is_victim ? exchanges : -1);
    auto made = c10d::GlooBackend()(context);
    if (is_victim) _exit(1);
    return made;
  };
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group,
                          rank.Join({.backend = backend}));
  TANDEM_RETURN_IF_ERROR(rank.store()->Barrier("joined", 3, kPatience));
  is_victim = rank.index() == victim;
  return MembersOf(group.Regroup({.patience = absl::Hours(1)}));
}

TEST(RegroupTest, ADeathWhileGlooConnectsIsNotWaitedOut) {
  for (const int victim : {0, 2}) {
    for (const int exchanges : {3, 4}) {
      Ranks ranks(3, LoseOneWhileGlooConnects, victim, exchanges);
      const std::vector survivors = {victim == 0 ? 1 : 0, victim == 0 ? 2 : 1};
      for (const int survivor : survivors) {
        EXPECT_THAT(ranks.outcome(survivor), IsOkAndHolds(survivors));
      }
    }
  }
}

// Has rank 1 close the group and stay alive, so that only the backend knows
// that it has left, as with a rank on another host. Rank 0 regroups, and
// returns the members' old ranks.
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

// Regroups a group whose creation timeout is 3 seconds. Rank 1 then returns the
// status of creating a subgroup, to which rank 0 never comes.
absl::Status MakeSubgroupAfterRegrouping(const Rank& rank) {
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup first,
                          rank.Join({.creation_timeout = absl::Seconds(3)}));
  TANDEM_RETURN_IF_ERROR(rank.store()->Barrier("joined", 2, kPatience));
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group,
                          first.Regroup({.patience = absl::Hours(1)}));
  return rank.index() == 0 ? rank.Await("never")
                           : group.Subgroup({0, 1}).status();
}

TEST(RegroupTest, TheNewGroupKeepsTheOldTimeoutForCreation) {
  EXPECT_THAT(Ranks(2, MakeSubgroupAfterRegrouping).outcome(1),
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

// Has ranks 1 and 2 regroup with a short timeout, and rank 0 call Regroup only
// after they have finished. Returns the members' old ranks, or the error.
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

// Has rank 0 of two die. Rank 1 returns the status of a Regroup that requires
// two survivors.
absl::Status RegroupWithTooFew(const Rank& rank) {
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group, rank.Join());
  TANDEM_RETURN_IF_ERROR(group.Barrier().Wait());
  if (rank.index() == 0) _exit(1);
  EXPECT_FALSE(group.Barrier().Wait().ok());
  return group.Regroup({.patience = absl::Hours(1), .min_size = 2}).status();
}

TEST(RegroupTest, NeedsEnoughRanksAndALiveStore) {
  EXPECT_THAT(RunRanks(2, RegroupWithTooFew)[1],
              FailsWith(StatusCode::kFailedPrecondition,
                        "only rank 1 can go on, and at least 2"));
  RanksOptions options(2);
  options.rank_zero_hosts = true;
  EXPECT_THAT(
      RunRanks(options, RegroupWithTooFew)[1],
      FailsWith(StatusCode::kUnavailable, "Regroup: it needs a live store"));
}

// Has rank `dead` exit. The others return the status of creating a subgroup
// that includes it.
absl::Status MakeSubgroupWithADeadRank(const Rank& rank, int dead) {
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group, rank.Join());
  TANDEM_RETURN_IF_ERROR(group.Barrier().Wait());
  if (rank.index() == dead) _exit(1);
  return group.Subgroup({0, 1, 2}).status();
}

TEST(RegroupTest, ASubgroupDoesNotWaitForADeadMember) {
  for (const int dead : {0, 1}) {
    EXPECT_THAT(RunRanks(3, MakeSubgroupWithADeadRank, dead)[2],
                FailsWith(StatusCode::kUnavailable,
                          "rank " + std::to_string(dead) + " .* died"));
  }
}

// The fields of an OperationRecord that the test compares: its kind, sequence
// number, bytes, peer and state.
using Entry =
    std::tuple<OpKind, uint64_t, uint64_t, int, OperationRecord::State>;

// Runs more operations than the flight record holds, and then leaves two
// collectives pending on rank 0, since rank 1 idles. Rank 0 returns the last
// five entries of its record.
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
  for (const OperationRecord& record : absl::MakeSpan(operations).last(5)) {
    EXPECT_TRUE(before <= record.issued_nanos &&
                record.issued_nanos <= record.ended_nanos &&
                record.ended_nanos <= after);
    last.emplace_back(record.signature.kind, record.signature.sequence,
                      record.bytes, record.peer, record.state);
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

// Has rank 1 abort, with a reason that contains a null byte, while rank 0 has
// nothing pending. Returns the failure as Close reports it if `closes`, and
// otherwise as the flight record does.
absl::Status IdleThroughAnAbort(const Rank& rank, bool closes) {
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group, rank.Join());
  if (rank.index() == 1) {
    group.Abort(std::string_view("one\0two", 7));
    rank.Open("aborted");
  }
  TANDEM_RETURN_IF_ERROR(rank.Await("aborted"));
  return closes ? group.Close() : group.flight_record().failure;
}

TEST(FlightRecordTest, AnIdleRankLearnsOfAnAbortWhenItPollsOrCloses) {
  for (const bool closes : {false, true}) {
    EXPECT_THAT(RunRanks(2, IdleThroughAnAbort, closes)[0],
                FailsWith(StatusCode::kCancelled, "aborted: one two"));
  }
}

// Fails a group that writes its flight records to `folder`. After two barriers,
// rank 2 aborts with a reason that needs escaping in JSON and is not valid
// UTF-8. Returns the status of a receive that no rank's send matches.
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
  // The phases of each track's events, in the Chrome trace format: M is
  // metadata, X a barrier, b and e the ends of the receive, and i the failure.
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

  // A file that is not a trace must be left alone, and cannot serve as a
  // folder.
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
