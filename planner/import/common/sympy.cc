#include "planner/import/common/sympy.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/StringExtras.h"
#include "planner/ir/refusal.h"

namespace memplan {
namespace {

using llvm::StringRef;

constexpr int kMaxDepth = 200;

bool IsOneOf(StringRef name, std::initializer_list<StringRef> names) {
  return llvm::is_contained(names, name);
}

Scalar Add(Scalar a, Scalar b) {
  if (a.is_real() || b.is_real()) return a.real + b.real;
  int64_t sum = 0;
  if (__builtin_add_overflow(a.integer, b.integer, &sum)) Refuse("overflows");
  return sum;
}

Scalar Multiply(Scalar a, Scalar b) {
  if (a.is_real() || b.is_real()) return a.real * b.real;
  int64_t product = 0;
  if (__builtin_mul_overflow(a.integer, b.integer, &product)) {
    Refuse("overflows");
  }
  return product;
}

Scalar Power(Scalar a, Scalar b) {
  if (a.is_real() || b.is_real() || b.integer < 0) {
    return std::pow(a.real, b.real);
  }
  // Past 64 factors a power has overflowed, or depends only on their parity.
  const int64_t factors = std::min(b.integer, 64 + b.integer % 2);
  Scalar power = 1;
  for (int64_t i = 0; i < factors; ++i) power = Multiply(power, a);
  return power;
}

Scalar Negate(Scalar a) { return Multiply(a, -1); }

Scalar FloorDivide(Scalar a, Scalar b) {
  if (b.real == 0) Refuse("divides by zero");
  if (a.is_real() || b.is_real()) return std::floor(a.real / b.real);
  if (b.integer == -1) return Negate(a);
  const bool rounded_up =
      a.integer % b.integer != 0 && (a.integer < 0) != (b.integer < 0);
  return a.integer / b.integer - int64_t{rounded_up};
}

bool Less(Scalar a, Scalar b) {
  return a.is_real() || b.is_real() ? a.real < b.real : a.integer < b.integer;
}

Scalar ToInteger(double whole) {
  if (!(std::abs(whole) < 0x1p63)) Refuse("overflows");
  return static_cast<int64_t>(whole);
}

std::optional<Scalar> ApplyUnary(StringRef name, Scalar a) {
  if (name == "Identity") return a;
  if (name == "Abs") return a.real < 0 ? Negate(a) : a;
  if (name == "Not") return a.real == 0;
  if (name == "ToFloat") return a.real;
  if (name == "TruncToFloat") return std::trunc(a.real);
  if (IsOneOf(name, {"floor", "FloorToInt"})) {
    return ToInteger(std::floor(a.real));
  }
  if (IsOneOf(name, {"ceiling", "CeilToInt"})) {
    return ToInteger(std::ceil(a.real));
  }
  if (name == "TruncToInt") return ToInteger(std::trunc(a.real));
  if (name == "RoundToInt") return ToInteger(std::nearbyint(a.real));
  if (name == "OpaqueUnaryFn_sqrt") return std::sqrt(a.real);
  if (name == "OpaqueUnaryFn_exp") return std::exp(a.real);
  if (name == "OpaqueUnaryFn_log") return std::log(a.real);
  if (name == "OpaqueUnaryFn_log2") return std::log2(a.real);
  if (name == "OpaqueUnaryFn_sin") return std::sin(a.real);
  if (name == "OpaqueUnaryFn_cos") return std::cos(a.real);
  if (name == "OpaqueUnaryFn_tan") return std::tan(a.real);
  if (name == "OpaqueUnaryFn_tanh") return std::tanh(a.real);
  return {};
}

std::optional<Scalar> ApplyBinary(StringRef name, Scalar a, Scalar b) {
  if (name == "Add") return Add(a, b);
  if (name == "Sub") return Add(a, Negate(b));
  if (name == "Mul") return Multiply(a, b);
  if (name == "Max") return Less(a, b) ? b : a;
  if (name == "Min") return Less(a, b) ? a : b;
  if (IsOneOf(name, {"Pow", "PowByNatural", "FloatPow"})) return Power(a, b);
  if (IsOneOf(name, {"FloorDiv", "CleanDiv"})) return FloorDivide(a, b);
  if (name == "CeilDiv") return Negate(FloorDivide(Negate(a), b));
  if (IsOneOf(name, {"Mod", "PythonMod"})) {
    return Add(a, Negate(Multiply(FloorDivide(a, b), b)));
  }
  if (IsOneOf(name, {"Rational", "IntTrueDiv", "FloatTrueDiv"})) {
    return a.real / b.real;
  }
  if (name == "BitwiseFn_bitwise_and") return a.integer & b.integer;
  if (name == "BitwiseFn_bitwise_or") return a.integer | b.integer;
  if (name == "BitwiseFn_bitwise_xor") return a.integer ^ b.integer;
  if (name == "LShift") return Multiply(a, Power(2, b));
  if (name == "RShift") return FloorDivide(a, Power(2, b));
  if (name == "Xor") return (a.real != 0) != (b.real != 0);
  if (name == "And") return a.real != 0 && b.real != 0;
  if (name == "Or") return a.real != 0 || b.real != 0;
  if (name == "Equality") return !Less(a, b) && !Less(b, a);
  if (name == "Unequality") return Less(a, b) || Less(b, a);
  if (name == "StrictLessThan") return Less(a, b);
  if (name == "StrictGreaterThan") return Less(b, a);
  if (name == "LessThan") return !Less(b, a);
  if (name == "GreaterThan") return !Less(a, b);
  return {};
}

Scalar Apply(StringRef name, llvm::ArrayRef<Scalar> arguments) {
  if (name == "Piecewise") {
    for (size_t i = 0; i + 1 < arguments.size(); i += 2) {
      if (arguments[i + 1].real != 0) return arguments[i];
    }
  }
  if (name == "ModularIndexing" && arguments.size() == 3) {
    return Apply("Mod",
                 {FloorDivide(arguments[0], arguments[1]), arguments[2]});
  }
  if (IsOneOf(name, {"Where", "ITE"}) && arguments.size() == 3) {
    return arguments[arguments[0].real != 0 ? 1 : 2];
  }
  std::optional<Scalar> result = arguments.front();
  if (arguments.size() == 1) result = ApplyUnary(name, *result);
  for (const Scalar& next : arguments.drop_front()) {
    if (result) result = ApplyBinary(name, *result, next);
  }
  if (!result) Refuse("uses '{0}', which memplan cannot evaluate", name);
  return *result;
}

// The values that an expression can take, both ends included.
struct Interval {
  Scalar low;
  Scalar high;

