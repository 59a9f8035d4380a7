#include "planner/import/hf/saved_form.h"

#include <algorithm>
#include <cassert>
#include <optional>

#include "llvm/ADT/STLExtras.h"
#include "schema/decoder_ports.h"
#include "schema/limits.h"

namespace memplan::hf {
namespace {

// Where `name` has the whole parts `run`, or npos.
size_t FindRun(const std::string& name, const std::string& run) {
  return ("." + name + ".").find("." + run + ".");
}

bool HasRun(const std::string& name, const std::string& run) {
  return FindRun(name, run) != std::string::npos;
}

std::optional<std::string> WithRunReplaced(std::string name,
                                           const std::string& run,
                                           const std::string& other) {
  const size_t at = FindRun(name, run);
  if (at == std::string::npos) return std::nullopt;
  return name.replace(at, run.size(), other);
}

Dims WithoutOnes(Dims shape) {
  shape.erase(std::remove(shape.begin(), shape.end(), 1), shape.end());
  return shape;
}

// The other names that any family's experts may have, unless they are fused.
constexpr struct {
  const char* own;
  const char* saved;
  bool only_sized = false;
} kExpertNames[] = {
    {"experts", "experts.*"},
    {"experts.gate_proj", "experts.*.w1"},
    {"experts.down_proj", "experts.*.w2"},
    {"experts.up_proj", "experts.*.w3"},
    {"experts", "switch_mlp", true},
    {"experts", "experts.switch_glu", true},
    {"experts.up_proj", "switch_mlp.fc1", true},
    {"experts.down_proj", "switch_mlp.fc2", true},
};

}  // namespace

llvm::StringRef ShortName(llvm::StringRef name) {
  for (const char* prefix : {"base_model.model.", "model.", "language_model.",
                             "model.", "transformer.", "backbone."}) {
    name.consume_front(prefix);
  }
  return name;
}

bool IsOfTower(llvm::StringRef name) {
  const llvm::StringRef top = name.split('.').first;
  return top.contains("vision") || top.contains("visual") ||
         top.contains("audio") || top.contains("projector");
}

std::vector<std::string> MlxLatentHalves(llvm::StringRef module) {
  if (!module.consume_back(".kv_b_proj")) return {};
  return {module.str() + ".embed_q", module.str() + ".unembed_out"};
}

std::string SavedPlace::Name(int64_t expert) const {
  const size_t at = name.find('*');
  if (at == std::string::npos) return name;
  return std::string(name).replace(at, 1, std::to_string(expert));
}

std::string SavedPlace::Module(int64_t expert) const {
  const std::string whole = Name(expert);
  llvm::StringRef module = whole;
  module.consume_back(".weight");
  return module.str();
}

Dims SavedPlace::SavedShape() const {
  Dims shape;
  if (stacked && !one_by_one()) shape.push_back(experts);
  shape.push_back(saved_rows());
  if (columns != 1) shape.insert(shape.end() - (transposed ? 1 : 0), columns);
  return shape;
}

bool SavedPlace::HasShape(const Dims& shape) const {
  return WithoutOnes(shape) == WithoutOnes(SavedShape());
}

void SavedForm::AddFused(const Fusion& fusion, const SavedPlace& own,
                         const Shapes& shapes,
                         std::vector<SavedPlace>& places) {
  const auto part = llvm::find_if(fusion.parts, [&](const std::string& run) {
    return HasRun(own.name, run);
  });
  if (part == fusion.parts.end()) return;
  SavedPlace place = own;
  place.name = *WithRunReplaced(own.name, *part, fusion.whole);
  place.groups = fusion.groups;
  place.period = 0;
  for (const std::string& other : fusion.parts) {
    if (other == *part) place.first = place.period;
    // A layer may lack some parts.
    const auto found = shapes.find(*WithRunReplaced(own.name, *part, other));
    if (found == shapes.end()) continue;
    const int64_t rows = found->second[own.stacked ? 1 : 0];
    assert(rows % fusion.groups == 0);
    place.period += rows / fusion.groups;
  }
  if (place.period != 0) places.push_back(std::move(place));
}

void SavedForm::AddSpellings(const SavedPlace& place, bool is_fused,
                             std::vector<SavedPlace>& places) const {
  // Those with more renamings come first.
  std::vector<std::string> names = {place.name};
  for (const auto& [own, saved, always] : renamings_) {
    for (size_t i = 0; i < names.size(); ++i) {
      auto renamed = WithRunReplaced(names[i], own, saved);
      if (!renamed) continue;
      if (always) {
        names[i] = std::move(*renamed);
      } else {
        names.insert(names.begin() + i++, std::move(*renamed));
      }
    }
  }
  const auto add = [&](std::string name) -> SavedPlace& {
    places.push_back(place);
    places.back().name = std::move(name);
    return places.back();
  };
  for (const std::string& name : names) {
    const bool transposed =
        llvm::any_of(transposed_, [&](auto& run) { return HasRun(name, run); });
    add(name).transposed =
        transposed && !(place.stacked && name.ends_with(".weight"));
    if (!place.stacked) continue;
    const auto [module, leaf] = llvm::StringRef(name).rsplit('.');
    if (leaf == "weight") add(module.str()).transposed = transposed;
    if (leaf == "bias") add(module.str() + "_bias");
    if (is_fused) continue;
    for (const auto& row : kExpertNames) {
      if (auto other = WithRunReplaced(name, row.own, row.saved))
        add(std::move(*other)).only_sized = row.only_sized;
    }
  }
}

std::vector<SavedPlace> SavedForm::PlacesOf(const std::string& name,
                                            const Dims& shape,
                                            const Shapes& shapes) const {
  SavedPlace own{.name = name,
                 .stacked = shape.size() > 1 && HasRun(name, "mlp.experts")};
  llvm::ArrayRef<int64_t> sides = shape;
  if (own.stacked) own.experts = sides.front();
  sides = sides.drop_front(own.stacked ? 1 : 0);
  own.rows = own.period = sides.front();
  own.columns = ElementCount(sides.drop_front());

  std::vector<SavedPlace> fused;
  for (const Fusion& fusion : fusions_) AddFused(fusion, own, shapes, fused);
  if (own.stacked && fused.empty()) {
    AddFused({"experts.gate_up_proj", {"experts.gate_proj", "experts.up_proj"}},
             own, shapes, fused);
  }
  std::vector<SavedPlace> places;
  // A fused tensor may have the name of one of its parts.
  if (llvm::none_of(fused, [&](auto& place) { return place.name == name; }))
    AddSpellings(own, /*is_fused=*/false, places);
  for (const SavedPlace& place : fused)
    AddSpellings(place, /*is_fused=*/true, places);
  // Either of two tied matrices may be the one that was saved.
  if (name == decoder_ports::kEmbeddingTable && !shapes.contains(kHeadName))
    places.emplace_back(own).name = kHeadName;
  return places;
}

}  // namespace memplan::hf
