// Tests what a forked child inherits from one process: futures, thread pools,
// streams, allocators, MatMul and stores.

#include <atomic>
#include <cstring>
#include <functional>
#include <optional>
#include <thread>
#include <vector>

#include "tandem/allocator/caching_allocator.h"
#include "tandem/autograd/autograd.h"
#include "tandem/c10d/store/file_store.h"
#include "tandem/c10d/store/memory_store.h"
#include "tandem/c10d/store/tcp_store.h"
#include "tandem/c10d/store/tcp_store_server.h"
#include "tandem/core/future.h"
#include "tandem/tests/fork/child.h"

// From the OpenMP runtime that oneDNN uses.
extern "C" [[gnu::weak]] int omp_get_max_threads();
extern "C" [[gnu::weak]] void omp_set_num_threads(int threads);

namespace tandem::test {
namespace {

using allocator::CachingAllocator;

// Forks 50 times while two other threads call `use` without a pause, so that
// some forks find its locks held. Expects `use` to work in every process.
void ExpectToWorkInChildrenOfBusyParent(
    const std::function<absl::Status()>& use) {
  std::vector<std::jthread> threads(2);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&](const std::stop_token& stop) {
      while (!stop.stop_requested()) ASSERT_OK(use());
    });
  }
  for (int i = 0; i < 50; ++i) ASSERT_OK(InChild(use));
}

TEST(ForkTest, PendingFutureFailsInTheChildAndRunsNoCallbackOfTheParent) {
  Promise<int> promise;
  bool called = false;
  const Future<> derived =
      promise.future().OnReady([&](const auto&) { called = true; });
  const Future<int> pending = promise.future();
  EXPECT_THAT(InChild([&] { return pending.Wait().status(); }),
              IsRefusedForFork());
  EXPECT_THAT(InChild([&] { return derived.Then([] {}).Wait(); }),
              IsRefusedForFork());
  EXPECT_OK(InChild([&] { return Require(pending.IsReady() && !called, ""); }));

  // A child may still fulfil its copy of the promise.
  EXPECT_OK(InChild([&] {
    promise.Set(1);
    TANDEM_RETURN_IF_ERROR(pending.Wait().status());
    return Require(!called, "a callback of the parent ran");
  }));
  promise.Set(2);
  EXPECT_THAT(pending.Wait(), IsOkAndHolds(2));
  EXPECT_OK(InChild([&] { return pending.Wait().status(); }));
}

TEST(ForkTest, ChildOfACallbackRunsNoOtherCallbackOfTheParent) {
  Promise<> first;
  Promise<> second;
  int others_run = 0;
  pid_t child = -1;
  second.future().Then([&] { ++others_run; });
  first.future().Then([&] {
    second.Set();  // Its callback is queued behind this one.
    child = fork();
  });
  first.future().Then([&] { ++others_run; });
  first.Set();
  if (child == 0) _exit(others_run);
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  EXPECT_EQ(others_run, 2);
}

TEST(ForkTest, ThreadPoolRunsOnlyTheChildsOwnTasks) {
  std::optional<ThreadPool> pool(1);
  Promise<> release;
  std::atomic<int> queued_runs = 0;
  pool->Execute([released = release.future()] { (void)released.Wait(); });
  pool->Execute([&] { ++queued_runs; });
  EXPECT_OK(InChild([&] {
    TANDEM_RETURN_IF_ERROR(Future<>().Then(*pool, [] {}).Wait());
    pool.reset();
    return Require(queued_runs == 0, "a task of the parent ran");
  }));
  release.Set();
  pool.reset();
  EXPECT_EQ(queued_runs, 1);
}

TEST(ForkTest, ThreadPoolWorksInChildrenOfABusyParent) {
  ThreadPool pool(2);
  ExpectToWorkInChildrenOfBusyParent(
      [&] { return Future<>().Then(pool, [] {}).Wait(); });
}

TEST(ForkTest, HostStreamWorksInTheChildUnlessItsWorkWasLost) {
  const Device device = Device::HostStreams();
  const Stream idle = device.NewStream().value();
  const Stream busy = device.NewStream().value();
  ASSERT_OK(idle.Enqueue([] {}).Wait());
  Promise<> release;
  release.future().WaitOn(busy);
  EXPECT_OK(InChild([&] { return idle.Enqueue([] {}).Wait(); }));
  EXPECT_THAT(InChild([&] { return busy.Enqueue([] {}).Wait(); }),
              IsRefusedForFork());
  EXPECT_THAT(InChild([&] { return busy.Synchronize(); }), IsRefusedForFork());
  release.Set();
  EXPECT_OK(busy.Synchronize());
}

TEST(ForkTest, PrivateAllocatorWorksInChildrenOfABusyParent) {
  const auto cache = CachingAllocator::Create(Device::Cpu()).value();
  ExpectToWorkInChildrenOfBusyParent([&] {
    for (int i = 0; i < 100; ++i) {
      TANDEM_RETURN_IF_ERROR(cache.Allocate(size_t{1} << (i % 23)).status());
    }
    cache.Trim();
    return absl::OkStatus();
  });
}

