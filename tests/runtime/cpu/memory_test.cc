// The CPU backend's promises about memory.

#include <gtest/gtest.h>

#include "profiler/measure/heap_counter.h"
#include "runtime/cpu/context.h"
#include "tests/runtime/cpu/layers.h"

namespace memplan::layers {
namespace {

TEST(CpuMemoryTest, NothingAllocatesAfterLoad) {
  if (!malloc_is_watched) GTEST_SKIP() << "this build cannot watch malloc";
  for (const Layer& layer : ModelLayers()) {
    Loaded loaded(layer);
    ASSERT_TRUE(loaded.Allocate());
    bool ok = false;
    const auto counts = CountAllocations(
        CountedThreads::kAll, [] { return false; },
        [&] { ok = loaded.Launch(); });
    EXPECT_EQ(counts.value_or(HeapCounts{1}).own_allocations, 0) << layer.name;
    EXPECT_TRUE(ok) << layer.name;
  }
}

TEST(CpuMemoryTest, WorkspaceStaysSmallForHugeTensors) {
  constexpr int64_t kHuge = 1 << 15;
  const int64_t tiles = int64_t{cpu::Context(0).threads()} * 640 * 1024;
  for (const Layer& layer :
       {Linear("linear", kHuge, kHuge, kHuge, DType::kBF16),
        Linear("linear f32", kHuge, kHuge, kHuge),
        Conv("conv", 2048, 2048, 2048, 3, 1),
        Tuned(Conv("conv", 2048, 2048, 2048, 3, 1)),
        Conv("depthwise", 2048, 2048, 2048, 3, 1, 2048),
        Integer(Conv("conv", 2048, 2048, 2048, 3, 1)),
        OfInt4(Conv("conv", 2048, 2048, 2048, 3, 1)),
        CausalAttention("attention", 32 * kHuge)}) {
    EXPECT_LE(Loaded(layer).backend().workspace_bytes(), tiles) << layer.name;
  }
}

TEST(CpuMemoryTest, PackedWeightsNeedNoWorkspaceButForWinograd) {
  const auto workspace_bytes = [](int64_t taps) {
    const Loaded loaded(Tuned(Conv("conv", 64, 64, 56, taps, 1)));
    return loaded.backend().workspace_bytes();
  };
  EXPECT_EQ(workspace_bytes(5), 0);
  EXPECT_GT(workspace_bytes(3), 0);
}

}  // namespace
}  // namespace memplan::layers
