#include "planner/import/hf/checkpoint.h"

#include <algorithm>
#include <cstring>

#include "llvm/Support/Endian.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/Path.h"
#include "planner/import/hf/json_fields.h"
#include "runtime/math/element.h"
#include "schema/decoder_ports.h"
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

// Converted elements go to a sink in pieces of this size.
constexpr int64_t kPieceElements = int64_t{1} << 16;

SavedTensor ReadSavedTensor(const JsonField& entry, std::string_view data) {
  SavedTensor tensor;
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

SavedTensors ReadSafetensors(std::string_view bytes) {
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
  SavedTensors tensors;
  for (const std::string& name : header.Keys()) {
    if (name == "__metadata__") continue;
    tensors[name] =
        ReadSavedTensor(header[name], bytes.substr(kLengthBytes + length));
  }
  return tensors;
}

// The file's elements need not be aligned.
template <typename From, typename To>
void ConvertSaved(const char* from, size_t count, char* to) {
  for (size_t i = 0; i < count; ++i) {
    From value;
    std::memcpy(&value, from + i * sizeof(From), sizeof(From));
    const To converted = math::Cast<To>(value);
    std::memcpy(to + i * sizeof(To), &converted, sizeof(To));
  }
}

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

void WriteConverted(std::string_view elements, DType from, DType to,
                    ByteSink sink) {
  if (from == to && !elements.empty()) return sink(elements);
  const size_t piece = kPieceElements * ElementBytes(from);
  for (size_t at = 0; at < elements.size(); at += piece)
    sink(Converted(elements.substr(at, piece), from, to));
}

// The bytes of `count` elements from `first` on, or of those that there are.
std::string_view SavedElements(const SavedTensor& x, int64_t first,
                               int64_t count) {
  const int64_t width = ElementBytes(*x.float_type());
  return x.data.substr(first * width, count * width);
}

std::vector<double> AsDoubles(const SavedTensor& x, std::string_view elements) {
  const std::string bytes = Converted(elements, *x.float_type(), DType::kF64);
  std::vector<double> values(bytes.size() / sizeof(double));
  std::memcpy(values.data(), bytes.data(), bytes.size());
  return values;
}

// A matrix with an adapter's product, `scale` * b @ a, added in f64.
struct AdaptedMatrix {
  const SavedTensor& base;
  double scale;
  std::vector<double> a;
  std::vector<double> b;

  void Write(int64_t begin, int64_t count, DType dtype, ByteSink sink) const {
    const int64_t columns = base.shape[1];
    const int64_t rank = std::ssize(a) / columns;
    for (const int64_t end = begin + count; begin < end;) {
      const int64_t row = begin / columns;
      const int64_t first = begin % columns;
      std::vector<double> sums = AsDoubles(
          base,
          SavedElements(base, begin, std::min(end - begin, columns - first)));
      for (int64_t k = 0; k < rank; ++k) {
        const double weight = scale * b[row * rank + k];
        const double* const of_a = &a[k * columns + first];
        for (size_t i = 0; i < sums.size(); ++i) sums[i] += weight * of_a[i];
      }
      WriteConverted({reinterpret_cast<const char*>(sums.data()),
                      sums.size() * sizeof(double)},
                     DType::kF64, dtype, sink);
      begin += std::ssize(sums);
    }
  }
};

}  // namespace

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

