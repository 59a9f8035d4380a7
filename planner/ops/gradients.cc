#include "planner/ops/gradients.h"

#include "llvm/ADT/STLExtras.h"

namespace memplan {
namespace {

bool Repeats(const Tensor& x) { return Compact(x).shape != x.shape; }

}  // namespace

void Gradients::Follow(const Node& node) {
  const auto is_active = [&](const Operand& x) {
    return Reads(x.access) && Wants(x.tensor);
  };
  if (llvm::none_of(node.operands, is_active)) return;
  for (const Operand& result : node.operands) {
    if (Writes(result.access) && IsFloat(result.tensor.dtype))
      active_[result.tensor.storage].push_back({&node, result.tensor});
  }
}

bool Gradients::Retrace(const Node& node) {
  bool was_active = false;
  for (const Operand& result : node.operands) {
    if (!Writes(result.access)) continue;
    std::vector<ActiveWrite>& writes = active_[result.tensor.storage];
    if (writes.empty() || writes.back().node != &node) continue;
    writes.pop_back();
    was_active = true;
  }
  return was_active;
}

bool Gradients::Wants(const Tensor& x) const {
  if (IsVariable(x)) return true;
  const auto found = active_.find(x.storage);
  return found != active_.end() &&
         llvm::any_of(found->second, [&](const ActiveWrite& write) {
           return IsWhole(write.result) || MayOverlap(write.result, x);
         });
}

std::optional<Tensor> Gradients::Of(Tensor x) const {
  const auto found = sums_.find(x.storage);
  if (found == sums_.end()) return std::nullopt;
  x.storage = found->second;
  return x;
}

void Gradients::Set(StorageId x, StorageId gradient) {
  sums_[x] = gradient;
  parts_.erase(gradient);
}

Tensor Gradients::WholeOf(StorageId id) const {
  const Storage& storage = out_.graph().storage(id);
  return {id, storage.dtype, storage.shape, ContiguousStrides(storage.shape)};
}

void Gradients::Zero(StorageId x) {
  const Tensor zeros = Mirror(WholeOf(x));
  out_.Fill(zeros, 0);
  Set(x, zeros.storage);
}

Tensor Gradients::Detach(const Tensor& x) {
  const Tensor whole = WholeOf(x.storage);
  const Tensor copy = Mirror(whole);
  out_.Copy(*Of(whole), copy);
  sums_[x.storage] = copy.storage;
  parts_[copy.storage] = {copy};
  return *Of(x);
}

Tensor Gradients::Mirror(Tensor x, std::optional<DType> dtype) {
  const bool whole = IsWhole(x);
  x.dtype = dtype.value_or(x.dtype);
  const Storage storage = out_.graph().storage(x.storage);
  const auto make = [&](const Dims& shape) {
    return out_.New(storage.name + ".grad", x.dtype, shape,
                    BufferRole::kActivation);
  };
  if (!whole) return make(x.shape);
  x.storage = make(storage.shape).storage;
  return x;
}

std::pair<Tensor, bool> Gradients::OpenPart(const Tensor& x) {
  if (!Of(x)) {
    Zero(x.storage);
  } else if (!parts_.contains(Of(x)->storage)) {
    Detach(x);
  }
  Tensor sum = *Of(x);
  std::vector<Tensor>& parts = parts_[sum.storage];
  const bool is_zeros = llvm::none_of(
      parts, [&](const Tensor& part) { return MayOverlap(part, sum); });
  parts.push_back(sum);
  return {std::move(sum), is_zeros};
}

void Gradients::Accumulate(const Tensor& x, const Tensor& part) {
  if (!IsWhole(x)) return PassOn(x, part);
  const std::optional<Tensor> earlier = Of(x);
  if (!earlier) return Set(x.storage, part.storage);
  const StorageId sum = Mirror(x).storage;
  const auto flat = [&](StorageId id) {
    return Tensor{id, x.dtype, {ElementCount(x.shape)}, {1}};
  };
  out_.Map(Function::kAdd, {flat(earlier->storage), flat(part.storage)},
           flat(sum));
  Set(x.storage, sum);
}

void Gradients::PassOn(const Tensor& x, const Tensor& g) {
  if (!Wants(x)) return;
  const Tensor distinct = Compact(x);
  Dims repeated;
  for (int64_t axis = 0; axis < std::ssize(x.shape); ++axis) {
    if (distinct.shape[axis] != x.shape[axis]) repeated.push_back(axis);
  }
  if (!repeated.empty()) {
    return Contribute(distinct, [&](const Tensor& sum) {
      out_.Reduce(Reduction::kSum, g, repeated, sum);
    });
  }
  if (!IsWhole(x)) {
    const auto [sum, is_zeros] = OpenPart(x);
    return is_zeros ? out_.Copy(g, sum)
                    : out_.Map(Function::kAdd, {sum, g}, sum);
  }
  if (SameElements(x.layout(), g.layout()) && x.dtype == g.dtype &&
      IsWhole(g) && !IsVariable(x)) {
    return Accumulate(x, g);
  }
  Contribute(x, [&](const Tensor& part) { out_.Copy(g, part); });
}

void Gradients::Contribute(const Tensor& x,
                           llvm::function_ref<void(const Tensor&)> write) {
  if (!Wants(x)) return;
  if (Repeats(x) || IsWhole(x)) {
    const Tensor part =
        Repeats(x) ? out_.Temporary(x.dtype, x.shape) : Mirror(x);
    write(part);
    return Accumulate(x, part);
  }
  const auto [sum, is_zeros] = OpenPart(x);
  if (is_zeros) return write(sum);
  const Tensor part = Mirror(x);
  write(part);
  out_.Map(Function::kAdd, {sum, part}, sum);
}

void Gradients::ScatterInto(Places places, const Tensor& g,
                            bool wrap_negative) {
  if (!Wants(places.table)) return;
  const Tensor table = Compact(places.table);
  // A variable's gradient is shared with nothing, so this adds into it.
  const std::optional<Tensor> earlier =
      IsVariable(table) ? Of(table) : std::nullopt;
  const Tensor gradient = earlier ? *earlier : Mirror(table);
  // In 16 bits, a frequent index's sum would stop growing after a few hundred
  // terms.
  const DType wide = AccumulatorType(table.dtype);
  const Tensor sums = wide == table.dtype ? gradient : Mirror(table, wide);
  if (!earlier) {
    out_.Fill(sums, 0);
  } else if (sums != gradient) {
    out_.Copy(gradient, sums);
  }
  places.table = BroadcastTo(sums, places.table.shape);
  out_.Scatter(out_.Cast(g, wide), places,
               {.wrap_negative = wrap_negative, .accumulate = true});
  if (sums != gradient) out_.Copy(sums, gradient);
  earlier ? Set(table.storage, gradient.storage) : Accumulate(table, gradient);
}

Tensor Gradients::SaveRows(Node& node, size_t operand, const Tensor& x,
                           DType dtype, const char* suffix, size_t axes) {
  if (node.operands[operand].present()) return node.tensor(operand);
  const Dims rows(x.shape.begin(), x.shape.end() - axes);
  Tensor saved =
      out_.New(out_.graph().origins[Index(node.origin)].name + suffix, dtype,
               rows, BufferRole::kActivation);
  node.operands[operand] = Write(saved);
  return saved;
}

}  // namespace memplan
