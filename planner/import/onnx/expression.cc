#include "planner/import/onnx/expression.h"

#include "llvm/ADT/StringExtras.h"

namespace memplan::onnx {
namespace {

// It also bounds the depth of the recursion.
constexpr size_t kMaxFormulaLength = 512;

class FormulaParser {
 public:
  FormulaParser(llvm::StringRef text, SymbolLookup lookup)
      : rest_(text), lookup_(lookup) {}

  std::optional<int64_t> Parse() {
    const int64_t value = Sum();
    if (failed_ || !rest_.trim().empty() || value < 0) return {};
    return value;
  }

 private:
  bool Take(llvm::StringRef token) {
    rest_ = rest_.ltrim();
    return rest_.consume_front(token);
  }

  int64_t Sum() {
    int64_t sum = Product();
    while (true) {
      if (Take("+")) {
        failed_ |= __builtin_add_overflow(sum, Product(), &sum);
      } else if (Take("-")) {
        failed_ |= __builtin_sub_overflow(sum, Product(), &sum);
      } else {
        return sum;
      }
    }
  }

  int64_t Product() {
    int64_t product = Factor();
    while (true) {
      if (Take("*")) {
        failed_ |= __builtin_mul_overflow(product, Factor(), &product);
      } else if (const bool divides = Take("//"); divides || Take("%")) {
        const int64_t divisor = Factor();
        failed_ |= divisor <= 0;
        if (failed_) continue;
        const bool rounds_up = product % divisor < 0;
        product = divides ? product / divisor - (rounds_up ? 1 : 0)
                          : product % divisor + (rounds_up ? divisor : 0);
      } else {
        return product;
      }
    }
  }

  int64_t Factor() {
    int64_t value = 0;
    if (Take("-")) {
      failed_ |= __builtin_sub_overflow(0, Factor(), &value);
    } else if (Take("(")) {
      value = Sum();
      failed_ |= !Take(")");
    } else {
      const llvm::StringRef word =
          rest_.take_while([](char c) { return llvm::isAlnum(c) || c == '_'; });
      rest_ = rest_.drop_front(word.size());
      if (!word.getAsInteger(10, value)) return value;
      const std::optional<int64_t> known =
          word.empty() ? std::nullopt : lookup_(word);
      failed_ |= !known;
      value = known.value_or(0);
    }
    return value;
  }

  llvm::StringRef rest_;
  SymbolLookup lookup_;
  bool failed_ = false;
};

}  // namespace

std::optional<int64_t> EvaluateFormula(llvm::StringRef text,
                                       SymbolLookup lookup) {
  if (text.size() > kMaxFormulaLength) return {};
  return FormulaParser(text, lookup).Parse();
}

}  // namespace memplan::onnx
