// Tests that issuing an operation on the shm backend and then waiting for it
// takes no heap allocation and no system call.
//
// That holds only if the peer arrives in time. So one thread plays both ranks:
// it uses rank 0 through its ProcessGroup, and advances the backend of rank 1
// by hand, always before rank 0 could stall.

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <memory>
#include <new>
#include <optional>
#include <ostream>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"
#include "tandem/c10d/process_group.h"
#include "tandem/c10d/shm/shm.h"
#include "tandem/c10d/store/memory_store.h"
#include "tandem/tests/harness/matchers.h"

namespace {

// How often this thread has called operator new.
thread_local int64_t allocations = 0;

}  // namespace

// The array and nothrow forms of new and delete call these.
void* operator new(size_t bytes, std::align_val_t alignment) {
  ++allocations;
  void* const memory =
      std::aligned_alloc(static_cast<size_t>(alignment), bytes);
  if (memory == nullptr) throw std::bad_alloc();
  return memory;
}
void* operator new(size_t bytes) {
  return operator new(bytes, std::align_val_t{alignof(std::max_align_t)});
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t /*bytes*/) noexcept {
  std::free(memory);
}

namespace tandem::c10d {
namespace {

using ::testing::FieldsAre;

// How many system calls the threads of RunCountingSystemCalls have made.
std::atomic<int64_t> system_calls = 0;

// Runs `body` on a new thread, on which seccomp pauses each system call until
// the calling thread has counted it. Returns false, without running `body`, if
// the kernel does not allow that.
bool RunCountingSystemCalls(absl::FunctionRef<void()> body) {
  // The new thread cannot wake this one without a system call, so this one
  // polls for the listener.
  constexpr int kNotYet = -2;
  std::atomic<int> listener = kNotYet;
  std::thread thread([&] {
    sock_filter notify = BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_USER_NOTIF);
    const sock_fprog program = {1, &notify};
    prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
    listener =
        static_cast<int>(syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER,
                                 SECCOMP_FILTER_FLAG_NEW_LISTENER, &program));
    if (listener >= 0) body();
  });
  while (listener == kNotYet) std::this_thread::yield();
  // The listener hangs up when the thread has ended.
  pollfd ready = {.fd = listener, .events = POLLIN};
  while (ready.fd >= 0 && (ready.revents & POLLHUP) == 0) {
    seccomp_notif call = {};
    if (poll(&ready, 1, -1) == 1 && (ready.revents & POLLIN) != 0 &&
        ioctl(ready.fd, SECCOMP_IOCTL_NOTIF_RECV, &call) == 0) {
      ++system_calls;
      seccomp_notif_resp resume = {.id = call.id,
                                   .flags = SECCOMP_USER_NOTIF_FLAG_CONTINUE};
      ioctl(ready.fd, SECCOMP_IOCTL_NOTIF_SEND, &resume);
    }
  }
  thread.join();
  return ready.fd >= 0 && close(ready.fd) == 0;
}

struct Cost {
  int64_t allocations = 0;
  int64_t system_calls = 0;
};

void PrintTo(const Cost& cost, std::ostream* out) {
  *out << cost.allocations << " allocations, " << cost.system_calls
       << " system calls";
}

// Returns the cost of `body`, which runs under RunCountingSystemCalls.
Cost CostOf(absl::FunctionRef<void()> body) {
  const Cost before = {allocations, system_calls};
  body();
  return {allocations - before.allocations, system_calls - before.system_calls};
}

class FastPathTest : public ::testing::Test {
 protected:
  void SetUp() override {
    if (!RunCountingSystemCalls([] {})) {
      GTEST_SKIP() << "seccomp cannot report system calls here";
    }
    const std::shared_ptr<Store> store = std::make_shared<MemoryStore>();
    const auto create = [&](int rank, const BackendFactory& backend) {
      return ProcessGroup::Create(
                 {.rank = rank, .size = 2, .store = store, .backend = backend})
          .value();
    };
    std::thread peer([&] {
      peer_group_ = create(1, [&](BackendContext& context) {
        auto backend = ShmBackend()(context);
        peer_ = backend.value().get();
        return backend;
      });
    });
    group_ = create(0, ShmBackend());
    peer.join();
    peer_->ReportFinishedTo(peer_finished_);
  }

  // Returns the collective of rank 1 in which `count` floats go from one rank
  // to another. Its input and output have the given multiples of `count`.
  Operation PeerCollective(OpKind kind, size_t count, size_t inputs,
                           size_t outputs) {
    const size_t bytes = count * sizeof(float);
    const Bytes memory = absl::MakeSpan(peer_memory_);
    return {.signature = {.count = count, .kind = kind},
            .rank = 1,
            .ranks = 2,
            .input = memory.first(inputs * bytes),
            .output = kind == OpKind::kAllReduce
                          ? memory.first(bytes)
                          : memory.last(outputs * bytes)};
  }

  // Returns the send or receive of `count` floats by rank 1.
  Operation PeerTransfer(OpKind kind, size_t count) {
    const Bytes bytes =
        absl::MakeSpan(peer_memory_).first(count * sizeof(float));
    return {.signature = {.kind = kind},
            .rank = 1,
            .ranks = 2,
            .transfers = {{.sends = kind == OpKind::kSend, .bytes = bytes}}};
  }

