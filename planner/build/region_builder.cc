#include "planner/build/region_builder.h"

#include <map>
#include <set>
#include <utility>

#include "planner/ir/relocation.h"
#include "schema/limits.h"

namespace memplan {
namespace {

std::set<StorageId> StoragesOf(llvm::ArrayRef<Tensor> tensors) {
  std::set<StorageId> storages;
  for (const Tensor& x : tensors) storages.insert(x.storage);
  return storages;
}

bool FillsArenaStorage(const Tensor& value, const Storage& storage) {
  return storage.space == Space::kArena && storage.size_bytes() > 0 &&
         value.terms.empty() && value.offset == 0 && IsDense(value.layout()) &&
         Extent(value.layout()).size() == storage.size_bytes();
}

struct ViewUse {
  Tensor* view;
  // An embedder's kernel expects the layout that the model gave it.
  bool keeps_layout;
};

// Makes the views of `from` views of `to`, unless one has no counterpart there.
bool MoveStorage(llvm::ArrayRef<ViewUse> uses, const Tensor& from,
                 const Tensor& to) {
  Tensor unmoved = from;
  unmoved.storage = to.storage;
  const bool same_layout = SameElements(unmoved, to);
  const Relocation relocation(from, to);
  std::vector<std::pair<Tensor*, Tensor>> moves;
  for (const auto& [view, keeps_layout] : uses) {
    std::optional<Tensor> place = same_layout ? *view : relocation.Apply(*view);
    if (!place || (keeps_layout && !same_layout)) return false;
    place->storage = to.storage;
    moves.emplace_back(view, *std::move(place));
  }
  for (auto& [view, place] : moves) *view = std::move(place);
  return true;
}

}  // namespace

RegionBuilder::RegionBuilder(GraphImporter& importer, Origin origin)
    : importer_(importer),
      origin_(importer.graph().AddOrigin(std::move(origin))),
      outer_depth_(importer.region_depth_) {}

Tensor RegionBuilder::Temporary(DType dtype, const Dims& shape) {
  return importer_.AddLike(
      importer_.graph().origins[Index(origin_)].name + ".temporary",
      {.dtype = dtype, .shape = shape, .strides = ContiguousStrides(shape)});
}

void RegionBuilder::Emit(Op op, Attributes attributes,
                         std::vector<Operand> operands) {
  importer_.Append({op, std::move(attributes), std::move(operands), origin_});
}

VariableId RegionBuilder::LoopIndex(int64_t count, size_t unopened) {
  auto& indices = importer_.loop_indices_;
  const std::pair key(importer_.region_depth_ + unopened, count);
  if (indices.contains(key)) return indices[key];
  if (indices.size() == kMaxVariables) {
    Refuse("the model has loops of more than {0} lengths", kMaxVariables);
  }
  const VariableId index = importer_.graph().AddVariable(
      {.name = Format("{0}{1}", importer_.index_name_, indices.size()),
       .count = count});
  return indices[key] = index;
}

void RegionBuilder::Begin(Op op, Attributes attributes,
                          std::vector<Operand> operands) {
  if (++importer_.region_depth_ > kMaxRegionDepth) {
    Refuse("branches and loops nest more than {0} deep", kMaxRegionDepth);
  }
  Emit(op, std::move(attributes), std::move(operands));
}

void RegionBuilder::End() {
  --importer_.region_depth_;
  Emit(Op::kEnd, {}, {});
}

void RegionBuilder::Carry(std::vector<Tensor> next,
                          llvm::ArrayRef<Tensor> carried) {
  const std::set<StorageId> overwritten = StoragesOf(carried);
  for (size_t i = 0; i < carried.size(); ++i) {
    if (next[i] != carried[i] && overwritten.contains(next[i].storage)) {
      next[i] = importer_.Snapshot(next[i], origin_);
    }
  }
  for (size_t i = 0; i < carried.size(); ++i) {
    if (next[i] != carried[i]) Copy(next[i], carried[i]);
  }
}

RegionBuilder::ArmStart RegionBuilder::Here() const {
  return {importer_.entry().nodes.size(), importer_.graph().storages.size()};
}

void RegionBuilder::Yield(ArmStart arm, std::vector<Tensor> values,
                          llvm::ArrayRef<Tensor> results) {
  std::map<StorageId, std::vector<ViewUse>> uses;
  for (Node& node : std::span(importer_.entry().nodes).subspan(arm.node)) {
    for (Operand& x : node.operands) {
      if (x.present())
        uses[x.tensor.storage].push_back({&x.tensor, node.op == Op::kOpaque});
    }
  }
  for (Tensor& value : values) uses[value.storage].push_back({&value, false});
  const std::set<StorageId> taken = StoragesOf(results);
  std::vector<size_t> copied;
  for (size_t i = 0; i < values.size(); ++i) {
    const Tensor value = values[i];
    // A value that the arm gives twice has moved to a result already.
    const bool owned =
        Index(value.storage) >= arm.storage && !taken.contains(value.storage) &&
        FillsArenaStorage(value, importer_.graph().storage(value.storage));
    if (!owned || !MoveStorage(uses[value.storage], value, results[i])) {
      copied.push_back(i);
    }
  }
  for (const size_t i : copied) Copy(values[i], results[i]);
}

Tensor SliceOfIteration(const Tensor& x, size_t axis, VariableId index) {
  // An empty slice has nowhere to move to.
  return ElementCount(x.shape) == 0 ? Select(x, axis, 0)
                                    : Select(x, axis, index);
}

}  // namespace memplan
