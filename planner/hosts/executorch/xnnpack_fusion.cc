// XNNPACK's rewrites of a graph, in its order, as far as they change its
// memory. Those that depend on a constant's data, such as adding 0, are left
// out.
#include <algorithm>
#include <map>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "llvm/ADT/STLExtras.h"
#include "planner/hosts/executorch/xnnpack_graph.h"
#include "schema/support/error.h"

namespace memplan::pte::xnnpack {
namespace {

class Fuser {
 public:
  Fuser(Graph& graph, Budget& budget)
      : values_(graph.values),
        nodes_(graph.nodes),
        budget_(budget),
        links_(values_.size()) {
    for (uint32_t n = 0; n < nodes_.size(); ++n) {
      for (const uint32_t input : nodes_[n].inputs) {
        links_[input].readers.insert(n);
      }
      for (const uint32_t output : nodes_[n].outputs) links_[output].writer = n;
    }
    for (size_t v = 0; v < values_.size(); ++v) {
      links_[v].fixed_shape = values_[v].constant;
    }
  }

  llvm::Error Run() {
    RemoveUnread();
    for (uint32_t v = 0; v < values_.size(); ++v) FusePadOrCopy(v);
    ForEachNode(&Fuser::FuseIntoTable);
    do {
      changed_ = false;
      ForEachNode(&Fuser::Simplify);
      RemoveUnread();
      MEMPLAN_RETURN_IF_ERROR(budget_.Check(100 * nodes_.size()));
    } while (changed_);
    ForEachNode(&Fuser::QuantiseInside);
    RemoveUnread();
    std::erase_if(nodes_,
                  [](const Node& node) { return node.outputs.empty(); });
    return llvm::Error::success();
  }

 private:
  struct Links {
    std::optional<uint32_t> writer;
    std::set<uint32_t> readers;
    // XNNPACK knows the shape before it sees the inputs.
    bool fixed_shape = false;
  };

  void ForEachNode(void (Fuser::*visit)(uint32_t)) {
    for (uint32_t n = 0; n < nodes_.size() && !budget_.spent(); ++n) {
      if (!nodes_[n].outputs.empty()) (this->*visit)(n);
    }
  }

  bool HasOneReader(uint32_t value) const {
    return links_[value].readers.size() == 1 && !values_[value].is_output;
  }

  // The node that writes a value, if only one reads it.
  Node* PrivateWriter(uint32_t value) {
    const std::optional<uint32_t> writer = links_[value].writer;
    return writer && HasOneReader(value) ? &nodes_[*writer] : nullptr;
  }

  void SetInputs(uint32_t n, llvm::SmallVector<uint32_t, 3> inputs) {
    for (const uint32_t input : nodes_[n].inputs)
      links_[input].readers.erase(n);
    for (const uint32_t input : inputs) links_[input].readers.insert(n);
    nodes_[n].inputs = std::move(inputs);
    changed_ = true;
  }

  // A removed node has no outputs.
  void Remove(uint32_t n) {
    SetInputs(n, {});
    for (const uint32_t output : std::exchange(nodes_[n].outputs, {})) {
      links_[output].writer.reset();
    }
  }

  // The readers of a value read its writer's input instead.
  void Bypass(uint32_t value) {
    const uint32_t writer = *links_[value].writer;
    const uint32_t source = nodes_[writer].inputs[0];
    for (const uint32_t reader : std::exchange(links_[value].readers, {})) {
      auto inputs = nodes_[reader].inputs;
      std::ranges::replace(inputs, value, source);
      SetInputs(reader, std::move(inputs));
      budget_.Spend(100);
    }
    Remove(writer);
  }

  // The writer of a node's input writes the node's result instead.
  void Absorb(uint32_t n) {
    const uint32_t input = nodes_[n].inputs[0];
    const uint32_t result = nodes_[n].outputs[0];
    Remove(n);
    links_[result].writer = std::exchange(links_[input].writer, std::nullopt);
    std::ranges::replace(nodes_[*links_[result].writer].outputs, input, result);
  }

  void RemoveUnread() {
    const auto unread = [&](uint32_t value) {
      return links_[value].readers.empty() && !values_[value].is_output;
    };
    for (uint32_t n = nodes_.size(); n-- > 0;) {
      if (nodes_[n].outputs.size() == 1 && unread(nodes_[n].outputs[0])) {
        Remove(n);
      }
    }
  }

