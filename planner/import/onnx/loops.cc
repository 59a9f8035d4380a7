// Loop, Scan and SequenceMap.

#include <algorithm>
#include <optional>
#include <utility>

#include "llvm/ADT/STLExtras.h"
#include "planner/import/onnx/control_flow.h"

namespace memplan::onnx {
namespace {

// A loop that ends early runs its other iterations empty, so its limit must be
// modest. Exporters write the largest integer for no limit.
constexpr int64_t kMaxSkippedIterations = 1 << 20;
constexpr int64_t kMaxIterations = INT32_MAX;
constexpr int64_t kMaxUnrolledIterations = 1024;

// The item of `x` along `axis` that an iteration sees.
Tensor ItemOf(const Tensor& x, size_t axis, bool reversed,
              VariableId variable) {
  const bool turns = reversed && ElementCount(x.shape) > 0;
  return SliceOfIteration(turns ? Reverse(x, axis) : x, axis, variable);
}

int64_t EntryOrZero(const Dims& list, size_t index) {
  return index < list.size() ? list[index] : 0;
}

class Repetition : public Region {
 public:
  using Region::Region;

  OnnxValues LowerLoop() {
    if (UsesSequences()) {
      const size_t start = nodes_.size();
      if (auto unrolled = Unroll()) return *std::move(unrolled);
      nodes_.resize(start);
    }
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
    Fill(iteration, 0);
    if (call_.Has(1)) {
      Copy(AsScalar(call_.ValueOf(1), DType::kBool, "condition"), going);
    } else {
      Fill(going, true);
    }
    controls[1] = Read(going);
    const size_t carried_count = std::max<size_t>(call_.input_count(), 2) - 2;
    OnnxValues results = StartCarried(2, carried_count);

    // The body sees a true condition, so one that it passes on is a constant.
    // It is lowered before the count is known, within the two regions it may
    // need.
    const size_t begin = nodes_.size();
    const Tensor yes = call_.Literal(DType::kBool, {}, {true});
    OnnxValues inputs = {OnnxValue::Of(iteration), OnnxValue::Of(yes)};
    llvm::append_range(inputs, results);
    BeginLoop({});
    BeginIf(going);
    const OnnxValues outputs =
        LowerBody("body", inputs, call_.result_count() + 1);
    std::vector<Node> body = TakeStepsFrom(begin + 2);
    End();
    End();
    nodes_.resize(begin);

    const Tensor goes_on =
        AsScalar(outputs[0], DType::kBool, "body's condition");
    // Without a condition, the standard ignores the body's; ONNX Runtime obeys
    // it, and exporters rely on that.
    const bool counted = (!call_.Has(1) || KnownTruth(call_.In(1)) == true) &&
                         KnownTruth(goes_on) == true;
    const auto items =
        llvm::ArrayRef<OnnxValue>(outputs).drop_front(carried_count + 1);
    if (limit > (counted ? kMaxIterations : kMaxSkippedIterations))
      limit.reset();
    const bool runs = limit && (counted || items.empty());
    const bool guarded = runs && !counted;
    const OnnxValue bound = limit ? OnnxValue{.shape = {*limit}}
                                  : BoundOnIterations(carried_count, items);
    const int64_t count = bound.shape.front();
    if (count > kMaxIterations) Refuse("{0} iterations are too many", count);
    if (!runs) EmitOpaque(std::move(controls));

    const size_t opened = nodes_.size();
    const VariableId variable = LoopIndex(std::max<int64_t>(count, 1));
    BeginLoop(variable);
    if (guarded) BeginIf(going);
    Append(std::move(body));
    OnnxValues stacks;
    for (size_t i = 0; i < items.size(); ++i) {
      stacks.push_back(
          Stack(carried_count + i, items[i], 0, false, count, variable));
      stacks.back().sizing.Merge(bound.sizing);
      // It may end before its limit.
      if (!counted) stacks.back().sizing.Merge({Sizing::kStated});
    }
    if (!counted) Copy(goes_on, going);
    Advance(results, llvm::ArrayRef<OnnxValue>(outputs).drop_front());
    Map(Function::kAdd, {iteration, Scalar(1)}, iteration);
    if (guarded) End();
    End();
    if (count == 0) nodes_.resize(opened);
    llvm::append_range(results, stacks);
    return results;
  }