  Interval(Scalar only) : low(only), high(only) {}
  Interval(Scalar least, Scalar most) : low(least), high(most) {}

  bool exact() const { return !Less(low, high); }
  void Include(const Interval& other) {
    if (Less(other.low, low)) low = other.low;
    if (Less(high, other.high)) high = other.high;
  }
};

// Whether its extremes lie at the ends of its arguments' intervals.
bool IsMonotonic(StringRef name, const Interval& a, const Interval& b) {
  if (IsOneOf(name, {"FloorDiv", "CleanDiv", "CeilDiv", "IntTrueDiv",
                     "FloatTrueDiv"})) {
    return b.low.real > 0 || b.high.real < 0;
  }
  if (IsOneOf(name, {"Pow", "PowByNatural", "FloatPow"})) {
    return a.low.real >= 0 && b.low.real >= 0;
  }
  return IsOneOf(name, {"Add", "Mul", "Max", "Min"});
}

Interval Bound(StringRef name, const Interval& a, const Interval& b) {
  if (IsOneOf(name, {"Mod", "PythonMod"}) && b.low.real >= 0) {
    return {0, b.high.is_real() || a.high.is_real() ? b.high : Add(b.high, -1)};
  }
  if (IsOneOf(name, {"And", "Or", "Xor", "Equality", "Unequality", "LessThan",
                     "GreaterThan", "StrictLessThan", "StrictGreaterThan"})) {
    return {false, true};
  }
  if (!IsMonotonic(name, a, b)) {
    Refuse("uses '{0}', which memplan cannot bound", name);
  }
  Interval result = Apply(name, {a.low, b.low});
  result.Include(Apply(name, {a.low, b.high}));
  result.Include(Apply(name, {a.high, b.low}));
  result.Include(Apply(name, {a.high, b.high}));
  return result;
}

Interval Bound(StringRef name, const std::vector<Interval>& arguments) {
  if (std::ranges::all_of(arguments, &Interval::exact)) {
    llvm::SmallVector<Scalar, 4> values;
    for (const Interval& argument : arguments) values.push_back(argument.low);
    return Apply(name, values);
  }
  Interval result = arguments.front();
  if (name == "Not") return {false, true};
  if (name == "Piecewise") {
    for (size_t i = 0; i < arguments.size(); i += 2) {
      result.Include(arguments[i]);
    }
    return result;
  }
  if (arguments.size() == 1 &&
      IsOneOf(name, {"Identity", "ToFloat", "TruncToFloat", "floor", "ceiling",
                     "FloorToInt", "CeilToInt", "TruncToInt", "RoundToInt"})) {
    return {Apply(name, result.low), Apply(name, result.high)};
  }
  if (arguments.size() == 1) {
    if (name != "Abs") Refuse("uses '{0}', which memplan cannot bound", name);
    return {0, Apply("Max", {Negate(result.low), result.high})};
  }
  for (const Interval& next : llvm::drop_begin(arguments)) {
    result = Bound(name, result, next);
  }
  return result;
}

class Parser {
 public:
  Parser(StringRef text, const SymbolValues& symbols,
         const SymbolBounds& bounds, std::set<std::string>& unbound)
      : rest_(text), symbols_(symbols), bounds_(bounds), unbound_(unbound) {}

