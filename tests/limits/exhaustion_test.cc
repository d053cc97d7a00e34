// Tests that running out of descriptors, threads or memory is a prompt error
// which names the limit, on the rank that ran out and on its peers.
//
// The sweep runs each workload many times, and leaves one rank less of one
// resource each time, so that each place that asks for it is refused in turn.

#include <dlfcn.h>
#include <pthread.h>
#include <sys/resource.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <fstream>
#include <memory>
#include <string>
#include <tuple>
#include <vector>

#include "absl/strings/numbers.h"
#include "tandem/allocator/caching_allocator.h"
#include "tandem/autograd/autograd.h"
#include "tandem/autograd/ddp/data_parallel.h"
#include "tandem/autograd/engine/engine.h"
#include "tandem/c10d/rpc/agent.h"
#include "tandem/core/os/fd.h"
#include "tandem/tests/harness/matchers.h"
#include "tandem/tests/harness/process/command.h"
#include "tandem/tests/harness/ranks.h"

namespace {

// How many more threads the process may have at once.
std::atomic<int> threads_left = 1000;

}  // namespace

// Replaces the C library's function, for Gloo and OpenMP too, and refuses
// threads as `ulimit -u` would. That limit itself does not bind root, and
// counts all the processes of a user.
//
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
extern "C" int pthread_create(pthread_t* thread, const pthread_attr_t* options,
                              void* (*body)(void*), void* argument) noexcept {
  static const auto create = reinterpret_cast<decltype(&pthread_create)>(
      dlsym(RTLD_NEXT, "pthread_create"));
  using Call = std::pair<void* (*)(void*), void*>;
  const auto run = [](void* erased) {
    const std::unique_ptr<Call> call(static_cast<Call*>(erased));
    void* const result = call->first(call->second);
    ++threads_left;
    return result;
  };
  auto* const call = new (std::nothrow) Call(body, argument);
  if (call == nullptr) return EAGAIN;
  const int error =
      --threads_left < 0 ? EAGAIN : create(thread, options, run, call);
  if (error != 0) {
    ++threads_left;
    delete call;
  }
  return error;
}

