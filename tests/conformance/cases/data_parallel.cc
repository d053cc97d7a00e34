// Conformance cases for what autograd builds on a process group: DataParallel,
// its Reducer, and differentiable collectives on Variables. The parameters are
// on the backend's device, and the models compute on the CPU.

#include "tandem/autograd/ddp/data_parallel.h"

#include <cstdlib>
#include <stdexcept>
#include <tuple>

#include "tandem/autograd/checkpoint.h"
#include "tandem/autograd/ddp/collectives.h"
#include "tandem/autograd/optimizers.h"
#include "tandem/autograd/scopes.h"
#include "tandem/autograd/testing/helpers.h"
#include "tandem/core/kernels/combine.h"
#include "tandem/tests/conformance/suite.h"

namespace tandem::test {
namespace {

using absl::StatusCode;
using autograd::ddp::Bucket;
using autograd::ddp::DataParallel;
using autograd::ddp::Reducer;
using c10d::ProcessGroup;
using ::testing::DoubleNear;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::IsEmpty;
using ::testing::Pointwise;
using Numbers = std::vector<double>;

// The communication hooks under test. kNone is the default allreduce, kChained
// is a custom hook that chains futures, and the other two compress gradients.
enum class Hook { kNone, kChained, kFloat16, kBFloat16 };

autograd::ddp::CommunicationHook MakeHook(Hook hook) {
  if (hook == Hook::kFloat16) return autograd::ddp::CompressToFloat16;
  if (hook == Hook::kBFloat16) return autograd::ddp::CompressToBFloat16;
  if (hook == Hook::kNone) return nullptr;
  // Averages in three chained steps: a sum, a second collective that changes
  // nothing, and a division that yields a new tensor.
  return [](const ProcessGroup& group, const Bucket& bucket) {
    return group.AllReduce(bucket.values)
        .Then([=] { return group.AllReduce(bucket.values, ReduceOp::kMax); })
        .Then([=] {
          return (Variable::Constant(bucket.values) / group.size()).value();
        });
  };
}

// Trains a small classifier for four steps on this rank's share of each batch
// of 12 rows, or on whole batches if `group` is null. One layer is applied
// twice, the second time under a checkpoint, so that it is both shared and
// recomputed. Returns all the parameters, flattened.
Numbers Train(const Allocator& allocator, const ProcessGroup* group,
              size_t bucket_bytes, Hook hook) {
  const int rank = group != nullptr ? group->rank() : 0;
  const int rows = 12 / (group != nullptr ? group->size() : 1);
  std::mt19937 own(rank);  // Only rank 0's initial values may count.
  const Variables p = {
      Variable::Parameter(Random<float>({60, 50}, own, allocator)),
      Variable::Parameter(Random<float>({50}, own, allocator)),
      Variable::Parameter(Random<float>({50, 3}, own, allocator))};
  std::optional<DataParallel> parallel;
  if (group != nullptr) {
    parallel =
        DataParallel::Create(*group, p, {bucket_bytes, MakeHook(hook)}).value();
  }
  const auto linear = [&](const Variable& x, int layer) {
    return Mean(Reshape(x, {rows, -1, 1}) * CopyTo(p[layer], {}), {1}) * 8;
  };
  const auto shift = [&](const Variable& x) {
    return Tanh(x + CopyTo(p[1], {}));
  };
  autograd::Sgd sgd(p, {.learning_rate = 0.5, .momentum = 0.5});
  std::mt19937 shared(99);
  const Tensor labels =
      TensorOf<int64_t>({12}, {0, 1, 2, 2, 1, 0, 0, 0, 1, 1, 2, 2});
  for (int step = 0; step < 4; ++step) {
    const Variable x =
        Slice(Variable::Constant(Random<float>({12, 60}, shared)), 0,
              rank * rows, (rank + 1) * rows);
    const Variable logits =
        linear(autograd::Checkpoint(shift, shift(linear(x, 0))), 2);
    EXPECT_OK(Backward(CrossEntropy(
        logits, *labels.Slice(0, rank * rows, (rank + 1) * rows))));
    EXPECT_OK(sgd.Step());
    sgd.ClearGrads();
  }
  return Values(autograd::Concatenate(
      {Reshape(p[0], {-1}), p[1], Reshape(p[2], {-1})}, 0));
}

// Returns the parameters that Train gives with each Hook, in the enum's order.
absl::StatusOr<std::vector<Numbers>> TrainWithEachHook(const Player& player,
                                                       size_t bucket_bytes) {
  std::vector<Numbers> results;
  for (const Hook hook :
       {Hook::kNone, Hook::kChained, Hook::kFloat16, Hook::kBFloat16}) {
    results.push_back(
        Train(player.allocator, &player.group, bucket_bytes, hook));
  }
  return results;
}

TEST_P(BackendTest, ReplicasAreIdenticalAndMatchOneProcessWithEveryHook) {
  const Numbers alone = Train({}, nullptr, 0, Hook::kNone);
  const auto within = [&](double tolerance) {
    return Pointwise(DoubleNear(tolerance), alone);
  };
  // Two ranks with one bucket, then three with a bucket for each parameter.
  for (const auto& [ranks, bucket_bytes] :
       {std::pair<int, size_t>{2, 1 << 20}, {3, 1}}) {
    const auto outcomes = Play<TrainWithEachHook>(ranks, bucket_bytes);
    ASSERT_THAT(outcomes[0],
                IsOkAndHolds(ElementsAre(within(1e-5), within(1e-5),
                                         within(1e-3), within(1e-2))));
    // The two compressing hooks round differently, which shows that they ran.
    EXPECT_NE(outcomes[0].value()[2], outcomes[0].value()[3]);
    EXPECT_THAT(outcomes, Each(IsOkAndHolds(*outcomes[0])));
  }
}

// Steps with a gradient near the top of its type's range, which overflows if
// the ranks' gradients are summed before they are divided. Returns an element
// of each average, with and without compression, scaled down to about 2.
absl::StatusOr<Numbers> AverageHugeGradients(const Player& player) {
  Numbers averages;
  for (const auto& [hook, unit] : {std::pair{Hook::kNone, 1e38},
                                   {Hook::kBFloat16, 1e38},
                                   {Hook::kFloat16, 3e4}}) {
    // The first bucket travels in one message, and the second in chunks.
    for (const int64_t count : {1, 5000}) {
      const Variable p = Variable::Parameter(
          Tensor::Zeros({count}, DType::kFloat32, player.allocator).value());
      TANDEM_ASSIGN_OR_RETURN(
          const DataParallel parallel,
          DataParallel::Create(player.group, {p}, {.hook = MakeHook(hook)}));
      TANDEM_RETURN_IF_ERROR(
          autograd::Backward({autograd::Output{p, p.Detach() + 2 * unit}}));
      averages.push_back(Grad(p).back() / unit);
    }
  }
  return averages;
}

TEST_P(BackendTest, AnAverageOfHugeGradientsDoesNotOverflow) {
  EXPECT_THAT(Play<AverageHugeGradients>(2),
              Each(IsOkAndHolds(Each(DoubleNear(2, 0.01)))));
}

// A data-parallel model of three scalar parameters, `p`, each with the value 1
// and a bucket of its own.
struct Model {
  explicit Model(const Player& player,
                 autograd::ddp::CommunicationHook hook = nullptr)
      : p({Scalar(1, player.allocator), Scalar(1, player.allocator),
           Scalar(1, player.allocator)}),
        parallel(DataParallel::Create(player.group, p, {1, std::move(hook)})
                     .value()) {}

