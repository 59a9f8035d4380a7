#include "profiler/report/peak.h"

#include <algorithm>
#include <utility>

#include "profiler/verify/names.h"

namespace memplan {

Peak ExplainPeak(const Plan& plan, uint32_t rank) {
  const Program program = plan.ProgramOfRank(rank);
  const Names names(plan, program);
  const auto describe =
      [&](std::optional<int64_t> time) -> std::optional<StepInfo> {
    if (!time || *time < 0 || *time >= std::ssize(program.steps))
      return std::nullopt;
    return DescribeStep(names, static_cast<uint32_t>(*time));
  };

  Peak result;
  std::vector<Life> lives;
  for (Timeline& timeline : DeriveTimelines(plan, program)) {
    std::vector<Level> levels = LiveLevels(timeline.lives);
    const Level peak = PeakOf(levels);
    if (peak.bytes <= result.peak.bytes) continue;
    result = {std::move(levels), peak, describe(peak.time)};
    lives = std::move(timeline.lives);
  }
  for (const Life& life : lives) {
    if (life.begin > result.peak.time || life.end <= result.peak.time ||
        life.bytes.empty()) {
      continue;
    }
    const fb::Buffer& buffer = program.buffers[life.buffer];
    const fb::Pool& pool = *program.table->pools()->Get(buffer.pool());
    result.buffers.push_back(
        {names.Buffer(life.buffer), life.bytes.size(),
         Printable(pool.name()->string_view()), buffer.offset(), life.begin,
         life.end, life.from_start, life.to_end, describe(life.producer),
         describe(life.last_user)});
  }
  std::ranges::stable_sort(result.buffers, std::greater<>(),
                           &PeakBuffer::bytes);
  return result;
}

}  // namespace memplan
