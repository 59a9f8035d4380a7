// Streams, events, capture and graphs.
#include <algorithm>
#include <chrono>
#include <cstdint>
#include <map>
#include <memory>
#include <queue>
#include <set>
#include <thread>
#include <utility>
#include <vector>

#include "tests/runtime/cuda/emulator/runtime.h"

namespace memplan::emulator {
namespace {

// Rises with the time of submission. No node is 0.
using NodeId = uint64_t;
using Clock = std::chrono::steady_clock;

struct Node {
  std::function<void()> work;
  // One that is not among the same Nodes has finished.
  std::vector<NodeId> after;
};
using Nodes = std::map<NodeId, Node>;

struct Capture {
  std::thread::id thread = std::this_thread::get_id();
  cudaStream_t origin = nullptr;
  Nodes nodes;
  bool spoiled = false;
  bool ended = false;
};

}  // namespace
}  // namespace memplan::emulator

using namespace memplan::emulator;

struct CUstream_st {
  // Whether it takes turns with the default stream.
  bool blocking = true;
  int gpu = CurrentGpu();
  NodeId last = 0;
  std::shared_ptr<Capture> capture;
  NodeId last_captured = 0;
};

struct CUevent_st {
  bool timed = true;
  NodeId node = 0;
  // Set if it was last recorded during a capture.
  std::shared_ptr<Capture> capture;
  std::shared_ptr<Clock::time_point> time;
};

struct CUgraph_st {
  // In an order that respects the dependencies.
  std::vector<std::function<void()>> work;
};

struct CUgraphExec_st {
  std::shared_ptr<const CUgraph_st> graph;
  NodeId last_launch = 0;
};

namespace memplan::emulator {
namespace {

NodeId last_node = 0;
Nodes pending;
CUstream_st default_stream;
std::set<cudaStream_t> streams;

CUstream_st& Resolve(cudaStream_t stream) {
  return stream == nullptr || stream == cudaStreamLegacy ? default_stream
                                                         : *stream;
}

// Removes `targets` and all that they depend on from `nodes`, and returns their
// work. Of those that are ready, the last submitted always goes first.
std::vector<std::function<void()>> Take(Nodes& nodes,
                                        std::vector<NodeId> targets) {
  std::map<NodeId, int> waits;
  std::map<NodeId, std::vector<NodeId>> followers;
  std::priority_queue<NodeId> ready;
  while (!targets.empty()) {
    const NodeId id = targets.back();
    targets.pop_back();
    if (!nodes.contains(id) || !waits.emplace(id, 0).second) continue;
    for (const NodeId earlier : nodes[id].after) {
      if (!nodes.contains(earlier)) continue;
      ++waits[id];
      followers[earlier].push_back(id);
      targets.push_back(earlier);
    }
    if (waits[id] == 0) ready.push(id);
  }
  std::vector<std::function<void()>> order;
  while (!ready.empty()) {
    const NodeId id = ready.top();
    ready.pop();
    order.push_back(std::move(nodes.extract(id).mapped().work));
    for (const NodeId follower : followers[id]) {
      if (--waits[follower] == 0) ready.push(follower);
    }
  }
  return order;
}

void Finish(std::vector<NodeId> targets) {
  const auto order = Take(pending, std::move(targets));
  if (order.empty()) return;
  SetDeviceMemoryAccessible(true);
  for (const auto& work : order) work();
  SetDeviceMemoryAccessible(false);
}

NodeId Add(CUstream_st& stream, std::function<void()> work, NodeId after = 0) {
  const NodeId id = ++last_node;
  Node node = {std::move(work), {after}};
  if (stream.capture) {
    node.after.push_back(std::exchange(stream.last_captured, id));
    stream.capture->nodes.emplace(id, std::move(node));
    return id;
  }
  if (&stream == &default_stream) {
    for (const cudaStream_t other : streams) {
      if (other->blocking) node.after.push_back(other->last);
    }
  }
  if (stream.blocking) node.after.push_back(default_stream.last);
  node.after.push_back(std::exchange(stream.last, id));
  pending.emplace(id, std::move(node));
  return id;
}

cudaError_t Spoil(Capture& capture, cudaError_t error) {
  capture.spoiled = true;
  return error;
}

}  // namespace

void Enqueue(cudaStream_t stream, std::function<void()> work) {
  const std::scoped_lock lock(turn);
  Add(Resolve(stream), std::move(work));
}

cudaError_t CheckStream(cudaStream_t stream) {
  const std::scoped_lock lock(turn);
  if (&Resolve(stream) == &default_stream) {
    for (const cudaStream_t other : streams) {
      if (other->blocking && other->capture) {
        return Spoil(*other->capture, cudaErrorStreamCaptureImplicit);
      }
    }
    return cudaSuccess;
  }
  if (!streams.contains(stream) || stream->gpu != CurrentGpu())
    return cudaErrorInvalidResourceHandle;
  if (stream->capture && stream->capture->spoiled) {
    return cudaErrorStreamCaptureInvalidated;
  }
  return cudaSuccess;
}

cudaError_t CheckNotCapturing() {
  const std::scoped_lock lock(turn);
  for (const cudaStream_t stream : streams) {
    // Only a capture in the global mode would bind other threads too.
    if (stream->capture &&
        stream->capture->thread == std::this_thread::get_id()) {
      return Spoil(*stream->capture, cudaErrorStreamCaptureUnsupported);
    }
  }
  return cudaSuccess;
}

}  // namespace memplan::emulator

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  const std::scoped_lock lock(turn);
  *stream = new CUstream_st;
  (*stream)->blocking = (flags & cudaStreamNonBlocking) == 0;
  streams.insert(*stream);
  return cudaSuccess;
}