  void FusePadOrCopy(uint32_t value) {
    const Node* const writer = PrivateWriter(value);
    if (writer == nullptr) return;
    const uint32_t n = *links_[value].readers.begin();
    const Type type = values_[value].type;
    const bool pads = writer->pads_image_with_zeros &&
                      nodes_[n].kind == Kind::kConv &&
                      (type == Type::kF32 || type == Type::kInt8);
    if (nodes_[n].kind == Kind::kCopy) {
      Absorb(n);
    } else if (pads || writer->kind == Kind::kCopy) {
      Bypass(value);
    }
  }

  bool IsScalar(uint32_t value) const {
    return values_[value].constant && values_[value].elements() == 1;
  }

  bool HasBytes(uint32_t value) const {
    return values_[value].type == Type::kInt8;
  }

  // The one operand that an element-wise node's result depends on.
  std::optional<uint32_t> SoleOperand(const Node& node) const {
    if (node.kind == Kind::kUnary || node.kind == Kind::kClamp) {
      return node.inputs[0];
    }
    if (node.kind != Kind::kBinary && node.kind != Kind::kBound) {
      return std::nullopt;
    }
    for (const size_t i : {0, 1}) {
      if (IsScalar(node.inputs[1 - i]) && !values_[node.inputs[i]].constant) {
        return node.inputs[i];
      }
    }
    return std::nullopt;
  }

  // A chain of functions from bytes to bytes becomes one table.
  void FuseIntoTable(uint32_t first) {
    constexpr int kLongest = 10;
    constexpr int64_t kEntries = 256;
    const std::optional<uint32_t> source = SoleOperand(nodes_[first]);
    if (!source || !HasBytes(*source)) return;
    uint32_t last = first;
    uint32_t n = first;
    for (int length = 1; length < kLongest; ++length) {
      const uint32_t value = nodes_[n].outputs[0];
      if (!HasOneReader(value)) break;
      n = *links_[value].readers.begin();
      if (!SoleOperand(nodes_[n])) break;
      if (HasBytes(nodes_[n].outputs[0])) last = n;
    }
    if (last == first) return;
    // The chain runs once, in as much room as the blob's shapes ask for.
    for (n = first; n != last;) {
      const Value& result = values_[nodes_[n].outputs[0]];
      if (n == first || result.type != values_[nodes_[n].inputs[0]].type ||
          result.stored_elements < kEntries) {
        nodes_[last].tabulating_bytes += AlignedHeapBlock(
            BytesOf(result.type, std::max(result.stored_elements, kEntries)));
      }
      Remove(std::exchange(n, *links_[nodes_[n].outputs[0]].readers.begin()));
    }
    nodes_[last].kind = Kind::kUnary;
    SetInputs(last, {*source});
  }

  void SimplifyReshape(uint32_t n) {
    const Node& node = nodes_[n];
    const uint32_t result = node.outputs[0];
    if (llvm::is_contained(node.axes, 0)) return;
    links_[result].fixed_shape = true;
    const Node* const writer = PrivateWriter(node.inputs[0]);
    if (writer != nullptr && writer->kind == Kind::kReshape) {
      Bypass(node.inputs[0]);
    }
    const uint32_t input = node.inputs[0];
    if (links_[input].fixed_shape && HasOneReader(input) &&
        !values_[result].is_output &&
        (values_[input].constant ||
         values_[input].shape == values_[result].shape)) {
      values_[input].shape = values_[result].shape;
      Bypass(result);
    }
  }

  static bool Clamps(Kind kind) {
    return kind == Kind::kClamp || kind == Kind::kLinear ||
           kind == Kind::kConv || kind == Kind::kTransposedConv ||
           kind == Kind::kAveragePool || kind == Kind::kMaxPool;
  }

  static bool SwapsLastAxes(const Node& node) {
    const int64_t rank = std::ssize(node.axes);
    return node.kind == Kind::kTranspose && rank >= 2 &&
           node.axes[rank - 2] == rank - 1 && node.axes[rank - 1] == rank - 2 &&
           std::is_sorted(node.axes.begin(), node.axes.end() - 2);
  }

