#include "planner/transform/differentiate/differentiate.h"

#include <algorithm>
#include <optional>
#include <set>
#include <utility>

#include "llvm/ADT/STLExtras.h"
#include "planner/analysis/use_lists.h"
#include "planner/build/derivatives.h"
#include "planner/build/node_writer.h"

namespace memplan {
namespace {

Tensor OnStorage(Tensor x, StorageId storage) {
  x.storage = storage;
  return x;
}

Tensor Swapped(const Tensor& x) {
  return Transpose(x, x.rank() - 2, x.rank() - 1);
}

class Differentiator {
 public:
  Differentiator(Graph& graph, std::vector<Node>& nodes,
                 std::span<const StorageId> variables)
      : out_(graph, nodes),
        variables_(variables.begin(), variables.end()),
        active_(variables_) {}

  void Follow(const Node& node) {
    const auto is_active = [&](const Operand& x) {
      return Reads(x.access) && Wants(x.tensor);
    };
    if (llvm::none_of(node.operands, is_active)) return;
    for (const Operand& result : node.operands) {
      if (Writes(result.access)) active_.insert(result.tensor.storage);
    }
  }

  std::map<StorageId, StorageId>& gradients() { return gradients_; }

  void GoBack(Node& node) {
    const auto result = llvm::find_if(
        node.operands, [](const Operand& x) { return Writes(x.access); });
    const std::optional<Tensor> g = GradientOf(result->tensor);
    if (!g) return;
    const Origin origin = out_.graph().origins[Index(node.origin)];
    out_.set_origin(out_.graph().AddOrigin(
        {origin.name + ".backward", origin.op + "_backward", origin.module}));
    const Tensor& x = node.operands[0].tensor;
    const uint32_t group = node.attributes.communicator;
    switch (node.op) {
      case Op::kCopy:
        return PassOn(x, *g);
      case Op::kElementwise:
        return Elementwise(node, *g);
      case Op::kMatmul:
        return Matmul(node, *g);
      case Op::kNorm:
        return Norm(node, *g);
      case Op::kAttention:
        return Attention(node, *g);
      case Op::kGather:
        return Gather(node, *g);
      case Op::kAllReduce:
        Require(node.attributes.reduction == Reduction::kSum);
        return PassOn(x, out_.AllReduce(*g, group));
      case Op::kAllGather:
        return PassOn(x, out_.ReduceScatter(*g, group));
      case Op::kReduceScatter:
        return PassOn(x, out_.AllGather(*g, group));
      default:
        throw Unsupported();
    }
  }

 private:
  bool Wants(const Tensor& x) const { return active_.contains(x.storage); }

  std::optional<Tensor> GradientOf(const Tensor& x) const {
    const auto found = gradients_.find(x.storage);
    if (found == gradients_.end()) return std::nullopt;
    return OnStorage(x, found->second);
  }

  // The same view of a new storage.
  Tensor Mirror(Tensor x, std::optional<DType> dtype = std::nullopt) {
    Require(CoversStorage(out_.graph(), Compact(x)));
    const Storage storage = out_.graph().storage(x.storage);
    x.dtype = dtype.value_or(x.dtype);
    return OnStorage(
        x, out_.New(storage.name + ".grad", dtype.value_or(storage.dtype),
                    storage.shape, BufferRole::kActivation)
               .storage);
  }

  // `part` is a mirror of x. Sums are new values, which may yet run in place.
  void Accumulate(const Tensor& x, const Tensor& part) {
    const Tensor whole = Compact(x);
    StorageId sum = part.storage;
    if (const std::optional<Tensor> earlier = GradientOf(whole)) {
      sum = Mirror(whole).storage;
      const Dims all = {ElementCount(whole.shape)};
      const auto flat = [&](StorageId id) {
        return Tensor{id, x.dtype, all, {1}};
      };
      out_.Map(Function::kAdd, {flat(earlier->storage), flat(part.storage)},
               flat(sum));
    }
    gradients_[x.storage] = sum;
  }

  // `g` is the gradient of each element of the view.
  void PassOn(const Tensor& x, const Tensor& g) {
    if (!Wants(x)) return;
    const Tensor whole = Compact(x);
    if (whole.shape == x.shape && SameElements(x.layout(), g.layout()) &&
        x.dtype == g.dtype && CoversStorage(out_.graph(), g) &&
        !variables_.contains(x.storage)) {
      return Accumulate(x, g);
    }
    const Tensor part = Mirror(whole);
    Dims repeated;
    for (int64_t axis = 0; axis < std::ssize(x.shape); ++axis) {
      if (whole.shape[axis] != x.shape[axis]) repeated.push_back(axis);
    }
    if (repeated.empty()) {
      out_.Copy(g, part);
    } else {
      out_.Reduce(Reduction::kSum, g, repeated, part);
    }
    Accumulate(x, part);
  }

