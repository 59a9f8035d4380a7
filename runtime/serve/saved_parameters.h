// The tensors in which a model's checkpoint has the parameters that it trains.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "runtime/session/array.h"
#include "runtime/session/interface.h"

namespace memplan {

// See Sharding in plan.fbs.
class SavedParameters {
 public:
  static llvm::Expected<SavedParameters> Of(const Plan& plan,
                                            const Interface& parameters);

  // Their names, types and shapes.
  const std::vector<WholePort>& tensors() const { return tensors_; }

  // From an array for each parameter to one for each tensor, and back. Those
  // that are the same in both are borrowed, or moved. `made` keeps the others.
  // No parameters give no tensors.
  std::vector<const Array*> Save(const std::vector<Array>& parameters,
                                 std::vector<Array>& made) const;
  std::vector<Array> Load(std::vector<Array> tensors) const;

 private:
  struct View {
    DType dtype = DType::kF32;
    std::vector<int64_t> shape;
    // One, or one for each index along the first axis.
    std::vector<size_t> tensors;
    int64_t offset = 0;
    // None if the parameter is its tensor.
    std::vector<fb::SavedAxis> axes;

    // Calls `visit` with each element's tensor, and its index there and in the
    // parameter.
    template <typename Visit>
    void ForEachElement(const Visit& visit) const;
  };

  std::vector<WholePort> tensors_;
  std::vector<View> views_;
};

}  // namespace memplan