  // Meaningless once a symbol is unbound; it goes on to find the others.
  Interval Parse(int depth) {
    if (depth > kMaxDepth) Refuse("is nested too deeply");
    rest_ = rest_.ltrim();
    if (int64_t number = 0; !rest_.consumeInteger(10, number)) {
      return Scalar(number);
    }
    const StringRef name =
        rest_.take_while([](char c) { return llvm::isAlnum(c) || c == '_'; });
    rest_ = rest_.drop_front(name.size());
    if (name == "true" || name == "false") return Scalar(name == "true");
    Expect("(");
    if (name == "Symbol" || name == "Float") return ParseQuoted(name);
    std::vector<Interval> arguments;
    do {
      // Piecewise takes its values and their conditions in turn.
      rest_ = rest_.ltrim();
      const bool pair = rest_.consume_front("ExprCondPair(");
      arguments.push_back(Parse(depth + 1));
      if (!pair) continue;
      Expect(",");
      arguments.push_back(Parse(depth + 1));
      Expect(")");
    } while (rest_.consume_front(","));
    Expect(")");
    if (name == "Integer" || !unbound_.empty()) return arguments.front();
    return Bound(name, arguments);
  }

  bool done() const { return rest_.empty(); }

 private:
  void Expect(StringRef token) {
    if (!rest_.consume_front(token)) Refuse("is not a sympy expression");
  }

  Interval ParseQuoted(StringRef kind) {
    Expect("'");
    const StringRef text = rest_.split('\'').first;
    rest_ = rest_.drop_until([](char c) { return c == ')'; });
    Expect(")");
    if (kind == "Float") {
      double real = 0;
      if (text.getAsDouble(real)) Refuse("is not a sympy expression");
      return Scalar(real);
    }
    const auto found = symbols_.find(text.str());
    if (found != symbols_.end()) return Scalar(found->second);
    if (const auto bound = bounds_.find(text.str()); bound != bounds_.end()) {
      return {bound->second.first, bound->second.second};
    }
    unbound_.insert(text.str());
    return Scalar();
  }

  StringRef rest_;
  const SymbolValues& symbols_;
  const SymbolBounds& bounds_;
  std::set<std::string>& unbound_;
};

}  // namespace

std::optional<Scalar> TryApply(StringRef function,
                               llvm::ArrayRef<Scalar> arguments) {
  try {
    return Apply(function, arguments);
  } catch (const Refusal&) {
    return {};
  }
}

Evaluation Evaluate(StringRef expression, const SymbolValues& symbols,
                    const SymbolBounds& bounds) {
  Evaluation result;
  try {
    Parser parser(expression, symbols, bounds, result.unbound);
    const Scalar value = parser.Parse(0).high;
    if (!parser.done()) Refuse("is not a sympy expression");
    if (result.unbound.empty()) result.value = value;
  } catch (const Refusal& refusal) {
    result.fault = refusal.what();
  }
  return result;
}

}  // namespace memplan
