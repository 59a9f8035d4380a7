#include "runtime/cuda/streams.h"

namespace memplan::cuda {

Status Streams::Create(uint32_t streams, uint32_t events,
                       cudaStream_t borrowed) {
  if (borrowed == cudaStreamPerThread) {
    return {Code::kBadArgument,
            "cudaStreamPerThread is another stream on each thread, NCCL's too; "
            "give a stream that you have created"};
  }
  borrowed_ = borrowed;
  streams_ = std::vector<Owned>(streams);
  marks_ = std::vector<Mark>(events);
  for (Owned& owned : streams_) {
    MEMPLAN_TRY(cuda::Create(owned.stream));
    MEMPLAN_TRY(cuda::Create(owned.marker));
  }
  for (Mark& mark : marks_) MEMPLAN_TRY(cuda::Create(mark.event));
  return {};
}

Status Streams::Record(uint32_t stream, uint32_t event) noexcept {
  marks_[event].epoch = epoch_;
  MEMPLAN_CUDA_TRY(cudaEventRecord, marks_[event].event.get(), (*this)[stream]);
  return {};
}

Status Streams::Wait(uint32_t stream, uint32_t event) noexcept {
  if (marks_[event].epoch != epoch_) return {};
  MEMPLAN_CUDA_TRY(cudaStreamWaitEvent, (*this)[stream],
                   marks_[event].event.get(), 0);
  return {};
}

Status Streams::Follow(uint32_t follower, uint32_t leader) noexcept {
  cudaEvent_t marker = streams_[leader].marker.get();
  MEMPLAN_CUDA_TRY(cudaEventRecord, marker, (*this)[leader]);
  MEMPLAN_CUDA_TRY(cudaStreamWaitEvent, (*this)[follower], marker, 0);
  return {};
}

Status Streams::Fork() noexcept {
  for (uint32_t i = 1; i < streams_.size(); ++i) MEMPLAN_TRY(Follow(i, 0));
  return {};
}

Status Streams::Join() noexcept {
  for (uint32_t i = 1; i < streams_.size(); ++i) MEMPLAN_TRY(Follow(0, i));
  return {};
}

Status Streams::Synchronize() noexcept {
  cudaError_t first_error = cudaSuccess;
  for (uint32_t i = 0; i < streams_.size(); ++i) {
    const cudaError_t error = cudaStreamSynchronize((*this)[i]);
    if (first_error == cudaSuccess) first_error = error;
  }
  return Check(first_error, "cudaStreamSynchronize");
}

Status Streams::BeginCapture() noexcept {
  MEMPLAN_TRY(Join());
  MEMPLAN_TRY(Fork());
  ++epoch_;
  // A library may set itself up, and allocate, when it is first called.
  MEMPLAN_CUDA_TRY(cudaStreamBeginCapture, streams_[0].stream.get(),
                   cudaStreamCaptureModeRelaxed);
  capturing_ = true;
  return Fork();
}

Status Streams::EndCapture(Graph& graph) noexcept {
  if (!capturing_) return {Code::kBackendFailed, "no capture has begun"};
  const Status joined = Join();
  cudaGraph_t captured = nullptr;
  const cudaError_t ended = cudaStreamEndCapture((*this)[0], &captured);
  graph.reset(captured);
  capturing_ = false;
  ++epoch_;
  MEMPLAN_TRY(joined);
  return Check(ended, "cudaStreamEndCapture");
}

Status Streams::Replay(const GraphInstance& graph) noexcept {
  MEMPLAN_TRY(Join());
  ++epoch_;
  MEMPLAN_CUDA_TRY(cudaGraphLaunch, graph.get(), (*this)[0]);
  return Fork();
}

}  // namespace memplan::cuda
