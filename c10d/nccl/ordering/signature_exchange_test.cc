#include "tandem/c10d/nccl/ordering/signature_exchange.h"

#include <algorithm>
#include <bit>
#include <deque>
#include <map>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "gtest/gtest.h"
#include "tandem/c10d/algorithms/topology.h"
#include "tandem/c10d/nccl/ordering/note.h"

namespace tandem::c10d::nccl {
namespace {

using algorithms::Topology;

constexpr int kSeeds = 5;

Signature AllReduce(uint64_t sequence, uint64_t count = 4) {
  return {.sequence = sequence, .count = count, .kind = OpKind::kAllReduce};
}

// The exchanges of all ranks, on links that keep their notes in order. A seed
// decides how the links, and the ranks' calls of Begin, take turns.
class Group {
 public:
  Group(int ranks, int seed) : notes_sent_(ranks), random_(seed) {
    const Topology topology = Topology::Flat(ranks);
    for (int rank = 0; rank < ranks; ++rank) {
      const auto send = [this, rank, neighbours = topology.NeighboursOf(rank)](
                            int peer, const Note& note) {
        EXPECT_EQ(std::ranges::count(neighbours, peer), 1);
        ++notes_sent_[rank];
        Push({rank, peer}, note);
      };
      exchanges_.emplace_back(topology, rank, send);
    }
  }

  const SignatureExchange& exchange(int rank) const { return exchanges_[rank]; }
  int notes_sent(int rank) const { return notes_sent_[rank]; }

  // Has `rank` begin `signature` at some point of the next Run.
  void Issue(int rank, const Signature& signature) {
    Push({rank, rank}, {.signature = signature});
  }

  // Runs until no note is left to deliver.
  void Run() {
    while (!turns_.empty()) {
      std::swap(turns_[random_() % turns_.size()], turns_.back());
      const auto [from, to] = turns_.back();
      turns_.pop_back();
      std::deque<Note>& queue = queues_[{from, to}];
      const Note note = queue.front();
      queue.pop_front();
      if (from == to) {
        exchanges_[to].Begin(note.signature);
      } else {
        ASSERT_TRUE(Note::Parse(note.bytes()));
        ASSERT_TRUE(exchanges_[to].Receive(from, note));
      }
    }
  }

 private:
  // A sender and a receiver. A rank's link to itself holds its calls of Begin.
  using Link = std::pair<int, int>;

  void Push(Link link, const Note& note) {
    queues_[link].push_back(note);
    turns_.push_back(link);
  }

  std::deque<SignatureExchange> exchanges_;
  std::map<Link, std::deque<Note>> queues_;
  std::vector<Link> turns_;  // A link is here once for each note on it.
  std::vector<int> notes_sent_;
  std::mt19937 random_;
};

// The parameter is the number of ranks.
class SignatureExchangeTest : public ::testing::TestWithParam<int> {
 protected:
  // Runs three collectives, of which the second has `signatures`, and expects
  // the outcome that CheckAgreement gives for those.
  void ExpectOutcomeOf(const std::vector<Signature>& signatures,
                       int seed) const {
    Group group(ranks_, seed);
    for (int rank = 0; rank < ranks_; ++rank) {
      group.Issue(rank, AllReduce(0));
      group.Issue(rank, signatures[rank]);
      group.Issue(rank, AllReduce(2));
    }
    group.Run();
    const absl::Status expected = CheckAgreement(signatures);
    for (int rank = 0; rank < ranks_; ++rank) {
      SCOPED_TRACE(testing::Message() << "rank " << rank << ", seed " << seed);
      ASSERT_EQ(group.exchange(rank).agreed(), expected.ok() ? 3 : 1);
      const bool gathers = rank == 0 || ranks_ <= Topology::kMaxTeamSize;
      ASSERT_EQ(group.exchange(rank).disagreement(),
                gathers ? expected : absl::OkStatus());
    }
  }

