#include "runtime/session/firmware.h"

#include <algorithm>
#include <map>
#include <memory>
#include <utility>

#include "runtime/session/footprint.h"

namespace memplan {
namespace {

// Keeps the names that the C API gives or takes, and the operators' for its
// messages.
class PlanStripper {
 public:
  explicit PlanStripper(const Plan& plan) : plan_(plan) { Keep({}); }

  std::string Strip() {
    fb::PlanT stripped;
    plan_.root().UnPackTo(&stripped);
    for (const auto& program : stripped.programs) StripProgram(*program);
    stripped.options = std::make_unique<fb::OptionsT>();
    stripped.strings = std::move(strings_);
    flatbuffers::FlatBufferBuilder builder;
    fb::FinishPlanBuffer(builder, fb::Plan::Pack(builder, &stripped));
    return {reinterpret_cast<const char*>(builder.GetBufferPointer()),
            builder.GetSize()};
  }

 private:
  uint32_t Keep(std::string_view text) {
    const auto [found, is_new] = kept_.try_emplace(text, strings_.size());
    if (is_new) strings_.emplace_back(text);
    return found->second;
  }
  uint32_t KeepString(uint32_t index) { return Keep(plan_.string(index)); }

  // Without their versions, which are the verifier's, many steps have the same.
  static void ShareOperands(fb::ProgramT& program) {
    const std::vector<fb::Operand> all = std::exchange(program.operands, {});
    std::map<std::vector<std::pair<uint32_t, Access>>, fb::Range> ranges;
    for (fb::Step& s : program.steps) {
      std::vector<std::pair<uint32_t, Access>> own;
      for (const fb::Operand& operand :
           std::span(all).subspan(s.operands().begin(), s.operands().count())) {
        own.emplace_back(operand.view(), operand.access());
      }
      const auto [found, is_new] =
          ranges.try_emplace(own, program.operands.size(), own.size());
      s = {found->second, s.attributes(), s.origin(),
           s.partner(),   s.stream(),     s.op()};
      if (!is_new) continue;
      for (const auto& [view, access] : own) {
        program.operands.emplace_back(view, 0, access, false);
      }
    }
  }

  void StripProgram(fb::ProgramT& program) {
    for (fb::Buffer& b : program.buffers) {
      b = {b.offset(), b.size(),
           b.space() == Space::kCaller ? KeepString(b.name()) : 0, b.pool(),
           b.space()};
    }
    for (fb::Variable& v : program.variables) {
      const bool named = v.kind() == fb::VariableKind::kCallScalar;
      v = {v.count(), named ? KeepString(v.name()) : 0, v.kind()};
    }
    for (const auto& entry : program.entry_points) {
      for (auto* ports : {&entry->inputs, &entry->outputs}) {
        for (fb::Port& p : *ports) p = {p.operand(), KeepString(p.name())};
      }
    }
    const std::vector<fb::Origin> origins = std::exchange(program.origins, {});
    std::map<uint32_t, uint32_t> by_operator;
    for (fb::Step& s : program.steps) {
      const uint32_t op = KeepString(origins[s.origin()].op());
      const auto [found, is_new] =
          by_operator.try_emplace(op, program.origins.size());
      if (is_new) program.origins.emplace_back(0, op, 0, 0, 0, 0);
      s = {s.operands(), s.attributes(), found->second,
           s.partner(),  s.stream(),     s.op()};
    }
    ShareOperands(program);
    program.rewrites.clear();
    program.roles.clear();
    program.unread_weights.clear();
  }

  const Plan& plan_;
  std::map<std::string_view, uint32_t> kept_;
  std::vector<std::string> strings_;
};

}  // namespace

Firmware FirmwareOf(const Plan& plan, uint32_t rank) {
  // Two pointers, for a step's kernels or for an arena.
  constexpr int64_t kRowBytes = 8;
  const Program program = plan.ProgramOfRank(rank);
  Firmware firmware{.plan = PlanStripper(plan).Strip()};
  const int64_t arenas = program.table->pools()->size();
  Footprint footprint(
      {arenas,
       std::ranges::count(program.buffers, Space::kCaller, &fb::Buffer::space),
       std::ssize(program.variables), plan.base_alignment()});
  for (const fb::Step& step : program.steps) {
    reference::Choice& choice = firmware.steps.emplace_back();
    if (step.op() == Op::kLoop) continue;
    std::vector<TensorRef> operands;
    for (const fb::Operand& operand : program.OperandsOf(step)) {
      operands.push_back({program.LayoutOf(operand)});
    }
    choice = footprint.Add({.op = step.op(),
                            .attributes = &program.AttributesOf(step),
                            .operands = operands});
  }
  firmware.instance_bytes = footprint.InstanceBytes();
  firmware.runtime_bytes = footprint.RamBytes();
  firmware.flash_bytes = plan.WeightsRange(rank).size() +
                         std::ssize(firmware.plan) + footprint.FlashBytes() +
                         kRowBytes * (std::ssize(program.steps) + arenas);
  return firmware;
}

}  // namespace memplan
