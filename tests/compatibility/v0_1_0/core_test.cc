// Uses what //core, //core:dlpack, //core:program and //core/kernels declared
// in release 0.1.0.

#include <array>
#include <cerrno>
#include <concepts>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "gtest/gtest.h"
#include "tandem/core/deadline.h"
#include "tandem/core/device.h"
#include "tandem/core/dlpack.h"
#include "tandem/core/dtype.h"
#include "tandem/core/executor.h"
#include "tandem/core/futex.h"
#include "tandem/core/future.h"
#include "tandem/core/future_state.h"
#include "tandem/core/kernels/combine.h"
#include "tandem/core/kernels/reduce.h"
#include "tandem/core/program.h"
#include "tandem/core/promise.h"
#include "tandem/core/reduce_op.h"
#include "tandem/core/ref.h"
#include "tandem/core/status.h"
#include "tandem/core/storage.h"
#include "tandem/core/tensor.h"
#include "tandem/tests/harness/ranks.h"
#include "tests/compatibility/v0_1_0/helpers.h"

namespace tandem::compatibility {
namespace {

absl::StatusOr<int> Doubled(const absl::Status& precondition,
                            const absl::StatusOr<int>& number) {
  TANDEM_RETURN_IF_ERROR(precondition);
  TANDEM_ASSIGN_OR_RETURN(const int TANDEM_CONCAT(val, ue), number);
  return 2 * value;
}

TEST(CoreTest, StatusHelpers) {
  EXPECT_EQ(Doubled(absl::OkStatus(), 2).value(), 4);
  EXPECT_TRUE(absl::IsCancelled(Doubled(Cancelled("a"), 2).status()));
  EXPECT_TRUE(absl::IsDataLoss(Doubled({}, DataLoss("a")).status()));
  EXPECT_TRUE(absl::IsDeadlineExceeded(DeadlineExceeded("a")));
  EXPECT_TRUE(absl::IsFailedPrecondition(FailedPrecondition("a")));
  EXPECT_TRUE(absl::IsInvalidArgument(InvalidArgument("a")));
  EXPECT_TRUE(absl::IsResourceExhausted(ResourceExhausted("a")));
  EXPECT_TRUE(absl::IsUnimplemented(Unimplemented("a")));
  EXPECT_EQ(MessageOf(Annotate(Unavailable("rank %d", 1), "a")), "a: rank 1");

  errno = ENOENT;
  const absl::Status from_errno = SystemError("open");
  EXPECT_EQ(from_errno, SystemError("open", ENOENT));
  const absl::Status caught =
      CatchExceptions([]() -> absl::Status { throw std::runtime_error("a"); });
  EXPECT_FALSE(caught.ok());
  try {
    throw std::runtime_error("a");
  } catch (...) {
    EXPECT_EQ(CurrentExceptionAsStatus(), caught);
  }
}

TEST(CoreTest, Deadlines) {
  const Stopwatch stopwatch;
  constexpr Deadline kNever = Deadline::Never();
  const Deadline now = Deadline::After(absl::ZeroDuration());
  EXPECT_TRUE(now.Expired() && now < kNever && now != kNever);
  EXPECT_EQ(kNever.Remaining(), absl::InfiniteDuration());
  EXPECT_EQ(kNever.RemainingPollMillis(), -1);
  EXPECT_TRUE(stopwatch.Elapsed() >= absl::ZeroDuration());
}

// Counts its destruction in an int of the caller's.
class Counted final : public RefCounted {
 public:
  explicit Counted(int* destroyed) : destroyed_(destroyed) {}
  ~Counted() override = default;

 private:
  void Destroy() override {
    ++*destroyed_;
    RefCounted::Destroy();
  }

