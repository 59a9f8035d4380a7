#include "planner/transform/speed/activations.h"

#include <algorithm>
#include <array>
#include <cstdio>
#include <string>

#include "llvm/ADT/StringExtras.h"
#include "schema/functions.h"

namespace memplan::speed {
namespace {

struct Spelling {
  Function function;
  // Numbers have six digits, and the arguments of kAdd and kMul are sorted.
  const char* formula;
};

constexpr Spelling kSpellings[] = {
    {Function::kSilu, "kMul(kSigmoid(x),x)"},
    {Function::kGelu, "kMul(0.5,kMul(kAdd(1,kErf(kDiv(x,1.41421))),x))"},
    {Function::kGelu, "kMul(kAdd(1,kErf(kDiv(x,1.41421))),kMul(0.5,x))"},
    {Function::kGelu, "kMul(kMul(0.5,kAdd(1,kErf(kDiv(x,1.41421)))),x)"},
    {Function::kGeluTanh,
     "kMul(kAdd(1,kTanh(kMul(0.797885,kAdd(kMul(0.044715,kPow(x,3)),x)))),"
     "kMul(0.5,x))"},
};

// A value that is used twice is spelt twice, so a formula can grow quickly.
constexpr size_t kLongestFormula = 128;

}  // namespace

std::optional<Function> NamedActivation(const Attributes& activation) {
  std::vector<std::string> values = {"x"};
  for (const fb::Literal& literal : activation.literals) {
    std::array<char, 32> text{};
    std::snprintf(text.data(), text.size(), "%g", literal.real());
    values.emplace_back(text.data());
  }
  for (const fb::Link& link : activation.links) {
    if (link.cast() || values.back().size() > kLongestFormula) {
      return std::nullopt;
    }
    const Function function = link.function();
    std::vector<std::string> arguments = {values[link.a()], values[link.b()],
                                          values[link.c()]};
    arguments.resize(Arity(function));
    if (function == Function::kAdd || function == Function::kMul) {
      std::ranges::sort(arguments);
    }
    values.push_back(std::string(fb::EnumNameFunction(function)) + '(' +
                     llvm::join(arguments, ",") + ')');
  }
  for (const auto& [function, formula] : kSpellings) {
    if (values.back() == formula) return function;
  }
  return std::nullopt;
}

}  // namespace memplan::speed
