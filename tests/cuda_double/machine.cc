#include "tests/cuda_double/machine.h"

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <thread>
#include <utility>

namespace tandem::cuda_double {
namespace {

void Fault(Machine& machine, CUcontext context, CUresult error) {
  context->fault = error;
  for (CUstream stream : machine.busy_streams) {
    if (stream->context == context) stream->queue.clear();
  }
}

// One thread runs this for host functions, and another for all other work.
[[noreturn]] void RunWork(Machine& machine, bool host_functions) {
  std::minstd_rand random(1);
  std::unique_lock lock(machine.mutex);
  while (true) {
    std::erase_if(machine.busy_streams,
                  [](CUstream stream) { return stream->queue.empty(); });
    std::vector<CUstream> ready;
    for (CUstream stream : machine.busy_streams) {
      const Work& work = stream->queue.front();
      if (!stream->in_host_function &&
          work.is_host_function == host_functions &&
          (!work.is_ready || work.is_ready())) {
        ready.push_back(stream);
      }
    }
    if (ready.empty() && (host_functions || machine.busy_streams.empty())) {
      // NOLINTNEXTLINE(bugprone-spuriously-wake-up-functions)
      machine.changed.wait(lock);
      continue;
    }
    if (ready.empty()) {
      // The host writes the words that streams wait on without a call.
      machine.changed.wait_for(lock, std::chrono::microseconds(100));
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
      Fault(machine, stream->context, result);
    }
    ++stream->finished;
    machine.changed.notify_all();
  }
}

}  // namespace

Machine& Machine::Get() {
  static Machine& machine = *new Machine;
  return machine;
}

void Machine::Start() {
  if (std::exchange(started, true)) return;
  for (CUctx_st& context : contexts) context.legacy.context = &context;
  for (const bool host_functions : {false, true}) {
    std::thread(RunWork, std::ref(*this), host_functions).detach();
  }
}

ThreadState& ThisThread() {
  thread_local ThreadState state;
  return state;
}

void BrokenRule(const char* rule) {
  std::fprintf(stderr, "CUDA double: a rule was broken: %s\n", rule);
  std::abort();
}

Call::Call() : lock_(machine.mutex) {
  if (ThisThread().in_host_function) {
    BrokenRule("a host function may make no CUDA call");
  }
}

CUresult Call::Check() const {
  if (!machine.started) return CUDA_ERROR_NOT_INITIALIZED;
  if (ThisThread().contexts.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  return context()->fault;
}

CUresult Call::CheckUnsafe() const {
  TANDEM_DOUBLE_TRY(Check());
  if (ThisThread().capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED) {
    return CUDA_SUCCESS;
  }
  for (const std::shared_ptr<Graph>& capture : machine.captures) {
    if (capture->mode == CU_STREAM_CAPTURE_MODE_GLOBAL) {
      capture->ruined = true;
      return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    }
  }
  return CUDA_SUCCESS;
}

CUstream Call::Resolve(CUstream stream) const {
  if (stream == nullptr || stream == CU_STREAM_PER_THREAD) {
    BrokenRule("a library must name its stream exactly");
  }
  if (stream == CU_STREAM_LEGACY) return &context()->legacy;
  if (stream->destroyed) BrokenRule("a destroyed stream was used");
  return stream;
}

CUresult Call::Enqueue(CUstream stream, Work work) const {
  if (Graph* capture = BlockingCapture(machine, stream)) {
    capture->ruined = true;
    return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
  }
  if (const std::shared_ptr<Graph>& graph = stream->capture) {
    if (graph->ruined) return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
    if (work.is_host_function || work.is_ready) {
      BrokenRule("the double captures only copies and fills");
    }
    graph->nodes.push_back({std::move(work), stream->last_nodes});
    stream->last_nodes = {graph->nodes.size() - 1};
    return CUDA_SUCCESS;
  }
  stream->queue.push_back(std::move(work));
  ++stream->queued;
  if (std::ranges::count(machine.busy_streams, stream) == 0) {
    machine.busy_streams.push_back(stream);
  }
  machine.changed.notify_all();
  return CUDA_SUCCESS;
}

CUresult Call::Await(const std::function<bool()>& done) {
  machine.changed.wait(
      lock_, [&] { return context()->fault != CUDA_SUCCESS || done(); });
  return context()->fault;
}

Graph* BlockingCapture(const Machine& machine, CUstream stream) {
  if (stream != &stream->context->legacy) return nullptr;
  for (const std::shared_ptr<Graph>& capture : machine.captures) {
    if (capture->origin->blocking &&
        capture->origin->context == stream->context) {
      return capture.get();
    }
  }
  return nullptr;
}

}  // namespace tandem::cuda_double
