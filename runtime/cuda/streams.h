// A program's streams and events, and the capture of their work in a graph.
#pragma once

#include <cstdint>
#include <vector>

#include "runtime/cuda/handles.h"

namespace memplan::cuda {

class Streams {
 public:
  // Stream 0 is `borrowed`, unless that is null.
  Status Create(uint32_t streams, uint32_t events, cudaStream_t borrowed);

  // The caller's stream may be one that cannot be captured, so a capture takes
  // our own in its place.
  cudaStream_t operator[](uint32_t stream) const {
    return stream == 0 && borrowed_ != nullptr && !capturing_
               ? borrowed_
               : streams_[stream].stream.get();
  }
  bool capturing() const { return capturing_; }

  Status Record(uint32_t stream, uint32_t event) noexcept;
  Status Wait(uint32_t stream, uint32_t event) noexcept;

  // What the other streams get from now on follows what stream 0 has.
  Status Fork() noexcept;
  // Waits for all of them.
  Status Synchronize() noexcept;

  // Between the two, work is captured instead of run. End is due even if Begin
  // fails, and ends the capture even if it fails itself.
  Status BeginCapture() noexcept;
  Status EndCapture(Graph& graph) noexcept;
  // After all earlier work, and before all later.
  Status Replay(const GraphInstance& graph) noexcept;

 private:
  struct Owned {
    Stream stream;
    Event marker;
  };

  // CUDA lets no event cross the edge of a capture. Each edge, and each replay,
  // is a barrier among all streams instead, and starts an epoch. An event of an
  // earlier epoch has thus been waited for.
  struct Mark {
    Event event;
    uint64_t epoch = 0;
  };

  Status Follow(uint32_t follower, uint32_t leader) noexcept;
  Status Join() noexcept;

  std::vector<Owned> streams_;
  std::vector<Mark> marks_;
  cudaStream_t borrowed_ = nullptr;
  uint64_t epoch_ = 0;
  bool capturing_ = false;
};

}  // namespace memplan::cuda
