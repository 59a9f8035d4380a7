
#include <cmath>
#include <filesystem>
#include <tuple>
#include <utility>

#include "cli/commands.h"
#include "cli/execution.h"
#include "cli/output_files.h"
#include "profiler/measure/tracer.h"
#include "profiler/npy/npy.h"
#include "profiler/verify/verify.h"
#include "runtime/serve/training_state.h"
#include "schema/support/digest.h"
#include "schema/support/error.h"

namespace memplan {
namespace {

// `adamw` holds what no flag sets.
llvm::Expected<AdamWSettings> ParseAdamW(const Flags& flags,
                                         AdamWSettings adamw) {
  for (const auto& [name, text, element] :
       {std::tuple("--lr", flags.lr, decoder_ports::kLearningRate),
        {"--eps", flags.eps, decoder_ports::kEpsilon},
        {"--weight-decay", flags.weight_decay, decoder_ports::kWeightDecay}}) {
    if (!text || ParseBelow(*text, INFINITY, adamw[element])) continue;
    return BadInput("{0} '{1}' is not a number from 0 up, such as 1e-4", name,
                    *text);
  }
  if (!flags.betas) return adamw;
  const auto [first, second] = llvm::StringRef(*flags.betas).split(',');
  if (ParseBelow(first, 1, adamw[decoder_ports::kBeta1]) &&
      ParseBelow(second, 1, adamw[decoder_ports::kBeta2])) {
    return adamw;
  }
  return BadInput(
      "--betas '{0}' is not two numbers from 0 to below 1, such as 0.9,0.95",
      *flags.betas);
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
                                                     const TrainingState& saved,
                                                     Execution& execution) {
  TrainingRequest request;
  MEMPLAN_ASSIGN_OR_RETURN(request.adamw, ParseAdamW(flags, saved.adamw));
  const std::string& path = flags.token_ids;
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
  if (saved.tokens_digest == request.TokensDigest()) {
    request.first_batch = saved.next_batch % batches;
  }
  const int64_t left = batches - request.first_batch;
  request.steps = left;
  if (!flags.steps) return request;
  MEMPLAN_ASSIGN_OR_RETURN(request.steps,
                           ParseCountFromOne("--steps", *flags.steps));
  if (batches > 1 && request.steps > left) {
    return BadInput(
        "--steps {0} is more than the {1} that {2} has ids for{3}; only a "
        "single batch is repeated",
        request.steps, left, path,
        left < batches ? " after those that were trained on" : "");
  }
  return request;
}

void ReportLosses(const TrainingResult& result, int64_t steps_before,
                  const std::optional<std::string>& non_finite_parameter,
                  Report& report) {
  int64_t step = steps_before;
  llvm::json::Array losses;
  for (const double loss : result.losses) {
    losses.push_back(std::isfinite(loss) ? llvm::json::Value(loss) : nullptr);
    report.text += Format("step {0}: loss {1:F6}\n", ++step, loss);
  }
  constexpr const char* kRemedy =
      "no weights were written; lower --lr, raise --eps, or plan with a "
      "--dtype of more range";
  if (!std::isfinite(result.losses.back())) {
    report.objections.push_back(Format(
        "the loss of step {0} is not finite, so training stopped and {1}", step,
        kRemedy));
  } else if (non_finite_parameter) {
    report.objections.push_back(
        Format("after step {0}, '{1}' is not finite, so {2}", step,
               *non_finite_parameter, kRemedy));
  }
  report.json["first_step"] = steps_before + 1;
  report.json["losses"] = std::move(losses);
  report.json["step_seconds"] = llvm::json::Array(result.step_seconds);
}

llvm::Error ReadTraining(const std::filesystem::path& folder,
                         const TrainPlan& plan, TrainingState& state) {
  for (const TrainingFile& kind : TrainingFiles(plan)) {
    if (kind.read == nullptr) continue;
    MEMPLAN_ASSIGN_OR_RETURN(const InputFile file,
                             InputFile::Open(folder / kind.name));
    MEMPLAN_RETURN_IF_ERROR(WithContext(file.path() + ": cannot resume from it",
                                        kind.read(plan, file.text(), state)));
  }
  return llvm::Error::success();
}

llvm::Error StageTraining(const std::filesystem::path& folder,
                          const TrainPlan& plan, const TrainingState& state,
                          OutputFiles& files) {
  for (const TrainingFile& kind : TrainingFiles(plan)) {
    const auto write = [&](llvm::raw_ostream& out) {
      kind.write(plan, state, [&](std::string_view bytes) { out << bytes; });
      return llvm::Error::success();
    };
    MEMPLAN_RETURN_IF_ERROR(
        files.Write(folder / kind.name, write, Product::kTrained));
  }
  return llvm::Error::success();
}

// Takes one step to see when each buffer dies, and undoes it.
llvm::Error StartPoisoning(const TrainPlan& plan, TrainingRequest request,
                           Engine& engine) {
  MEMPLAN_RETURN_IF_ERROR(engine.OnEachRank([](Runner& runner) {
    runner.set_instrument(PoisoningInstrument());
    return llvm::Error::success();
  }));
  request.steps = 1;
  MEMPLAN_RETURN_IF_ERROR(Train(plan, request, engine).takeError());
  return engine.ResetState();
}

// `state` is the one to resume from, and becomes the one to save.
llvm::Expected<TrainingResult> TrainAsAsked(const Flags& flags,
                                            const TrainPlan& plan,
                                            const TrainingRequest& request,
                                            TrainingState& state,
                                            Engine& engine) {
  Digest digest;
  for (const bool set :
       {flags.poison, flags.resume.has_value(), flags.output_dir.has_value()}) {
    digest.AddNumber(set ? 1 : 0);
  }
  MEMPLAN_RETURN_IF_ERROR(
      engine.ranks().CheckAgreement(digest.value(), "tokens or settings"));
  if (flags.poison)
    MEMPLAN_RETURN_IF_ERROR(StartPoisoning(plan, request, engine));
  if (flags.resume) {
    MEMPLAN_RETURN_IF_ERROR(
        RestoreTrainingState(plan, std::exchange(state, {}), engine));
  }
  MEMPLAN_ASSIGN_OR_RETURN(TrainingResult result, Train(plan, request, engine));
  if (!flags.output_dir || !std::isfinite(result.losses.back())) return result;
  MEMPLAN_ASSIGN_OR_RETURN(state, GatherTrainingState(plan, engine));
  state.adamw = request.adamw;
  state.tokens_digest = request.TokensDigest();
  state.next_batch = request.first_batch + request.steps;
  return result;
}

}  // namespace

llvm::Error TrainCommand(const Flags& flags, Execution& execution,
                         Report& report) {
  auto plan = TrainPlan::Of(execution.plan);
  if (!plan) return WithContext(flags.files[0], plan.takeError());
  TrainingState state;
  if (flags.resume)
    MEMPLAN_RETURN_IF_ERROR(ReadTraining(*flags.resume, *plan, state));
  const int64_t steps_before = state.steps;
  MEMPLAN_ASSIGN_OR_RETURN(
      const TrainingRequest request,
      ParseTrainingRequest(flags, *plan, state, execution));
  const AdamWSettings& adamw = request.adamw;
  report.options["steps"] = request.steps;
  report.options["lr"] = adamw[decoder_ports::kLearningRate];
  report.options["betas"] = llvm::json::Array{adamw[decoder_ports::kBeta1],
                                              adamw[decoder_ports::kBeta2]};
  report.options["eps"] = adamw[decoder_ports::kEpsilon];
  report.options["weight_decay"] = adamw[decoder_ports::kWeightDecay];
  report.options["poison"] = flags.poison;
  MEMPLAN_RETURN_IF_ERROR(LoadWeights(flags, execution));
  if (ReportFindings(flags.files[0], Verify(execution.plan), report)) {
    return llvm::Error::success();
  }

  const bool saves = flags.output_dir && execution.ranks.has_rank_zero();
  if (saves) {
    // A trial, never committed: a refusal after training would lose the work.
    MEMPLAN_RETURN_IF_ERROR(MakeOutputFolder(*flags.output_dir));
    OutputFiles trial(execution.paths);
    MEMPLAN_RETURN_IF_ERROR(StageTraining(*flags.output_dir, *plan, {}, trial));
  }
  TrainingResult result;
  const auto train = [&](Engine& engine) -> llvm::Error {
    MEMPLAN_ASSIGN_OR_RETURN(
        result, TrainAsAsked(flags, *plan, request, state, engine));
    return llvm::Error::success();
  };
  MEMPLAN_RETURN_IF_ERROR(WithEngine(execution, train));
  if (flags.resume) {
    report.text +=
        Format("Resumed after step {0}, at batch {1} of {2}.\n", steps_before,
               request.first_batch + 1, request.ids.shape[0]);
  }
  ReportLosses(result, steps_before, state.FindNonFinite(*plan), report);
  report.json["first_batch"] = request.first_batch + 1;
  report.json["weights"] = nullptr;
  report.json["optimizer"] = nullptr;
  if (!saves || !report.objections.empty()) return llvm::Error::success();

  OutputFiles files(execution.paths);
  MEMPLAN_RETURN_IF_ERROR(
      StageTraining(*flags.output_dir, *plan, state, files));
  const std::filesystem::path folder = *flags.output_dir;
  const auto weights =
      Printable((folder / TrainingFiles(*plan)[0].name).string());
  const auto optimizer =
      Printable((folder / TrainingFiles(*plan)[1].name).string());
  report.json["weights"] = weights;
  report.json["optimizer"] = optimizer;
  report.text += Format("{0}: {1} tensors\n{2}: for --resume\n", weights,
                        plan->saved.tensors().size(), optimizer);
  return files.Commit();
}

}  // namespace memplan