  // `write` stores the gradient of each element of the view.
  void Contribute(const Tensor& x,
                  llvm::function_ref<void(const Tensor&)> write) {
    if (!Wants(x)) return;
    const bool repeats = Compact(x).shape != x.shape;
    const Tensor part = repeats ? out_.Temporary(x.dtype, x.shape) : Mirror(x);
    write(part);
    if (repeats) {
      PassOn(x, part);
    } else {
      Accumulate(x, part);
    }
  }

  static std::vector<Input> ArgumentsOf(const Node& node) {
    std::vector<Input> arguments;
    for (const Operand& operand :
         llvm::ArrayRef<Operand>(node.operands).drop_back()) {
      arguments.emplace_back(operand.tensor);
    }
    for (const fb::Literal& literal : node.attributes.literals) {
      arguments.insert(arguments.begin() + literal.slot(),
                       Scalar(literal.real()));
    }
    return arguments;
  }

  // `slope` gives argument i's gradient from the result's and the arguments.
  using Arguments = std::vector<Pointwise>;
  void ContributeSlope(
      const std::vector<Input>& x, size_t i, const Tensor& g,
      llvm::function_ref<Pointwise(const Pointwise&, const Arguments&)> slope) {
    const Tensor* const wanted = std::get_if<Tensor>(&x[i]);
    if (wanted == nullptr) return;
    // Along an axis that it reads backwards, the others are read so instead.
    const auto upright = [&](Tensor any) {
      for (size_t axis = 0; axis < any.rank(); ++axis) {
        if (wanted->strides[axis] < 0) any = Reverse(any, axis);
      }
      return any;
    };
    Arguments values;
    for (const Input& argument : x) {
      const Tensor* const tensor = std::get_if<Tensor>(&argument);
      values.push_back(tensor != nullptr
                           ? Pointwise(upright(*tensor))
                           : Pointwise(std::get<Scalar>(argument).real));
    }
    Contribute(upright(*wanted), [&](const Tensor& part) {
      slope(upright(g), values).Store(out_, part);
    });
  }

  void Elementwise(const Node& node, const Tensor& result) {
    const std::vector<Input> inputs = ArgumentsOf(node);
    const auto pass_on = [&](size_t i) {
      if (const Tensor* x = std::get_if<Tensor>(&inputs[i])) PassOn(*x, result);
    };
    const auto give = [&](size_t i, const auto& slope) {
      ContributeSlope(inputs, i, result, slope);
    };
    const auto product = [&](size_t a, size_t b) {
      give(b, [&](auto& g, auto& x) { return g * x[a]; });
      give(a, [&](auto& g, auto& x) { return g * x[b]; });
    };
    switch (const Function function = node.attributes.function) {
      case Function::kAdd:
        pass_on(0);
        return pass_on(1);
      case Function::kMul:
        return product(0, 1);
      case Function::kMulAdd:
        pass_on(0);
        return product(1, 2);
      case Function::kWhere:
        give(1, [](auto& g, auto& x) { return Choose(x[0], g, 0); });
        return give(2, [](auto& g, auto& x) { return Choose(x[0], 0, g); });
      default:
        return give(0, [&](auto& g, auto& x) {
          return ActivationGradient(function, g, x[0]);
        });
    }
  }

  // The product adds the earlier gradient itself.
  void ContributeProduct(const Tensor& x, Tensor a, Tensor b, double alpha) {
    if (!Wants(x)) return;
    Require(Compact(x).shape == x.shape);
    Tensor sum = Mirror(x);
    std::optional<Tensor> earlier = GradientOf(x);
    gradients_[x.storage] = sum.storage;
    // Libraries want the result's rows to be contiguous.
    if (sum.strides.back() != 1) {
      a = Swapped(std::exchange(b, Swapped(a)));
      sum = Swapped(sum);
      if (earlier) earlier = Swapped(*earlier);
    }
    out_.Emit(Op::kMatmul, {.alpha = alpha},
              {Read(a), Read(b), Optional(earlier), Write(sum)});
  }

