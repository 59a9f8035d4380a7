#include "planner/placement/contacts.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace memplan {
namespace {

// The clearance that each of two buffers needs when it is the lower one; zero
// if they never meet.
std::pair<int64_t, int64_t> Clearances(std::span<const Piece> first,
                                       std::span<const Piece> second) {
  std::pair<int64_t, int64_t> bytes;
  while (!first.empty() && !second.empty()) {
    if (first[0].live.Overlaps(second[0].live)) {
      bytes = {std::max(bytes.first, first[0].high),
               std::max(bytes.second, second[0].high)};
    }
    auto& earlier = first[0].live.end < second[0].live.end ? first : second;
    earlier = earlier.subspan(1);
  }
  return bytes;
}

void AddToSections(uint32_t id, std::span<const Piece> pieces, int64_t grain,
                   Contacts& contacts) {
  Contacts::Item& item = contacts.items[id];
  for (const Piece& piece : pieces) {
    contacts.complete &= piece.low == 0;
    const int64_t bytes = AlignUp(piece.high, grain);
    item.footprints.push_back({piece.live, bytes});
    for (int64_t s = piece.live.begin; s < piece.live.end; ++s) {
      Contacts::Section& section = contacts.sections[s];
      if (item.pinned) {
        section.pins.push_back({item.lowest, item.lowest + piece.high});
        continue;
      }
      section.members.push_back(id);
      section.bytes += bytes;
      section.padding = std::max(section.padding, bytes - piece.high);
    }
  }
}

void AddContact(uint32_t a, uint32_t b, std::pair<int64_t, int64_t> clearances,
                Contacts& contacts) {
  Contacts::Item& item = contacts.items[a];
  const Contacts::Item& other = contacts.items[b];
  const auto [own, others] = clearances;
  if (item.pinned) return;
  if (other.pinned) {
    item.forbidden.push_back({other.lowest - own + 1, other.lowest + others});
  } else {
    item.above.push_back({b, false, own});
    item.below.push_back({b, false, others});
  }
}

// `simple` buffers are rectangles that only their lifetimes constrain.
void MarkEnclosed(const std::vector<bool>& simple, Contacts& contacts) {
  const auto encloses = [&](uint32_t outer, uint32_t inner) {
    const Contacts::Item& a = contacts.items[outer];
    const Contacts::Item& b = contacts.items[inner];
    return a.live.begin <= b.live.begin && b.live.end <= a.live.end &&
           simple[outer] && simple[inner] && a.forbidden.empty() &&
           a.size_bytes % b.alignment == 0;
  };
  for (uint32_t id = 0; id < contacts.items.size(); ++id) {
    Contacts::Item& item = contacts.items[id];
    for (auto& other : item.above) other.encloses_us = encloses(other.id, id);
    item.supports = std::stable_partition(item.below.begin(), item.below.end(),
                                          [&](const auto& other) {
                                            return !encloses(id, other.id);
                                          }) -
                    item.below.begin();
  }
}

}  // namespace

int64_t Contacts::Item::Fit(int64_t from) const {
  int64_t offset = AlignUp(from, alignment);
  for (const auto& [low, high] : forbidden) {
    if (low > offset) break;
    if (high > offset) offset = AlignUp(high, alignment);
  }
  return offset;
}

Contacts::Contacts(const Part& part) : sections(part.sections()) {
  const std::vector<Buffer>& buffers = part.problem.buffers;
  const size_t count = buffers.size();
  const std::vector<int64_t> reaches = Reaches(part.problem);
  std::vector<std::vector<Piece>> pieces(count);
  std::vector<bool> simple(count);
  int64_t grain = 0;
  for (const Buffer& buffer : buffers)
    grain = std::gcd(grain, buffer.alignment);
  for (uint32_t id = 0; id < count; ++id) {
    const Buffer& buffer = buffers[id];
    items.push_back({buffer.live, reaches[id], buffer.size_bytes,
                     buffer.alignment, buffer.pinned_offset.has_value(),
                     buffer.gaps.empty(), buffer.pinned_offset.value_or(0)});
    ForEachPiece(buffer, [&](const Piece& p) { pieces[id].push_back(p); });
    AddToSections(id, pieces[id], grain, *this);
    simple[id] = buffer.gaps.empty();
  }
  std::vector<bool> rivals(count * count);
  for (const auto& [a, b] : part.problem.conflicts) {
    rivals[std::min(a, b) * count + std::max(a, b)] = true;
    simple[a] = simple[b] = false;
  }
  for (uint32_t a = 0; a < count; ++a) {
    for (uint32_t b = a + 1; b < count && items[b].live.begin < reaches[a];
         ++b) {
      const auto [first, second] =
          rivals[a * count + b]
              ? std::pair(items[a].size_bytes, items[b].size_bytes)
              : Clearances(pieces[a], pieces[b]);
      if (first == 0) continue;
      AddContact(a, b, {first, second}, *this);
      AddContact(b, a, {second, first}, *this);
    }
  }
  for (Item& item : items) {
    if (item.pinned) continue;
    std::ranges::sort(item.forbidden, {}, &Range::low);
    item.lowest =
        item.Fit(part.ground.empty()
                     ? 0
                     : *std::max_element(part.ground.begin() + item.live.begin,
                                         part.ground.begin() + item.live.end));
  }
  MarkEnclosed(simple, *this);
}

}  // namespace memplan
