#include "planner/placement/pools/first_fit.h"

#include <algorithm>
#include <utility>

#include "planner/placement/occupancy.h"

namespace memplan {
namespace {

// More than any problem's sizes, alignments and pins add up to.
constexpr int64_t kUnlimited = int64_t{1} << 61;

// Offsets are aligned within their arena, which Occupancy knows nothing of.
Problem Unaligned(Problem problem) {
  for (Buffer& buffer : problem.buffers) buffer.alignment = 1;
  return problem;
}

// The arenas lie end to end, a cap apart, in one range of addresses. One query
// then passes over any number of full arenas.
class Fitter {
 public:
  Fitter(const Problem& problem, Ids sorted, const Room& room)
      : problem_(problem),
        ids_(std::move(sorted)),
        part_(Unaligned(Subproblem(problem, ids_))),
        occupancy_(part_.buffers),
        rivals_(ConflictLists(part_)),
        avoid_(rivals_.size()),
        capped_(room.cap_bytes.has_value()),
        stride_(room.cap_bytes.value_or(kUnlimited)),
        spare_bytes_(room.capacity_bytes.value_or(kUnlimited)) {}

  void Put(uint32_t id, size_t index, int64_t offset) {
    if (arenas_.size() <= index) arenas_.resize(index + 1);
    Arena& arena = arenas_[index];
    spare_bytes_ += arena.size_bytes;
    arena.Add(problem_, id, offset);
    spare_bytes_ -= arena.size_bytes;

    const size_t local = Local(id);
    const Buffer& buffer = part_.buffers[local];
    if (NeededBytes(buffer) == 0) return;
    const int64_t address = static_cast<int64_t>(index) * stride_ + offset;
    occupancy_.Insert(buffer, address);
    if (rivals_.empty()) return;
    for (const uint32_t rival : rivals_[local]) {
      avoid_[rival].push_back({address, address + buffer.size_bytes});
    }
  }

  void Offer(uint32_t id, ArenaChoice choice) {
    const Buffer& buffer = problem_.buffers[id];
    if (buffer.pinned_offset || NeededBytes(buffer) == 0) {
      Put(id, 0, buffer.pinned_offset.value_or(0));
    } else if (const std::optional<Spot> spot = Choose(id, choice)) {
      Put(id, spot->arena, spot->offset);
    }
  }

  int64_t work() const { return occupancy_.work(); }

  Arenas Take() && { return std::move(arenas_); }

 private:
  struct Spot {
    size_t arena = 0;
    int64_t offset = 0;
  };

  size_t Local(uint32_t id) const {
    return std::ranges::lower_bound(ids_, id) - ids_.begin();
  }

  // The lowest spot in arena `first` or a later one, which may be new.
  Spot Find(uint32_t id, size_t first) {
    const size_t local = Local(id);
    const Buffer& buffer = problem_.buffers[id];
    std::span<const Range> avoid;
    if (!avoid_.empty()) {
      std::ranges::sort(avoid_[local], {}, &Range::low);
      avoid = avoid_[local];
    }
    for (int64_t from = static_cast<int64_t>(first) * stride_;;) {
      const int64_t address =
          occupancy_.LowestFit(part_.buffers[local], from, avoid);
      const int64_t base = address - address % stride_;
      const int64_t offset = AlignUp(address - base, buffer.alignment);
      if (offset + buffer.size_bytes > stride_) {
        from = base + stride_;
      } else if (base + offset != address) {
        from = base + offset;
      } else {
        return {static_cast<size_t>(base / stride_), offset};
      }
    }
  }

  std::optional<Spot> Choose(uint32_t id, ArenaChoice choice) {
    const int64_t size_bytes = problem_.buffers[id].size_bytes;
    if (size_bytes > stride_) return std::nullopt;
    std::optional<Spot> best;
    int64_t allowed_bytes = spare_bytes_;
    for (size_t first = 0; allowed_bytes >= 0;) {
      const Spot spot = Find(id, first);
      const bool is_new = spot.arena >= arenas_.size();
      if (is_new && best) break;
      const int64_t top = is_new ? 0 : arenas_[spot.arena].size_bytes;
      const int64_t growth =
          std::max<int64_t>(spot.offset + size_bytes - top, 0);
      if (growth <= allowed_bytes) {
        best = spot;
        allowed_bytes = choice == ArenaChoice::kFirst ? -1 : growth - 1;
      }
      if (is_new || !capped_) break;
      first = spot.arena + 1;
    }
    return best;
  }

  const Problem& problem_;
  Ids ids_;
  Problem part_;
  Occupancy occupancy_;
  // By index into `ids_`; empty without conflicts.
  std::vector<Ids> rivals_;
  std::vector<std::vector<Range>> avoid_;
  bool capped_;
  int64_t stride_;
  int64_t spare_bytes_;
  Arenas arenas_ = Arenas(1);
};

}  // namespace

Arenas FirstFit(Packer& packer, Arenas start, const Ids& order,
                const Room& room, ArenaChoice choice) {
  if (packer.overdue()) return start;
  Ids all = Joined(IdsOf(start), order);
  std::ranges::sort(all);
  Fitter fitter(packer.problem(), std::move(all), room);
  for (size_t index = 0; index < start.size(); ++index) {
    const Arena arena = std::move(start[index]);
    for (size_t i = 0; i < arena.ids.size(); ++i) {
      fitter.Put(arena.ids[i], index, arena.offsets[i]);
    }
  }
  for (const uint32_t id : order) {
    const int64_t before = fitter.work();
    fitter.Offer(id, choice);
    if (!packer.GoesOn(fitter.work() - before)) break;
  }
  return std::move(fitter).Take();
}

}  // namespace memplan
