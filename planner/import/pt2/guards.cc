// The conditions on input sizes under which the traced graph is the model.
// PyTorch saves them as Python: `(L['x'].size()[0] % 2) == 0`.

#include <algorithm>
#include <functional>

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringSet.h"
#include "planner/import/common/python_expression.h"
#include "planner/import/common/sympy.h"
#include "planner/import/pt2/values.h"

namespace memplan::pt2 {
namespace {

using llvm::StringRef;

// What a size, stride or offset was in the example, if it is dynamic.
std::optional<int64_t> HintOf(Json size) {
  const std::optional<Json> expression = size.Find("as_expr");
  const std::optional<Json> hint =
      expression ? expression->Find("hint") : expression;
  if (!hint) return {};
  return hint->Choice().Int();
}

enum class Measure { kValue, kSize, kStride, kOffset };

// Finds the graph input that a guard means by `L['batch']['ids']`.
class Inputs {
 public:
  Inputs(Json module, const Program& program) : program_(program) {
    for (const Json tensor : module["graph"]["tensor_values"].Fields()) {
      layouts_.try_emplace(tensor.key(), tensor);
    }
    const std::vector<Json> specs = module["signature"]["input_specs"].Items();
    const std::vector<Json> inputs = module["graph"]["inputs"].Items();
    for (size_t i = 0; i < specs.size(); ++i) {
      const StringRef kind = specs[i].Choice().key();
      if (kind != "user_input" && kind != "constant_input") continue;
      const Argument* argument = &program.graph.inputs[i];
      flat_.push_back(argument);
      const Json input = inputs[i].Choice();
      if (input.key() == "as_tensor") {
        named_[input["name"].Text()] = argument;
        NoteSizes(program.value(argument->value));
      }
      if (input.key() == "as_sym_int" && input.Find("as_name")) {
        named_[input["as_name"].Text()] = argument;
        as_in_example_ = false;
      }
    }
    const std::vector<Json> calls = module["module_call_graph"].Items();
    const auto call = calls.empty() ? std::nullopt : calls[0].Find("signature");
    if (const auto names = call ? call->Find("forward_arg_names") : call) {
      for (const Json name : names->Items()) parameters_.push_back(name.Text());
    }
  }

  // Then every guard holds, since tracing saw it hold.
  bool as_in_example() const { return as_in_example_; }

  MaybeNumber Find(llvm::ArrayRef<StringRef> path, Measure measure,
                   size_t axis = 0) const {
    const Argument* input = Resolve(path);
    if (input == nullptr) return {};
    if (measure == Measure::kValue) {
      return input->kind == Argument::Kind::kNumber ? input->number
                                                    : MaybeNumber();
    }
    if (!input->is_tensor()) return {};
    const SourceValue& value = program_.value(input->value);
    if (!value.fault.empty()) return {};
    const Json layout = layouts_.find(value.name)->second;
    if (measure == Measure::kOffset) {
      return InExample(layout["storage_offset"], value.example.offset);
    }
    if (axis >= value.example.rank()) return {};
    if (measure == Measure::kSize) return value.example.shape[axis];
    return InExample(layout["strides"].Items()[axis],
                     value.example.strides[axis]);
  }

 private:
  void NoteSizes(const SourceValue& input) {
    const std::vector<Json> sizes =
        layouts_.find(input.name)->second["sizes"].Items();
    for (const auto& [size, extent] : llvm::zip(sizes, input.example.shape)) {
      const std::optional<Json> expression = size.Find("as_expr");
      if (!expression) continue;
      sizes_.insert((*expression)["expr_str"].Text());
      as_in_example_ &= HintOf(size) == extent;
    }
  }

  // A plan computes what the model does for an input with the example's gaps,
  // so a stride or offset that no size decides keeps the example's value.
  int64_t InExample(Json stride, int64_t by_sizes) const {
    const std::optional<int64_t> hint = HintOf(stride);
    if (!hint) return by_sizes;
    const StringRef text = stride["as_expr"]["expr_str"].Text();
    return IsSymbol(text) && !sizes_.contains(text) ? *hint : by_sizes;
  }

