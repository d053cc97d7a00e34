// Tests ProcessGroup::Grow and InitOptions::join. In each job the harness's
// first processes form the first group, and the others join it.

#include <unistd.h>

#include <cstdlib>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "tandem/c10d/fault.h"
#include "tandem/c10d/job/job_keys.h"
#include "tandem/c10d/job/job_record.h"
#include "tandem/tests/harness/matchers.h"
#include "tandem/tests/harness/ranks.h"

namespace tandem::test {
namespace {

using absl::StatusCode;
using c10d::ProcessGroup;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::EndsWith;
using ::testing::Eq;

// Puts the first `members` processes in the first group. Each other one joins.
absl::StatusOr<ProcessGroup> FormOrJoin(const Rank& rank, int members,
                                        c10d::InitOptions options = {}) {
  options.join = rank.index() >= members;
  if (!*options.join) {
    options.rank = rank.index();
    options.size = members;
  }
  return rank.Join(std::move(options));
}

// Blocks until a process has asked to join.
absl::Status AwaitAJoiner(const Latches& latches) {
  return latches.store()->Wait({c10d::JobKeys{"default"}.Waiting()}, kPatience);
}

// Calls Grow until it gives a new group, and replaces `group` with that.
absl::Status GrowOnce(ProcessGroup& group,
                      const c10d::GrowOptions& options = {}) {
  while (true) {
    TANDEM_ASSIGN_OR_RETURN(const auto grown, group.Grow(options));
    if (!grown) continue;
    group = *grown;
    return absl::OkStatus();
  }
}

// Returns the harness's index of each member, by rank.
absl::StatusOr<std::vector<int>> IndicesIn(const ProcessGroup& group,
                                           const Rank& rank) {
  int index = rank.index();
  std::vector<int> all(group.size());
  TANDEM_RETURN_IF_ERROR(
      group
          .AllGather(Tensor::Borrow(absl::MakeSpan(&index, 1)),
                     Tensor::Borrow(absl::MakeSpan(all)))
          .Wait());
  return all;
}

absl::StatusOr<std::vector<int>> AdmitOne(const Rank& rank,
                                          const std::string& backend) {
  TANDEM_ASSIGN_OR_RETURN(
      ProcessGroup group,
      FormOrJoin(rank, 2, {.backend = *c10d::BackendByName(backend)}));
  if (rank.index() < 2) {
    const ProcessGroup first = group;
    TANDEM_RETURN_IF_ERROR(GrowOnce(group));
    EXPECT_THAT(group.parent_ranks(), ElementsAre(0, 1, -1));
    EXPECT_THAT(first.Barrier().Wait(),
                FailsWith(StatusCode::kFailedPrecondition, "is closed"));
    EXPECT_OK(first.Close());
  }
  EXPECT_GE(group.epoch(), 1);
  EXPECT_EQ(group.initial_size(), 2);
  return IndicesIn(group, rank);
}

TEST(GrowTest, AJoinerComesAfterTheMembers) {
  for (const std::string backend : {"shm", "tcp", "gloo"}) {
    EXPECT_THAT(RunRanks(3, AdmitOne, backend),
                Each(IsOkAndHolds(ElementsAre(0, 1, 2))));
  }
}

// Has process 1 try to join with another backend than that of process 0.
absl::StatusOr<int> JoinWithAnotherBackend(const Rank& rank) {
  const auto backend = *c10d::BackendByName(rank.index() == 0 ? "shm" : "tcp");
  absl::StatusOr<ProcessGroup> group =
      FormOrJoin(rank, 1, {.backend = backend});
  TANDEM_RETURN_IF_ERROR(group.status());
  while (!rank.store()->Check({"refused"}).value()) {
    TANDEM_ASSIGN_OR_RETURN(const auto grown, group->Grow());
    if (grown) group = *grown;
  }
  return group->size();
}

TEST(GrowTest, AJoinerWithAnotherBackendIsToldSoAndTheJobGoesOn) {
  Ranks ranks(2, JoinWithAnotherBackend);
  EXPECT_THAT(ranks.outcome(1),
              FailsWith(StatusCode::kFailedPrecondition,
                        "rank 0 .* has shm, and rank 1 .* has tcp"));
  ASSERT_OK(ranks.store()->Set("refused", ""));
  EXPECT_THAT(ranks.outcome(0), IsOkAndHolds(1));
}

TEST(GrowTest, NeedsNoStoreWhileNobodyWaits) {
  auto server = c10d::TcpStoreServer::Start().value();
  ASSERT_OK_AND_ASSIGN(
      const ProcessGroup group,
      c10d::InitProcessGroup(
          {.rank = 0,
           .size = 1,
           .store = *c10d::TcpStore::Connect("127.0.0.1", server->port())}));
  server.reset();
  EXPECT_THAT(group.Grow(), IsOkAndHolds(Eq(std::nullopt)));
  EXPECT_EQ(group.num_collectives(), 1);
  EXPECT_THAT(group.Grow({.max_size = 0}),
              FailsWith(StatusCode::kInvalidArgument, "from 1 to max_size"));
}

TEST(GrowTest, AGroupBelowMinSizeFailsBeforeAnyoneJoins) {
  ASSERT_OK_AND_ASSIGN(
      const ProcessGroup group,
      c10d::InitProcessGroup({.rank = 0,
                              .size = 1,
                              .store = std::make_shared<c10d::MemoryStore>()}));
  EXPECT_THAT(group.Grow({.min_size = 2}),
              FailsWith(StatusCode::kFailedPrecondition,
                        "min_size is 2, and the group has 1"));
  // An error of Regroup is final, and a second call repeats it.
  EXPECT_FALSE(group.Regroup({.min_size = 2}).ok());
  EXPECT_THAT(group.Regroup(), FailsWith(StatusCode::kFailedPrecondition,
                                         "before.* only rank 0 can go on"));
}

TEST(GrowTest, AReplacementThatGivesItsRankIsToldWhyNobodyCame) {
  setenv("TANDEM_JOIN", "1", 1);
  EXPECT_THAT(
      c10d::InitProcessGroup({.timeout = absl::Milliseconds(20),
                              .rank = 1,
                              .size = 2,
                              .store = std::make_shared<c10d::MemoryStore>()}),
      FailsWith(StatusCode::kDeadlineExceeded, "TANDEM_JOIN is 1, but"));
  unsetenv("TANDEM_JOIN");
}

TEST(GrowTest, AProcessThatNoJobAdmitsSaysSoAndLeavesNoKey) {
  const auto store = std::make_shared<c10d::MemoryStore>();
  EXPECT_THAT(
      c10d::InitProcessGroup(
          {.timeout = absl::Milliseconds(20), .store = store, .join = true}),
      FailsWith(StatusCode::kDeadlineExceeded,
                "no job called \"default\" admitted this process"));
  EXPECT_THAT(store->NumKeys(), IsOkAndHolds(0));
  EXPECT_THAT(c10d::InitProcessGroup(
                  {.rank = 0, .size = 1, .store = store, .join = true}),
              FailsWith(StatusCode::kInvalidArgument, "must give neither"));
}

// Keeps process 2 waiting while the job is full, until rank 1 has died.
absl::StatusOr<std::vector<int>> KeepASpare(const Rank& rank) {
  TANDEM_ASSIGN_OR_RETURN(ProcessGroup group, FormOrJoin(rank, 2));
  if (rank.index() == 2) return IndicesIn(group, rank);
  TANDEM_RETURN_IF_ERROR(AwaitAJoiner(rank));
  for (int i = 0; i < 1000; ++i) {
    EXPECT_THAT(group.Grow({.max_size = 2}), IsOkAndHolds(Eq(std::nullopt)));
  }
  if (rank.index() == 1) _exit(1);
  EXPECT_FALSE(group.Barrier().Wait().ok());
  TANDEM_ASSIGN_OR_RETURN(group, group.Regroup());
  while (group.size() < 2) {
    TANDEM_RETURN_IF_ERROR(GrowOnce(group, {.max_size = 2}));
  }
  return IndicesIn(group, rank);
}

TEST(GrowTest, ASpareWaitsUntilThereIsRoom) {
  Ranks ranks(3, KeepASpare);
  EXPECT_THAT(ranks.outcome(0), IsOkAndHolds(ElementsAre(0, 2)));
  EXPECT_THAT(ranks.outcome(2), IsOkAndHolds(ElementsAre(0, 2)));
}

// The points at which a process can die while the job grows.
enum class GrowMoment { kBeforeTheVote, kInItsBackend, kInPublish };

// Has processes 0 and 1 admit process 2, while `victim` dies at `moment`. The
// two survivors return the members of the group that they end up in.
absl::StatusOr<std::vector<int>> GrowWhileOneDies(const Rank& rank, int victim,
                                                  GrowMoment moment) {
  bool is_growing = rank.index() == 2;
  const auto die_at = [&](GrowMoment when) {
    if (is_growing && rank.index() == victim && when == moment) _exit(1);
  };
  const auto publish = [&](const ProcessGroup&) {
    die_at(GrowMoment::kInPublish);
  };
  const auto backend = [&](c10d::BackendContext& context) {
    die_at(GrowMoment::kInItsBackend);
    return c10d::ShmBackend()(context);
  };
  TANDEM_ASSIGN_OR_RETURN(
      ProcessGroup group,
      FormOrJoin(rank, 2, {.publish = publish, .backend = backend}));
  if (rank.index() == 2) return IndicesIn(group, rank);
  TANDEM_RETURN_IF_ERROR(group.Barrier().Wait());
  TANDEM_RETURN_IF_ERROR(rank.Await("grow"));
  is_growing = true;
  die_at(GrowMoment::kBeforeTheVote);
  do {
    if (!GrowOnce(group, {.patience = absl::Hours(1), .publish = publish})
             .ok()) {
      TANDEM_ASSIGN_OR_RETURN(group,
                              group.Regroup({.patience = absl::Hours(1)}));
    }
  } while (group.size() < 2);
  return IndicesIn(group, rank);
}

TEST(GrowTest, OneGroupGoesOnWhoeverDiesMeanwhile) {
  using enum GrowMoment;
  for (const int victim : {0, 1, 2}) {
    for (const GrowMoment moment :
         {kBeforeTheVote, kInItsBackend, kInPublish}) {
      SCOPED_TRACE(absl::StrFormat("process %d dies at moment %d", victim,
                                   static_cast<int>(moment)));
      Ranks ranks(3, GrowWhileOneDies, victim, moment);
      ASSERT_OK(AwaitAJoiner(ranks));
      if (victim == 2 && moment == kBeforeTheVote) ranks.Kill(2);
      ranks.Open("grow");
      std::vector<int> survivors = {0, 1, 2};
      std::erase(survivors, victim);
      for (const int survivor : survivors) {
        EXPECT_THAT(ranks.outcome(survivor), IsOkAndHolds(survivors));
      }
    }
  }
}

// Has process 1 stay in the first group, while process 0 leaves it behind, and
// goes on to admit process 2. Process 1 then tries to regroup.
absl::Status FallTwoEpochsBehind(const Rank& rank) {
  TANDEM_ASSIGN_OR_RETURN(ProcessGroup group, FormOrJoin(rank, 2));
  if (rank.index() == 1) {
    rank.Open("formed");
    TANDEM_RETURN_IF_ERROR(rank.Await("grown"));
    return group.Regroup({.patience = absl::Hours(1)}).status();
  }
  if (rank.index() == 0) {
    TANDEM_RETURN_IF_ERROR(rank.Await("formed"));
    TANDEM_ASSIGN_OR_RETURN(group,
                            group.Regroup({.patience = absl::Seconds(1)}));
    while (group.size() < 2) TANDEM_RETURN_IF_ERROR(GrowOnce(group));
  }
  TANDEM_RETURN_IF_ERROR(group.Barrier().Wait());
  return group.Close();
}

TEST(GrowTest, OnlyTheRecordOutlastsAJobAndItKeepsALateRankOut) {
  Ranks ranks(3, FallTwoEpochsBehind);
  EXPECT_OK(ranks.outcome(0));
  EXPECT_OK(ranks.outcome(2));
  EXPECT_THAT(c10d::PrefixStore("tandem", ranks.store()).ListKeys(),
              IsOkAndHolds(ElementsAre(EndsWith("/record"))));
  ranks.Open("grown");
  EXPECT_THAT(ranks.outcome(1),
              FailsWith(StatusCode::kAborted,
                        "rank 1 was left out: rank 0 went on without it"));
}

// Regroups three ranks that all reach the store, of which rank 2 can no longer
// be reached by the others.
absl::StatusOr<std::vector<int>> RegroupAcrossACutLink(const Rank& rank) {
  bool is_cut = false;
  const auto backend = [&](c10d::BackendContext& context)
      -> absl::StatusOr<std::unique_ptr<c10d::Backend>> {
    if (!is_cut || context.size() < 3) return c10d::ShmBackend()(context);
    return c10d::Blame(Unavailable("cannot connect to rank 2"), {2});
  };
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup first,
                          rank.Join({.backend = backend}));
  TANDEM_RETURN_IF_ERROR(rank.store()->Barrier("joined", 3, kPatience));
  is_cut = true;
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group, first.Regroup());
  return IndicesIn(group, rank);
}

