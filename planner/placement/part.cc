#include "planner/placement/part.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace memplan {
namespace {

// Neighbouring parts merge up to this size, since each part has its overhead.
constexpr size_t kSmallPart = 32;

// The times of the births that a death follows.
std::vector<int64_t> SectionTimes(std::span<const Buffer> buffers) {
  std::vector<int64_t> births;
  std::vector<int64_t> deaths;
  for (const Buffer& buffer : buffers) {
    ForEachPiece(buffer, [&](const Piece& piece) {
      births.push_back(piece.live.begin);
      deaths.push_back(piece.live.end);
    });
  }
  if (!std::ranges::is_sorted(births)) std::ranges::sort(births);
  std::ranges::sort(deaths);
  std::vector<int64_t> times;
  size_t born = 0;
  for (const int64_t death : deaths) {
    const size_t before = born;
    while (born < births.size() && births[born] < death) ++born;
    if (born > before) times.push_back(births[born - 1]);
  }
  return times;
}

// The first section at or after `time`, which is seldom far beyond `from`.
int64_t SectionAt(std::span<const int64_t> times, int64_t from, int64_t time) {
  int64_t to = from;
  for (int64_t step = 1; to < std::ssize(times) && times[to] < time;
       step *= 2) {
    from = to;
    to = std::min<int64_t>(to + step, std::ssize(times));
  }
  return std::lower_bound(times.begin() + from, times.begin() + to, time) -
         times.begin();
}

std::vector<int64_t> Loads(std::span<const Buffer> buffers, int64_t sections) {
  std::vector<int64_t> load(sections + 1);
  for (const Buffer& buffer : buffers) {
    ForEachPiece(buffer, [&](const Piece& piece) {
      load[piece.live.begin] += piece.high - piece.low;
      load[piece.live.end] -= piece.high - piece.low;
    });
  }
  load.pop_back();
  std::partial_sum(load.begin(), load.end(), load.begin());
  return load;
}

Part MakePart(const Problem& whole, std::span<const uint32_t> members) {
  Part part;
  std::vector<Buffer>& buffers = part.problem.buffers;
  buffers.reserve(members.size());
  for (const uint32_t member : members) {
    const Buffer& from = whole.buffers[member];
    buffers.push_back({{},
                       from.live,
                       from.size_bytes,
                       from.alignment,
                       from.pinned_offset,
                       from.hint,
                       from.gaps});
    part.ids.push_back(BufferId{member});
    part.plain &= !from.pinned_offset && from.gaps.empty();
    part.hinted |= from.hint.has_value();
  }
  const std::vector<int64_t> times = SectionTimes(buffers);
  int64_t from = 0;
  const auto renumber = [&](Lifetime& live) {
    live = {SectionAt(times, from, live.begin),
            SectionAt(times, from, live.end)};
  };
  for (Buffer& buffer : buffers) {
    renumber(buffer.live);
    from = buffer.live.begin;
    for (Piece& gap : buffer.gaps) renumber(gap.live);
  }
  part.load = Loads(buffers, std::ssize(times));
  return part;
}

// The buffers that need room, by birth.
std::vector<uint32_t> BirthOrder(std::span<const Buffer> buffers) {
  std::vector<std::pair<int64_t, uint32_t>> births;
  for (uint32_t i = 0; i < buffers.size(); ++i) {
    if (NeededBytes(buffers[i]) > 0) {
      births.emplace_back(buffers[i].live.begin, i);
    }
  }
  if (!std::ranges::is_sorted(births)) std::ranges::sort(births);
  std::vector<uint32_t> order;
  order.reserve(births.size());
  for (const auto& [time, id] : births) order.push_back(id);
  return order;
}

// Where in `order` each part begins, and then the end of `order`.
std::vector<size_t> PartStarts(const Problem& problem,
                               std::span<const uint32_t> order) {
  const std::vector<int64_t> reaches = Reaches(problem);
  std::vector<size_t> starts = {0};
  int64_t reach = INT64_MIN;
  for (size_t end = 1; end <= order.size(); ++end) {
    reach = std::max(reach, reaches[order[end - 1]]);
    if (end < order.size() && problem.buffers[order[end]].live.begin < reach) {
      continue;
    }
    if (starts.size() > 1 && end - starts[starts.size() - 2] <= kSmallPart) {
      starts.pop_back();
    }
    starts.push_back(end);
  }
  return starts;
}

}  // namespace

std::vector<int64_t> Reaches(const Problem& problem) {
  std::vector<int64_t> reaches;
  reaches.reserve(problem.buffers.size());
  for (const Buffer& buffer : problem.buffers) {
    reaches.push_back(buffer.live.end);
  }
  for (const auto& [first, second] : problem.conflicts) {
    const auto a = static_cast<uint32_t>(first);
    const auto b = static_cast<uint32_t>(second);
    reaches[a] = std::max(reaches[a], problem.buffers[b].live.end);
    reaches[b] = std::max(reaches[b], problem.buffers[a].live.end);
  }
  return reaches;
}

std::vector<Part> SplitIntoParts(const Problem& problem) {
  const std::vector<uint32_t> order = BirthOrder(problem.buffers);
  const std::vector<size_t> starts = PartStarts(problem, order);
  std::vector<Part> parts;
  for (size_t i = 0; i + 1 < starts.size(); ++i) {
    parts.push_back(MakePart(
        problem,
        std::span(order).subspan(starts[i], starts[i + 1] - starts[i])));
  }
  if (problem.conflicts.empty()) return parts;

  struct Home {
    Part* part = nullptr;
    BufferId id{};
  };
  std::vector<Home> homes(problem.buffers.size());
  for (Part& part : parts) {
    for (uint32_t i = 0; i < part.ids.size(); ++i) {
      homes[static_cast<uint32_t>(part.ids[i])] = {&part, BufferId{i}};
    }
  }
  for (const auto& [first, second] : problem.conflicts) {
    const Home& a = homes[static_cast<uint32_t>(first)];
    const Home& b = homes[static_cast<uint32_t>(second)];
    if (a.part == nullptr || b.part == nullptr || first == second) continue;
    a.part->problem.conflicts.push_back({a.id, b.id});
    a.part->plain = false;
  }
  return parts;
}

Part Excerpt(const Part& part, std::span<const uint32_t> members,
             Lifetime sections) {
  Part excerpt;
  excerpt.problem.buffers.reserve(members.size());
  for (const uint32_t member : members) {
    Lifetime& live =
        excerpt.problem.buffers.emplace_back(part.problem.buffers[member]).live;
    live = {live.begin - sections.begin, live.end - sections.begin};
    excerpt.ids.push_back(part.ids[member]);
  }
  excerpt.load = Loads(excerpt.problem.buffers, sections.end - sections.begin);
  return excerpt;
}

}  // namespace memplan
