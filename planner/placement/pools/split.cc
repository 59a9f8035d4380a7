#include "planner/placement/pools/split.h"

#include <algorithm>
#include <map>
#include <utility>

#include "planner/placement/occupancy.h"
#include "planner/placement/pools/arena.h"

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

constexpr size_t kMaxToSplitExactly = 16;
// Beyond this, trying every arena for every buffer is no longer near-linear.
constexpr size_t kMaxArenasToCompare = 32;

std::pair<int64_t, size_t> Cost(const Arenas& arenas) {
  return {TotalBytes(arenas), arenas.size()};
}

// The highest key first, after the pinned buffers.
template <typename Key>
Ids OrderBy(const Problem& problem, const Ids& ids, Key key) {
  return Descending(ids, [&](uint32_t id) {
    return std::pair(problem.buffers[id].pinned_offset.has_value(), key(id));
  });
}

Ids BySize(const Problem& problem, const Ids& ids) {
  return OrderBy(problem, ids,
                 [&](uint32_t id) { return problem.buffers[id].size_bytes; });
}

// Cuts a placement into bands of addresses, which takes no search. A buffer
// that lies across a band's top starts the next, so each cut wastes up to one
// buffer's size. Pinned buffers end under the cap, and so stay where they are.
Arenas SliceAtCap(const Problem& problem, const Arena& whole,
                  int64_t cap_bytes) {
  Arenas arenas(1);
  std::multimap<int64_t, uint32_t> waiting;
  int64_t alignment = 1;
  for (size_t i = 0; i < whole.ids.size(); ++i) {
    const Buffer& buffer = problem.buffers[whole.ids[i]];
    if (NeededBytes(buffer) == 0) {
      arenas[0].Add(problem, whole.ids[i], buffer.pinned_offset.value_or(0));
    } else {
      waiting.emplace(whole.offsets[i], whole.ids[i]);
      alignment = std::max(alignment, buffer.alignment);
    }
  }
  for (int64_t base = 0;; arenas.emplace_back()) {
    for (auto at = waiting.begin();
         at != waiting.end() && at->first < base + cap_bytes;) {
      const int64_t offset = at->first - base;
      const Buffer& buffer = problem.buffers[at->second];
      if (offset % buffer.alignment == 0 &&
          offset + NeededBytes(buffer) <= cap_bytes) {
        arenas.back().Add(problem, at->second, offset);
        at = waiting.erase(at);
      } else {
        ++at;
      }
    }
    if (waiting.empty()) return arenas;
    // A base that suits every alignment, if the lowest buffer allows it.
    const auto [lowest, id] = *waiting.begin();
    const Buffer& buffer = problem.buffers[id];
    const int64_t slack = lowest % alignment;
    const bool allows = slack % buffer.alignment == 0 &&
                        slack + NeededBytes(buffer) <= cap_bytes;
    base = lowest - (allows ? slack : 0);
  }
}

// `whole` is a tight placement without the cap. Taking its buffers from the
// bottom up keeps much of its shape.
Arenas SplitGreedily(Packer& packer, const Arena& whole, int64_t cap_bytes) {
  const Problem& problem = packer.problem();
  const auto lowest = [&](uint32_t id) {
    return -whole.offsets[std::ranges::lower_bound(whole.ids, id) -
                          whole.ids.begin()];
  };
  const auto length = [&](uint32_t id) {
    const Buffer& buffer = problem.buffers[id];
    return static_cast<double>(buffer.live.end - buffer.live.begin);
  };
  const auto area = [&](uint32_t id) {
    return length(id) * static_cast<double>(problem.buffers[id].size_bytes);
  };
  Arenas best;
  for (const Ids& order :
       {OrderBy(problem, whole.ids, lowest), BySize(problem, whole.ids),
        OrderBy(problem, whole.ids, area)}) {
    for (const ArenaChoice choice :
         {ArenaChoice::kFirst, ArenaChoice::kLeastGrowth}) {
      if (choice != ArenaChoice::kFirst && best.size() > kMaxArenasToCompare) {
        continue;
      }
      Arenas arenas =
          FirstFit(packer, {}, order, {.cap_bytes = cap_bytes}, choice);
      if (packer.overdue()) arenas = SliceAtCap(problem, whole, cap_bytes);
      if (best.empty() || Cost(arenas) < Cost(best)) best = std::move(arenas);
      if (packer.overdue()) return best;
    }
  }
  return best;
}

