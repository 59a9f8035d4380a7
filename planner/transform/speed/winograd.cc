// Allows Winograd's method where its rounding cannot matter. It may turn a sum
// that is exactly zero into a tiny number of either sign, which a comparison or
// a root would magnify: as of a mask that is convolved with ones.
#include <algorithm>

#include "llvm/ADT/STLExtras.h"
#include "planner/ops/window.h"
#include "planner/transform/speed/handoffs.h"
#include "planner/transform/speed/speed.h"

namespace memplan::speed {
namespace {

// Whether a value reaches a step that magnifies its errors.
enum class Exposure : uint8_t {
  kNone,
  // By way of a product. After an activation, that is just another layer.
  kFiltered,
  kDirect,
};

Exposure Before(Function function, bool divides_by_literal, Exposure after) {
  using enum fb::Function;
  constexpr Function kLinear[] = {kNeg, kAdd, kSub, kMul, kMulAdd, kLerp};
  constexpr Function kActivations[] = {
      kAbs,      kRelu,        kExp,       kSin,   kCos,
      kTanh,     kErf,         kSigmoid,   kSilu,  kGelu,
      kGeluTanh, kHardSigmoid, kHardSwish, kMish,  kMinimum,
      kMaximum,  kLeakyRelu,   kElu,       kClamp, kSoftplus};
  if (llvm::is_contained(kLinear, function) ||
      (function == kDiv && divides_by_literal)) {
    return after;
  }
  if (!llvm::is_contained(kActivations, function)) return Exposure::kDirect;
  return after == Exposure::kDirect ? after : Exposure::kNone;
}

// Before the node's own function or links, if it has any.
Exposure BeforeFunctions(const Node& node, Exposure exposure) {
  const Attributes& a = node.attributes;
  if (node.op == Op::kElementwise) {
    return Before(a.function, !a.literals.empty() && a.literals[0].slot() == 1,
                  exposure);
  }
  const size_t inputs = IsProduct(node) ? 1 : node.operands.size() - 1;
  for (const fb::Link& link : llvm::reverse(a.links)) {
    if (!IsFloat(link.dtype())) return Exposure::kDirect;
    if (link.cast()) continue;
    exposure = Before(
        link.function(),
        link.b() >= inputs && link.b() < inputs + a.literals.size(), exposure);
  }
  return exposure;
}

// The exposure of each node's sums, within one call and one round of a loop.
std::vector<Exposure> TraceBack(const Graph& graph, const EntryPoint& entry) {
  std::vector<Exposure> of_storage(graph.storages.size());
  std::vector<Exposure> of_node(entry.nodes.size());
  int depth = 0;
  for (size_t i = entry.nodes.size(); i-- > 0;) {
    const Node& node = entry.nodes[i];
    depth += node.op == Op::kEnd ? 1 : OpensRegion(node.op) ? -1 : 0;
    if (IsControl(node.op)) continue;
    Exposure exposure =
        HasEffects(node.op) ? Exposure::kDirect : Exposure::kNone;
    for (const Operand& y : node.operands) {
      if (!Writes(y.access)) continue;
      Exposure& own = of_storage[Index(y.tensor.storage)];
      const bool truncates = node.op == Op::kCopy && !IsFloat(y.tensor.dtype);
      exposure = std::max(exposure, truncates ? Exposure::kDirect : own);
      // Later steps read this value, and not the one that it replaces.
      if (depth == 0 && y.access == Access::kWrite &&
          CoversStorage(graph, y.tensor)) {
        own = Exposure::kNone;
      }
    }
    of_node[i] = exposure = BeforeFunctions(node, exposure);
    for (size_t k = 0; k < node.operands.size(); ++k) {
      if (!Reads(node.operands[k].access)) continue;
      Exposure& own = of_storage[Index(node.tensor(k).storage)];
      const bool filtered = IsProduct(node) && k <= kProductWeight;
      own = std::max(
          own, filtered ? std::min(exposure, Exposure::kFiltered) : exposure);
    }
  }
  return of_node;
}

}  // namespace
}  // namespace memplan::speed

namespace memplan {

Rewritten AllowWinograd(Graph graph) {
  using speed::Exposure;
  std::vector<OriginId> sites;
  for (EntryPoint& entry : graph.entry_points) {
    if (llvm::none_of(entry.nodes, SuitsWinograd)) continue;
    const std::vector<Exposure> of_node = speed::TraceBack(graph, entry);
    for (size_t i = 0; i < entry.nodes.size(); ++i) {
      Node& node = entry.nodes[i];
      if (!SuitsWinograd(node) || of_node[i] != Exposure::kNone) continue;
      node.attributes.winograd = true;
      sites.push_back(node.origin);
    }
  }
  return {std::move(graph), std::move(sites)};
}

}  // namespace memplan
