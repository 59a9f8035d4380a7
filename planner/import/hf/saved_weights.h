// A decoder's parameters, read from whichever form its checkpoint has.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "planner/import/hf/checkpoint.h"
#include "planner/import/hf/config.h"

namespace memplan::hf {

// LoRA: a module's matrix gains `scale` * b @ a.
struct Adapter {
  struct Factors {
    // Of `file`.
    const SavedTensor* a = nullptr;
    const SavedTensor* b = nullptr;
    // Which of the rows of b are the parameter's.
    SavedPlace place;
    // The adapter's, unless it has others for the experts' gate and up. Stacked
    // experts have a[experts, rank, columns] and b[rows, rank, experts].
    int64_t rank = 0;
    double scale = 1;
  };

  std::shared_ptr<Checkpoint> file;
  int64_t rank = 0;
  double scale = 1;
  // Only training has it.
  double dropout = 0;
  // By the parameter's name.
  std::map<std::string, Factors> factors;
};

// Whether the tensor can be at `place`, which is then transposed if need be: as
// in transformers, stacked experts whose shape shows it may be either way
// round.
bool FitPlace(const SavedTensor& tensor, SavedPlace& place);

// "FILE: tensor 'NAME' is SHAPE, but the config implies SHAPE".
std::string DescribeMisfit(const SavedTensor& tensor, const SavedPlace& place);

class SavedWeights : public models::WeightSource {
 public:
  // The matrices come with the adapter merged into them.
  SavedWeights(std::shared_ptr<Checkpoint> checkpoint, const Config& config,
               Adapter adapter = {})
      : checkpoint_(std::move(checkpoint)),
        form_(config.saved),
        shapes_(ParameterShapes(config)),
        adapter_(std::move(adapter)) {}

  // The tensors must have floating-point types.
  llvm::Error Read(const std::string& name, const Dims& shape,
                   llvm::ArrayRef<AxisRange> ranges, DType dtype,
                   ByteSink sink) override;

  void DescribeSavedForm(const Parameter& parameter,
                         fb::ShardingT& sharding) override;

 private:
  // The first place that the checkpoint has, or else the first of all.
  SavedPlace Locate(const std::string& name, const Dims& shape);
  const SavedTensor& TensorAt(SavedPlace& place, int64_t expert);

  std::shared_ptr<Checkpoint> checkpoint_;
  SavedForm form_;
  Shapes shapes_;
  Adapter adapter_;
};

}  // namespace memplan::hf
