// NCCL between emulated GPUs of one host, with a file for each message. Like a
// communicator that does not block, it enqueues nothing until it is polled. A
// transfer that runs blocks the host, so it cannot show a deadline.
#include <nccl.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "runtime/math/element.h"
#include "tests/runtime/cuda/emulator/runtime.h"

struct ncclComm {
  std::string prefix;
  int size = 0;
  int rank = 0;
  bool ready = false;
  cudaStream_t stream = nullptr;
  std::vector<std::function<void()>> unsent;
  // Messages so far, by peer.
  std::map<int, int> sent;
  std::map<int, int> received;

  std::string FileOf(int from, int to, int number) const {
    return prefix + "-" + std::to_string(from) + "-" + std::to_string(to) +
           "-" + std::to_string(number);
  }

  void Send(const void* data, size_t bytes, int to) {
    const std::string path = FileOf(rank, to, sent[to]++);
    std::ofstream(path + "~", std::ios::binary)
        .write(static_cast<const char*>(data),
               static_cast<std::streamsize>(bytes));
    std::filesystem::rename(path + "~", path);
  }

  void Receive(void* data, size_t bytes, int from) {
    const std::string path = FileOf(from, rank, received[from]++);
    while (!std::filesystem::exists(path)) {
      std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
    if (std::filesystem::file_size(path) != bytes) std::abort();
    std::ifstream(path, std::ios::binary)
        .read(static_cast<char*>(data), static_cast<std::streamsize>(bytes));
    std::filesystem::remove(path);
  }
};

namespace memplan::emulator {
namespace {

bool in_nccl_group = false;

ncclResult_t Defer(ncclComm_t comm, cudaStream_t stream,
                   std::function<void()> work) {
  if (!comm->ready || stream == nullptr) return ncclInvalidUsage;
  comm->stream = stream;
  comm->unsent.push_back(std::move(work));
  if (in_nccl_group) return ncclSuccess;
  comm->ready = false;
  return ncclInProgress;
}

// Member m reduces the `count` elements that lie m * `stride` into each x.
ncclResult_t DeferReduction(const void* x, void* y, size_t count, size_t stride,
                            ncclDataType_t type, ncclRedOp_t op,
                            ncclComm_t comm, cudaStream_t stream) {
  static const std::map<ncclDataType_t, DType> types = {
      {ncclUint8, DType::kU8},    {ncclInt8, DType::kI8},
      {ncclInt32, DType::kI32},   {ncclInt64, DType::kI64},
      {ncclFloat16, DType::kF16}, {ncclBfloat16, DType::kBF16},
      {ncclFloat32, DType::kF32}, {ncclFloat64, DType::kF64}};
  const DType dtype = types.at(type);
  const size_t width = ElementBytes(dtype);
  return Defer(comm, stream, [=] {
    for (int to = 0; to < comm->size; ++to) {
      comm->Send(static_cast<const char*>(x) + to * stride * width,
                 count * width, to);
    }
    std::vector<double> theirs(count);
    for (int from = 0; from < comm->size; ++from) {
      comm->Receive(from == 0 ? y : theirs.data(), count * width, from);
      for (int64_t i = 0; from > 0 && i < std::ssize(theirs); ++i) {
        const auto a = math::Load<double>(dtype, y, i);
        const auto b = math::Load<double>(dtype, theirs.data(), i);
        math::Store(dtype, y, i,
                    op == ncclSum   ? a + b
                    : op == ncclMax ? std::max(a, b)
                                    : std::min(a, b));
      }
    }
  });
}

}  // namespace
}  // namespace memplan::emulator

using namespace memplan::emulator;

ncclResult_t ncclGetVersion(int* version) {
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t /*result*/) { return "misuse"; }
const char* ncclGetLastError(ncclComm_t /*comm*/) { return ""; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  static int count = 0;
  std::snprintf(id->internal, sizeof(id->internal), "nccl-%d-%d", getpid(),
                count++);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id,
                                    int rank, ncclConfig_t* config) {
  if (config->blocking != 0) return ncclInvalidUsage;
  *comm = new ncclComm{std::filesystem::temp_directory_path() / id.internal,
                       size, rank};
  return ncclInProgress;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  *state = comm->ready && comm->unsent.empty() ? ncclSuccess : ncclInProgress;
  for (auto& work : std::exchange(comm->unsent, {})) {
    Enqueue(comm->stream, std::move(work));
  }
  comm->ready = true;
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  comm->ready = false;
  return ncclInProgress;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  if (!comm->ready) return ncclInvalidUsage;
  delete comm;
  return ncclSuccess;
}

// Work that is enqueued may still name it.
ncclResult_t ncclCommAbort(ncclComm_t /*comm*/) { return ncclSuccess; }

ncclResult_t ncclGroupStart() {
  in_nccl_group = true;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  in_nccl_group = false;
  return ncclInProgress;
}

ncclResult_t ncclSend(const void* data, size_t count, ncclDataType_t type,
                      int peer, ncclComm_t comm, cudaStream_t stream) {
  if (type != ncclUint8) return ncclInvalidArgument;
  return Defer(comm, stream, [=] { comm->Send(data, count, peer); });
}

ncclResult_t ncclRecv(void* data, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  if (type != ncclUint8) return ncclInvalidArgument;
  return Defer(comm, stream, [=] { comm->Receive(data, count, peer); });
}

ncclResult_t ncclAllGather(const void* x, void* y, size_t count,
                           ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
  if (type != ncclUint8) return ncclInvalidArgument;
  return Defer(comm, stream, [=] {
    for (int to = 0; to < comm->size; ++to) comm->Send(x, count, to);
    for (int from = 0; from < comm->size; ++from) {
      comm->Receive(static_cast<char*>(y) + from * count, count, from);
    }
  });
}

ncclResult_t ncclAllReduce(const void* x, void* y, size_t count,
                           ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm,
                           cudaStream_t stream) {
  return DeferReduction(x, y, count, 0, type, op, comm, stream);
}

ncclResult_t ncclReduceScatter(const void* x, void* y, size_t count,
                               ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t comm, cudaStream_t stream) {
  return DeferReduction(x, y, count, count, type, op, comm, stream);
}
