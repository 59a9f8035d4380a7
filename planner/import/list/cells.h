// What single cells of a buffer list mean. Errors quote the cell and give the
// remedy; the caller adds the place.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "llvm/ADT/StringRef.h"
#include "llvm/Support/Error.h"
#include "llvm/Support/raw_ostream.h"
#include "planner/placement/problem.h"

namespace memplan {

// Without blanks at either end, no-break spaces included.
llvm::StringRef TrimCell(llvm::StringRef cell);

// In quotes, escaped and shortened, for a message.
std::string QuoteCell(llvm::StringRef cell);

// A whole number of at most kMaxBytes in magnitude, in any spelling that has
// one meaning in every locale.
llvm::Expected<int64_t> ParseInteger(llvm::StringRef cell);

llvm::Expected<std::string> ParseId(llvm::StringRef cell);
void WriteId(llvm::StringRef id, llvm::raw_ostream& out);

// The gaps of `buffer`, whose lifetime and size are set, in order of time.
llvm::Expected<std::vector<Piece>> ParseGaps(llvm::StringRef cell,
                                             const Buffer& buffer,
                                             bool inclusive_end);
void WriteGaps(const std::vector<Piece>& gaps, llvm::raw_ostream& out);

}  // namespace memplan
