// The gate's judgement for a terminal, a script, a pull request and a CI page.
#pragma once

#include <string>
#include <vector>

#include "llvm/Support/JSON.h"
#include "llvm/Support/raw_ostream.h"
#include "profiler/gate/comparison.h"

namespace memplan {

// One sentence for each reason why it did not pass.
std::vector<std::string> GateObjections(const GateResult& result);

void PrintGateText(const GateResult& result, llvm::raw_ostream& out);
// Short enough for a comment on GitHub, whatever the model.
void PrintGateMarkdown(const GateResult& result, llvm::raw_ostream& out);
void PrintGateJunit(const GateResult& result, llvm::raw_ostream& out);
void AddGateJson(const GateResult& result, llvm::json::Object& report);

}  // namespace memplan
