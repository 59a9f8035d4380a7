// The safetensors files of a Hugging Face folder.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "llvm/Support/Error.h"
#include "planner/models/weight_source.h"

namespace memplan::hf {

std::string PathInFolder(const std::string& folder, const std::string& name);

// What a file's header says of a tensor.
struct TensorHeader {
  // Of its file, or of the index if that file is absent.
  std::string path;
  // As safetensors names it. Empty, like the rest, if the file is absent.
  std::string type;
  Dims shape;
  int64_t bytes = 0;

  std::optional<DType> float_type() const;
};

using TensorHeaders = std::map<std::string, TensorHeader>;

class Checkpoint;

// LoRA: a matrix gains `scale` * B @ A.
struct Adapter {
  struct Factors {
    std::string a;
    std::string b;
  };

  std::shared_ptr<Checkpoint> file;
  int64_t rank = 0;
  double scale = 1;
  // Their names in `file`, by the matrix's name in the model.
  std::map<std::string, Factors> factors;
};

// Opens nothing until it is asked. Errors name the file and the tensor.
class Checkpoint : public models::WeightSource {
 public:
  // `name` is a file's or an index's; empty for the usual ones.
  Checkpoint(std::string folder, std::string name);
  ~Checkpoint() override;

  // Read then gives matrices with the adapter merged into them.
  void set_adapter(Adapter adapter) { adapter_ = std::move(adapter); }

  // By the tensors' names as saved. Empty if the folder has no weights.
  llvm::Expected<TensorHeaders> Headers();

  // Whether two floating-point tensors of one shape are equal as `dtype`.
  llvm::Expected<bool> Equal(const std::string& first,
                             const std::string& second, DType dtype);

  // The tensor must have a floating-point type.
  llvm::Error Read(const std::string& name, const Dims& shape,
                   std::optional<AxisRange> range, DType dtype,
                   ByteSink sink) override;

  // The type of its largest tensor; nothing if the folder has no weights.
  llvm::Expected<std::optional<DType>> StoredType();

  // Every file that reading may open.
  llvm::Expected<std::vector<std::string>> Paths();

 private:
  struct Files;

  std::unique_ptr<Files> files_;
  Adapter adapter_;
};

}  // namespace memplan::hf
