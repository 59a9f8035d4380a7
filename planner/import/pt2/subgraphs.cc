#include "planner/import/pt2/subgraphs.h"

#include <algorithm>
#include <functional>

#include "llvm/ADT/STLExtras.h"
#include "planner/import/common/arms.h"
#include "planner/import/pt2/lower.h"
#include "planner/ir/steps.h"

namespace memplan::pt2 {
namespace {

using Kind = Argument::Kind;
using Tensors = std::vector<Tensor>;

bool IsTensor(const Argument* leaf) { return leaf->kind == Kind::kTensor; }

Tensors Joined(Tensors first, const Tensors& second) {
  llvm::append_range(first, second);
  return first;
}

class Caller {
 public:
  Caller(const SourceNode& node, Builder& builder)
      : node_(node),
        builder_(builder),
        origin_(builder.graph().AddOrigin(OriginOf(builder.program(), node))),
        results_(LeavesOf(node.outputs)) {}

  // Grad mode does not change what is computed, and autocast shows in the types
  // of the results. The arguments after the subgraph are its inputs.
  void Inline() {
    const auto body = std::ranges::find_if(
        node_.arguments,
        [](const auto& named) { return named.argument.graph != nullptr; });
    const size_t position = body - node_.arguments.begin();
    const SourceGraph& graph = GraphAt(position);
    Pass(LeavesAt(position + 1, node_.arguments.size()),
         LeavesOf(graph.inputs));
    LowerNodes(graph, builder_);
    Pass(LeavesOf(graph.outputs), results_);
  }

  void Cond() {
    const std::optional<Branch> branch = AsBranch(node_);
    Expect(branch.has_value());
    const Tensors operands = TensorsOf(LeavesAt(3, node_.arguments.size()));
    if (const SourceGraph* taken = branch->Taken()) {
      BindAll(results_, Run(*taken, operands));
      return;
    }
    const Tensor condition = Condition(*branch->predicate);
    Tensors results;
    for (const Argument* leaf : results_) {
      results.push_back(builder_.AddFor(*leaf));
    }
    builder_.Open(
        {.op = Op::kIf, .operands = {Read(condition)}, .origin = origin_});
    LowerArm(*branch->arms[0], operands, results);
    builder_.Append({.op = Op::kElse, .origin = origin_});
    LowerArm(*branch->arms[1], operands, results);
    builder_.Close(origin_);
    BindAll(results_, results);
  }

  // map_impl(body, xs, captures)
  void Map() { OverRows({}, LeavesAt(1, 2), LeavesAt(2, 3)); }

  // scan(body, carried, xs, captures)
  void Scan() { OverRows(LeavesAt(1, 2), LeavesAt(2, 3), LeavesAt(3, 4)); }

  // while_loop(test, body, carried, captures). A plan's loops have fixed
  // counts, so the test feeds a step that nothing can run. One round needs all
  // the memory that any number of them do.
  void While() {
    const Leaves initial = LeavesAt(2, 3);
    Expect(initial.size() == results_.size());
    const Tensors carried = Carry(initial);
    const Tensors inputs = Joined(carried, TensorsOf(LeavesAt(3, 4)));
    OpenLoop(1);
    const size_t first_node = builder_.entry().nodes.size();
    Tensors test = Run(GraphAt(0), inputs);
    Expect(test.size() == 1);
    AppendUnrunnable("memplan.while_loop", {Read(test[0])});
    const Tensors next = Run(GraphAt(1), inputs);
    Expect(next.size() == carried.size());
    RefuseWrites(first_node, carried);
    Advance(next, carried);
    builder_.Close(origin_);
    BindAll(results_, carried);
  }

 private:
  void Expect(bool matches) const {
    if (matches) return;
    Refuse("'{0}' does not match its subgraph; export the model again",
           node_.target);
  }

  const SourceGraph& GraphAt(size_t position) const {
    if (position >= node_.arguments.size() ||
        !node_.arguments[position].argument.graph) {
      Refuse("'{0}' has no subgraph", node_.target);
    }
    return *node_.arguments[position].argument.graph;
  }

  Leaves LeavesAt(size_t begin, size_t end) const {
    Leaves leaves;
    for (size_t i = begin; i < std::min(end, node_.arguments.size()); ++i) {
      node_.arguments[i].argument.CollectLeaves(leaves);
    }
    return leaves;
  }

