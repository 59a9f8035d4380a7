#include "planner/import/hf/checkpoint.h"

#include <algorithm>
#include <cstring>

#include "llvm/Support/Endian.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/Path.h"
#include "planner/import/hf/json_fields.h"
#include "planner/import/hf/saved_form.h"
#include "runtime/math/element.h"
#include "schema/limits.h"
#include "schema/support/error.h"

namespace memplan::hf {

std::optional<DType> SavedTensor::float_type() const {
  if (type == "BF16") return DType::kBF16;
  if (type == "F16") return DType::kF16;
  if (type == "F32") return DType::kF32;
  if (type == "F64") return DType::kF64;
  return std::nullopt;
}

std::string PathInFolder(const std::string& folder, const std::string& name) {
  llvm::SmallString<256> path(folder);
  llvm::sys::path::append(path, name);
  return path.str().str();
}

namespace {

constexpr const char* kWholeCheckpoint = "model.safetensors";
constexpr const char* kCheckpointIndex = "model.safetensors.index.json";

SavedTensor ReadSavedTensor(const JsonField& entry, std::string_view data) {
  SavedTensor tensor{.name = entry.path()};
  tensor.type = entry["dtype"].Text();
  const std::vector<JsonField> ends = entry["data_offsets"].Items();
  if (ends.size() != 2) entry["data_offsets"].Reject("not two numbers");
  const int64_t begin = ends[0].Int(0, kMaxBytes);
  const int64_t end = ends[1].Int(begin, kMaxBytes);
  if (end > std::ssize(data)) {
    Refuse("it ends before tensor '{0}' does; download it again", entry.path());
  }
  tensor.data = data.substr(begin, end - begin);
  __int128 count = 1;
  for (const JsonField& side : entry["shape"].Items()) {
    tensor.shape.push_back(side.Int(0, kMaxBytes));
    count = std::min<__int128>(count * tensor.shape.back(), kMaxBytes);
  }
  const std::optional<DType> dtype = tensor.float_type();
  if (dtype && count * ElementBytes(*dtype) != end - begin) {
    Refuse("tensor '{0}' has {1} bytes, which is not {2} of {3}", entry.path(),
           end - begin, FormatShape(tensor.shape), tensor.type);
  }
  return tensor;
}

std::vector<SavedTensor> ReadSafetensors(std::string_view bytes) {
  constexpr size_t kLengthBytes = 8;
  // The format's own limit.
  constexpr size_t kLongestHeader = 100'000'000;
  const uint64_t length = bytes.size() < kLengthBytes
                              ? UINT64_MAX
                              : llvm::support::endian::read64le(bytes.data());
  if (length > kLongestHeader || kLengthBytes + length > bytes.size()) {
    Refuse("it is cut short, or not a safetensors file; download it again");
  }
  const llvm::json::Value document =
      ParsePythonJson(bytes.substr(kLengthBytes, length));
  const JsonField header(document);
  std::vector<SavedTensor> tensors;
  for (const std::string& name : header.Keys()) {
    if (name == "__metadata__") continue;
    tensors.push_back(
        ReadSavedTensor(header[name], bytes.substr(kLengthBytes + length)));
  }
  return tensors;
}

template <typename From, typename To>
void ConvertSaved(const char* from, size_t count, char* to) {
  for (size_t i = 0; i < count; ++i) {
    From value;
    std::memcpy(&value, from + i * sizeof(From), sizeof(From));
    const To converted = math::Cast<To>(value);
    std::memcpy(to + i * sizeof(To), &converted, sizeof(To));
  }
}

}  // namespace

std::string Converted(std::string_view elements, DType from, DType to) {
  if (from == to) return std::string(elements);
  const size_t count = elements.size() / ElementBytes(from);
  std::string result(count * ElementBytes(to), '\0');
  math::VisitFloat(from, [&](auto source) {
    math::VisitFloat(to, [&](auto target) {
      ConvertSaved<decltype(source), decltype(target)>(elements.data(), count,
                                                       result.data());
    });
  });
  return result;
}

std::vector<double> AsDoubles(std::string_view elements, DType dtype) {
  const std::string bytes = Converted(elements, dtype, DType::kF64);
  std::vector<double> values(bytes.size() / sizeof(double));
  if (!values.empty()) std::memcpy(values.data(), bytes.data(), bytes.size());
  return values;
}

bool EqualAs(const SavedTensor& a, const SavedTensor& b, DType dtype) {
  constexpr int64_t kPiece = int64_t{1} << 16;
  if (a.type == b.type && a.data == b.data) return true;
  for (int64_t at = 0; at < ElementCount(a.shape); at += kPiece) {
    const auto piece = [&](const SavedTensor& x) {
      const int64_t width = ElementBytes(*x.float_type());
      return Converted(x.data.substr(at * width, kPiece * width),
                       *x.float_type(), dtype);
    };
    if (piece(a) != piece(b)) return false;
  }
  return true;
}

bool Checkpoint::Holds(const std::string& name) const {
  return llvm::sys::fs::exists(PathOf(name));
}

std::string Checkpoint::IndexName() const {
  return named_.ends_with(".json") ? named_ : kCheckpointIndex;
}

const std::set<std::string>& Checkpoint::FileNames() {
  if (files_) return *files_;
  std::set<std::string> files;
  const std::string whole = named_.empty() ? kWholeCheckpoint : named_;
  const std::string index = named_.empty() ? kCheckpointIndex : named_;
  // As in transformers, the one file wins over an index.
  if (!whole.ends_with(".json") && Holds(whole)) {
    files.insert(whole);
  } else if (Holds(index)) {
    ReadJsonFile(PathOf(index), 100, "an index", [&](const JsonField& root) {
      const JsonField map = root["weight_map"];
      for (const std::string& tensor : map.Keys()) {
        const std::string& file = index_[tensor] = map[tensor].Text();
        if (!IsWithinFolder(file)) {
          map[tensor].Reject("not a file in the model's folder");
        }
        files.insert(file);
      }
    });
  }
  return files_.emplace(std::move(files));
}

std::string Checkpoint::MainPath() {
  return PathOf(FileNames().empty() || !index_.empty() ? IndexName()
                                                       : *FileNames().begin());
}

void Checkpoint::RefuseAsEmpty() const {
  const std::string place = folder_.empty() ? "." : folder_;
  if (!named_.empty()) {
    Refuse("{0} has no {1}, which 'transformers_weights' names", place, named_);
  }
  if (Holds("pytorch_model.bin") || Holds("pytorch_model.bin.index.json")) {
    Refuse(
        "{0} has its weights as pickled .bin files, which memplan does not "
        "read; load the model in transformers and save_pretrained() it as "
        "safetensors",
        place);
  }
  Refuse(
      "{0} has no {1} or {2}; download the weights, or leave out "
      "--weights-out",
      place, kWholeCheckpoint, kCheckpointIndex);
}

void Checkpoint::AddTensor(SavedTensor tensor, const std::string& file,
                           SavedTensors& tensors) {
  const auto listed = index_.find(tensor.name);
  if (listed != index_.end() && listed->second != file) return;
  tensor.path = paths_[file];
  std::string name = ShortName(tensor.name).str();
  // As transformers saves the decoder of a Kimi K2.5.
  if (name.starts_with("blocks.")) name.replace(0, name.find('.'), "layers");
  SavedTensor& own = tensors[name];
  if (!own.name.empty() && own.name != tensor.name) {
    Refuse("{0} has '{1}' and '{2}', which are one parameter", MainPath(),
           own.name, tensor.name);
  }
  own = std::move(tensor);
}

const SavedTensors& Checkpoint::Tensors() {
  if (tensors_) return *tensors_;
  SavedTensors tensors;
  std::set<std::string> absent;
  for (const std::string& file : FileNames()) {
    paths_[file] = PathOf(file);
    if (!Holds(file)) {
      absent.insert(file);
      continue;
    }
    std::vector<SavedTensor> of_file;
    mappings_.push_back(MapFile(PathOf(file), [&](std::string_view bytes) {
      of_file = ReadSafetensors(bytes);
    }));
    for (SavedTensor& x : of_file) AddTensor(std::move(x), file, tensors);
  }
  for (const auto& [name, file] : index_) {
    if (absent.contains(file)) AddTensor({.name = name}, file, tensors);
  }
  return tensors_.emplace(std::move(tensors));
}

const SavedTensor* Checkpoint::Find(std::string_view name) {
  const auto found = Tensors().find(std::string_view(ShortName(name)));
  return found == Tensors().end() ? nullptr : &found->second;
}

const SavedTensor& Checkpoint::FindFloats(const std::string& name) {
  if (FileNames().empty()) RefuseAsEmpty();
  const SavedTensor* const tensor = Find(name);
  if (tensor == nullptr) {
    Refuse("{0} has no tensor '{1}', which the config implies", MainPath(),
           name);
  }
  if (tensor->type.empty()) {
    Refuse("{0}: cannot read it, as there is no such file; download it",
           std::string(tensor->path));
  }
  if (!tensor->float_type()) {
    Refuse("{0}: tensor '{1}' is {2}, and quantised weights cannot be run",
           std::string(tensor->path), tensor->name, tensor->type);
  }
  return *tensor;
}

}  // namespace memplan::hf
