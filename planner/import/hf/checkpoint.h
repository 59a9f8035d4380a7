// The safetensors files of a Hugging Face folder.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "llvm/Support/MemoryBuffer.h"
#include "planner/ir/graph.h"

namespace memplan::hf {

std::string PathInFolder(const std::string& folder, const std::string& name);

// A tensor of a file. Borrows its data from the Checkpoint.
struct SavedTensor {
  std::string name;
  // Of its file.
  std::string_view path;
  // As safetensors names it. Empty, like the rest, if the file is absent.
  std::string type;
  Dims shape;
  std::string_view data;

  std::optional<DType> float_type() const;
};

// By their ShortName.
using SavedTensors = std::map<std::string, SavedTensor, std::less<>>;

// Floating-point numbers, rounded to another type. They need not be aligned.
std::string Converted(std::string_view elements, DType from, DType to);
std::vector<double> AsDoubles(std::string_view elements, DType dtype);

// Whether two floating-point tensors of one size are equal as `dtype`.
bool EqualAs(const SavedTensor& a, const SavedTensor& b, DType dtype);

// Opens nothing until it is asked. Its methods throw a Refusal that names the
// file and the tensor.
class Checkpoint {
 public:
  // `name` is a file's or an index's; empty for the usual ones.
  Checkpoint(std::string folder, std::string name)
      : folder_(std::move(folder)), named_(std::move(name)) {}

  // Empty if the folder has no weights.
  const SavedTensors& Tensors();
  // Whether Tensors has succeeded.
  bool is_open() const { return tensors_.has_value(); }
  // By a name with any prefix. Null if there is none.
  const SavedTensor* Find(std::string_view name);
  // The same, of one that must be there with a floating-point type.
  const SavedTensor& FindFloats(const std::string& name);

  // Of the index, or of the only file.
  std::string MainPath();
  // The names of the index and of the files that reading may open.
  std::string IndexName() const;
  const std::set<std::string>& FileNames();

 private:
  std::string PathOf(const std::string& name) const {
    return PathInFolder(folder_, name);
  }
  bool Holds(const std::string& name) const;
  void AddTensor(SavedTensor tensor, const std::string& file,
                 SavedTensors& tensors);
  [[noreturn]] void RefuseAsEmpty() const;

  std::string folder_;
  std::string named_;
  // Absent until the folder has been looked at.
  std::optional<std::set<std::string>> files_;
  // Each tensor's file. Empty if one file has them all.
  std::map<std::string, std::string> index_;
  std::optional<SavedTensors> tensors_;
  // Each file's, for its tensors to borrow.
  std::map<std::string, std::string> paths_;
  std::vector<std::unique_ptr<llvm::MemoryBuffer>> mappings_;
};

}  // namespace memplan::hf
