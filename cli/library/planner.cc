#include "memplan/planner.h"

#include <memory>
#include <string>
#include <vector>

#include "cli/outcome.h"
#include "llvm/ADT/StringExtras.h"
#include "planner/driver/options.h"

namespace memplan {
namespace {

class CallerWatch final : public SearchObserver {
 public:
  explicit CallerWatch(const memplan_command& command) : command_(command) {}

  void Begin() override {}
  void End() override {}
  void Progress(const SearchProgress& /*progress*/) override {}
  bool Interrupted() const override {
    return command_.should_stop != nullptr &&
           command_.should_stop(command_.context);
  }

 private:
  const memplan_command& command_;
};

class OwnedReport final : public memplan_report {
 public:
  explicit OwnedReport(Outcome outcome)
      : memplan_report{sizeof(memplan_report), outcome.status},
        text_(std::move(outcome.report.text)),
        error_(llvm::join(outcome.report.objections, "\n")) {
    llvm::raw_string_ostream out(json_);
    PrintJson(outcome, out);
    json = json_.c_str();
    text = text_.c_str();
    error = error_.c_str();
  }

 private:
  std::string json_;
  std::string text_;
  std::string error_;
};

}  // namespace

extern "C" {

const memplan_report* memplan_execute(const memplan_command* command) {
  if (command == nullptr || command->size < sizeof(memplan_command) ||
      command->arguments == nullptr) {
    return nullptr;
  }
  const std::span words(command->arguments, command->argument_count);
  if (llvm::is_contained(words, nullptr)) return nullptr;
  try {
    CallerWatch watch(*command);
    const std::vector<std::string> arguments(words.begin(), words.end());
    return new OwnedReport(RunCommandLine(arguments, {.observer = &watch}));
  } catch (const std::exception&) {
    return nullptr;
  }
}

void memplan_free_report(const memplan_report* report) {
  delete static_cast<const OwnedReport*>(report);
}

}  // extern "C"

}  // namespace memplan