  const int ranks_ = GetParam();
};

TEST_P(SignatureExchangeTest, AgreesOnManyCollectivesWithFewNotes) {
  constexpr int kCollectives = 10;
  // A proxy sends its spare one note more than it does its other neighbours.
  const int most_notes = std::min<int>(
      ranks_ - 1, std::bit_width(static_cast<unsigned>(ranks_)) + 5);
  for (int seed = 0; seed < kSeeds; ++seed) {
    Group group(ranks_, seed);
    for (int rank = 0; rank < ranks_; ++rank) {
      for (int i = 0; i < kCollectives; ++i) group.Issue(rank, AllReduce(i, i));
    }
    group.Run();
    for (int rank = 0; rank < ranks_; ++rank) {
      ASSERT_EQ(group.exchange(rank).agreed(), kCollectives);
      ASSERT_LE(group.notes_sent(rank), kCollectives * most_notes);
    }
  }
}

TEST_P(SignatureExchangeTest, NoRankAgreesBeforeTheLastHasBegun) {
  for (int late = 0; late < ranks_; late += 1 + ranks_ / 20) {
    Group group(ranks_, /*seed=*/late);
    for (int rank = 0; rank < ranks_; ++rank) {
      if (rank != late) group.Issue(rank, AllReduce(0));
    }
    group.Run();
    for (int rank = 0; rank < ranks_; ++rank) {
      ASSERT_EQ(group.exchange(rank).agreed(), 0) << "without rank " << late;
    }
    group.Issue(late, AllReduce(0));
    group.Run();
    for (int rank = 0; rank < ranks_; ++rank) {
      ASSERT_EQ(group.exchange(rank).agreed(), 1);
    }
  }
}

TEST_P(SignatureExchangeTest, StopsWhereAnyOneRankDiffers) {
  for (int odd = 0; odd < ranks_; odd += 1 + ranks_ / 20) {
    std::vector<Signature> signatures(ranks_, AllReduce(1));
    signatures[odd].count = 5;
    ExpectOutcomeOf(signatures, /*seed=*/odd);
  }
}

TEST_P(SignatureExchangeTest, StopsWhereOnlyTheTopLevelCanSeeADifference) {
  std::vector<Signature> signatures(ranks_, AllReduce(1));
  for (int rank = 0; 2 * rank < ranks_; ++rank) {
    signatures[rank].kind = OpKind::kReduce;
  }
  for (int seed = 0; seed < kSeeds; ++seed) ExpectOutcomeOf(signatures, seed);
}

TEST_P(SignatureExchangeTest, TheDigestsOfAnAllToAllMustAddUpToZero) {
  for (int seed = 0; seed < kSeeds; ++seed) {
    std::mt19937_64 random(seed);
    std::vector<Signature> signatures(
        ranks_, {.sequence = 1, .kind = OpKind::kAllToAll, .uneven = 1});
    for (int rank = 1; rank < ranks_; ++rank) {
      signatures[rank].count = random();
      signatures[0].count -= signatures[rank].count;
    }
    ExpectOutcomeOf(signatures, seed);
    ++signatures[random() % ranks_].count;
    ExpectOutcomeOf(signatures, seed);
  }
}

INSTANTIATE_TEST_SUITE_P(Ranks, SignatureExchangeTest,
                         ::testing::Values(1, 2, 8, 9, 19, 200),
                         ::testing::PrintToStringParamName());

TEST(NoteTest, DamagedBytesDoNotParse) {
  const std::string whole(Note().bytes());
  EXPECT_TRUE(Note::Parse(whole));
  EXPECT_FALSE(Note::Parse(whole.substr(1)));
  EXPECT_FALSE(Note::Parse(whole + '\0'));
  for (const Note& note : std::vector<Note>{
           {.signature = {.dtype_code = 200}},
           {.signature = {.kind = OpKind::kSend}},
           {.signature = {.kind = OpKind::kBatch},
            .topic = Note::Topic::kTransfer},
           {.rank = -1},
           {.topic = static_cast<Note::Topic>(200)},
           {.has_mismatch = 2},
           {.is_for_close = 2},
       }) {
    EXPECT_FALSE(Note::Parse(note.bytes()));
  }
}

TEST(NoteTest, AnExchangeRefusesWhatTheSenderCannotHaveSent) {
  // Of nine ranks, 0 to 4 are a team, in which 4 is a spare and 0 its proxy.
  const Topology topology = Topology::Flat(9);
  const auto drop = [](int /*peer*/, const Note& /*note*/) {};
  const Note result = {.topic = Note::Topic::kResult};

  SignatureExchange proxy(topology, 0, drop);
  proxy.Begin({});
  EXPECT_TRUE(proxy.Receive(5, {.level = 1}));
  EXPECT_FALSE(proxy.Receive(5, {.level = 0}));
  EXPECT_FALSE(proxy.Receive(5, {.level = 2}));
  EXPECT_FALSE(proxy.Receive(1, {.rank = 9, .topic = Note::Topic::kSignature}));
  EXPECT_FALSE(proxy.Receive(1, result));

  SignatureExchange spare(topology, 4, drop);
  EXPECT_FALSE(spare.Receive(0, result));
  spare.Begin({});
  EXPECT_FALSE(spare.Receive(1, result));
  EXPECT_TRUE(spare.Receive(0, result));
}

}  // namespace
}  // namespace tandem::c10d::nccl
