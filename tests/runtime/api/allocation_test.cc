#include <filesystem>

#include "profiler/measure/heap_counter.h"
#include "profiler/npy/npy.h"
#include "tests/runtime/api/embedded.h"

namespace memplan {
namespace {

std::optional<int64_t> AllocationsDuring(llvm::function_ref<void()> work) {
  const auto counts =
      CountAllocations(CountedThreads::kAll, [] { return false; }, work);
  return counts ? std::optional(counts->own_allocations) : std::nullopt;
}

// Together they have every primitive, and both kinds of region.
class CApiAllocationTest : public testing::TestWithParam<const char*> {};

TEST_P(CApiAllocationTest, AThousandRunsAllocateNothing) {
  const std::string folder =
      std::string(MEMPLAN_SOURCE_DIR "/tests/fixtures/pt2/") + GetParam();
  const InputFile file = Must(InputFile::Open(folder + "/model.pt2"));
  const Planned planned =
      Must(PlanFiles({&file, 1}, {.with_weights = true, .smallest = true}));
  std::string weights;
  llvm::raw_string_ostream out(weights);
  ASSERT_FALSE(planned.weights.Write(out));
  const EmbeddedModel model(*planned.bytes, weights);
  Embedded e(model);
  e.options.threads = 2;
  // The count sees into the libraries: preparing does allocate.
  const auto to_start = AllocationsDuring([&] { e.Create(); });
  if (!to_start) GTEST_SKIP() << "malloc cannot be watched in this build";
  memplan_destroy(e.instance);
  e.Start();
  memplan_entry entry = {sizeof entry};
  ASSERT_EQ(memplan_get_entry(model.plan, 0, 0, &entry, nullptr), MEMPLAN_OK);
  std::vector<Array> inputs;
  for (uint32_t i = 0; i < entry.input_count; ++i) {
    const std::string path = folder + "/input_" + std::to_string(i) + ".npy";
    if (std::filesystem::exists(path)) {
      inputs.push_back(Must(ReadNpy(Must(InputFile::Open(path)).text())));
      continue;
    }
    memplan_tensor zeros = {sizeof zeros};
    ASSERT_EQ(memplan_get_input(e.instance, 0, i, &zeros, nullptr), MEMPLAN_OK);
    inputs.emplace_back().bytes.resize(zeros.bytes);
  }

  int failures = 0;
  const auto to_run = AllocationsDuring([&] {
    for (int run = 0; run < 1000; ++run) {
      failures += memplan_reset_state(e.instance, &e.error) != MEMPLAN_OK;
      for (uint32_t i = 0; i < inputs.size(); ++i) {
        failures += e.Write(inputs[i].bytes, i) != MEMPLAN_OK;
      }
      failures += memplan_run(e.instance, 0, &e.error) != MEMPLAN_OK;
    }
  });

  EXPECT_EQ(failures, 0) << e.error.message;
  EXPECT_GT(*to_start, 1);
  EXPECT_EQ(*to_run, 0);
}

INSTANTIATE_TEST_SUITE_P(Fixtures, CApiAllocationTest,
                         testing::Values("attention", "branches",
                                         "convolutions", "gathers", "kv_cache",
                                         "loops", "norms", "pools", "products",
                                         "reductions", "scatters", "training",
                                         "unary"),
                         [](const auto& fixture) { return fixture.param; });

}  // namespace
}  // namespace memplan