// Branch and bound over the ways to divide the buffers. Live peaks bound a
// division, and only one that might win is packed.
class Divider {
 public:
  Divider(Packer& packer, int64_t cap_bytes, Arenas& best)
      : packer_(packer),
        order_(BySize(packer.problem(), IdsOf(best))),
        cap_bytes_(cap_bytes),
        live_peak_bytes_(LivePeak(Subproblem(packer.problem(), IdsOf(best)))),
        reserved_work_(packer.work_left() - packer.Share(32)),
        loads_(order_.size(), Load(packer.problem(), order_)),
        groups_(order_.size()),
        best_(best) {}

  // The first `placed` buffers fill `used` groups, whose peaks add up to
  // `bound_bytes`.
  void Visit(size_t placed, size_t used, int64_t bound_bytes) {
    // Two arenas are the fewest: one has been tried.
    const std::pair bound(std::max(bound_bytes, live_peak_bytes_),
                          std::max<size_t>(used, 2));
    if (bound >= Cost(best_) || !packer_.Step(reserved_work_)) return;
    if (placed == order_.size()) return Try(used);
    const uint32_t id = order_[placed];
    const bool pinned = packer_.problem().buffers[id].pinned_offset.has_value();
    for (size_t group = 0; group <= (pinned ? 0 : used); ++group) {
      Load& load = loads_[group];
      const int64_t before = load.peak_bytes();
      load.Add(id);
      groups_[group].push_back(id);
      if (load.peak_bytes() <= cap_bytes_) {
        Visit(placed + 1, std::max(used, group + 1),
              bound_bytes + load.peak_bytes() - before);
      }
      groups_[group].pop_back();
      load.Remove(id);
    }
  }

 private:
  void Try(size_t used) {
    Arenas arenas;
    for (size_t group = 0; group < used; ++group) {
      Packed packed = packer_.Probe([&](Packer& probe) {
        return probe.Pack(groups_[group], std::nullopt, std::nullopt,
                          probe.work_left());
      });
      if (packed.arenas[0].size_bytes > cap_bytes_) return;
      arenas.push_back(std::move(packed.arenas[0]));
    }
    if (Cost(arenas) < Cost(best_)) best_ = std::move(arenas);
  }

  Packer& packer_;
  Ids order_;
  int64_t cap_bytes_;
  int64_t live_peak_bytes_;
  int64_t reserved_work_;
  std::vector<Load> loads_;
  std::vector<Ids> groups_;
  Arenas& best_;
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

Packed PackUnderCap(Packer& packer, Ids ids, const Room& room,
                    std::optional<int64_t> goal_bytes, int64_t work) {
  if (!room.cap_bytes) {
    return packer.Pack(std::move(ids), goal_bytes, room.capacity_bytes, work);
  }
  const int64_t work_before = packer.work_left();
  const size_t count = ids.size();
  // A budget's long search is not for avoiding a split that may meet it.
  const int64_t whole_work =
      goal_bytes > room.cap_bytes ? std::min(work / 2, packer.Share(1)) : work;
  Packed whole =
      packer.Pack(std::move(ids), goal_bytes, room.cap_bytes, whole_work);
  if (whole.arenas[0].size_bytes <= *room.cap_bytes) return whole;

  Arenas arenas = SplitGreedily(packer, whole.arenas[0], *room.cap_bytes);
  if (count <= kMaxToSplitExactly) {
    Divider(packer, *room.cap_bytes, arenas).Visit(0, 0, 0);
  }
  if (!goal_bytes || TotalBytes(arenas) > *goal_bytes || !room.Holds(arenas)) {
    packer.Tighten(arenas, work - (work_before - packer.work_left()));
  }
  return {std::move(arenas)};
}

}  // namespace memplan
