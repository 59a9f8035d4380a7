#include "planner/placement/clique.h"

#include <algorithm>
#include <utility>
#include <vector>

namespace memplan {
namespace {

constexpr int64_t kMostWork = 50'000'000;

}  // namespace

int64_t CliqueBytes(const Contacts& contacts, int64_t& work) {
  const std::vector<Contacts::Item>& items = contacts.items;
  const auto largest_first = [&](uint32_t id) {
    return std::pair(-items[id].size_bytes, id);
  };
  std::vector<uint32_t> seeds(items.size());
  for (uint32_t id = 0; id < items.size(); ++id) seeds[id] = id;
  std::ranges::sort(seeds, {}, largest_first);

  const int64_t work_limit = work + kMostWork;
  int64_t most_bytes = 0;
  // How many of the clique's members each buffer meets.
  std::vector<size_t> meets(items.size());
  for (size_t i = 0; i < seeds.size() && work < work_limit; ++i) {
    std::ranges::fill(meets, 0);
    std::vector<uint32_t> candidates = {seeds[i]};
    for (const auto& other : items[seeds[i]].above)
      candidates.push_back(other.id);
    std::ranges::sort(candidates.begin() + 1, candidates.end(), {},
                      largest_first);
    work += 20 * std::ssize(candidates) + std::ssize(meets) / 8;
    size_t members = 0;
    int64_t bytes = 0;
    for (const uint32_t id : candidates) {
      const Contacts::Item& item = items[id];
      if (meets[id] < members || !item.solid) continue;
      ++members;
      bytes += item.size_bytes;
      for (const auto& other : item.above) ++meets[other.id];
      work += std::ssize(item.above);
    }
    most_bytes = std::max(most_bytes, bytes);
  }
  return most_bytes;
}

}  // namespace memplan
