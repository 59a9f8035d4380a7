#include "tests/runtime/cuda/emulator/libraries.h"

namespace memplan::emulator {

LibraryState& Libraries() {
  static LibraryState state;
  return state;
}

extern "C" [[gnu::visibility("default")]] LibraryState*
MemplanEmulatedLibraries() {
  return &Libraries();
}

}  // namespace memplan::emulator
