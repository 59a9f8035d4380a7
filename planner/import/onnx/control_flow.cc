#include "planner/import/onnx/control_flow.h"

#include <algorithm>
#include <utility>

#include "llvm/ADT/STLExtras.h"
#include "planner/import/onnx/opaque.h"

namespace memplan::onnx {
namespace {

// A loop that ends early runs its other iterations empty, so its limit must be
// modest. Exporters write the largest integer for no limit.
constexpr int64_t kMaxSkippedIterations = 1 << 20;
constexpr int64_t kMaxIterations = INT32_MAX;

// One node of control flow. Its own steps are never folded: they write storages
// that have several writers.
class Region : public Emitter {
 public:
  Region(Call& call, Lowerer& lowerer)
      : call_(call),
        lowerer_(lowerer),
        builder_(lowerer.builder()),
        nodes_(builder_.entry().nodes),
        origin_(builder_.graph().AddOrigin(call.site().origin)) {}

  std::vector<Value> LowerIf();
  std::vector<Value> LowerLoop();
  std::vector<Value> LowerScan();

  Tensor Temporary(DType dtype, const Dims& shape) override {
    return call_.Temporary(dtype, shape);
  }

  void Emit(Op op, Attributes attributes,
            std::vector<Operand> operands) override {
    nodes_.push_back({op, std::move(attributes), std::move(operands), origin_});
  }

 private:
  // The steps of one arm, kept apart until both arms' results are known.
  struct Arm {
    std::vector<Node> steps;
    std::vector<Value> outputs;
    size_t first_storage = 0;
  };

  std::vector<Value> LowerBody(const char* attribute,
                               const std::vector<Value>& inputs,
                               size_t output_count);
  Value AddResult(size_t index, Type type, const Dims& shape);
  void EmitOpaque(std::vector<Operand> operands) {
    nodes_.push_back(OpaqueStep(call_, std::move(operands), origin_));
  }
  std::vector<Node> TakeStepsFrom(size_t begin);
  void Append(std::vector<Node> steps) {
    std::ranges::move(steps, std::back_inserter(nodes_));
  }

  Arm LowerArm(const char* attribute);
  Value JoinedResult(size_t index, const Value& first, const Value& second);
  void AppendArm(Arm arm, const std::vector<Value>& results);

  std::vector<Value> StartCarried(size_t first_input, size_t count);
  void Carry(const std::vector<Value>& carried, std::vector<Value> next);
  Value Stack(size_t index, const Value& item, int64_t axis, bool reversed,
              int64_t count, VariableId variable);
  int64_t BoundOnIterations(size_t carried, llvm::ArrayRef<Value> items);
  Node Opener(Op op, std::vector<Operand> operands = {}) const {
    return {.op = op, .operands = std::move(operands), .origin = origin_};
  }

