#include "planner/import/common/python_expression.h"

#include <utility>
#include <vector>

#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringSwitch.h"
#include "planner/import/common/sympy.h"
#include "planner/ir/refusal.h"

namespace memplan {
namespace {

using llvm::StringRef;

constexpr int kMaxPythonDepth = 200;

MaybeNumber Compute(StringRef function, llvm::ArrayRef<MaybeNumber> arguments) {
  std::vector<Scalar> known;
  for (const MaybeNumber& argument : arguments) {
    if (!argument) return {};
    known.push_back(*argument);
  }
  return TryApply(function, known);
}

bool Is(bool truth, const MaybeNumber& x) {
  return x && (x->real != 0) == truth;
}

MaybeNumber And(const MaybeNumber& a, const MaybeNumber& b) {
  return Is(false, a) || Is(false, b) ? MaybeNumber(false)
                                      : Compute("And", {a, b});
}

MaybeNumber Or(const MaybeNumber& a, const MaybeNumber& b) {
  return Is(true, a) || Is(true, b) ? MaybeNumber(true) : Compute("Or", {a, b});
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

// One method for each level of Python's precedence, loosest first. Throws
// Unsupported at any other syntax.
class PythonParser : PythonTokens {
 public:
  PythonParser(StringRef text, VariableLookup lookup)
      : PythonTokens(text), lookup_(lookup) {}

  MaybeNumber Parse() {
    const MaybeNumber value = Conditional(0);
    Require(done());
    return value;
  }

 private:
  struct Operator {
    StringRef token;
    StringRef function;
  };

  std::optional<StringRef> TakeOneOf(llvm::ArrayRef<Operator> choices) {
    for (const auto& [token, function] : choices) {
      if (Take(token)) return function;
    }
    return {};
  }

  MaybeNumber Conditional(int depth) {
    const MaybeNumber value = Disjunction(depth);
    if (!Take("if")) return value;
    const MaybeNumber condition = Disjunction(depth);
    Require(Take("else"));
    const MaybeNumber otherwise = Conditional(depth + 1);
    if (!condition) return {};
    return Is(true, condition) ? value : otherwise;
  }

  MaybeNumber Disjunction(int depth) {
    MaybeNumber value = Conjunction(depth);
    while (Take("or")) value = Or(value, Conjunction(depth));
    return value;
  }

  MaybeNumber Conjunction(int depth) {
    MaybeNumber value = Negation(depth);
    while (Take("and")) value = And(value, Negation(depth));
    return value;
  }

  MaybeNumber Negation(int depth) {
    Require(depth < kMaxPythonDepth);
    if (Take("not")) return Compute("Not", {Negation(depth + 1)});
    return Comparison(depth);
  }

  // `a < b < c` is `a < b and b < c`.
  MaybeNumber Comparison(int depth) {
    MaybeNumber left = Binary(depth);
    MaybeNumber chain = true;
    bool compared = false;
    while (const auto function = TakeOneOf({{"==", "Equality"},
                                            {"!=", "Unequality"},
                                            {"<=", "LessThan"},
                                            {">=", "GreaterThan"},
                                            {"<", "StrictLessThan"},
                                            {">", "StrictGreaterThan"}})) {
      const MaybeNumber right = Binary(depth);
      chain = And(chain, Compute(*function, {left, right}));
      left = right;
      compared = true;
    }
    return compared ? chain : left;
  }

  // The operators that group from the left.
  MaybeNumber Binary(int depth, size_t level = 0) {
    static const std::vector<std::vector<Operator>> levels = {
        {{"|", "BitwiseFn_bitwise_or"}},
        {{"^", "BitwiseFn_bitwise_xor"}},
        {{"&", "BitwiseFn_bitwise_and"}},
        {{"<<", "LShift"}, {">>", "RShift"}},
        {{"+", "Add"}, {"-", "Sub"}},
        {{"*", "Mul"},
         {"//", "FloorDiv"},
         {"/", "FloatTrueDiv"},
         {"%", "PythonMod"}}};
    if (level == levels.size()) return Factor(depth);
    MaybeNumber value = Binary(depth, level + 1);
    while (const auto function = TakeOneOf(levels[level])) {
      value = Compute(*function, {value, Binary(depth, level + 1)});
    }
    return value;
  }

  MaybeNumber Factor(int depth) {
    Require(depth < kMaxPythonDepth);
    if (Take("-")) return Compute("Mul", {Factor(depth + 1), -1});
    const MaybeNumber base = Atom(depth);
    return Take("**") ? Compute("Pow", {base, Factor(depth + 1)}) : base;
  }

  MaybeNumber Atom(int depth) {
    if (Take("(")) {
      const MaybeNumber value = Conditional(depth + 1);
      Require(Take(")"));
      return value;
    }
    if (Take("True")) return true;
    if (Take("False")) return false;
    if (const StringRef digits = TakeNumeral(); !digits.empty())
      return Literal(digits);
    const StringRef name =
        TakeWhile([](char c) { return IsWordCharacter(c) || c == '.'; });
    Require(!name.empty());
    if (!Take("(")) return lookup_(name, *this);
    std::vector<MaybeNumber> arguments;
    do {
      arguments.push_back(Conditional(depth + 1));
    } while (Take(","));
    Require(Take(")"));
    return Compute(SympyName(name), arguments);
  }

  // Empty unless a digit is next.
  StringRef TakeNumeral() {
    char previous = 0;
    return TakeWhile([&](char c) {
      const char before = std::exchange(previous, c);
      return llvm::isDigit(c) || (before != 0 && (c == '.' || c == 'e')) ||
             (before == 'e' && (c == '-' || c == '+'));
    });
  }

  static MaybeNumber Literal(StringRef text) {
    if (int64_t integer = 0; !text.getAsInteger(10, integer)) return integer;
    double real = 0;
    Require(!text.getAsDouble(real));
    return real;
  }

  VariableLookup lookup_;
};

}  // namespace

bool IsWordCharacter(char c) { return llvm::isAlnum(c) || c == '_'; }

bool PythonTokens::Take(StringRef token) {
  rest_ = rest_.ltrim();
  if (!IsWordCharacter(token.back())) return rest_.consume_front(token);
  return rest_.take_while(IsWordCharacter) == token &&
         rest_.consume_front(token);
}

StringRef PythonTokens::TakeWhile(llvm::function_ref<bool(char)> belongs) {
  const StringRef taken = rest_.take_while(belongs);
  rest_ = rest_.drop_front(taken.size());
  return taken;
}

MaybeNumber EvaluatePython(StringRef text, VariableLookup lookup) {
  try {
    return PythonParser(text, lookup).Parse();
  } catch (const Unsupported&) {
    return {};
  }
}

}  // namespace memplan