  // Runs `operation` on rank 1, and the matching `issue` on rank 0.
  void RunOnce(Operation& operation, absl::FunctionRef<Future<>()> issue) {
    if (IsCollective(operation.kind())) {
      operation.signature.sequence = group_->num_collectives();
    }
    for (Transfer& transfer : operation.transfers) transfer.done = false;
    bool peer_is_done = false;
    const auto advance_peer = [&] {
      peer_is_done =
          peer_is_done || peer_->Advance(operation).value() == Progress::kDone;
      return peer_is_done;
    };
    peer_->Begin(operation);
    advance_peer();
    const Future<> future = issue();
    // An operation of several steps needs both ranks to advance in turn.
    while (!advance_peer() && !future.HasFailed()) future.IsReady();
    status_.Update(future.Wait());
    peer_finished_.clear();
  }

  // Returns the cost of 100 calls of RunOnce while the group is in steady use.
  //
  // The group is not in steady use at first, nor after this thread has lost its
  // core for some milliseconds: rank 0 must then wake its helper thread. So a
  // series that cost anything is repeated. A cost in the code itself shows in
  // every series.
  Cost SteadyCost(Operation operation, absl::FunctionRef<Future<>()> issue) {
    Cost cost;
    RunCountingSystemCalls([&] {
      for (int series = 0; series < 200; ++series) {
        cost = CostOf([&] {
          for (int i = 0; i < 100; ++i) RunOnce(operation, issue);
        });
        if (cost.allocations == 0 && cost.system_calls == 0) return;
      }
    });
    EXPECT_OK(status_);
    return cost;
  }

  static Tensor Floats(int64_t count, const Allocator& allocator = {}) {
    return Tensor::Zeros({count}, DType::kFloat32, allocator).value();
  }

  std::vector<std::byte> peer_memory_ = std::vector<std::byte>(1 << 20);
  std::vector<const Operation*> peer_finished_;
  // The group of rank 1 stays idle, so it never calls its backend, `peer_`.
  std::optional<ProcessGroup> peer_group_;
  Backend* peer_ = nullptr;
  std::optional<ProcessGroup> group_;
  absl::Status status_;  // The first error of rank 0.
};

// Matches a Cost of nothing.
auto IsFree() { return FieldsAre(0, 0); }

TEST_F(FastPathTest, TheCountersCount) {
  Cost cost;
  RunCountingSystemCalls([&] {
    // A thread's first allocation maps memory.
    std::make_unique<int>().reset();
    cost = CostOf([] { *std::make_unique<int>() = getppid(); });
  });
  EXPECT_THAT(cost, FieldsAre(1, 1));
}

TEST_F(FastPathTest, AllReduceIsFreeAtEverySizeAndInEveryMemory) {
  // These travel in the message, in one slot, and in several chunks.
  for (const int count : {1, 256, 20'000}) {
    for (const Allocator& allocator : {Allocator(), group_->allocator()}) {
      const Tensor tensor = Floats(count, allocator);
      EXPECT_THAT(SteadyCost(PeerCollective(OpKind::kAllReduce, count, 1, 1),
                             [&] { return group_->AllReduce(tensor); }),
                  IsFree())
          << count << " elements";
    }
  }
}

TEST_F(FastPathTest, TheOtherCollectivesAreFree) {
  const ProcessGroup& group = *group_;
  const Tensor part = Floats(8);
  const Tensor whole = Floats(16);
  const Tensor other_whole = Floats(16);
  EXPECT_THAT(SteadyCost(PeerCollective(OpKind::kBarrier, 0, 0, 0),
                         [&] { return group.Barrier(); }),
              IsFree());
  EXPECT_THAT(SteadyCost(PeerCollective(OpKind::kBroadcast, 8, 0, 1),
                         [&] { return group.Broadcast(part, 0); }),
              IsFree());
  EXPECT_THAT(SteadyCost(PeerCollective(OpKind::kReduce, 8, 1, 0),
                         [&] { return group.Reduce(part, 0); }),
              IsFree());
  EXPECT_THAT(SteadyCost(PeerCollective(OpKind::kAllGather, 8, 1, 2),
                         [&] { return group.AllGather(part, whole); }),
              IsFree());
  EXPECT_THAT(SteadyCost(PeerCollective(OpKind::kGather, 8, 1, 0),
                         [&] { return group.Gather(part, whole, 0); }),
              IsFree());
  EXPECT_THAT(SteadyCost(PeerCollective(OpKind::kScatter, 8, 0, 1),
                         [&] { return group.Scatter(whole, part, 0); }),
              IsFree());
  EXPECT_THAT(SteadyCost(PeerCollective(OpKind::kReduceScatter, 8, 2, 1),
                         [&] { return group.ReduceScatter(whole, part); }),
              IsFree());
  EXPECT_THAT(SteadyCost(PeerCollective(OpKind::kAllToAll, 8, 2, 2),
                         [&] { return group.AllToAll(whole, other_whole); }),
              IsFree());
}

TEST_F(FastPathTest, SendAndRecvAreFree) {
  const Tensor tensor = Floats(8);
  EXPECT_THAT(SteadyCost(PeerTransfer(OpKind::kRecv, 8),
                         [&] { return group_->Send(tensor, 1); }),
              IsFree());
  EXPECT_THAT(SteadyCost(PeerTransfer(OpKind::kSend, 8),
                         [&] { return group_->Recv(tensor, 1); }),
              IsFree());
}

}  // namespace
}  // namespace tandem::c10d
