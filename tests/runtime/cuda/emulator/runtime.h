// The CUDA runtime's functions, emulated on the host, one call at a time. Where
// CUDA leaves something open, the emulator takes the choice most likely to
// expose a mistake:
//  - work runs only when something that depends on it is synchronised, and then
//    as far from the order of submission as the dependencies allow;
//  - device memory starts as NaNs, lies between inaccessible pages, and faults
//    if the host touches it outside enqueued work.
#pragma once

#include <cuda_runtime_api.h>

#include <functional>
#include <mutex>

namespace memplan::emulator {

// Every call holds it, and so does all enqueued work.
inline std::recursive_mutex turn;

// Adds `work` to the stream, or to the graph that the stream is capturing.
void Enqueue(cudaStream_t stream, std::function<void()> work);

int CurrentGpu();

// Fails if `stream` can take no work now, as in a capture that has failed or
// while another GPU is current.
cudaError_t CheckStream(cudaStream_t stream);
// For a call that no capture allows. Fails, and spoils it, if one is open.
cudaError_t CheckNotCapturing();
void SetDeviceMemoryAccessible(bool accessible);

}  // namespace memplan::emulator
