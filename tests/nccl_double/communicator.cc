#include "tests/nccl_double/communicator.h"

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <map>
#include <string_view>
#include <utility>

namespace tandem::nccl_double {
namespace {

// What the communicators of one GPU share.
struct Gpu {
  static Gpu& Of(CUcontext context) {
    static std::mutex& mutex = *new std::mutex;
    static auto& gpus = *new std::map<CUcontext, Gpu>;
    const std::scoped_lock lock(mutex);
    return gpus[context];
  }

  std::atomic<bool> is_launching = false;
  // How many kernels have been started and have not finished.
  std::atomic<int> running_kernels = 0;
  // Recorded just before the last kernel that was launched outside a graph.
  CUevent last_start = nullptr;
};

// Returns whether NCCL orders the launches of different communicators. Like
// NCCL, it reads the variable once.
bool HasImplicitOrder() {
  static const bool is_set = [] {
    const char* value = std::getenv("NCCL_LAUNCH_ORDER_IMPLICIT");
    return value != nullptr && std::string_view(value) == "1";
  }();
  return is_set;
}

// Makes the next kernel on `stream` start after the last one on its GPU has.
void OrderImplicitly(Gpu& gpu, CUstream stream) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  cuuint64_t id = 0;
  TANDEM_DOUBLE_CU(cuStreamGetCaptureInfo, stream, &status, &id, nullptr,
                   nullptr, nullptr, nullptr);
  if (status != CU_STREAM_CAPTURE_STATUS_NONE) return;
  if (gpu.last_start == nullptr) {
    TANDEM_DOUBLE_CU(cuEventCreate, &gpu.last_start, 0);
  }
  TANDEM_DOUBLE_CU(cuStreamWaitEvent, stream, gpu.last_start, 0);
  TANDEM_DOUBLE_CU(cuEventRecord, gpu.last_start, stream);
}

// Makes `context` current on a thread of the double, in the capture mode that
// NCCL's own threads use.
void EnterContext(CUcontext context) {
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
  TANDEM_DOUBLE_CU(cuCtxPushCurrent, context);
  TANDEM_DOUBLE_CU(cuThreadExchangeStreamCaptureMode, &mode);
}

}  // namespace

std::atomic<const char*> last_error = "";

Communicator::Communicator(const ncclUniqueId& id, int rank, int ranks,
                           bool blocking)
    : rank_(rank),
      ranks_(ranks),
      blocking_(blocking),
      control_(std::string(id.internal) + "control/", rank, ranks),
      data_(std::string(id.internal) + "data/", rank, ranks) {
  if (const char* host = std::getenv("NCCL_HOSTID")) host_id_ = host;
  TANDEM_DOUBLE_CU(cuCtxGetCurrent, &context_);
  if (context_ == nullptr) AbortOnMisuse("the device must be set before init");
  kernel_thread_ = std::thread(&Communicator::RunKernels, this);
}

Communicator::~Communicator() {
  // After an abort, a launch in progress may still get onto its stream.
  if (is_busy() && !call_thread_.joinable()) StartCallThread();
  if (call_thread_.joinable()) call_thread_.join();
  std::thread([this] {
    EnterContext(context_);
    Finalize();
    WaitForDevice();
  }).join();
  Push(nullptr);
  kernel_thread_.join();
}

ncclResult_t Communicator::StartCall(std::function<ncclResult_t()> call) {
  call_ = std::move(call);
  call_result_ = ncclInProgress;
  polls_before_call_ = blocking_ ? 1 : 3;
  if (!blocking_) return ncclInProgress;
  Poll();
  call_result_.wait(ncclInProgress);
  return Poll();
}

void Communicator::StartCallThread() {
  call_thread_ = std::thread([this] {
    EnterContext(context_);
    call_result_ = call_();
    call_result_.notify_all();
  });
}

ncclResult_t Communicator::Poll() {
  if (polls_before_call_ == 1) StartCallThread();
  if (polls_before_call_ > 0) --polls_before_call_;
  if (is_busy() && call_result_ != ncclInProgress) {
    call_thread_.join();
    call_ = nullptr;
  }
  const ncclResult_t state = error();
  return is_busy() && state == ncclSuccess ? ncclInProgress : state;
}

ncclResult_t Communicator::error() const {
  if (host_id_.empty() ||
      !(data_.has_lost_a_peer() || control_.has_lost_a_peer())) {
    return call_result_;
  }
  last_error = "Connection closed by remote peer";
  return ncclRemoteError;
}

