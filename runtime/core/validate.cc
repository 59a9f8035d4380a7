
#include <array>
#include <bit>
#include <cmath>

#include "runtime/core/plan.h"
#include "runtime/core/validation.h"
#include "schema/limits.h"

namespace memplan::validation {
namespace {

class ProgramCheck {
 public:
  ProgramCheck(const fb::Plan& plan, const fb::Program& table)
      : plan_(plan), table_(table), program_(table) {}

  Status Run() const {
    MEMPLAN_TRY(Tables());
    MEMPLAN_TRY(Buffers());
    MEMPLAN_TRY(ListedBuffers());
    MEMPLAN_TRY(Rewrites());
    for (const fb::View& view : program_.views) MEMPLAN_TRY(View(view));
    for (const fb::Operand& operand : program_.operands) {
      MEMPLAN_TRY(Operand(operand));
    }
    uint32_t next_step = 0;
    for (const fb::EntryPoint* entry : *table_.entry_points()) {
      MEMPLAN_REQUIRE(entry->steps()->begin() == next_step &&
                          Fits(*entry->steps(), program_.steps.size()),
                      "entry points do not divide the steps");
      next_step += entry->steps()->count();
      MEMPLAN_TRY(Ports(*entry));
      MEMPLAN_TRY(ValidateShardings(program_, *entry));
      MEMPLAN_TRY(Steps(entry->steps()->begin(), next_step));
    }
    return Require(next_step == program_.steps.size(),
                   "a step belongs to no entry point");
  }

 private:
  int64_t weights_room() const {
    return table_.weights_part_bytes().value_or(plan_.weights()->data_bytes());
  }

  Status Tables() const {
    bool aligned =
        AreAligned(table_.buffers(), table_.initial_state(), table_.variables(),
                   table_.terms(), table_.dims(), table_.views(),
                   table_.spans(), table_.constraints());
    for (const fb::Attributes* a : *table_.attributes()) {
      aligned &=
          AreAligned(a->literals(), a->window(), a->strides(), a->pads_before(),
                     a->pads_after(), a->dilations(), a->peers());
    }
    MEMPLAN_REQUIRE(aligned, "a table is misaligned");
    MEMPLAN_REQUIRE(table_.streams() >= 1 && table_.streams() <= kMaxStreams &&
                        table_.events() <= program_.steps.size() &&
                        program_.variables.size() <= kMaxVariables,
                    "too many streams, events or variables");
    for (const fb::Variable& variable : program_.variables) {
      MEMPLAN_REQUIRE(variable.count() >= 1 && IsKnown(variable.kind()),
                      "a variable has no values");
    }
    if (const auto* roles = table_.roles()) {
      MEMPLAN_REQUIRE(roles->size() == program_.buffers.size(),
                      "a buffer has no role");
      for (uint32_t i = 0; i < roles->size(); ++i) {
        MEMPLAN_REQUIRE(IsKnown(roles->GetEnum<fb::Role>(i)),
                        "a buffer's role is out of range");
      }
    }
    return Require(IsSize(weights_room()) && IsSize(table_.weight_bytes()) &&
                       IsSize(table_.state_bytes()) &&
                       IsSize(table_.as_given_bytes()) &&
                       IsSize(table_.lower_bound_bytes()) &&
                       IsSize(table_.floor_bytes()) && IsKnown(table_.ending()),
                   "a figure is out of range");
  }

  // Nothing for a region that does not exist.
  std::optional<int64_t> RoomFor(const fb::Buffer& buffer) const {
    if (buffer.space() == Space::kWeight) return weights_room();
    if (buffer.space() == Space::kState) return table_.state_bytes();
    // Binding checks the caller's memory against the size.
    if (buffer.space() == Space::kCaller) return buffer.size();
    if (buffer.space() != Space::kArena ||
        buffer.pool() >= table_.pools()->size()) {
      return std::nullopt;
    }
    return table_.pools()->Get(buffer.pool())->size();
  }

