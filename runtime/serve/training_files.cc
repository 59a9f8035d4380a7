#include "cli/train_files.h"

#include <cstring>
#include <filesystem>
#include <map>
#include <utility>
#include <vector>

#include "llvm/Support/Endian.h"
#include "planner/driver/input_file.h"
#include "planner/emit/safetensors.h"
#include "planner/import/hf/json_fields.h"
#include "schema/digest.h"
#include "schema/error.h"
#include "schema/limits.h"
#include "schema/weights_stamp.h"

namespace memplan {
namespace {

// The optimizer's tensors that belong to no parameter.
constexpr const char* kSettingsTensor = "adamw";
constexpr const char* kProgressTensor = "progress";

enum Progress : uint8_t {
  kSteps,
  kNextBatch,
  kTokensDigest,
  kParametersDigest,
  kProgressCount,
};

using NamedArrays = std::map<std::string, const Array*>;

NamedArrays NameArrays(const Interface& parameters,
                       const std::vector<Array>& arrays, const char* suffix) {
  NamedArrays named;
  for (size_t i = 0; i < arrays.size(); ++i) {
    named[parameters.outputs[i].name + suffix] = &arrays[i];
  }
  return named;
}

int64_t DigestOfArrays(const NamedArrays& arrays) {
  Digest digest;
  for (const auto& [name, array] : arrays) digest.AddBytes(BytesOf(*array));
  return static_cast<int64_t>(digest.value());
}

// Wider types first, so that each tensor is aligned.
void WriteSafetensors(const NamedArrays& named, llvm::raw_ostream& out) {
  std::vector<std::pair<std::string, const Array*>> arrays(named.begin(),
                                                           named.end());
  std::ranges::stable_sort(arrays, std::greater<>(), [](const auto& entry) {
    return ElementBytes(entry.second->dtype);
  });
  std::string header(kTrainedStamp);
  int64_t offset = 0;
  for (const auto& [name, array] : arrays) {
    header += SafetensorsEntry(name, array->dtype, array->shape, offset,
                               std::ssize(array->bytes));
    offset += std::ssize(array->bytes);
  }
  header += '}';
  const int64_t length = RoundUp(std::ssize(header), alignof(double));
  header.resize(length, ' ');
  out.write(reinterpret_cast<const char*>(&length), sizeof(length)) << header;
  for (const auto& [name, array] : arrays) out << BytesOf(*array);
}

// The file must have these tensors and no others.
std::vector<Array> ParseSafetensors(std::string_view bytes,
                                    const std::vector<WholePort>& wanted) {
  const uint64_t length = bytes.size() < kWeightsLengthBytes
                              ? UINT64_MAX
                              : llvm::support::endian::read64le(bytes.data());
  if (length > std::min<uint64_t>(bytes.size() - kWeightsLengthBytes, 1e8)) {
    Refuse("it is cut short, or not a safetensors file");
  }
  const llvm::json::Value document =
      hf::ParsePythonJson(bytes.substr(kWeightsLengthBytes, length));
  const hf::JsonField header(document);
  const std::string_view data = bytes.substr(kWeightsLengthBytes + length);
  std::vector<Array> arrays;
  for (const WholePort& port : wanted) {
    const hf::JsonField entry = header[port.name];
    std::vector<int64_t> shape;
    for (const hf::JsonField& side : entry["shape"].Items()) {
      shape.push_back(side.Int(0, kMaxBytes));
    }
    const std::string type(SafetensorsName(port.dtype));
    if (shape != port.shape || entry["dtype"].Text() != type) {
      Refuse("tensor '{0}' is {1} {2}, and the plan's is {3} {4}", port.name,
             entry["dtype"].Text(), FormatShape(shape), type,
             FormatShape(port.shape));
    }
    const std::vector<hf::JsonField> ends = entry["data_offsets"].Items();
    if (ends.size() != 2) entry["data_offsets"].Reject("not two numbers");
    const int64_t begin = ends[0].Int(0, kMaxBytes);
    const int64_t size = ElementCount(shape) * ElementBytes(port.dtype);
    if (begin + size > std::ssize(data)) {
      Refuse("it ends before tensor '{0}' does", port.name);
    }
    const auto stored = std::as_bytes(std::span(data.substr(begin, size)));
    arrays.push_back({port.dtype, shape, {stored.begin(), stored.end()}});
  }
  for (const std::string& name : header.Keys()) {
    if (name != "__metadata__" && !FindWholePort(wanted, name)) {
      Refuse("it has a tensor '{0}', which the plan's model lacks", name);
    }
  }
  return arrays;
}

llvm::Expected<std::vector<Array>> ReadSavedArrays(
    const std::string& path, const std::vector<WholePort>& wanted) try {
  MEMPLAN_ASSIGN_OR_RETURN(const InputFile file, InputFile::Open(path));
  return ParseSafetensors(file.text(), wanted);
} catch (const Refusal& refusal) {
  return BadInput("{0}: cannot resume from it: {1}", path, refusal.what());
}

}  // namespace

llvm::Error StageTraining(const std::string& folder,
                          const Interface& parameters,
                          const SavedTraining& saved, OutputFiles& files) {
  const auto stage = [&](const char* name, const NamedArrays& arrays) {
    return files.Write(
        std::filesystem::path(folder) / name,
        [&](llvm::raw_ostream& out) {
          WriteSafetensors(arrays, out);
          return llvm::Error::success();
        },
        Product::kTrained);
  };
  const auto& tensors = saved.state.tensors;
  const NamedArrays model = NameArrays(parameters, tensors[0], "");
  MEMPLAN_RETURN_IF_ERROR(stage(kTrainedModelFile, model));

  const Array settings = saved.adamw.AsInput();
  std::array<int64_t, kProgressCount> numbers{};
  numbers[kSteps] = saved.state.steps;
  numbers[kNextBatch] = saved.next_batch;
  numbers[kTokensDigest] = static_cast<int64_t>(saved.tokens_digest);
  numbers[kParametersDigest] = DigestOfArrays(model);
  const Array progress = ArrayOfIntegers({kProgressCount}, numbers);
  NamedArrays optimizer = {{kSettingsTensor, &settings},
                           {kProgressTensor, &progress}};
  for (size_t kind = 1; kind < tensors.size(); ++kind) {
    optimizer.merge(
        NameArrays(parameters, tensors[kind], kTrainedSuffixes[kind]));
  }
  return stage(kOptimizerFile, optimizer);
}

llvm::Expected<SavedTraining> ReadTraining(const std::string& folder,
                                           const Interface& parameters) {
  const std::string model = std::filesystem::path(folder) / kTrainedModelFile;
  const std::string optimizer = std::filesystem::path(folder) / kOptimizerFile;
  SavedTraining saved;
  auto& tensors = saved.state.tensors;
  MEMPLAN_ASSIGN_OR_RETURN(tensors[0],
                           ReadSavedArrays(model, parameters.outputs));
  std::vector<WholePort> wanted = {{.name = kSettingsTensor,
                                    .dtype = DType::kF64,
                                    .shape = saved.adamw.AsInput().shape},
                                   {.name = kProgressTensor,
                                    .dtype = DType::kI64,
                                    .shape = {kProgressCount}}};
  for (size_t kind = 1; kind < tensors.size(); ++kind) {
    for (const WholePort& port : parameters.outputs) {
      wanted.emplace_back(port).name += kTrainedSuffixes[kind];
    }
  }
  MEMPLAN_ASSIGN_OR_RETURN(auto arrays, ReadSavedArrays(optimizer, wanted));
  auto next = arrays.begin();
  const auto settings = ElementsAs<double, double>(*next++);
  saved.adamw = {settings[0], settings[1], settings[2], settings[3],
                 settings[4]};
  const std::vector<int64_t> progress = IntegersOf(*next++);
  for (size_t kind = 1; kind < tensors.size(); ++kind) {
    while (tensors[kind].size() < tensors[0].size()) {
      tensors[kind].push_back(std::move(*next++));
    }
  }
  if (progress[kSteps] < 0 || progress[kSteps] > kMaxBytes ||
      progress[kNextBatch] < 0) {
    return BadInput("{0}: its count of steps is damaged", optimizer);
  }
  if (progress[kParametersDigest] !=
      DigestOfArrays(NameArrays(parameters, tensors[0], ""))) {
    return BadInput(
        "{0}: it was saved with other weights than those in {1}; resume from "
        "two files that were written together",
        optimizer, model);
  }
  saved.state.steps = progress[kSteps];
  saved.next_batch = progress[kNextBatch];
  saved.tokens_digest = progress[kTokensDigest];
  return saved;
}

}  // namespace memplan