  Tensors TensorsOf(const Leaves& leaves) {
    Tensors tensors;
    for (const Argument* leaf : leaves) {
      tensors.push_back(builder_.TensorOf(*leaf, origin_));
    }
    return tensors;
  }

  void BindAll(const Leaves& leaves, const Tensors& tensors) {
    Expect(leaves.size() == tensors.size());
    for (size_t i = 0; i < leaves.size(); ++i) {
      builder_.Bind(*leaves[i], tensors[i]);
    }
  }

  // A wrapper may leave out its last results. Its numbers pass only where the
  // two lists agree; otherwise they stay unknown.
  void Pass(Leaves from, Leaves to) {
    if (!std::ranges::equal(from, to, {}, IsTensor, IsTensor)) {
      std::erase_if(from, std::not_fn(IsTensor));
      std::erase_if(to, std::not_fn(IsTensor));
      Expect(from.size() >= to.size());
      from.resize(to.size());
    }
    BindAll(to, TensorsOf(from));
  }

  Tensors Run(const SourceGraph& graph, const Tensors& inputs) {
    BindAll(LeavesOf(graph.inputs), inputs);
    LowerNodes(graph, builder_);
    return TensorsOf(LeavesOf(graph.outputs));
  }

  void Copy(const Tensor& from, const Tensor& to) {
    Node copy{.op = Op::kCopy,
              .operands = {Read(from), Write(to)},
              .origin = origin_};
    Expect(from.dtype == to.dtype && from.shape == to.shape);
    builder_.Append(std::move(copy));
  }

  void AppendUnrunnable(const char* kernel, std::vector<Operand> operands) {
    Node node{.operands = std::move(operands), .origin = origin_};
    node.attributes.kernel = kernel;
    builder_.Append(std::move(node));
  }

  Tensor Condition(const Argument& predicate) {
    Expect(IsTensor(&predicate) || predicate.run_number);
    const Tensor given = builder_.TensorOf(predicate, origin_);
    const std::optional<Tensor> x = Reshape(given, {});
    if (!x || !IsComputeType(x->dtype)) {
      Refuse("its predicate is {0}{1}, and must be one real number or bool",
             DTypeName(given.dtype), FormatShape(given.shape));
    }
    if (x->dtype == DType::kBool) return *x;
    Tensor flag = builder_.AddNumber("predicate", DType::kBool);
    builder_.Append({.op = Op::kCopy,
                     .operands = {Read(*x), Write(flag)},
                     .origin = origin_});
    return flag;
  }

  void LowerArm(const SourceGraph& graph, const Tensors& operands,
                const Tensors& results) {
    Arm arm(builder_.graph());
    const Tensors values = Run(graph, operands);
    Expect(values.size() == results.size());
    Tensors from;
    Tensors to;
    for (size_t i = 0; i < values.size(); ++i) {
      const Tensor& value = values[i];
      Expect(value.dtype == results[i].dtype &&
             value.rank() == results[i].rank());
      if (!IsTensor(results_[i]) ||
          !builder_.program().value(results_[i]->value).bounded) {
        Expect(value.shape == results[i].shape);
        from.push_back(value);
        to.push_back(results[i]);
        continue;
      }
      if (!std::ranges::equal(value.shape, results[i].shape,
                              std::less_equal<>())) {
        Refuse("an arm returns {0}, but --dim bounds that by {1}; raise it",
               FormatShape(value.shape), FormatShape(results[i].shape));
      }
      AppendUnrunnable("memplan.bounded_copy",
                       {Read(value), Write(results[i])});
    }
    arm.Yield(std::move(from), to, origin_);
  }

  // The first results, holding the values that they have before any round.
  Tensors Carry(const Leaves& initial) {
    Tensors carried;
    for (size_t i = 0; i < initial.size(); ++i) {
      const Tensor start = builder_.TensorOf(*initial[i], origin_);
      carried.push_back(IsTensor(results_[i])
                            ? builder_.AddFor(*results_[i])
                            : builder_.AddLike("carried", start));
      Copy(start, carried.back());
    }
    return carried;
  }

  // All at once: one's next value may be another's present one.
  void Advance(Tensors next, const Tensors& carried) {
    for (size_t i = 0; i < carried.size(); ++i) {
      if (next[i] != carried[i] && Holds(carried, next[i])) {
        next[i] = builder_.Snapshot(next[i], origin_);
      }
    }
    for (size_t i = 0; i < carried.size(); ++i) {
      if (next[i] != carried[i]) Copy(next[i], carried[i]);
    }
  }