TEST(GrowTest, ARankThatReachesOnlyTheStoreIsLeftOutInTheEnd) {
  EXPECT_THAT(RunRanks(3, RegroupAcrossACutLink),
              ElementsAre(IsOkAndHolds(ElementsAre(0, 1)),
                          IsOkAndHolds(ElementsAre(0, 1)),
                          FailsWith(StatusCode::kAborted, "left out")));
}

// A store on which reading the verdict of a later epoch's last barrier fails.
class LosesAVerdict final : public c10d::PrefixStore {
 public:
  LosesAVerdict(std::shared_ptr<c10d::Store> base, bool loses)
      : PrefixStore("job", std::move(base)), loses_(loses) {}

  absl::StatusOr<std::string> Get(std::string_view key,
                                  absl::Duration timeout) override {
    absl::StatusOr<std::string> value = PrefixStore::Get(key, timeout);
    if (!value.ok() || !has_published || !key.ends_with("/verdict") ||
        !std::exchange(loses_, false)) {
      return value;
    }
    // Fail only once the others have closed their old group.
    TANDEM_RETURN_IF_ERROR(Wait({"closed 0", "closed 1"}, kPatience));
    return Unavailable("the reply was lost");
  }

  bool has_published = false;

 private:
  bool loses_;
};

absl::StatusOr<std::vector<int>> RegroupWhileOneMissesTheVerdict(
    const Rank& rank) {
  const auto store =
      std::make_shared<LosesAVerdict>(rank.store(), rank.index() == 2);
  TANDEM_ASSIGN_OR_RETURN(ProcessGroup group, rank.Join({.store = store}));
  TANDEM_RETURN_IF_ERROR(store->Barrier("joined", 3, kPatience));
  const auto publish = [&](const ProcessGroup&) {
    store->has_published = true;
  };
  const absl::StatusOr<ProcessGroup> next = group.Regroup({.publish = publish});
  if (rank.index() == 2) rank.Open("rank 2 has its result");
  TANDEM_ASSIGN_OR_RETURN(group, next);
  TANDEM_RETURN_IF_ERROR(
      store->Set("closed " + std::to_string(rank.index()), ""));
  // If these two regrouped again first, rank 2 would find itself left out.
  TANDEM_RETURN_IF_ERROR(rank.Await("rank 2 has its result"));
  if (!group.Barrier().Wait().ok()) {
    TANDEM_ASSIGN_OR_RETURN(group, group.Regroup());
  }
  return IndicesIn(group, rank);
}

