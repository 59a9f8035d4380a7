#include "planner/import/pt2/guards.h"

#include <algorithm>
#include <functional>

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringSet.h"
#include "llvm/ADT/StringSwitch.h"
#include "planner/import/pt2/expression.h"

namespace memplan::pt2 {
namespace {

using llvm::StringRef;

constexpr int kMaxGuardDepth = 200;

// Empty if unknown. That is not yet a failure: `n == 0 or 8 % n == 0` holds
// at 0.
using Number = std::optional<Scalar>;

Number Compute(StringRef function, llvm::ArrayRef<Number> arguments) {
  std::vector<Scalar> known;
  for (const Number& argument : arguments) {
    if (!argument) return {};
    known.push_back(*argument);
  }
  return TryApply(function, known);
}

bool Is(bool truth, const Number& x) { return x && (x->real != 0) == truth; }

Number And(const Number& a, const Number& b) {
  return Is(false, a) || Is(false, b) ? Number(false) : Compute("And", {a, b});
}

Number Or(const Number& a, const Number& b) {
  return Is(true, a) || Is(true, b) ? Number(true) : Compute("Or", {a, b});
}

StringRef SympyName(StringRef python) {
  return llvm::StringSwitch<StringRef>(python)
      .Cases("max", "torch.sym_max", "Max")
      .Cases("min", "torch.sym_min", "Min")
      .Cases("float", "torch.sym_float", "ToFloat")
      .Cases("int", "math.trunc", "TruncToInt")
      .Cases("math.sqrt", "torch._sym_sqrt", "OpaqueUnaryFn_sqrt")
      .Cases("math.log2", "torch._sym_log2", "OpaqueUnaryFn_log2")
      .Cases("math.sin", "torch._sym_sin", "OpaqueUnaryFn_sin")
      .Cases("math.cos", "torch._sym_cos", "OpaqueUnaryFn_cos")
      .Cases("math.tan", "torch._sym_tan", "OpaqueUnaryFn_tan")
      .Cases("math.tanh", "torch._sym_tanh", "OpaqueUnaryFn_tanh")
      .Case("math.exp", "OpaqueUnaryFn_exp")
      .Case("math.log", "OpaqueUnaryFn_log")
      .Case("torch.sym_not", "Not")
      .Case("math.floor", "FloorToInt")
      .Case("math.ceil", "CeilToInt")
      .Case("round", "RoundToInt")
      .Case("abs", "Abs")
      .Default(python);
}

bool IsWordCharacter(char c) { return llvm::isAlnum(c) || c == '_'; }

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

