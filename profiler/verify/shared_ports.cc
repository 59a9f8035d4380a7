#include <algorithm>
#include <map>
#include <set>
#include <string_view>
#include <tuple>

#include "profiler/verify/checks.h"
#include "runtime/session/names.h"

namespace memplan {
namespace {

// One program's port.
struct PortHolder {
  uint32_t program = 0;
  DType dtype = DType::kF32;
  std::span<const int64_t> whole;
  std::span<const fb::Split> splits;
};

// A split, whichever variable it is by.
struct PortCut {
  fb::SplitKind kind = fb::SplitKind::kBlock;
  uint8_t axis = 0;
  int64_t width = 0;
  int64_t begin = 0;
  int64_t count = 0;

  auto operator<=>(const PortCut&) const = default;
};

// For each of a port's cuts, the value that a rank gives it.
using CutValues = std::vector<int64_t>;

// An axis of a part, and the ascending runs of its indices that are no padding.
struct PaddedAxis {
  int64_t extent = 0;
  std::vector<std::pair<int64_t, int64_t>> real;

  int64_t CountReal() const {
    int64_t count = 0;
    for (const auto& [low, high] : real) count += high - low;
    return count;
  }
};

// Padding between the first and the last real element is taken to be real.
PaddedAxis FlattenAxes(std::span<const PaddedAxis> axes, int64_t begin) {
  int64_t first = 0;
  int64_t last = 0;
  for (const PaddedAxis& axis : axes) {
    first = first * axis.extent + axis.real.front().first;
    last = last * axis.extent + axis.real.back().second - 1;
  }
  return {begin + last + 1, {{begin + first, begin + last + 1}}};
}

PaddedAxis CutAxis(const PaddedAxis& axis, const PortCut& cut, int64_t value) {
  PaddedAxis part;
  const auto take = [&](int64_t chunk) {
    const int64_t from = chunk * cut.width;
    for (const auto& [begin, end] : axis.real) {
      const int64_t low = std::max<int64_t>(begin - from, 0);
      const int64_t high = std::min(end - from, cut.width);
      if (low < high) {
        part.real.emplace_back(part.extent + low, part.extent + high);
      }
    }
    part.extent += cut.width;
  };
  take(value);
  if (cut.kind == fb::SplitKind::kZigZag) take(2 * cut.count - 1 - value);
  return part;
}

// What the parts leave out, from cut `level` on; empty if nothing. They are
// sorted, and agree in the earlier cuts. Different values of a cut take
// different indices, so it is enough to count those.
std::string FindGap(std::vector<PaddedAxis> axes, std::span<const PortCut> cuts,
                    std::span<const CutValues> parts, size_t level) {
  const bool only_padding = std::ranges::any_of(
      axes, [](const PaddedAxis& axis) { return axis.CountReal() == 0; });
  if (only_padding || level == cuts.size()) return "";
  const PortCut& cut = cuts[level];
  const bool flat = cut.kind == fb::SplitKind::kFlat;
  if (flat) axes = {FlattenAxes(axes, cut.begin)};
  const PaddedAxis uncut = axes[cut.axis];
  int64_t held = 0;
  while (!parts.empty()) {
    const int64_t value = parts[0][level];
    size_t same = 1;
    while (same < parts.size() && parts[same][level] == value) ++same;
    axes[cut.axis] = CutAxis(uncut, cut, value);
    held += axes[cut.axis].CountReal();
    if (level + 1 < cuts.size()) {
      std::string gap = FindGap(axes, cuts, parts.first(same), level + 1);
      if (!gap.empty()) return gap;
    }
    parts = parts.subspan(same);
  }
  if (held == uncut.CountReal()) return "";
  return Format(
      "the ranks hold {0} of {1} {2}", held, uncut.CountReal(),
      flat ? "elements" : Format("indices along axis {0}", +cut.axis));
}

class PortMatcher {
 public:
  PortMatcher(const Plan& plan, const RanksByProgram& ranks_by_program,
              Findings& findings)
      : plan_(plan), ranks_by_program_(ranks_by_program), findings_(findings) {}

  void Run() {
    for (uint32_t i = 0; i < plan_.program_count(); ++i) {
      if (ranks_by_program_[i].empty()) continue;
      for (const fb::EntryPoint* entry :
           *plan_.program(i).table->entry_points()) {
        AddPorts(i, *entry, /*outputs=*/false);
        AddPorts(i, *entry, /*outputs=*/true);
      }
    }
    const auto* axes = plan_.root().axes();
    const bool laid_out = axes != nullptr && axes->size() > 0;
    for (const auto& [key, holders] : ports_) {
      if (!laid_out && std::ranges::all_of(holders, [](const PortHolder& x) {
            return x.splits.empty();
          })) {
        continue;
      }
      const auto& [entry, output, name] = key;
      findings_.set_prefix(Format("entry point '{0}': {1} '{2}' ",
                                  Printable(entry), output ? "output" : "input",
                                  Printable(name)));
      if (Agree(holders) && output) CheckCovered(holders);
    }
  }

