// Conformance cases for the results of collectives. Every collective must give
// what the serial reference in reference.h gives, for every element type,
// reduction, size and kind of memory.

#include <cmath>
#include <random>
#include <tuple>

#include "absl/base/config.h"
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

// The kinds of memory in which a scenario's tensors may lie.
enum Memory {
  kOrdinary,    // From the device's ordinary allocator.
  kPooled,      // From the group's allocator.
  kStrided,     // One column of a matrix.
  kImported,    // Exported by a shareable allocator, and imported again.
  kInPlace,     // Ordinary, with the smaller tensor a slice of the larger.
  kMemoryKinds  // The number of kinds. As an argument: a mix across ranks.
};

// The numbers of ranks at which the exhaustive cases run. TSan sees only the
// threads within a process, which run the same code with five ranks as with
// three. So the slowest size is left to the ordinary and ASan builds.
#ifdef ABSL_HAVE_THREAD_SANITIZER
constexpr int kGroupSizes[] = {1, 2, 3};
#else
constexpr int kGroupSizes[] = {1, 2, 3, 5};
#endif

// How many scenarios a rank ran, and descriptions of the first that failed.
using Report = std::tuple<int, std::vector<std::string>>;

bool Lacks(const BackendUnderTest& backend, const Scenario& scenario) {
  return backend.lacks({scenario.kind, scenario.dtype, scenario.op});
}

// Runs scenarios on one rank, and collects the first five errors in a Report.
class ScenarioRunner {
 public:
  explicit ScenarioRunner(const Player& player) : player_(player) {}

  Report report() const { return {runs_, errors_}; }

  // Runs `scenario` on tensors of the given kind of Memory, and checks that the
  // result is right and that a separate input is unchanged. If the backend
  // lacks the scenario, expects an Unimplemented error that names the backend.
  // With kMemoryKinds, each rank uses a different kind.
  void Run(const Scenario& scenario, int memory) {
    const int rank = player_.index();
    if (memory == kMemoryKinds) memory = (rank + runs_) % kMemoryKinds;
    ++runs_;
    const auto size = static_cast<int64_t>(SizeOf(scenario.dtype));
    const std::string before = scenario.Input(rank);
    const int64_t inputs = std::ssize(before) / size;
    const int64_t outputs = std::ssize(scenario.Expected(rank)) / size;
    Tensor input = NewTensor(inputs, scenario.dtype, memory);
    Tensor output = scenario.has_one_tensor()
                        ? input
                        : NewTensor(outputs, scenario.dtype, memory);

    // In place, a gather's input is this rank's slice of the output, and a
    // scatter's output is this rank's slice of the input.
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
    std::string error;
    if (Lacks(player_.backend, scenario)) {
      const bool is_named =
          MessageOf(status).find(player_.group.backend_name()) !=
          std::string::npos;
      if (!absl::IsUnimplemented(status) || !is_named) {
        error = "it gave " + status.ToString();
      }
    } else {
      error = status.ok() ? scenario.Judge(rank, BytesIn(output))
                          : status.ToString();
    }
    if (error.empty() && !scenario.has_one_tensor() && !nests &&
        BytesIn(input) != before) {
      error = "the input changed";
    }
    if (!error.empty() && errors_.size() < 5) {
      errors_.push_back(absl::StrFormat("%s, memory %d: %s",
                                        scenario.Describe(), memory, error));
    }
  }

