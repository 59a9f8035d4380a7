#include "planner/import/common/origins.h"

#include "llvm/ADT/STLExtras.h"
#include "schema/support/error.h"

namespace memplan {

using llvm::StringRef;

// A user's own folder may be called "torch" too.
bool IsInsideTorch(StringRef file) {
  constexpr const char* kPlaces[] = {"-packages/torch/", "-packages\\torch\\",
                                     "/torch/nn/",       "/torch/_",
                                     "/torch/fx/",       "<eval_with_key>"};
  return std::string_view(file).starts_with("torch/") ||
         llvm::any_of(kPlaces,
                      [&](const char* place) { return file.contains(place); });
}

// Frames are outermost first: `File "f.py", line 7, in g`, then the code.
void SetSource(StringRef trace, Origin& origin) {
  constexpr llvm::StringLiteral kFrame = "File \"";
  for (size_t at = trace.rfind(kFrame); at != StringRef::npos;
       at = trace.rfind(kFrame)) {
    auto [file, rest] = trace.substr(at + kFrame.size()).split("\", line ");
    trace = trace.take_front(at);
    uint32_t line = 0;
    if (rest.consumeInteger(10, line)) continue;
    const bool inside = IsInsideTorch(file);
    if (!inside || origin.file.empty()) {
      origin.file = file.str();
      origin.line = line;
      origin.code = rest.split('\n').second.split('\n').first.trim().str();
    }
    if (!inside) return;
  }
}

std::string AboutNode(const Origin& origin, llvm::StringRef message) {
  return Format("node '{0}' ({1}{2}): {3}", origin.name, origin.op,
                origin.file.empty()
                    ? ""
                    : Format(" at {0}:{1}", origin.file, origin.line),
                message);
}

}  // namespace memplan