  // Returns the gradient of each parameter, or -1 if it has none, and clears
  // it.
  Numbers TakeGrads() const {
    Numbers grads;
    for (const Variable& parameter : p) {
      grads.push_back(parameter.grad() ? Grad(parameter)[0] : -1);
      parameter.ClearGrad();
    }
    return grads;
  }

  const Variables p;
  std::optional<DataParallel> parallel;
};

// Runs four steps on two ranks, in which parameters are unused, accumulated or
// reached late. Returns the three gradients after each step.
absl::StatusOr<std::vector<Numbers>> UseParametersInManyWays(
    const Player& player) {
  Model model(player);
  const Variables& p = model.p;
  const int rank = player.index();
  std::vector<Numbers> seen;

  // Each rank uses a different parameter, and neither uses p[2]. The buckets
  // are then reordered to start with the gradient that rank 0 produced.
  TANDEM_RETURN_IF_ERROR(Backward(p[rank] * (2 + 4 * rank)));
  seen.push_back(model.TakeGrads());
  EXPECT_THAT(model.parallel->reducer().buckets(),
              ElementsAre(ElementsAre(0), ElementsAre(2), ElementsAre(1)));

  // Two micro-batches use different parameters, and only the second
  // synchronises.
  {
    const auto no_sync = model.parallel->NoSync();
    TANDEM_RETURN_IF_ERROR(Backward(p[2] * (1 + 2 * rank)));
  }
  EXPECT_THAT(Grad(p[2]), ElementsAre(1 + 2 * rank));
  TANDEM_RETURN_IF_ERROR(Backward(p[1] * (10 + 2 * rank)));
  seen.push_back(model.TakeGrads());

  // Rank 1 runs two nested passes that reach p[0] before the outer pass does.
  // The first launches the bucket, so the other two gradients arrive late.
  const Variable nesting =
      BackwardProbe::On(p[0], [&](const auto&, const Variable& gradient) {
        const autograd::GradScope scope;
        for (int i = 0; i < 2 * rank; ++i) EXPECT_OK(Backward(p[0] * 100));
        return gradient;
      });
  TANDEM_RETURN_IF_ERROR(Backward(nesting * 3));
  seen.push_back(model.TakeGrads());

  // Rank 1 has no loss, so it only synchronises. Destroying the wrapper then
  // keeps the average, 4, and a purely local pass adds 1 to it.
  TANDEM_RETURN_IF_ERROR(rank == 0 ? Backward(p[0] * 8)
                                   : model.parallel->Synchronize());
  model.parallel.reset();
  TANDEM_RETURN_IF_ERROR(Backward(p[0] * 1));
  seen.push_back(model.TakeGrads());
  return seen;
}

TEST_P(BackendTest, UnusedAccumulatedAndLateGradientsNeedNoFlag) {
  EXPECT_THAT(Play<UseParametersInManyWays>(2),
              Each(IsOkAndHolds(
                  ElementsAre(Numbers{1, 3, -1}, Numbers{-1, 11, 2},
                              Numbers{103, -1, -1}, Numbers{5, -1, -1}))));
}

// Trains for two epochs with uneven inputs: rank r has 5 + r batches, each with
// the gradient 6 (r + 1), and then calls Join. Returns the averaged gradient of
// this rank's last batch, the parameter, and its momentum.
absl::StatusOr<Numbers> TrainUnevenly(const Player& player, Hook hook) {
  const Model model(player, MakeHook(hook));
  autograd::Sgd sgd(model.p, {.learning_rate = 1, .momentum = 0.5});
  Numbers seen = {0};
  for (int epoch = 0; epoch < 2; ++epoch) {
    for (int batch = 0; batch < 5 + player.index(); ++batch) {
      TANDEM_RETURN_IF_ERROR(Backward(model.p[0] * 6 * (player.index() + 1)));
      TANDEM_RETURN_IF_ERROR(sgd.Step());
      seen[0] = model.TakeGrads()[0];
    }
    TANDEM_RETURN_IF_ERROR(model.parallel->Join(sgd.state().value()));
  }
  seen.insert(seen.end(),
              {Values(model.p[0])[0], Values(sgd.state().value()[0])[0]});
  return seen;
}

TEST_P(BackendTest, AfterARankJoinsTheAverageIsOverTheOthers) {
  // Replay the optimizer. The average is 12 while all three ranks have batches,
  // 15 over ranks 1 and 2, and 18 on rank 2 alone.
  double value = 1;
  double velocity = 0;
  for (int epoch = 0; epoch < 2; ++epoch) {
    for (const double gradient : {12, 12, 12, 12, 12, 15, 18}) {
      value -= velocity = velocity / 2 + gradient;
    }
  }
  const auto ends_with = [&](double gradient) {
    return IsOkAndHolds(
        Pointwise(DoubleNear(1e-3), Numbers{gradient, value, velocity}));
  };
  for (const Hook hook : {Hook::kNone, Hook::kChained}) {
    EXPECT_THAT(Play<TrainUnevenly>(3, hook),
                ElementsAre(ends_with(12), ends_with(15), ends_with(18)));
  }
}

// What rank 1 does in place of a proper step: it closes the group, goes on to
// another collective, passes Backward a loss that carries an error, or throws
// from a backward node or from the communication hook.
enum class Fault { kCloses, kGoesOn, kBadLoss, kNodeThrows, kHookThrows };

// Runs one good step on three ranks, and then a second in which rank 1 commits
// `fault`. Returns the status of the second step, or on rank 1 that of the call
// that replaced it.
absl::Status InjectFaultOnRankOne(const Player& player, Fault fault) {
  bool is_faulty = false;
  const auto throw_if = [&](Fault when) {
    if (is_faulty && fault == when) throw std::runtime_error("boom");
  };
  const Model model(player,
                    [&](const ProcessGroup& group, const Bucket& bucket) {
                      throw_if(Fault::kHookThrows);
                      return autograd::ddp::CompressToFloat16(group, bucket);
                    });
  const auto loss = [&] {
    return BackwardProbe::On(model.p[0],
                             [&](const auto&, const Variable& gradient) {
                               throw_if(Fault::kNodeThrows);
                               return gradient;
                             });
  };
  TANDEM_RETURN_IF_ERROR(Backward(loss()));
  TANDEM_RETURN_IF_ERROR(player.store()->Barrier("stepped", 3, kPatience));
  is_faulty = player.index() == 1;
  absl::Status status = !is_faulty || fault >= Fault::kNodeThrows
                            ? Backward(loss())
                        : fault == Fault::kCloses ? player.group.Close()
                        : fault == Fault::kGoesOn
                            ? player.group.AllReduce(player.Ints({1})).Wait()
                            : Backward(Slice(loss(), 5, 0, 1) * 2);
  // Keep every rank alive, so that no rank learns of the fault from an exit.
  TANDEM_RETURN_IF_ERROR(player.store()->Barrier("ended", 3, kPatience));
  return status;
}

TEST_P(BackendTest, ARankThatLeavesOrFailsIsAPromptErrorOnAll) {
  for (const auto& [fault, code, message] :
       std::vector<std::tuple<Fault, StatusCode, std::string>>{
           {Fault::kCloses, StatusCode::kUnavailable,
            "did not call Join.*rank 1 .* closed"},
           {Fault::kGoesOn, StatusCode::kFailedPrecondition,
            "did not call Join.* on rank 1"},
           {Fault::kBadLoss, StatusCode::kCancelled, "rank 1 .*Slice: float32"},
           {Fault::kNodeThrows, StatusCode::kCancelled,
            "rank 1 .*backward of BackwardProbe.*boom"},
           {Fault::kHookThrows, StatusCode::kCancelled, "rank 1 .*boom"}}) {
    const auto outcomes = Play<InjectFaultOnRankOne>(3, fault);
    EXPECT_THAT((std::vector{outcomes[0], outcomes[2]}),
                Each(FailsWith(code, message)));
    EXPECT_EQ(outcomes[1].ok(), fault == Fault::kCloses) << outcomes[1];
  }
}

// Calls DataParallel::Create twice with models that differ between two ranks:
// first in a parameter's shape, then in the number of parameters. Returns the
// two statuses.
absl::StatusOr<std::vector<absl::Status>> BuildDifferentModels(
    const Player& player) {
  std::mt19937 random(0);
  const int rank = player.index();
  Variables p = {
      Scalar(1, player.allocator),
      Variable::Parameter(
          Random({2 + rank, 3 - rank}, random, player.allocator), "w")};
  const absl::Status shapes = DataParallel::Create(player.group, p).status();
  p.resize(1 + rank);
  return std::vector{shapes, DataParallel::Create(player.group, p).status()};
}

TEST_P(BackendTest, DifferentModelsAreRefusedOnEveryRank) {
  EXPECT_THAT(Play<BuildDifferentModels>(2),
              Each(IsOkAndHolds(ElementsAre(
                  FailsWith(StatusCode::kFailedPrecondition,
                            "parameter 1 \\(w\\): rank . has float64\\["),
                  FailsWith(StatusCode::kFailedPrecondition,
                            "number of parameters")))));
}

// Drives a Reducer directly, as a program without Tandem's autograd would. The
// two ranks write three of four gradients in opposite orders, each on a stream
// of its own, the first of which is stalled. They also ask for different bucket
// sizes, of which rank 0's must apply. Returns the four averages; the last is
// empty, since no rank produced that gradient.
absl::StatusOr<std::vector<Numbers>> ReduceForeignGradients(
    const Player& player) {
  const Tensor wide =
      Tensor::Empty({2}, DType::kFloat64, player.allocator).value();
  const Tensor narrow =
      Tensor::Empty({1}, DType::kFloat32, player.allocator).value();
  TANDEM_ASSIGN_OR_RETURN(
      const auto reducer,
      Reducer::Create(player.group, {wide, narrow, wide, wide},
                      {player.index() == 0 ? 128U : 1U}));
  EXPECT_THAT(reducer->buckets(),
              ElementsAre(ElementsAre(3, 2), ElementsAre(1), ElementsAre(0)));
  if (player.group.allocator().device() == player.device) {
    EXPECT_EQ(reducer->view(0).storage().allocator(), player.group.allocator());
  }
  Promise<> stall;
  for (size_t step = 0; step < 3; ++step) {
    const size_t index = player.index() == 0 ? step : 2 - step;
    TANDEM_ASSIGN_OR_RETURN(const Stream stream, player.device.NewStream());
    if (step == 0 && !stream.is_cpu()) stall.future().WaitOn(stream);
    TANDEM_RETURN_IF_ERROR(kernels::Combine(
        reducer->view(index, stream), {}, 10 * index + player.index(), stream));
    TANDEM_RETURN_IF_ERROR(reducer->MarkReady(index, stream));
  }
  // Wrong calls are refused, and must not spoil the step.
  EXPECT_THAT(reducer->MarkReady(1),
              FailsWith(StatusCode::kFailedPrecondition, "twice"));
  EXPECT_THAT(reducer->Add(1, wide),
              FailsWith(StatusCode::kInvalidArgument, "gradient 1 is float32"));
  EXPECT_THAT(reducer->MarkReady(4),
              FailsWith(StatusCode::kInvalidArgument, "no gradient 4"));
  stall.Set();
  TANDEM_RETURN_IF_ERROR(reducer->Finish());
  // After a step, the buckets follow the order of rank 0's gradients.
  EXPECT_THAT(reducer->buckets(),
              ElementsAre(ElementsAre(1), ElementsAre(0, 2), ElementsAre(3)));
  std::vector<Numbers> averages;
  averages.reserve(4);
  for (size_t index = 0; index < 4; ++index) {
    averages.push_back(Values(reducer->gradient(index).value_or(Tensor())));
  }
  return averages;
}

TEST_P(BackendTest, TheReducerTakesGradientsFromAnyProgramStreamAndOrder) {
  EXPECT_THAT(Play<ReduceForeignGradients>(2),
              Each(IsOkAndHolds(ElementsAre(Numbers{0.5, 0.5}, Numbers{10.5},
                                            Numbers{20.5, 20.5}, IsEmpty()))));
}

// Checks the first and second derivatives of each collective on Variables, on
// two ranks. A collective is a linear map A, so its backward step A' is right
// if <A x, y> = <x, A' y>, summed over all ranks, for random x and y. The
// derivative of A' must be A again. Returns each collective's result on a
// leading slice of {1, 2, 3} on rank 0 and of {11, 12, 13} on rank 1.
absl::StatusOr<std::vector<Numbers>> ApplyCollectives(const Player& player) {
  const ProcessGroup& group = player.group;
  const int64_t rank = group.rank();
  // Each case is the number of rows in this rank's input, and the collective.
  const std::vector<
      std::pair<int64_t, std::function<Variable(const Variable&)>>>
      cases = {
          {1,
           [&](const Variable& x) {
             return AllReduce(group, x, ReduceOp::kAverage);
           }},
          {1, [&](const Variable& x) { return AllGather(group, x); }},
          {1 + rank,
           [&](const Variable& x) { return AllGather(group, x, {1, 2}); }},
          {2,
           [&](const Variable& x) {
             return ReduceScatter(group, x, ReduceOp::kAverage);
           }},
          {3,
           [&](const Variable& x) { return ReduceScatter(group, x, {1, 2}); }},
          {2, [&](const Variable& x) { return AllToAll(group, x); }},
          {1 + 2 * rank, [&](const Variable& x) {
             return AllToAll(group, x, {rank, 1 + rank}, {rank, 1 + rank});
           }}};
  std::mt19937 random(rank);
  const auto dot = [&](const Variable& a, const Variable& b) {
    const Variable own = Sum(CopyTo(a, {}) * CopyTo(b, {})).Detach();
    return Values(AllReduce(group, CopyTo(own, player.allocator)))[0];
  };
  std::vector<Numbers> values;
  for (const auto& [rows, apply] : cases) {
    const Variable x =
        Variable::Parameter(Random({rows, 3}, random, player.allocator));
    const Variable result = apply(x);
    const Variable y =
        Variable::Parameter(Random(result.shape(), random, player.allocator));
    TANDEM_ASSIGN_OR_RETURN(
        const Variables first,
        autograd::Gradients({{result, y}}, {x}, {.create_graph = true}));
    EXPECT_NEAR(dot(result, y), dot(x, first[0]), 1e-12);
    TANDEM_ASSIGN_OR_RETURN(const Variables second,
                            autograd::Gradients({{first[0], x}}, {y}));
    EXPECT_THAT(Values(second[0]),
                Pointwise(DoubleNear(1e-12), Values(result)));
    const Numbers counting = {10.0 * rank + 1, 10.0 * rank + 2,
                              10.0 * rank + 3};
    values.push_back(Values(apply(
        Slice(Variable::Constant(TensorOf({3}, counting, player.allocator)), 0,
              0, rows))));
  }

  // A plain collective that overwrites a Variable's value must be detected.
  const Variable tracked = Scalar(1, player.allocator) * 2;
  TANDEM_RETURN_IF_ERROR(group.AllReduce(tracked.value()).Wait());
  EXPECT_THAT(Backward(tracked * 3),
              FailsWith(StatusCode::kFailedPrecondition, "changed in place"));
  // The next call fails the group, so wait until both ranks are done with it.
  TANDEM_RETURN_IF_ERROR(player.store()->Barrier("done", 2, kPatience));
  EXPECT_THAT(
      AllReduce(group, Scalar(1, player.allocator), ReduceOp::kMax).status(),
      FailsWith(StatusCode::kUnimplemented, "max has no derivative"));
  return values;
}

TEST_P(BackendTest,
       CollectivesOnVariablesHaveDerivativesOrSayThatTheyHaveNone) {
  using Results = std::vector<Numbers>;
  EXPECT_THAT(
      Play<ApplyCollectives>(2),
      ElementsAre(IsOkAndHolds(Results{
                      {6}, {1, 11}, {1, 11, 12}, {6}, {12}, {1, 11}, {11}}),
                  IsOkAndHolds(Results{{6},
                                       {1, 11},
                                       {1, 11, 12},
                                       {7},
                                       {14, 16},
                                       {2, 12},
                                       {1, 12, 13}})));
}

// Differentiates a loss of two allreduces, whose backward steps are collectives
// too. Only rank 0 uses the second result twice, so an order taken from the
// shape of the graph would differ between the ranks. Returns both gradients.
absl::StatusOr<Numbers> DifferentiateTwoCollectives(const Player& player) {
  const Variable a = Scalar(1, player.allocator);
  const Variable b = Scalar(1, player.allocator);
  const Variable y = AllReduce(player.group, a);
  const Variable z = AllReduce(player.group, b);
  const Variable loss = y * 1 + z * 10;
  TANDEM_RETURN_IF_ERROR(Backward(player.index() == 0 ? z * 100 + loss : loss));
  return Numbers{Grad(a)[0], Grad(b)[0]};
}

TEST_P(BackendTest, CollectivesOnVariablesPairUpWhateverEachRanksGraph) {
  EXPECT_THAT(Play<DifferentiateTwoCollectives>(2),
              Each(IsOkAndHolds(ElementsAre(2, 120))));
}

// Wraps two models on one group, and has the two ranks reach them in opposite
// orders: in one backward pass, or else each rank steps only one of them. Their
// buckets have the same size, so they could be mixed up silently. Returns the
// status of Backward.
absl::Status StepTwoModels(const Player& player, bool in_one_pass) {
  const Variables p = {Scalar(1, player.allocator),
                       Scalar(1, player.allocator)};
  const auto first = DataParallel::Create(player.group, {p[0]});
  const auto second = DataParallel::Create(player.group, {p[1]});
  TANDEM_RETURN_IF_ERROR(player.store()->Barrier("made", 2, kPatience));
  const Variable& own = p[player.index()];
  return Backward(in_one_pass ? own * 1 + p[1 - player.index()] * 2 : own * 1);
}

TEST_P(BackendTest, TwoModelsOnOneGroupAreNeverMixed) {
  const auto fails_with = [](const char* pattern) {
    return Each(
        ::testing::AnyOf(FailsWith(StatusCode::kFailedPrecondition, pattern),
                         FailsWith(StatusCode::kCancelled, pattern)));
  };
  EXPECT_THAT(Play<StepTwoModels>(2, true), fails_with("another reducer"));
  EXPECT_THAT(Play<StepTwoModels>(2, false), fails_with("another reducer"));
}

// Steps two models on one group in one pass, in the same order on both ranks.
// Returns their averaged gradients.
absl::StatusOr<Numbers> StepTwoModelsAlike(const Player& player) {
  const Variable a = Scalar(1, player.allocator);
  const Variable b = Scalar(1, player.allocator);
  const auto first = DataParallel::Create(player.group, {a});
  const auto second = DataParallel::Create(player.group, {b});
  TANDEM_RETURN_IF_ERROR(Backward(a * player.index() + b * 10));
  return Numbers{Grad(a)[0], Grad(b)[0]};
}

TEST_P(BackendTest, TwoModelsShareAGroupIfTheRanksRunThemAlike) {
  EXPECT_THAT(Play<StepTwoModelsAlike>(2),
              Each(IsOkAndHolds(ElementsAre(0.5, 10))));
}

// Stalls the stream that zeroes a new bucket, and writes 7 to the bucket on
// another stream. Unless Reducer::view orders the two, the zeros land last.
// Returns the averaged gradient.
absl::StatusOr<Numbers> WriteAheadOfTheBucketsStream(const Player& player) {
  const Tensor parameter =
      Tensor::Empty({1}, DType::kFloat32, player.allocator).value();
  TANDEM_ASSIGN_OR_RETURN(const Stream stream, player.device.NewStream());
  // Mapping memory or loading a kernel may wait for the whole device. A first
  // reducer does both before the stall, and its page has room for the second.
  TANDEM_ASSIGN_OR_RETURN(const auto first,
                          Reducer::Create(player.group, {parameter}));
  TANDEM_RETURN_IF_ERROR(
      kernels::Combine(first->view(0, stream), {}, 0, stream));
  Promise<> stall;
  if (!stream.is_cpu()) stall.future().WaitOn(parameter.storage().stream());
  TANDEM_ASSIGN_OR_RETURN(const auto reducer,
                          Reducer::Create(player.group, {parameter}));
  TANDEM_RETURN_IF_ERROR(
      kernels::Combine(reducer->view(0, stream), {}, 7, stream));
  // Give the write time to run early, which it can only if it is not ordered.
  stream.Record().WaitFor(absl::Milliseconds(20));
  stall.Set();
  TANDEM_RETURN_IF_ERROR(reducer->MarkReady(0, stream));
  TANDEM_RETURN_IF_ERROR(reducer->Finish());
  return Values(*reducer->gradient(0));
}

TEST_P(BackendTest, AViewIsReadyOnTheStreamThatAsksForIt) {
  const char* queues = std::getenv("CUDA_DEVICE_MAX_CONNECTIONS");
  if (backend_.name == "Nccl" && queues != nullptr &&
      std::string(queues) == "1") {
    GTEST_SKIP() << "with CUDA_DEVICE_MAX_CONNECTIONS=1, the stalled stream "
                    "holds up the collectives that create the reducer";
  }
  EXPECT_THAT(Play<WriteAheadOfTheBucketsStream>(2),
              Each(IsOkAndHolds(ElementsAre(7))));
}

}  // namespace
}  // namespace tandem::test
