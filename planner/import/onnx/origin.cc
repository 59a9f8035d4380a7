// Module paths and source lines, from what each of PyTorch's exporters leaves.

#include "llvm/ADT/SmallVector.h"
#include "llvm/ADT/StringExtras.h"
#include "planner/import/common/origins.h"
#include "planner/import/onnx/model.h"

namespace memplan::onnx {
namespace {

using llvm::StringRef;

// "['', 'encoder', 'encoder.fc', 'linear']": each module, then the node.
StringRef InnermostScope(StringRef scopes) {
  return scopes.rsplit("', '").first.rsplit('\'').second;
}

// "/layer1/layer1.0/conv1/Conv", where an item repeats the name of its list.
std::string ModuleInName(StringRef name) {
  llvm::SmallVector<StringRef> parts;
  name.substr(0, name.rfind('/') + 1).split(parts, '/', -1, false);
  llvm::SmallVector<StringRef> kept;
  for (const StringRef part : parts) {
    if (!kept.empty() && part.rsplit('.').first == kept.back() &&
        part != kept.back()) {
      kept.pop_back();
    }
    kept.push_back(part);
  }
  return llvm::join(kept, ".");
}

// Lines of "model.py(12): forward", innermost first.
void SetScriptSource(StringRef doc, Origin& origin) {
  while (!doc.empty()) {
    const auto [frame, rest] = doc.split('\n');
    doc = rest;
    const auto [file, number] = frame.split("): ").first.rsplit('(');
    uint32_t line = 0;
    if (number.getAsInteger(10, line) || IsInsideTorch(file)) continue;
    origin.file = file.str();
    origin.line = line;
    return;
  }
}

}  // namespace

void AddSourcePlace(StringRef doc,
                    const std::map<std::string, std::string>& metadata,
                    Origin& origin) {
  const auto scopes = metadata.find("pkg.torch.onnx.name_scopes");
  origin.module = scopes != metadata.end()
                      ? InnermostScope(scopes->second).str()
                      : ModuleInName(origin.name);
  const auto trace = metadata.find("pkg.torch.onnx.stack_trace");
  if (trace != metadata.end()) {
    SetSource(trace->second, origin);
  } else {
    SetScriptSource(doc, origin);
  }
}

}  // namespace memplan::onnx
