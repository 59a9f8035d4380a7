#include "planner/placement/priority.h"

#include <algorithm>
#include <bit>

namespace memplan {
namespace {

constexpr int64_t kFullLoad = 1 << 20;

// kDoubling times the logarithm to base 2, straight between powers of two.
int32_t Log(int64_t value) {
  const int whole = std::bit_width(static_cast<uint64_t>(value)) - 1;
  const auto scaled =
      static_cast<int64_t>(__int128{value} * kDoubling >> whole);
  return static_cast<int32_t>((whole - 1) * kDoubling + scaled);
}

}  // namespace

Traits::Traits(const Part& part) {
  // Going back in time: the sections ahead that are more loaded than all
  // between here and them, the furthest first.
  std::vector<int64_t> records;
  int64_t section = part.sections();
  const auto load = [&](int64_t s) {
    return part.load[s] + (part.ground.empty() ? 0 : part.ground[s]);
  };
  int64_t peak = 1;
  for (int64_t s = 0; s < section; ++s) peak = std::max(peak, load(s));
  traits_.resize(part.ids.size());
  for (size_t i = traits_.size(); i-- > 0;) {
    const Buffer& buffer = part.problem.buffers[i];
    while (section > buffer.live.begin) {
      --section;
      while (!records.empty() && load(records.back()) <= load(section)) {
        records.pop_back();
      }
      records.push_back(section);
    }
    const int64_t fullest = *std::ranges::partition_point(
        records, [&](int64_t s) { return s >= buffer.live.end; });
    traits_[i] = {
        Log(buffer.live.end - buffer.live.begin), Log(buffer.size_bytes),
        static_cast<int32_t>(__int128{load(fullest)} * kFullLoad / peak),
        static_cast<int32_t>(buffer.live.begin)};
  }
}

std::vector<int64_t> Traits::Priorities(PriorityWeights weights) const {
  std::vector<int64_t> priorities;
  priorities.reserve(traits_.size());
  for (const Trait& trait : traits_) {
    priorities.push_back(trait.log_length +
                         trait.log_size * weights.size / kDoubling +
                         trait.load * weights.load / kFullLoad -
                         trait.birth * weights.earliness);
  }
  return priorities;
}

}  // namespace memplan