  // The weight's comes first, so that the input's saved value can die.
  void Matmul(const Node& node, const Tensor& g) {
    const Tensor& a = node.operands[0].tensor;
    const Tensor& b = node.operands[1].tensor;
    if (node.operands[2].present()) {
      Require(node.attributes.beta == 1);
      PassOn(node.operands[2].tensor, g);
    }
    ContributeProduct(b, Swapped(a), g, node.attributes.alpha);
    ContributeProduct(a, g, Swapped(b), node.attributes.alpha);
  }

  // A result of the forward node with one number for each row of `x`.
  Tensor SaveRows(Node& node, size_t operand, const Tensor& x, DType dtype,
                  const char* suffix) {
    const Dims rows(x.shape.begin(), x.shape.end() - 1);
    Tensor saved =
        out_.New(out_.graph().origins[Index(node.origin)].name + suffix, dtype,
                 rows, BufferRole::kActivation);
    node.operands[operand] = Write(saved);
    return saved;
  }

  void Norm(Node& node, const Tensor& g) {
    Require(!node.attributes.centered && node.attributes.axes == 1 &&
            !node.operands[2].present());
    const Tensor& x = node.operands[0].tensor;
    const Operand& weight = node.operands[1];
    const Tensor scale =
        SaveRows(node, 5, x, std::max(x.dtype, DType::kF32), ".rstd");
    if (weight.present()) {
      Contribute(weight.tensor, [&](const Tensor& each) {
        (g * x * Unsqueeze(scale, scale.rank())).Store(out_, each);
      });
    }
    Contribute(x, [&](const Tensor& dx) {
      out_.Emit(Op::kNormBackward, node.attributes,
                {Read(g), Read(x), weight, {}, Read(scale), Write(dx)});
    });
  }

  void Attention(Node& node, const Tensor& g) {
    Require(!node.operands[3].present() || !Wants(node.operands[3].tensor));
    const Tensor y = node.operands[4].tensor;
    const Tensor totals = SaveRows(node, 5, y, DType::kF32, ".log_sum_exp");
    std::vector<Operand> operands = {Read(g)};
    operands.insert(operands.end(), node.operands.begin(),
                    node.operands.begin() + 4);
    operands.insert(operands.end(), {Read(y), Read(totals)});
    for (size_t i = 0; i < 3; ++i)
      operands.push_back(Write(Mirror(node.operands[i].tensor)));
    out_.Emit(Op::kAttentionBackward, node.attributes, operands);
    for (size_t i = 0; i < 3; ++i)
      Accumulate(node.operands[i].tensor, operands[7 + i].tensor);
  }

  // A variable's gradient is shared with nothing, so this adds into it.
  void Gather(const Node& node, const Tensor& g) {
    const Tensor& table = node.operands[0].tensor;
    Require(variables_.contains(table.storage));
    const Tensor whole = Compact(table);
    const std::optional<Tensor> earlier = GradientOf(whole);
    const Tensor gradient = earlier ? *earlier : Mirror(whole);
    gradients_[table.storage] = gradient.storage;
    // In 16 bits, a frequent index's sum would stop growing after a few hundred
    // terms.
    const DType wide = std::max(table.dtype, DType::kF32);
    const Tensor sums = wide == table.dtype ? gradient : Mirror(whole, wide);
    if (!earlier) {
      out_.Fill(sums, 0);
    } else if (sums != gradient) {
      out_.Copy(gradient, sums);
    }
    std::vector<Operand> operands = node.operands;
    operands.front() = Read(out_.Cast(g, wide));
    operands.back() = Update(OnStorage(table, sums.storage));
    operands.back().tensor.dtype = wide;
    Attributes attributes = node.attributes;
    attributes.accumulate = true;
    out_.Emit(Op::kScatter, std::move(attributes), std::move(operands));
    if (sums != gradient) out_.Copy(sums, gradient);
  }

  NodeWriter out_;
  std::set<StorageId> variables_;
  // What depends on them.
  std::set<StorageId> active_;
  // The sum so far. Values may share one.
  std::map<StorageId, StorageId> gradients_;
};

}  // namespace

Derivative Differentiate(Graph& graph, std::span<Node> forward,
                         std::span<const StorageId> variables, StorageId result,
                         StorageId seed) {
  Derivative derivative;
  Differentiator differentiator(graph, derivative.nodes, variables);
  for (const Node& node : forward) differentiator.Follow(node);
  differentiator.gradients()[result] = seed;
  for (Node& node : llvm::reverse(forward)) differentiator.GoBack(node);
  for (const StorageId variable : variables) {
    derivative.gradients[variable] = differentiator.gradients().at(variable);
  }
  return derivative;
}

}  // namespace memplan