  static bool Holds(const Tensors& tensors, const Tensor& view) {
    return std::ranges::find(tensors, view.storage, &Tensor::storage) !=
           tensors.end();
  }

  // The body has copies of these, so the originals would miss its writes.
  void RefuseWrites(size_t first_node, const Tensors& copies) {
    for (const Node& node :
         llvm::drop_begin(builder_.entry().nodes, first_node)) {
      for (const Operand& operand : node.operands) {
        if (Writes(operand.access) && Holds(copies, operand.tensor)) {
          Refuse("its body writes to an argument; clone that first");
        }
      }
    }
  }

  VariableId OpenLoop(int64_t count) {
    const VariableId index = builder_.LoopIndex(count);
    Node loop{.op = Op::kLoop, .origin = origin_};
    loop.attributes.variable = Index(index);
    builder_.Open(std::move(loop));
    return index;
  }

  // The body takes what is carried, a row of each of `xs` and the captures. It
  // returns what to carry on, and a row of each other result.
  void OverRows(const Leaves& initial, const Leaves& xs,
                const Leaves& captures) {
    const SourceGraph& body = GraphAt(0);
    const Leaves parameters = LeavesOf(body.inputs);
    Expect(initial.size() <= results_.size() &&
           parameters.size() == initial.size() + xs.size() + captures.size());
    const Tensors carried = Carry(initial);
    const Tensors captured = TensorsOf(captures);
    const Tensors sources = TensorsOf(xs);
    Tensors stacks;
    for (const Argument* leaf : llvm::drop_begin(results_, initial.size())) {
      stacks.push_back(builder_.AddFor(*leaf));
    }
    const int64_t count = RowCount(Joined(sources, stacks));
    if (count == 0) {
      for (const Tensor& stack : stacks) {
        Node fill = FillNode(stack, 0);
        fill.origin = origin_;
        builder_.Append(std::move(fill));
      }
      BindAll(results_, Joined(carried, stacks));
      return;
    }
    const VariableId index = OpenLoop(count);
    // Rows are copied, so that no rule meets a view that moves.
    Tensors copies = carried;
    for (const Tensor& source : sources) {
      copies.push_back(builder_.AddFor(*parameters[copies.size()]));
      Copy(Row(source, index), copies.back());
    }
    const size_t first_node = builder_.entry().nodes.size();
    const Tensors values = Run(body, Joined(copies, captured));
    Expect(values.size() == results_.size());
    RefuseWrites(first_node, copies);
    for (size_t i = 0; i < stacks.size(); ++i) {
      Copy(values[carried.size() + i], Row(stacks[i], index));
    }
    Advance(values, carried);
    builder_.Close(origin_);
    BindAll(results_, Joined(carried, stacks));
  }

  int64_t RowCount(const Tensors& tensors) const {
    if (tensors.empty()) Refuse("nothing says how often its body runs");
    for (const Tensor& x : tensors) {
      Expect(x.rank() > 0 && x.shape[0] == tensors[0].shape[0]);
    }
    return tensors[0].shape[0];
  }

  // An empty row has nowhere to move to.
  static Tensor Row(const Tensor& x, VariableId index) {
    return ElementCount(x.shape) == 0 ? Select(x, 0, 0) : Select(x, 0, index);
  }

  const SourceNode& node_;
  Builder& builder_;
  OriginId origin_;
  Leaves results_;
};

}  // namespace

bool InlineWrapper(const SourceNode& node, Builder& builder) {
  if (node.target != "higher_order.wrap_with_set_grad_enabled" &&
      node.target != "higher_order.wrap_with_autocast") {
    return false;
  }
  Caller(node, builder).Inline();
  return true;
}

bool LowerControlFlow(const SourceNode& node, Builder& builder) {
  constexpr std::pair<const char*, void (Caller::*)()> kOperators[] = {
      {"higher_order.cond", &Caller::Cond},
      {"higher_order.map_impl", &Caller::Map},
      {"higher_order.scan", &Caller::Scan},
      {"higher_order.while_loop", &Caller::While}};
  for (const auto& [target, lower] : kOperators) {
    if (node.target != target) continue;
    Caller caller(node, builder);
    (caller.*lower)();
    return true;
  }
  return false;
}

}  // namespace memplan::pt2