 private:
  void AddPorts(uint32_t index, const fb::EntryPoint& entry, bool outputs) {
    const Program program = plan_.program(index);
    const auto ports = AsSpan(outputs ? entry.outputs() : entry.inputs());
    const auto* shardings =
        outputs ? entry.output_shardings() : entry.input_shardings();
    for (uint32_t i = 0; i < ports.size(); ++i) {
      const OperandLayout layout = program.LayoutOf(ports[i].operand());
      if (!layout.present()) continue;
      PortHolder holder{index, layout.dtype, layout.shape};
      if (shardings != nullptr) {
        holder.splits = AsSpan(shardings->Get(i)->splits());
      }
      if (!holder.splits.empty()) {
        holder.whole = AsSpan(shardings->Get(i)->shape());
      }
      ports_[{entry.name()->string_view(), outputs,
              plan_.string(ports[i].name())}]
          .push_back(holder);
    }
  }

  bool Agree(std::span<const PortHolder> holders) {
    const auto describe = [&](const PortHolder& holder) {
      return Format("{0} {1} on rank {2}", DTypeName(holder.dtype),
                    FormatShape(holder.whole),
                    ranks_by_program_[holder.program][0].rank);
    };
    const auto other = std::ranges::find_if(holders, [&](const PortHolder& x) {
      return x.dtype != holders[0].dtype ||
             !std::ranges::equal(x.whole, holders[0].whole);
    });
    if (other == holders.end()) return true;
    findings_.Add("is {0}, but {1}", describe(holders[0]), describe(*other));
    return false;
  }

  // Sorted and distinct. A program's many ports are cut by a few variables.
  const std::vector<CutValues>& PartsHeld(const PortHolder& holder) {
    std::vector<uint32_t> variables;
    variables.reserve(holder.splits.size());
    for (const fb::Split& split : holder.splits) {
      variables.push_back(split.variable());
    }
    const auto [known, is_new] =
        parts_.try_emplace({holder.program, variables});
    if (!is_new) return known->second;
    std::set<CutValues> parts;
    for (const RankContext& rank : ranks_by_program_[holder.program]) {
      CutValues values;
      for (const uint32_t variable : variables) {
        values.push_back(rank.values[variable]);
      }
      parts.insert(std::move(values));
    }
    known->second.assign(parts.begin(), parts.end());
    return known->second;
  }

  // The ranks that cut it in some one way must cover it between them.
  void CheckCovered(std::span<const PortHolder> holders) {
    std::map<std::vector<PortCut>, std::vector<CutValues>> ways;
    for (const PortHolder& holder : holders) {
      const auto variables = plan_.program(holder.program).variables;
      std::vector<PortCut> cuts;
      cuts.reserve(holder.splits.size());
      for (const fb::Split& split : holder.splits) {
        cuts.push_back({split.kind(), split.axis(), split.width(),
                        split.begin(), variables[split.variable()].count()});
      }
      std::vector<CutValues>& parts = ways[cuts];
      const std::vector<CutValues>& added = PartsHeld(holder);
      const auto middle = parts.insert(parts.end(), added.begin(), added.end());
      std::inplace_merge(parts.begin(), middle, parts.end());
    }
    std::vector<PaddedAxis> axes;
    for (const int64_t extent : holders[0].whole) {
      axes.push_back({extent, {{0, extent}}});
    }
    std::string gap;
    for (const auto& [cuts, parts] : ways) {
      gap = FindGap(axes, cuts, parts, 0);
      if (gap.empty()) return;
    }
    findings_.Add("of shape {0} is not covered by its parts: {1}",
                  FormatShape(holders[0].whole), gap);
  }

  const Plan& plan_;
  const RanksByProgram& ranks_by_program_;
  Findings& findings_;
  // By entry point, whether it is an output, and name.
  std::map<std::tuple<std::string_view, bool, std::string_view>,
           std::vector<PortHolder>>
      ports_;
  // By program and variables.
  std::map<std::pair<uint32_t, std::vector<uint32_t>>, std::vector<CutValues>>
      parts_;
};

}  // namespace

void CheckSharedPorts(const Plan& plan, const RanksByProgram& ranks_by_program,
                      Findings& findings) {
  PortMatcher(plan, ranks_by_program, findings).Run();
}

}  // namespace memplan
