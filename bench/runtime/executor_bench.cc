// usage: executor_bench [--benchmark_FLAG...] PLAN...
// The executor's own time for a step, on a backend that does nothing.

#include <benchmark/benchmark.h>

#include <vector>

#include "planner/driver/input_file.h"
#include "runtime/core/executor.h"
#include "runtime/cpu/cpu_backend.h"

namespace memplan {
namespace {

class IdleBackend final : public Backend {
 public:
  Status Reserve(const ProgramCounts& /*counts*/) override { return {}; }
  Status Prepare(const Call& /*call*/) override { return {}; }
  int64_t workspace_bytes() const override { return 0; }
  Status BindWorkspace(std::span<std::byte> /*workspace*/) override {
    return {};
  }
  Status Launch(const Call& /*call*/) noexcept override {
    ++launches;
    return {};
  }

  int64_t launches = 0;
};

// Nothing touches the memory, so one mapping serves as every region.
Status TimeSteps(benchmark::State& state, std::span<const std::byte> bytes) {
  Plan plan;
  MEMPLAN_TRY(Plan::Load(bytes, plan));
  IdleBackend backend;
  StandaloneExecutor executor(plan, 0, backend);
  MEMPLAN_TRY(executor.Prepare());
  std::span<std::byte> all;
  MEMPLAN_TRY(CpuDevice().Allocate(int64_t{1} << 40, /*sparse=*/true, all));
  const std::vector pools(executor.program().table->pools()->size(), all);
  Status status = executor.Bind({.pools = pools, .weights = all, .state = all});
  while (status.ok() && state.KeepRunning()) status = executor.Run(0);
  CpuDevice().Free(all);
  state.counters["time_per_step"] = {
      static_cast<double>(backend.launches),
      benchmark::Counter::kIsRate | benchmark::Counter::kInvert};
  return status;
}

void MeasureExecutor(benchmark::State& state, const char* path) {
  const InputFile file = llvm::ExitOnError()(InputFile::Open(path));
  const Status status = TimeSteps(state, file.bytes());
  if (!status.ok()) state.SkipWithError(status.message);
}

}  // namespace
}  // namespace memplan

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  for (int i = 1; i < argc; ++i) {
    benchmark::RegisterBenchmark(argv[i], memplan::MeasureExecutor, argv[i]);
  }
  benchmark::RunSpecifiedBenchmarks();
}
