// A plan that has been checked once, and typed access to it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "runtime/core/status.h"
#include "schema/ops/primitives.h"

namespace memplan {

// What the weights' data must be aligned to.
inline constexpr int64_t kWidestElementBytes = 16;

// One program's tables. Borrows the plan's bytes.
struct Program {
  explicit Program(const fb::Program& program);

  // Made from a buffer list: it has lifetimes, and nothing to run.
  bool is_buffer_list() const { return table->entry_points()->size() == 0; }

  // With every variable at 0. An absent operand gives an empty layout.
  OperandLayout LayoutOf(const fb::Operand& operand) const;

  uint32_t BufferOf(const fb::Operand& operand) const {
    return views[operand.view()].buffer();
  }
  std::span<const fb::Term> TermsOf(const fb::Operand& operand) const;
  std::span<const fb::Operand> OperandsOf(const fb::Step& step) const {
    return operands.subspan(step.operands().begin(), step.operands().count());
  }
  const fb::Attributes& AttributesOf(const fb::Step& step) const {
    return *table->attributes()->Get(step.attributes());
  }

  const fb::Program* table;
  std::span<const fb::Buffer> buffers;
  std::span<const fb::Variable> variables;
  std::span<const fb::Term> terms;
  std::span<const int64_t> dims;
  std::span<const fb::View> views;
  std::span<const fb::Operand> operands;
  std::span<const fb::Step> steps;
  std::span<const fb::Communicator> communicators;
};

// Loading proves that no step can touch memory outside its buffers' regions.
// It does not prove the results right: that is the verifier's work.
class Plan {
 public:
  // Borrows `bytes`, which must be aligned to 8, and outlive `plan` unchanged.
  static Status Load(std::span<const std::byte> bytes, Plan& plan);

  // For bytes that have loaded before, in this version of memplan.
  static Plan Trusted(const void* bytes) {
    Plan plan;
    plan.root_ = fb::GetPlan(bytes);
    return plan;
  }

  const fb::Plan& root() const { return *root_; }
  uint32_t rank_count() const { return root_->ranks()->size(); }
  uint32_t program_count() const { return root_->programs()->size(); }
  Program program(uint32_t index) const {
    return Program(*root_->programs()->Get(index));
  }
  uint32_t ProgramIndex(uint32_t rank) const {
    return root_->ranks()->Get(rank)->program();
  }
  Program ProgramOfRank(uint32_t rank) const {
    return program(ProgramIndex(rank));
  }

  // The ranks of the group that a communicator names for `rank`, which is one
  // of them.
  std::span<const uint32_t> Members(uint32_t rank, uint32_t communicator) const;

  // Empty for an index that the plan lacks.
  std::string_view string(uint32_t index) const;

  // The index of the program's kCallScalar variable of that name.
  std::optional<uint32_t> FindScalar(const Program& program,
                                     std::string_view name) const;

  // What arenas and state must be aligned to.
  int64_t base_alignment() const;

  // Finds the data in a weights file, if the file was written for this plan.
  Status FindWeights(std::span<const std::byte> file,
                     std::span<const std::byte>& data) const;

  // A rank's part of that data.
  ByteRange WeightsRange(uint32_t rank) const;
  std::span<const std::byte> WeightsOf(uint32_t rank,
                                       std::span<const std::byte> data) const;

 private:
  const fb::Plan* root_ = nullptr;
};

// Whether the bytes begin as a plan does, of any version.
bool LooksLikePlan(std::span<const std::byte> bytes);

// The status's message, or that of the model's assertion if one has failed.
inline const char* MessageOf(const Status& status, const Program& program) {
  if (status.code != Code::kIndexOutOfRange || !status.step) {
    return status.message;
  }
  const flatbuffers::String* text =
      program.AttributesOf(program.steps[*status.step]).arguments();
  return text != nullptr && text->size() > 0 ? text->c_str() : status.message;
}

}  // namespace memplan
