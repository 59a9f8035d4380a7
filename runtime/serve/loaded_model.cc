#include "runtime/serve/loaded_model.h"

#include <algorithm>
#include <utility>

#include "runtime/serve/token_inputs.h"
#include "schema/support/digest.h"
#include "schema/support/error.h"

namespace memplan {
namespace {

llvm::Error CheckSize(const WholePort& port, size_t bytes) {
  if (bytes == SizeBytes(port)) return llvm::Error::success();
  return BadInput("'{0}' is {1} {2}, which has {3} bytes and not {4}",
                  port.name, std::string(DTypeName(port.dtype)),
                  FormatShape(port.shape), SizeBytes(port), bytes);
}

llvm::Error CheckSizes(const Interface& interface,
                       const CallerTensors& tensors) {
  const auto& [inputs, outputs] = tensors;
  if (inputs.size() != interface.inputs.size() ||
      outputs.size() != interface.outputs.size()) {
    return BadInput("'{0}' has {1} inputs and {2} outputs, not {3} and {4}",
                    interface.name, interface.inputs.size(),
                    interface.outputs.size(), inputs.size(), outputs.size());
  }
  for (size_t i = 0; i < inputs.size(); ++i)
    MEMPLAN_RETURN_IF_ERROR(CheckSize(interface.inputs[i], inputs[i].size()));
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (outputs[i].data() == nullptr) continue;
    MEMPLAN_RETURN_IF_ERROR(CheckSize(interface.outputs[i], outputs[i].size()));
  }
  return llvm::Error::success();
}

}  // namespace

llvm::Error LoadedModel::Open(const ModelOptions& options) {
  plan_bytes_.assign(options.plan.begin(), options.plan.end());
  MEMPLAN_RETURN_IF_ERROR(ToError(Plan::Load(plan_bytes_, plan_)));
  Digest digest;
  digest.AddBytes(
      {reinterpret_cast<const char*>(plan_bytes_.data()), plan_bytes_.size()});
  WorldOptions world{.device = options.device, .plan_digest = digest.value()};
  if (options.timeout_seconds != 0)
    world.timeout_seconds = options.timeout_seconds;
  MEMPLAN_ASSIGN_OR_RETURN(ranks_, LocalRanks::Open(plan_, world));
  // From here on, the other processes hear of a failure.
  llvm::Error error = Load(options);
  return error ? ranks_->End(std::move(error)) : std::move(error);
}

llvm::Error LoadedModel::Load(const ModelOptions& given) {
  MEMPLAN_RETURN_IF_ERROR(CheckRunnable(plan_));
  SessionOptions options{.device = given.device, .backend = given.backend};
  if (given.weights.data() != nullptr) {
    MEMPLAN_RETURN_IF_ERROR(
        FindIntactWeights(plan_, given.weights, options.weights));
  } else if (plan_.root().weights()->data_bytes() > 0) {
    return ToError(
        {Code::kWrongWeights,
         "the plan needs the weights file that was written with it"});
  }
  MEMPLAN_ASSIGN_OR_RETURN(engine_, Engine::Load(plan_, options, *ranks_));
  if (auto plan = llvm::expectedToOptional(DecodePlan::Of(plan_)))
    decoder_.emplace(std::move(*plan), *engine_);
  return llvm::Error::success();
}

llvm::Error LoadedModel::Close() {
  engine_.reset();
  return ranks_->End(llvm::Error::success());
}

llvm::Expected<const Interface*> LoadedModel::FindEntryPoint(
    std::string_view name) {
  const std::string key = Printable(name);
  if (!entries_.contains(key)) {
    MEMPLAN_ASSIGN_OR_RETURN(Interface found, DescribeEntryPoint(plan_, key));
    auto direct = DirectCall::Of(engine_->session(), found.entry_points[0]);
    entries_.emplace(key, Entry{std::move(found), std::move(direct)});
  }
  return &entries_.at(key).interface;
}

llvm::Expected<Decoder*> LoadedModel::FindDecoder() {
  if (!decoder_) return DecodePlan::Of(plan_).takeError();
  return &*decoder_;
}

llvm::Error LoadedModel::Call(const Interface& interface,
                              const CallerTensors& tensors, int64_t lane) {
  MEMPLAN_RETURN_IF_ERROR(CheckSizes(interface, tensors));
  if (lane < 0 || lane >= CountLanes(plan_))
    return BadInput("the plan has no lane {0}", lane);
  std::optional<DirectCall>& direct = entries_.at(interface.name).direct;
  std::vector<Array> inputs;
  if (!direct || decoder_ || IsPlanOfConfig(plan_)) {
    for (const WholePort& port : interface.inputs) {
      inputs.push_back(
          ArrayOf(port.dtype, port.shape, tensors.inputs[inputs.size()]));
    }
    MEMPLAN_RETURN_IF_ERROR(CheckTokenInputs(plan_, interface, inputs));
  }
  Outputs outputs;
  if (decoder_ && decoder_->Serves(interface)) {
    MEMPLAN_ASSIGN_OR_RETURN(outputs, decoder_->Call(interface, inputs, lane));
  } else {
    if (decoder_) decoder_->AssumeFilled(decoder_->plan().cache_length);
    if (direct) return direct->Run(tensors, lane);
    MEMPLAN_ASSIGN_OR_RETURN(outputs, engine_->Call(interface, inputs, lane));
  }
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (outputs[i] && tensors.outputs[i].data() != nullptr)
      std::copy_n(outputs[i]->bytes.begin(), outputs[i]->bytes.size(),
                  tensors.outputs[i].begin());
  }
  return llvm::Error::success();
}

llvm::Error LoadedModel::Reset() {
  MEMPLAN_RETURN_IF_ERROR(engine_->ResetState());
  if (decoder_) decoder_->AssumeFilled(0);
  return llvm::Error::success();
}

}  // namespace memplan
