#include "planner/import/hf/checkpoint.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <map>
#include <set>
#include <utility>

#include "llvm/Support/Endian.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/MemoryBuffer.h"
#include "llvm/Support/Path.h"
#include "planner/import/hf/json_fields.h"
#include "runtime/math/element.h"
#include "schema/decoder_ports.h"
#include "schema/error.h"
#include "schema/limits.h"
#include "schema/text_limit.h"

namespace memplan::hf {

std::optional<DType> TensorHeader::float_type() const {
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

struct SavedTensor : TensorHeader {
  std::string_view data;
};

struct SafetensorsFile {
  std::unique_ptr<llvm::MemoryBuffer> mapping;
  std::map<std::string, SavedTensor> tensors;
};

namespace {

constexpr const char* kWholeCheckpoint = "model.safetensors";
constexpr const char* kCheckpointIndex = "model.safetensors.index.json";

// Calls `read` with the mapped file, and names the file in its refusals.
template <typename Reader>
auto ReadMapped(const std::string& path, Reader read) {
  auto buffer = llvm::MemoryBuffer::getFile(path, /*IsText=*/false,
                                            /*RequiresNullTerminator=*/false);
  if (!buffer) {
    Refuse("{0}: cannot read it: {1}", path, buffer.getError().message());
  }
  try {
    if (std::string_view((*buffer)->getBuffer())
            .starts_with("version https://git-lfs")) {
      Refuse("this is a Git LFS pointer; fetch the file with `git lfs pull`");
    }
    return read(std::move(*buffer));
  } catch (const Refusal& refusal) {
    Refuse("{0}: {1}", path, refusal.what());
  }
}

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
  tensor.bytes = end - begin;
  tensor.data = data.substr(begin, tensor.bytes);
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

SafetensorsFile ReadSafetensors(std::unique_ptr<llvm::MemoryBuffer> mapping) {
  constexpr size_t kLengthBytes = 8;
  // The format's own limit.
  constexpr size_t kLongestHeader = 100'000'000;
  const std::string_view bytes = mapping->getBuffer();
  const uint64_t length = bytes.size() < kLengthBytes
                              ? UINT64_MAX
                              : llvm::support::endian::read64le(bytes.data());
  if (length > kLongestHeader || kLengthBytes + length > bytes.size()) {
    Refuse("it is cut short, or not a safetensors file; download it again");
  }
  const llvm::json::Value document =
      ParsePythonJson(bytes.substr(kLengthBytes, length));
  const JsonField header(document);
  SafetensorsFile file{std::move(mapping)};
  for (const std::string& name : header.Keys()) {
    if (name == "__metadata__") continue;
    file.tensors[name] =
        ReadSavedTensor(header[name], bytes.substr(kLengthBytes + length));
  }
  return file;
}

// The name of each tensor's file.
std::map<std::string, std::string> ReadCheckpointIndex(
    std::unique_ptr<llvm::MemoryBuffer> mapping) {
  if (auto error = RefuseOverMib(mapping->getBufferSize(), 100, "an index")) {
    Refuse("{0}", llvm::toString(std::move(error)));
  }
  const llvm::json::Value document = ParsePythonJson(mapping->getBuffer());
  const JsonField map = JsonField(document)["weight_map"];
  std::map<std::string, std::string> files;
  for (const std::string& tensor : map.Keys()) {
    const std::string file = map[tensor].Text();
    if (!IsWithinFolder(file)) {
      map[tensor].Reject("not a file in the model's folder");
    }
    files[tensor] = file;
  }
  return files;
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

// Hands on elements, in pieces of a bounded size.
class ConvertingSink {
 public:
  ConvertingSink(DType from, DType to, ByteSink sink)
      : from_(from), to_(to), sink_(sink) {}

  void Copy(std::string_view elements) {
    if (from_ == to_) {
      if (!elements.empty()) sink_(elements);
      return;
    }
    const size_t width = ElementBytes(from_);
    while (!elements.empty()) {
      const size_t count = std::min(elements.size() / width, kPieceElements);
      piece_.resize(count * ElementBytes(to_));
      math::VisitFloat(from_, [&](auto from) {
        math::VisitFloat(to_, [&](auto to) {
          ConvertSaved<decltype(from), decltype(to)>(elements.data(), count,
                                                     piece_.data());
        });
      });
      sink_(piece_);
      elements.remove_prefix(count * width);
    }
  }

  void Zeros(size_t count) {
    while (count > 0) {
      const size_t now = std::min(count, kPieceElements);
      piece_.assign(now * ElementBytes(to_), '\0');
      sink_(piece_);
      count -= now;
    }
  }

 private:
  static constexpr size_t kPieceElements = size_t{1} << 16;

  DType from_;
  DType to_;
  ByteSink sink_;
  std::string piece_;
};

std::vector<double> ReadFactor(Checkpoint& file, const std::string& name,
                               const Dims& shape) {
  std::vector<double> values(ElementCount(shape));
  char* next = reinterpret_cast<char*>(values.data());
  if (auto error = file.Read(name, shape, std::nullopt, DType::kF64,
                             [&](std::string_view piece) {
                               next = std::ranges::copy(piece, next).out;
                             })) {
    Refuse("{0}", llvm::toString(std::move(error)));
  }
  return values;
}

// Hands on runs of a matrix's elements with an adapter's product added, in f64.
class AdaptedMatrix {
 public:
  AdaptedMatrix(const SavedTensor& base, const Adapter& adapter,
                const Adapter::Factors& factors)
      : base_(base),
        rank_(adapter.rank),
        scale_(adapter.scale),
        a_(ReadFactor(*adapter.file, factors.a, {rank_, base.shape[1]})),
        b_(ReadFactor(*adapter.file, factors.b, {base.shape[0], rank_})) {}

  void Copy(int64_t begin, int64_t count, ConvertingSink& out) {
    const int64_t columns = base_.shape[1];
    for (const int64_t end = begin + count; begin < end;) {
      const int64_t row = begin / columns;
      const int64_t first = begin % columns;
      sums_.resize(std::min(end - begin, columns - first));
      char* const bytes = reinterpret_cast<char*>(sums_.data());
      math::VisitFloat(*base_.float_type(), [&](auto from) {
        ConvertSaved<decltype(from), double>(
            base_.data.data() + begin * sizeof(from), sums_.size(), bytes);
      });
      for (int64_t k = 0; k < rank_; ++k) {
        const double weight = scale_ * b_[row * rank_ + k];
        const double* const a = &a_[k * columns + first];
        for (size_t i = 0; i < sums_.size(); ++i) sums_[i] += weight * a[i];
      }
      out.Copy({bytes, sums_.size() * sizeof(double)});
      begin += std::ssize(sums_);
    }
  }

 private:
  const SavedTensor& base_;
  int64_t rank_;
  double scale_;
  std::vector<double> a_;
  std::vector<double> b_;
  std::vector<double> sums_;
};

}  // namespace

// Its methods throw a Refusal.
struct Checkpoint::Files {
  std::string folder;
  // Empty where the config names the other.
  std::string whole_name = kWholeCheckpoint;
  std::string index_name = kCheckpointIndex;
  bool listed = false;
  // As in transformers, the one file wins over an index.
  bool whole = false;
  std::map<std::string, std::string> index;
  std::map<std::string, SafetensorsFile> opened;

  std::string PathOf(const std::string& name) const {
    return PathInFolder(folder, name);
  }

  bool Holds(const std::string& name) const {
    return llvm::sys::fs::exists(PathOf(name));
  }

  void List() {
    if (listed) return;
    whole = !whole_name.empty() && Holds(whole_name);
    if (!whole && !index_name.empty() && Holds(index_name)) {
      index = ReadMapped(PathOf(index_name), ReadCheckpointIndex);
    }
    listed = true;
  }

  std::set<std::string> Names() {
    List();
    std::set<std::string> names;
    if (whole) names.insert(whole_name);
    for (const auto& [tensor, file] : index) names.insert(file);
    return names;
  }

  const SafetensorsFile& Open(const std::string& name) {
    auto found = opened.find(name);
    if (found == opened.end()) {
      found =
          opened.emplace(name, ReadMapped(PathOf(name), ReadSafetensors)).first;
    }
    return found->second;
  }

  [[noreturn]] void RefuseAsEmpty() const {
    const std::string place = folder.empty() ? "." : folder;
    if (whole_name.empty() || index_name.empty()) {
      Refuse("{0} has no {1}, which 'transformers_weights' names", place,
             whole_name + index_name);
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

  // With the path of its file.
  std::pair<const SavedTensor*, std::string> Find(const std::string& name) {
    List();
    if (!whole && index.empty()) RefuseAsEmpty();
    // A model saved without its head has no prefix, and either of two tied
    // matrices may be the one that was saved.
    std::vector<std::string> spellings = {name};
    if (name.starts_with("model.")) spellings.push_back(name.substr(6));
    if (name == decoder_ports::kEmbeddingTable) {
      spellings.emplace_back("lm_head.weight");
    }
    std::string file = whole ? whole_name : index_name;
    for (const std::string& spelling : spellings) {
      if (!whole) {
        if (!index.contains(spelling)) continue;
        file = index[spelling];
      }
      const auto& tensors = Open(file).tensors;
      if (const auto found = tensors.find(spelling); found != tensors.end()) {
        return {&found->second, PathOf(file)};
      }
    }
    Refuse("{0} has no tensor '{1}', which the config implies", PathOf(file),
           name);
  }
};

Checkpoint::Checkpoint(std::string folder, std::string name)
    : files_(std::make_unique<Files>(Files{std::move(folder)})) {
  if (name.empty()) return;
  files_->whole_name = files_->index_name = "";
  std::string& named =
      name.ends_with(".json") ? files_->index_name : files_->whole_name;
  named = std::move(name);
}

Checkpoint::~Checkpoint() = default;

llvm::Error Checkpoint::Read(const std::string& name, const Dims& shape,
                             std::optional<AxisRange> range, DType dtype,
                             ByteSink sink) try {
  const auto [tensor, path] = files_->Find(name);
  const std::optional<DType> saved = tensor->float_type();
  if (!saved) {
    return BadInput(
        "{0}: tensor '{1}' is {2}, and quantised weights cannot be run", path,
        name, tensor->type);
  }
  if (tensor->shape != shape) {
    return BadInput("{0}: tensor '{1}' is {2}, but the config implies {3}",
                    path, name, FormatShape(tensor->shape), FormatShape(shape));
  }
  const auto [axis, begin, count] = range.value_or(AxisRange{0, 0, shape[0]});
  const llvm::ArrayRef<int64_t> sides = shape;
  const int64_t runs = ElementCount(sides.take_front(axis));
  const int64_t inner = ElementCount(sides.drop_front(axis + 1));
  const int64_t first = std::min(begin, shape[axis]);
  const int64_t present = std::min(count, shape[axis] - first);
  const int64_t width = ElementBytes(*saved);
  std::optional<AdaptedMatrix> adapted;
  if (const auto found = adapter_.factors.find(name);
      found != adapter_.factors.end()) {
    adapted.emplace(*tensor, adapter_, found->second);
  }
  ConvertingSink out(adapted ? DType::kF64 : *saved, dtype, sink);
  for (int64_t run = 0; run < runs; ++run) {
    const int64_t start = (run * shape[axis] + first) * inner;
    if (adapted) {
      adapted->Copy(start, present * inner, out);
    } else {
      out.Copy(tensor->data.substr(start * width, present * inner * width));
    }
    out.Zeros((count - present) * inner);
  }
  return llvm::Error::success();
} catch (const Refusal& refusal) {
  return BadInput("{0}", refusal.what());
}

llvm::Expected<TensorHeaders> Checkpoint::Headers() try {
  TensorHeaders headers;
  for (const std::string& file : files_->Names()) {
    if (!files_->Holds(file)) continue;
    for (const auto& [name, tensor] : files_->Open(file).tensors) {
      (headers[name] = tensor).path = files_->PathOf(file);
    }
  }
  for (const auto& [name, file] : files_->index) {
    if (!files_->Holds(file)) {
      headers.insert({name, {.path = files_->PathOf(files_->index_name)}});
    }
  }
  return headers;
} catch (const Refusal& refusal) {
  return BadInput("{0}", refusal.what());
}

llvm::Expected<bool> Checkpoint::Equal(const std::string& first,
                                       const std::string& second,
                                       DType dtype) try {
  const SavedTensor& a = *files_->Find(first).first;
  const SavedTensor& b = *files_->Find(second).first;
  if (a.type == b.type && a.data == b.data) return true;
  std::array<std::string, 2> rows;
  for (int64_t row = 0; row < a.shape[0] && rows[0] == rows[1]; ++row) {
    for (size_t i = 0; i < rows.size(); ++i) {
      rows[i].clear();
      MEMPLAN_RETURN_IF_ERROR(
          Read(i == 0 ? first : second, a.shape, AxisRange{0, row, 1}, dtype,
               [&](std::string_view piece) { rows[i] += piece; }));
    }
  }
  return rows[0] == rows[1];
} catch (const Refusal& refusal) {
  return BadInput("{0}", refusal.what());
}

llvm::Expected<std::optional<DType>> Checkpoint::StoredType() {
  MEMPLAN_ASSIGN_OR_RETURN(const TensorHeaders headers, Headers());
  TensorHeader largest;
  for (const auto& [name, header] : headers) {
    if (header.float_type() && header.bytes > largest.bytes) largest = header;
  }
  return largest.float_type();
}

llvm::Expected<std::vector<std::string>> Checkpoint::Paths() try {
  std::vector<std::string> paths = {files_->PathOf(
      files_->index_name.empty() ? kCheckpointIndex : files_->index_name)};
  for (const std::string& name : files_->Names()) {
    paths.push_back(files_->PathOf(name));
  }
  return paths;
} catch (const Refusal& refusal) {
  return BadInput("{0}", refusal.what());
}

}  // namespace memplan::hf
