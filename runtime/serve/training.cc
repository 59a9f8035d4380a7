#include "runtime/serve/training.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "llvm/ADT/StringExtras.h"
#include "schema/support/digest.h"
#include "schema/support/error.h"

namespace memplan {
namespace {

llvm::Error NotATrainPlan() {
  return BadInput(
      "this is not a plan of a training step; make one with `memplan plan "
      "FOLDER --mode train -o PLAN --weights-out FILE`");
}

bool IsWideFloat(const WholePort& port) {
  return !port.absent &&
         (port.dtype == DType::kF32 || port.dtype == DType::kF64);
}

bool IsInMasterShard(const Plan& plan, const Interface& parameters,
                     const WholePort& output) {
  const auto [rank, port] = output.holders[0];
  const Program program = plan.ProgramOfRank(rank);
  const fb::EntryPoint& entry =
      *program.table->entry_points()->Get(parameters.entry_points[rank]);
  const uint32_t buffer =
      program.BufferOf(entry.outputs()->Get(port)->operand());
  return plan.string(program.buffers[buffer].name())
      .ends_with(decoder_ports::kMasterSuffix);
}

Array BatchOfStep(const Array& batches, int64_t step) {
  const int64_t count = batches.shape[0];
  const int64_t bytes = std::ssize(batches.bytes) / count;
  const auto begin = batches.bytes.begin() + step % count * bytes;
  return {batches.dtype,
          {batches.shape[1], batches.shape[2]},
          {begin, begin + bytes}};
}

llvm::Expected<TrainingResult> TrainOnRank(const TrainPlan& plan,
                                           const TrainingRequest& request,
                                           Runner& runner) {
  TrainingResult result;
  std::vector<Array> inputs(plan.step.inputs.size());
  inputs[plan.adamw] =
      ArrayOf(DType::kF64, {decoder_ports::kAdamWElements}, request.adamw);
  for (int64_t step = 0; step < request.steps; ++step) {
    const int64_t batch = request.first_batch + step;
    inputs[plan.ids] = BatchOfStep(request.ids, batch);
    inputs[plan.targets] = BatchOfStep(request.targets, batch);
    MEMPLAN_RETURN_IF_ERROR(runner.Call(plan.step, inputs));
    result.step_seconds.push_back(runner.seconds());
    MEMPLAN_RETURN_IF_ERROR(runner.Share(plan.step.outputs[0]));
    MEMPLAN_ASSIGN_OR_RETURN(const Array loss,
                             runner.Receive(plan.step, plan.step.outputs[0]));
    result.losses.push_back(RealsOf(loss)[0]);
    if (!std::isfinite(result.losses.back())) break;
  }
  return result;
}

}  // namespace

std::vector<double> RealsOf(const Array& array) {
  return array.dtype == DType::kF32 ? ElementsAs<double, float>(array)
                                    : ElementsAs<double, double>(array);
}

uint64_t TrainingRequest::TokensDigest() const {
  Digest digest;
  for (const int64_t side : ids.shape) digest.AddNumber(side);
  digest.AddBytes(ids.text());
  digest.AddBytes(targets.text());
  return digest.value();
}

llvm::Expected<TrainPlan> TrainPlan::Of(const Plan& plan) {
  if (!IsTrainPlan(plan)) return NotATrainPlan();
  TrainPlan found;
  MEMPLAN_ASSIGN_OR_RETURN(found.step,
                           DescribeEntryPoint(plan, decoder_ports::kTrain));
  MEMPLAN_ASSIGN_OR_RETURN(
      found.parameters, DescribeEntryPoint(plan, decoder_ports::kParameters));
  const std::vector<WholePort>& inputs = found.step.inputs;
  const std::vector<WholePort>& outputs = found.step.outputs;
  const auto ids = FindWholePort(inputs, decoder_ports::kInputIds);
  const auto targets = FindWholePort(inputs, decoder_ports::kTargets);
  const auto adamw = FindWholePort(inputs, decoder_ports::kAdamW);
  const auto vocabulary_size = TrainedVocabularySize(plan, found.parameters);
  if (!ids || !targets || !adamw || !vocabulary_size || inputs.size() != 3 ||
      inputs[*ids].shape.size() != 2 ||
      inputs[*ids].shape != inputs[*targets].shape || outputs.size() != 1 ||
      !IsWideFloat(outputs[0]) || !outputs[0].shape.empty() ||
      !std::ranges::all_of(found.parameters.outputs, IsWideFloat)) {
    return NotATrainPlan();
  }
  for (const WholePort& output : found.parameters.outputs)
    found.trained.push_back(IsInMasterShard(plan, found.parameters, output));
  MEMPLAN_ASSIGN_OR_RETURN(found.saved,
                           SavedParameters::Of(plan, found.parameters));
  const llvm::StringRef moments = TextOfSetting(plan, "optimizer-dtype");
  if (moments == "int8") {
    return BadInput(
        "--optimizer-dtype int8 is sized for planning, but cannot be run; plan "
        "with bf16 or f32");
  }
  found.has_bf16_moments = moments == "bf16";
  found.lora_rank = NumericSetting(plan, "lora-rank").value_or(0);
  if (found.lora_rank != 0 &&
      !llvm::to_float(TextOfSetting(plan, "lora-alpha"), found.lora_alpha)) {
    return NotATrainPlan();
  }
  found.ids = *ids;
  found.targets = *targets;
  found.adamw = *adamw;
  found.vocabulary_size = *vocabulary_size;
  return found;
}

llvm::Expected<Array> TrainPlan::Batches(Array tokens, TokenUse use) const {
  const WholePort& port = step.inputs[ids];
  tokens = AdaptTokenInput(port, std::move(tokens));
  if (tokens.dtype != DType::kI64) {
    return BadInput("it holds {0}; save tokens as integers of 16 to 64 bits",
                    std::string(DTypeName(tokens.dtype)));
  }
  std::vector<int64_t> shape = tokens.shape;
  if (shape.size() == 2) shape.insert(shape.begin(), 1);
  if (tokens.bytes.empty() || shape.size() != 3 || shape[1] != port.shape[0] ||
      shape[2] != port.shape[1]) {
    return BadInput(
        "its shape is {0}, and the plan takes [{1}, {2}] or [steps, {1}, {2}]: "
        "--batch x --microbatches x --fsdp x --dp rows of --seq tokens",
        FormatShape(tokens.shape), port.shape[0], port.shape[1]);
  }
  MEMPLAN_RETURN_IF_ERROR(CheckTokens(tokens, use, vocabulary_size));
  tokens.shape = std::move(shape);
  return tokens;
}

Array NextTokenTargets(const Array& ids) {
  std::vector<int64_t> targets = ElementsAs<int64_t>(ids);
  for (int64_t i = 0; i < std::ssize(targets); ++i) {
    targets[i] = (i + 1) % ids.shape.back() == 0 ? decoder_ports::kIgnoredTarget
                                                 : targets[i + 1];
  }
  return ArrayOf(DType::kI64, ids.shape, targets);
}

llvm::Expected<TrainingResult> Train(const TrainPlan& plan,
                                     const TrainingRequest& request,
                                     Engine& engine) {
  Digest digest;
  digest.AddNumber(static_cast<int64_t>(request.TokensDigest()));
  for (const double setting : request.adamw)
    digest.AddNumber(std::bit_cast<int64_t>(setting));
  digest.AddNumber(request.first_batch);
  digest.AddNumber(request.steps);
  MEMPLAN_RETURN_IF_ERROR(
      engine.ranks().CheckAgreement(digest.value(), "tokens or settings"));
  return engine.Compute<TrainingResult>(
      [&](Runner& runner) { return TrainOnRank(plan, request, runner); });
}

}  // namespace memplan
