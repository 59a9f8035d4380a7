// The input of placement: buffers with sizes, lifetimes and conflicts.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace memplan {

// An index into a problem's buffers.
using BufferId = uint32_t;

// Steps [begin, end). An operator's inputs and outputs all cover its step.
struct Lifetime {
  int64_t begin = 0;
  int64_t end = 0;

  bool empty() const { return begin >= end; }
  bool Overlaps(Lifetime other) const {
    return std::max(begin, other.begin) < std::min(end, other.end);
  }
  bool operator==(const Lifetime&) const = default;
};

// Bytes [low, high) of a buffer, over some steps.
struct Piece {
  Lifetime live;
  int64_t low = 0;
  int64_t high = 0;

  bool operator==(const Piece&) const = default;
};

struct Buffer {
  std::string name;
  Lifetime live;
  int64_t size_bytes = 0;
  // Of the offset. Any positive number.
  int64_t alignment = 1;
  std::optional<int64_t> pinned_offset;
  // An offset worth trying first.
  std::optional<int64_t> hint;
  // Over each gap only its bytes are live, often none. In order of time,
  // disjoint, and within `live` and the size.
  std::vector<Piece> gaps;

  bool operator==(const Buffer&) const = default;
};

// Two buffers that may not share bytes although their lifetimes are disjoint,
// because no event orders their streams. Void if either needs no room.
struct Conflict {
  BufferId first{};
  BufferId second{};
};

// Sizes, alignments and pinned offsets must add up to at most 2^60.
struct Problem {
  std::vector<Buffer> buffers;
  std::vector<Conflict> conflicts;
};

// A copy that allocates nothing for its name.
inline Buffer Unnamed(const Buffer& x) {
  return {{},     x.live, x.size_bytes, x.alignment, x.pinned_offset,
          x.hint, x.gaps};
}

// Calls `visit` with each non-empty piece that a buffer occupies, in order.
template <typename Visit>
void ForEachPiece(const Buffer& buffer, Visit visit) {
  const auto offer = [&](const Piece& piece) {
    if (!piece.live.empty() && piece.low < piece.high) visit(piece);
  };
  int64_t from = buffer.live.begin;
  for (const Piece& gap : buffer.gaps) {
    offer({{from, gap.live.begin}, 0, buffer.size_bytes});
    offer(gap);
    from = gap.live.end;
  }
  offer({{from, buffer.live.end}, 0, buffer.size_bytes});
}

inline int64_t AlignUp(int64_t offset, int64_t alignment) {
  // Division is slow, and alignments are seldom anything but powers of two.
  if ((alignment & (alignment - 1)) == 0) {
    return (offset + alignment - 1) & -alignment;
  }
  return (offset + alignment - 1) / alignment * alignment;
}

// The size, or 0 for a buffer that is never live: it needs no room.
inline int64_t NeededBytes(const Buffer& buffer) {
  int64_t bytes = 0;
  ForEachPiece(buffer, [&](const Piece&) { bytes = buffer.size_bytes; });
  return bytes;
}

// For each buffer, those that it has a conflict with. Empty if none has any.
std::vector<std::vector<uint32_t>> ConflictLists(const Problem& problem);

// The most bytes that are live at once: no placement is smaller.
int64_t LivePeak(const Problem& problem);

// What a complete search knows so far about a capacity.
enum class Answer : uint8_t { kOpen, kFits, kImpossible };

}  // namespace memplan
