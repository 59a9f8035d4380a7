#include "profiler/report/buffer_facts.h"

#include <algorithm>
#include <utility>

#include "schema/support/error.h"

namespace memplan {
namespace {

// The shape of the tensor that `part` is a slice of, as its strides imply it.
// Loops and concatenations make buffers that no step views whole.
std::vector<int64_t> ShapeAround(const Layout& part, int64_t bytes) {
  const int64_t elements = bytes / ElementBytes(part.dtype);
  std::vector<std::pair<int64_t, size_t>> axes;
  for (size_t axis = 0; axis < part.rank(); ++axis) {
    if (part.shape[axis] > 1 && part.strides[axis] > 0) {
      axes.emplace_back(part.strides[axis], axis);
    }
  }
  std::ranges::sort(axes, std::greater<>());
  std::vector<int64_t> shape(part.rank(), 1);
  int64_t outer = elements;
  for (const auto& [stride, axis] : axes) {
    if (outer % stride != 0) return {elements};
    shape[axis] = outer / stride;
    outer = stride;
  }
  return outer == 1 ? shape : std::vector{elements};
}

// What one pass over a program's steps tells of its buffers.
class BufferDescriber {
 public:
  BufferDescriber(const Plan& plan, const Program& program)
      : program_(program),
        names_(plan, program),
        seen_(program.views.empty() ? 0 : program.buffers.size()),
        steps_(program.steps.size()) {
    for (const fb::EntryPoint* entry : *program.table->entry_points()) {
      for (const fb::Port& port : AsSpan(entry->inputs())) {
        See(port.operand(), false);
      }
    }
    for (const fb::Step& step : program.steps) {
      const bool collective =
          Communicates(step.op()) ||
          (step.op() == Op::kOpaque &&
           IsCollective(program.AttributesOf(step).kernel()->string_view()));
      for (const fb::Operand& operand : program.OperandsOf(step)) {
        See(operand, collective);
      }
    }
  }

  BufferFacts Describe(uint32_t index) const {
    const fb::Buffer& buffer = program_.buffers[index];
    BufferFacts facts{.buffer = index,
                      .name = names_.Buffer(index),
                      .space = buffer.space(),
                      .bytes = buffer.size(),
                      .pool = buffer.pool(),
                      .offset = buffer.offset()};
    if (!seen_.empty() && seen_[index].operand != nullptr) {
      const Seen& seen = seen_[index];
      Layout layout = program_.LayoutOf(*seen.operand);
      const std::vector<int64_t> around = ShapeAround(layout, buffer.size());
      if (!seen.whole) layout.shape = around;
      facts.shape = DescribeLayout(layout);
      if (seen.communicated) facts.kind = MemoryKind::kCommunication;
    }
    facts.kind = DeclaredKind(program_, index).value_or(facts.kind);
    return facts;
  }

  BufferFacts Describe(const Life& life) {
    BufferFacts facts = Describe(life.buffer);
    facts.begin = life.begin;
    facts.end = life.end;
    facts.is_input = life.from_start;
    facts.is_output = life.to_end;
    if (life.producer) facts.producer = Share(*life.producer);
    if (life.last_user) facts.last_use = Share(*life.last_user);
    return facts;
  }

 private:
  struct Seen {
    // The first that views the buffer whole, or else the first.
    const fb::Operand* operand = nullptr;
    bool whole = false;
    bool communicated = false;
  };

  void See(const fb::Operand& operand, bool collective) {
    if (operand.access() == Access::kAbsent) return;
    const uint32_t buffer = program_.BufferOf(operand);
    Seen& seen = seen_[buffer];
    seen.communicated |= collective && Writes(operand.access());
    if (seen.whole) return;
    seen.whole = CoversBuffer(program_.LayoutOf(operand),
                              program_.buffers[buffer].size());
    if (seen.whole || seen.operand == nullptr) seen.operand = &operand;
  }

  std::shared_ptr<const StepInfo> Share(uint32_t step) {
    if (!steps_[step]) {
      steps_[step] = std::make_shared<StepInfo>(DescribeStep(names_, step));
    }
    return steps_[step];
  }

  const Program& program_;
  Names names_;
  std::vector<Seen> seen_;
  std::vector<std::shared_ptr<const StepInfo>> steps_;
};

}  // namespace

StepInfo DescribeStep(const Names& names, uint32_t step) {
  const fb::Origin& origin = names.OriginOf(step);
  return {step,
          names.Operator(step),
          names.Text(origin.module_path()),
          names.SourceLine(step),
          llvm::StringRef(names.Text(origin.code())).trim().str(),
          names.Text(origin.name())};
}

const char* MemoryKindName(MemoryKind kind) {
  constexpr const char* kNames[kMemoryKinds] = {
      "weights", "parameters", "gradients",   "optimizer",
      "cache",   "state",      "activations", "communication"};
  return kNames[static_cast<size_t>(kind)];
}

std::optional<MemoryKind> DeclaredKind(const Program& program,
                                       uint32_t buffer) {
  const Space space = program.buffers[buffer].space();
  const auto* roles = program.table->roles();
  switch (roles == nullptr ? fb::Role::kUnknown
                           : roles->GetEnum<fb::Role>(buffer)) {
    case fb::Role::kActivation:
      return MemoryKind::kActivations;
    case fb::Role::kParameter:
      return space == Space::kWeight ? MemoryKind::kWeights
                                     : MemoryKind::kParameters;
    case fb::Role::kGradient:
      return MemoryKind::kGradients;
    case fb::Role::kOptimizer:
      return MemoryKind::kOptimizer;
    case fb::Role::kCommunication:
      return MemoryKind::kCommunication;
    case fb::Role::kCache:
      return MemoryKind::kCache;
    case fb::Role::kUnknown:
      break;
  }
  if (space == Space::kWeight) return MemoryKind::kWeights;
  if (space == Space::kState) return MemoryKind::kState;
  return std::nullopt;
}

bool IsCollective(std::string_view kernel) {
  return kernel.starts_with("_c10d_functional") || kernel.starts_with("c10d");
}

std::vector<BufferFacts> DescribeBuffers(const Plan& plan, uint32_t rank) {
  const Program program = plan.ProgramOfRank(rank);
  BufferDescriber describer(plan, program);
  std::vector<BufferFacts> all;
  all.reserve(program.buffers.size());
  for (uint32_t i = 0; i < program.buffers.size(); ++i) {
    all.push_back(describer.Describe(i));
  }
  return all;
}

std::vector<BufferFacts> DescribeLives(const Plan& plan, const Program& program,
                                       std::span<const Life> lives) {
  BufferDescriber describer(plan, program);
  std::vector<BufferFacts> all;
  all.reserve(lives.size());
  for (const Life& life : lives) all.push_back(describer.Describe(life));
  return all;
}

bool CoversBuffer(const Layout& layout, int64_t bytes) {
  return IsDense(layout) &&
         ElementCount(layout.shape) == bytes / ElementBytes(layout.dtype);
}

std::string DescribeLayout(const Layout& layout) {
  return std::string(DTypeName(layout.dtype)) + FormatShape(layout.shape);
}

}  // namespace memplan
