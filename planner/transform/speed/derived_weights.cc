#include "planner/transform/speed/derived_weights.h"

#include <algorithm>
#include <bit>
#include <cassert>
#include <functional>

#include "llvm/ADT/StringSet.h"
#include "planner/ir/refusal.h"
#include "planner/ir/visit.h"
#include "planner/transform/unused_storages.h"
#include "schema/support/error.h"

namespace memplan::speed {

std::vector<int64_t> CountOperands(Graph& graph) {
  std::vector<int64_t> counts(graph.storages.size());
  ForEachTensor(graph, [&](Tensor& x) { ++counts[Index(x.storage)]; });
  return counts;
}

bool FitsInPlaceOf(std::vector<int64_t> added, std::vector<int64_t> freed) {
  std::ranges::sort(added, std::greater<>());
  std::ranges::sort(freed, std::greater<>());
  return added.size() <= freed.size() &&
         std::equal(added.begin(), added.end(), freed.begin(),
                    std::less_equal<>());
}

void AddToDigest(const Graph& graph, const Tensor& x, Digest& digest) {
  digest.AddText(graph.storage(x.storage).name);
  digest.AddNumber(x.offset);
  for (size_t axis = 0; axis < x.rank(); ++axis) {
    if (x.shape[axis] == 1) continue;
    digest.AddNumber(x.shape[axis]);
    digest.AddNumber(x.strides[axis]);
  }
}

void WeightDeriver::Fold(llvm::ArrayRef<Node> steps) {
  for (const Node& step : steps) {
    flatbuffers::FlatBufferBuilder packed;
    packed.Finish(fb::Attributes::Pack(packed, &step.attributes));
    recipes_.AddText(OpName(step.op));
    recipes_.AddText({reinterpret_cast<const char*>(packed.GetBufferPointer()),
                      packed.GetSize()});
    for (const Operand& operand : step.operands) {
      if (!operand.present()) continue;
      AddToDigest(graph_, operand.tensor, recipes_);
      if (Reads(operand.access)) sources_.push_back(operand.tensor.storage);
    }
  }
  [[maybe_unused]] const bool folded = folder_.Fold(steps);
  assert(folded);
}

std::optional<double> WeightDeriver::TakeNumber(const Tensor& x) {
  if (!IsConstant(x) || !IsFloat(x.dtype) ||
      graph_.storage(x.storage).size_bytes() != ElementBytes(x.dtype)) {
    return std::nullopt;
  }
  try {
    return TakeNumbers({x.storage, x.dtype}).front();
  } catch (const Refusal&) {
    return std::nullopt;
  }
}

std::vector<double> WeightDeriver::TakeNumbers(const Tensor& x) {
  const std::vector<Scalar> scalars = folder_.Numbers(x);
  recipes_.AddText(graph_.storage(x.storage).name);
  sources_.push_back(x.storage);
  std::vector<double> numbers;
  for (const Scalar& number : scalars) {
    recipes_.AddNumber(std::bit_cast<int64_t>(number.real));
    numbers.push_back(number.real);
  }
  return numbers;
}

void WeightDeriver::Finish() {
  if (sources_.empty()) return;
  TieToWeights(Format("folded={0:x-16}", recipes_.value()), graph_);
  if (!graph_.saved_weights) return;
  llvm::StringSet<> names;
  for (const StorageId id : sources_) names.insert(graph_.storage(id).name);
  for (SavedWeight& weight : *graph_.saved_weights) {
    weight.folded |= names.contains(weight.name);
  }
}

}  // namespace memplan::speed
