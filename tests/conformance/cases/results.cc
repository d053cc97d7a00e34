// Every collective gives what the serial reference does.

#include <cmath>
#include <random>
#include <tuple>

#include "tandem/tests/conformance/reference.h"
#include "tandem/tests/conformance/suite.h"

namespace tandem::test {
namespace {

using allocator::CachingAllocator;
using c10d::OpKind;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::FieldsAre;
using ::testing::Gt;
using ::testing::IsEmpty;

enum Memory { kOrdinary, kPooled, kStrided, kImported, kInPlace, kMemoryKinds };

// How many scenarios a rank ran, and what went wrong.
using Report = std::tuple<int, std::vector<std::string>>;

bool Lacks(const BackendUnderTest& backend, const Scenario& scenario) {
  return backend.lacks({scenario.kind, scenario.dtype, scenario.op});
}

class Examiner {
 public:
  explicit Examiner(const Player& player) : player_(player) {}

  Report report() const { return {runs_, faults_}; }

  // With kMemoryKinds, each rank uses another kind.
  void Run(const Scenario& scenario, int memory) {
    const int rank = player_.index();
    if (memory == kMemoryKinds) memory = (rank + runs_) % kMemoryKinds;
    ++runs_;
    const auto size = static_cast<int64_t>(SizeOf(scenario.dtype));
    const std::string before = scenario.Input(rank);
    const int64_t inputs = std::ssize(before) / size;
    const int64_t outputs = std::ssize(scenario.Expected(rank)) / size;
    Tensor input = New(inputs, scenario.dtype, memory);
    Tensor output = scenario.has_one_tensor()
                        ? input
                        : New(outputs, scenario.dtype, memory);

    const bool gathers =
        scenario.kind == OpKind::kAllGather || scenario.kind == OpKind::kGather;
    const bool nests = memory == kInPlace && !scenario.has_one_tensor() &&
                       scenario.kind != OpKind::kAllToAll && inputs > 0 &&
                       outputs > 0;
    const int64_t own = scenario.OwnOffset(rank);
    if (nests && gathers) input = output.Slice(0, own, own + inputs).value();
    if (nests && !gathers) output = input.Slice(0, own, own + outputs).value();
    Overwrite(input, before);

    const absl::Status status =
        scenario.Issue(player_.group, input, output).Wait();
    std::string fault;
    if (Lacks(player_.backend, scenario)) {
      const bool is_named =
          MessageOf(status).find(player_.group.backend_name()) !=
          std::string::npos;
      if (!absl::IsUnimplemented(status) || !is_named) {
        fault = "it gave " + status.ToString();
      }
    } else {
      fault = status.ok() ? scenario.Judge(rank, BytesIn(output))
                          : status.ToString();
    }
    if (fault.empty() && !scenario.has_one_tensor() && !nests &&
        BytesIn(input) != before) {
      fault = "the input changed";
    }
    if (!fault.empty() && faults_.size() < 5) {
      faults_.push_back(absl::StrFormat("%s, memory %d: %s",
                                        scenario.Describe(), memory, fault));
    }
  }

 private:
  Tensor New(int64_t count, DType dtype, int memory) const {
    if (memory == kStrided) {
      return Tensor::Empty({count, 3}, dtype, player_.allocator)
          ->Slice(1, 1, 2)
          .value();
    }
    if (memory == kImported && count > 0) {
      const Storage block = shareable_.Allocate(count * SizeOf(dtype)).value();
      const allocator::Offer offer = shareable_.Export(block).Wait().value();
      return Tensor::View(
                 allocator::Import(offer.handle(), block.stream()).value(),
                 {count}, dtype)
          .value();
    }
    // Each rank's tensor starts at another place in a page.
    const int64_t skipped = player_.index();
    return Tensor::Empty({skipped + count}, dtype,
                         memory == kPooled ? player_.group.allocator()
                                           : player_.allocator)
        ->Slice(0, skipped, skipped + count)
        .value();
  }

