#include "planner/placement/part.h"

#include <algorithm>
#include <numeric>
#include <queue>
#include <utility>

#include "planner/placement/priority.h"
#include "planner/placement/skyline.h"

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
    buffers.push_back(Unnamed(from));
    part.ids.push_back(member);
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

// Some buffers of a plain part, in order, which lie within these sections.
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

// Cuts are about this far apart, so that few buffers cross one.
constexpr int64_t kSectionsPerCut = 1024;
constexpr int64_t kLifetimesPerCut = 16;
constexpr int kAttempts = 4;

// The first section of each stretch, and then the part's end.
using Cuts = std::vector<int64_t>;

Cuts QuietSections(const Part& part) {
  int64_t lengths = 0;
  for (const Buffer& buffer : part.problem.buffers) {
    lengths += buffer.live.end - buffer.live.begin;
  }
  const int64_t spacing = std::max(
      kSectionsPerCut, kLifetimesPerCut * (lengths / std::ssize(part.ids)));
  Cuts cuts = {0};
  while (cuts.back() + 2 * spacing <= part.sections()) {
    const auto from = part.load.begin() + cuts.back() + spacing / 2;
    cuts.push_back(std::min_element(from, from + spacing) - part.load.begin());
  }
  cuts.push_back(part.sections());
  return cuts;
}

// The top of the highest buffer in each section.
std::vector<int64_t> Outline(const Part& part,
                             std::span<const int64_t> offsets) {
  std::vector<int64_t> outline(part.sections());
  std::priority_queue<std::pair<int64_t, int64_t>> tops_and_ends;
  size_t next = 0;
  for (int64_t s = 0; s < part.sections(); ++s) {
    for (; next < offsets.size(); ++next) {
      const Buffer& buffer = part.problem.buffers[next];
      if (buffer.live.begin > s) break;
      tops_and_ends.emplace(offsets[next] + buffer.size_bytes, buffer.live.end);
    }
    while (!tops_and_ends.empty() && tops_and_ends.top().second <= s) {
      tops_and_ends.pop();
    }
    if (!tops_and_ends.empty()) outline[s] = tops_and_ends.top().first;
  }
  return outline;
}

// A part's buffers, divided by cuts.
struct Division {
  Division(const Part& part, const Cuts& cuts) : within(cuts.size() - 1) {
    std::vector<uint32_t> across;
    size_t stretch = 0;
    for (uint32_t i = 0; i < part.ids.size(); ++i) {
      const Lifetime live = part.problem.buffers[i].live;
      while (cuts[stretch + 1] <= live.begin) ++stretch;
      (live.end > cuts[stretch + 1] ? across : within[stretch]).push_back(i);
    }
    crossing = Excerpt(part, across, {0, part.sections()});
    int64_t work = 0;
    offsets = Skyline(crossing).Fill(Traits(crossing).Priorities({}), work);
    ground = Outline(crossing, offsets);
  }

  std::vector<std::vector<uint32_t>> within;
  Part crossing;
  std::vector<int64_t> offsets;
  std::vector<int64_t> ground;
};

// Without the cuts that are nearest to a section which has become too high.
Cuts HarmlessCuts(const Part& part, const Cuts& cuts, const Division& division,
                  int64_t peak_bytes) {
  std::vector<bool> harmful(cuts.size());
  for (size_t i = 0; i + 1 < cuts.size(); ++i) {
    for (int64_t s = cuts[i]; s < cuts[i + 1]; ++s) {
      const int64_t above = part.load[s] - division.crossing.load[s];
      if (division.ground[s] + above <= peak_bytes) continue;
      const bool later =
          i == 0 || (i + 2 < cuts.size() && cuts[i + 1] - s < s - cuts[i]);
      harmful[i + later] = true;
    }
  }
  Cuts kept;
  for (size_t i = 0; i < cuts.size(); ++i) {
    if (!harmful[i]) kept.push_back(cuts[i]);
  }
  return kept;
}

}  // namespace

std::vector<int64_t> Reaches(const Problem& problem) {
  std::vector<int64_t> reaches;
  reaches.reserve(problem.buffers.size());
  for (const Buffer& buffer : problem.buffers) {
    reaches.push_back(buffer.live.end);
  }
  for (const auto& [a, b] : problem.conflicts) {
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
      homes[part.ids[i]] = {&part, i};
    }
  }
  for (const auto& [first, second] : problem.conflicts) {
    const Home& a = homes[first];
    const Home& b = homes[second];
    if (a.part == nullptr || b.part == nullptr || first == second) continue;
    a.part->problem.conflicts.push_back({a.id, b.id});
    a.part->plain = false;
  }
  return parts;
}

std::vector<Part> CutPart(const Part& part, int64_t peak_bytes,
                          std::span<int64_t> offsets) {
  Cuts cuts = QuietSections(part);
  for (int attempt = 0; attempt < kAttempts && cuts.size() > 2; ++attempt) {
    const Division division(part, cuts);
    if (Cuts kept = HarmlessCuts(part, cuts, division, peak_bytes);
        kept != cuts) {
      cuts = std::move(kept);
      continue;
    }
    for (size_t i = 0; i < division.offsets.size(); ++i) {
      offsets[division.crossing.ids[i]] = division.offsets[i];
    }
    std::vector<Part> parts;
    for (size_t i = 0; i + 1 < cuts.size(); ++i) {
      if (division.within[i].empty()) continue;
      parts.push_back(
          Excerpt(part, division.within[i], {cuts[i], cuts[i + 1]}));
      parts.back().ground.assign(division.ground.begin() + cuts[i],
                                 division.ground.begin() + cuts[i + 1]);
    }
    return parts;
  }
  return {};
}

}  // namespace memplan
