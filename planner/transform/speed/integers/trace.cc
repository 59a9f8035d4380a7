#include "planner/transform/speed/integers/trace.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <utility>

#include "llvm/ADT/STLExtras.h"
#include "planner/ir/relocation.h"
#include "planner/ops/ops.h"
#include "schema/support/error.h"

namespace memplan::speed {
namespace {

constexpr int kMaxCopiesTraced = 8;
// As many as constant folding reads at once.
constexpr int64_t kLongestList = 1 << 20;

// The value of a chain with that number, unless it is a link's.
std::optional<Input> ChainInput(const Node& chain, size_t number) {
  const size_t inputs = chain.operands.size() - 1;
  if (number < inputs) return chain.tensor(number);
  const std::vector<fb::Literal>& literals = chain.attributes.literals;
  if (number - inputs >= literals.size()) return {};
  return Scalar(literals[number - inputs].real());
}

float CheckedScale(double number) {
  Require(number > 0 && number < 0x1p126 && static_cast<float>(number) > 0);
  return static_cast<float>(number);
}

int32_t CheckedZeroPoint(double number, DType dtype) {
  const int32_t whole = Bounds().Within(dtype).Clamp(Scalar(number).integer);
  Require(whole == number);
  return whole;
}

double MiddleOf(Bounds bounds) {
  return std::ceil((static_cast<double>(bounds.lowest) + bounds.highest) / 2);
}

}  // namespace

bool IsAffineDequantize(const Node& node) {
  return node.op == Op::kElementwise &&
         node.attributes.function == Function::kDequantize &&
         node.attributes.lowest != Bounds().lowest &&
         IsNarrowInteger(node.tensor(0).dtype);
}

int32_t Scheme::Quantize(double real) const {
  const auto bounded = static_cast<float>(Bounded(real, -0x1p127, 0x1p127));
  return bounds.Clamp(int64_t{RoundToEven(bounded / scale)} + zero_point);
}

std::vector<Input> InputsInOrder(const Node& node) {
  std::vector<Input> arguments;
  const std::vector<fb::Literal>& literals = node.attributes.literals;
  for (size_t slot = 0, next = 0; slot < Arity(node.attributes.function);
       ++slot) {
    const auto literal = std::ranges::find(literals, slot, &fb::Literal::slot);
    if (literal == literals.end()) {
      arguments.emplace_back(node.tensor(next++));
    } else {
      arguments.emplace_back(Scalar(literal->real()));
    }
  }
  return arguments;
}

Dims VaryingAxes(const Input& x) {
  Dims axes;
  const Tensor* tensor = std::get_if<Tensor>(&x);
  for (size_t axis = 0; tensor != nullptr && axis < tensor->rank(); ++axis) {
    if (tensor->shape[axis] > 1 && tensor->strides[axis] != 0) {
      axes.push_back(static_cast<int64_t>(axis));
    }
  }
  return axes;
}

std::optional<Tensor> Behind(const Tensor& view, const Tensor& result,
                             const Tensor& operand) {
  if (view.dtype != result.dtype) return {};
  // Offsets count elements, so the operand's type and terms can be put aside.
  Tensor place = operand;
  place.dtype = result.dtype;
  place.terms.clear();
  std::optional<Tensor> moved = Relocation(result, place).Apply(view);
  if (moved) {
    moved->dtype = operand.dtype;
    moved->terms = operand.terms;
  }
  return moved;
}

std::vector<double> NumberReader::Read(const Tensor& x,
                                       std::optional<double> stand_in) {
  try {
    return deriver_.TakeNumbers(x);
  } catch (const Refusal& refusal) {
    if (missing_.empty()) missing_ = refusal.what();
  }
  std::vector<double> numbers(ElementCount(x.shape));
  Digest digest;
  digest.AddText(graph_.storage(x.storage).name);
  for (double& number : numbers) {
    digest.AddNumber(1);
    number = stand_in.value_or(
        std::ldexp(static_cast<double>(digest.value() % 3072 + 1024), -18));
  }
  return numbers;
}

void NumberReader::Finish() {
  deriver_.Finish();
  if (!guessed()) return;
  for (Storage& storage : graph_.storages) {
    if (storage.space != Space::kWeight || !storage.contents) continue;
    storage.contents = [why = missing_](ByteSink) {
      return BadInput("{0}", why);
    };
  }
}

Trace::Trace(Graph& graph, const EntryPoint& entry, NumberReader& numbers)
    : graph_(graph),
      nodes_(entry.nodes),
      uses_(graph, entry),
      numbers_(numbers),
      folded_(entry.nodes.size()),
      constant_(graph.storages.size()) {
  uint32_t stretch = 0;
  for (const Node& each : nodes_) {
    stretch += IsControl(each.op) ? 1 : 0;
    stretches_.push_back(stretch);
  }
  FindConstants();
}

void Trace::FindConstants() {
  // By node: whether it computes one result from constants.
  std::vector<bool> computes(nodes_.size());
  for (uint32_t i = 0; i < nodes_.size(); ++i) {
    const Node& step = nodes_[i];
    if (KindOf(step.op) != OpKind::kPure || step.operands.empty()) continue;
    const Operand& result = step.operands.back();
    computes[i] =
        result.access == Access::kWrite && result.tensor.terms.empty() &&
        llvm::all_of(llvm::ArrayRef<Operand>(step.operands).drop_back(),
                     [&](const Operand& x) {
                       return !x.present() || (x.access == Access::kRead &&
                                               IsConstant(x.tensor));
                     });
    const StorageId id = result.tensor.storage;
    if (!computes[i] || !uses_.IsPrivate(id) ||
        uses_.IsWrittenIn(id, i + 1, nodes_.size())) {
      continue;
    }
    constant_[Index(id)] = llvm::all_of(uses_.of(id), [&](const Use& use) {
      return use.node > i || (Writes(use.access) && computes[use.node] &&
                              stretches_[use.node] == stretches_[i]);
    });
  }
}

bool Trace::IsConstant(const Input& x) const {
  const Tensor* tensor = std::get_if<Tensor>(&x);
  return tensor == nullptr || numbers_.deriver().IsConstant(*tensor) ||
         (tensor->terms.empty() && constant_[Index(tensor->storage)]);
}

void Trace::Fold(const Tensor& x) {
  Require(IsConstant(x));
  std::set<uint32_t> writers;
  for (std::vector<StorageId> pending = {x.storage}; !pending.empty();) {
    const StorageId id = pending.back();
    pending.pop_back();
    if (graph_.storage(id).space == Space::kWeight) continue;
    for (const Use& use : uses_.of(id)) {
      if (!Writes(use.access) || !writers.insert(use.node).second) continue;
      for (const Operand& operand : nodes_[use.node].operands) {
        if (Reads(operand.access)) pending.push_back(operand.tensor.storage);
      }
    }
  }
  std::vector<Node> steps;
  for (const uint32_t index : writers) {
    steps.push_back(nodes_[index]);
    folded_[index] = true;
  }
  numbers_.deriver().Fold(steps);
}

std::optional<uint32_t> Trace::Producer(const Tensor& x, uint32_t at) const {
  const std::optional<Use> made = uses_.Definition(x.storage);
  if (!made || folded_[made->node] || uses_.MayAlias(x.storage)) return {};
  const Node& step = nodes_[made->node];
  if (HasEmptyOperand(step)) return {};
  if (constant_[Index(x.storage)]) return made->node;
  const bool unchanged = llvm::none_of(step.operands, [&](const Operand& in) {
    return Reads(in.access) &&
           uses_.IsWrittenIn(in.tensor.storage, made->node, at);
  });
  if (!unchanged || stretches_[made->node] != stretches_[at] ||
      step.stream != nodes_[at].stream) {
    return {};
  }
  return made->node;
}

std::optional<Dequantized> Trace::Source(const Tensor& x, uint32_t at) const {
  std::optional<Tensor> view = x;
  for (int passed = 0; view && passed <= kMaxCopiesTraced; ++passed) {
    const std::optional<uint32_t> producer = Producer(*view, at);
    if (!producer) break;
    const Node& step = nodes_[*producer];
    if (step.op == Op::kCopy && IsFloat(view->dtype)) {
      view = Behind(*view, step.tensor(CopyOp::kY), step.tensor(CopyOp::kX));
      continue;
    }
    if (!IsAffineDequantize(step)) break;
    std::vector<Input> arguments = InputsInOrder(step);
    for (Input& argument : arguments) {
      const Tensor* whole = std::get_if<Tensor>(&argument);
      if (whole == nullptr) continue;
      const auto part = Behind(*view, step.operands.back().tensor, *whole);
      if (!part) return {};
      argument = *part;
    }
    return Dequantized{
        std::get<Tensor>(arguments[0]),
        {.scale = arguments[1],
         .zero_point = arguments[2],
         .bounds = {step.attributes.lowest, step.attributes.highest}}};
  }
  return {};
}

std::vector<double> Trace::List(const Input& x,
                                std::optional<double> stand_in) {
  if (const Scalar* number = std::get_if<Scalar>(&x)) return {number->real};
  const Tensor list = Compact(std::get<Tensor>(x));
  Require(VaryingAxes(list).size() <= 1 &&
          ElementCount(list.shape) <= kLongestList);
  Fold(list);
  return numbers_.Read(list, stand_in);
}

bool Trace::IsNumber(const Input& x) const {
  return IsConstant(x) && VaryingAxes(x).empty();
}

double Trace::Number(const Input& x, std::optional<double> stand_in) {
  Require(IsNumber(x));
  return List(x, stand_in).front();
}

Quantized Trace::Known(const Dequantized& x, bool per_axis) {
  const QParams& qparams = x.qparams;
  Dims axes = VaryingAxes(qparams.scale);
  llvm::append_range(axes, VaryingAxes(qparams.zero_point));
  Require(IsConstant(qparams.scale) && IsConstant(qparams.zero_point) &&
          (axes.empty() || (per_axis && llvm::all_of(axes, [&](int64_t axis) {
                              return axis == axes.front();
                            }))));
  Quantized known{x.values, {}, {}};
  if (!axes.empty()) known.axis = axes.front();
  for (const double scale : List(qparams.scale)) {
    // A channel of zeros may have no scale at all.
    known.scales.push_back(per_axis && scale == 0 ? 0 : CheckedScale(scale));
  }
  for (const double zero : List(qparams.zero_point, MiddleOf(qparams.bounds))) {
    known.zero_points.push_back(CheckedZeroPoint(zero, x.values.dtype));
  }
  return known;
}

std::optional<Scheme> Trace::SchemeOf(const Node& step) {
  const std::vector<fb::Link>& links = step.attributes.links;
  if (step.op != Op::kChain || links.size() != 2 || links[0].cast() ||
      links[1].cast() || links[0].function() != Function::kQuantize ||
      links[1].function() != Function::kClamp || links[0].a() != 0 ||
      ChainInput(step, links[1].a()) || HasEmptyOperand(step)) {
    return {};
  }
  const DType dtype = step.operands.back().tensor.dtype;
  try {
    Require(IsNarrowInteger(dtype) && IsFloat(step.tensor(0).dtype));
    const auto number = [&](size_t value, std::optional<double> stand_in = {}) {
      return Number(Must(ChainInput(step, value)), stand_in);
    };
    const Bounds bounds{CheckedZeroPoint(number(links[1].b()), dtype),
                        CheckedZeroPoint(number(links[1].c()), dtype)};
    Require(bounds.lowest <= bounds.highest);
    return Scheme{
        dtype, CheckedScale(number(links[0].b())),
        CheckedZeroPoint(number(links[0].c(), MiddleOf(bounds)), dtype),
        bounds};
  } catch (const Unsupported&) {
    return {};
  }
}

}  // namespace memplan::speed