  Status Buffers() const {
    int64_t total = 0;
    for (const fb::Pool* pool : *table_.pools()) {
      MEMPLAN_REQUIRE(Fits(total, pool->size(), kMaxBytes),
                      "the arena's size is out of range");
      total += pool->size();
      const auto* tiers = plan_.options()->tiers();
      MEMPLAN_REQUIRE(tiers == nullptr || tiers->size() == 0 ||
                          pool->tier() < tiers->size(),
                      "an arena's tier does not exist");
    }
    total = 0;
    for (const fb::Buffer& buffer : program_.buffers) {
      const std::optional<int64_t> room = RoomFor(buffer);
      MEMPLAN_REQUIRE(room && Fits(buffer.offset(), buffer.size(), *room),
                      "a buffer lies outside its region");
      total += RoundUp(buffer.size(), plan_.alignment());
      MEMPLAN_REQUIRE(IsSize(total), "the buffers' sizes overflow");
    }
    for (const fb::InitialState& initial : AsSpan(table_.initial_state())) {
      MEMPLAN_REQUIRE(
          IsIn(initial.buffer(), Space::kState) &&
              Fits(initial.offset(), program_.buffers[initial.buffer()].size(),
                   weights_room()),
          "initial state lies outside the weights");
    }
    return {};
  }

  Status ListedBuffers() const {
    for (const fb::Span& span : AsSpan(table_.spans())) {
      MEMPLAN_REQUIRE(IsIn(span.buffer(), Space::kArena) &&
                          span.begin() < span.end() && span.low() >= 0 &&
                          span.low() < span.high() &&
                          span.high() <= program_.buffers[span.buffer()].size(),
                      "a span lies outside its buffer");
      MEMPLAN_REQUIRE(
          span.begin() >= -2 * kMaxBytes && span.end() <= 2 * kMaxBytes,
          "a span's time is out of range");
    }
    for (const fb::Constraint& constraint : AsSpan(table_.constraints())) {
      MEMPLAN_REQUIRE(IsIn(constraint.buffer(), Space::kArena) &&
                          constraint.alignment() >= 1,
                      "a constraint is out of range");
    }
    return Require(
        table_.spans()->size() == 0 || table_.entry_points()->size() == 0,
        "a program has both spans and entry points");
  }

  Status Rewrites() const {
    constexpr const char* kMessage = "a rewrite is out of range";
    MEMPLAN_REQUIRE(std::isfinite(table_.flops()) &&
                        IsSize(table_.smallest_bytes().value_or(0)),
                    kMessage);
    MEMPLAN_REQUIRE(IsSize(table_.workspace_bytes()),
                    "the workspace is out of range");
    MEMPLAN_REQUIRE(IsSize(table_.balanced_arena_bytes().value_or(0)),
                    "the balanced arena is out of range");
    if (table_.rewrites() == nullptr) return {};
    for (const fb::Rewrite* rewrite : *table_.rewrites()) {
      MEMPLAN_REQUIRE(
          IsKnown(rewrite->kind()) && std::isfinite(rewrite->added_flops()),
          kMessage);
      for (const uint32_t site : *rewrite->sites()) {
        MEMPLAN_REQUIRE(site < table_.origins()->size(), kMessage);
      }
    }
    return {};
  }

  bool IsIn(uint32_t buffer, Space space) const {
    return buffer < program_.buffers.size() &&
           program_.buffers[buffer].space() == space;
  }

  Status View(const fb::View& view) const {
    MEMPLAN_REQUIRE(
        view.buffer() < program_.buffers.size() && IsKnown(view.dtype()) &&
            view.rank() <= kMaxRank &&
            Fits({view.dims(), 2U * view.rank()}, program_.dims.size()) &&
            view.terms().count() <= kMaxVariables &&
            Fits(view.terms(), program_.terms.size()),
        "a view is out of range");
    constexpr const char* kOutside = "a view lies outside its buffer";
    const auto dims = program_.dims.subspan(view.dims());
    std::optional<ByteRange> extent =
        CheckedExtent({view.dtype(), dims.first(view.rank()),
                       dims.subspan(view.rank(), view.rank()), view.offset()});
    MEMPLAN_REQUIRE(extent.has_value(), kOutside);
    const bool empty = extent->empty();
    const int64_t width = ElementBytes(view.dtype());
    for (const fb::Term& term :
         program_.terms.subspan(view.terms().begin(), view.terms().count())) {
      int64_t reach = 0;
      MEMPLAN_REQUIRE(term.variable() < program_.variables.size() &&
                          !__builtin_mul_overflow(
                              program_.variables[term.variable()].count() - 1,
                              term.stride(), &reach) &&
                          reach >= -kMaxBytes / width &&
                          reach <= kMaxBytes / width,
                      kOutside);
      (reach < 0 ? extent->begin : extent->end) += reach * width;
      MEMPLAN_REQUIRE(extent->begin >= -kMaxBytes && extent->end <= kMaxBytes,
                      kOutside);
    }
    if (empty) return {};
    const fb::Buffer& buffer = program_.buffers[view.buffer()];
    MEMPLAN_REQUIRE(extent->begin >= 0 && extent->end <= buffer.size(),
                    kOutside);
    return Require(buffer.offset() % width == 0,
                   "a buffer is not aligned to its elements");
  }

