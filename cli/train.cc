#include "cli/train.h"

#include <cmath>
#include <filesystem>
#include <limits>
#include <utility>

#include "cli/output_files.h"
#include "cli/reporting.h"
#include "cli/tensor_files.h"
#include "llvm/ADT/StringExtras.h"
#include "planner/emit/safetensors.h"
#include "profiler/ranks/training.h"
#include "profiler/verify/verify.h"
#include "schema/error.h"
#include "schema/limits.h"

namespace memplan {
namespace {

bool ParseBelow(llvm::StringRef text, double limit, double& value) {
  return !text.trim().empty() && llvm::to_float(text.trim(), value) &&
         value >= 0 && value < limit;
}

llvm::Expected<AdamWSettings> ParseAdamW(const Flags& flags) {
  AdamWSettings adamw;
  const std::pair<const char*, double*> numbers[] = {
      {"lr", &adamw.learning_rate},
      {"eps", &adamw.epsilon},
      {"weight-decay", &adamw.weight_decay}};
  for (const auto& [name, value] : numbers) {
    const auto given = flags.optimizer.find(name);
    if (given != flags.optimizer.end() &&
        !ParseBelow(given->second, std::numeric_limits<double>::infinity(),
                    *value)) {
      return BadInput("--{0} '{1}' is not a number from 0 up, such as 1e-4",
                      name, given->second);
    }
  }
  if (const auto given = flags.optimizer.find("betas");
      given != flags.optimizer.end()) {
    const auto [first, second] = llvm::StringRef(given->second).split(',');
    if (!ParseBelow(first, 1, adamw.beta1) ||
        !ParseBelow(second, 1, adamw.beta2)) {
      return BadInput(
          "--betas '{0}' is not two numbers from 0 to below 1, such as "
          "0.9,0.95",
          given->second);
    }
  }
  return adamw;
}

llvm::Expected<Array> LoadBatches(const std::string& path, TokenUse use,
                                  const TrainPlan& plan, Execution& execution) {
  execution.paths.push_back(path);
  MEMPLAN_ASSIGN_OR_RETURN(const InputFile file, InputFile::Open(path));
  auto tokens = ReadNpy(file.text());
  if (!tokens) return WithContext(path, tokens.takeError());
  auto batches = plan.Batches(std::move(*tokens), use);
  if (!batches) return WithContext(path, batches.takeError());
  return batches;
}

llvm::Expected<TrainingRequest> ParseTrainingRequest(const Flags& flags,
                                                     const TrainPlan& plan,
                                                     Execution& execution) {
  TrainingRequest request{.poison = flags.poison,
                          .wants_parameters = flags.output_dir.has_value()};
  MEMPLAN_ASSIGN_OR_RETURN(request.adamw, ParseAdamW(flags));
  const std::string& path = flags.inputs[0];
  MEMPLAN_ASSIGN_OR_RETURN(request.ids,
                           LoadBatches(path, TokenUse::kId, plan, execution));
  const int64_t batches = request.ids.shape[0];
  if (flags.targets) {
    MEMPLAN_ASSIGN_OR_RETURN(
        request.targets,
        LoadBatches(*flags.targets, TokenUse::kTarget, plan, execution));
    if (request.targets.shape[0] != batches) {
      return BadInput(
          "{0}: it has targets for {1} steps, and {2} has ids for {3}; give "
          "both one shape",
          *flags.targets, request.targets.shape[0], path, batches);
    }
  } else {
    request.targets = NextTokenTargets(request.ids);
  }
  request.steps = batches;
  if (!flags.steps) return request;
  if (llvm::StringRef(*flags.steps).trim().getAsInteger(10, request.steps) ||
      request.steps < 1) {
    return BadInput("--steps '{0}' is not a number from 1 up", *flags.steps);
  }
  if (batches > 1 && request.steps > batches) {
    return BadInput(
        "--steps {0} is more than the {1} that {2} has ids for; only a single "
        "batch is repeated",
        request.steps, batches, path);
  }
  return request;
}

void WriteParameters(const Interface& interface, const Outputs& parameters,
                     llvm::raw_ostream& out) {
  // transformers asks which framework a file is for.
  std::string header = R"({"__metadata__":{"format":"pt"})";
  int64_t offset = 0;
  for (size_t i = 0; i < parameters.size(); ++i) {
    const Array& array = *parameters[i];
    header += SafetensorsEntry(interface.outputs[i].name, array.dtype,
                               array.shape, offset, std::ssize(array.bytes));
    offset += std::ssize(array.bytes);
  }
  header += '}';
  const int64_t length = RoundUp(std::ssize(header), alignof(double));
  header.resize(length, ' ');
  out.write(reinterpret_cast<const char*>(&length), sizeof(length)) << header;
  for (const std::optional<Array>& array : parameters) {
    out.write(reinterpret_cast<const char*>(array->bytes.data()),
              array->bytes.size());
  }
}

void ReportLosses(const TrainingResult& result, Report& report) {
  llvm::json::Array losses;
  for (const double loss : result.losses) {
    losses.push_back(std::isfinite(loss) ? llvm::json::Value(loss) : nullptr);
    report.text += Format("step {0}: loss {1:F6}\n", losses.size(), loss);
  }
  constexpr const char* kRemedy =
      "no weights were written; lower --lr, raise --eps, or plan with a "
      "--dtype of more range";
  if (!std::isfinite(result.losses.back())) {
    report.objections.push_back(Format(
        "the loss of step {0} is not finite, so training stopped and {1}",
        losses.size(), kRemedy));
  } else if (result.spoilt_parameter) {
    report.objections.push_back(
        Format("after step {0}, '{1}' is not finite, so {2}", losses.size(),
               *result.spoilt_parameter, kRemedy));
  }
  report.json["losses"] = std::move(losses);
  report.json["step_seconds"] = llvm::json::Array(result.step_seconds);
}

llvm::Error TrainAndSave(const Flags& flags, Execution& execution,
                         Report& report) {
  auto plan = TrainPlan::Of(execution.plan);
  if (!plan) return WithContext(flags.files[0], plan.takeError());
  MEMPLAN_ASSIGN_OR_RETURN(const TrainingRequest request,
                           ParseTrainingRequest(flags, *plan, execution));
  const AdamWSettings& adamw = request.adamw;
  report.options["steps"] = request.steps;
  report.options["lr"] = adamw.learning_rate;
  report.options["betas"] = llvm::json::Array{adamw.beta1, adamw.beta2};
  report.options["eps"] = adamw.epsilon;
  report.options["weight_decay"] = adamw.weight_decay;
  report.options["poison"] = request.poison;
  MEMPLAN_RETURN_IF_ERROR(LoadWeights(flags, execution));
  if (ReportFindings(flags.files[0], Verify(execution.plan), report)) {
    return llvm::Error::success();
  }

  const bool saves = flags.output_dir && execution.team.leads();
  const std::string path =
      std::filesystem::path(flags.output_dir.value_or("")) /
      "model.safetensors";
  if (saves) {
    // A trial, never committed: a refusal after training would lose the work.
    MEMPLAN_RETURN_IF_ERROR(MakeOutputFolder(*flags.output_dir));
    MEMPLAN_RETURN_IF_ERROR(
        OutputFiles(execution.paths).Write(path, [](llvm::raw_ostream&) {
          return llvm::Error::success();
        }));
  }
  TrainingResult result;
  const auto train = [&](Peers& peers) -> llvm::Error {
    MEMPLAN_ASSIGN_OR_RETURN(
        Runner runner, Runner::Load(execution.plan, execution.options, peers));
    MEMPLAN_ASSIGN_OR_RETURN(TrainingResult own,
                             Train(*plan, request, runner, peers));
    if (peers.rank() == execution.team.ranks()[0]) result = std::move(own);
    return llvm::Error::success();
  };
  MEMPLAN_RETURN_IF_ERROR(
      WithContext(flags.files[0], execution.team.OnEachRank(train)));
  ReportLosses(result, report);
  report.json["weights"] = nullptr;
  if (!saves || !report.objections.empty()) return llvm::Error::success();

  OutputFiles files(execution.paths);
  MEMPLAN_RETURN_IF_ERROR(files.Write(path, [&](llvm::raw_ostream& out) {
    WriteParameters(plan->parameters, result.parameters, out);
    return llvm::Error::success();
  }));
  report.json["weights"] = Printable(path);
  report.text +=
      Format("{0}: {1} tensors\n", Printable(path), result.parameters.size());
  return files.Commit();
}

}  // namespace

llvm::Error TrainCommand(const Flags& flags, Report& report) {
  return WithExecution(flags, report, [&](Execution& execution) {
    return TrainAndSave(flags, execution, report);
  });
}

}  // namespace memplan
