// Any function of one quantised tensor, as a table. The model's own steps fill
// it, so it gives exactly what they would.
#include <map>
#include <set>
#include <utility>

#include "llvm/ADT/STLExtras.h"
#include "planner/build/node_writer.h"
#include "planner/transform/speed/integers/operators.h"

namespace memplan::speed {
namespace {

constexpr size_t kMaxTabulatedSteps = 32;

struct UnaryFormula {
  // In the order of the formula's result.
  Tensor source;
  std::set<uint32_t> steps;
};

// Goes back through the latest step until one tensor of bytes is left. So it
// passes the quantised sigmoid in x * sigmoid(x).
UnaryFormula FindUnaryFormula(const Trace& trace, uint32_t at,
                              const Tensor& x) {
  UnaryFormula formula;
  std::map<StorageId, Tensor> open = {{x.storage, x}};
  while (true) {
    Require(!open.empty() && formula.steps.size() < kMaxTabulatedSteps);
    formula.source = open.begin()->second;
    const DType dtype = formula.source.dtype;
    if (open.size() == 1 && (dtype == DType::kI8 || dtype == DType::kU8)) {
      return formula;
    }
    std::optional<uint32_t> latest;
    for (const auto& [id, view] : open) {
      latest = std::max(latest, trace.Producer(view, at));
    }
    const Node& step = trace.node(Must(latest));
    Require(step.op == Op::kElementwise || step.op == Op::kChain ||
            step.op == Op::kCopy);
    formula.steps.insert(Must(latest));
    const Tensor& result = step.operands.back().tensor;
    const Tensor view = std::move(open.extract(result.storage).mapped());
    for (const Operand& operand :
         llvm::ArrayRef<Operand>(step.operands).drop_back()) {
      if (trace.IsNumber(operand.tensor)) continue;
      const Tensor part = Must(Behind(view, result, operand.tensor));
      const Tensor& known = open.emplace(part.storage, part).first->second;
      Require(known.dtype == part.dtype && SameElements(known, part));
    }
  }
}

// For each value of the source, from its lowest on.
std::vector<Scalar> Tabulate(Trace& trace, const UnaryFormula& formula,
                             StorageId result, const Scheme& scheme) {
  const Dims shape = {kTableEntries};
  Graph graph;
  std::vector<Node> steps;
  NodeWriter build(graph, steps);
  const Tensor source = build.Temporary(formula.source.dtype, shape);
  build.Fill(source, Bounds().Within(source.dtype).lowest, 1);
  std::map<StorageId, Tensor> values = {{formula.source.storage, source}};
  for (const uint32_t index : formula.steps) {
    Node step = trace.node(index);
    for (Operand& operand : step.operands) {
      Tensor& x = operand.tensor;
      if (Writes(operand.access)) {
        const StorageId id = x.storage;
        x = values[id] = build.Temporary(x.dtype, shape);
      } else if (trace.IsNumber(x)) {
        const double number = trace.Number(
            x, IsFloat(x.dtype) ? std::nullopt : std::optional(0.0));
        x = BroadcastTo(build.ToTensor(Scalar(number), x.dtype), shape);
      } else {
        x = values.at(x.storage);
      }
    }
    step.origin = {};
    build.Append(std::move(step));
  }
  const Tensor table = build.Temporary(scheme.dtype, shape);
  QuantizedBuilder(build, graph)
      .Quantize(values.at(result), scheme.Of(table), {.bounds = scheme.bounds});
  ConstantFolder folder(graph);
  Require(folder.Fold(steps));
  return folder.Numbers(table);
}

}  // namespace

void LookUpQuantized(Trace& trace, uint32_t at, Builder& build, const Tensor& x,
                     const Scheme& scheme, const Tensor& y) {
  const UnaryFormula formula = FindUnaryFormula(trace, at, x);
  const std::vector<Scalar> table = Tabulate(trace, formula, x.storage, scheme);
  const int32_t lowest = Bounds().Within(formula.source.dtype).lowest;
  QuantizedBuilder(build, trace.graph())
      .Lookup(formula.source, y,
              [&](int32_t value) { return table[value - lowest].real; });
}

}  // namespace memplan::speed
