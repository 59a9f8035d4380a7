// The functions of memplan/serve.h.

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "memplan/serve.h"
#include "runtime/api/arguments.h"
#include "runtime/api/handles.h"
#include "runtime/serve/generation.h"
#include "runtime/serve/loaded_model.h"
#include "runtime/serve/training_state.h"
#include "runtime/session/port_part.h"
#include "schema/support/error.h"

namespace memplan::api {
namespace {

static_assert(static_cast<int>(StopReason::kStopToken) == MEMPLAN_STOP_TOKEN);
static_assert(static_cast<int>(StopReason::kCacheFull) == MEMPLAN_CACHE_FULL);

// A null pointer stands for no elements.
template <typename Element>
std::span<const Element> ElementsAt(const Element* data, size_t count) {
  return {data, data != nullptr ? count : 0};
}

std::string_view ContentsOf(const memplan_region& region) {
  return {static_cast<const char*>(region.data), BytesOf(region).size()};
}

std::vector<int64_t> IdsOf(const memplan_tokens& tokens) {
  const auto ids = ElementsAt(tokens.ids, tokens.count);
  return {ids.begin(), ids.end()};
}

llvm::Expected<Array> BatchOf(const TrainPlan& plan,
                              const memplan_tokens& tokens, TokenUse use) {
  const WholePort& port =
      plan.step.inputs[use == TokenUse::kId ? plan.ids : plan.targets];
  const Array array = ArrayOf(DType::kI64, port.shape, IdsOf(tokens));
  if (std::ssize(array.bytes) !=
      ElementCount(port.shape) * ElementBytes(DType::kI64)) {
    return BadInput("'{0}' must have {1} tokens", port.name,
                    FormatShape(port.shape));
  }
  auto batch = plan.Batches(array, use);
  if (!batch) return WithContext(port.name, batch.takeError());
  return batch;
}

class ServedModel {
 public:
  llvm::Error Open(const memplan_model_options& options) {
    ModelOptions model{.plan = BytesOf(options.plan),
                       .weights = ContentsOf(options.weights),
                       .backend = {.allow_tf32 = options.allow_tf32,
                                   .threads = options.threads,
                                   .no_graphs = options.no_graphs},
                       .timeout_seconds = options.timeout_seconds};
    if (const memplan_backend* backend = options.backend) {
      if (backend->open_device == nullptr)
        return BadInput("a model needs the CPU or the CUDA backend");
      MEMPLAN_RETURN_IF_ERROR(
          ToError(backend->open_device(backend->ordinal, model.device)));
      // Only this library's copy of the CPU backend knows each rank's cores.
      if (model.device->is_host()) model.device = &CpuDevice();
    }
    return model_.Open(model);
  }

  llvm::Error Close() { return model_.Close(); }

  llvm::Error DescribePort(const char* entry, PortSide side, uint32_t index,
                           memplan_tensor* tensor) {
    MEMPLAN_RETURN_IF_ERROR(ToError(ExpectStruct(tensor)));
    MEMPLAN_ASSIGN_OR_RETURN(const Interface* interface, FindEntryPoint(entry));
    const bool is_input = side == PortSide::kInput;
    const auto& ports = is_input ? interface->inputs : interface->outputs;
    if (index >= ports.size()) {
      return BadInput("'{0}' has {1} {2}", interface->name, ports.size(),
                      is_input ? "inputs" : "outputs");
    }
    const WholePort& port = ports[index];
    *tensor = {.size = tensor->size,
               .name = port.name.c_str(),
               .present = !port.absent,
               .contiguous = true,
               .writable = is_input,
               .dtype = static_cast<memplan_dtype>(port.dtype),
               .axis_count = static_cast<uint32_t>(port.shape.size()),
               .shape = port.shape.data(),
               .bytes = SizeBytes(port)};
    return llvm::Error::success();
  }

  llvm::Error Call(const memplan_model_call* call) {
    MEMPLAN_RETURN_IF_ERROR(ToError(ExpectStruct(call)));
    MEMPLAN_ASSIGN_OR_RETURN(const Interface* interface,
                             FindEntryPoint(call->entry));
    std::vector<std::span<const std::byte>> inputs;
    std::vector<std::span<std::byte>> outputs;
    for (const auto& region : ElementsAt(call->inputs, call->input_count))
      inputs.emplace_back(BytesOf(region));
    for (const auto& region : ElementsAt(call->outputs, call->output_count))
      outputs.push_back(BytesOf(region));
    return model_.Call(*interface, {inputs, outputs}, call->lane);
  }

  llvm::Error Reset() { return model_.Reset(); }