  Status Operand(const fb::Operand& operand) const {
    if (operand.access() == Access::kAbsent) return {};
    MEMPLAN_REQUIRE(
        IsKnown(operand.access()) && operand.view() < program_.views.size(),
        "an operand is out of range");
    return Require(!Writes(operand.access()) ||
                       !IsIn(program_.BufferOf(operand), Space::kWeight),
                   "a weight is written");
  }

  Status Ports(const fb::EntryPoint& entry) const {
    if (const auto* policies = entry.input_policies()) {
      MEMPLAN_REQUIRE(policies->size() == entry.inputs()->size(),
                      "an input has no policy");
      for (uint32_t i = 0; i < policies->size(); ++i) {
        MEMPLAN_REQUIRE(IsKnown(policies->GetEnum<fb::InputPolicy>(i)),
                        "an input's policy is out of range");
      }
    }
    for (const fb::Port& port : AsSpan(entry.inputs())) {
      MEMPLAN_TRY(Operand(port.operand()));
      MEMPLAN_REQUIRE(
          Writes(port.operand().access()) &&
              (IsIn(program_.BufferOf(port.operand()), Space::kArena) ||
               IsIn(program_.BufferOf(port.operand()), Space::kCaller)),
          "an input is not written to the arena");
    }
    for (const fb::Port& port : AsSpan(entry.outputs())) {
      MEMPLAN_TRY(Operand(port.operand()));
      MEMPLAN_REQUIRE(!Writes(port.operand().access()),
                      "an output is not read");
    }
    return {};
  }

  Status Step(const fb::Step& step) const {
    MEMPLAN_REQUIRE(IsKnown(step.op()) && step.stream() < table_.streams() &&
                        step.attributes() < table_.attributes()->size() &&
                        step.origin() < table_.origins()->size() &&
                        Fits(step.operands(), program_.operands.size()),
                    "a step is out of range");
    const auto operands = program_.OperandsOf(step);
    const fb::Attributes& attributes = program_.AttributesOf(step);
    if (IsEvent(step.op())) {
      MEMPLAN_REQUIRE(attributes.event() < table_.events(),
                      "an event is out of range");
    }
    if (step.op() == Op::kLoop || (step.op() == Op::kIf && operands.empty())) {
      MEMPLAN_REQUIRE(attributes.variable() < program_.variables.size() &&
                          (step.op() == Op::kIf ||
                           program_.variables[attributes.variable()].kind() ==
                               fb::VariableKind::kLoopIndex),
                      "a region's variable is out of range");
    }
    // No kernel ever sees the operands of these two beyond the limit.
    MEMPLAN_REQUIRE(operands.size() <= kMaxOperands ||
                        step.op() == Op::kOpaque || step.op() == Op::kLoop,
                    "a step has too many operands");
    std::array<OperandLayout, kMaxOperands> layouts;
    const size_t count = std::min(operands.size(), kMaxOperands);
    for (size_t i = 0; i < count; ++i) {
      layouts[i] = program_.LayoutOf(operands[i]);
    }
    const auto fault =
        SignatureFault(step.op(), attributes, {layouts.data(), count});
    MEMPLAN_REQUIRE(!fault, fault.value_or(""));
    return Communicates(step.op()) ? ValidateTransfer(program_, step)
                                   : Status{};
  }

