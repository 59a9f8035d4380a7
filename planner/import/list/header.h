// Finds the header row of a buffer list, and with it the separator.
#pragma once

#include <array>
#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "llvm/Support/Error.h"

namespace memplan {

struct ListHeader {
  enum Column {
    kId,
    kLower,
    kUpper,
    kSize,
    kAlignment,
    kOffset,
    kHint,
    kGaps,
    kPool,
    kUses
  };
  static constexpr size_t kColumnCount = kUses + 1;
  static constexpr std::array kRequired = {kId, kLower, kUpper, kSize};

  // The text from the header row on, and the line where that starts.
  std::string_view table;
  size_t line = 1;
  char separator = ',';
  // Every cell of the row, trimmed, as the file spells it.
  std::vector<std::string> titles;
  // Indices into `titles`. The required columns have one.
  std::array<std::optional<size_t>, kColumnCount> positions;
  // Whether kUpper is titled `end`.
  bool inclusive_end = false;
};

// The first row that names the required columns. The result borrows `text`.
llvm::Expected<ListHeader> FindListHeader(std::string_view text);

}  // namespace memplan
