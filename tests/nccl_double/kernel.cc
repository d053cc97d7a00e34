#include "tests/nccl_double/kernel.h"

#include <algorithm>
#include <bit>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <type_traits>

namespace tandem::nccl_double {
namespace {

// The blocks of pinned memory that no kernel is using. Freeing pinned memory
// waits for the whole GPU, so blocks are reused and never freed.
struct PinnedPool {
  static PinnedPool& Get() {
    static PinnedPool& pool = *new PinnedPool;
    return pool;
  }

  std::mutex mutex;
  std::multimap<size_t, std::byte*> by_size;
};

// The upper 16 bits of a float. Conversion rounds to nearest, ties to even.
struct BFloat16 {
  explicit BFloat16(float value) {
    const auto word = std::bit_cast<uint32_t>(value);
    bits = (word + 0x7FFF + ((word >> 16) & 1)) >> 16;
  }
  explicit operator float() const {
    return std::bit_cast<float>(uint32_t{bits} << 16);
  }

  uint16_t bits;
};

// Calls `visit.operator()<T, Wide>()`, where T is the C++ type of `type` and
// Wide is the type in which two such elements are combined.
template <typename F>
void VisitType(ncclDataType_t type, F visit) {
  switch (type) {
    case ncclInt8:
      return visit.template operator()<int8_t, __int128>();
    case ncclUint8:
      return visit.template operator()<uint8_t, unsigned __int128>();
    case ncclInt32:
      return visit.template operator()<int32_t, __int128>();
    case ncclUint32:
      return visit.template operator()<uint32_t, unsigned __int128>();
    case ncclInt64:
      return visit.template operator()<int64_t, __int128>();
    case ncclUint64:
      return visit.template operator()<uint64_t, unsigned __int128>();
    case ncclFloat16:
      return visit.template operator()<_Float16, float>();
    case ncclBfloat16:
      return visit.template operator()<BFloat16, float>();
    case ncclFloat32:
      return visit.template operator()<float, float>();
    case ncclFloat64:
      return visit.template operator()<double, double>();
    default:
      AbortOnMisuse("the double has no such type");
  }
}

// Reduces `inputs`, which holds `count` elements from each rank in turn, into
// its first `count` elements. Like NCCL, it rounds after each step, and for an
// average scales floats before it sums them. It goes from the last rank to the
// first, to expose code that relies on the order.
//
// NOLINTBEGIN(bugprone-signed-char-misuse): an int8 is a number here.
template <typename T, typename Wide>
void ReduceInPlace(std::span<T> inputs, size_t count, ncclRedOp_t op) {
  constexpr bool kIsFloat = std::is_floating_point_v<Wide>;
  const auto ranks = static_cast<int>(inputs.size() / count);
  const auto at = [&](int rank, size_t i) {
    const auto value = static_cast<Wide>(inputs[rank * count + i]);
    return kIsFloat && op == ncclAvg ? value / ranks : value;
  };
  for (size_t i = 0; i < count; ++i) {
    Wide total = at(ranks - 1, i);
    for (int rank = ranks - 2; rank >= 0; --rank) {
      const Wide next = at(rank, i);
      total = static_cast<Wide>(
          static_cast<T>(op == ncclProd  ? total * next
                         : op == ncclMin ? std::min(total, next)
                         : op == ncclMax ? std::max(total, next)
                                         : total + next));
    }
    inputs[i] =
        static_cast<T>(!kIsFloat && op == ncclAvg ? total / ranks : total);
  }
}
// NOLINTEND(bugprone-signed-char-misuse)

void AbortIfFailed(CUresult result) {
  if (result != CUDA_SUCCESS) {
    AbortOnMisuse("a launch needs a valid stream and memory");
  }
}

// Queues `function` on `stream` as a host function. What it captured stays
// alive until the stream has run it.
void EnqueueFunction(CUstream stream, const std::function<void()>& function) {
  AbortIfFailed(
      TANDEM_DOUBLE_CU(TandemDoubleLaunchHostFunction, stream, &function));
}

CUdeviceptr ToDevicePointer(const void* data) {
  return reinterpret_cast<CUdeviceptr>(data);
}

}  // namespace

void AbortOnMisuse(const char* rule) {
  std::fprintf(stderr, "NCCL double: a rule was broken: %s\n", rule);
  std::abort();
}

size_t SizeOf(ncclDataType_t type) {
  size_t size = 0;
  VisitType(type, [&]<typename T, typename>() { size = sizeof(T); });
  return size;
}

Kernel::~Kernel() {
  const std::scoped_lock lock(PinnedPool::Get().mutex);
  for (const std::span<std::byte> block : pinned_) {
    PinnedPool::Get().by_size.emplace(block.size(), block.data());
  }
}

void Kernel::Send(int peer, const void* data, size_t bytes) {
  input_copies_.push_back({data, AllocatePinned(bytes)});
  sends_.push_back({peer, input_copies_.back().host});
}

void Kernel::Receive(int peer, void* data, size_t bytes) {
  output_copies_.push_back({data, AllocatePinned(bytes)});
  receives_.push_back({peer, output_copies_.back().host});
}

void Kernel::Reduce(int ranks, void* data, size_t count, ncclDataType_t type,
                    ncclRedOp_t op) {
  const size_t bytes = count * SizeOf(type);
  const std::span<std::byte> inputs = AllocatePinned(ranks * bytes);
  for (int peer = 0; peer < ranks; ++peer) {
    receives_.push_back({peer, inputs.subspan(peer * bytes, bytes)});
  }
  output_copies_.push_back({data, inputs.first(bytes)});
  reductions_.emplace_back([=] {
    VisitType(type, [&]<typename T, typename Wide>() {
      ReduceInPlace<T, Wide>(
          {reinterpret_cast<T*>(inputs.data()), ranks * count}, count, op);
    });
  });
}

void Kernel::Enqueue(const std::shared_ptr<Kernel>& kernel, CUstream stream,
                     const std::function<void()>& start) {
  kernel->done_flag_ =
      new (kernel->AllocatePinned(sizeof(uint32_t)).data()) uint32_t(0);
  for (const auto& [device, host] : kernel->input_copies_) {
    AbortIfFailed(TANDEM_DOUBLE_CU(cuMemcpyAsync, ToDevicePointer(host.data()),
                                   ToDevicePointer(device), host.size(),
                                   stream));
  }
  EnqueueFunction(stream, [kernel, start] {
    std::atomic_ref(*kernel->done_flag_).store(0);
    start();
  });
  AbortIfFailed(TANDEM_DOUBLE_CU(cuStreamWaitValue32, stream,
                                 ToDevicePointer(kernel->done_flag_), 1,
                                 CU_STREAM_WAIT_VALUE_GEQ));
  for (const auto& [device, host] : kernel->output_copies_) {
    AbortIfFailed(TANDEM_DOUBLE_CU(cuMemcpyAsync, ToDevicePointer(device),
                                   ToDevicePointer(host.data()), host.size(),
                                   stream));
  }
  // Keep the kernel, and so its pinned memory, until those copies are done.
  EnqueueFunction(stream, [kernel] {});
}

void Kernel::Run(SocketMesh& mesh) const {
  std::vector<Message> sends = sends_;
  std::vector<Message> receives = receives_;
  // Copy each send to this rank into the matching receive, and empty both so
  // that the mesh skips them.
  const auto is_with_self = [&](const Message& message) {
    return message.peer == rank_;
  };
  auto receive = receives.begin();
  for (Message& send : sends) {
    if (!is_with_self(send) || mesh.aborted()) continue;
    receive = std::find_if(receive, receives.end(), is_with_self);
    if (receive == receives.end() ||
        receive->bytes.size() != send.bytes.size()) {
      AbortOnMisuse("a send to oneself needs its receive in the same group");
    }
    std::ranges::copy(std::exchange(send.bytes, {}),
                      std::exchange(receive++->bytes, {}).begin());
  }
  if (mesh.SendAndReceive(sends, receives)) {
    for (const std::function<void()>& reduce : reductions_) reduce();
  }
}

std::span<std::byte> Kernel::AllocatePinned(size_t bytes) {
  const size_t size = std::bit_ceil(std::max<size_t>(bytes, 4096));
  void* data = nullptr;
  {
    const std::scoped_lock lock(PinnedPool::Get().mutex);
    if (const auto spare = PinnedPool::Get().by_size.extract(size)) {
      data = spare.mapped();
    }
  }
  if (data == nullptr) {
    data = TANDEM_DOUBLE_CU(TandemDoubleAllocatePinned, size);
  }
  return pinned_.emplace_back(static_cast<std::byte*>(data), size).first(bytes);
}

}  // namespace tandem::nccl_double
