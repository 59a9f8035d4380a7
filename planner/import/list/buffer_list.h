// Buffer lists: MiniMalloc's CSV. docs/formats.md has the format.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "llvm/Support/Error.h"
#include "llvm/Support/raw_ostream.h"
#include "planner/placement/problem.h"

namespace memplan {

// The `pool` column.
struct ListPools {
  // In the order in which they first appear.
  std::vector<std::string> names;
  // For each buffer, an index into `names` unless its cell is empty. Empty if
  // every cell is.
  std::vector<std::optional<uint32_t>> of_buffer;
};

// A list with the columns that only matter among several pools.
struct PooledList {
  std::vector<Buffer> buffers;
  ListPools pools;
  // One for each buffer, or empty.
  std::vector<int64_t> uses;
  // The titles of the columns that were not read.
  std::vector<std::string> ignored;
};

// The buffers in file order, with sizes as written. They meet every condition
// that problem.h states. Errors name the line and column, not the file.
// Without `with_uses`, that column is ignored like any unknown one.
llvm::Expected<PooledList> ReadPooledList(std::string_view text,
                                          bool with_uses);

// Writes the buffers with an `offset` column. ReadPooledList gives them back,
// pinned at those offsets and without hints, if their names are distinct and
// not blank. With several `arena_names`, which `arena_of` indexes, there is a
// `pool` column.
void WriteBufferList(std::span<const Buffer> buffers,
                     std::span<const int64_t> offsets, llvm::raw_ostream& out,
                     std::span<const std::string> arena_names = {},
                     std::span<const uint32_t> arena_of = {});

}  // namespace memplan