const SavedTensors& Checkpoint::Open(const std::string& file) {
  if (!opened_.contains(file)) {
    mappings_.push_back(MapFile(PathOf(file), [&](std::string_view bytes) {
      opened_.emplace(file, ReadSafetensors(bytes));
    }));
    for (auto& [name, tensor] : opened_[file]) tensor.path = PathOf(file);
  }
  return opened_[file];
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

const SavedTensor& Checkpoint::Find(const std::string& name) {
  if (FileNames().empty()) RefuseAsEmpty();
  // A model saved without its head has no prefix, and either of two tied
  // matrices may be the one that was saved.
  std::vector<std::string> spellings = {name};
  if (name.starts_with("model.")) spellings.push_back(name.substr(6));
  if (name == decoder_ports::kEmbeddingTable) {
    spellings.emplace_back("lm_head.weight");
  }
  std::string file = index_.empty() ? *FileNames().begin() : IndexName();
  for (const std::string& spelling : spellings) {
    if (!index_.empty()) {
      if (!index_.contains(spelling)) continue;
      file = index_[spelling];
    }
    if (Open(file).contains(spelling)) return Open(file).at(spelling);
  }
  Refuse("{0} has no tensor '{1}', which the config implies", PathOf(file),
         name);
}

const SavedTensor& Checkpoint::FindFloats(const std::string& name,
                                          const Dims& shape) {
  const SavedTensor& tensor = Find(name);
  if (!tensor.float_type()) {
    Refuse("{0}: tensor '{1}' is {2}, and quantised weights cannot be run",
           tensor.path, name, tensor.type);
  }
  if (tensor.shape != shape) {
    Refuse("{0}: tensor '{1}' is {2}, but the config implies {3}", tensor.path,
           name, FormatShape(tensor.shape), FormatShape(shape));
  }
  return tensor;
}

llvm::Error Checkpoint::Read(const std::string& name, const Dims& shape,
                             std::optional<AxisRange> range, DType dtype,
                             ByteSink sink) try {
  const SavedTensor& tensor = FindFloats(name, shape);
  const auto [axis, begin, count] = range.value_or(AxisRange{0, 0, shape[0]});
  const llvm::ArrayRef<int64_t> sides = shape;
  const int64_t runs = ElementCount(sides.take_front(axis));
  const int64_t inner = ElementCount(sides.drop_front(axis + 1));
  const int64_t first = std::min(begin, shape[axis]);
  const int64_t present = std::min(count, shape[axis] - first);
  const auto factor = [&](const std::string& saved_as, const Dims& implied) {
    const SavedTensor& x = adapter_.file->FindFloats(saved_as, implied);
    return AsDoubles(x, x.data);
  };
  std::optional<AdaptedMatrix> adapted;
  if (adapter_.factors.contains(name)) {
    const auto& [a, b] = adapter_.factors[name];
    adapted.emplace(AdaptedMatrix{tensor, adapter_.scale,
                                  factor(a, {adapter_.rank, shape[1]}),
                                  factor(b, {shape[0], adapter_.rank})});
  }
  for (int64_t run = 0; run < runs; ++run) {
    const int64_t start = (run * shape[axis] + first) * inner;
    if (adapted) {
      adapted->Write(start, present * inner, dtype, sink);
    } else {
      WriteConverted(SavedElements(tensor, start, present * inner),
                     *tensor.float_type(), dtype, sink);
    }
    models::WriteZeros((count - present) * inner * ElementBytes(dtype), sink);
  }
  return llvm::Error::success();
} catch (const Refusal& refusal) {
  return BadInput("{0}", refusal.what());
}

SavedTensors Checkpoint::Tensors() {
  SavedTensors tensors;
  for (const std::string& file : FileNames()) {
    if (!Holds(file)) continue;
    for (const auto& [name, tensor] : Open(file)) tensors[name] = tensor;
  }
  for (const auto& [name, file] : index_) {
    if (!Holds(file)) tensors.insert({name, {.path = PathOf(IndexName())}});
  }
  return tensors;
}

bool Checkpoint::Equal(const std::string& first, const std::string& second,
                       const Dims& shape, DType dtype) {
  const SavedTensor& a = FindFloats(first, shape);
  const SavedTensor& b = FindFloats(second, shape);
  if (a.type == b.type && a.data == b.data) return true;
  for (int64_t at = 0; at < ElementCount(shape); at += kPieceElements) {
    const auto piece = [&](const SavedTensor& x) {
      return Converted(SavedElements(x, at, kPieceElements), *x.float_type(),
                       dtype);
    };
    if (piece(a) != piece(b)) return false;
  }
  return true;
}

}  // namespace memplan::hf
