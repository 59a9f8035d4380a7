#include "runtime/serve/token_inputs.h"

#include <utility>

#include "schema/support/error.h"

namespace memplan {
namespace {

// The index of an input of i64 with that many axes.
std::optional<uint32_t> FindIntegerInput(const Interface& interface,
                                         std::string_view name, size_t axes) {
  const auto index = FindWholePort(interface.inputs, name);
  if (!index) return std::nullopt;
  const WholePort& port = interface.inputs[*index];
  if (port.dtype != DType::kI64 || port.shape.size() != axes) {
    return std::nullopt;
  }
  return index;
}

llvm::Error CheckRowExtent(int64_t row, int64_t position, int64_t length,
                           int64_t width, int64_t cache_length) {
  if (length < 0 || length > width) {
    return BadInput(
        "input 'lengths': row {0} has {1}, and this entry point takes 0 to {2} "
        "tokens a row",
        row, length, width);
  }
  if (length > 0 && (position < 0 || position > cache_length - length)) {
    return BadInput(
        "input 'positions': row {0} puts {1} tokens at {2}, outside the cache, "
        "which holds {3} (--seq)",
        row, length, position, cache_length);
  }
  return llvm::Error::success();
}

llvm::Error CheckTrainingInputs(const Plan& plan, const Interface& interface,
                                std::span<const Array> inputs) {
  MEMPLAN_ASSIGN_OR_RETURN(
      const Interface parameters,
      DescribeEntryPoint(plan, decoder_ports::kParameters));
  const auto vocabulary_size = TrainedVocabularySize(plan, parameters);
  for (const auto& [name, use] :
       {std::pair{decoder_ports::kInputIds, TokenUse::kId},
        {decoder_ports::kTargets, TokenUse::kTarget}}) {
    const auto at = FindIntegerInput(interface, name, 2);
    if (!at || !vocabulary_size) continue;
    MEMPLAN_RETURN_IF_ERROR(
        WithContext(Format("input '{0}'", name),
                    CheckTokens(inputs[*at], use, *vocabulary_size)));
  }
  return llvm::Error::success();
}

}  // namespace

bool IsPlanOfConfig(const Plan& plan) {
  const auto* settings = plan.root().options()->settings();
  return settings != nullptr && settings->size() > 0;
}

bool IsTrainPlan(const Plan& plan) {
  return IsPlanOfConfig(plan) &&
         EntryPointNames(plan)[0] == decoder_ports::kTrain;
}

llvm::StringRef TextOfSetting(const Plan& plan, std::string_view name) {
  if (!IsPlanOfConfig(plan)) return "";
  for (const fb::Setting* setting : *plan.root().options()->settings()) {
    if (setting->name()->string_view() == name)
      return setting->value()->string_view();
  }
  return "";
}

std::optional<int64_t> NumericSetting(const Plan& plan, std::string_view name) {
  int64_t value = 0;
  if (TextOfSetting(plan, name).getAsInteger(10, value)) return std::nullopt;
  return value;
}

std::optional<int64_t> TrainedVocabularySize(const Plan& plan,
                                             const Interface& parameters) {
  const Program first = plan.program(0);
  if (const auto scalar = plan.FindScalar(first, decoder_ports::kVocabulary))
    return first.variables[*scalar].count();
  return VocabularySize(parameters);
}

std::optional<int64_t> VocabularySize(const Interface& interface) {
  for (const WholePort& port : interface.outputs) {
    if (port.shape.empty()) continue;
    if (port.name == decoder_ports::kLogits) return port.shape.back();
    if (port.name == decoder_ports::kEmbeddingTable) return port.shape[0];
  }
  return std::nullopt;
}

Array AdaptTokenInput(const WholePort& port, Array array) {
  if (port.dtype != DType::kI64) return array;
  if (port.shape.size() == 2 && port.shape[0] == 1 &&
      array.shape == std::vector{port.shape[1]}) {
    array.shape = port.shape;
  }
  const auto widened = [&]<typename Stored>(Stored) {
    return ArrayOf(DType::kI64, array.shape,
                   ElementsAs<int64_t, Stored>(array));
  };
  if (array.dtype == DType::kI16) return widened(int16_t{});
  if (array.dtype == DType::kU16) return widened(uint16_t{});
  if (array.dtype == DType::kI32) return widened(int32_t{});
  if (array.dtype == DType::kU32) return widened(uint32_t{});
  return array;
}

llvm::Error CheckTokenId(int64_t id, int64_t vocabulary_size) {
  if (id >= 0 && id < vocabulary_size) return llvm::Error::success();
  return BadInput(
      "token id {0} is outside the vocabulary, which has ids 0 to {1}; use "
      "this model's tokenizer",
      id, vocabulary_size - 1);
}

llvm::Error CheckTokens(const Array& tokens, TokenUse use,
                        int64_t vocabulary_size) {
  const std::vector<int64_t> ids = ElementsAs<int64_t>(tokens);
  for (int64_t i = 0; i < std::ssize(ids); ++i) {
    if (use == TokenUse::kTarget && ids[i] == decoder_ports::kIgnoredTarget)
      continue;
    llvm::Error error = CheckTokenId(ids[i], vocabulary_size);
    if (!error) continue;
    std::vector<int64_t> place = tokens.shape;
    int64_t rest = i;
    for (size_t axis = place.size(); axis-- > 0; rest /= tokens.shape[axis]) {
      place[axis] = rest % tokens.shape[axis];
    }
    return BadInput(
        "at {0}: {1}{2}", FormatShape(place), llvm::toString(std::move(error)),
        use == TokenUse::kTarget ? ", or -100 for a target that does not count"
                                 : "");
  }
  return llvm::Error::success();
}

llvm::Error CheckTokenInputs(const Plan& plan, const Interface& interface,
                             std::span<const Array> inputs) {
  if (!IsPlanOfConfig(plan) || interface.separate_ranks)
    return llvm::Error::success();
  if (IsTrainPlan(plan)) return CheckTrainingInputs(plan, interface, inputs);
  const auto ids_at = FindIntegerInput(interface, decoder_ports::kInputIds, 2);
  const auto vocabulary_size = VocabularySize(interface);
  if (!ids_at || !vocabulary_size) return llvm::Error::success();
  const int64_t rows = inputs[*ids_at].shape[0];
  const int64_t width = inputs[*ids_at].shape[1];
  const auto by_row = [&](std::string_view name, int64_t otherwise) {
    const auto at = FindIntegerInput(interface, name, 1);
    return at && inputs[*at].shape[0] == rows
               ? ElementsAs<int64_t>(inputs[*at])
               : std::vector<int64_t>(rows, otherwise);
  };
  const std::vector<int64_t> ids = ElementsAs<int64_t>(inputs[*ids_at]);
  const std::vector<int64_t> positions = by_row(decoder_ports::kPositions, 0);
  const std::vector<int64_t> lengths = by_row(decoder_ports::kLengths, width);
  const int64_t cache_length = NumericSetting(plan, "seq").value_or(width);
  for (int64_t row = 0; row < rows; ++row) {
    MEMPLAN_RETURN_IF_ERROR(
        CheckRowExtent(row, positions[row], lengths[row], width, cache_length));
    for (int64_t i = 0; i < lengths[row]; ++i) {
      if (llvm::Error error =
              CheckTokenId(ids[row * width + i], *vocabulary_size)) {
        return WithContext(Format("input 'input_ids' at [{0}, {1}]", row, i),
                           std::move(error));
      }
    }
  }
  return llvm::Error::success();
}

std::vector<Array> MadeUpInputs(const Plan& plan, const Interface& interface) {
  std::vector<Array> inputs;
  inputs.reserve(interface.inputs.size());
  for (const WholePort& port : interface.inputs) {
    inputs.push_back(ZerosFor(port));
  }
  const auto ids_at = FindIntegerInput(interface, decoder_ports::kInputIds, 2);
  const auto lengths_at =
      FindIntegerInput(interface, decoder_ports::kLengths, 1);
  if (IsPlanOfConfig(plan) && ids_at && lengths_at) {
    const std::vector<int64_t>& shape = interface.inputs[*lengths_at].shape;
    inputs[*lengths_at] =
        ArrayOf(DType::kI64, shape,
                std::vector<int64_t>(shape[0], inputs[*ids_at].shape[1]));
  }
  const auto adamw_at = FindWholePort(interface.inputs, decoder_ports::kAdamW);
  if (IsTrainPlan(plan) && adamw_at)
    inputs[*adamw_at] =
        ArrayOf(DType::kF64, {decoder_ports::kAdamWElements}, kDefaultAdamW);
  return inputs;
}

}  // namespace memplan