  OnnxValues LowerScan() {
    if (call_.opset() < 9) Refuse("convert the model to opset 9 or later");
    const int64_t scanned = call_.Int("num_scan_inputs");
    if (scanned < 1 || scanned > std::ssize(call_.site().inputs)) {
      Refuse("num_scan_inputs is {0}, of {1} inputs", scanned,
             call_.input_count());
    }
    const size_t carried_count = call_.input_count() - scanned;
    const OnnxValues carried = StartCarried(0, carried_count);
    OnnxValues inputs = carried;
    int64_t count = 0;
    VariableId variable{};
    const Dims axes = call_.Ints("scan_input_axes");
    const Dims directions = call_.Ints("scan_input_directions");
    for (int64_t i = 0; i < scanned; ++i) {
      const OnnxValue& x = call_.ValueOf(carried_count + i);
      const size_t axis = CheckAxis(EntryOrZero(axes, i), x.shape.size());
      if (i == 0) {
        count = x.shape[axis];
        variable = LoopIndex(std::max<int64_t>(count, 1));
      }
      if (x.type.packed() || x.shape[axis] != count || count > kMaxIterations) {
        Refuse("it cannot take {0} items from {1}", count, Describe(x));
      }
      Tensor item =
          ItemOf(x.tensor, axis, EntryOrZero(directions, i) != 0, variable);
      // With no items, the body is lowered only for the shapes of its outputs.
      if (count == 0) item = call_.Temporary(item.dtype, item.shape);
      inputs.push_back(OnnxValue::Of(item));
      inputs.back().sizing = x.sizing;
    }

    const size_t opened = nodes_.size();

    BeginLoop(variable);
    OnnxValues outputs = LowerBody("body", inputs, call_.result_count());
    OnnxValues results = carried;
    const Dims output_axes = call_.Ints("scan_output_axes");
    const Dims output_directions = call_.Ints("scan_output_directions");
    for (size_t i = carried_count; i < outputs.size(); ++i) {
      results.push_back(
          Stack(i, outputs[i], EntryOrZero(output_axes, i - carried_count),
                EntryOrZero(output_directions, i - carried_count) != 0, count,
                variable));
    }
    Advance(carried, outputs);
    End();
    if (count == 0) nodes_.resize(opened);
    return results;
  }

  OnnxValues LowerMap() {
    const size_t length = call_.ItemsOf(0).size();
    std::vector<OnnxValues> columns(call_.result_count());
    for (size_t item = 0; item < length; ++item) {
      OnnxValues inputs;
      for (size_t i = 0; i < call_.input_count(); ++i) {
        const OnnxValue& input = call_.ValueOrSequence(i);
        if (input.items && input.items->size() != length) {
          RefuseShapes("it maps sequences of {0} and {1}", length,
                       input.items->size());
        }
        inputs.push_back(input.items ? (*input.items)[item] : input);
        inputs.back().sizing.Merge(input.sizing);
      }
      const OnnxValues outputs = LowerBody("body", inputs, columns.size());
      for (size_t i = 0; i < columns.size(); ++i)
        columns[i].push_back(outputs[i]);
    }
    OnnxValues results;
    for (OnnxValues& column : columns) {
      results.push_back(OnnxValue::Sequence(std::move(column)));
    }
    return results;
  }

 private:
  // The first results, each starting as a copy of an input.
  OnnxValues StartCarried(size_t first_input, size_t count) {
    if (count > call_.result_count()) {
      Refuse("it carries {0} values, but has fewer outputs", count);
    }
    OnnxValues carried;
    for (size_t i = 0; i < count; ++i) {
      const OnnxValue& initial = call_.ValueOrSequence(first_input + i);
      if (initial.items) {
        Refuse(
            "the sequence that it carries has no fixed size; constants must "
            "end "
            "the loop, within {0} iterations",
            kMaxUnrolledIterations);
      }
      carried.push_back(AddResult(i, initial.type, initial.shape));
      carried.back().sizing = initial.sizing;
      Copy(initial.tensor, carried.back().tensor);
    }
    return carried;
  }

  void Advance(const OnnxValues& carried, llvm::ArrayRef<OnnxValue> next) {
    std::vector<Tensor> from;
    std::vector<Tensor> to;
    for (size_t i = 0; i < carried.size(); ++i) {
      if (!HaveSameForm(carried[i], next[i])) {
        Refuse(
            "an iteration turns '{0}' from {1} into {2}; carry a tensor of the "
            "final shape instead",
            importer_.graph().storage(carried[i].tensor.storage).name,
            Describe(carried[i]), Describe(next[i]));
      }
      from.push_back(next[i].tensor);
      to.push_back(carried[i].tensor);
    }
    Carry(std::move(from), to);
  }

