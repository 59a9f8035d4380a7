// The files in which training is saved.

#include <algorithm>
#include <bit>
#include <functional>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "llvm/Support/Endian.h"
#include "llvm/Support/JSON.h"
#include "runtime/serve/training_state.h"
#include "schema/limits.h"
#include "schema/support/digest.h"
#include "schema/support/error.h"
#include "schema/support/safetensors.h"
#include "schema/weights_stamp.h"

namespace memplan {
namespace {

// The optimizer's tensors that belong to no parameter.
constexpr const char* kSettingsTensor = "adamw";
constexpr const char* kProgressTensor = "progress";

enum ProgressElement : uint8_t {
  kSteps,
  kNextBatch,
  kTokensDigest,
  kParametersDigest,
  kProgressElements,
};

using NamedArrays = std::map<std::string, const Array*>;

NamedArrays NameArrays(const TrainPlan& plan, const std::vector<Array>& arrays,
                       std::string_view suffix = "") {
  NamedArrays named;
  for (size_t i = 0; i < arrays.size(); ++i) {
    if (!suffix.empty() && !plan.trained[i]) continue;
    named[plan.parameters.outputs[i].name + std::string(suffix)] = &arrays[i];
  }
  return named;
}

int64_t DigestOfParameters(const TrainPlan& plan, const TrainingState& state) {
  Digest digest;
  for (const auto& [name, array] : NameArrays(plan, state.tensors[0]))
    digest.AddBytes(array->text());
  // The same factors are other weights under another scale.
  if (plan.lora_rank != 0)
    digest.AddNumber(std::bit_cast<int64_t>(plan.lora_alpha));
  return static_cast<int64_t>(digest.value());
}

// Wider types come first, so that each tensor is aligned.
void WriteArrays(const NamedArrays& named, TrainingFile::Sink sink) {
  std::vector<std::pair<std::string, const Array*>> arrays(named.begin(),
                                                           named.end());
  std::ranges::stable_sort(arrays, std::greater<>(), [](const auto& entry) {
    return ElementBytes(entry.second->dtype);
  });
  SafetensorsHeader header;
  for (const auto& [name, array] : arrays) {
    header.Add(name, array->dtype, array->shape, std::ssize(array->bytes));
  }
  sink(header.Serialize(kTrainedStamp, alignof(double)));
  for (const auto& [name, array] : arrays) sink(array->text());
}

// LLVM's parser recurses without a limit.
bool NestsTooDeeply(std::string_view json) {
  constexpr int kMaxDepth = 100;
  int depth = 0;
  bool quoted = false;
  for (size_t i = 0; i < json.size() && depth <= kMaxDepth; ++i) {
    if (json[i] == '"') quoted = !quoted;
    if (json[i] == '\\')
      ++i;
    else if (!quoted && (json[i] == '[' || json[i] == '{'))
      ++depth;
    else if (!quoted && (json[i] == ']' || json[i] == '}'))
      --depth;
  }
  return depth > kMaxDepth;
}

llvm::Expected<Array> ReadArray(const llvm::json::Value* entry,
                                const WholePort& port, std::string_view data) {
  std::string type;
  std::vector<int64_t> shape;
  std::vector<int64_t> ends;
  llvm::json::Path::Root root;
  if (entry == nullptr) return BadInput("it has no tensor '{0}'", port.name);
  llvm::json::ObjectMapper fields(*entry, root);
  if (!fields || !fields.map("dtype", type) || !fields.map("shape", shape) ||
      !fields.map("data_offsets", ends) || ends.size() != 2 || ends[0] < 0) {
    return BadInput("the header of tensor '{0}' is damaged", port.name);
  }
  const std::string wanted(SafetensorsName(port.dtype));
  if (shape != port.shape || type != wanted) {
    return BadInput("tensor '{0}' is {1} {2}, and the plan's is {3} {4}",
                    port.name, Printable(type), FormatShape(shape), wanted,
                    FormatShape(port.shape));
  }
  const int64_t size = ElementCount(shape) * ElementBytes(port.dtype);
  if (ends[0] > std::ssize(data) - size) {
    return BadInput("it ends before tensor '{0}' does", port.name);
  }
  return ArrayOf(port.dtype, shape, data.substr(ends[0], size));
}

// The file must have these tensors and no others.
llvm::Expected<std::vector<Array>> ReadArrays(
    std::string_view file, const std::vector<WholePort>& wanted) {
  // The format's own limit.
  constexpr uint64_t kMaxHeaderBytes = 100'000'000;
  const uint64_t length = file.size() < kWeightsLengthBytes
                              ? UINT64_MAX
                              : llvm::support::endian::read64le(file.data());
  if (length > kMaxHeaderBytes || kWeightsLengthBytes + length > file.size() ||
      NestsTooDeeply(file.substr(kWeightsLengthBytes, length))) {
    return BadInput("it is cut short, or not a safetensors file");
  }
  auto json = llvm::json::parse(file.substr(kWeightsLengthBytes, length));
  if (!json)
    return BadInput("it is not valid JSON: {0}",
                    llvm::toString(json.takeError()));
  const llvm::json::Object* header = json->getAsObject();
  if (header == nullptr) return BadInput("its header is not a JSON object");
  std::vector<Array> arrays;
  for (const WholePort& port : wanted) {
    MEMPLAN_ASSIGN_OR_RETURN(
        arrays.emplace_back(),
        ReadArray(header->get(port.name), port,
                  file.substr(kWeightsLengthBytes + length)));
  }
  std::vector<std::string> extra;
  for (const auto& member : *header) {
    const std::string name = member.first.str();
    if (name != "__metadata__" && !FindWholePort(wanted, name))
      extra.push_back(name);
  }
  if (extra.empty()) return arrays;
  return BadInput("it has a tensor '{0}', which the plan's model lacks",
                  Printable(std::ranges::min(extra)));
}

void WriteModelFile(const TrainPlan& plan, const TrainingState& state,
                    TrainingFile::Sink sink) {
  std::vector<Array> made;
  NamedArrays named;
  for (const Array* array : plan.saved.Save(state.tensors[0], made))
    named.emplace(plan.saved.tensors()[named.size()].name, array);
  WriteArrays(named, sink);
}

llvm::Error ReadModelFile(const TrainPlan& plan, std::string_view file,
                          TrainingState& state) {
  MEMPLAN_ASSIGN_OR_RETURN(auto arrays, ReadArrays(file, plan.saved.tensors()));
  state.tensors[0] = plan.saved.Load(std::move(arrays));
  return llvm::Error::success();
}

void WriteOptimizerFile(const TrainPlan& plan, const TrainingState& state,
                        TrainingFile::Sink sink) {
  std::array<int64_t, kProgressElements> numbers{};
  numbers[kSteps] = state.steps;
  numbers[kNextBatch] = state.next_batch;
  numbers[kTokensDigest] = static_cast<int64_t>(state.tokens_digest);
  numbers[kParametersDigest] = DigestOfParameters(plan, state);
  const Array progress = ArrayOf(DType::kI64, {kProgressElements}, numbers);
  const Array settings =
      ArrayOf(DType::kF64, {decoder_ports::kAdamWElements}, state.adamw);
  NamedArrays arrays = {{kSettingsTensor, &settings},
                        {kProgressTensor, &progress}};
  for (size_t kind = 1; kind < kTrainedSuffixes.size(); ++kind) {
    arrays.merge(NameArrays(plan, state.tensors[kind], kTrainedSuffixes[kind]));
  }
  WriteArrays(arrays, sink);
}

llvm::Error ReadOptimizerFile(const TrainPlan& plan, std::string_view file,
                              TrainingState& state) {
  std::vector<WholePort> wanted = {
      {kSettingsTensor, false, DType::kF64, {decoder_ports::kAdamWElements}},
      {kProgressTensor, false, DType::kI64, {kProgressElements}}};
  for (size_t kind = 1; kind < kTrainedSuffixes.size(); ++kind) {
    for (size_t i = 0; i < plan.trained.size(); ++i) {
      if (!plan.trained[i]) continue;
      wanted.emplace_back(plan.parameters.outputs[i]).name +=
          kTrainedSuffixes[kind];
    }
  }
  MEMPLAN_ASSIGN_OR_RETURN(auto arrays, ReadArrays(file, wanted));
  auto next = arrays.begin();
  std::ranges::copy(ElementsAs<double>(*next++), state.adamw.begin());
  const std::vector<int64_t> progress = ElementsAs<int64_t>(*next++);
  for (size_t kind = 1; kind < kTrainedSuffixes.size(); ++kind) {
    state.tensors[kind].resize(state.tensors[0].size());
    for (size_t i = 0; i < plan.trained.size(); ++i) {
      if (plan.trained[i]) state.tensors[kind][i] = std::move(*next++);
    }
  }
  if (progress[kSteps] < 0 || progress[kSteps] > kMaxBytes ||
      progress[kNextBatch] < 0) {
    return BadInput("its count of steps is damaged");
  }
  if (progress[kParametersDigest] != DigestOfParameters(plan, state)) {
    return BadInput(
        "it was saved with other weights than those in {0}{1}; resume from two "
        "files that were written together",
        TrainingFiles(plan)[0].name,
        plan.lora_rank != 0 ? ", or with another --lora-alpha" : "");
  }
  state.steps = progress[kSteps];
  state.next_batch = progress[kNextBatch];
  state.tokens_digest = progress[kTokensDigest];
  return llvm::Error::success();
}

// The ends of the ports' modules that are no linear layers to PEFT, and of the
// parameters that it adapts in their place. Up shares gate's A.
constexpr std::pair<llvm::StringRef, const char*> kAdaptedParameters[] = {
    {".mlp.gate", ".mlp.gate.weight"},
    {".mlp.experts.gate_proj", ".mlp.experts.gate_up_proj"},
    {".mlp.experts.down_proj", ".mlp.experts.down_proj"}};

// The members of the adapter's config for those, each with a comma after it.
std::string DescribeAdaptedParameters(const TrainPlan& plan) {
  llvm::json::Array parameters;
  for (const WholePort& port : plan.parameters.outputs) {
    for (const auto& [own, parameter] : kAdaptedParameters) {
      llvm::StringRef layer = port.name;
      if (layer.consume_back(decoder_ports::kLoraASuffix) &&
          layer.consume_back(own) && layer.consume_front("model.")) {
        parameters.push_back(layer.str() + parameter);
      }
    }
  }
  if (parameters.empty()) return "";
  const auto of_gate_and_up = [](auto value) {
    return llvm::json::Value(
        llvm::json::Object{{R"(.*\.gate_up_proj)", value}});
  };
  return Format(R"(
"rank_pattern": {0}, "alpha_pattern": {1},
"target_parameters": {2:2},)",
                of_gate_and_up(2 * plan.lora_rank),
                of_gate_and_up(2 * plan.lora_alpha),
                llvm::json::Value(std::move(parameters)));
}

// It names each module in full, since PEFT would take a short name for routed
// experts too.
void WriteAdapterConfig(const TrainPlan& plan, const TrainingState& /*state*/,
                        TrainingFile::Sink sink) {
  llvm::json::Array modules;
  for (const WholePort& tensor : plan.saved.tensors()) {
    llvm::StringRef module = tensor.name;
    if (module.consume_front(decoder_ports::kAdapterPrefix) &&
        module.consume_back(decoder_ports::kLoraASuffix) &&
        !module.contains(".mlp.experts") &&
        !module.str().ends_with(".mlp.gate")) {
      modules.push_back(module);
    }
  }
  sink(kAdapterStamp);
  sink(DescribeAdaptedParameters(plan));
  sink(Format(R"(
"r": {0}, "lora_alpha": {1}, "lora_dropout": 0.0, "bias": "none",
"target_modules": {2:2})",
              plan.lora_rank, llvm::json::Value(plan.lora_alpha),
              llvm::json::Value(std::move(modules))));
  sink("}\n");
}

constexpr TrainingFile kOptimizerFile = {"optimizer.safetensors",
                                         WriteOptimizerFile, ReadOptimizerFile};
constexpr TrainingFile kFilesOfModel[] = {
    {"model.safetensors", WriteModelFile, ReadModelFile}, kOptimizerFile};
constexpr TrainingFile kFilesOfAdapter[] = {
    {"adapter_model.safetensors", WriteModelFile, ReadModelFile},
    kOptimizerFile,
    {"adapter_config.json", WriteAdapterConfig, nullptr}};

}  // namespace

std::span<const TrainingFile> TrainingFiles(const TrainPlan& plan) {
  if (plan.lora_rank != 0) return kFilesOfAdapter;
  return kFilesOfModel;
}

}  // namespace memplan