  Call& call_;
  Lowerer& lowerer_;
  Builder& builder_;
  std::vector<Node>& nodes_;
  OriginId origin_;
};

Tensor AsScalar(const Value& value, DType dtype, const char* what) {
  if (value.type != dtype || ElementCount(value.shape) != 1) {
    Refuse("its {0} is {1}, not one {2}", what, Describe(value),
           std::string(DTypeName(dtype)));
  }
  return *Reshape(value.tensor, {});
}

bool HaveSameForm(const Value& a, const Value& b) {
  return a.type == b.type && a.shape == b.shape;
}

// The item of `x` along `axis` that an iteration sees.
Tensor ItemOf(Tensor x, size_t axis, bool reversed, VariableId variable) {
  const int64_t count = x.shape[axis];
  if (ElementCount(x.shape) == 0) return Select(x, axis, int64_t{0});
  if (reversed) x = Slice(x, axis, count - 1, count, -1);
  return Select(x, axis, variable);
}

int64_t EntryOrZero(const Dims& list, size_t index) {
  return index < list.size() ? list[index] : 0;
}

std::vector<Value> Region::LowerBody(const char* attribute,
                                     const std::vector<Value>& inputs,
                                     size_t output_count) {
  const BoundAttributes& attributes = call_.site().attributes;
  const auto found = attributes.find(attribute);
  if (found == attributes.end() ||
      found->second.attribute->graphs.size() != 1) {
    Refuse("it has no graph '{0}'", attribute);
  }
  const SourceGraph& graph = found->second.attribute->graphs.front();
  if (graph.inputs.size() != inputs.size() ||
      graph.outputs.size() != output_count) {
    Refuse("'{0}' has {1} inputs and {2} outputs instead of {3} and {4}",
           attribute, graph.inputs.size(), graph.outputs.size(), inputs.size(),
           output_count);
  }
  Scope scope(graph, *found->second.scope);
  for (size_t i = 0; i < inputs.size(); ++i) {
    scope.Bind(graph.inputs[i].name, inputs[i]);
  }
  return lowerer_.LowerGraph(scope);
}

Value Region::AddResult(size_t index, Type type, const Dims& shape) {
  const Site& site = call_.site();
  return builder_.Add(
      call_.Wants(index) ? site.ResultName(index) : site.origin.name, type,
      shape);
}

std::vector<Node> Region::TakeStepsFrom(size_t begin) {
  const auto first = nodes_.begin() + static_cast<ptrdiff_t>(begin);
  std::vector<Node> steps(std::make_move_iterator(first),
                          std::make_move_iterator(nodes_.end()));
  nodes_.erase(first, nodes_.end());
  return steps;
}

Region::Arm Region::LowerArm(const char* attribute) {
  const size_t begin = nodes_.size();
  Arm arm{.first_storage = builder_.graph().storages.size()};
  arm.outputs = LowerBody(attribute, {}, call_.result_count());
  arm.steps = TakeStepsFrom(begin);
  return arm;
}

// Large enough for either arm's.
Value Region::JoinedResult(size_t index, const Value& first,
                           const Value& second) {
  if (first.type != second.type || first.shape.size() != second.shape.size()) {
    Refuse(
        "its arms give {0} and {1} as output {2}; make the condition a "
        "constant, or the types and ranks agree",
        Describe(first), Describe(second), index);
  }
  Dims shape = first.shape;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    shape[axis] = std::max(shape[axis], second.shape[axis]);
  }
  return AddResult(index, first.type, shape);
}

void Region::AppendArm(Arm arm, const std::vector<Value>& results) {
  // An output that fills a storage of the arm's own is computed in the result.
  std::map<StorageId, StorageId> moved;
  for (size_t i = 0; i < results.size(); ++i) {
    const Tensor& x = arm.outputs[i].tensor;
    const Storage& storage = builder_.graph().storage(x.storage);
    const StorageId result = results[i].tensor.storage;
    if (Index(x.storage) >= arm.first_storage &&
        storage.space == Space::kArena && IsContiguous(x.layout()) &&
        HaveSameForm(arm.outputs[i], results[i]) && x.offset == 0 &&
        storage.size_bytes() == builder_.graph().storage(result).size_bytes()) {
      moved.emplace(x.storage, result);
    }
  }
  const auto move = [&](Tensor& x) {
    if (moved.contains(x.storage)) x.storage = moved[x.storage];
  };
  for (Node& step : arm.steps) {
    for (Operand& operand : step.operands) {
      if (operand.present()) move(operand.tensor);
    }
  }
  Append(std::move(arm.steps));
  for (size_t i = 0; i < results.size(); ++i) {
    Tensor& x = arm.outputs[i].tensor;
    const Tensor& y = results[i].tensor;
    move(x);
    if (!HaveSameForm(arm.outputs[i], results[i])) {
      EmitOpaque({Read(x), Write(y)});
    } else if (x.storage != y.storage) {
      Copy(*this, x, y);
    }
  }
}

std::vector<Value> Region::LowerIf() {
  const Tensor condition =
      AsScalar(call_.ValueOf(0), DType::kBool, "condition");
  if (call_.IsConstant(0)) {
    return LowerBody(
        call_.ConstantNumber(0).integer != 0 ? "then_branch" : "else_branch",
        {}, call_.result_count());
  }
  lowerer_.OpenRegion(Opener(Op::kIf, {Read(condition)}));
  Arm first = LowerArm("then_branch");
  Arm second = LowerArm("else_branch");
  std::vector<Value> results;
  for (size_t i = 0; i < call_.result_count(); ++i) {
    results.push_back(JoinedResult(i, first.outputs[i], second.outputs[i]));
  }
  AppendArm(std::move(first), results);
  Emit(Op::kElse, {}, {});
  AppendArm(std::move(second), results);
  lowerer_.CloseRegion(origin_);
  return results;
}

// The first results, each starting as a copy of an input.
std::vector<Value> Region::StartCarried(size_t first_input, size_t count) {
  if (count > call_.result_count()) {
    Refuse("it carries {0} values, but has fewer outputs", count);
  }
  std::vector<Value> carried;
  for (size_t i = 0; i < count; ++i) {
    const Value& initial = call_.ValueOf(first_input + i);
    carried.push_back(AddResult(i, initial.type, initial.shape));
    Copy(*this, initial.tensor, carried.back().tensor);
  }
  return carried;
}

// All take their next values at once, so a view of one is saved first.
void Region::Carry(const std::vector<Value>& carried, std::vector<Value> next) {
  std::set<StorageId> storages;
  for (const Value& value : carried) storages.insert(value.tensor.storage);
  for (size_t i = 0; i < carried.size(); ++i) {
    if (!HaveSameForm(carried[i], next[i])) {
      Refuse(
          "an iteration turns '{0}' from {1} into {2}; carry a tensor of the "
          "final shape instead",
          builder_.graph().storage(carried[i].tensor.storage).name,
          Describe(carried[i]), Describe(next[i]));
    }
    Tensor& x = next[i].tensor;
    if (x == carried[i].tensor || !storages.contains(x.storage)) continue;
    const Tensor saved = Temporary(x.dtype, x.shape);
    Copy(*this, x, saved);
    x = saved;
  }
  for (size_t i = 0; i < carried.size(); ++i) {
    if (next[i].tensor == carried[i].tensor) continue;
    Copy(*this, next[i].tensor, carried[i].tensor);
  }
}

// The result that holds `item` of each iteration along a new axis.
Value Region::Stack(size_t index, const Value& item, int64_t axis,
                    bool reversed, int64_t count, VariableId variable) {
  if (item.type.packed()) Refuse("it cannot stack {0}", Describe(item));
  const size_t place = CheckAxis(axis, item.shape.size() + 1);
  Dims shape = item.shape;
  shape.insert(shape.begin() + place, count);
  Value stack = AddResult(index, item.type, shape);
  Copy(*this, item.tensor, ItemOf(stack.tensor, place, reversed, variable));
  return stack;
}

// For a loop whose count is data: the length of what it stacks.
int64_t Region::BoundOnIterations(size_t carried, llvm::ArrayRef<Value> items) {
  for (size_t i = 0; i < items.size(); ++i) {
    if (!call_.Wants(carried + i)) continue;
    Dims shape = items[i].shape;
    shape.insert(shape.begin(), kUnknownExtent);
    call_.DeclarePartly(carried + i, items[i].type, shape);
    return SizeResult(call_, carried + i, lowerer_.dimensions(),
                      "it depends on the number of iterations")
        .shape.front();
  }
  // Two iterations need all that more would.
  return 2;
}

std::vector<Value> Region::LowerLoop() {
  std::optional<int64_t> limit;
  std::vector<Operand> controls(2);
  if (call_.Has(0)) {
    controls[0] = Read(AsScalar(call_.ValueOf(0), DType::kI64, "trip count"));
    if (call_.IsConstant(0)) {
      limit = std::max<int64_t>(call_.ConstantNumber(0).integer, 0);
    }
  }
  const Tensor going = Temporary(DType::kBool, {});
  const Tensor iteration = Temporary(DType::kI64, {});
  Fill(*this, iteration, 0);
  if (call_.Has(1)) {
    Copy(*this, AsScalar(call_.ValueOf(1), DType::kBool, "condition"), going);
  } else {
    Fill(*this, going, true);
  }
  controls[1] = Read(going);
  const size_t carried_count = std::max<size_t>(call_.input_count(), 2) - 2;
  std::vector<Value> results = StartCarried(2, carried_count);

  // The body sees a true condition, so one that it passes on is a constant. It
  // is lowered before the count is known, within the two regions it may need.
  const size_t begin = nodes_.size();
  const Tensor yes = call_.Literal(DType::kBool, {}, {true});
  std::vector<Value> inputs = {Value::Of(iteration), Value::Of(yes)};
  llvm::append_range(inputs, results);
  lowerer_.OpenRegion(Opener(Op::kLoop));
  lowerer_.OpenRegion(Opener(Op::kIf));
  const std::vector<Value> outputs =
      LowerBody("body", inputs, call_.result_count() + 1);
  std::vector<Node> body = TakeStepsFrom(begin + 2);
  lowerer_.CloseRegion(origin_);
  lowerer_.CloseRegion(origin_);
  nodes_.resize(begin);

  const Tensor goes_on = AsScalar(outputs[0], DType::kBool, "body's condition");
  const auto is_true = [&](const Tensor& x) {
    return builder_.IsConstant(x) && builder_.Numbers(x).front().integer != 0;
  };
  // Without a condition, the standard ignores the body's; ONNX Runtime obeys
  // it, and exporters rely on that.
  const bool counted =
      (!call_.Has(1) || is_true(call_.In(1))) && is_true(goes_on);
  const auto items =
      llvm::ArrayRef<Value>(outputs).drop_front(carried_count + 1);
  if (limit > (counted ? kMaxIterations : kMaxSkippedIterations)) limit.reset();
  const bool runs = limit && (counted || items.empty());
  const bool guarded = runs && !counted;
  const int64_t count =
      limit ? *limit : BoundOnIterations(carried_count, items);
  if (count > kMaxIterations) Refuse("{0} iterations are too many", count);
  if (!runs) EmitOpaque(std::move(controls));

  const size_t opened = nodes_.size();
  Node opener = Opener(Op::kLoop);
  const VariableId variable = lowerer_.LoopIndex(std::max<int64_t>(count, 1));
  opener.attributes.variable = Index(variable);
  lowerer_.OpenRegion(std::move(opener));
  if (guarded) lowerer_.OpenRegion(Opener(Op::kIf, {Read(going)}));
  Append(std::move(body));
  std::vector<Value> stacks;
  for (size_t i = 0; i < items.size(); ++i) {
    stacks.push_back(
        Stack(carried_count + i, items[i], 0, false, count, variable));
  }
  if (!counted) Copy(*this, goes_on, going);
  Carry(results, {outputs.begin() + 1, outputs.end() - std::ssize(items)});
  Map(*this, Function::kAdd, {iteration, Scalar(1)}, iteration);
  if (guarded) lowerer_.CloseRegion(origin_);
  lowerer_.CloseRegion(origin_);
  if (count == 0) nodes_.resize(opened);
  llvm::append_range(results, stacks);
  return results;
}

std::vector<Value> Region::LowerScan() {
  if (call_.opset() < 9) Refuse("convert the model to opset 9 or later");
  const int64_t scanned = call_.Int("num_scan_inputs");
  if (scanned < 1 || scanned > std::ssize(call_.site().inputs)) {
    Refuse("num_scan_inputs is {0}, of {1} inputs", scanned,
           call_.input_count());
  }
  const size_t carried_count = call_.input_count() - scanned;
  const std::vector<Value> carried = StartCarried(0, carried_count);
  std::vector<Value> inputs = carried;
  int64_t count = 0;
  VariableId variable{};
  const Dims axes = call_.Ints("scan_input_axes");
  const Dims directions = call_.Ints("scan_input_directions");
  for (int64_t i = 0; i < scanned; ++i) {
    const Value& x = call_.ValueOf(carried_count + i);
    const size_t axis = CheckAxis(EntryOrZero(axes, i), x.shape.size());
    if (i == 0) {
      count = x.shape[axis];
      variable = lowerer_.LoopIndex(std::max<int64_t>(count, 1));
    }
    if (x.type.packed() || x.shape[axis] != count || count > kMaxIterations) {
      Refuse("it cannot take {0} items from {1}", count, Describe(x));
    }
    Tensor item =
        ItemOf(x.tensor, axis, EntryOrZero(directions, i) != 0, variable);
    // With no items, the body is lowered only for the shapes of its outputs.
    if (count == 0) item = Temporary(item.dtype, item.shape);
    inputs.push_back(Value::Of(item));
  }

  const size_t opened = nodes_.size();
  Node opener = Opener(Op::kLoop);
  opener.attributes.variable = Index(variable);
  lowerer_.OpenRegion(std::move(opener));
  std::vector<Value> outputs = LowerBody("body", inputs, call_.result_count());
  std::vector<Value> results = carried;
  const Dims output_axes = call_.Ints("scan_output_axes");
  const Dims output_directions = call_.Ints("scan_output_directions");
  for (size_t i = carried_count; i < outputs.size(); ++i) {
    results.push_back(
        Stack(i, outputs[i], EntryOrZero(output_axes, i - carried_count),
              EntryOrZero(output_directions, i - carried_count) != 0, count,
              variable));
  }
  outputs.resize(carried_count);
  Carry(carried, std::move(outputs));
  lowerer_.CloseRegion(origin_);
  if (count == 0) nodes_.resize(opened);
  return results;
}

}  // namespace

std::vector<Value> LowerControlFlow(Call& call, Lowerer& lowerer) {
  Region region(call, lowerer);
  if (call.op() == "If") return region.LowerIf();
  return call.op() == "Loop" ? region.LowerLoop() : region.LowerScan();
}

}  // namespace memplan::onnx
