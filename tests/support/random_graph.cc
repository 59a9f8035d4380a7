#include "tests/support/random_graph.h"

#include <random>
#include <string>

#include "tests/support/graph_sampler.h"

namespace memplan {

RandomGraph MakeRandomGraph(uint32_t seed) { return GraphSampler(seed).Make(); }

Graph MakeTwoStreamGraph(uint32_t seed) {
  std::mt19937 random(seed);
  TestGraph b;
  struct Value {
    Tensor tensor;
    std::optional<uint8_t> stream;
  };
  std::vector<Value> values = {{b.Input("x", {16})}};
  uint32_t events = 0;
  for (int i = 0; i < 24; ++i) {
    const Value source = values[values.size() - 1 -
                                random() % std::min<size_t>(values.size(), 5)];
    const uint8_t stream = random() % 2;
    if (source.stream && source.stream != stream) {
      b.stream = *source.stream;
      b.Record(events);
      b.stream = stream;
      b.Wait(events++);
    }
    b.stream = stream;
    const Dims shape = {16 * static_cast<int64_t>(1 + random() % 4)};
    values.push_back({b.New("t" + std::to_string(i), shape), stream});
    b.Copy(*Broadcast(Slice(source.tensor, 0, 0, 1), shape),
           values.back().tensor);
  }
  b.Output(values.back().tensor);
  return b.graph;
}

}  // namespace memplan