  int* destroyed_;
};

TEST(CoreTest, References) {
  static_assert(std::regular<Ref<Counted>>);
  int destroyed = 0;
  Ref<Counted> first = MakeRef<Counted>(&destroyed);
  EXPECT_TRUE(first && first->IsUnique());
  Ref<Counted> second = Ref<Counted>::Share(first.get());
  EXPECT_TRUE(first == second && !(*second).IsUnique());
  Ref<RefCounted> base = Ref<Counted>::Adopt(second.release());
  first = nullptr;
  EXPECT_EQ(destroyed, 0);
  base = Ref<RefCounted>();
  EXPECT_EQ(destroyed, 1);
}

TEST(CoreTest, ElementTypes) {
  std::string names;
  for (const DType dtype :
       {DType::kFloat32, DType::kFloat64, DType::kFloat16, DType::kBFloat16,
        DType::kInt8, DType::kInt16, DType::kInt32, DType::kInt64,
        DType::kUInt8, DType::kUInt16, DType::kUInt32, DType::kUInt64,
        DType::kBool}) {
    names.append(NameOf(dtype)).append(" ");
    EXPECT_TRUE(VisitDType(dtype, [&]<typename T>(std::type_identity<T>) {
      return IsValid(dtype) && DTypeOf<T>() == dtype &&
             SizeOf(dtype) == sizeof(T);
    }));
  }
  EXPECT_EQ(names,
            "float32 float64 float16 bfloat16 int8 int16 int32 int64 uint8 "
            "uint16 uint32 uint64 bool ");
  static_assert(IsFloatingPoint(DType::kBFloat16));
  static_assert(Float16::FromFloat(1).bits == 0x3C00);
  static_assert(Float16{.bits = 0x3C00}.ToFloat() == 1);
  static_assert(BFloat16::FromFloat(1).bits == 0x3F80);
  static_assert(BFloat16{.bits = 0x3F80}.ToFloat() == 1);
  static_assert(ValueOf<int>(ValueOf<Float16>(3.0)) == 3);
}

// Runs each task at once, and counts them.
struct InlineExecutor final : Executor {
  void Execute(Task task) override {
    ++tasks;
    task();
  }

