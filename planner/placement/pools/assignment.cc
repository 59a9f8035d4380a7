#include "planner/placement/pools/assignment.h"

#include <cmath>
#include <utility>

#include "planner/placement/pools/arena.h"

namespace memplan {
namespace {

// Sums, over a lifetime, the part of the demand that the pool must turn away.
// Room costs nothing at the times when there is enough for all.
class Scarcity {
 public:
  Scarcity(const Load& demand, int64_t capacity_bytes) : demand_(demand) {
    for (int64_t i = 0; i < demand.section_count(); ++i) {
      const int64_t bytes = demand.PeakOver({i, i + 1});
      const double refused = bytes <= capacity_bytes
                                 ? 0
                                 : static_cast<double>(bytes - capacity_bytes) /
                                       static_cast<double>(bytes);
      sums_.push_back(sums_.back() + refused);
    }
  }

  // Positive, so that it can divide.
  double Over(const Buffer& buffer) const {
    double sum = 1e-9;
    ForEachPiece(buffer, [&](const Piece& piece) {
      const auto [first, last] = demand_.SectionsOf(piece.live);
      sum += sums_[last] - sums_[first];
    });
    return sum;
  }

 private:
  const Load& demand_;
  std::vector<double> sums_ = {0};
};

std::vector<Ids> OrdersByWorth(const AssignmentProblem& assignment,
                               const Ids& free, const Scarcity& scarcity) {
  std::vector<Ids> orders;
  const auto add = [&](auto key) {
    orders.push_back(Descending(free, [&](uint32_t id) {
      const Buffer& buffer = assignment.problem.buffers[id];
      return std::pair(
          key(static_cast<double>(assignment.UsesOf(id)),
              static_cast<double>(buffer.size_bytes), scarcity.Over(buffer)),
          buffer.size_bytes);
    }));
  };
  // Worth for the room taken suits many small buffers, and worth alone a few
  // large ones. The third lies between.
  add([](double uses, double, double time) { return uses / time; });
  add([](double uses, double size, double) { return uses * size; });
  add([](double uses, double size, double time) {
    return uses * std::sqrt(std::sqrt(size)) / time;
  });
  add([](double uses, double, double) { return uses; });
  return orders;
}

// First the largest of those that are live when the slower pools overflow.
Ids OrderForRelief(const AssignmentProblem& assignment, size_t pool,
                   const Ids& free) {
  Ids rest = free;
  for (size_t slower = pool + 1; slower < assignment.rooms.size(); ++slower) {
    rest = Joined(std::move(rest), assignment.bound[slower]);
  }
  Load load(assignment.problem, rest);
  load.AddAll(rest);
  const int64_t room_bytes = *assignment.CapacityFrom(pool + 1);
  return Descending(free, [&](uint32_t id) {
    const int64_t bytes = NeededBytes(assignment.problem.buffers[id]);
    return std::pair(load.PeakWith(id) - bytes > room_bytes, bytes);
  });
}

Ids ChooseByLoad(Load load, const Ids& order, int64_t capacity_bytes) {
  Ids chosen;
  for (const uint32_t id : order) {
    if (load.PeakWith(id) > capacity_bytes) continue;
    load.Add(id);
    chosen.push_back(id);
  }
  return chosen;
}

// Without the buffers that lie beyond the capacity.
Arenas Trim(const Problem& problem, const Arenas& arenas,
            int64_t capacity_bytes) {
  Arenas kept;
  for (const Arena& arena : arenas) {
    Arena part;
    for (size_t i = 0; i < arena.ids.size(); ++i) {
      const int64_t bytes = NeededBytes(problem.buffers[arena.ids[i]]);
      if (bytes == 0 || arena.offsets[i] + bytes <= capacity_bytes) {
        part.Add(problem, arena.ids[i], arena.offsets[i]);
      }
    }
    capacity_bytes -= part.size_bytes;
    if (!part.ids.empty()) kept.push_back(std::move(part));
  }
  return kept;
}

// Branch and bound over each pool's subsets. Live peaks prune them, and only a
// subset that would win is packed.
class Enumeration {
 public:
  Enumeration(Packer& packer, const AssignmentProblem& assignment)
      : packer_(packer),
        assignment_(assignment),
        reserved_work_(packer.work_left() - packer.Share(16)) {}

  bool complete() const { return complete_; }

  // The arenas of the pools from `pool` on. `free` descends by worth.
  std::optional<PoolLayout> Solve(size_t pool, const Ids& free,
                                  Worth least_worth) {
    if (pool == assignment_.last()) {
      std::optional<Arenas> arenas = Fit(pool, free);
      if (!arenas) return std::nullopt;
      return PoolLayout{std::move(*arenas)};
    }
    const Load empty(assignment_.problem,
                     Joined(assignment_.bound[pool], free));
    Choice choice{pool, free, empty, empty, least_worth};
    choice.taken_load.AddAll(assignment_.bound[pool]);
    Visit(choice, assignment_.WorthOf(Joined(assignment_.bound[pool], free)));
    return std::move(choice.best);
  }