// Its work stays pending.
cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  const std::scoped_lock lock(turn);
  if (streams.erase(stream) == 0) return cudaErrorInvalidResourceHandle;
  delete stream;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  const std::scoped_lock lock(turn);
  if (const cudaError_t error = CheckStream(stream)) return error;
  if (const cudaError_t error = CheckNotCapturing()) return error;
  Finish({Resolve(stream).last});
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  const std::scoped_lock lock(turn);
  if (const cudaError_t error = CheckNotCapturing()) return error;
  std::vector<NodeId> all;
  for (const auto& [id, node] : pending) all.push_back(id);
  Finish(std::move(all));
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  *event = new CUevent_st;
  (*event)->timed = (flags & cudaEventDisableTiming) == 0;
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  if (event == nullptr) return cudaErrorInvalidResourceHandle;
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const std::scoped_lock lock(turn);
  if (event == nullptr) return cudaErrorInvalidResourceHandle;
  if (const cudaError_t error = CheckStream(stream)) return error;
  CUstream_st& on = Resolve(stream);
  event->capture = on.capture;
  event->time = std::make_shared<Clock::time_point>();
  event->node = on.capture
                    ? on.last_captured
                    : Add(on, [time = event->time] { *time = Clock::now(); });
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event,
                                unsigned flags) {
  const std::scoped_lock lock(turn);
  if (event == nullptr) return cudaErrorInvalidResourceHandle;
  if (flags != cudaEventWaitDefault) return cudaErrorInvalidValue;
  if (const cudaError_t error = CheckStream(stream)) return error;
  CUstream_st& on = Resolve(stream);
  if (on.capture && on.capture != event->capture) {
    return Spoil(*on.capture, cudaErrorStreamCaptureIsolation);
  }
  if (!on.capture && event->capture) {
    if (event->capture->ended) return cudaErrorCapturedEvent;
    if (&on == &default_stream) {
      return Spoil(*event->capture, cudaErrorStreamCaptureImplicit);
    }
    on.capture = event->capture;
  }
  Add(on, [] {}, event->node);
  return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  const std::scoped_lock lock(turn);
  if (event == nullptr) return cudaErrorInvalidResourceHandle;
  if (event->capture) return Spoil(*event->capture, cudaErrorCapturedEvent);
  if (const cudaError_t error = CheckNotCapturing()) return error;
  Finish({event->node});
  return cudaSuccess;
}

// Not ready the first time, so that a caller must poll.
cudaError_t cudaEventQuery(cudaEvent_t event) {
  const std::scoped_lock lock(turn);
  if (event == nullptr) return cudaErrorInvalidResourceHandle;
  if (!pending.contains(event->node)) return cudaSuccess;
  const cudaError_t error = cudaEventSynchronize(event);
  return error != cudaSuccess ? error : cudaErrorNotReady;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream,
                                  cudaStreamCaptureStatus* status) {
  const std::scoped_lock lock(turn);
  *status = Resolve(stream).capture ? cudaStreamCaptureStatusActive
                                    : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t start,
                                 cudaEvent_t end) {
  const std::scoped_lock lock(turn);
  for (const cudaEvent_t event : {start, end}) {
    if (event == nullptr || !event->timed || !event->time) {
      return cudaErrorInvalidResourceHandle;
    }
    if (event->capture) return cudaErrorCapturedEvent;
    if (pending.contains(event->node)) return cudaErrorNotReady;
  }
  *ms = std::chrono::duration<float, std::milli>(*end->time - *start->time)
            .count();
  return cudaSuccess;
}

// Every mode is held to the rules of the strictest.
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  const std::scoped_lock lock(turn);
  if (const cudaError_t error = CheckStream(stream)) return error;
  if (&Resolve(stream) == &default_stream) {
    return cudaErrorStreamCaptureUnsupported;
  }
  if (stream->capture) return cudaErrorIllegalState;
  stream->capture = std::make_shared<Capture>();
  stream->capture->origin = stream;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  const std::scoped_lock lock(turn);
  *graph = nullptr;
  const std::shared_ptr<Capture> capture = Resolve(stream).capture;
  if (!capture) return cudaErrorIllegalState;
  if (capture->origin != stream) {
    return Spoil(*capture, cudaErrorStreamCaptureUnmatched);
  }
  auto work = Take(capture->nodes, {stream->last_captured});
  capture->ended = true;
  for (const cudaStream_t member : streams) {
    if (member->capture == capture) member->capture = nullptr;
  }
  if (capture->spoiled) return cudaErrorStreamCaptureInvalidated;
  if (!capture->nodes.empty()) return cudaErrorStreamCaptureUnjoined;
  *graph = new CUgraph_st{std::move(work)};
  return cudaSuccess;
}

// Waits for events count too.
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* /*nodes*/,
                              size_t* count) {
  *count = graph->work.size();
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  if (graph == nullptr) return cudaErrorInvalidValue;
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph,
                                 unsigned long long /*flags*/) {
  if (graph == nullptr) return cudaErrorInvalidValue;
  *executable = new CUgraphExec_st{std::make_shared<CUgraph_st>(*graph)};
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  const std::scoped_lock lock(turn);
  if (executable == nullptr) return cudaErrorInvalidValue;
  if (const cudaError_t error = CheckStream(stream)) return error;
  if (const cudaError_t error = CheckNotCapturing()) return error;
  const auto run = [graph = executable->graph] {
    for (const auto& work : graph->work) work();
  };
  executable->last_launch = Add(Resolve(stream), run, executable->last_launch);
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  if (executable == nullptr) return cudaErrorInvalidValue;
  delete executable;
  return cudaSuccess;
}
