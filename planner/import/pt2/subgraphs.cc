#include <algorithm>
#include <functional>

#include "llvm/ADT/STLExtras.h"
#include "planner/build/region_builder.h"
#include "planner/import/pt2/lower.h"

namespace memplan::pt2 {
namespace {

using Kind = Argument::Kind;
using Tensors = std::vector<Tensor>;

Tensors Joined(Tensors first, const Tensors& second) {
  llvm::append_range(first, second);
  return first;
}

// One call of an operator that has subgraphs.
class Caller : RegionBuilder {
 public:
  Caller(const SourceNode& node, ProgramImporter& importer)
      : RegionBuilder(importer, importer.OriginOf(node)),
        node_(node),
        importer_(importer),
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
    LowerNodes(graph, importer_);
    Pass(LeavesOf(graph.outputs), results_);
  }

  void Cond() {
    const std::optional<Branch> branch = AsBranch(node_);
    Expect(branch.has_value());
    const Tensors operands = TensorsOf(LeavesAt(3, node_.arguments.size()));
    if (const SourceGraph* taken = branch->Taken()) {
      return BindAll(results_, Run(*taken, operands));
    }
    const Tensor condition = Condition(*branch->predicate);
    Tensors results;
    for (const Argument* leaf : results_) {
      results.push_back(importer_.AddFor(*leaf));
    }
    BeginIf(condition);
    LowerArm(*branch->arms[0], operands, results);
    Else();
    LowerArm(*branch->arms[1], operands, results);
    End();
    BindAll(results_, results);
  }

  // scan(body, carried, xs, captures), or map_impl(body, xs, captures).
  // The body takes what is carried, a row of each of `xs` and the captures. It
  // returns what to carry on, and a row of each other result.
  void OverRows(bool carries) {
    const size_t first = carries ? 2 : 1;
    const Leaves initial = LeavesAt(1, first);
    const Leaves xs = LeavesAt(first, first + 1);
    const Leaves captures = LeavesAt(first + 1, first + 2);
    const SourceGraph& body = GraphAt(0);
    const Leaves parameters = LeavesOf(body.inputs);
    Expect(initial.size() <= results_.size() &&
           parameters.size() == initial.size() + xs.size() + captures.size());
    const Tensors carried = StartCarried(initial);
    const Tensors captured = TensorsOf(captures);
    const Tensors sources = TensorsOf(xs);
    Tensors stacks;
    for (const Argument* leaf : llvm::drop_begin(results_, initial.size())) {
      stacks.push_back(importer_.AddFor(*leaf));
    }
    const Tensors all = Joined(sources, stacks);
    if (all.empty()) Refuse("nothing says how often its body runs");
    for (const Tensor& x : all)
      Expect(x.rank() > 0 && x.shape[0] == all[0].shape[0]);
    const int64_t count = all[0].shape[0];
    if (count == 0) {
      for (const Tensor& stack : stacks) Fill(stack, 0);
      return BindAll(results_, Joined(carried, stacks));
    }
    const VariableId index = LoopIndex(count);
    BeginLoop(index);
    // Rows are copied, so that no rule meets a view that moves.
    Tensors copies = carried;
    for (const Tensor& source : sources) {
      copies.push_back(importer_.AddFor(*parameters[copies.size()]));
      CopyAlike(SliceOfIteration(source, 0, index), copies.back());
    }
    const size_t first_node = importer_.entry().nodes.size();
    const Tensors values = Run(body, Joined(copies, captured));
    Expect(values.size() == results_.size());
    RefuseWrites(first_node, copies);
    for (size_t i = 0; i < stacks.size(); ++i) {
      CopyAlike(values[carried.size() + i],
                SliceOfIteration(stacks[i], 0, index));
    }
    Advance(values, carried);
    End();
    BindAll(results_, Joined(carried, stacks));
  }

  // while_loop(test, body, carried, captures). A plan's loops have fixed
  // counts, so the test feeds a step that nothing can run. One round needs all
  // the memory that any number of them do.
  void While() {
    const Leaves initial = LeavesAt(2, 3);
    Expect(initial.size() == results_.size());
    const Tensors carried = StartCarried(initial);
    const Tensors inputs = Joined(carried, TensorsOf(LeavesAt(3, 4)));
    BeginLoop(LoopIndex(1));
    const size_t first_node = importer_.entry().nodes.size();
    Tensors test = Run(GraphAt(0), inputs);
    Expect(test.size() == 1);
    Emit(Op::kOpaque, {.kernel = "memplan.while_loop"}, {Read(test[0])});
    const Tensors next = Run(GraphAt(1), inputs);
    Expect(next.size() == carried.size());
    RefuseWrites(first_node, carried);
    Advance(next, carried);
    End();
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
      tensors.push_back(importer_.TensorOf(*leaf, origin()));
    }
    return tensors;
  }

