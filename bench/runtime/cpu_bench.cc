// Time and workspace of single layers on the CPU backend.

#include <benchmark/benchmark.h>

#include "tests/runtime/cpu/layers.h"

namespace memplan::layers {
namespace {

void Measure(benchmark::State& state, const Layer& layer) {
  Loaded loaded(layer);
  if (!loaded.Allocate() || !loaded.Launch()) {
    state.SkipWithError("the layer does not run");
    return;
  }
  while (state.KeepRunning()) loaded.Launch();
  state.counters["workspace_bytes"] =
      static_cast<double>(loaded.backend().workspace_bytes());
}

}  // namespace
}  // namespace memplan::layers

int main(int argc, char** argv) {
  using namespace memplan::layers;
  benchmark::Initialize(&argc, argv);
  for (const Layer& layer : ModelLayers()) {
    benchmark::RegisterBenchmark(layer.name.c_str(), Measure, layer)
        ->UseRealTime()
        ->Unit(benchmark::kMillisecond);
  }
  benchmark::RunSpecifiedBenchmarks();
}