  llvm::Error Generate(const memplan_generation* given) {
    MEMPLAN_RETURN_IF_ERROR(ToError(ExpectStruct(given)));
    MEMPLAN_ASSIGN_OR_RETURN(Decoder* const decoder, model_.FindDecoder());
    const DecodePlan& plan = decoder->plan();
    if (given->max_new_tokens < 1 || given->on_token == nullptr ||
        (given->prompts == nullptr && given->prompt_count > 0)) {
      return BadInput(
          "generating needs prompts, on_token, and max_new_tokens from 1 up");
    }
    if (given->stop_tokens.ids == nullptr && given->stop_tokens.count > 0)
      return BadInput("stop_tokens has a count but no ids");
    GenerationRequest request{
        .max_new_tokens = given->max_new_tokens,
        .stop_tokens = IdsOf(given->stop_tokens),
        .on_token = [given](size_t prompt, const Completion& completion) {
          return given->on_token(
              given->context, prompt, completion.tokens.back(),
              static_cast<memplan_stop_reason>(completion.stopped_by));
        }};
    for (const int64_t id : request.stop_tokens) {
      MEMPLAN_RETURN_IF_ERROR(
          WithContext("stop_tokens", CheckTokenId(id, plan.vocabulary_size)));
    }
    for (size_t i = 0; i < given->prompt_count; ++i) {
      request.prompts.push_back(IdsOf(given->prompts[i]));
      MEMPLAN_RETURN_IF_ERROR(WithContext(
          Format("prompt {0}", i), plan.CheckPrompt(request.prompts[i])));
    }
    return GenerateGreedily(request, *decoder).takeError();
  }

  llvm::Error TrainStep(const memplan_batch* batch, double* loss) {
    MEMPLAN_RETURN_IF_ERROR(ToError(ExpectStruct(batch)));
    MEMPLAN_RETURN_IF_ERROR(FindTrainPlan());
    TrainingRequest request{.adamw = {batch->learning_rate, batch->beta1,
                                      batch->beta2, batch->epsilon,
                                      batch->weight_decay}};
    if (!std::ranges::all_of(
            request.adamw,
            [](double x) { return std::isfinite(x) && x >= 0; }) ||
        batch->beta1 >= 1 || batch->beta2 >= 1) {
      return BadInput(
          "AdamW's settings must be from 0 up, and its betas below 1");
    }
    MEMPLAN_ASSIGN_OR_RETURN(request.ids,
                             BatchOf(*training_, batch->ids, TokenUse::kId));
    MEMPLAN_ASSIGN_OR_RETURN(
        request.targets,
        batch->targets.ids == nullptr && batch->targets.count == 0
            ? NextTokenTargets(request.ids)
            : BatchOf(*training_, batch->targets, TokenUse::kTarget));
    MEMPLAN_ASSIGN_OR_RETURN(const TrainingResult result,
                             Train(*training_, request, model_.engine()));
    adamw_ = request.adamw;
    if (loss != nullptr) *loss = result.losses[0];
    return llvm::Error::success();
  }

  llvm::Error Save(bool (*write)(void*, const char*, const void*, size_t),
                   void* context) {
    if (write == nullptr) return BadInput("the function that writes is null");
    MEMPLAN_RETURN_IF_ERROR(FindTrainPlan());
    MEMPLAN_ASSIGN_OR_RETURN(TrainingState state,
                             GatherTrainingState(*training_, model_.engine()));
    if (!model_.engine().ranks().has_rank_zero()) return llvm::Error::success();
    if (const auto name = state.FindNonFinite(*training_)) {
      return BadInput("'{0}' is not finite, so nothing was saved", *name);
    }
    state.adamw = adamw_;
    for (const TrainingFile& file : TrainingFiles(*training_)) {
      bool written = true;
      file.write(*training_, state, [&](std::string_view bytes) {
        written =
            written && write(context, file.name, bytes.data(), bytes.size());
      });
      if (!written)
        return EnvironmentFailure("{0}: cannot write it", file.name);
    }
    return llvm::Error::success();
  }

  llvm::Error Resume(std::array<memplan_region, 2> files, int64_t* steps) {
    MEMPLAN_RETURN_IF_ERROR(FindTrainPlan());
    TrainingState state;
    for (size_t i = 0; i < files.size(); ++i) {
      const TrainingFile& kind = TrainingFiles(*training_)[i];
      MEMPLAN_RETURN_IF_ERROR(WithContext(
          kind.name, kind.read(*training_, ContentsOf(files[i]), state)));
    }
    MEMPLAN_RETURN_IF_ERROR(
        RestoreTrainingState(*training_, state, model_.engine()));
    adamw_ = state.adamw;
    if (steps != nullptr) *steps = state.steps;
    return llvm::Error::success();
  }

  // Set during a call.
  std::atomic_flag busy;

 private:
  llvm::Expected<const Interface*> FindEntryPoint(const char* entry) {
    return model_.FindEntryPoint(entry != nullptr ? entry : "");
  }

