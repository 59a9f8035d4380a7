#include "planner/emit/weights_file.h"

#include <algorithm>
#include <utility>

#include "llvm/ADT/StringSet.h"
#include "llvm/Support/JSON.h"
#include "schema/digest.h"
#include "schema/error.h"
#include "schema/limits.h"
#include "schema/weights_stamp.h"

namespace memplan {
namespace {

constexpr int64_t kDataAlignment = 256;

// Safetensors allows no holes, so the order does the aligning: when sizes fall
// in the power of two that divides them, each tensor is aligned to its own.
int64_t AlignmentGiven(const Storage& storage) {
  const int64_t bits = storage.size_bytes() | kDataAlignment;
  return bits & -bits;
}

// Empty for a type that safetensors lacks.
std::string_view SafetensorsName(DType dtype) {
  constexpr std::pair<DType, std::string_view> kNames[] = {
      {DType::kBool, "BOOL"},
      {DType::kU8, "U8"},
      {DType::kI8, "I8"},
      {DType::kI16, "I16"},
      {DType::kI32, "I32"},
      {DType::kI64, "I64"},
      {DType::kF16, "F16"},
      {DType::kBF16, "BF16"},
      {DType::kF32, "F32"},
      {DType::kF64, "F64"},
      {DType::kU16, "U16"},
      {DType::kU32, "U32"},
      {DType::kU64, "U64"},
      {DType::kComplex64, "C64"},
      {DType::kF8E4M3FN, "F8_E4M3"},
      {DType::kF8E5M2, "F8_E5M2"}};
  for (const auto& [known, name] : kNames) {
    if (known == dtype) return name;
  }
  return {};
}

std::string DescribeEntry(const Storage& storage, int64_t offset) {
  const std::string_view dtype = SafetensorsName(storage.dtype);
  const Dims bytes = {storage.size_bytes()};
  return Format(R"(,{0}:{{"dtype":"{1}","shape":{2},"data_offsets":[{3},{4}]})",
                llvm::json::Value(storage.name),
                std::string(dtype.empty() ? "U8" : dtype),
                FormatShape(dtype.empty() ? bytes : storage.shape), offset,
                offset + storage.size_bytes());
}

}  // namespace

WeightsFile::WeightsFile(const Job& job) {
  struct Stored {
    size_t program;
    size_t index;
    const Storage* storage;
  };
  std::vector<Stored> stored;
  for (size_t program = 0; program < job.programs.size(); ++program) {
    const std::vector<Storage>& storages = job.programs[program].storages;
    offsets_.emplace_back(storages.size());
    for (size_t i = 0; i < storages.size(); ++i) {
      if (storages[i].space == Space::kWeight ||
          (storages[i].space == Space::kState && storages[i].contents)) {
        stored.push_back({program, i, &storages[i]});
      }
    }
  }
  std::ranges::stable_sort(stored, std::greater<>(), [](const Stored& s) {
    return AlignmentGiven(*s.storage);
  });

  llvm::StringSet<> names = {"__metadata__"};
  for (const auto& [program, index, storage] : stored) {
    Storage& entry = entries_.emplace_back(*storage);
    if (job.programs.size() > 1) {
      entry.name = Format("program{0}.{1}", program, entry.name);
    }
    while (!names.insert(entry.name).second)
      entry.name += Format("#{0}", index);
    offsets_[program][index] = data_bytes_;
    table_ += DescribeEntry(entry, data_bytes_);
    // Saturates: the plan's validation then refuses the sizes.
    data_bytes_ = std::min(data_bytes_ + entry.size_bytes(), 2 * kMaxBytes);
  }
  table_ += '}';
  const int64_t unpadded = Describe().data_offset;
  table_.append(RoundUp(unpadded, kDataAlignment) - unpadded, ' ');

  Digest digest;
  digest.AddBytes(table_);
  layout_digest_ = digest.value();
}

fb::WeightsT WeightsFile::Describe() const {
  return {.data_offset = kWeightsLengthBytes +
                         std::ssize(WeightsStamp(0, 0).text()) +
                         std::ssize(table_),
          .data_bytes = data_bytes_,
          .layout_digest = layout_digest_,
          .content_digest = content_digest_};
}

llvm::Error WeightsFile::ReadAll(ByteSink sink) const {
  for (const Storage& entry : entries_) {
    if (entry.size_bytes() == 0) continue;
    if (!entry.contents)
      return BadInput("weight '{0}' has no data", entry.name);
    int64_t read_bytes = 0;
    MEMPLAN_RETURN_IF_ERROR(entry.contents([&](std::string_view bytes) {
      read_bytes += std::ssize(bytes);
      sink(bytes);
    }));
    if (read_bytes != entry.size_bytes()) {
      return BadInput("weight '{0}' has {1} bytes of data instead of {2}",
                      entry.name, read_bytes, entry.size_bytes());
    }
  }
  return llvm::Error::success();
}

llvm::Error WeightsFile::DigestContents() {
  Digest digest;
  MEMPLAN_RETURN_IF_ERROR(
      ReadAll([&](std::string_view bytes) { digest.AddBytes(bytes); }));
  content_digest_ = digest.value();
  return llvm::Error::success();
}

llvm::Error WeightsFile::Write(llvm::raw_ostream& out) const {
  const int64_t json_bytes = Describe().data_offset - kWeightsLengthBytes;
  out.write(reinterpret_cast<const char*>(&json_bytes), kWeightsLengthBytes);
  out << WeightsStamp(layout_digest_, content_digest_).text() << table_;
  return ReadAll([&](std::string_view bytes) { out << bytes; });
}

}  // namespace memplan
