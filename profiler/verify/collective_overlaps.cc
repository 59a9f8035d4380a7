#include <map>
#include <set>

#include "profiler/verify/checks.h"

namespace memplan {
namespace {

// Where a collective's part lies in its whole, in elements.
struct PartPlace {
  uint32_t communicator = 0;
  int64_t part = 0;
  int64_t whole = 0;
  // With every variable at 0.
  int64_t distance = 0;
  // What a unit of each variable adds to the distance; never 0.
  std::map<uint32_t, int64_t> strides;

  auto operator<=>(const PartPlace&) const = default;
};

PartPlace PlaceOfPart(const Program& program, const fb::Step& step) {
  const auto operands = program.OperandsOf(step);
  using enum CollectiveOp::Operand;
  const bool scatters = step.op() == Op::kReduceScatter;
  const fb::Operand& part = operands[scatters ? kY : kX];
  const fb::Operand& whole = operands[scatters ? kX : kY];
  PartPlace place{program.AttributesOf(step).communicator(),
                  ElementCount(program.LayoutOf(part).shape),
                  ElementCount(program.LayoutOf(whole).shape)};
  // Loading bounds neither an empty view's offset nor the stride of a variable
  // that has one value.
  if (place.part == 0) return place;
  place.distance =
      program.LayoutOf(part).offset - program.LayoutOf(whole).offset;
  const auto add = [&](const fb::Operand& operand, int64_t sign) {
    for (const fb::Term& term : program.TermsOf(operand)) {
      if (program.variables[term.variable()].count() == 1) continue;
      place.strides[term.variable()] += sign * term.stride();
    }
  };
  add(part, 1);
  add(whole, -1);
  std::erase_if(place.strides, [](const auto& x) { return x.second == 0; });
  return place;
}

// Why the place is wrong; empty if it is right.
std::string PartFault(const Program& program, const PartPlace& place,
                      std::span<const RankContext> ranks, const Names& names) {
  for (const auto& [index, stride] : place.strides) {
    const fb::Variable& variable = program.variables[index];
    if (variable.kind() == fb::VariableKind::kRankBinding) continue;
    return Format("the distance between them changes with '{0}'",
                  names.Text(variable.name()));
  }
  for (const RankContext& rank : ranks) {
    int64_t distance = place.distance;
    for (const auto& [variable, stride] : place.strides) {
      distance += stride * rank.values[variable];
    }
    if (distance >= place.whole || distance <= -place.part) continue;
    const uint32_t member = rank.memberships[place.communicator].member;
    const int64_t own = place.part == place.whole ? 0 : member * place.part;
    if (distance == own) continue;
    return Format(
        "on rank {0} the part begins at element {1} of the whole, but that of "
        "member {2} begins at {3}",
        rank.rank, distance, member, own);
  }
  return "";
}

}  // namespace

void CheckCollectiveOverlaps(const Program& program,
                             std::span<const RankContext> ranks,
                             const Names& names, Findings& findings) {
  // Layers repeat a few places, so each is held against the ranks only once.
  std::set<PartPlace> seen;
  for (uint32_t i = 0; i < program.steps.size(); ++i) {
    const fb::Step& step = program.steps[i];
    if (!MayNestOperands(step.op())) continue;
    const auto operands = program.OperandsOf(step);
    const uint32_t buffer = program.BufferOf(operands[CollectiveOp::kX]);
    if (buffer != program.BufferOf(operands[CollectiveOp::kY])) continue;
    const auto [place, is_new] = seen.insert(PlaceOfPart(program, step));
    if (!is_new) continue;
    const std::string fault = PartFault(program, *place, ranks, names);
    if (fault.empty()) continue;
    findings.Add("the operands of {0} overlap in '{1}': {2}", names.Step(i),
                 names.Buffer(buffer), fault);
  }
}

}  // namespace memplan
