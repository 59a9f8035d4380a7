#include <algorithm>
#include <filesystem>
#include <optional>
#include <utility>

#include "cli/execution.h"
#include "cli/output_files.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FileSystem.h"
#include "profiler/npy/npy.h"
#include "runtime/serve/token_inputs.h"
#include "schema/support/error.h"

namespace memplan {
namespace {

// Finds the file of each input. The ports of one name on separate ranks share
// it, except where RANK:NAME= gives one its own.
class InputMatcher {
 public:
  explicit InputMatcher(const Interface& interface)
      : interface_(interface), own_(interface.inputs.size()) {
    for (const WholePort& port : interface.inputs) {
      const auto known = interface.separate_ranks
                             ? std::ranges::find(names_, port.name)
                             : names_.end();
      name_of_port_.push_back(known - names_.begin());
      if (known == names_.end()) names_.push_back(port.name);
    }
    shared_.resize(names_.size());
  }

  // Unnamed arguments fill the other inputs in order.
  llvm::Expected<std::vector<std::string>> Match(
      const std::vector<std::string>& arguments) {
    std::vector<std::string> unnamed;
    for (const std::string& argument : arguments) {
      if (argument.find('=') == std::string::npos ||
          llvm::sys::fs::exists(argument)) {
        unnamed.push_back(argument);
      } else {
        MEMPLAN_RETURN_IF_ERROR(TakeNamed(argument));
      }
    }
    std::vector<std::string> paths;
    auto next = unnamed.begin();
    for (size_t i = 0; i < own_.size(); ++i) {
      std::optional<std::string>& path =
          own_[i] ? own_[i] : shared_[name_of_port_[i]];
      if (!path && next == unnamed.end()) return Missing(interface_.inputs[i]);
      if (!path) path = *next++;
      paths.push_back(*path);
    }
    if (next != unnamed.end()) {
      return BadInput("--input {0} is one too many; {1}", *next, Takes());
    }
    return paths;
  }

 private:
  std::string Takes() const {
    return names_.empty()
               ? "the plan takes no inputs"
               : "the plan's inputs are: " + llvm::join(names_, ", ");
  }

  static std::string RankAndName(const WholePort& port) {
    return Format("{0}:{1}", port.holders[0].rank, port.name);
  }

  llvm::Error Missing(const WholePort& port) const {
    return BadInput(
        "an input is missing: add --input {0}=FILE.npy{1}; {2}", port.name,
        interface_.separate_ranks
            ? Format(", or {0}=FILE.npy for that rank alone", RankAndName(port))
            : "",
        Takes());
  }

  llvm::Error TakeNamed(const std::string& argument) {
    const size_t equals = argument.find('=');
    const std::string name = argument.substr(0, equals);
    std::optional<std::string>* path = nullptr;
    if (const auto found = std::ranges::find(names_, name);
        found != names_.end()) {
      path = &shared_[found - names_.begin()];
    } else if (interface_.separate_ranks) {
      const auto port = std::ranges::find(interface_.inputs, name, RankAndName);
      if (port != interface_.inputs.end()) {
        path = &own_[port - interface_.inputs.begin()];
      }
    }
    if (path == nullptr) {
      return BadInput(
          "--input {0}: there is no such file, and no input '{1}'; {2}",
          argument, name, Takes());
    }
    if (std::exchange(*path, argument.substr(equals + 1))) {
      return BadInput("input '{0}' is given twice", name);
    }
    return llvm::Error::success();
  }

  const Interface& interface_;
  std::vector<std::string> names_;
  std::vector<size_t> name_of_port_;
  // By name, and by port.
  std::vector<std::optional<std::string>> shared_;
  std::vector<std::optional<std::string>> own_;
};

llvm::Expected<Array> ReadInputArray(const Plan& plan,
                                     const Interface& interface,
                                     const WholePort& port,
                                     const InputFile& file) {
  MEMPLAN_ASSIGN_OR_RETURN(Array array, ReadNpy(file.text()));
  if (IsPlanOfConfig(plan)) array = AdaptTokenInput(port, std::move(array));
  llvm::Error error = CheckInput(port.name, port.dtype, port.shape, array);
  if (!error) return array;
  if (interface.separate_ranks) {
    return WithContext(Format("on rank {0}", port.holders[0].rank),
                       std::move(error));
  }
  if (EntryPointNames(plan).size() == 1) return error;
  return BadInput("{0}; that is for '{1}', and --entry chooses among: {2}",
                  llvm::toString(std::move(error)), interface.name,
                  llvm::join(EntryPointNames(plan), ", "));
}

}  // namespace

llvm::Error MakeOutputFolder(const std::string& folder) {
  std::error_code code;
  std::filesystem::create_directories(folder, code);
  return code ? CannotWrite(folder, code) : llvm::Error::success();
}

llvm::Expected<std::vector<Array>> LoadInputs(const Flags& flags,
                                              const Interface& interface,
                                              Execution& execution) {
  MEMPLAN_ASSIGN_OR_RETURN(const auto paths,
                           InputMatcher(interface).Match(flags.inputs));
  std::vector<Array> inputs(paths.size());
  for (size_t i = 0; i < paths.size(); ++i) {
    const WholePort& port = interface.inputs[i];
    execution.paths.push_back(paths[i]);
    if (interface.separate_ranks &&
        !std::ranges::binary_search(execution.ranks.numbers(),
                                    port.holders[0].rank)) {
      continue;
    }
    MEMPLAN_ASSIGN_OR_RETURN(const InputFile file, InputFile::Open(paths[i]));
    auto array = ReadInputArray(execution.plan, interface, port, file);
    if (!array) return WithContext(paths[i], array.takeError());
    inputs[i] = std::move(*array);
  }
  MEMPLAN_RETURN_IF_ERROR(CheckTokenInputs(execution.plan, interface, inputs));
  return inputs;
}

llvm::Error WriteOutputs(const Execution& execution, const Interface& interface,
                         const Outputs& outputs, const std::string& folder,
                         Report& report) {
  MEMPLAN_RETURN_IF_ERROR(MakeOutputFolder(folder));
  OutputFiles files(execution.paths);
  llvm::json::Array listed;
  for (size_t i = 0; i < outputs.size(); ++i) {
    const std::optional<Array>& array = outputs[i];
    if (!array) {
      listed.push_back(nullptr);
      continue;
    }
    std::filesystem::path place = folder;
    size_t number = i;
    if (interface.separate_ranks) {
      const RankPort& holder = interface.outputs[i].holders[0];
      place /= Format("rank_{0}", holder.rank);
      number = holder.index;
      MEMPLAN_RETURN_IF_ERROR(MakeOutputFolder(place));
    }
    const std::string path = place / Format("output_{0}.npy", number);
    MEMPLAN_RETURN_IF_ERROR(files.Write(
        path,
        [&](llvm::raw_ostream& out) {
          return WithContext(path, WriteNpy(*array, out));
        },
        Product::kArray));
    listed.push_back(Printable(path));
    report.text += Format("{0}: {1} {2}\n", path, DTypeName(array->dtype),
                          FormatShape(array->shape));
  }
  report.json["outputs"] = std::move(listed);
  return files.Commit();
}

}  // namespace memplan
