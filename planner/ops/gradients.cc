#include "planner/ops/gradients.h"

#include "llvm/ADT/STLExtras.h"

namespace memplan {

void Gradients::Follow(const Node& node) {
  const auto is_active = [&](const Operand& x) {
    return Reads(x.access) && Wants(x.tensor);
  };
  if (llvm::none_of(node.operands, is_active)) return;
  for (const Operand& result : node.operands) {
    if (Writes(result.access)) active_.insert(result.tensor.storage);
  }
}

std::optional<Tensor> Gradients::Of(Tensor x) const {
  const auto found = sums_.find(x.storage);
  if (found == sums_.end()) return std::nullopt;
  x.storage = found->second;
  return x;
}

Tensor Gradients::Mirror(Tensor x, std::optional<DType> dtype) {
  Require(CoversStorage(out_.graph(), Compact(x)));
  const Storage storage = out_.graph().storage(x.storage);
  x.dtype = dtype.value_or(x.dtype);
  x.storage = out_.New(storage.name + ".grad", dtype.value_or(storage.dtype),
                       storage.shape, BufferRole::kActivation)
                  .storage;
  return x;
}

void Gradients::Accumulate(const Tensor& x, const Tensor& part) {
  const Tensor whole = Compact(x);
  StorageId sum = part.storage;
  if (const std::optional<Tensor> earlier = Of(whole)) {
    sum = Mirror(whole).storage;
    const Dims all = {ElementCount(whole.shape)};
    const auto flat = [&](StorageId id) {
      return Tensor{id, x.dtype, all, {1}};
    };
    out_.Map(Function::kAdd, {flat(earlier->storage), flat(part.storage)},
             flat(sum));
  }
  sums_[x.storage] = sum;
}

void Gradients::PassOn(const Tensor& x, const Tensor& g) {
  if (!Wants(x)) return;
  const Tensor whole = Compact(x);
  if (whole.shape == x.shape && SameElements(x.layout(), g.layout()) &&
      x.dtype == g.dtype && CoversStorage(out_.graph(), g) && !IsVariable(x)) {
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

void Gradients::Contribute(const Tensor& x,
                           llvm::function_ref<void(const Tensor&)> write) {
  if (!Wants(x)) return;
  const bool repeats = Compact(x).shape != x.shape;
  const Tensor part = repeats ? out_.Temporary(x.dtype, x.shape) : Mirror(x);
  write(part);
  if (repeats) return PassOn(x, part);
  Accumulate(x, part);
}

Tensor Gradients::SaveRows(Node& node, size_t operand, const Tensor& x,
                           DType dtype, const char* suffix) {
  const Dims rows(x.shape.begin(), x.shape.end() - 1);
  Tensor saved =
      out_.New(out_.graph().origins[Index(node.origin)].name + suffix, dtype,
               rows, BufferRole::kActivation);
  node.operands[operand] = Write(saved);
  return saved;
}

}  // namespace memplan
