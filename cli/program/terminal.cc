#include "cli/program/terminal.h"

#include <unistd.h>

#include <cstdlib>
#include <string_view>

namespace memplan {

bool TakesEscapes(int descriptor) {
  const char* const kind = std::getenv("TERM");
  return isatty(descriptor) != 0 &&
         (kind == nullptr || std::string_view(kind) != "dumb");
}

bool WantsColour() {
  const char* const refusal = std::getenv("NO_COLOR");
  return TakesEscapes(STDOUT_FILENO) &&
         (refusal == nullptr || *refusal == '\0');
}

}  // namespace memplan
