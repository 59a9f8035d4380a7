#include "cli/outcome.h"

#include <utility>

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/StringExtras.h"
#include "profiler/report/json.h"
#include "runtime/session/names.h"
#include "schema/support/error.h"

namespace memplan {

Outcome RunCommandLine(std::span<const std::string> arguments,
                       const Caller& caller) {
  Report report;
  llvm::Error error = ParseAndExecute(arguments, caller, report);
  ExitStatus status = report.objections.empty() ? kYes : kNo;
  llvm::handleAllErrors(std::move(error), [&](const llvm::ErrorInfoBase& info) {
    status = info.convertToErrorCode() == std::errc::io_error ? kEnvironment
                                                              : kBadInput;
    report = {.options = std::move(report.options),
              .objections = {info.message()},
              .only_errors = report.only_errors};
  });
  for (std::string& objection : report.objections) {
    objection = Printable(objection);
  }
  return {status, std::move(report)};
}

void PrintJson(Outcome& outcome, llvm::raw_ostream& out) {
  constexpr const char* kStatuses[] = {"ok", "no", "bad_input",
                                       "environment_failure"};
  Report& report = outcome.report;
  llvm::json::Object& object = report.json;
  object["schema_version"] = kJsonSchemaVersion;
  object["status"] = kStatuses[outcome.status];
  object["options"] = std::move(report.options);
  if (outcome.status != kYes) {
    object["error"] = llvm::join(report.objections, "\n");
  }
  if (report.ranks.size > 0) object["ranks"] = nullptr;
  std::vector<llvm::StringRef> keys;
  for (const auto& member : object) keys.push_back(member.first);
  llvm::sort(keys);
  llvm::json::OStream json(out, /*IndentSize=*/2);
  json.object([&] {
    for (const llvm::StringRef key : keys) {
      if (key != "ranks" || report.ranks.size == 0) {
        json.attribute(key, *object.get(key));
        continue;
      }
      json.attributeArray(key, [&] {
        for (size_t i = 0; i < report.ranks.size; ++i) {
          json.value(report.ranks.at(i));
        }
      });
    }
  });
  out << '\n';
}

}  // namespace memplan
