// The backend's tests rely on the emulator to expose these mistakes.
#include <gtest/gtest.h>

#include <string>

#include "tests/runtime/cuda/emulator/device_code.h"
#include "tests/runtime/cuda/emulator/runtime.h"

namespace memplan::emulator {
namespace {

void RunKernel(unsigned grid, int threads, std::function<void()> kernel) {
  ASSERT_EQ(LaunchOnHost(std::move(kernel), grid, threads, nullptr),
            cudaSuccess);
  ASSERT_EQ(cudaDeviceSynchronize(), cudaSuccess);
}

TEST(EmulatedThreadsTest, ShufflesAndVotesFollowTheProgrammingGuide) {
  RunKernel(2, 64, [] {
    const int self = static_cast<int>(threadIdx.x);
    EXPECT_EQ(__shfl_sync(~0U, self, 11, 8), self / 8 * 8 + 3);
    EXPECT_EQ(__shfl_xor_sync(~0U, self + 0.5, 5), (self ^ 5) + 0.5);
    EXPECT_EQ(__shfl_up_sync(~0U, self, 3, 16),
              self % 16 < 3 ? self : self - 3);
    EXPECT_EQ(__shfl_down_sync(~0U, self, 3), self % 32 > 28 ? self : self + 3);
    EXPECT_EQ(__any_sync(~0U, self == 40), self >= 32);
    EXPECT_EQ(__all_sync(~0U, self != 40), self < 32);
    EXPECT_TRUE(__syncthreads_or(self == 40));
    EXPECT_FALSE(__syncthreads_or(false));
    EXPECT_FALSE(__syncthreads_and(self != 40));
    EXPECT_TRUE(__syncthreads_and(true));
  });
}

TEST(EmulatedThreadsTest, AMissingBarrierGivesStaleValues) {
  for (const bool barrier : {true, false}) {
    int stale = 0;
    RunKernel(2, 64, [&] {
      __shared__ unsigned value;
      const unsigned fresh = 1 + blockIdx.x + 2 * barrier;
      if (threadIdx.x == 0) value = fresh;
      if (barrier) __syncthreads();
      stale += value != fresh;
    });
    EXPECT_EQ(stale == 0, barrier);
  }
}

TEST(EmulatedThreadsDeathTest, AllThreadsMustMeet) {
  const auto half_block = [] {
    if (threadIdx.x < 32) __syncthreads();
  };
  const auto half_warp = [] {
    if (threadIdx.x < 16) __syncwarp();
  };
  EXPECT_DEATH(RunKernel(1, 64, half_block), "returned.*at a barrier");
  EXPECT_DEATH(RunKernel(1, 32, half_warp), "returned.*at a warp operation");
  EXPECT_DEATH(RunKernel(1, 40, [] { __syncwarp(); }), "partial warp");
}

TEST(EmulatedMemoryDeathTest, OnlyKernelsReachItAndOnlyWithinBounds) {
  void* memory = nullptr;
  ASSERT_EQ(cudaMalloc(&memory, 256), cudaSuccess);
  volatile float* values = static_cast<float*>(memory);
  RunKernel(1, 1, [=] { EXPECT_TRUE(std::isnan(values[63])); });
  EXPECT_DEATH(values[0] = 1, "");
  EXPECT_DEATH(RunKernel(1, 1, [=] { values[64] = 1; }), "");
  EXPECT_EQ(cudaFree(memory), cudaSuccess);
}

class EmulatedStreamsTest : public testing::Test {
 protected:
  void SetUp() override {
    for (cudaStream_t* stream : {&main, &side}) {
      ASSERT_EQ(cudaStreamCreateWithFlags(stream, cudaStreamNonBlocking),
                cudaSuccess);
    }
    ASSERT_EQ(cudaEventCreateWithFlags(&event, 0), cudaSuccess);
  }
  void TearDown() override {
    EXPECT_EQ(cudaDeviceSynchronize(), cudaSuccess);
    EXPECT_EQ(cudaEventDestroy(event), cudaSuccess);
    EXPECT_EQ(cudaStreamDestroy(main), cudaSuccess);
    EXPECT_EQ(cudaStreamDestroy(side), cudaSuccess);
  }

  void Write(cudaStream_t stream, char letter) {
    Enqueue(stream, [this, letter] { written += letter; });
  }
  void Order(cudaStream_t first, cudaStream_t second) {
    ASSERT_EQ(cudaEventRecord(event, first), cudaSuccess);
    ASSERT_EQ(cudaStreamWaitEvent(second, event), cudaSuccess);
  }
  void Begin() {
    ASSERT_EQ(cudaStreamBeginCapture(main, cudaStreamCaptureModeThreadLocal),
              cudaSuccess);
  }

  cudaStream_t main = nullptr;
  cudaStream_t side = nullptr;
  cudaEvent_t event = nullptr;
  cudaGraph_t graph = nullptr;
  std::string written;
};

TEST_F(EmulatedStreamsTest, OnlyWhatIsAwaitedRunsAndOnlyEventsOrderIt) {
  Write(side, 'a');
  Write(main, 'b');
  Order(side, main);
  Write(main, 'c');
  Write(side, 'd');
  EXPECT_EQ(written, "");
  ASSERT_EQ(cudaStreamSynchronize(main), cudaSuccess);
  EXPECT_EQ(written, "bac");
}

TEST_F(EmulatedStreamsTest, AGraphReplaysForkedWork) {
  Begin();
  Write(main, 'a');
  Order(main, side);
  Write(side, 'b');
  Order(side, main);
  Write(main, 'c');
  ASSERT_EQ(cudaStreamEndCapture(main, &graph), cudaSuccess);
  cudaGraphExec_t executable = nullptr;
  ASSERT_EQ(cudaGraphInstantiate(&executable, graph), cudaSuccess);
  ASSERT_EQ(cudaGraphDestroy(graph), cudaSuccess);
  ASSERT_EQ(cudaGraphLaunch(executable, main), cudaSuccess);
  ASSERT_EQ(cudaGraphLaunch(executable, main), cudaSuccess);
  ASSERT_EQ(cudaGraphExecDestroy(executable), cudaSuccess);
  ASSERT_EQ(cudaStreamSynchronize(main), cudaSuccess);
  EXPECT_EQ(written, "abcabc");
}

TEST_F(EmulatedStreamsTest, CaptureKeepsItsRules) {
  Begin();
  EXPECT_EQ(cudaStreamSynchronize(main), cudaErrorStreamCaptureUnsupported);
  EXPECT_EQ(cudaStreamEndCapture(main, &graph),
            cudaErrorStreamCaptureInvalidated);

  Begin();
  Order(main, side);
  Write(side, 'a');
  EXPECT_EQ(cudaStreamEndCapture(main, &graph), cudaErrorStreamCaptureUnjoined);

  ASSERT_EQ(cudaEventRecord(event, side), cudaSuccess);
  Begin();
  EXPECT_EQ(cudaStreamWaitEvent(main, event), cudaErrorStreamCaptureIsolation);
  EXPECT_EQ(cudaStreamEndCapture(main, &graph),
            cudaErrorStreamCaptureInvalidated);
}

}  // namespace
}  // namespace memplan::emulator
