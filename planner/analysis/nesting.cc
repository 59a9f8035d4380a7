#include "planner/analysis/nesting.h"

#include <algorithm>

namespace memplan {

std::vector<Nesting> FindNesting(const std::vector<Node>& nodes) {
  const int64_t count = std::ssize(nodes);
  // For a kLoop, kIf or kElse, the kElse or kEnd that ends its body.
  std::vector<int64_t> closers(count);
  std::vector<int64_t> begun;
  for (int64_t i = 0; i < count; ++i) {
    const Op op = nodes[i].op;
    if (op == Op::kElse || op == Op::kEnd) {
      closers[begun.back()] = i;
      begun.pop_back();
    }
    if (OpensRegion(op) || op == Op::kElse) begun.push_back(i);
  }

  std::vector<Nesting> nesting(count);
  std::vector<Nesting> open = {{.body = {0, count}}};
  for (int64_t i = 0; i < count; ++i) {
    const Op op = nodes[i].op;
    nesting[i] = open.back();
    nesting[i].horizon = std::max(nesting[i].horizon, i + 1);
    if (OpensRegion(op)) {
      const int64_t horizon = op == Op::kLoop ? closers[i] + 1 : 0;
      open.push_back({static_cast<uint32_t>(i),
                      {i + 1, closers[i]},
                      std::max(open.back().horizon, horizon)});
    }
    if (op == Op::kElse) open.back().body = {i + 1, closers[i]};
    if (op == Op::kEnd) open.pop_back();
  }
  return nesting;
}

}  // namespace memplan
