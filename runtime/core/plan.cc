#include "runtime/core/plan.h"

#include <algorithm>

#include "runtime/core/validation.h"
#include "schema/limits.h"
#include "schema/weights_stamp.h"

namespace memplan {

Program::Program(const fb::Program& program)
    : table(&program),
      buffers(AsSpan(program.buffers())),
      variables(AsSpan(program.variables())),
      terms(AsSpan(program.terms())),
      dims(AsSpan(program.dims())),
      views(AsSpan(program.views())),
      operands(AsSpan(program.operands())),
      steps(AsSpan(program.steps())),
      communicators(AsSpan(program.communicators())) {}

OperandLayout Program::LayoutOf(const fb::Operand& operand) const {
  if (operand.access() == Access::kAbsent) return {};
  const fb::View& view = views[operand.view()];
  return {{view.dtype(), dims.subspan(view.dims(), view.rank()),
           dims.subspan(size_t{view.dims()} + view.rank(), view.rank()),
           view.offset()},
          operand.access()};
}

std::span<const fb::Term> Program::TermsOf(const fb::Operand& operand) const {
  const fb::Range& range = views[operand.view()].terms();
  return terms.subspan(range.begin(), range.count());
}

bool LooksLikePlan(std::span<const std::byte> bytes) {
  return bytes.size() >= 8 && fb::PlanBufferHasIdentifier(bytes.data());
}

Status Plan::Load(std::span<const std::byte> bytes, Plan& plan) {
  if (!LooksLikePlan(bytes)) return {Code::kNotAPlan, "not a memplan plan"};
  if (reinterpret_cast<uintptr_t>(bytes.data()) % 8 != 0) {
    return {Code::kBadArgument, "the plan's bytes are not aligned to 8"};
  }
  constexpr Status kCutOff = {Code::kDamagedPlan, "it is cut off or corrupt"};
  if (bytes.size() >= FLATBUFFERS_MAX_BUFFER_SIZE) {
    return {Code::kDamagedPlan, "it passes 2 GiB, the limit for a plan"};
  }
  flatbuffers::Verifier verifier(reinterpret_cast<const uint8_t*>(bytes.data()),
                                 bytes.size());
  if (!fb::VerifyPlanBuffer(verifier)) return kCutOff;

  const fb::Plan& root = *fb::GetPlan(bytes.data());
  if (root.format_version() > kFormatVersion) {
    return {Code::kNewerFormat,
            "the plan's format version is newer than this memplan reads"};
  }
  if ((root.features() & ~fb::Features::ANY) != fb::Features::NONE) {
    return {Code::kNewerFormat, "the plan needs a feature of a newer memplan"};
  }
  MEMPLAN_TRY(validation::Validate(root));
  plan.root_ = &root;
  return {};
}

std::span<const uint32_t> Plan::Members(uint32_t rank,
                                        uint32_t communicator) const {
  const uint32_t group = root_->ranks()->Get(rank)->groups()->Get(communicator);
  return AsSpan(root_->groups()->Get(group)->members());
}

ByteRange Plan::WeightsRange(uint32_t rank) const {
  const fb::Rank& table = *root_->ranks()->Get(rank);
  const int64_t bytes = root_->programs()
                            ->Get(table.program())
                            ->weights_part_bytes()
                            .value_or(root_->weights()->data_bytes());
  return {table.weights_offset(), table.weights_offset() + bytes};
}

std::span<const std::byte> Plan::WeightsOf(
    uint32_t rank, std::span<const std::byte> data) const {
  const ByteRange range = WeightsRange(rank);
  return data.subspan(range.begin, range.size());
}

std::string_view Plan::string(uint32_t index) const {
  if (index >= root_->strings()->size()) return {};
  return root_->strings()->Get(index)->string_view();
}

std::optional<uint32_t> Plan::FindScalar(const Program& program,
                                         std::string_view name) const {
  for (uint32_t i = 0; i < program.variables.size(); ++i) {
    if (program.variables[i].kind() == fb::VariableKind::kCallScalar &&
        string(program.variables[i].name()) == name) {
      return i;
    }
  }
  return std::nullopt;
}

int64_t Plan::base_alignment() const {
  return std::max(root_->alignment(), kWidestElementBytes);
}

Status Plan::FindWeights(std::span<const std::byte> file,
                         std::span<const std::byte>& data) const {
  const fb::Weights& weights = *root_->weights();
  const WeightsStamp stamp(weights.layout_digest(), weights.content_digest());
  std::string_view header(reinterpret_cast<const char*>(file.data()),
                          file.size());
  header.remove_prefix(std::min<size_t>(header.size(), kWeightsLengthBytes));
  if (!header.starts_with(stamp.layout_text())) {
    return {Code::kWrongWeights,
            "these weights were not written for this plan: their names, types "
            "or shapes differ, or another program saved them"};
  }
  if (weights.content_digest() != 0 && !header.starts_with(stamp.text())) {
    return {Code::kWrongWeights,
            "these weights have other values than the plan was made with"};
  }
  if (std::ssize(file) != weights.data_offset() + weights.data_bytes()) {
    return {Code::kWrongWeights, "the weights file is cut off or too long"};
  }
  data = file.subspan(static_cast<size_t>(weights.data_offset()));
  return {};
}

}  // namespace memplan
