#include "cli/execution.h"

#include <algorithm>
#include <filesystem>
#include <set>
#include <utility>

#include "cli/arguments.h"
#include "cli/output_files.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/Path.h"
#include "llvm/Support/Regex.h"
#include "profiler/report/json.h"
#include "runtime/loader/loader.h"
#include "schema/digest.h"
#include "schema/error.h"
#include "schema/weights_stamp.h"

namespace memplan {
namespace {

llvm::Error CheckRunnable(const Plan& plan) {
  const Program program = plan.ProgramOfRank(0);
  if (program.table->entry_points()->size() == 0) {
    return BadInput("this plan places a buffer list, which has nothing to run");
  }
  if (plan.rank_count() > 1) {
    return BadInput("this plan has {0} ranks, and only one can be run",
                    plan.rank_count());
  }
  const Names names(plan, program);
  for (uint32_t i = 0; i < program.steps.size(); ++i) {
    if (program.steps[i].op() == Op::kOpaque) {
      return ToError({Code::kNoKernel, "memplan has no kernel for it", i},
                     &names);
    }
  }
  return llvm::Error::success();
}

// The runtime trusts the file's header; a command can afford to read it all.
llvm::Error FindWeights(const Plan& plan, const InputFile& file,
                        std::span<const std::byte>& data) {
  MEMPLAN_RETURN_IF_ERROR(ToError(plan.FindWeights(file.bytes(), data)));
  Digest digest;
  digest.AddBytes(file.text().substr(file.text().size() - data.size()));
  const WeightsStamp stamp(plan.root().weights()->layout_digest(),
                           digest.value());
  if (file.text().substr(kWeightsLengthBytes).starts_with(stamp.text())) {
    return llvm::Error::success();
  }
  return ToError({Code::kWrongWeights,
                  "the weights have changed since they were written"});
}

llvm::Error LoadWeights(const Flags& flags, Execution& execution) {
  if (!flags.weights) {
    if (execution.plan.root().weights()->data_bytes() == 0)
      return llvm::Error::success();
    return BadInput(
        "{0}: this plan needs --weights FILE, which `memplan plan MODEL -o "
        "PLAN "
        "--weights-out FILE` writes",
        flags.files[0]);
  }
  execution.paths.push_back(*flags.weights);
  MEMPLAN_ASSIGN_OR_RETURN(execution.weights_file,
                           InputFile::Open(*flags.weights));
  return WithContext(*flags.weights,
                     FindWeights(execution.plan, execution.weights_file,
                                 execution.options.weights));
}

// One path for each name. Unnamed arguments fill the other inputs in order.
llvm::Expected<std::vector<std::string>> MatchInputs(
    const std::vector<std::string>& names,
    const std::vector<std::string>& arguments) {
  const std::string takes =
      names.empty() ? "the plan takes no inputs"
                    : "the plan's inputs are: " + llvm::join(names, ", ");
  std::vector<std::optional<std::string>> named(names.size());
  std::vector<std::string> unnamed;
  for (const std::string& argument : arguments) {
    const size_t equals = argument.find('=');
    if (equals == std::string::npos || llvm::sys::fs::exists(argument)) {
      unnamed.push_back(argument);
      continue;
    }
    const std::string name = argument.substr(0, equals);
    const auto found = std::ranges::find(names, name);
    if (found == names.end()) {
      return BadInput(
          "--input {0}: there is no such file, and no input '{1}'; {2}",
          argument, name, takes);
    }
    if (std::exchange(named[found - names.begin()],
                      argument.substr(equals + 1))) {
      return BadInput("input '{0}' is given twice", name);
    }
  }

  std::vector<std::string> paths;
  auto next = unnamed.begin();
  for (size_t i = 0; i < names.size(); ++i) {
    if (!named[i] && next == unnamed.end()) {
      return BadInput("an input is missing: add --input {0}=FILE.npy; {1}",
                      names[i], takes);
    }
    paths.push_back(named[i] ? *named[i] : *next++);
  }
  if (next != unnamed.end())
    return BadInput("--input {0} is one too many; {1}", *next, takes);
  return paths;
}

llvm::Error LoadInputs(const Flags& flags, Execution& execution) {
  const Plan& plan = execution.plan;
  const Program program = plan.ProgramOfRank(0);
  const auto ports = AsSpan(program.table->entry_points()->Get(0)->inputs());
  std::vector<std::string> names;
  for (const fb::Port& port : ports)
    names.push_back(Printable(plan.string(port.name())));
  MEMPLAN_ASSIGN_OR_RETURN(const auto paths, MatchInputs(names, flags.inputs));
  for (size_t i = 0; i < ports.size(); ++i) {
    MEMPLAN_ASSIGN_OR_RETURN(const InputFile file, InputFile::Open(paths[i]));
    llvm::Expected<Array> array = ReadNpy(file.text());
    MEMPLAN_RETURN_IF_ERROR(WithContext(
        paths[i], array ? CheckInput(plan, program, ports[i], *array)
                        : array.takeError()));
    execution.inputs.push_back(std::move(*array));
    execution.paths.push_back(paths[i]);
  }
  return llvm::Error::success();
}

}  // namespace

llvm::Expected<Execution> LoadExecution(const Flags& flags, Report& report) {
  Execution execution{.paths = flags.files};
  MEMPLAN_ASSIGN_OR_RETURN(execution.plan_file,
                           InputFile::Open(flags.files[0]));
  MEMPLAN_ASSIGN_OR_RETURN(execution.plan, LoadPlan(execution.plan_file));
  report.options = OptionsJson(execution.plan);
  report.options["device"] = flags.device.value_or("cpu");
  report.options["tf32"] = flags.tf32;
  execution.options.backend.allow_tf32 = flags.tf32;
  if (flags.device == "cuda") {
    MEMPLAN_RETURN_IF_ERROR(
        ToError(OpenCudaDevice(nullptr, execution.options.device)));
  } else if (flags.tf32) {
    return BadInput("--tf32 is for --device cuda");
  }
  MEMPLAN_RETURN_IF_ERROR(
      WithContext(flags.files[0], CheckRunnable(execution.plan)));
  MEMPLAN_RETURN_IF_ERROR(LoadWeights(flags, execution));
  MEMPLAN_RETURN_IF_ERROR(LoadInputs(flags, execution));
  return execution;
}

llvm::Error WriteOutputs(const Execution& execution, const Outputs& outputs,
                         const std::string& folder, Report& report) {
  std::error_code code;
  std::filesystem::create_directories(folder, code);
  if (code) return CannotWrite(folder, code);

  OutputFiles files(execution.paths);
  std::set<std::string> written;
  llvm::json::Array listed;
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (!outputs[i]) {
      listed.push_back(nullptr);
      continue;
    }
    const Array& array = *outputs[i];
    const std::string name = Format("output_{0}.npy", i);
    const std::string path = std::filesystem::path(folder) / name;
    MEMPLAN_RETURN_IF_ERROR(files.Write(path, [&](llvm::raw_ostream& out) {
      return WithContext(path, WriteNpy(array, out));
    }));
    written.insert(name);
    listed.push_back(Printable(path));
    report.text +=
        Format("{0}: {1} {2}\n", path, std::string(DTypeName(array.dtype)),
               FormatShape(array.shape));
  }
  const llvm::Regex ours("^output_(0|[1-9][0-9]*)\\.npy$");
  for (llvm::sys::fs::directory_iterator entry(folder, code), end;
       !code && entry != end; entry.increment(code)) {
    const std::string name = llvm::sys::path::filename(entry->path()).str();
    if (ours.match(name) && !written.contains(name) &&
        !llvm::sys::fs::is_directory(entry->path())) {
      MEMPLAN_RETURN_IF_ERROR(files.Remove(entry->path()));
    }
  }
  if (code) return CannotWrite(folder, code);
  report.json["outputs"] = std::move(listed);
  return files.Commit();
}

}  // namespace memplan