  Number Find(llvm::ArrayRef<StringRef> path, Measure measure,
              size_t axis = 0) const {
    const Argument* input = Resolve(path);
    if (input == nullptr) return {};
    if (measure == Measure::kValue) {
      return input->kind == Argument::Kind::kNumber ? input->number : Number();
    }
    if (input->kind != Argument::Kind::kTensor) return {};
    const Value& value = program_.value(input->value);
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
  void NoteSizes(const Value& input) {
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
    return std::string_view(text).starts_with("Symbol") &&
                   !sizes_.contains(text)
               ? *hint
               : by_sizes;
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

// One method for each level of Python's precedence, loosest first. Throws
// Unsupported at any other syntax.
class GuardParser {
 public:
  GuardParser(StringRef text, const Inputs& inputs)
      : rest_(text), inputs_(inputs) {}

  Number Parse() {
    const Number value = Conditional(0);
    Require(rest_.trim().empty());
    return value;
  }

 private:
  struct Operator {
    StringRef token;
    StringRef function;
  };

  bool Take(StringRef token) {
    rest_ = rest_.ltrim();
    if (IsWordCharacter(token.back()) &&
        rest_.take_while(IsWordCharacter) != token) {
      return false;
    }
    return rest_.consume_front(token);
  }

  std::optional<StringRef> TakeOneOf(std::initializer_list<Operator> choices) {
    for (const auto& [token, function] : choices) {
      if (Take(token)) return function;
    }
    return {};
  }

  StringRef TakeWhile(llvm::function_ref<bool(char)> belongs) {
    const StringRef taken = rest_.take_while(belongs);
    rest_ = rest_.drop_front(taken.size());
    return taken;
  }

  Number Conditional(int depth) {
    const Number value = Disjunction(depth);
    if (!Take("if")) return value;
    const Number condition = Disjunction(depth);
    Require(Take("else"));
    const Number otherwise = Conditional(depth + 1);
    if (!condition) return {};
    return Is(true, condition) ? value : otherwise;
  }

  Number Disjunction(int depth) {
    Number value = Conjunction(depth);
    while (Take("or")) value = Or(value, Conjunction(depth));
    return value;
  }

  Number Conjunction(int depth) {
    Number value = Negation(depth);
    while (Take("and")) value = And(value, Negation(depth));
    return value;
  }

  Number Negation(int depth) {
    Require(depth < kMaxGuardDepth);
    if (Take("not")) return Compute("Not", {Negation(depth + 1)});
    return Comparison(depth);
  }

  // `a < b < c` is `a < b and b < c`.
  Number Comparison(int depth) {
    Number left = Bits(depth);
    Number chain = true;
    bool compared = false;
    while (const auto function = TakeOneOf({{"==", "Equality"},
                                            {"!=", "Unequality"},
                                            {"<=", "LessThan"},
                                            {">=", "GreaterThan"},
                                            {"<", "StrictLessThan"},
                                            {">", "StrictGreaterThan"}})) {
      const Number right = Bits(depth);
      chain = And(chain, Compute(*function, {left, right}));
      left = right;
      compared = true;
    }
    return compared ? chain : left;
  }

  Number Bits(int depth, size_t level = 0) {
    constexpr Operator kLevels[] = {{"|", "BitwiseFn_bitwise_or"},
                                    {"^", "BitwiseFn_bitwise_xor"},
                                    {"&", "BitwiseFn_bitwise_and"}};
    if (level == std::size(kLevels)) return Shift(depth);
    Number value = Bits(depth, level + 1);
    while (Take(kLevels[level].token)) {
      value = Compute(kLevels[level].function, {value, Bits(depth, level + 1)});
    }
    return value;
  }

  Number Shift(int depth) {
    Number value = Sum(depth);
    while (const auto function =
               TakeOneOf({{"<<", "LShift"}, {">>", "RShift"}})) {
      value = Compute(*function, {value, Sum(depth)});
    }
    return value;
  }

  Number Sum(int depth) {
    Number value = Product(depth);
    while (true) {
      if (Take("+")) {
        value = Compute("Add", {value, Product(depth)});
      } else if (Take("-")) {
        value = Compute("Add", {value, Negate(Product(depth))});
      } else {
        return value;
      }
    }
  }

  Number Product(int depth) {
    Number value = Factor(depth);
    while (const auto function = TakeOneOf({{"*", "Mul"},
                                            {"//", "FloorDiv"},
                                            {"/", "FloatTrueDiv"},
                                            {"%", "PythonMod"}})) {
      value = Compute(*function, {value, Factor(depth)});
    }
    return value;
  }

  Number Factor(int depth) {
    Require(depth < kMaxGuardDepth);
    if (Take("-")) return Negate(Factor(depth + 1));
    const Number base = Atom(depth);
    return Take("**") ? Compute("Pow", {base, Factor(depth + 1)}) : base;
  }

  Number Atom(int depth) {
    if (Take("(")) {
      const Number value = Conditional(depth + 1);
      Require(Take(")"));
      return value;
    }
    if (Take("True")) return true;
    if (Take("False")) return false;
    if (Take("L")) return Input();
    Require(!rest_.empty());
    if (llvm::isDigit(rest_.front())) return Literal();
    const StringRef function =
        TakeWhile([](char c) { return IsWordCharacter(c) || c == '.'; });
    Require(Take("("));
    std::vector<Number> arguments;
    do {
      arguments.push_back(Conditional(depth + 1));
    } while (Take(","));
    Require(Take(")"));
    return Compute(SympyName(function), arguments);
  }

  Number Literal() {
    char previous = 0;
    const StringRef text = TakeWhile([&](char c) {
      const bool in_exponent = std::exchange(previous, c) == 'e';
      return llvm::isDigit(c) || c == '.' || c == 'e' ||
             (in_exponent && (c == '-' || c == '+'));
    });
    if (int64_t integer = 0; !text.getAsInteger(10, integer)) return integer;
    double real = 0;
    Require(!text.getAsDouble(real));
    return real;
  }

  // What follows `L`: keys, indices and attributes, then perhaps an axis.
  Number Input() {
    std::vector<StringRef> path;
    while (true) {
      if (Take("['")) {
        path.push_back(TakeWhile([](char c) { return c != '\''; }));
        Require(Take("']"));
      } else if (Take("[")) {
        path.push_back(TakeWhile(llvm::isDigit));
        Require(Take("]"));
      } else if (path.empty()) {
        throw Unsupported();
      } else if (Take(".size()[")) {
        return inputs_.Find(path, Measure::kSize, Axis());
      } else if (Take(".stride()[")) {
        return inputs_.Find(path, Measure::kStride, Axis());
      } else if (Take(".storage_offset()")) {
        return inputs_.Find(path, Measure::kOffset);
      } else if (Take(".")) {
        path.push_back(TakeWhile(IsWordCharacter));
      } else {
        return inputs_.Find(path, Measure::kValue);
      }
    }
  }

  size_t Axis() {
    size_t axis = 0;
    Require(!rest_.consumeInteger(10, axis) && Take("]"));
    return axis;
  }

  static Number Negate(const Number& x) { return Compute("Mul", {x, -1}); }

  StringRef rest_;
  const Inputs& inputs_;
};

Number ValueOfGuard(StringRef guard, const Inputs& inputs) {
  try {
    return GuardParser(guard, inputs).Parse();
  } catch (const Unsupported&) {
    return {};
  }
}

}  // namespace

void CheckGuards(Json root, const Program& program) {
  const std::optional<Json> guards = root.Find("guards_code");
  if (!guards || program.dims.empty()) return;
  const Inputs inputs(root["graph_module"], program);
  for (const Json guard : guards->Items()) {
    const Number value = ValueOfGuard(guard.Text(), inputs);
    if (value ? Is(true, value) : inputs.as_in_example()) continue;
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
