#include "tests/cuda_double/simulator.h"

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <thread>
#include <utility>

void CUctx_st::AddStream(CUstream_st& stream) {
  stream.context = this;
  stream.hardware_queue = &*std::ranges::min_element(
      hardware_queues, {}, &tandem::cuda_double::HardwareQueue::streams);
  ++stream.hardware_queue->streams;
}

namespace tandem::cuda_double {
namespace {

// Makes `error` the permanent fault of `context`, and discards all the work
// that is queued in that context.
void RaiseFault(Simulator& simulator, CUcontext context, CUresult error) {
  context->fault = error;
  for (CUstream stream : simulator.busy_streams) {
    if (stream->context == context) stream->queue.clear();
  }
}

// The loop of a simulator thread. It repeatedly picks, at random, a stream
// whose first entry is ready, and runs that entry. With `host_functions` it
// runs only host functions, and without, only other work.
[[noreturn]] void RunWork(Simulator& simulator, bool host_functions) {
  std::minstd_rand random(1);
  std::unique_lock lock(simulator.mutex);
  while (true) {
    std::erase_if(simulator.busy_streams,
                  [](CUstream stream) { return stream->queue.empty(); });
    std::vector<CUstream> ready;
    for (CUstream stream : simulator.busy_streams) {
      const Work& work = stream->queue.front();
      if (!stream->in_host_function &&
          work.is_host_function == host_functions &&
          work.position == stream->hardware_queue->finished &&
          (!work.is_ready || work.is_ready())) {
        ready.push_back(stream);
      }
    }
    if (ready.empty() && (host_functions || simulator.busy_streams.empty())) {
      // NOLINTNEXTLINE(bugprone-spuriously-wake-up-functions)
      simulator.changed.wait(lock);
      continue;
    }
    if (ready.empty()) {
      // A stream may be waiting for a word of memory, which the host sets
      // without calling the driver. Nothing notifies this thread of that, so it
      // polls.
      simulator.changed.wait_for(lock, std::chrono::microseconds(100));
      continue;
    }

    CUstream stream = ready[random() % ready.size()];
    const Work work = std::move(stream->queue.front());
    stream->queue.pop_front();
    if (host_functions) {
      stream->in_host_function = ThisThread().in_host_function = true;
      lock.unlock();
      work.run();
      lock.lock();
      stream->in_host_function = ThisThread().in_host_function = false;
    } else if (const CUresult result = work.run ? work.run() : CUDA_SUCCESS;
               result != CUDA_SUCCESS) {
      RaiseFault(simulator, stream->context, result);
    }
    ++stream->finished;
    ++stream->hardware_queue->finished;
    simulator.changed.notify_all();
  }
}

}  // namespace

Simulator& Simulator::Get() {
  static Simulator& simulator = *new Simulator;
  return simulator;
}

void Simulator::Start() {
  if (std::exchange(started, true)) return;
  const char* queues = std::getenv("CUDA_DEVICE_MAX_CONNECTIONS");
  for (CUctx_st& context : contexts) {
    context.hardware_queues.resize(queues == nullptr ? 8 : std::stoul(queues));
    context.AddStream(context.legacy);
  }
  for (const bool host_functions : {false, true}) {
    std::thread(RunWork, std::ref(*this), host_functions).detach();
  }
}

ThreadState& ThisThread() {
  thread_local ThreadState state;
  return state;
}

void AbortOnMisuse(const char* rule) {
  std::fprintf(stderr, "CUDA double: a rule was broken: %s\n", rule);
  std::abort();
}

ApiCall::ApiCall() : lock_(simulator.mutex) {
  ++ThisThread().calls;
  if (ThisThread().in_host_function) {
    AbortOnMisuse("a host function may make no CUDA call");
  }
  simulator.changed.wait(lock_, [&] { return !simulator.driver_is_locked; });
}

CUresult ApiCall::CheckContext() const {
  if (!simulator.started) return CUDA_ERROR_NOT_INITIALIZED;
  if (ThisThread().contexts.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  return context()->fault;
}

CUresult ApiCall::CheckUnsafeInCapture() const {
  TANDEM_DOUBLE_RETURN_IF_ERROR(CheckContext());
  if (ThisThread().capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED) {
    return CUDA_SUCCESS;
  }
  for (const std::shared_ptr<Graph>& capture : simulator.captures) {
    if (capture->mode == CU_STREAM_CAPTURE_MODE_GLOBAL) {
      capture->invalidated = true;
      return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    }
  }
  return CUDA_SUCCESS;
}

CUstream ApiCall::Resolve(CUstream stream) const {
  if (stream == nullptr || stream == CU_STREAM_PER_THREAD) {
    AbortOnMisuse("a library must name its stream exactly");
  }
  if (stream == CU_STREAM_LEGACY) return &context()->legacy;
  if (stream->destroyed) AbortOnMisuse("a destroyed stream was used");
  return stream;
}

CUresult ApiCall::Enqueue(CUstream stream, Work work) const {
  if (Graph* capture = BlockingCapture(simulator, stream)) {
    capture->invalidated = true;
    return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
  }
  if (const std::shared_ptr<Graph>& graph = stream->capture) {
    if (graph->invalidated) return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
    graph->nodes.push_back({std::move(work), stream->last_nodes});
    stream->last_nodes = {graph->nodes.size() - 1};
    return CUDA_SUCCESS;
  }
  work.position = stream->hardware_queue->queued++;
  stream->queue.push_back(std::move(work));
  ++stream->queued;
  if (std::ranges::count(simulator.busy_streams, stream) == 0) {
    simulator.busy_streams.push_back(stream);
  }
  simulator.changed.notify_all();
  return CUDA_SUCCESS;
}

CUresult ApiCall::WaitUntil(const std::function<bool()>& done) {
  simulator.changed.wait(
      lock_, [&] { return context()->fault != CUDA_SUCCESS || done(); });
  return context()->fault;
}

CUresult ApiCall::WaitForDevice() {
  simulator.driver_is_locked = true;
  const CUresult result = WaitUntil([&] {
    return std::ranges::all_of(context()->hardware_queues,
                               [](const HardwareQueue& queue) {
                                 return queue.finished == queue.queued;
                               });
  });
  simulator.driver_is_locked = false;
  simulator.changed.notify_all();
  return result;
}

Graph* BlockingCapture(const Simulator& simulator, CUstream stream) {
  if (stream != &stream->context->legacy) return nullptr;
  for (const std::shared_ptr<Graph>& capture : simulator.captures) {
    if (capture->origin->blocking &&
        capture->origin->context == stream->context) {
      return capture.get();
    }
  }
  return nullptr;
}

}  // namespace tandem::cuda_double
