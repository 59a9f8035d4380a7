// Wall time and peak memory of `plan`, `check` and `fit`,
// measured on the built program so that start-up and file reading count.
//
// usage: plan_bench [--benchmark_FLAG...] [MODEL.pt2...]

#include <benchmark/benchmark.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "llvm/ADT/SmallString.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/Path.h"
#include "llvm/Support/raw_ostream.h"

namespace memplan {
namespace {

using Command = std::vector<std::string>;

// Runs a command with its standard output discarded. Returns its peak resident
// KiB, or nothing if it failed. Status 1, "does not fit", is an answer too.
std::optional<int64_t> Run(Command command) {
  std::vector<char*> argv(command.size() + 1);
  std::ranges::transform(command, argv.begin(),
                         [](std::string& word) { return word.data(); });
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, "/dev/null",
                                   O_WRONLY, 0);
  pid_t child = 0;
  const int failure =
      posix_spawnp(&child, argv[0], &actions, nullptr, argv.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  int status = 0;
  rusage usage{};
  if (failure != 0 || wait4(child, &status, 0, &usage) < 0 ||
      !WIFEXITED(status) || WEXITSTATUS(status) > 1) {
    return std::nullopt;
  }
  return usage.ru_maxrss;
}

void TimeCommand(benchmark::State& state, const Command& command,
                 bool* failed) {
  int64_t peak_kib = 0;
  while (state.KeepRunning()) {
    const std::optional<int64_t> kib = Run(command);
    if (!kib) {
      *failed = true;
      state.SkipWithError("memplan failed");
      return;
    }
    peak_kib = std::max(peak_kib, *kib);
  }
  state.counters["peak_rss_MiB"] = static_cast<double>(peak_kib) / 1024;
}

// A model that does not plan as it is should have a dynamic sequence length.
std::vector<std::pair<std::string, Command>> CommandsFor(
    const std::string& model, const std::string& plan) {
  const std::string baseline = plan + ".baseline";
  if (!Run({MEMPLAN_PROGRAM, "plan", model, "-o", baseline})) {
    return {{"fit",
             {MEMPLAN_PROGRAM, "fit", model, "--vary", "seq", "--capacity",
              "40GiB"}}};
  }
  return {
      {"plan", {MEMPLAN_PROGRAM, "plan", model, "-o", plan}},
      {"min",
       {MEMPLAN_PROGRAM, "plan", model, "-o", plan, "--arena-budget", "min"}},
      {"256MiB",
       {MEMPLAN_PROGRAM, "plan", model, "-o", plan, "--arena-budget",
        "256MiB"}},
      {"check", {MEMPLAN_PROGRAM, "check", model, "--baseline", baseline}}};
}

void Register(const std::string& name, const Command& command, bool* failed) {
  benchmark::RegisterBenchmark(name.c_str(), TimeCommand, command, failed)
      ->UseRealTime()
      ->Unit(benchmark::kMillisecond);
}

// A folder of examples/, and its flags.
constexpr std::pair<const char*, const char*> kLayouts[] = {
    {"llama3_405b", "--seq=131072 --tp=8 --cp=4 --pp=4"},
    {"llama3_70b",
     "--mode=train --seq=8192 --microbatches=32 --tp=8 --sequence-parallel "
     "--pp=4 --fsdp=32 --checkpoint=selective"},
    {"llama3_70b",
     "--mode=train --seq=8192 --microbatches=32 --fsdp=1024 --checkpoint=full"},
};

void RegisterLayouts(const std::string& scratch, bool* failed) {
  for (const auto& [model, flags] : kLayouts) {
    Command command = {MEMPLAN_PROGRAM, "plan",
                       std::string(MEMPLAN_EXAMPLES "/") + model, "-o",
                       scratch + "/layout"};
    for (const llvm::StringRef flag : llvm::split(flags, ' '))
      command.push_back(flag.str());
    Register(std::string("layout/") + model + " " + flags, command, failed);
  }
}

int BenchmarkModels(std::vector<std::string> models,
                    const std::string& scratch) {
  bool failed = false;
  if (models.empty()) {
    RegisterLayouts(scratch, &failed);
    for (const char* layers : {"32", "320"}) {
      models.push_back(scratch + "/llama_8b_" + layers + "_layers.pt2");
      if (!Run({"python3", MEMPLAN_EXAMPLES "/make_llama.py", "--size", "8b",
                "--layers", layers, "-o", models.back()})) {
        llvm::errs() << "examples/make_llama.py failed\n";
        return 1;
      }
    }
  }
  for (const std::string& model : models) {
    const llvm::StringRef stem = llvm::sys::path::stem(model);
    for (const auto& [label, command] :
         CommandsFor(model, (scratch + "/" + stem).str())) {
      Register((label + "/" + stem).str(), command, &failed);
    }
  }
  benchmark::RunSpecifiedBenchmarks();
  return failed ? 1 : 0;
}

}  // namespace
}  // namespace memplan

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  llvm::SmallString<128> scratch;
  if (const std::error_code failure =
          llvm::sys::fs::createUniqueDirectory("plan_bench", scratch)) {
    llvm::errs() << "no temporary folder: " << failure.message() << '\n';
    return 1;
  }
  const int status =
      memplan::BenchmarkModels({argv + 1, argv + argc}, scratch.c_str());
  return llvm::sys::fs::remove_directories(scratch) ? 1 : status;
}
