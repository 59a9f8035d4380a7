#include "planner/build/pointwise.h"

#include <algorithm>
#include <array>
#include <cassert>
#include <map>
#include <optional>

#include "llvm/ADT/STLExtras.h"

namespace memplan {

// A tensor, a function of arguments, or else a number.
struct Pointwise::Part {
  std::optional<Tensor> tensor;
  double number = 0;
  Function function{};
  std::vector<Pointwise> arguments;

  // A chain numbers its operands, then its literals, then its links.
  int section() const {
    if (tensor) return 0;
    return arguments.empty() ? 1 : 2;
  }

  bool SameValue(const Part& other) const {
    return this == &other || (arguments.empty() && other.arguments.empty() &&
                              tensor == other.tensor && number == other.number);
  }
};

Pointwise::Pointwise(Tensor x)
    : part_(std::make_shared<Part>(Part{.tensor = std::move(x)})) {}

Pointwise::Pointwise(double number)
    : part_(std::make_shared<Part>(Part{.number = number})) {}

Pointwise::Pointwise(Function function, std::vector<Pointwise> arguments)
    : part_(std::make_shared<Part>(
          Part{.function = function, .arguments = std::move(arguments)})) {
  assert(part_->arguments.size() == Arity(function));
}

Pointwise AsFormula(const Input& x) {
  if (const Tensor* tensor = std::get_if<Tensor>(&x)) return *tensor;
  return std::get<Scalar>(x).real;
}

// Each once, and after its arguments.
void Pointwise::CollectParts(std::vector<const Part*>& parts) const {
  const auto same = [&](const Part* part) { return part_->SameValue(*part); };
  if (llvm::any_of(parts, same)) return;
  for (const Pointwise& argument : part_->arguments) {
    argument.CollectParts(parts);
  }
  parts.push_back(part_.get());
}

bool Pointwise::IsFormula() const { return !part_->arguments.empty(); }

bool Pointwise::FitsOneChain() const {
  std::vector<const Part*> parts;
  CollectParts(parts);
  std::array<size_t, 3> counts = {};
  for (const Part* part : parts) ++counts[part->section()];
  return counts[0] <= kMaxChainInputs && counts[1] <= kMaxChainLiterals &&
         counts[2] <= kMaxChainLinks;
}

Pointwise Pointwise::Shortened(DType compute, Builder& build,
                               const Dims& shape) const {
  const auto length = [](const Pointwise& x) {
    std::vector<const Part*> parts;
    if (x.IsFormula()) x.CollectParts(parts);
    return parts.size();
  };
  const Pointwise* piece = this;
  while (!piece->FitsOneChain())
    piece = &*std::ranges::max_element(piece->part_->arguments, {}, length);
  const Tensor value = build.Temporary(compute, shape);
  piece->StoreIn(compute, build, value);

  std::vector<const Part*> parts;
  CollectParts(parts);
  std::map<const Part*, Pointwise> rebuilt = {{piece->part_.get(), value}};
  for (const Part* part : parts) {
    if (part->arguments.empty()) continue;
    std::vector<Pointwise> arguments = part->arguments;
    for (Pointwise& argument : arguments) {
      if (argument.IsFormula()) argument = rebuilt.at(argument.part_.get());
    }
    rebuilt.try_emplace(part, part->function, std::move(arguments));
  }
  return rebuilt.at(part_.get());
}

void Pointwise::Store(Builder& build, const Tensor& y) const {
  Require(IsFloat(y.dtype));
  StoreIn(y.dtype == DType::kF64 ? DType::kF64 : DType::kF32, build, y);
}

void Pointwise::StoreTruncated(Builder& build, const Tensor& y) const {
  StoreIn(DType::kF32, build, y);
}

void Pointwise::StoreExact(Builder& build, const Tensor& y) const {
  StoreIn(DType::kI64, build, y);
}

void Pointwise::StoreIn(DType compute, Builder& build, const Tensor& y) const {
  std::vector<const Part*> parts;
  CollectParts(parts);
  for (const Part* part : parts) {
    if (part->tensor && part->tensor->dtype == DType::kF64)
      compute = DType::kF64;
  }
  if (!FitsOneChain())
    return Shortened(compute, build, y.shape).StoreIn(compute, build, y);
  std::ranges::stable_sort(parts, {}, &Part::section);
  Attributes attributes{.compute = compute};
  std::vector<Operand> operands;
  for (const Part* part : parts) {
    if (part->tensor) {
      operands.push_back(Read(BroadcastTo(*part->tensor, y.shape)));
      continue;
    }
    if (part->arguments.empty()) {
      attributes.literals.emplace_back(Scalar(part->number).integer,
                                       part->number, 0);
      continue;
    }
    std::array<uint8_t, 3> places = {};
    for (size_t i = 0; i < part->arguments.size(); ++i) {
      const auto found = llvm::find_if(parts, [&](const Part* other) {
        return part->arguments[i].part_->SameValue(*other);
      });
      places[i] = static_cast<uint8_t>(found - parts.begin());
    }
    attributes.links.emplace_back(
        part->function, false,
        part == part_.get() ? y.dtype : attributes.compute, places[0],
        places[1], places[2]);
  }
  operands.push_back(Write(y));
  build.Emit(Op::kChain, std::move(attributes), std::move(operands));
}

}  // namespace memplan
