// What the terminal, if there is one, can show.
#pragma once

namespace memplan {

// Whether the file descriptor is a terminal that understands ANSI escapes.
bool TakesEscapes(int descriptor);

// For standard output. Respects NO_COLOR.
bool WantsColour();

}  // namespace memplan