 private:
  // The first buffers of `free`, divided between a pool and the slower ones.
  struct Choice {
    size_t pool;
    const Ids& free;
    Load taken_load;
    Load left_load;
    Worth least_worth;
    Ids taken;
    Ids left;
    std::optional<PoolLayout> best;
  };

  std::optional<Arenas> Fit(size_t pool, const Ids& free) {
    const Room& room = assignment_.rooms[pool];
    Packed packed = packer_.Probe([&](Packer& probe) {
      return PackUnderCap(probe, Joined(assignment_.bound[pool], free), room,
                          room.capacity_bytes, probe.work_left());
    });
    if (room.Holds(packed.arenas)) return std::move(packed.arenas);
    complete_ &= packed.floor_bytes > *room.capacity_bytes;
    return std::nullopt;
  }

  // `reach` is the pool's worth if it takes every buffer still undecided.
  void Visit(Choice& choice, Worth reach) {
    const std::optional<int64_t> slower =
        assignment_.CapacityFrom(choice.pool + 1);
    if (reach < choice.least_worth ||
        choice.taken_load.peak_bytes() >
            *assignment_.rooms[choice.pool].capacity_bytes ||
        (slower && choice.left_load.peak_bytes() > *slower)) {
      return;
    }
    if (!packer_.Step(reserved_work_)) {
      complete_ = false;
      return;
    }
    const size_t decided = choice.taken.size() + choice.left.size();
    if (decided == choice.free.size()) return Try(choice, reach);
    const uint32_t id = choice.free[decided];
    const auto branch = [&](Ids& ids, Load& load, Worth rest) {
      ids.push_back(id);
      load.Add(id);
      Visit(choice, rest);
      load.Remove(id);
      ids.pop_back();
    };
    branch(choice.taken, choice.taken_load, reach);
    branch(choice.left, choice.left_load, reach - assignment_.WorthOf(id));
  }

  void Try(Choice& choice, Worth worth) {
    std::optional<Arenas> arenas = Fit(choice.pool, choice.taken);
    if (!arenas) return;
    std::optional<PoolLayout> layout = Solve(choice.pool + 1, choice.left, 0);
    if (!layout) return;
    layout->insert(layout->begin(), std::move(*arenas));
    choice.best = std::move(layout);
    choice.least_worth = worth + 1;
  }

  Packer& packer_;
  const AssignmentProblem& assignment_;
  int64_t reserved_work_;
  bool complete_ = true;
};

}  // namespace

// Chooses by live bytes alone, as if they packed perfectly; packs the choice;
// drops what sticks out; and fills the holes. Search comes so close to the live
// peak that little is dropped.
Arenas FillPool(Packer& packer, const AssignmentProblem& assignment,
                size_t pool, const Ids& free, FillAim aim) {
  const Problem& problem = assignment.problem;
  const Room& room = assignment.rooms[pool];
  const int64_t capacity_bytes = *room.capacity_bytes;
  const Ids& bound = assignment.bound[pool];
  const Ids all = Joined(bound, free);
  Load start(problem, all);
  start.AddAll(bound);

  std::vector<Ids> orders;
  if (aim == FillAim::kRelief) {
    orders.push_back(OrderForRelief(assignment, pool, free));
  } else {
    Load demand = start;
    demand.AddAll(free);
    orders = OrdersByWorth(assignment, free, Scarcity(demand, capacity_bytes));
  }
  const Ids* order = nullptr;
  Ids chosen;
  for (const Ids& candidate : orders) {
    Ids ids = ChooseByLoad(start, candidate, capacity_bytes);
    if (order == nullptr ||
        assignment.WorthOf(ids) > assignment.WorthOf(chosen)) {
      order = &candidate;
      chosen = std::move(ids);
    }
  }

  const auto pack = [&](Ids ids) {
    return PackUnderCap(packer, std::move(ids), room, capacity_bytes,
                        packer.Share(4))
        .arenas;
  };
  const auto fill_holes = [&](Arenas arenas) {
    const Ids rest = Without(*order, IdsOf(arenas));
    return FirstFit(packer, std::move(arenas), rest, room);
  };
  Arenas plain = fill_holes(pack(bound));
  // Trimming drops any buffer, however badly it was wanted.
  Arenas packed = pack(Joined(bound, chosen));
  if (aim == FillAim::kRelief && !room.Holds(packed)) return plain;
  packed = Trim(problem, packed, capacity_bytes);
  if (!Without(bound, IdsOf(packed)).empty()) return plain;
  packed = fill_holes(std::move(packed));
  return assignment.WorthOf(IdsOf(packed)) >= assignment.WorthOf(IdsOf(plain))
             ? packed
             : plain;
}

ExactAssignment AssignExactly(Packer& packer,
                              const AssignmentProblem& assignment,
                              Worth least_worth) {
  Enumeration enumeration(packer, assignment);
  std::optional<PoolLayout> best = enumeration.Solve(
      0,
      Descending(assignment.free,
                 [&](uint32_t id) { return assignment.WorthOf(id); }),
      least_worth);
  return {std::move(best), enumeration.complete()};
}

}  // namespace memplan
