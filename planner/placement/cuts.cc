#include "planner/placement/cuts.h"

#include <algorithm>
#include <numeric>
#include <queue>
#include <utility>

#include "planner/placement/priority.h"
#include "planner/placement/skyline.h"

namespace memplan {
namespace {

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
      offsets[static_cast<uint32_t>(division.crossing.ids[i])] =
          division.offsets[i];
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