TEST(GrowTest, ARankOnWhichAloneAGroupFailsDoesNotEvictTheOthers) {
  EXPECT_THAT(
      RunRanks(3, RegroupWhileOneMissesTheVerdict),
      ElementsAre(IsOkAndHolds(ElementsAre(0, 1)),
                  IsOkAndHolds(ElementsAre(0, 1)),
                  FailsWith(StatusCode::kUnavailable, "but not on this rank")));
}

// Has rank 0 regroup without rank 1, which hangs. Returns their member keys.
absl::StatusOr<std::vector<std::string>> LeaveOutOneThatHangs(
    const Rank& rank) {
  setenv("TANDEM_MEMBER_KEY", rank.index() == 0 ? "key 0" : "key@1", 1);
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group, rank.Join());
  if (rank.index() == 1) return rank.Await("never");
  TANDEM_RETURN_IF_ERROR(
      group.Regroup({.patience = absl::Seconds(1)}).status());
  return rank.store()->MultiGet({"key 0", "key@1"}, kPatience);
}

TEST(GrowTest, TellsTheLauncherWhichProcessesAreOut) {
  EXPECT_THAT(Ranks(2, LeaveOutOneThatHangs).outcome(0),
              IsOkAndHolds(ElementsAre("1", "out")));
}

TEST(JobRecordTest, ReadsVersionOneAndRefusesWhatItCannot) {
  const std::string sample = "1 7 3 1 0 2 5f1c0e9a.0";
  const c10d::JobRecord record = {7, 3, {"0", "2", "5f1c0e9a.0"}, true};
  EXPECT_THAT(c10d::JobRecord::Parse(sample), IsOkAndHolds(record));
  EXPECT_EQ(record.Serialize(), sample);
  EXPECT_THAT(c10d::JobRecord::Parse("2 7 3 0"),
              FailsWith(StatusCode::kFailedPrecondition, "newer Tandem"));
  for (const char* damaged : {"", "1 7 3 1", "1 x 3 1 0"}) {
    EXPECT_THAT(c10d::JobRecord::Parse(damaged),
                FailsWith(StatusCode::kDataLoss, "damaged"));
  }
}

}  // namespace
}  // namespace tandem::test
