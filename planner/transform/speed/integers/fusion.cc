// Moves each quantising step back to the integers that its input came from.
//
// A float storage that is only ever quantised gets a mirror: a storage of
// integers with the same layout, and beside each step that writes the floats,
// one that writes their quantised values. The floats are then dead code.
#include <algorithm>
#include <cmath>
#include <map>
#include <utility>

#include "llvm/ADT/STLExtras.h"
#include "planner/build/node_writer.h"
#include "planner/transform/speed/handoffs.h"
#include "planner/transform/speed/integers/operators.h"
#include "planner/transform/speed/speed.h"
#include "planner/transform/versions.h"

namespace memplan::speed {
namespace {

// Of mirrors that are made for one another, as of nested concatenations.
constexpr int kMaxMirrorDepth = 64;

class IntegerFuser {
 public:
  IntegerFuser(Graph& graph, EntryPoint& entry, NumberReader& numbers,
               std::vector<OriginId>& sites)
      : trace_(graph, entry, numbers),
        nodes_(entry.nodes),
        edits_(entry.nodes.size()),
        sites_(sites) {}

  void DelayDequantizing() &&;
  void Fuse() &&;

 private:
  using Steps = std::vector<Node>;
  using Writer = llvm::function_ref<void(Builder&)>;

  struct Edit {
    std::optional<Steps> instead;
    Steps after;
    bool has_integer_form = false;
  };

  // Nothing if `write` declines.
  std::optional<Steps> Attempt(uint32_t at, Writer write);
  void Replace(uint32_t at, Writer write);
  void Commit();

  Steps Quantize(uint32_t at, const Tensor& x, const Scheme& scheme,
                 const Tensor& y);
  Steps QuantizeAsGiven(uint32_t at, const Tensor& x, const Scheme& scheme,
                        const Tensor& y, bool joins = false);
  bool IsOnlyQuantized(uint32_t reader, const Tensor& x, const Scheme& scheme);
  Tensor Mirror(uint32_t reader, Tensor x, const Scheme& scheme);
  void WriteMirror(uint32_t at, const Tensor& floats, const Scheme& scheme,
                   const Tensor& y);
  void WriteQuantized(uint32_t at, Builder& build, const Scheme& scheme,
                      const Tensor& y);
  void WriteElementwise(uint32_t at, Builder& build, Scheme scheme,
                        const Tensor& y);
  bool WriteFromProduct(uint32_t at, const Scheme& scheme, const Tensor& y);
  std::optional<uint32_t> CastToSums(uint32_t product) const;

