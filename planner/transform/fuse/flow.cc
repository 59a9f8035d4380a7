#include "planner/transform/fuse/flow.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "llvm/ADT/APFloat.h"
#include "llvm/ADT/STLExtras.h"
#include "planner/transform/fuse/sequence.h"
#include "schema/support/error.h"

namespace memplan::fuse {
namespace {

const llvm::fltSemantics& FormatOf(DType dtype) {
  if (dtype == DType::kF16) return llvm::APFloat::IEEEhalf();
  if (dtype == DType::kBF16) return llvm::APFloat::BFloat();
  return dtype == DType::kF32 ? llvm::APFloat::IEEEsingle()
                              : llvm::APFloat::IEEEdouble();
}

llvm::APFloat Converted(llvm::APFloat number, DType dtype) {
  bool inexact = false;
  number.convert(FormatOf(dtype), llvm::APFloat::rmNearestTiesToEven, &inexact);
  return number;
}

std::optional<double> IfSmall(int64_t integer, DType dtype) {
  const int64_t most = dtype == DType::kBool ? 1 : INT8_MAX;
  if (integer < 0 || integer > most) return std::nullopt;
  return static_cast<double>(integer);
}

// What a kFill puts everywhere, before rounding. Nothing if it counts, or for
// an integer that some type would change.
std::optional<double> FilledNumber(const Node& fill) {
  const std::vector<fb::Literal>& literals = fill.attributes.literals;
  if (literals.size() != 1) return std::nullopt;
  const DType dtype = fill.tensor(FillOp::kY).dtype;
  return IsFloat(dtype) ? literals[0].real()
                        : IfSmall(literals[0].integer(), dtype);
}

// The first element of `x`. Nothing unless its storage is a weight of a few
// bytes that has its data.
std::optional<double> StoredNumber(const Storage& storage, const Tensor& x) {
  if (storage.space != Space::kWeight || !storage.contents ||
      storage.size_bytes() > 8 || !x.terms.empty() || !IsComputeType(x.dtype)) {
    return std::nullopt;
  }
  std::string bytes;
  const bool missing = llvm::errorToBool(
      storage.contents([&](std::string_view piece) { bytes += piece; }));
  if (missing || std::ssize(bytes) != storage.size_bytes()) return std::nullopt;
  const int64_t width = ElementBytes(x.dtype);
  uint64_t bits = 0;
  std::memcpy(&bits, bytes.data() + x.offset * width, width);
  if (!IsFloat(x.dtype)) return IfSmall(static_cast<int64_t>(bits), x.dtype);
  const llvm::APFloat number(FormatOf(x.dtype), llvm::APInt(8 * width, bits));
  return Converted(number, DType::kF64).convertToDouble();
}

// Keeps a search short in a graph that is one long line of copies.
constexpr int kMaxCopiesPassed = 8;

bool IsFormula(const Node& node) {
  return (node.op == Op::kElementwise || node.op == Op::kCopy) &&
         ElementCount(node.operands.back().tensor.shape) > 0;
}

Value BeforeCopies(const Flow& flow, Value x, NodeList& passed,
                   bool (*passes)(DType to, DType from)) {
  for (int i = 0; i < kMaxCopiesPassed && flow.Producer(x, Op::kCopy); ++i) {
    std::optional<Formula> copy = flow.FormulaOf(x);
    if (!copy || !passes(x.elements.dtype, copy->arguments[0].elements.dtype)) {
      break;
    }
    passed.push_back(copy->node);
    x = std::move(copy->arguments[0]);
  }
  return x;
}

}  // namespace

double RoundedTo(DType dtype, double number) {
  if (!IsFloat(dtype) || dtype == DType::kF64) return number;
  // Kernels reach the 16-bit types through f32.
  const llvm::APFloat single = Converted(llvm::APFloat(number), DType::kF32);
  return Converted(Converted(single, dtype), DType::kF64).convertToDouble();
}

bool Holds(DType wide, DType narrow) {
  if (wide == narrow) return true;
  if (!IsComputeType(wide) || !IsComputeType(narrow)) return false;
  if (narrow == DType::kBool) return true;
  return ElementBytes(wide) > ElementBytes(narrow) &&
         (IsFloat(wide) || !IsFloat(narrow));
}

Flow::Flow(const Graph& graph, const EntryPoint& entry)
    : graph_(graph),
      nodes_(entry.nodes),
      uses_(graph, entry),
      links_(entry.nodes.size()) {
  // Runs of nodes without a control node among them.
  std::vector<uint32_t> stretches(size());
  uint32_t stretch = 0;
  for (uint32_t i = 0; i < size(); ++i) {
    stretch += IsControl(nodes_[i].op);
    stretches[i] = stretch;
    links_[i].producers.resize(nodes_[i].operands.size());
  }
  for (size_t id = 0; id < graph.storages.size(); ++id) {
    LinkUses(static_cast<StorageId>(id), stretches);
  }
}

// Then each read sees the write listed last before it, also within a loop.
bool Flow::HoldsWholeValues(StorageId id,
                            const std::vector<uint32_t>& stretches) const {
  const std::span<const Use> all = uses_.of(id);
  if (graph_.storage(id).space != Space::kArena || uses_.IsInput(id) ||
      uses_.MayAlias(id) || all.front().access != Access::kWrite) {
    return false;
  }
  const uint32_t first = all.front().node;
  return std::ranges::all_of(all, [&](const Use& use) {
    const Node& user = nodes_[use.node];
    return !Writes(use.access) ||
           (use.access == Access::kWrite &&
            (!HasEffects(user.op) || uses_.Definition(id)) &&
            stretches[use.node] == stretches[first] &&
            user.stream == nodes_[first].stream &&
            CoversStorage(graph_, user.operands[use.operand].tensor));
  });
}

void Flow::LinkUses(StorageId id, const std::vector<uint32_t>& stretches) {
  const std::span<const Use> all = uses_.of(id);
  if (all.empty()) return;
  if (!HoldsWholeValues(id, stretches)) {
    for (const Use& use : all) links_[use.node].exposed |= Writes(use.access);
    return;
  }
  uint32_t writer = 0;
  for (const Use& use : all) {
    if (Writes(use.access)) {
      writer = use.node;
      continue;
    }
    links_[writer].readers.push_back(use.node);
    if (stretches[writer] == stretches[use.node] &&
        nodes_[writer].stream == nodes_[use.node].stream) {
      links_[use.node].producers[use.operand] = writer;
    }
  }
  links_[writer].exposed |= uses_.Escapes(id);
}

Value Flow::ValueOf(uint32_t reader, size_t operand, const Tensor& view) const {
  return {Sequence(view), reader, links_[reader].producers[operand]};
}

const Node* Flow::Producer(const Value& x, Op op) const {
  return x.producer && nodes_[*x.producer].op == op ? &nodes_[*x.producer]
                                                    : nullptr;
}

std::optional<Formula> Flow::InOrderOf(uint32_t index, const Tensor& view,
                                       const Tensor& from) const {
  const Node& step = nodes_[index];
  Formula formula{.node = index};
  formula.arguments.resize(1);
  if (step.op == Op::kElementwise) {
    formula.function = step.attributes.function;
    formula.arguments.resize(Arity(*formula.function));
    for (const fb::Literal& literal : step.attributes.literals) {
      formula.arguments[literal.slot()].literal =
          IsFloat(step.attributes.compute)
              ? literal.real()
              : static_cast<double>(literal.integer());
    }
  }
  const bool same_order = Sequence(view) == Sequence(from);
  size_t operand = 0;
  for (Value& argument : formula.arguments) {
    if (argument.literal) continue;
    const Tensor& x = step.operands[operand].tensor;
    const std::optional<Tensor> elements =
        same_order ? x : Corresponding(view, from, x);
    if (!elements) return std::nullopt;
    argument = ValueOf(index, operand++, *elements);
  }
  return formula;
}

std::optional<Formula> Flow::FormulaOf(uint32_t index,
                                       const Tensor& view) const {
  if (!IsFormula(nodes_[index])) return std::nullopt;
  return InOrderOf(index, view, result(index));
}

std::optional<Formula> Flow::FormulaOf(const Value& x) const {
  if (!x.producer) return std::nullopt;
  return FormulaOf(*x.producer, x.elements);
}

std::optional<Formula> Flow::FormulaOf(const Value& x,
                                       Function function) const {
  const Node* producer = Producer(x, Op::kElementwise);
  if (producer == nullptr || producer->attributes.function != function) {
    return std::nullopt;
  }
  return FormulaOf(x);
}

std::optional<Successor> Flow::SuccessorOf(uint32_t index,
                                           const Tensor& view) const {
  if (IsExposed(index) || readers(index).size() != 1) return std::nullopt;
  const uint32_t next = readers(index)[0];
  const auto& producers = links_[next].producers;
  const auto* const found = llvm::find(producers, index);
  if (found == producers.end() || !IsFormula(nodes_[next])) return std::nullopt;
  const Tensor& read = nodes_[next].operands[found - producers.begin()].tensor;
  if (!CoversStorage(graph_, read)) return std::nullopt;
  std::optional<Formula> formula = InOrderOf(next, view, read);
  std::optional<Tensor> written = Corresponding(view, read, result(next));
  if (!formula || !written) return std::nullopt;
  return Successor{*std::move(formula), *std::move(written)};
}

std::optional<Value> Flow::Reduced(const Value& x, Reduction reduction,
                                   int64_t length) const {
  const Node* reduce = Producer(x, Op::kReduce);
  if (reduce == nullptr || reduce->attributes.reduction != reduction) {
    return std::nullopt;
  }
  const Tensor& input = reduce->tensor(ReduceOp::kX);
  const Tensor& output = result(*x.producer);
  if (ElementCount(input.shape) != ElementCount(output.shape) * length) {
    return std::nullopt;
  }
  Tensor starts = input;
  starts.shape.resize(output.rank());
  starts.strides.resize(output.rank());
  std::optional<Tensor> runs = Corresponding(x.elements, output, starts);
  if (!runs) return std::nullopt;
  for (size_t axis = output.rank(); axis < input.rank(); ++axis) {
    runs = Extended(*std::move(runs), input.shape[axis], input.strides[axis]);
  }
  return ValueOf(*x.producer, ReduceOp::kX, *runs);
}

Value Flow::BeforeCasts(Value x, NodeList& passed) const {
  return BeforeCopies(*this, std::move(x), passed, [](DType to, DType from) {
    return IsFloat(to) && IsFloat(from);
  });
}

Value Flow::BeforeWidening(Value x, NodeList& passed) const {
  return BeforeCopies(*this, std::move(x), passed, [](DType to, DType from) {
    return IsFloat(to) == IsFloat(from) && Holds(to, from);
  });
}

std::optional<double> Flow::Constant(const Value& x, Weights weights,
                                     NodeList& passed) const {
  if (x.literal) return x.literal;
  NodeList path;
  const Value source = BeforeCasts(x, path);
  const Tensor& elements = source.elements;
  std::optional<double> number;
  if (const std::optional<Use> definition =
          uses_.Definition(elements.storage)) {
    const Node& fill = nodes_[definition->node];
    if (fill.op != Op::kFill || uses_.MayAlias(elements.storage) ||
        result(definition->node).dtype != elements.dtype) {
      return std::nullopt;
    }
    number = FilledNumber(fill);
    path.push_back(definition->node);
  } else if (weights == Weights::kRead && IsUniform(elements)) {
    const Storage& weight = graph_.storage(elements.storage);
    number = StoredNumber(weight, elements);
    if (number) {
      numbers_read_.push_back(Format("{0}={1:e16}", weight.name, *number));
    }
  }
  if (!number) return std::nullopt;
  for (const uint32_t index : llvm::reverse(path)) {
    number = RoundedTo(result(index).dtype, *number);
  }
  passed.append(path);
  return number;
}

bool Flow::AreSame(const Value& a, const Value& b) const {
  return !a.literal && !b.literal && a.elements == b.elements &&
         (a.reader < b.reader ? LastsUntil(a, b.reader)
                              : LastsUntil(b, a.reader));
}

bool Flow::LastsUntil(const Value& x, uint32_t index) const {
  return x.literal || !uses_.IsWrittenIn(x.elements.storage, x.reader, index);
}

}  // namespace memplan::fuse
