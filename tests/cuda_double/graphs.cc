// The CUDA double's driver functions for capturing and launching graphs.
// simulator.h describes the double.

#include <algorithm>

#include "tests/cuda_double/simulator.h"

// NOLINTBEGIN(readability-identifier-naming): cuda.h chose these names.
struct CUgraph_st {
  std::shared_ptr<const tandem::cuda_double::Graph> graph;
};
struct CUgraphExec_st {
  std::shared_ptr<const tandem::cuda_double::Graph> graph;
};
// NOLINTEND(readability-identifier-naming)

namespace tandem::cuda_double {
namespace {

// Returns whether every node of `graph` is in `last` or is a direct or indirect
// dependency of one that is. With the origin stream's last nodes, that says
// whether every stream that forked from it has joined it again.
bool IsJoined(const Graph& graph, std::set<size_t> last) {
  for (size_t node = graph.nodes.size(); node-- > 0;) {
    if (!last.contains(node)) return false;
    last.insert(graph.nodes[node].dependencies.begin(),
                graph.nodes[node].dependencies.end());
  }
  return true;
}

// Returns an order in which to run the nodes: always the newest whose
// dependencies are done. That order is least like the order of capture, so it
// exposes a missing dependency soonest.
std::vector<size_t> NewestReadyFirst(const Graph& graph) {
  std::vector<size_t> order;
  std::set<size_t> done;
  while (order.size() < graph.nodes.size()) {
    size_t node = graph.nodes.size() - 1;
    while (done.contains(node) ||
           !std::ranges::includes(done, graph.nodes[node].dependencies)) {
      --node;
    }
    order.push_back(node);
    done.insert(node);
  }
  return order;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  const ApiCall call;
  TANDEM_DOUBLE_RETURN_IF_ERROR(call.CheckContext());
  if (stream == CU_STREAM_LEGACY) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  if (call.Resolve(stream)->capture != nullptr) return CUDA_ERROR_ILLEGAL_STATE;
  stream->capture =
      std::make_shared<Graph>(call.simulator.next_capture_id++, stream, mode);
  call.simulator.captures.push_back(stream->capture);
  return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* result) {
  const ApiCall call;
  TANDEM_DOUBLE_RETURN_IF_ERROR(call.CheckContext());
  *result = nullptr;
  const std::shared_ptr<Graph> graph = call.Resolve(stream)->capture;
  if (graph == nullptr) return CUDA_ERROR_ILLEGAL_STATE;
  if (graph->origin != stream) return CUDA_ERROR_STREAM_CAPTURE_UNMATCHED;
  const bool joined = IsJoined(*graph, stream->last_nodes);
  graph->capturing = false;
  std::erase(call.simulator.captures, graph);
  for (CUstream_st& member : call.simulator.streams) {
    if (member.capture != graph) continue;
    member.capture = nullptr;
    member.last_nodes.clear();
  }
  // Take the nodes away from the events that still refer to the capture, so
  // that what the nodes hold is released when the user destroys the graph.
  const auto captured = std::make_shared<Graph>();
  captured->nodes.swap(graph->nodes);
  if (graph->invalidated) return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
  if (!joined) return CUDA_ERROR_STREAM_CAPTURE_UNJOINED;
  *result = new CUgraph_st{captured};
  return CUDA_SUCCESS;
}

CUresult cuStreamGetCaptureInfo(CUstream stream, CUstreamCaptureStatus* status,
                                cuuint64_t* id, CUgraph* /*graph*/,
                                const CUgraphNode** /*dependencies*/,
                                const CUgraphEdgeData** /*edges*/,
                                size_t* /*count*/) {
  const ApiCall call;
  TANDEM_DOUBLE_RETURN_IF_ERROR(call.CheckContext());
  stream = call.Resolve(stream);
  if (BlockingCapture(call.simulator, stream) != nullptr) {
    return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
  }
  if (stream->capture == nullptr) {
    *status = CU_STREAM_CAPTURE_STATUS_NONE;
  } else if (stream->capture->invalidated) {
    *status = CU_STREAM_CAPTURE_STATUS_INVALIDATED;
  } else {
    *status = CU_STREAM_CAPTURE_STATUS_ACTIVE;
    *id = stream->capture->id;
  }
  return CUDA_SUCCESS;
}

CUresult cuGraphInstantiate(
    CUgraphExec* result, CUgraph graph,
    unsigned long long /*flags*/) {  // NOLINT(google-runtime-int)
  TANDEM_DOUBLE_RETURN_IF_ERROR(ApiCall().CheckContext());
  *result = new CUgraphExec_st{graph->graph};
  return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
  const ApiCall call;
  TANDEM_DOUBLE_RETURN_IF_ERROR(call.CheckContext());
  for (const size_t node : NewestReadyFirst(*executable->graph)) {
    TANDEM_DOUBLE_RETURN_IF_ERROR(call.Enqueue(
        call.Resolve(stream), executable->graph->nodes[node].work));
  }
  return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph) {
  const ApiCall call;
  delete graph;
  return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
  const ApiCall call;
  delete executable;
  return CUDA_SUCCESS;
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

}  // namespace tandem::cuda_double