ncclResult_t Communicator::Init() {
  // Find out which of the two GPUs this is, without creating a context on
  // GPU 0.
  CUcontext gpu0_context = nullptr;
  unsigned flags = 0;
  int active = 0;
  TANDEM_DOUBLE_CU(cuDevicePrimaryCtxGetState, 0, &flags, &active);
  if (active != 0) TANDEM_DOUBLE_CU(cuDevicePrimaryCtxRetain, &gpu0_context, 0);
  std::string gpu_id = (context_ == gpu0_context ? "0" : "1") + host_id_;
  gpu_id.resize(64);

  std::vector<std::string> gpu_ids(ranks_, gpu_id);
  std::vector<Message> sends;
  std::vector<Message> receives;
  for (int peer = 0; peer < ranks_; ++peer) {
    if (peer == rank_) continue;
    sends.push_back({peer, std::as_writable_bytes(std::span(gpu_id))});
    receives.push_back(
        {peer, std::as_writable_bytes(std::span(gpu_ids[peer]))});
  }
  if (!control_.Connect() || !data_.Connect() ||
      !control_.SendAndReceive(sends, receives)) {
    return ncclInternalError;
  }
  WaitForDevice();
  std::ranges::sort(gpu_ids);
  if (std::ranges::adjacent_find(gpu_ids) == gpu_ids.end()) return ncclSuccess;
  last_error = "Duplicate GPU detected";
  return ncclInvalidUsage;
}

ncclResult_t Communicator::Launch(const std::shared_ptr<Kernel>& kernel,
                                  CUstream stream,
                                  const std::set<Connection>& connections) {
  if (!Connect(connections)) return ncclInternalError;
  Gpu& gpu = Gpu::Of(context_);
  // An aborted kernel quits at once, so it needs no order.
  const bool is_ordered = !data_.aborted();
  if (is_ordered && gpu.is_launching.exchange(true)) {
    AbortOnMisuse("one thread at a time may launch on a GPU");
  }
  if (is_ordered && HasImplicitOrder()) OrderImplicitly(gpu, stream);
  Kernel::Enqueue(kernel, stream, [this, &gpu, kernel, token = kernel_token_] {
    if (gpu.running_kernels++ > 0 && !HasImplicitOrder() && !data_.aborted()) {
      AbortOnMisuse("two kernels that nothing orders may deadlock");
    }
    Push(kernel);
  });
  if (is_ordered) gpu.is_launching = false;
  return ncclSuccess;
}

ncclResult_t Communicator::Finalize() {
  while (kernel_token_.use_count() > 1) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return ncclSuccess;
}

void Communicator::Abort() {
  control_.Abort();
  data_.Abort();
}

bool Communicator::Connect(const std::set<Connection>& connections) {
  std::set<int> peers;
  for (const Connection& connection : connections) {
    if (!connected_.insert(connection).second) continue;
    for (int peer = 0; peer < ranks_; ++peer) {
      if (connection.peer == peer || connection.peer == Connection::kAllRanks) {
        peers.insert(peer);
      }
    }
  }
  peers.erase(rank_);
  if (peers.empty()) return true;
  std::byte byte = {};
  std::vector<Message> messages;
  messages.reserve(peers.size());
  for (const int peer : peers) messages.push_back({peer, {&byte, 1}});
  if (!control_.SendAndReceive(messages, messages)) return false;
  WaitForDevice();
  return true;
}

void Communicator::WaitForDevice() {
  // A module can be any text, and loading one takes no memory that a test
  // might miss.
  CUmodule module = nullptr;
  TANDEM_DOUBLE_CU(cuModuleLoadData, &module, "");
}

void Communicator::Push(std::shared_ptr<Kernel> kernel) {
  const std::scoped_lock lock(mutex_);
  started_kernels_.push_back(std::move(kernel));
  changed_.notify_all();
}

void Communicator::RunKernels() {
  while (true) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return !started_kernels_.empty(); });
    const std::shared_ptr<Kernel> kernel = std::move(started_kernels_.front());
    started_kernels_.pop_front();
    lock.unlock();
    if (kernel == nullptr) return;
    kernel->Run(data_);
    --Gpu::Of(context_).running_kernels;
    kernel->Finish();
  }
}

}  // namespace tandem::nccl_double