  llvm::Error FindTrainPlan() {
    if (training_) return llvm::Error::success();
    MEMPLAN_ASSIGN_OR_RETURN(training_, TrainPlan::Of(model_.plan()));
    return llvm::Error::success();
  }

  LoadedModel model_;
  std::optional<TrainPlan> training_;
  // Those of the last step, which are saved with the state.
  AdamWSettings adamw_ = kDefaultAdamW;
};

// Nothing is thrown past it, even if memory runs out while an error is worded.
memplan_code ReportOutcome(llvm::function_ref<llvm::Error()> work,
                           memplan_error* error) try {
  memplan_code code = MEMPLAN_OK;
  llvm::handleAllErrors(
      CatchExceptions(work), [&](const llvm::ErrorInfoBase& info) {
        code = Report(
            {CodeOf(info.convertToErrorCode()), info.message().c_str()}, error);
      });
  return code;
} catch (const std::bad_alloc&) {
  return Report({Code::kBackendFailed, "out of memory"}, error);
}

// Takes the model for one call. Null if it cannot be had.
ServedModel* Claim(memplan_model* handle, memplan_error* error) {
  auto* model = reinterpret_cast<ServedModel*>(handle);
  if (model != nullptr && !model->busy.test_and_set()) return model;
  Report({Code::kBadArgument, "the model is null, or another call is using it"},
         error);
  return nullptr;
}

template <typename Method, typename... Arguments>
memplan_code InvokeModel(memplan_model* handle, memplan_error* error,
                         Method method, Arguments... arguments) {
  ServedModel* model = Claim(handle, error);
  if (model == nullptr) return MEMPLAN_BAD_ARGUMENT;
  const memplan_code code =
      ReportOutcome([&] { return (model->*method)(arguments...); }, error);
  model->busy.clear();
  return code;
}

}  // namespace

extern "C" {

memplan_code memplan_open_model(const memplan_model_options* options,
                                memplan_model** model, memplan_error* error) {
  const auto open = [&]() -> llvm::Error {
    if (model == nullptr) return BadInput("there is no place for the model");
    *model = nullptr;
    MEMPLAN_RETURN_IF_ERROR(ToError(ExpectStruct(options)));
    auto opened = std::make_unique<ServedModel>();
    MEMPLAN_RETURN_IF_ERROR(opened->Open(*options));
    *model = reinterpret_cast<memplan_model*>(opened.release());
    return llvm::Error::success();
  };
  return ReportOutcome(open, error);
}

memplan_code memplan_close_model(memplan_model* model, memplan_error* error) {
  if (model == nullptr) return MEMPLAN_OK;
  const std::unique_ptr<ServedModel> owned(Claim(model, error));
  if (!owned) return MEMPLAN_BAD_ARGUMENT;
  return ReportOutcome([&] { return owned->Close(); }, error);
}

memplan_code memplan_get_model_input(memplan_model* model, const char* entry,
                                     uint32_t index, memplan_tensor* tensor,
                                     memplan_error* error) {
  return InvokeModel(model, error, &ServedModel::DescribePort, entry,
                     PortSide::kInput, index, tensor);
}

memplan_code memplan_get_model_output(memplan_model* model, const char* entry,
                                      uint32_t index, memplan_tensor* tensor,
                                      memplan_error* error) {
  return InvokeModel(model, error, &ServedModel::DescribePort, entry,
                     PortSide::kOutput, index, tensor);
}

memplan_code memplan_call_model(memplan_model* model,
                                const memplan_model_call* call,
                                memplan_error* error) {
  return InvokeModel(model, error, &ServedModel::Call, call);
}

memplan_code memplan_reset_model(memplan_model* model, memplan_error* error) {
  return InvokeModel(model, error, &ServedModel::Reset);
}

memplan_code memplan_generate(memplan_model* model,
                              const memplan_generation* generation,
                              memplan_error* error) {
  return InvokeModel(model, error, &ServedModel::Generate, generation);
}

memplan_code memplan_train_step(memplan_model* model,
                                const memplan_batch* batch, double* loss,
                                memplan_error* error) {
  return InvokeModel(model, error, &ServedModel::TrainStep, batch, loss);
}

memplan_code memplan_save_training(memplan_model* model,
                                   bool (*write)(void*, const char*,
                                                 const void*, size_t),
                                   void* context, memplan_error* error) {
  return InvokeModel(model, error, &ServedModel::Save, write, context);
}

memplan_code memplan_resume_training(memplan_model* model,
                                     memplan_region model_file,
                                     memplan_region optimizer_file,
                                     int64_t* steps, memplan_error* error) {
  return InvokeModel(model, error, &ServedModel::Resume,
                     std::array{model_file, optimizer_file}, steps);
}

}  // extern "C"

}  // namespace memplan::api