  const Player& player_;
  const CachingAllocator shareable_ =
      CachingAllocator::Create(player_.device,
                               {.memory = MemoryKind::kShareable})
          .value();
  int runs_ = 0;
  std::vector<std::string> faults_;
};

absl::StatusOr<Report> TryEveryTypeAndReduction(const Player& player) {
  Examiner examiner(player);
  for (Scenario scenario : Scenario::AllForms(player.size())) {
    for (int type = 0; IsValid(static_cast<DType>(type)); ++type) {
      scenario.dtype = static_cast<DType>(type);
      const int ops =
          Reduces(scenario.kind) ? static_cast<int>(ReduceOp::kBitXor) + 1 : 1;
      for (int op = 0; op < ops; ++op) {
        scenario.op = static_cast<ReduceOp>(op);
        if (!IsDefinedFor(scenario.op, scenario.dtype)) continue;
        // Backends treat up to 8 KiB in one way, and more in another.
        for (const int64_t bytes : {296, 8'296}) {
          scenario.count = bytes / static_cast<int64_t>(SizeOf(scenario.dtype));
          if (bytes < 8192 || scenario.kind == OpKind::kAllReduce) {
            examiner.Run(scenario, kOrdinary);
          }
        }
      }
    }
  }
  return examiner.report();
}

TEST_P(BackendTest, EveryCollectiveTypeAndReductionIsRight) {
  for (const int ranks : {1, 2, 3, 5}) {
    EXPECT_THAT(Play<TryEveryTypeAndReduction>(ranks),
                Each(IsOkAndHolds(FieldsAre(Gt(500), IsEmpty()))))
        << ranks << " ranks";
  }
}

absl::StatusOr<Report> TryEverySizeAndMemory(const Player& player) {
  Examiner examiner(player);
  for (Scenario scenario : Scenario::AllForms(player.size())) {
    for (const int64_t count : {0, 1, 2048, 2049}) {
      scenario.count = count;
      for (int memory = 0; memory <= kMemoryKinds; ++memory) {
        examiner.Run(scenario, memory);
      }
    }
    // Enough to go round every ring of buffers.
    scenario.count =
        Reduces(scenario.kind) && player.size() == 2 ? 600'001 : 90'001;
    examiner.Run(scenario, kPooled);
    examiner.Run(scenario, kMemoryKinds);
  }
  return examiner.report();
}

TEST_P(BackendTest, EverySizeAndKindOfMemoryIsRight) {
  for (const int ranks : {1, 2, 3, 5}) {
    EXPECT_THAT(Play<TryEverySizeAndMemory>(ranks),
                Each(IsOkAndHolds(FieldsAre(Gt(300), IsEmpty()))))
        << ranks << " ranks";
  }
}

std::vector<Scenario> SharedScenarios(const BackendUnderTest& backend) {
  std::vector<Scenario> scenarios = Scenario::AllForms(2);
  std::erase_if(scenarios, [&](const Scenario& scenario) {
    return Lacks(backend, scenario);
  });
  for (Scenario& scenario : scenarios) scenario.count = 5000;
  return scenarios;
}

// A rank's tensors lie end to end in its block, by scenario: input, then
// output.
template <typename F>
void ForEachShared(const BackendUnderTest& backend, int rank,
                   const Storage& block, F visit) {
  size_t offset = 0;
  const auto next = [&](size_t bytes) {
    return Tensor::View(block, {static_cast<int64_t>(bytes / 4)}, {},
                        std::exchange(offset, offset + bytes), DType::kInt32)
        .value();
  };
  for (const Scenario& scenario : SharedScenarios(backend)) {
    const Tensor input = next(scenario.Input(rank).size());
    visit(scenario, input,
          scenario.has_one_tensor() ? input
                                    : next(scenario.Expected(rank).size()));
  }
}

absl::Status UseTheParentsTensors(const Player& player,
                                  const std::vector<std::string>& handles) {
  TANDEM_ASSIGN_OR_RETURN(const Storage block,
                          allocator::Import(handles[player.index()],
                                            player.device.default_stream()));
  std::vector<Future<>> futures;
  ForEachShared(
      player.backend, player.index(), block,
      [&](const Scenario& scenario, const Tensor& input, const Tensor& output) {
        futures.push_back(scenario.Issue(player.group, input, output));
      });
  return JoinAll(futures).Wait();
}

TEST_P(BackendTest, EveryCollectiveWorksOnTensorsThatTheParentShared) {
  ASSERT_OK_AND_ASSIGN(
      const CachingAllocator shareable,
      CachingAllocator::Create(backend_.device(),
                               {.memory = MemoryKind::kShareable}));
  std::vector<Storage> blocks;
  std::vector<allocator::Offer> offers;
  for (int rank = 0; rank < 2; ++rank) {
    blocks.push_back(shareable.Allocate(2 << 20).value());
    ForEachShared(
        backend_, rank, blocks[rank],
        [&](const Scenario& scenario, const Tensor& input, const Tensor&) {
          Overwrite(input, scenario.Input(rank));
        });
    offers.push_back(shareable.Export(blocks[rank]).Wait().value());
  }
  ASSERT_THAT(Play<UseTheParentsTensors>(
                  2, std::vector{offers[0].handle(), offers[1].handle()}),
              Each(IsOk()));
  for (int rank = 0; rank < 2; ++rank) {
    ForEachShared(
        backend_, rank, blocks[rank],
        [&](const Scenario& scenario, const Tensor&, const Tensor& output) {
          EXPECT_EQ(scenario.Judge(rank, BytesIn(output)), "")
              << scenario.Describe();
        });
  }
}

absl::StatusOr<std::vector<std::vector<int>>> ReduceAList(
    const Player& player) {
  const int rank = player.index();
  const Tensor matrix = player.Counting(4, 10 * rank).Reshape({2, 2}).value();
  const Tensor single = player.Ints({100 * rank});
  TANDEM_RETURN_IF_ERROR(
      player.group.AllReduce(absl::Span<const Tensor>()).Wait());
  TANDEM_RETURN_IF_ERROR(
      player.group.AllReduce({*matrix.Slice(1, 1, 2), player.Ints({}), single})
          .Wait());
  return std::vector{IntsIn(matrix), IntsIn(single)};
}

TEST_P(BackendTest, AListOfTensorsIsReducedAsOne) {
  EXPECT_THAT(Play<ReduceAList>(2),
              ElementsAre(IsOkAndHolds(ElementsAre(ElementsAre(0, 12, 2, 16),
                                                   ElementsAre(100))),
                          IsOkAndHolds(ElementsAre(ElementsAre(10, 12, 12, 16),
                                                   ElementsAre(100)))));
}

// Returns the first and last elements of the result.
absl::StatusOr<std::vector<float>> ReduceHalves(
    const Player& player, ReduceOp op, const std::vector<float>& by_rank) {
  std::vector<Float16> values(10'000,
                              Float16::FromFloat(by_rank[player.index()]));
  TANDEM_ASSIGN_OR_RETURN(
      const Tensor tensor,
      Tensor::Empty({std::ssize(values)}, DType::kFloat16, player.allocator));
  Overwrite(tensor, {reinterpret_cast<char*>(values.data()), tensor.nbytes()});
  TANDEM_RETURN_IF_ERROR(player.group.AllReduce(tensor, op).Wait());
  BytesIn(tensor).copy(reinterpret_cast<char*>(values.data()), tensor.nbytes());
  return std::vector{values.front().ToFloat(), values.back().ToFloat()};
}

TEST_P(BackendTest, AnAverageDoesNotOverflowOnTheWay) {
  EXPECT_THAT(
      Play<ReduceHalves>(4, ReduceOp::kAverage, std::vector<float>(4, 32768)),
      Each(IsOkAndHolds(Each(32768))));
}

TEST_P(BackendTest, MinAndMaxPropagateNan) {
  if (backend_.may_drop_nan) GTEST_SKIP() << "they need not there";
  for (const ReduceOp op : {ReduceOp::kMin, ReduceOp::kMax}) {
    EXPECT_THAT(Play<ReduceHalves>(3, op, std::vector<float>{1, NAN, 2}),
                Each(IsOkAndHolds(Each(::testing::IsNan()))));
  }
}

absl::StatusOr<std::string> SumInexactFloats(const Player& player) {
  std::mt19937 random(player.index());
  std::string results;
  for (const int count : {100, 30'000}) {
    std::vector<float> values(count);
    for (float& value : values) {
      value = std::normal_distribution<float>(0, 1e3)(random);
    }
    TANDEM_ASSIGN_OR_RETURN(
        const Tensor tensor,
        Tensor::Empty({count}, DType::kFloat32, player.allocator));
    Overwrite(tensor,
              {reinterpret_cast<char*>(values.data()), tensor.nbytes()});
    TANDEM_RETURN_IF_ERROR(player.group.AllReduce(tensor).Wait());
    results += BytesIn(tensor);
  }
  return results;
}

TEST_P(BackendTest, RoundingGivesEveryRankTheSameBits) {
  const auto outcomes = Play<SumInexactFloats>(4);
  ASSERT_OK(outcomes[0].status());
  EXPECT_EQ(std::ranges::count(outcomes, outcomes[0]), 4);
}

}  // namespace
}  // namespace tandem::test