namespace tandem::test {
namespace {

using ::absl::StatusCode;
using autograd::Variable;
using c10d::ProcessGroup;
using ::testing::AnyOf;
using ::testing::Each;

// Leaves this process `amount` more of the resource that `ulimit` limits with
// the option `flag`: descriptors, threads, or MiB of address space. Also ends
// the process if it hangs, sooner than any timeout would.
void LeaveOnly(char flag, int amount) {
  alarm(20);
  if (flag == 'u') {
    threads_left = amount;
    return;
  }
  const int resource = flag == 'n' ? RLIMIT_NOFILE : RLIMIT_AS;
  rlimit limit = {};
  getrlimit(resource, &limit);
  if (flag == 'n') {
    limit.rlim_cur = Fd(dup(1)).get() + amount;
  } else {
    size_t pages = 0;
    std::ifstream("/proc/self/statm") >> pages;
    limit.rlim_cur =
        pages * getpagesize() + (static_cast<size_t>(amount) << 20);
  }
  setrlimit(resource, &limit);
}

// Runs a large collective with a callback, and passes a tensor round the ranks.
absl::Status Communicate(const ProcessGroup& group) {
  TANDEM_ASSIGN_OR_RETURN(const Tensor large,
                          Tensor::Zeros({1 << 18}, DType::kFloat32));
  TANDEM_ASSIGN_OR_RETURN(const Tensor received, large.Clone());
  TANDEM_RETURN_IF_ERROR(group.AllReduce(large).Then([] {}).Wait());
  const int next = (group.rank() + 1) % group.size();
  const int previous = (group.rank() + group.size() - 1) % group.size();
  return JoinAll({group.Send(large, next), group.Recv(received, previous)})
      .Wait();
}

// Takes one step of data-parallel training, with a product that is large enough
// for OpenMP's threads.
absl::Status Train(const ProcessGroup& group) {
  TANDEM_ASSIGN_OR_RETURN(const auto cache,
                          allocator::CachingAllocator::Create(Device::Cpu()));
  TANDEM_ASSIGN_OR_RETURN(const Tensor values,
                          Tensor::Zeros({256, 256}, DType::kFloat32, cache));
  const Variable weights = Variable::Parameter(values);
  TANDEM_ASSIGN_OR_RETURN(
      const auto parallel,
      autograd::ddp::DataParallel::Create(group, {weights}));
  TANDEM_RETURN_IF_ERROR(Backward(Sum(MatMul(weights, weights))));
  return autograd::Sgd({weights}, {.learning_rate = 0.1}).Step();
}

// Creates a group on `backend` and calls `use`. As a real program would, it
// aborts the group if that fails.
absl::Status WithGroup(const Rank& rank, const std::string& backend,
                       absl::Status (*use)(const ProcessGroup&)) {
  c10d::InitOptions options;
  options.store = rank.store();
  TANDEM_ASSIGN_OR_RETURN(options.backend, c10d::BackendByName(backend));
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group, rank.Join(options));
  const absl::Status status = use(group);
  if (!status.ok()) group.Abort(MessageOf(status));
  const absl::Status closed = group.Close();
  return status.ok() ? closed : status;
}

// Has the next worker echo a tensor, and waits for a callback of that call.
absl::Status CallNextWorker(const Rank& rank) {
  TANDEM_ASSIGN_OR_RETURN(const auto agent,
                          c10d::rpc::Agent::Create({.store = rank.store()}));
  TANDEM_RETURN_IF_ERROR(
      agent->Register("echo", [](const Tensor& tensor) { return tensor; }));
  agent->Start();
  std::vector<float> values(1 << 14);
  absl::Status status =
      agent
          ->Call<Tensor>((rank.index() + 1) % rank.size(), "echo",
                         Tensor::Borrow(absl::MakeSpan(values)))
          .Then([](const Tensor&) {})
          .Wait();
  status.Update(agent->Shutdown());
  return status;
}

// Runs `workload`, after leaving the rank `victim` only `amount` of a resource.
absl::Status RunWorkload(const Rank& rank, const std::string& workload,
                         int victim, char flag, int amount) {
  alarm(20);
  if (rank.index() == victim) {
    LeaveOnly(flag, amount);
  } else if (flag == 'v' && workload == "rpc") {
    // The victim maps all of this worker's pool, whose size follows this limit.
    LeaveOnly(flag, 2 * amount + 64);
  }
  if (workload == "rpc") return CallNextWorker(rank);
  return workload == "training" ? WithGroup(rank, "shm", Train)
                                : WithGroup(rank, workload, Communicate);
}

// Memory may run out between the check for a thread's stack and its mapping.
TEST(LimitsTest, ARefusedThreadNamesTheMemoryLimitToo) {
  const auto refuse_thread = +[](const Rank& /*rank*/) {
    LeaveOnly('v', 4096);
    LeaveOnly('u', 0);
    return ThreadPool(1).StartFirstThread();
  };
  EXPECT_THAT(
      RunRanks(1, refuse_thread)[0],
      FailsWith(StatusCode::kResourceExhausted, "ulimit -u.*ulimit -v"));
}

// Returns the amounts to leave of a resource, from plenty down to too little.
std::vector<int> AmountsOf(char flag) {
  if (flag == 'n') return {64, 14, 12, 10, 8, 7, 6, 5, 4, 2, 1, 0};
  if (flag == 'u') return {64, 8, 7, 6, 5, 4, 3, 2, 1, 0};
  return {4096, 200, 140, 100, 80, 64, 52, 44, 36, 28, 20, 12, 9, 4, 1};
}

// The parameters are a workload and an option of `ulimit`.
class SweepTest
    : public ::testing::TestWithParam<std::tuple<std::string, char>> {};

TEST_P(SweepTest, EveryRankSucceedsOrNamesTheLimit) {
  const auto& [workload, flag] = GetParam();
  const std::string limit = std::string("ulimit -") + flag;
  RanksOptions options(2);
  options.environment["OMP_NUM_THREADS"] = "3";
  options.environment["OMP_WAIT_POLICY"] = "passive";
  const std::vector<int> amounts = AmountsOf(flag);
  int victim = 0;
  for (const int amount : amounts) {
    victim = 1 - victim;
    SCOPED_TRACE(absl::StrFormat("rank %d has %d left", victim, amount));
    const std::vector<absl::Status> outcomes =
        RunRanks(options, RunWorkload, workload, victim, flag, amount);
    const auto exhausted = FailsWith(StatusCode::kResourceExhausted, limit);
    if (amount == amounts.front()) {
      ASSERT_THAT(outcomes, Each(IsOk()));
    } else if (amount == amounts.back()) {
      ASSERT_THAT(outcomes, Each(exhausted));
    }
    ASSERT_THAT(outcomes[victim], AnyOf(IsOk(), exhausted));
    // The peer is cancelled if the victim has aborted the group.
    ASSERT_THAT(
        outcomes[1 - victim],
        AnyOf(IsOk(), exhausted, FailsWith(StatusCode::kCancelled, limit)));
  }
}

INSTANTIATE_TEST_SUITE_P(
    All, SweepTest,
    ::testing::Combine(::testing::Values("shm", "tcp", "gloo", "hybrid", "rpc",
                                         "training"),
                       ::testing::Values('n', 'u', 'v')),
    [](const auto& test) {
      return std::get<0>(test.param) + "_" + std::get<1>(test.param);
    });

// Leaves every rank 3 descriptors, and returns the error from `backend`. With
// the number that the error asks for, the group must then work.
absl::Status RaiseLimitAsTold(const Rank& rank, const std::string& backend) {
  LeaveOnly('n', 3);
  absl::Status error = WithGroup(rank, backend, Communicate);
  if (!absl::IsResourceExhausted(error)) return error;
  const std::string message(error.message());
  rlimit limit = {};
  getrlimit(RLIMIT_NOFILE, &limit);
  if (!absl::SimpleAtoi(message.substr(message.rfind(' ')), &limit.rlim_cur)) {
    return error;
  }
  // If the ranks are slow, any may open a second connection to the store.
  ++limit.rlim_cur;
  setrlimit(RLIMIT_NOFILE, &limit);
  EXPECT_OK(WithGroup(rank, backend, Communicate));
  return error;
}

TEST(DescriptorsTest, TheErrorNamesTheLimitThatIsNeeded) {
  for (const std::string backend : {"shm", "tcp", "gloo", "hybrid"}) {
    EXPECT_THAT(RunRanks(5, RaiseLimitAsTold, backend),
                Each(FailsWith(StatusCode::kResourceExhausted,
                               backend + " group of 5 ranks needs [0-9]+ file "
                                         "descriptors, but ulimit -n is")));
  }
}

// Joins with enough descriptors on rank 0 to start its store, but not to serve
// all the ranks.
absl::Status HostWithFewDescriptors(const Rank& rank) {
  if (rank.index() == 0) LeaveOnly('n', 7);
  return rank.Join().status();
}

TEST(DescriptorsTest, TheStoresHostCountsItsClients) {
  RanksOptions options(4);
  options.rank_zero_hosts = true;
  Ranks ranks(options, HostWithFewDescriptors);
  EXPECT_THAT(ranks.outcome(0),
              FailsWith(StatusCode::kResourceExhausted,
                        "the store of 4 ranks needs .* ulimit -n"));
}

// Starts a store server, uses up all descriptors, and publishes the port.
absl::Status ServeWithNoDescriptorLeft(const Rank& rank) {
  TANDEM_ASSIGN_OR_RETURN(const auto server, c10d::TcpStoreServer::Start());
  // Once the server has answered, it is not in the middle of an accept.
  TANDEM_ASSIGN_OR_RETURN(const auto client,
                          c10d::TcpStore::Connect("127.0.0.1", server->port()));
  LeaveOnly('n', 0);
  EXPECT_THAT(c10d::TcpStoreServer::Start().status(),
              FailsWith(StatusCode::kResourceExhausted, "ulimit -n"));
  TANDEM_RETURN_IF_ERROR(
      rank.store()->Set("port", std::to_string(server->port())));
  return rank.Await("refused");
}

TEST(DescriptorsTest, AServerWithNoneLeftTellsItsClients) {
  Ranks ranks(1, ServeWithNoDescriptorLeft);
  ASSERT_OK_AND_ASSIGN(const std::string port,
                       ranks.store()->Get("port", kPatience));
  EXPECT_THAT(c10d::TcpStore::Connect("127.0.0.1", std::stoi(port)).status(),
              FailsWith(StatusCode::kResourceExhausted, "ulimit -n"));
  ranks.Open("refused");
  EXPECT_OK(ranks.outcome(0));
}

// Does the thing called `what`, which needs a thread, with none left.
absl::Status NeedAThread(const Rank& /*rank*/, const std::string& what) {
  const Device device = Device::HostStreams();
  LeaveOnly('u', 0);
  if (what == "executor") {
    ThreadPool pool(1);
    return Future<>().Then(pool, [] {}).Wait();
  }
  if (what == "new stream") return device.NewStream().status();
  if (what == "default stream") {
    const Stream stream = device.default_stream();
    EXPECT_FALSE(stream.Enqueue([] {}).Wait().ok());
    // Later work must not run without the work that was lost.
    threads_left = 8;
    EXPECT_FALSE(stream.Enqueue([] {}).Wait().ok());
    EXPECT_FALSE(stream.Record().Wait().ok());
    return stream.Synchronize();
  }
  if (what == "pass") {
    TANDEM_ASSIGN_OR_RETURN(const auto pass,
                            autograd::engine::Pass::Create({}, {}));
    return pass->Start(nullptr).Wait().status();
  }
  return c10d::TcpStore::Connect("localhost", std::stoi(getenv("MASTER_PORT")))
      .status();
}

class ThreadsTest : public ::testing::TestWithParam<std::string> {};

TEST_P(ThreadsTest, WorkThatGetsNoThreadFails) {
  EXPECT_THAT(RunRanks(1, NeedAThread, GetParam()),
              Each(FailsWith(StatusCode::kResourceExhausted, "ulimit -u")));
}

INSTANTIATE_TEST_SUITE_P(All, ThreadsTest,
                         ::testing::Values("executor", "new stream",
                                           "default stream", "pass",
                                           "name lookup"));

// Computes this process's first matrix product with `amount` left of a
// resource, and returns an element of it.
absl::StatusOr<float> MultiplyWith(const Rank& /*rank*/, char flag,
                                   int amount) {
  std::vector<float> ones(256 * 256, 1);
  const Variable matrix = autograd::Reshape(
      Variable::Constant(Tensor::Borrow(absl::MakeSpan(ones))), {256, 256});
  LeaveOnly(flag, amount);
  const Variable product = MatMul(matrix, matrix);
  TANDEM_RETURN_IF_ERROR(product.status());
  return *product.value().data<float>();
}

TEST(MatMulLimitsTest, UsesOneThreadIfItGetsNoMore) {
  RanksOptions options(1);
  options.environment["OMP_NUM_THREADS"] = "3";
  EXPECT_THAT(RunRanks(options, MultiplyWith, 'u', 1), Each(IsOkAndHolds(256)));
}

TEST(MatMulLimitsTest, FailsWithoutMemoryForOneDnn) {
  EXPECT_THAT(RunRanks(1, MultiplyWith, 'v', 2),
              Each(FailsWith(StatusCode::kResourceExhausted, "ulimit -v")));
}

// Keeps allocating small tensors until that fails.
absl::Status FillTheHeap(const Rank& /*rank*/) {
  std::vector<Storage> blocks;
  blocks.reserve(1 << 16);
  LeaveOnly('v', 32);
  while (true) {
    TANDEM_ASSIGN_OR_RETURN(blocks.emplace_back(), Allocator().Allocate(1000));
  }
}

TEST(MemoryTest, AFullHeapLeavesRoomForTheError) {
  EXPECT_THAT(RunRanks(1, FillTheHeap),
              Each(FailsWith(StatusCode::kResourceExhausted, "ulimit -v")));
}

// The data set alone takes 47 MB.
TEST(MemoryTest, TheExampleNamesTheLimit) {
  const Command::Ending ending =
      Command({"sh", "-c", "ulimit -v 80000; exec examples/train/train"})
          .Finish();
  EXPECT_EQ(ending.code, 1);
  EXPECT_THAT(ending.output, ::testing::HasSubstr("ulimit -v is 80000"));
}

}  // namespace
}  // namespace tandem::test
