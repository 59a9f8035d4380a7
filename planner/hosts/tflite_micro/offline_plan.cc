#include "planner/hosts/tflite_micro/offline_plan.h"

#include <optional>

#include "llvm/Support/Endian.h"
#include "planner/import/tflite/model_generated.h"
#include "schema/support/error.h"

namespace memplan::tflite {
namespace {

using llvm::support::endian::read32le;

std::optional<std::string> ShapeFault(const flatbuffers::Vector<uint8_t>* data,
                                      size_t tensors) {
  const size_t words = flatbuffers::VectorLength(data) / 4;
  if (words >= kPlanHeaderWords) {
    const uint32_t count = read32le(data->data() + 4 * (kPlanHeaderWords - 1));
    if (count != tensors) {
      return Format("the plan is for {0} tensors, and the model has {1}", count,
                    tensors);
    }
  }
  if (words >= kPlanHeaderWords + tensors) return std::nullopt;
  return Format("the plan is cut off: it has {0} of {1} words", words,
                kPlanHeaderWords + tensors);
}

// Of offsets that the host would take, and then fail on.
std::optional<std::string> OffsetFault(const Model& model,
                                       const std::vector<int32_t>& offsets) {
  for (const SubgraphInfo& subgraph : model.subgraphs) {
    for (TensorIndex i = subgraph.begin; i < subgraph.end; ++i) {
      const TensorInfo& tensor = model.tensors[i];
      const bool variable = tensor.home == Home::kVariable;
      if (offsets[i] < kOnline &&
          (variable || (tensor.home == Home::kHead && tensor.bytes > 0))) {
        return Format("'{0}' is at {1}, before the arena", tensor.name,
                      offsets[i]);
      }
      if (variable && offsets[i] == kOnline &&
          offsets[i - subgraph.begin] != kOnline) {
        return Format(
            "the variable '{0}' gets no memory: TFLite Micro looks it up at "
            "entry {1} of the plan, which must be -1",
            tensor.name, i - subgraph.begin);
      }
    }
  }
  return std::nullopt;
}

}  // namespace

bool IsPlan(const wire::Metadata& entry) {
  return flatbuffers::GetStringView(entry.name()) == kPlanName;
}

const flatbuffers::Vector<uint8_t>* DataOf(const Model& model,
                                           const wire::Metadata& entry) {
  return entry.buffer() < model.buffers.size()
             ? model.buffers[entry.buffer()]->data()
             : nullptr;
}

OfflinePlan ReadOfflinePlan(const Model& model) {
  const size_t count = model.tensors.size();
  const std::vector<int32_t> online(count, kOnline);
  const uint8_t* stored = nullptr;
  // The host checks every entry and obeys the last.
  for (const wire::Metadata* entry : model.metadata) {
    if (!IsPlan(*entry)) continue;
    const auto* data = DataOf(model, *entry);
    if (auto fault = ShapeFault(data, count))
      return {online, nullptr, {*fault}};
    stored = data->data() + 4 * kPlanHeaderWords;
  }
  if (stored == nullptr) return {online};
  OfflinePlan plan{.stored = stored};
  for (size_t i = 0; i < count; ++i) {
    plan.offsets.push_back(static_cast<int32_t>(read32le(stored + 4 * i)));
  }
  if (const auto fault = OffsetFault(model, plan.offsets)) {
    return {online, nullptr, {*fault}};
  }
  return plan;
}

std::vector<bool> EntriesOfVariables(const Model& model) {
  std::vector<bool> entries(model.tensors.size());
  for (const SubgraphInfo& subgraph : model.subgraphs) {
    for (TensorIndex i = subgraph.begin; i < subgraph.end; ++i) {
      if (model.tensors[i].home != Home::kVariable) continue;
      entries[i] = true;
      entries[i - subgraph.begin] = true;
    }
  }
  return entries;
}

}  // namespace memplan::tflite
