// The safetensors files of a Hugging Face folder.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "llvm/Support/Error.h"
#include "llvm/Support/MemoryBuffer.h"
#include "planner/models/spec.h"

namespace memplan::hf {

std::string PathInFolder(const std::string& folder, const std::string& name);

// A tensor of a file. Borrows its data from the Checkpoint.
struct SavedTensor {
  // Of its file, or of the index if that file is absent.
  std::string path;
  // As safetensors names it. Empty, like the rest, if the file is absent.
  std::string type;
  Dims shape;
  std::string_view data;

  std::optional<DType> float_type() const;
};

using SavedTensors = std::map<std::string, SavedTensor>;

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

// Opens nothing until it is asked. Read returns its errors, and the other
// methods throw a Refusal. Both name the file and the tensor.
class Checkpoint : public models::WeightSource {
 public:
  // `name` is a file's or an index's; empty for the usual ones.
  Checkpoint(std::string folder, std::string name)
      : folder_(std::move(folder)), named_(std::move(name)) {}

  // Read then gives matrices with the adapter merged into them.
  void set_adapter(Adapter adapter) { adapter_ = std::move(adapter); }

  // By their names as saved. Empty if the folder has no weights.
  SavedTensors Tensors();

  // Whether two floating-point tensors of this shape are equal as `dtype`.
  bool Equal(const std::string& first, const std::string& second,
             const Dims& shape, DType dtype);

  // The tensor must have a floating-point type.
  llvm::Error Read(const std::string& name, const Dims& shape,
                   std::optional<AxisRange> range, DType dtype,
                   ByteSink sink) override;

  // The names of the index and of the files that reading may open.
  std::string IndexName() const;
  const std::set<std::string>& FileNames();

 private:
  std::string PathOf(const std::string& name) const {
    return PathInFolder(folder_, name);
  }
  bool Holds(const std::string& name) const;
  const SavedTensors& Open(const std::string& file);
  [[noreturn]] void RefuseAsEmpty() const;
  const SavedTensor& Find(const std::string& name);
  const SavedTensor& FindFloats(const std::string& name, const Dims& shape);

  std::string folder_;
  std::string named_;
  Adapter adapter_;
  // Absent until the folder has been looked at.
  std::optional<std::set<std::string>> files_;
  // Each tensor's file. Empty if one file has them all.
  std::map<std::string, std::string> index_;
  std::map<std::string, SavedTensors> opened_;
  std::vector<std::unique_ptr<llvm::MemoryBuffer>> mappings_;
};

}  // namespace memplan::hf
