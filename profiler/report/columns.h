// Fits text to a terminal's columns. Results hold no character that could steer
// a terminal or reorder a line.
#pragma once

#include <string>
#include <string_view>

namespace memplan {

inline constexpr int kTerminalColumns = 80;

// Errs on the wide side, since terminals disagree about symbols.
int ColumnsOf(std::string_view text);

// At most `columns` wide, with an ellipsis for what is cut off.
std::string ClipEnd(std::string_view text, int columns);
std::string ClipStart(std::string_view text, int columns);

// Breaks lines that are too wide for the terminal, at spaces where it can, and
// indents their continuations.
std::string WrapLines(std::string_view text, int indent = 2);

}  // namespace memplan