  void BindAll(const Leaves& leaves, const Tensors& tensors) {
    Expect(leaves.size() == tensors.size());
    for (size_t i = 0; i < leaves.size(); ++i) {
      importer_.Bind(*leaves[i], tensors[i]);
    }
  }

  // A wrapper may leave out its last results. Its numbers pass only where the
  // two lists agree; otherwise they stay unknown.
  void Pass(Leaves from, Leaves to) {
    if (!std::ranges::equal(from, to, {}, &Argument::is_tensor,
                            &Argument::is_tensor)) {
      std::erase_if(from, std::not_fn(&Argument::is_tensor));
      std::erase_if(to, std::not_fn(&Argument::is_tensor));
      Expect(from.size() >= to.size());
      from.resize(to.size());
    }
    BindAll(to, TensorsOf(from));
  }

  Tensors Run(const SourceGraph& graph, const Tensors& inputs) {
    BindAll(LeavesOf(graph.inputs), inputs);
    LowerNodes(graph, importer_);
    return TensorsOf(LeavesOf(graph.outputs));
  }

  void ExpectAlike(const Tensor& a, const Tensor& b) const {
    Expect(a.dtype == b.dtype && a.shape == b.shape);
  }

  void CopyAlike(const Tensor& from, const Tensor& to) {
    ExpectAlike(from, to);
    Copy(from, to);
  }

  Tensor Condition(const Argument& predicate) {
    Expect(predicate.is_tensor() || predicate.run_number);
    const Tensor given = importer_.TensorOf(predicate, origin());
    const std::optional<Tensor> x = Reshape(given, {});
    if (!x || !IsComputeType(x->dtype)) {
      Refuse("its predicate is {0}{1}, and must be one real number or bool",
             DTypeName(given.dtype), FormatShape(given.shape));
    }
    if (x->dtype == DType::kBool) return *x;
    Tensor flag = importer_.AddNumber("predicate", DType::kBool);
    Copy(*x, flag);
    return flag;
  }

  void LowerArm(const SourceGraph& graph, const Tensors& operands,
                const Tensors& results) {
    const ArmStart arm = Here();
    const Tensors values = Run(graph, operands);
    Expect(values.size() == results.size());
    Tensors from;
    Tensors to;
    for (size_t i = 0; i < values.size(); ++i) {
      const Tensor& value = values[i];
      Expect(value.dtype == results[i].dtype &&
             value.rank() == results[i].rank());
      if (!results_[i]->is_tensor() ||
          !importer_.program().value(results_[i]->value).bounded) {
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
      Emit(Op::kOpaque, {.kernel = "memplan.bounded_copy"},
           {Read(value), Write(results[i])});
    }
    Yield(arm, std::move(from), to);
  }

  // The first results, holding the values that they have before any round.
  Tensors StartCarried(const Leaves& initial) {
    Tensors carried;
    for (size_t i = 0; i < initial.size(); ++i) {
      const Tensor start = importer_.TensorOf(*initial[i], origin());
      carried.push_back(results_[i]->is_tensor()
                            ? importer_.AddFor(*results_[i])
                            : importer_.AddLike("carried", start));
      CopyAlike(start, carried.back());
    }
    return carried;
  }

  void Advance(const Tensors& next, const Tensors& carried) {
    for (size_t i = 0; i < carried.size(); ++i)
      ExpectAlike(next[i], carried[i]);
    Carry(next, carried);
  }

  // The body has copies of these, so the originals would miss its writes.
  void RefuseWrites(size_t first_node, const Tensors& copies) {
    for (const Node& node :
         llvm::drop_begin(importer_.entry().nodes, first_node)) {
      for (const Operand& operand : node.operands) {
        if (Writes(operand.access) &&
            std::ranges::count(copies, operand.tensor.storage,
                               &Tensor::storage) > 0) {
          Refuse("its body writes to an argument; clone that first");
        }
      }
    }
  }

  const SourceNode& node_;
  ProgramImporter& importer_;

  Leaves results_;
};

}  // namespace

bool InlineWrapper(const SourceNode& node, ProgramImporter& importer) {
  if (node.target != "higher_order.wrap_with_set_grad_enabled" &&
      node.target != "higher_order.wrap_with_autocast") {
    return false;
  }
  Caller(node, importer).Inline();
  return true;
}

bool LowerControlFlow(const SourceNode& node, ProgramImporter& importer) {
  if (node.target == "higher_order.cond") {
    Caller(node, importer).Cond();
  } else if (node.target == "higher_order.while_loop") {
    Caller(node, importer).While();
  } else if (node.target == "higher_order.scan" ||
             node.target == "higher_order.map_impl") {
    Caller(node, importer)
        .OverRows(/*carries=*/node.target == "higher_order.scan");
  } else {
    return false;
  }
  return true;
}

}  // namespace memplan::pt2