 private:
  // Returns an uninitialised tensor of `count` elements in that kind of Memory.
  Tensor NewTensor(int64_t count, DType dtype, int memory) const {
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
    // Each rank's tensor starts at a different offset within a page.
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
  std::vector<std::string> errors_;
};

// Runs every collective with every element type and every reduction that is
// defined for it, and returns the report.
absl::StatusOr<Report> TryEveryTypeAndReduction(const Player& player) {
  ScenarioRunner runner(player);
  for (Scenario scenario : Scenario::AllForms(player.size())) {
    for (int type = 0; IsValid(static_cast<DType>(type)); ++type) {
      scenario.dtype = static_cast<DType>(type);
      const int ops =
          Reduces(scenario.kind) ? static_cast<int>(ReduceOp::kBitXor) + 1 : 1;
      for (int op = 0; op < ops; ++op) {
        scenario.op = static_cast<ReduceOp>(op);
        if (!IsDefinedFor(scenario.op, scenario.dtype)) continue;
        // Backends use one algorithm up to 8 KiB and another above it. Only the
        // allreduce is run at the larger size.
        for (const int64_t bytes : {296, 8'296}) {
          scenario.count = bytes / static_cast<int64_t>(SizeOf(scenario.dtype));
          if (bytes < 8192 || scenario.kind == OpKind::kAllReduce) {
            runner.Run(scenario, kOrdinary);
          }
        }
      }
    }
  }
  return runner.report();
}

TEST_P(BackendTest, EveryCollectiveTypeAndReductionIsRight) {
  for (const int ranks : kGroupSizes) {
    EXPECT_THAT(Play<TryEveryTypeAndReduction>(ranks),
                Each(IsOkAndHolds(FieldsAre(Gt(500), IsEmpty()))))
        << ranks << " ranks";
  }
}

// Runs every collective on int32 in every kind of memory, with parts that are
// empty, tiny, and on both sides of 8 KiB; then with large parts. Returns the
// report.
absl::StatusOr<Report> TryEverySizeAndMemory(const Player& player) {
  ScenarioRunner runner(player);
  for (Scenario scenario : Scenario::AllForms(player.size())) {
    for (const int64_t count : {0, 1, 2048, 2049}) {
      scenario.count = count;
      for (int memory = 0; memory <= kMemoryKinds; ++memory) {
        runner.Run(scenario, memory);
      }
    }
    // Large enough to wrap around every ring buffer in the backends.
    scenario.count =
        Reduces(scenario.kind) && player.size() == 2 ? 600'001 : 90'001;
    runner.Run(scenario, kPooled);
    runner.Run(scenario, kMemoryKinds);
  }
  return runner.report();
}

TEST_P(BackendTest, EverySizeAndKindOfMemoryIsRight) {
  for (const int ranks : kGroupSizes) {
    EXPECT_THAT(Play<TryEverySizeAndMemory>(ranks),
                Each(IsOkAndHolds(FieldsAre(Gt(300), IsEmpty()))))
        << ranks << " ranks";
  }
}

// Returns the two-rank scenarios that are run on the parent's memory: every
// collective that `backend` supports.
std::vector<Scenario> SharedScenarios(const BackendUnderTest& backend) {
  std::vector<Scenario> scenarios = Scenario::AllForms(2);
  std::erase_if(scenarios, [&](const Scenario& scenario) {
    return Lacks(backend, scenario);
  });
  for (Scenario& scenario : scenarios) scenario.count = 5000;
  return scenarios;
}

// Calls `visit(scenario, input, output)` for each of SharedScenarios, with the
// tensors of `rank` as views of `block`. They lie end to end, each input before
// its output, so the parent and the rank compute the same layout.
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

// Imports the block that the parent exported for this rank, and runs all the
// shared scenarios in it. Returns only a status: the parent reads the results
// from its own mapping of the block.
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

// Allreduces an empty list, and then a list of a matrix's second column, an
// empty tensor and a single element. Returns the whole matrix and the element.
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

// Allreduces a float16 tensor that rank r fills with `by_rank[r]`. Returns the
// first and last elements of the result.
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

// The sum of even two of these values exceeds the largest float16, 65504.
TEST_P(BackendTest, AnAverageDoesNotOverflowOnTheWay) {
  EXPECT_THAT(
      Play<ReduceHalves>(4, ReduceOp::kAverage, std::vector<float>(4, 32768)),
      Each(IsOkAndHolds(Each(32768))));
}

TEST_P(BackendTest, MinAndMaxPropagateNan) {
  if (backend_.may_drop_nan) GTEST_SKIP() << "the backend may drop NaN";
  for (const ReduceOp op : {ReduceOp::kMin, ReduceOp::kMax}) {
    EXPECT_THAT(Play<ReduceHalves>(3, op, std::vector<float>{1, NAN, 2}),
                Each(IsOkAndHolds(Each(::testing::IsNan()))));
  }
}

// Allreduces a small and a large tensor of random floats, whose sums depend on
// the order of addition. Returns the bytes of both results.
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