  void Simplify(uint32_t n) {
    Node& node = nodes_[n];
    const std::optional<uint32_t> operand = SoleOperand(node);
    if ((operand || node.kind == Kind::kBinary || node.kind == Kind::kBound) &&
        llvm::all_of(node.inputs,
                     [&](uint32_t v) { return links_[v].fixed_shape; })) {
      links_[node.outputs[0]].fixed_shape = true;
    }
    if (node.kind == Kind::kBound && operand &&
        values_[*operand].shape == values_[node.outputs[0]].shape) {
      node.kind = Kind::kClamp;
      SetInputs(n, {*operand});
    } else if (node.kind == Kind::kClamp) {
      const Node* const writer = PrivateWriter(node.inputs[0]);
      if (writer != nullptr && Clamps(writer->kind)) Absorb(n);
    } else if (node.kind == Kind::kReshape) {
      SimplifyReshape(n);
    } else if (node.kind == Kind::kLinear || node.kind == Kind::kMatmul) {
      const Node* const writer = PrivateWriter(node.inputs[1]);
      if (writer != nullptr && SwapsLastAxes(*writer) &&
          node.inputs[0] != node.inputs[1]) {
        Bypass(node.inputs[1]);
      }
    }
  }

  void QuantiseInside(uint32_t n) {
    Node& node = nodes_[n];
    const std::optional<uint32_t> writer = links_[node.inputs[0]].writer;
    if ((node.kind != Kind::kLinear && node.kind != Kind::kMatmul) || !writer ||
        nodes_[*writer].kind != Kind::kQuantise) {
      return;
    }
    auto inputs = node.inputs;
    inputs[0] = nodes_[*writer].inputs[0];
    SetInputs(n, std::move(inputs));
    node.quantises = true;
  }

  std::vector<Value>& values_;
  std::vector<Node>& nodes_;
  Budget& budget_;
  // By value.
  std::vector<Links> links_;
  bool changed_ = false;
};

class Widener {
 public:
  explicit Widener(Graph& graph)
      : values_(graph.values),
        widened_(values_.size()),
        ready_(values_.size()) {}

  std::vector<Node> Run(std::vector<Node> nodes) {
    for (Node& node : nodes) {
      if (node.kind == Kind::kResize || node.quantises ||
          llvm::any_of(node.inputs, [&](uint32_t v) { return widened_[v]; })) {
        Widen(std::move(node));
      } else {
        Schedule(std::move(node));
      }
    }
    nodes.clear();
    for (auto& [turn, scheduled] : turns_) llvm::append_range(nodes, scheduled);
    return nodes;
  }

 private:
  // XNNPACK appends the conversions to the nodes, then sweeps over them all
  // until each has had its operands. So a sweep has a turn for the model's
  // nodes, and an odd one for conversions.
  void Schedule(Node node, bool converts = false) {
    int64_t turn = 0;
    for (const uint32_t input : node.inputs)
      turn = std::max(turn, ready_[input]);
    if (turn % 2 != int64_t{converts}) ++turn;
    for (const uint32_t output : node.outputs) ready_[output] = turn;
    turns_[turn].push_back(std::move(node));
  }

  uint32_t WideCopy(uint32_t value) {
    Value copy = values_[value];
    copy.type = Type::kF32;
    copy.copied = copy.constant;
    copy.argument.reset();
    copy.is_output = false;
    values_.push_back(std::move(copy));
    widened_.push_back(false);
    ready_.push_back(0);
    return copies_[value] = values_.size() - 1;
  }

  void Widen(Node node) {
    for (uint32_t& input : node.inputs) {
      if (values_[input].type != Type::kF16) continue;
      if (!copies_.contains(input)) {
        const uint32_t copy = WideCopy(input);
        if (!values_[input].constant) {
          Schedule({.inputs = {input}, .outputs = {copy}}, /*converts=*/true);
        }
      }
      input = copies_[input];
    }
    const uint32_t result = node.outputs[0];
    if (values_[result].type != Type::kF16) {
      Schedule(std::move(node));
      return;
    }
    widened_[result] = true;
    if (!values_[result].argument) {
      values_[result].type = Type::kF32;
      Schedule(std::move(node));
      return;
    }
    const uint32_t copy = node.outputs[0] = WideCopy(result);
    Schedule(std::move(node));
    Schedule({.inputs = {copy}, .outputs = {result}}, /*converts=*/true);
  }

  std::vector<Value>& values_;
  // By value: whether its writer ran in f32 instead, and in which turn.
  std::vector<bool> widened_;
  std::vector<int64_t> ready_;
  std::map<uint32_t, uint32_t> copies_;
  std::map<int64_t, std::vector<Node>> turns_;
};

}  // namespace

void WidenHalves(Graph& graph) {
  graph.nodes = Widener(graph).Run(std::move(graph.nodes));
}

llvm::Error Fuse(Graph& graph, Budget& budget) {
  return Fuser(graph, budget).Run();
}

}  // namespace memplan::pte::xnnpack