TEST(ForkTest, ChildCannotReuseOrWithdrawShareableMemory) {
  const auto cache = CachingAllocator::Create(
                         Device::Cpu(), {.memory = MemoryKind::kShareable})
                         .value();
  Storage block = cache.Allocate(4096).value();
  std::memset(block.data(), 7, block.size());
  std::optional<allocator::Offer> offer = cache.Export(block).Wait().value();
  EXPECT_THAT(InChild([&] { return cache.Export(block).Wait().status(); }),
              IsRefusedForFork());
  EXPECT_THAT(InChild([&] {
                offer.reset();
                block = {};
                cache.Trim();
                return cache.Allocate(4096).status();
              }),
              IsRefusedForFork());
  const auto imported = allocator::Import(offer->handle());
  ASSERT_OK(imported.status());
  EXPECT_EQ(*static_cast<char*>(imported->data()), 7);
}

TEST(ForkTest, MatMulWorksInTheChildOfAParentThatUsedThreads) {
  omp_set_num_threads(2);
  const auto multiply = [] {
    const Tensor ones = Tensor::Empty({256, 256}, DType::kFloat32).value();
    std::fill_n(ones.data<float>(), ones.numel(), 1);
    const autograd::Variable product = autograd::MatMul(
        autograd::Variable::Constant(ones), autograd::Variable::Constant(ones));
    TANDEM_RETURN_IF_ERROR(product.status());
    return Require(product.value().data<float>()[65535] == 256, "wrong sum");
  };
  ASSERT_OK(multiply());
  EXPECT_OK(InChild([&] {
    TANDEM_RETURN_IF_ERROR(multiply());
    return InChild(multiply);
  }));
  EXPECT_OK(multiply());
  EXPECT_EQ(omp_get_max_threads(), 2);
}

// Has the parent and a child each count to 300 in `store` at the same time,
// under a key of their own, and expects each to get its own replies.
void ExpectBothToCount(c10d::Store& store) {
  const auto count = [&](const char* key) {
    for (int i = 1; i <= 300; ++i) {
      TANDEM_ASSIGN_OR_RETURN(const int64_t sum, store.Add(key, key[0]));
      TANDEM_RETURN_IF_ERROR(Require(sum == i * key[0], "another's reply"));
    }
    return absl::OkStatus();
  };
  const Child child([&](const Child&) { return count("child"); });
  EXPECT_OK(count("parent"));
  EXPECT_OK(child.Finish());
  EXPECT_THAT(store.Add("child", 0), IsOkAndHolds(300 * 'c'));
}

TEST(ForkTest, ChildConnectsToATcpStoreAnew) {
  auto server = c10d::TcpStoreServer::Start().value();
  auto store = c10d::TcpStore::Connect("127.0.0.1", server->port(),
                                       {.timeout = absl::Seconds(10)})
                   .value();
  ExpectBothToCount(*store);
  ExpectToWorkInChildrenOfBusyParent([&] { return store->Set("key", ""); });
  EXPECT_OK(InChild([&] {
    store->Close();
    store.reset();
    server.reset();
    return absl::OkStatus();
  }));
  EXPECT_OK(store->Set("key", ""));
  EXPECT_OK(c10d::TcpStore::Connect("127.0.0.1", server->port()).status());
}

TEST(ForkTest, ChildKeepsNeitherAServersPortNorItsConnectionsOpen) {
  auto server = c10d::TcpStoreServer::Start().value();
  const int port = server->port();
  const auto store =
      c10d::TcpStore::Connect("127.0.0.1", port, {.timeout = absl::Seconds(3)})
          .value();
  // The child uses the store, so that the parent knows when it has started.
  const Child child([&](const Child& self) {
    const absl::Status status = store->Set("started", "");
    self.AwaitRelease();
    return status;
  });
  ASSERT_OK(store->Get("started").status());
  server.reset();
  EXPECT_EQ(store->Get("key").status().code(), absl::StatusCode::kUnavailable);
  EXPECT_OK(c10d::TcpStoreServer::Start("127.0.0.1", port).status());
  EXPECT_OK(child.Finish());
}

TEST(ForkTest, ChildSharesAFileStoreAndLeavesItsCountOfUsersAlone) {
  const std::string path =
      absl::StrFormat("%s/fork-%d.store", testing::TempDir(), getpid());
  auto store = c10d::FileStore::Open(path).value();
  ExpectBothToCount(*store);
  EXPECT_OK(InChild([&] {
    store.reset();
    return absl::OkStatus();
  }));
  store.reset();
  // A wrong count would make the file look abandoned.
  EXPECT_OK(c10d::FileStore::Open(path).status());
  std::remove(path.c_str());
}

TEST(ForkTest, MemoryStoreWorksInChildrenOfABusyParent) {
  c10d::MemoryStore store;
  ExpectToWorkInChildrenOfBusyParent(
      [&] { return store.Add("key", 1).status(); });
}

}  // namespace
}  // namespace tandem::test
