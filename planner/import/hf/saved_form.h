// How a family's checkpoints differ from the planner's one form of parameters.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "llvm/ADT/StringRef.h"
#include "planner/ir/graph.h"

namespace memplan::hf {

inline constexpr const char* kHeadName = "lm_head.weight";

// Of parameters, by their names.
using Shapes = std::map<std::string, Dims>;

// Without the modules around a decoder's own, which differ with the class that
// saved it: "layers.0.mlp" for "model.language_model.layers.0.mlp".
llvm::StringRef ShortName(llvm::StringRef name);

// Whether a ShortName is in a multimodal model's towers.
bool IsOfTower(llvm::StringRef name);

// The two modules in which MLX keeps latent attention's kv_b_proj. None for any
// other module.
std::vector<std::string> MlxLatentHalves(llvm::StringRef module);

// One way in which a checkpoint may hold a parameter, which is taken as
// [experts, rows, columns]. Its rows are its outputs.
struct SavedPlace {
  // Of the tensor. If each expert has its own, `*` stands for its number.
  std::string name;
  // What the parameter has. `experts` is 1 unless it is stacked.
  bool stacked = false;
  int64_t experts = 1;
  int64_t rows = 0;
  int64_t columns = 1;
  // The tensor's rows are `groups` runs of `period`, and the parameter has an
  // equal share of each, from `first` on.
  int64_t groups = 1;
  int64_t period = 0;
  int64_t first = 0;
  bool transposed = false;
  // MLX's own names. It also changes some values, so they are only sized.
  bool only_sized = false;

  bool one_by_one() const { return name.find('*') != std::string::npos; }
  int64_t tensors() const { return one_by_one() ? experts : 1; }
  std::string Name(int64_t expert) const;
  // The same without ".weight".
  std::string Module(int64_t expert) const;

  int64_t saved_rows() const { return groups * period; }
  int64_t SavedRow(int64_t row) const {
    return row / (rows / groups) * period + first + row % (rows / groups);
  }
  // Of each tensor, which may have more axes of 1.
  Dims SavedShape() const;
  bool HasShape(const Dims& shape) const;

  // In elements of the tensor.
  int64_t expert_stride() const {
    return one_by_one() ? 0 : saved_rows() * columns;
  }
  int64_t row_stride() const { return transposed ? 1 : columns; }
  int64_t column_stride() const { return transposed ? saved_rows() : 1; }
};

// Rules name runs of whole parts of a dotted name, such as "mlp.up_proj". A
// parameter is fused first, then renamed, and then transposed. A checkpoint may
// follow any of the fusions and renamings, as transformers saves both the Hub's
// form and its modules'.
//
// Experts need no rules for being saved one by one, as w1, w3 and w2, or in a
// gate_up_proj that has one part after the other.
class SavedForm {
 public:
  // The module `whole` has the outputs of the modules `parts`, one after
  // another. With several `groups`, each has an equal share of every part.
  void Fuse(std::string whole, std::vector<std::string> parts,
            int64_t groups = 1) {
    fusions_.push_back({std::move(whole), std::move(parts), groups});
  }
  // Renamings apply in order, each to what the earlier ones left.
  void Rename(std::string own, std::string saved) {
    renamings_.push_back({std::move(own), std::move(saved)});
  }
  // A renaming that all checkpoints follow, since `own` is inside another of
  // their modules. A list that names that module then leaves this one out.
  void Move(std::string own, std::string saved) {
    renamings_.push_back({std::move(own), std::move(saved), /*always=*/true});
  }
  // The module's matrices are saved as [inputs, outputs]. Of experts, this
  // holds for stacks whose names lack ".weight".
  void Transpose(std::string saved) { transposed_.push_back(std::move(saved)); }

  // In the order in which to try them. `shapes` has those of the parameters
  // that it may be fused with.
  std::vector<SavedPlace> PlacesOf(const std::string& name, const Dims& shape,
                                   const Shapes& shapes) const;

 private:
  struct Fusion {
    std::string whole;
    std::vector<std::string> parts;
    int64_t groups = 1;
  };

  struct Renaming {
    std::string own;
    std::string saved;
    bool always = false;
  };

  static void AddFused(const Fusion& fusion, const SavedPlace& own,
                       const Shapes& shapes, std::vector<SavedPlace>& places);
  void AddSpellings(const SavedPlace& place, bool is_fused,
                    std::vector<SavedPlace>& places) const;

  std::vector<Fusion> fusions_;
  std::vector<Renaming> renamings_;
  std::vector<std::string> transposed_;
};

}  // namespace memplan::hf
