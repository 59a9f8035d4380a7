// The CPU backend's promises about memory.

#include <gtest/gtest.h>

#include <atomic>
#include <cstdlib>

#include "runtime/cpu/context.h"
#include "tests/runtime/cpu/layers.h"

namespace {

std::atomic<const memplan::Backend*> watched = nullptr;
std::atomic<int> own_allocations = 0;

}  // namespace

// Sanitizers bring their own malloc.
#if defined(__GLIBC__) && !defined(__SANITIZE_ADDRESS__) && \
    !defined(__SANITIZE_THREAD__)
extern "C" void* __libc_malloc(size_t bytes);

extern "C" void* malloc(size_t bytes) noexcept {
  const memplan::Backend* backend = watched;
  if (backend != nullptr && !backend->in_library()) ++own_allocations;
  return __libc_malloc(bytes);
}
#endif

namespace memplan::layers {
namespace {

template <typename Action>
int OwnAllocationsDuring(const Backend& backend, const Action& action) {
  own_allocations = 0;
  watched = &backend;
  action();
  watched = nullptr;
  return own_allocations;
}

TEST(CpuMemoryTest, OnlyLibrariesAllocateAfterLoad) {
  const auto allocate = [] { std::free(std::malloc(1)); };
  if (OwnAllocationsDuring(*MakeCpuBackend(), allocate) == 0) {
    GTEST_SKIP() << "malloc cannot be watched in this build";
  }
  for (const Layer& layer : ModelLayers()) {
    Loaded loaded(layer);
    ASSERT_TRUE(loaded.Allocate());
    bool ok = false;
    EXPECT_EQ(
        OwnAllocationsDuring(loaded.backend(), [&] { ok = loaded.Launch(); }),
        0)
        << layer.name;
    EXPECT_TRUE(ok) << layer.name;
  }
}

TEST(CpuMemoryTest, WorkspaceStaysSmallForHugeTensors) {
  constexpr int64_t kHuge = 1 << 15;
  const int64_t tiles = int64_t{cpu::Context(0).threads()} * 640 * 1024;
  for (const Layer& layer :
       {Linear("linear", kHuge, kHuge, kHuge, DType::kBF16),
        Conv("conv", 2048, 2048, 2048, 3, 1),
        CausalAttention("attention", 32 * kHuge)}) {
    EXPECT_LE(Loaded(layer).backend().workspace_bytes(), tiles) << layer.name;
  }
  EXPECT_LE(Loaded(Linear("", kHuge, kHuge, kHuge)).backend().workspace_bytes(),
            std::max<int64_t>(tiles, 8 << 20));
}

}  // namespace
}  // namespace memplan::layers