  // The regions that are open at a step.
  struct Nesting {
    struct Region {
      uint32_t opener = 0;
      // The opener, or its kElse once that has passed.
      uint32_t latest = 0;
    };
    std::array<Region, kMaxRegionDepth> open;
    size_t depth = 0;
  };

  Status Nest(uint32_t index, Nesting& nesting) const {
    constexpr const char* kUnbalanced = "regions do not nest";
    const auto steps = program_.steps;
    const fb::Step& step = steps[index];
    if (nesting.depth > 0) {
      MEMPLAN_REQUIRE(step.stream() == steps[nesting.open[0].opener].stream() &&
                          step.op() != Op::kRecord && step.op() != Op::kWait,
                      "a region holds an event or a step of another stream");
      MEMPLAN_REQUIRE(!Communicates(step.op()),
                      "a region holds a step that communicates");
    }
    if (OpensRegion(step.op())) {
      MEMPLAN_REQUIRE(nesting.depth < kMaxRegionDepth, kUnbalanced);
      for (size_t i = 0; i < nesting.depth && step.op() == Op::kLoop; ++i) {
        const fb::Step& outer = steps[nesting.open[i].opener];
        MEMPLAN_REQUIRE(outer.op() != Op::kLoop ||
                            program_.AttributesOf(outer).variable() !=
                                program_.AttributesOf(step).variable(),
                        "nested loops share a variable");
      }
      nesting.open[nesting.depth++] = {index, index};
    } else if (step.op() == Op::kElse || step.op() == Op::kEnd) {
      MEMPLAN_REQUIRE(nesting.depth > 0, kUnbalanced);
      Nesting::Region& region = nesting.open[nesting.depth - 1];
      const fb::Step& latest = steps[region.latest];
      const bool closes = step.op() == Op::kEnd;
      MEMPLAN_REQUIRE(
          latest.partner() == index && (closes ? step.partner() == region.opener
                                               : latest.op() == Op::kIf),
          kUnbalanced);
      region.latest = index;
      if (closes) --nesting.depth;
    }
    return {};
  }

  Status Steps(uint32_t begin, uint32_t end) const {
    Nesting nesting;
    for (uint32_t index = begin; index < end; ++index) {
      Status status = Step(program_.steps[index]);
      if (status.ok()) status = Nest(index, nesting);
      if (!status.ok()) return {status.code, status.message, index};
    }
    return Require(nesting.depth == 0, "a region is not closed");
  }

  const fb::Plan& plan_;
  const fb::Program& table_;
  Program program_;
};

}  // namespace

Status Validate(const fb::Plan& plan) {
  const fb::Weights& weights = *plan.weights();
  MEMPLAN_REQUIRE(
      plan.format_version() >= 1 && plan.ranks()->size() >= 1 &&
          plan.alignment() >= 1 && plan.alignment() <= kMaxAlignment &&
          std::has_single_bit(static_cast<uint64_t>(plan.alignment())) &&
          IsSize(weights.data_offset()) && IsSize(weights.data_bytes()) &&
          IsSize(plan.options()->reserve()) &&
          IsSize(plan.options()->capacity().value_or(0)) &&
          IsSize(plan.options()->arena_budget().value_or(0)) &&
          IsSize(plan.options()->max_allocation().value_or(0)) &&
          std::isfinite(plan.options()->time_limit_seconds().value_or(0)) &&
          IsKnown(plan.options()->algorithm()),
      "its header is out of range");
  if (const auto* tiers = plan.options()->tiers()) {
    for (const fb::Tier* tier : *tiers) {
      MEMPLAN_REQUIRE(IsSize(tier->capacity().value_or(0)),
                      "a tier's capacity is out of range");
    }
  }
  if (const auto* rules = plan.options()->input_rules()) {
    for (const fb::InputRule* rule : *rules) {
      MEMPLAN_REQUIRE(IsKnown(rule->policy()),
                      "an input's policy is out of range");
    }
  }
  for (const fb::Program* program : *plan.programs()) {
    MEMPLAN_TRY(ProgramCheck(plan, *program).Run());
  }
  return ValidateRanks(plan);
}

}  // namespace memplan::validation