  // The result that holds `item` of each iteration along a new axis.
  OnnxValue Stack(size_t index, const OnnxValue& item, int64_t axis,
                  bool reversed, int64_t count, VariableId variable) {
    if (item.items || item.type.packed())
      Refuse("it cannot stack {0}", Describe(item));
    const size_t place = CheckAxis(axis, item.shape.size() + 1);
    OnnxValue stack =
        AddResult(index, item.type, WithAxis(item.shape, place, count));
    stack.sizing = item.sizing;
    Copy(item.tensor, ItemOf(stack.tensor, place, reversed, variable));
    return stack;
  }

  // For a loop whose count is data: a value whose first axis is the length of
  // what it stacks.
  OnnxValue BoundOnIterations(size_t carried, llvm::ArrayRef<OnnxValue> items) {
    for (size_t i = 0; i < items.size(); ++i) {
      if (!call_.Wants(carried + i)) continue;
      call_.DeclarePartly(carried + i, items[i].type,
                          WithAxis(items[i].shape, 0, kUnknownExtent));
      return SizeResult(call_, carried + i, lowerer_.dimensions(),
                        "it depends on the number of iterations");
    }
    // Two iterations need all that more would.
    return {.shape = {2}};
  }

  bool UsesSequences() {
    const auto is_sequence = [](const std::optional<OnnxValue>& value) {
      return value && value->items;
    };
    const BoundAttribute& body = FindBody("body");
    return llvm::any_of(call_.site().inputs, is_sequence) ||
           llvm::any_of(body.attribute->graphs.front().captures,
                        [&](const std::string& name) {
                          return body.scope->IsSequence(name);
                        });
  }

  OnnxValue StackUnrolled(size_t index, const OnnxValues& items) {
    const OnnxValue& first = items.front();
    OnnxValue stack = AddResult(index, first.type,
                                WithAxis(first.shape, 0, std::ssize(items)));
    for (int64_t i = 0; i < std::ssize(items); ++i) {
      if (first.type.packed() || !HaveSameForm(first, items[i])) {
        Refuse("it cannot stack {0} and {1}", Describe(first),
               Describe(items[i]));
      }
      Copy(items[i].tensor, Select(stack.tensor, 0, i));
      stack.sizing.Merge(items[i].sizing);
    }
    return stack;
  }

  // Lowers the body for each iteration, so that its index is a constant and
  // what it carries may grow. Nothing unless constants end the loop soon.
  std::optional<OnnxValues> Unroll() {
    if (call_.Has(0) && !call_.IsConstant(0)) return {};
    const int64_t limit =
        call_.Has(0) ? call_.ConstantNumber(0).integer : INT64_MAX;
    const OnnxValue yes =
        OnnxValue::Of(call_.Literal(DType::kBool, {}, {true}));
    OnnxValue going = call_.Has(1) ? call_.ValueOf(1) : yes;
    OnnxValues carried;
    for (size_t i = 2; i < call_.input_count(); ++i) {
      carried.push_back(call_.ValueOrSequence(i));
    }
    if (carried.size() > call_.result_count()) return {};
    std::vector<OnnxValues> stacked(call_.result_count() - carried.size());
    for (int64_t turn = 0; turn < limit; ++turn) {
      const auto goes = KnownTruth(AsScalar(going, DType::kBool, "condition"));
      if (!goes) return {};
      if (!*goes) break;
      if (turn == kMaxUnrolledIterations) return {};
      OnnxValues inputs = {
          OnnxValue::Of(call_.Literal(DType::kI64, {}, {turn})), yes};
      llvm::append_range(inputs, carried);
      const OnnxValues outputs =
          LowerBody("body", inputs, call_.result_count() + 1);
      going = outputs.front();
      std::copy_n(outputs.begin() + 1, carried.size(), carried.begin());
      for (size_t i = 0; i < stacked.size(); ++i) {
        stacked[i].push_back(outputs[1 + carried.size() + i]);
      }
    }
    for (const OnnxValues& items : stacked) {
      if (items.empty()) return {};
      carried.push_back(StackUnrolled(carried.size(), items));
    }
    for (OnnxValue& result : carried) result.sizing.Merge(going.sizing);
    return carried;
  }
};

}  // namespace

OnnxValues LowerRepetition(OnnxCall& call, Lowerer& lowerer) {
  Repetition region(call, lowerer);
  try {
    if (call.op() == "SequenceMap") return region.LowerMap();
    return call.op() == "Loop" ? region.LowerLoop() : region.LowerScan();
  } catch (const NodeMisfit& misfit) {
    // The body may never run, so the arm around it is not impossible.
    throw NodeMisfit(misfit.what(), /*is_certain=*/false);
  }
}

}  // namespace memplan::onnx
