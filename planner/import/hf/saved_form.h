// How a family's checkpoints differ from the planner's one form of parameters.
#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

namespace memplan::hf {

// Rules name runs of whole parts of a dotted name, such as "mlp.up_proj". A
// parameter is fused first, then renamed, and then transposed.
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
    renamings_.emplace_back(std::move(own), std::move(saved));
  }
  // The module's matrices are saved as [inputs, outputs].
  void Transpose(std::string saved) { transposed_.push_back(std::move(saved)); }

 private:
  struct Fusion {
    std::string whole;
    std::vector<std::string> parts;
    int64_t groups = 1;
  };

  std::vector<Fusion> fusions_;
  std::vector<std::pair<std::string, std::string>> renamings_;
  std::vector<std::string> transposed_;
};

}  // namespace memplan::hf