  Trace trace_;
  std::vector<Node>& nodes_;
  std::vector<Edit> edits_;
  std::vector<OriginId>& sites_;
  std::map<StorageId, StorageId> mirrors_;
  int depth_ = 0;
};

void EmitAll(Builder& build, std::vector<Node> steps) {
  for (Node& step : steps) {
    build.Emit(step.op, std::move(step.attributes), std::move(step.operands));
  }
}

std::optional<IntegerFuser::Steps> IntegerFuser::Attempt(uint32_t at,
                                                         Writer write) {
  Steps steps;
  NodeWriter build(trace_.graph(), steps);
  build.set_origin(nodes_[at].origin);
  try {
    write(build);
  } catch (const Unsupported&) {
    return {};
  } catch (const Refusal&) {
    return {};
  }
  if (!llvm::all_of(steps, CanRun)) return {};
  for (Node& step : steps) step.stream = nodes_[at].stream;
  return steps;
}

void IntegerFuser::Replace(uint32_t at, Writer write) {
  if (HasEmptyOperand(nodes_[at])) return;
  edits_[at].instead = Attempt(at, write);
  if (edits_[at].instead) sites_.push_back(nodes_[at].origin);
}

void IntegerFuser::Commit() {
  Steps edited;
  for (uint32_t i = 0; i < nodes_.size(); ++i) {
    Edit& edit = edits_[i];
    if (!trace_.IsFolded(i)) {
      if (!edit.instead) edited.push_back(std::move(nodes_[i]));
      if (edit.instead) llvm::append_range(edited, *edit.instead);
    }
    llvm::append_range(edited, edit.after);
  }
  nodes_ = std::move(edited);
}

// If it `joins` the step before it, that is in two steps, of which FuseChains
// can make one chain with that.
IntegerFuser::Steps IntegerFuser::QuantizeAsGiven(uint32_t at, const Tensor& x,
                                                  const Scheme& scheme,
                                                  const Tensor& y, bool joins) {
  const Scalar scale = static_cast<double>(scheme.scale);
  return Must(Attempt(at, [&](Builder& build) {
    if (!joins) {
      return QuantizeAffine(
          build, x, {scale, Scalar(scheme.zero_point), {}, scheme.bounds}, y);
    }
    Tensor rounded = build.Temporary(DType::kF32, x.shape);
    rounded.strides = x.strides;
    rounded.offset = x.offset;
    build.Map(Function::kQuantize, {x, scale, scheme.zero_point}, rounded);
    build.Map(Function::kClamp,
              {rounded, scheme.bounds.lowest, scheme.bounds.highest}, y);
  }));
}

// The steps that quantise `x` as node `at` finds it.
IntegerFuser::Steps IntegerFuser::Quantize(uint32_t at, const Tensor& x,
                                           const Scheme& scheme,
                                           const Tensor& y) {
  Require(IsFloat(x.dtype));
  std::optional<Steps> steps = Attempt(at, [&](Builder& build) {
    const Quantized source = trace_.Known(Must(trace_.Source(x, at)));
    if (source.SameScheme(scheme.Of(y)) &&
        scheme.bounds == Bounds().Within(y.dtype)) {
      return build.Copy(source.values, y);
    }
    QuantizedBuilder(build, trace_.graph())
        .Requantize(source, scheme.Of(y), {.bounds = scheme.bounds});
  });
  if (!steps) {
    steps = Attempt(at, [&](Builder& build) {
      LookUpQuantized(trace_, at, build, x, scheme, y);
    });
  }
  if (steps) {
    sites_.push_back(nodes_[at].origin);
  } else {
    steps = Attempt(
        at, [&](Builder& build) { build.Copy(Mirror(at, x, scheme), y); });
  }
  return steps ? *std::move(steps) : QuantizeAsGiven(at, x, scheme, y);
}

// Whether a mirror would leave the floats unread, and do no needless work.
bool IntegerFuser::IsOnlyQuantized(uint32_t reader, const Tensor& x,
                                   const Scheme& scheme) {
  const UseLists& uses = trace_.uses();
  const Storage& storage = trace_.graph().storage(x.storage);
  if (storage.dtype != x.dtype || storage.space != Space::kArena ||
      !uses.IsPrivate(x.storage)) {
    return false;
  }
  const int64_t count = ElementCount(storage.shape);
  const bool quantizes = trace_.SchemeOf(nodes_[reader]).has_value();
  int64_t read = 0;
  for (const Use& use : uses.of(x.storage)) {
    const Node& user = nodes_[use.node];
    const Tensor& view = user.tensor(use.operand);
    if (view.dtype != x.dtype || use.access == Access::kUpdate) return false;
    if (use.access == Access::kWrite) {
      if (use.node == reader) return false;
      continue;
    }
    if (use.node != reader && !(quantizes && trace_.SchemeOf(user) == scheme)) {
      return false;
    }
    read = std::min(count, read + DistinctCount(view));
  }
  return 2 * read >= count;
}

Tensor IntegerFuser::Mirror(uint32_t reader, Tensor x, const Scheme& scheme) {
  const StorageId id = x.storage;
  Require(depth_ < kMaxMirrorDepth && IsOnlyQuantized(reader, x, scheme));
  const auto [entry, added] = mirrors_.try_emplace(id);
  if (added) {
    Graph& graph = trace_.graph();
    const Dims shape = graph.storage(id).shape;
    entry->second =
        AddRelatedTensor(graph, id, ".quantized", scheme.dtype, shape).storage;
  }
  const auto mirrored = [&, mirror = entry->second](Tensor view) {
    view.storage = mirror;
    view.dtype = scheme.dtype;
    return view;
  };
  if (!added) return mirrored(std::move(x));
  ++depth_;
  for (const Use& use : trace_.uses().of(id)) {
    if (!Writes(use.access)) continue;
    const Tensor& floats = nodes_[use.node].tensor(use.operand);
    WriteMirror(use.node, floats, scheme, mirrored(floats));
  }
  --depth_;
  return mirrored(std::move(x));
}

// By the first way that works. The last quantises the node's own `floats`.
void IntegerFuser::WriteMirror(uint32_t at, const Tensor& floats,
                               const Scheme& scheme, const Tensor& y) {
  std::optional<Steps> steps = Attempt(
      at, [&](Builder& build) { WriteQuantized(at, build, scheme, y); });
  if (!steps && WriteFromProduct(at, scheme, y)) return;
  edits_[at].has_integer_form = steps.has_value();
  const bool whole = trace_.uses().Definition(floats.storage).has_value();
  if (!steps && whole && nodes_[at].op == Op::kBatchNorm) {
    steps = Attempt(at, [&](Builder& build) {
      const Tensor reals = build.Temporary(DType::kF32, y.shape);
      NormalizeByMulAdd(trace_, at, build, reals);
      EmitAll(build, QuantizeAsGiven(at, reals, scheme, y, /*joins=*/true));
      sites_.push_back(nodes_[at].origin);
    });
  }
  const bool joins = whole && nodes_[at].op == Op::kElementwise;
  llvm::append_range(
      edits_[at].after,
      steps ? *steps : QuantizeAsGiven(at, floats, scheme, y, joins));
}

void IntegerFuser::WriteElementwise(uint32_t at, Builder& build, Scheme scheme,
                                    const Tensor& y) {
  using enum Function;
  const Function function = nodes_[at].attributes.function;
  const std::vector<Input> arguments = InputsInOrder(nodes_[at]);
  const auto tensor = [&](size_t i) {
    Require(std::holds_alternative<Tensor>(arguments[i]));
    return std::get<Tensor>(arguments[i]);
  };
  if (function == kAdd || function == kSub || function == kMul) {
    const Dequantized a = Must(trace_.Source(tensor(0), at));
    const Dequantized b = Must(trace_.Source(tensor(1), at));
    QuantizedBuilder(build, trace_.graph())
        .Combine(function, trace_.Known(a), trace_.Known(b), scheme.Of(y),
                 {.bounds = scheme.bounds});
    return sites_.push_back(nodes_[at].origin);
  }
  // Quantising keeps the order of numbers, so a clamp only narrows its bounds.
  Require(function == kRelu || function == kClamp || function == kMaximum ||
          function == kMinimum);
  const double low = function == kRelu      ? 0
                     : function == kMinimum ? -HUGE_VAL
                                            : trace_.Number(arguments[1], 0);
  const double high = function == kClamp || function == kMinimum
                          ? trace_.Number(arguments.back(), 6)
                          : HUGE_VAL;
  Require(low <= high);
  scheme.bounds = {scheme.Quantize(low), scheme.Quantize(high)};
  EmitAll(build, Quantize(at, tensor(0), scheme, y));
}

// The quantised result of the node, without its floats.
void IntegerFuser::WriteQuantized(uint32_t at, Builder& build,
                                  const Scheme& scheme, const Tensor& y) {
  const Node& node = nodes_[at];
  const Attributes& attributes = node.attributes;
  // The steps come after the node, so it must leave its inputs as they are.
  Require(!HasEmptyOperand(node) &&
          llvm::count_if(node.operands, [](const Operand& x) {
            return Writes(x.access);
          }) == 1);
  for (const Operand& x : node.operands) {
    Require(!Reads(x.access) ||
            !trace_.uses().IsWrittenIn(x.tensor.storage, at, at + 1));
  }
  const bool selects =
      node.op == Op::kGather ||
      (node.op == Op::kPool && attributes.pooling == Pooling::kMax);
  if (node.op == Op::kCopy) {
    EmitAll(build, Quantize(at, node.tensor(CopyOp::kX), scheme, y));
  } else if (node.op == Op::kFill) {
    Require(attributes.literals.size() == 1);
    build.Fill(y, scheme.Quantize(attributes.literals[0].real()));
  } else if (node.op == Op::kElementwise) {
    WriteElementwise(at, build, scheme, y);
  } else if (selects) {
    std::vector<Operand> operands = node.operands;
    operands.front().tensor = Mirror(at, node.tensor(0), scheme);
    std::ranges::find(operands, Access::kWrite, &Operand::access)->tensor = y;
    build.Emit(node.op, attributes, std::move(operands));
  } else {
    Require(IsProduct(node) || node.op == Op::kPool);
    if (IsProduct(node)) MultiplyIntegers(trace_, at, build, scheme, y);
    if (!IsProduct(node)) AverageIntegers(trace_, at, build, scheme, y);
    sites_.push_back(node.origin);
  }
}

// Lets an earlier product write `y`, the mirror of the node's result.
bool IntegerFuser::WriteFromProduct(uint32_t at, const Scheme& scheme,
                                    const Tensor& y) {
  const Op op = nodes_[at].op;
  if (op != Op::kElementwise && op != Op::kBatchNorm) return false;
  try {
    MappedProduct mapped = FindMappedProduct(trace_, at);
    mapped.result.storage = y.storage;
    mapped.result.dtype = y.dtype;
    Edit& edit = edits_[mapped.product];
    llvm::append_range(edit.after,
                       Must(Attempt(mapped.product, [&](Builder& build) {
                         MultiplyIntegers(trace_, mapped.product, build, scheme,
                                          mapped.result, mapped.map);
                       })));
    edit.has_integer_form = true;
    sites_.push_back(nodes_[mapped.product].origin);
    return true;
  } catch (const Unsupported&) {
    return false;
  }
}

// The next node, if it alone reads the product's f64 result, to make it an i32.
// That is how a reader writes a convolution of plain integers.
std::optional<uint32_t> IntegerFuser::CastToSums(uint32_t product) const {
  const Tensor& y = nodes_[product].operands.back().tensor;
  const std::span<const Use> all = trace_.uses().of(y.storage);
  if (y.dtype != DType::kF64 || !trace_.uses().IsPrivate(y.storage) ||
      all.size() != 2 || all.back().node != product + 1) {
    return {};
  }
  const Node& next = nodes_[product + 1];
  const bool casts = next.op == Op::kCopy && next.tensor(CopyOp::kX) == y &&
                     next.tensor(CopyOp::kY).dtype == DType::kI32;
  return casts ? std::optional(product + 1) : std::nullopt;
}

void IntegerFuser::DelayDequantizing() && {
  for (uint32_t i = 0; i < nodes_.size(); ++i) {
    const Op op = nodes_[i].op;
    if (op != Op::kPool && op != Op::kReduce && op != Op::kGather) continue;
    Replace(i, [&](Builder& build) { DequantizeLater(trace_, i, build); });
  }
  Commit();
}

void IntegerFuser::Fuse() && {
  for (uint32_t i = 0; i < nodes_.size(); ++i) {
    const Node& node = nodes_[i];
    // A weight that the model quantises itself is folded by its product.
    if (node.op != Op::kChain || trace_.IsConstant(node.tensor(0))) continue;
    const std::optional<Scheme> scheme = trace_.SchemeOf(node);
    if (!scheme) continue;
    edits_[i].instead = Attempt(i, [&](Builder& build) {
      EmitAll(build, Quantize(i, node.tensor(0), *scheme,
                              node.operands.back().tensor));
    });
  }
  for (uint32_t i = 0; i < nodes_.size(); ++i) {
    if (!IsProduct(nodes_[i]) || edits_[i].has_integer_form) continue;
    const std::optional<uint32_t> cast = CastToSums(i);
    const Tensor& y = nodes_[cast.value_or(i)].operands.back().tensor;
    Replace(i,
            [&](Builder& build) { MultiplyIntegers(trace_, i, build, {}, y); });
    if (cast && edits_[i].instead) edits_[*cast].instead.emplace();
  }
  Commit();
}

bool HasStep(const Graph& graph, bool (*matches)(const Node&)) {
  return llvm::any_of(graph.entry_points, [&](const EntryPoint& entry) {
    return llvm::any_of(entry.nodes, matches);
  });
}

}  // namespace
}  // namespace memplan::speed

namespace memplan {

bool HasQuantizedValues(const Graph& graph) {
  return speed::HasStep(graph, speed::IsAffineDequantize);
}

Rewritten FuseIntegers(Graph graph) {
  graph = SplitOverwrites(std::move(graph));
  std::vector<OriginId> sites;
  speed::NumberReader numbers(graph);
  for (EntryPoint& entry : graph.entry_points) {
    speed::IntegerFuser(graph, entry, numbers, sites).DelayDequantizing();
    speed::IntegerFuser(graph, entry, numbers, sites).Fuse();
  }
  // Without a weight, nothing would keep made-up numbers from running.
  if (numbers.guessed() && !speed::HasStep(graph, [](const Node& node) {
        return node.op == Op::kIntegerConv;
      })) {
    return {};
  }
  numbers.Finish();
  return {std::move(graph), std::move(sites)};
}

}  // namespace memplan
