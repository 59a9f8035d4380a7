
#include <algorithm>
#include <array>
#include <functional>

#include "runtime/core/validation.h"

namespace memplan::validation {
namespace {

template <typename Vector>
size_t LengthOf(const Vector* vector) {
  return vector == nullptr ? 0 : vector->size();
}

// The splits must leave the port's own shape.
Status CheckSharding(const Program& program, const fb::Port& port,
                     const fb::Sharding& sharding) {
  constexpr const char* kMessage = "a port does not match its sharding";
  MEMPLAN_REQUIRE(AreAligned(sharding.shape(), sharding.splits(),
                             sharding.saved_shape(), sharding.saved_axes()),
                  kMessage);
  if (LengthOf(sharding.splits()) == 0) return {};
  const auto whole = AsSpan(sharding.shape());
  MEMPLAN_REQUIRE(port.operand().access() != Access::kAbsent &&
                      whole.size() <= kMaxRank && CheckedElementCount(whole) &&
                      sharding.splits()->size() <= kMaxRank,
                  kMessage);
  std::array<int64_t, kMaxRank> shape = {};
  std::ranges::copy(whole, shape.begin());
  size_t rank = whole.size();
  for (const fb::Split& split : AsSpan(sharding.splits())) {
    if (split.kind() == fb::SplitKind::kFlat) rank = 1;
    MEMPLAN_REQUIRE(IsKnown(split.kind()) && split.axis() < rank &&
                        split.variable() < program.variables.size() &&
                        IsSize(split.begin()),
                    kMessage);
    const fb::Variable& variable = program.variables[split.variable()];
    MEMPLAN_REQUIRE(variable.kind() == fb::VariableKind::kRankBinding &&
                        split.width() >= 1 &&
                        split.width() <= kMaxBytes / variable.count(),
                    kMessage);
    shape[split.axis()] =
        split.width() * (split.kind() == fb::SplitKind::kZigZag ? 2 : 1);
    MEMPLAN_REQUIRE(
        CheckedElementCount(std::span(shape).first(rank)).has_value(),
        kMessage);
  }
  return Require(std::ranges::equal(std::span(shape).first(rank),
                                    program.LayoutOf(port.operand()).shape),
                 kMessage);
}

Status CheckShardings(
    const Program& program, std::span<const fb::Port> ports,
    const flatbuffers::Vector<flatbuffers::Offset<fb::Sharding>>* shardings) {
  if (shardings == nullptr) return {};
  MEMPLAN_REQUIRE(shardings->size() == ports.size(), "a port has no sharding");
  for (uint32_t i = 0; i < ports.size(); ++i) {
    MEMPLAN_TRY(CheckSharding(program, ports[i], *shardings->Get(i)));
  }
  return {};
}

Status CheckBindings(const fb::Plan& plan, const fb::Rank& rank) {
  constexpr const char* kMessage = "a rank does not match its program";
  MEMPLAN_REQUIRE(
      rank.program() < plan.programs()->size() && AreAligned(rank.bindings()),
      kMessage);
  std::span<const int64_t> values = AsSpan(rank.bindings());
  for (const fb::Variable& variable :
       AsSpan(plan.programs()->Get(rank.program())->variables())) {
    if (variable.kind() != fb::VariableKind::kRankBinding) continue;
    MEMPLAN_REQUIRE(
        !values.empty() && values[0] >= 0 && values[0] < variable.count(),
        kMessage);
    values = values.subspan(1);
  }
  return Require(values.empty(), kMessage);
}

Status CheckMembership(const fb::Plan& plan, uint32_t index) {
  constexpr const char* kMessage = "a rank does not match its groups";
  const fb::Rank& rank = *plan.ranks()->Get(index);
  const auto communicators =
      AsSpan(plan.programs()->Get(rank.program())->communicators());
  const auto groups = AsSpan(rank.groups());
  MEMPLAN_REQUIRE(groups.size() == communicators.size() &&
                      LengthOf(rank.coordinates()) == LengthOf(plan.axes()),
                  kMessage);
  for (size_t i = 0; i < groups.size(); ++i) {
    MEMPLAN_REQUIRE(groups[i] < LengthOf(plan.groups()), kMessage);
    const auto members = AsSpan(plan.groups()->Get(groups[i])->members());
    MEMPLAN_REQUIRE(members.size() == communicators[i].size() &&
                        std::ranges::binary_search(members, index),
                    kMessage);
  }
  return {};
}

}  // namespace

Status ValidateTransfer(const Program& program, const fb::Step& step) {
  const fb::Attributes& attributes = program.AttributesOf(step);
  MEMPLAN_REQUIRE(attributes.communicator() < program.communicators.size(),
                  "a communicator is out of range");
  const int64_t members =
      program.communicators[attributes.communicator()].size();
  if (step.op() == Op::kExchange) {
    return Require(
        std::ranges::all_of(AsSpan(attributes.peers()),
                            [&](int64_t peer) { return peer < members; }),
        "a peer is not in the group");
  }
  const auto operands = program.OperandsOf(step);
  int64_t part =
      ElementCount(program.LayoutOf(operands[CollectiveOp::kX]).shape);
  int64_t whole =
      ElementCount(program.LayoutOf(operands[CollectiveOp::kY]).shape);
  if (step.op() == Op::kReduceScatter) std::swap(part, whole);
  const int64_t parts = step.op() == Op::kAllReduce ? 1 : members;
  if (step.op() == Op::kAllToAll && parts >= 1) part /= parts;
  return Require(parts >= 1 && whole % parts == 0 && whole / parts == part,
                 "a collective's sizes do not match its group");
}

Status ValidateShardings(const Program& program, const fb::EntryPoint& entry) {
  MEMPLAN_TRY(
      CheckShardings(program, AsSpan(entry.inputs()), entry.input_shardings()));
  return CheckShardings(program, AsSpan(entry.outputs()),
                        entry.output_shardings());
}

Status ValidateRanks(const fb::Plan& plan) {
  const uint32_t count = plan.ranks()->size();
  MEMPLAN_REQUIRE(count <= kMaxWorldSize, "there are too many ranks");
  for (uint32_t i = 0; i < LengthOf(plan.groups()); ++i) {
    const auto members = AsSpan(plan.groups()->Get(i)->members());
    MEMPLAN_REQUIRE(!members.empty() && members.back() < count &&
                        std::ranges::adjacent_find(
                            members, std::greater_equal()) == members.end(),
                    "a group's members are out of range or out of order");
  }
  const int64_t data_bytes = plan.weights()->data_bytes();
  for (uint32_t i = 0; i < count; ++i) {
    const fb::Rank& rank = *plan.ranks()->Get(i);
    MEMPLAN_TRY(CheckBindings(plan, rank));
    MEMPLAN_TRY(CheckMembership(plan, i));
    const int64_t part_bytes = plan.programs()
                                   ->Get(rank.program())
                                   ->weights_part_bytes()
                                   .value_or(data_bytes);
    MEMPLAN_REQUIRE(rank.weights_offset() <= data_bytes &&
                        Fits(rank.weights_offset(), part_bytes, data_bytes) &&
                        rank.weights_offset() % kWidestElementBytes == 0,
                    "a rank's weights lie outside the file");
  }
  return {};
}

}  // namespace memplan::validation