  int tasks = 0;
};

TEST(CoreTest, Futures) {
  static_assert(std::movable<Promise<int>> && std::copyable<Future<int>>);
  Promise<int> promise;
  const Future<int> number = promise.future();
  EXPECT_FALSE(number.IsReady() || number.WaitFor(absl::ZeroDuration()));

  // Each kind of result that a callback may have.
  InlineExecutor executor;
  const Future<int> chain =
      number.Then([](int value) { return value + 1; })
          .Then(executor, [](int value) { return Doubled({}, value); })
          .OnReady([](const Result<int>& value) { return Future<int>(value); });
  const Future<> end =
      chain
          .OnReady(executor,
                   [](const Result<int>& value) { return value.status(); })
          .Then([] {});
  promise.Set(1);
  EXPECT_TRUE(Succeeds(end));
  EXPECT_EQ(executor.tasks, 2);
  EXPECT_TRUE(Collect<int>({number, chain}).Wait().value() ==
              std::vector({1, 4}));

  const Future<> dropped = Promise<>().future();
  EXPECT_TRUE(dropped.HasFailed() && absl::IsCancelled(dropped.Wait()));
  EXPECT_FALSE(JoinAll({Future<>(), dropped}).Wait().ok());
  EXPECT_TRUE(Succeeds(JoinFailFast({end, Future<>::FromState(nullptr)})));

  Promise<> pending;
  EXPECT_FALSE(
      JoinFailFast({pending.future(), Future<>(DataLoss("a"))}).Wait().ok());
  pending.Set();
  pending = Promise<>();
  ThreadPool pool(1);
  const Future<> pooled = pending.future();
  pool.Execute([&] { pending.SetWith([] {}); });
  pool.Join();
  EXPECT_TRUE(pooled.IsReady() && !pooled.HasFailed());
}

TEST(CoreTest, DevicesAndStreams) {
  const Device cpu = Device::Cpu();
  EXPECT_TRUE(cpu.is_cpu() && cpu.kind() == DeviceKind::kCpu);
  EXPECT_TRUE(cpu == Device(nullptr) && cpu.impl() == nullptr);
  EXPECT_TRUE(cpu.default_stream() == Stream(nullptr, nullptr));
  EXPECT_TRUE(Stream().is_cpu() && Stream().impl() == nullptr);

  const Device device = Device::HostStreams();
  EXPECT_TRUE(device.kind() == DeviceKind::kHostStreams &&
              device.kind() != DeviceKind::kCuda);
  EXPECT_TRUE(device.has_host_memory() && device.index() == 0);
  EXPECT_TRUE(device.name() != cpu.name());
  const Stream stream = device.NewStream().value();
  EXPECT_TRUE(stream.device() == device && stream.id() != 0);
  EXPECT_FALSE(stream.IsCapturing());

  std::array<uint8_t, 2> bytes = {};
  EXPECT_TRUE(Succeeds(stream.Fill(&bytes[0], 7, 1)));
  stream.Copy(&bytes[1], &bytes[0], 1);
  const Event copied = stream.Record();
  copied.WaitOn(device.default_stream());
  EXPECT_TRUE(Succeeds(device.default_stream().Enqueue([&] { ++bytes[1]; })));
  EXPECT_EQ(bytes[1], 8);
  stream.Enqueue(HostFunction([] { return DataLoss("a"); }));
  EXPECT_TRUE(absl::IsDataLoss(stream.Synchronize()));
}

TEST(CoreTest, Storage) {
  const Allocator heap;
  const Storage block = heap.Allocate(8).value();
  EXPECT_TRUE(block.size() == 8 && block.is_cpu() && block.is_unique());
  EXPECT_TRUE(block.allocator() == heap && block.stream().is_cpu());
  EXPECT_TRUE(heap.device().is_cpu() && heap.Allocate(8, Stream()).ok());
  const uint32_t version = block.version();
  block.MarkChanged();
  block.RecordStream(Stream());
  EXPECT_TRUE(block.version() != version && Storage().data() == nullptr);

  int word = 0;
  EXPECT_FALSE(Storage::Borrow(&word, 4).is_read_only());
  EXPECT_TRUE(Storage::Borrow(&std::as_const(word), 4).is_read_only());
  EXPECT_TRUE(Storage(&word, 4, nullptr).is_borrowed());
  Promise<> first;
  Promise<> second;
  const Future<> both = JoinAll({first.future(), second.future()});
  Storage::Wrap(&word, 4, [&] { first.Set(); });
  Storage::Wrap(&word, 4, [&] { second.Set(); }, Stream());
  EXPECT_TRUE(both.WaitFor(kTimeout));
}

TEST(CoreTest, Tensors) {
  const Dims shape = {2, 3};
  EXPECT_EQ(ShapeToString(shape), "[2, 3]");
  const Footprint expected = {.bytes = 24, .bytes_before = 12};
  const Footprint found = FootprintOf(shape, {-3, 1}, DType::kInt32).value();
  EXPECT_TRUE(found.bytes == expected.bytes &&
              found.bytes_before == expected.bytes_before);

  const Tensor matrix = Floats({1, 2, 3, 4, 5, 6}).Reshape(shape).value();
  EXPECT_EQ(matrix.Describe(), "float32[2, 3]");
  EXPECT_TRUE(matrix.dtype() == DType::kFloat32 && matrix.ndim() == 2);
  EXPECT_TRUE(matrix.shape()[1] == 3 && matrix.strides()[0] == 3);
  EXPECT_TRUE(matrix.numel() == 6 && matrix.nbytes() == 24);
  EXPECT_TRUE(matrix.is_contiguous() && matrix.CheckWritable().ok());
  EXPECT_TRUE(matrix.Unowned().data() == matrix.storage().data());
  EXPECT_TRUE(Holds(Tensor(), {}));
  EXPECT_TRUE(Holds(matrix.Slice(1, 1, 2).value(), {2, 5}));
  EXPECT_TRUE(Holds(matrix.Transpose(0, 1).value(), {1, 4, 2, 5, 3, 6}));
  EXPECT_TRUE(Holds(Floats({1}).Expand({2}).value(), {1, 1}));

  constexpr DType kFloat = DType::kFloat32;
  const Storage& storage = matrix.storage();
  EXPECT_TRUE(Holds(Tensor::View(storage, {2}, kFloat).value(), {1, 2}));
  EXPECT_TRUE(
      Holds(Tensor::View(storage, {2}, {2}, 4, kFloat).value(), {2, 4}));
  EXPECT_TRUE(Holds(Tensor::Zeros({1}, kFloat).value(), {0}));
  EXPECT_TRUE(Holds(Tensor::Zeros({1}, kFloat, Allocator()).value(), {0}));
  EXPECT_TRUE(Tensor::Empty({1}, kFloat, Allocator()).ok());
  EXPECT_TRUE(Tensor::Empty({1}, kFloat, Allocator(), Stream()).ok());

  const Tensor copy = Tensor::Empty({1}, kFloat).value();
  EXPECT_TRUE(Succeeds(copy.CopyFrom(Floats({1}))));
  EXPECT_TRUE(Succeeds(copy.CopyFrom(Floats({2}), Stream())));
  copy.RecordStream(Stream());
  copy.MarkChanged();
  EXPECT_TRUE(Holds(copy, {2}));
}

TEST(CoreTest, Dlpack) {
  DLManagedTensor* managed = ToDlpack(Floats({1, 2})).value();
  EXPECT_EQ(managed->dl_tensor.ndim, 1);
  managed = ToDlpack(FromDlpack(managed).value(), Stream()).value();
  EXPECT_TRUE(Holds(FromDlpack(managed, Stream()).value(), {1, 2}));
}

TEST(CoreTest, Kernels) {
  const int a = 6;
  const int b = 3;
  std::string results;
  for (const ReduceOp op :
       {ReduceOp::kSum, ReduceOp::kAverage, ReduceOp::kProduct, ReduceOp::kMin,
        ReduceOp::kMax, ReduceOp::kBitAnd, ReduceOp::kBitOr,
        ReduceOp::kBitXor}) {
    ASSERT_TRUE(IsDefinedFor(op, DType::kInt32));
    int result = 0;
    kernels::Reduce(DType::kInt32, op, {&a, &b}, {&result}, 1);
    results.append(NameOf(op)).append("=" + std::to_string(result) + " ");
  }
  EXPECT_EQ(results,
            "sum=9 average=4 product=18 min=3 max=6 bit-and=2 bit-or=7 "
            "bit-xor=5 ");

  const Tensor out = Floats({1});
  EXPECT_TRUE(Succeeds(kernels::Combine(
      out, {kernels::Term{.scale = 2, .tensor = out}}, 1, Stream())));
  EXPECT_TRUE(
      Succeeds(kernels::Combine(out, {{2, out}, {-1, Floats({1})}}, 0, {})));
  EXPECT_TRUE(Holds(out, {5}));
}

// Returns RunProgram's exit code for a body that checks its operands. It runs
// as a rank, since a process may parse its flags only once.
absl::StatusOr<int> ExitCodeOfProgram(const test::Rank& /*rank*/) {
  std::array<std::string, 3> words = {"program", "--", "operand"};
  std::array<char*, 4> argv = {words[0].data(), words[1].data(),
                               words[2].data(), nullptr};
  const CommandLine expected = {.command = {words.begin(), words.end()},
                                .operands = {"operand"}};
  const ProgramOptions options = {.usage = "Usage", .takes_operands = true};
  return RunProgram(3, argv.data(), options, [&](const CommandLine& line) {
    EXPECT_TRUE(line.command.back() == expected.command.back());
    EXPECT_TRUE(line.operands == expected.operands);
    return DataLoss("a");
  });
}

TEST(CoreTest, Program) {
  EXPECT_EQ(test::RunRanks(1, ExitCodeOfProgram)[0].value(), 1);
}

}  // namespace
}  // namespace tandem::compatibility
