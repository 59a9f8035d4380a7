// Buffer lists: MiniMalloc's CSV. docs/buffer-lists.md has the format.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "llvm/Support/Error.h"
#include "llvm/Support/raw_ostream.h"
#include "planner/placement/problem.h"

namespace memplan {

// The buffers in file order, with sizes as written. They meet every condition
// that problem.h states. Errors name the line and column, not the file.
llvm::Expected<std::vector<Buffer>> ReadBufferList(std::string_view text);

// Writes the buffers with an `offset` column. ReadBufferList gives them back,
// pinned at those offsets and without hints, if their names are distinct and
// not blank.
void WriteBufferList(std::span<const Buffer> buffers,
                     std::span<const int64_t> offsets, llvm::raw_ostream& out);

}  // namespace memplan