  const Argument* Resolve(llvm::ArrayRef<StringRef> path) const {
    // Strict exports count the inputs instead of naming them.
    if (size_t i = 0; path.size() == 2 && path[0] == "flat_args" &&
                      !path[1].getAsInteger(10, i) && i < flat_.size()) {
      return flat_[i];
    }
    if (const Argument* input = named_.lookup(NameOf(path))) return input;
    // The name of a `**kwargs` parameter may be left out of its inputs' names.
    if (llvm::is_contained(parameters_, path[0])) return nullptr;
    return named_.lookup(NameOf(path.drop_front()));
  }

  // As torch._export.utils.placeholder_naming_pass names it.
  std::string NameOf(llvm::ArrayRef<StringRef> path) const {
    std::string name = StringRef(llvm::join(path, "_")).lower();
    std::ranges::replace_if(name, std::not_fn(IsWordCharacter), '_');
    if (path.size() != 1) return name;
    // Parameters `A` and `a` become `a` and `a_1`.
    const auto earlier = std::count_if(
        parameters_.begin(), std::ranges::find(parameters_, path[0]),
        [&](StringRef other) { return other.equals_insensitive(name); });
    return earlier == 0 ? name : name + "_" + std::to_string(earlier);
  }

  const Program& program_;
  std::vector<const Argument*> flat_;
  llvm::StringMap<const Argument*> named_;
  std::vector<StringRef> parameters_;
  llvm::StringMap<Json> layouts_;
  // The expressions of the inputs' dynamic sizes.
  llvm::StringSet<> sizes_;
  bool as_in_example_ = true;
};

// What follows `L`: keys, indices and attributes, then perhaps an axis.
MaybeNumber ReadInput(PythonTokens& rest, const Inputs& inputs) {
  const auto axis = [&] {
    size_t number = 0;
    Require(!rest.TakeWhile(llvm::isDigit).getAsInteger(10, number) &&
            rest.Take("]"));
    return number;
  };
  std::vector<StringRef> path;
  while (true) {
    if (rest.Take("['")) {
      path.push_back(rest.TakeWhile([](char c) { return c != '\''; }));
      Require(rest.Take("']"));
    } else if (rest.Take("[")) {
      path.push_back(rest.TakeWhile(llvm::isDigit));
      Require(rest.Take("]"));
    } else if (path.empty()) {
      throw Unsupported();
    } else if (rest.Take(".size()[")) {
      return inputs.Find(path, Measure::kSize, axis());
    } else if (rest.Take(".stride()[")) {
      return inputs.Find(path, Measure::kStride, axis());
    } else if (rest.Take(".storage_offset()")) {
      return inputs.Find(path, Measure::kOffset);
    } else if (rest.Take(".")) {
      path.push_back(rest.TakeWhile(IsWordCharacter));
    } else {
      return inputs.Find(path, Measure::kValue);
    }
  }
}

}  // namespace

void CheckGuards(Json root, const Program& program) {
  const std::optional<Json> guards = root.Find("guards_code");
  if (!guards || program.dims.empty()) return;
  const Inputs inputs(root["graph_module"], program);
  for (const Json guard : guards->Items()) {
    const MaybeNumber value =
        EvaluatePython(guard.Text(), [&](StringRef name, PythonTokens& rest) {
          Require(name == "L");
          return ReadInput(rest, inputs);
        });
    if (value ? value->real != 0 : inputs.as_in_example()) continue;
    std::string flags;
    for (const DimBinding& dim : program.dims) {
      flags += Format(" --dim {0}={1}", dim.name, dim.value);
    }
    if (!value) {
      Refuse(
          "memplan cannot evaluate the export's guard `{0}` for{1}; export "
          "with these sizes fixed",
          guard.Text(), flags);
    }
    Refuse(
        "the export holds only where `{0}`, which is false for{1}; choose "
        "other values, or export with an example of these sizes",
        guard.Text(), flags);
  }
}

}  // namespace memplan::pt2
