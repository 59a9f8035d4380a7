#include "runtime/core/executor.h"

#include <algorithm>
#include <new>

namespace memplan {
namespace {

Status AtStep(Status status, uint32_t step) {
  if (!status.ok() && !status.step) status.step = step;
  return status;
}

bool Holds(std::span<const std::byte> memory, int64_t bytes,
           int64_t alignment) {
  const auto address = reinterpret_cast<uintptr_t>(memory.data());
  return bytes == 0 ||
         (std::ssize(memory) >= bytes && address % alignment == 0);
}

}  // namespace

size_t MostOperands(const Program& program) {
  size_t most = 0;
  for (const fb::Step& step : program.steps) {
    if (step.op() == Op::kLoop) continue;
    most = std::max<size_t>(most, step.operands().count());
  }
  return std::min(most, kMaxOperands);
}

Executor::Executor(const Plan& plan, uint32_t rank, Backend& backend,
                   Registers registers, Transport* transport)
    : plan_(&plan),
      rank_(rank),
      program_(plan.ProgramOfRank(rank)),
      backend_(&backend),
      transport_(transport),
      values_(registers.values),
      operands_(registers.operands) {
  auto binding = AsSpan(plan.root().ranks()->Get(rank)->bindings()).begin();
  for (size_t i = 0; i < program_.variables.size(); ++i) {
    if (program_.variables[i].kind() == fb::VariableKind::kRankBinding) {
      values_[i] = *binding++;
    }
  }
}

Status Executor::Prepare(std::span<const Kernel> kernels) {
  prepared_ = bound_ = preloaded_ = false;
  kernels_ = kernels;
  const auto count = static_cast<uint32_t>(program_.steps.size());
  for (uint32_t index = 0; index < count; ++index) {
    const fb::Step& step = program_.steps[index];
    communicates_ |= Communicates(step.op());
    if (communicates_ && transport_ == nullptr) {
      return {Code::kBadArgument, "it communicates, and there is no transport",
              index};
    }
    if (step.op() != Op::kOpaque) continue;
    if (!backend_->runs_on_host()) {
      return {Code::kNoKernel, "an embedder's kernel runs only on the CPU",
              index};
    }
    if (FindKernel(step) == nullptr) {
      return {Code::kNoKernel, "no kernel is registered for it", index};
    }
    if (step.operands().count() > kMaxOperands) {
      return {Code::kNoKernel, "it has too many operands to run", index};
    }
  }
  uint32_t bindings = program_.table->pools()->size();
  for (const fb::Variable& variable : program_.variables) {
    if (variable.kind() == fb::VariableKind::kCallScalar) ++bindings;
  }
  for (const fb::Buffer& buffer : program_.buffers) {
    if (buffer.space() == Space::kCaller) ++bindings;
  }
  MEMPLAN_TRY(backend_->Reserve({count, program_.table->streams(),
                                 program_.table->events(), bindings,
                                 program_.table->workspace_bytes()}));
  MEMPLAN_TRY(ForEachPrimitive(&Backend::Prepare));
  prepared_ = true;
  return {};
}

Status Executor::ForEachPrimitive(Status (Backend::*visit)(const Call&)) {
  for (uint32_t index = 0; index < program_.steps.size(); ++index) {
    const Op op = program_.steps[index].op();
    if (HasEffects(op) || IsControl(op)) continue;
    MEMPLAN_TRY(AtStep((backend_->*visit)(MakeCall(index)), index));
  }
  return {};
}

Status Executor::Bind(const Memory& memory) {
  const auto refuse = [](const char* why) {
    return Status{Code::kBadArgument, why};
  };
  if (!prepared_) return refuse("the executor is not prepared");
  const auto& pools = *program_.table->pools();
  if (memory.pools.size() != pools.size()) {
    return refuse("the plan has another number of arenas");
  }
  for (uint32_t i = 0; i < pools.size(); ++i) {
    if (!Holds(memory.pools[i], pools[i]->size(), plan_->base_alignment())) {
      return refuse("an arena is too small or misaligned");
    }
  }
  if (!Holds(memory.state, program_.table->state_bytes(),
             plan_->base_alignment())) {
    return refuse("the state is too small or misaligned");
  }
  if (!Holds(memory.weights, plan_->WeightsRange(rank_).size(),
             kWidestElementBytes)) {
    return refuse("the weights are too small or misaligned");
  }
  if (!Holds(memory.workspace, backend_->workspace_bytes(),
             kWorkspaceAlignment)) {
    return refuse("the workspace is too small or misaligned");
  }
  for (const fb::View& view : program_.views) {
    const fb::Buffer& buffer = program_.buffers[view.buffer()];
    if (buffer.space() == Space::kCaller &&
        (buffer.pool() >= memory.external.size() ||
         !Holds(memory.external[buffer.pool()], buffer.size(),
                ElementBytes(view.dtype())))) {
      return refuse("an external input is missing, too small or misaligned");
    }
  }
  MEMPLAN_TRY(backend_->BindWorkspace(memory.workspace));
  memory_ = memory;
  bound_ = true;
  if (preloaded_ || backend_->runs_on_host()) return {};
  const Status status = ForEachPrimitive(&Backend::Preload);
  bound_ = preloaded_ = status.ok();
  return status;
}

Status Executor::SetScalar(uint32_t variable, int64_t value) noexcept {
  if (variable >= program_.variables.size() ||
      program_.variables[variable].kind() != fb::VariableKind::kCallScalar) {
    return {Code::kBadArgument, "the plan has no such scalar"};
  }
  if (value < 0 || value >= program_.variables[variable].count()) {
    return {Code::kBadArgument, "the scalar is out of its range"};
  }
  values_[variable] = value;
  return {};
}

TensorRef Executor::Resolve(const fb::Operand& operand) const noexcept {
  TensorRef tensor{program_.LayoutOf(operand)};
  if (!bound_ || !tensor.present() ||
      std::ranges::find(tensor.shape, 0) != tensor.shape.end()) {
    return tensor;
  }
  for (const fb::Term& term : program_.TermsOf(operand)) {
    tensor.offset += term.stride() * values_[term.variable()];
  }
  const uint32_t index = program_.BufferOf(operand);
  const fb::Buffer& buffer = program_.buffers[index];
  std::byte* base = memory_.state.data();
  if (buffer.space() == Space::kArena) {
    base = memory_.pools[buffer.pool()].data();
  } else if (buffer.space() == Space::kCaller) {
    base = memory_.external[buffer.pool()].data();
  } else if (buffer.space() == Space::kWeight) {
    // Loading has refused any step that writes a weight.
    base = const_cast<std::byte*>(memory_.weights.data());
  }
  const bool moved = !relocated_.empty() && relocated_[index] != nullptr;
  tensor.data = (moved ? relocated_[index] : base + buffer.offset()) +
                tensor.offset * ElementBytes(tensor.dtype);
  return tensor;
}

Call Executor::MakeCall(uint32_t index) noexcept {
  const fb::Step& step = program_.steps[index];
  size_t count = 0;
  for (const fb::Operand& operand : program_.OperandsOf(step)) {
    // In place: copying a struct that was just written stalls the processor.
    new (&operands_[count++]) TensorRef(Resolve(operand));
  }
  return {index, step.stream(), step.op(), &program_.AttributesOf(step),
          operands_.first(count)};
}

const Kernel* Executor::FindKernel(const fb::Step& step) const noexcept {
  const auto found = std::ranges::find(
      kernels_, program_.AttributesOf(step).kernel()->string_view(),
      &Kernel::name);
  return found == kernels_.end() ? nullptr : &*found;
}

Status Executor::Compute(uint32_t index, Observer* observer) noexcept {
  const Call call = MakeCall(index);
  if (observer != nullptr) MEMPLAN_TRY(observer->Before(call));
  if (call.op == Op::kOpaque) {
    const Kernel& kernel = *FindKernel(program_.steps[index]);
    MEMPLAN_TRY(kernel.run(call, kernel.context));
  } else if (Communicates(call.op)) {
    MEMPLAN_TRY(transport_->Start(call));
    // An observer waits on the device with no deadline, so the transport must
    // have waited first. Stream 0 computes, and may need the result next.
    if (observer != nullptr) {
      MEMPLAN_TRY(transport_->Finish({}));
    } else if (call.stream == 0) {
      MEMPLAN_TRY(transport_->Complete(0));
    }
  } else {
    if (transport_ != nullptr) MEMPLAN_TRY(transport_->Complete(call.stream));
    MEMPLAN_TRY(backend_->Launch(call));
  }
  return observer != nullptr ? observer->After(call) : Status{};
}

Status Executor::Wait(uint32_t index, Observer* observer) noexcept {
  const Call call = MakeCall(index);
  const bool seen = observer != nullptr && !call.operands.empty();
  if (seen) MEMPLAN_TRY(observer->Before(call));
  const uint32_t event = call.attributes->event();
  if (transport_ != nullptr) MEMPLAN_TRY(transport_->Wait(call.stream, event));
  MEMPLAN_TRY(backend_->Wait(call.stream, event));
  return seen ? observer->After(call) : Status{};
}

Status Executor::Test(uint32_t index, Observer* observer,
                      bool& holds) noexcept {
  const Call call = MakeCall(index);
  if (call.operands.empty()) {
    holds = values_[call.attributes->variable()] != 0;
    return {};
  }
  if (observer != nullptr) MEMPLAN_TRY(observer->Before(call));
  // A transfer may write the flag, and reading it has no deadline.
  if (transport_ != nullptr) MEMPLAN_TRY(transport_->Finish({}));
  MEMPLAN_TRY(backend_->ReadFlag(call.stream,
                                 call.operands[IfOp::kCondition].data, holds));
  return observer != nullptr ? observer->After(call) : Status{};
}

Status Executor::Advance(uint32_t& index, Observer* observer) noexcept {
  const uint32_t current = index++;
  const fb::Step& step = program_.steps[current];
  switch (step.op()) {
    case Op::kLoop:
      values_[program_.AttributesOf(step).variable()] = 0;
      return {};
    case Op::kIf: {
      bool holds = false;
      MEMPLAN_TRY(Test(current, observer, holds));
      if (!holds) index = step.partner() + 1;
      return {};
    }
    case Op::kElse:
      index = step.partner() + 1;
      return {};
    case Op::kEnd: {
      const fb::Step& opener = program_.steps[step.partner()];
      if (opener.op() != Op::kLoop) return {};
      const uint32_t variable = program_.AttributesOf(opener).variable();
      if (values_[variable] + 1 < program_.variables[variable].count()) {
        ++values_[variable];
        index = step.partner() + 1;
      }
      return {};
    }
    case Op::kRecord: {
      const uint32_t event = program_.AttributesOf(step).event();
      if (transport_ != nullptr)
        MEMPLAN_TRY(transport_->Record(step.stream(), event));
      return backend_->Record(step.stream(), event);
    }
    case Op::kWait:
      return Wait(current, observer);
    default:
      return Compute(current, observer);
  }
}

Status Executor::Issue(uint32_t begin, uint32_t end,
                       Observer* observer) noexcept {
  for (uint32_t index = begin; index < end;) {
    const uint32_t current = index;
    MEMPLAN_TRY(AtStep(Advance(index, observer), current));
  }
  return {};
}

std::pair<uint32_t, uint32_t> Executor::NextBranch(
    uint32_t begin, uint32_t end) const noexcept {
  uint32_t depth = 0;
  bool branches = false;
  for (uint32_t index = begin; index < end; ++index) {
    const fb::Step& step = program_.steps[index];
    if (OpensRegion(step.op())) {
      ++depth;
      branches |= step.op() == Op::kIf && step.operands().count() > 0;
    } else if (step.op() == Op::kEnd && --depth == 0 && branches) {
      return {step.partner(), index + 1};
    }
  }
  return {end, end};
}

Status Executor::EnqueueSegment(uint32_t begin, uint32_t end) noexcept {
  struct Issuer final : SegmentIssuer {
    Issuer(Executor& of, uint32_t first, uint32_t last)
        : executor(of), begin(first), end(last) {}
    Status Issue() noexcept override {
      return executor.Issue(begin, end, nullptr);
    }

    Executor& executor;
    uint32_t begin;
    uint32_t end;
  } issuer(*this, begin, end);
  // The transport cannot wait for earlier transfers while steps have no effect.
  if (communicates_) MEMPLAN_TRY(transport_->Finish({}));
  bool replayed = false;
  MEMPLAN_TRY(backend_->Enqueue({begin, memory_, program_.variables, values_},
                                issuer, replayed));
  return replayed && communicates_ ? transport_->AwaitReplay() : Status{};
}

Status Executor::IssueEntry(const fb::EntryPoint& entry,
                            Observer* observer) noexcept {
  MEMPLAN_TRY(backend_->Start());
  uint32_t begin = entry.steps()->begin();
  const uint32_t end = begin + entry.steps()->count();
  const bool needs_host = communicates_ && !transport_->enqueues();
  if (observer != nullptr || backend_->runs_on_host() || needs_host) {
    return Issue(begin, end, observer);
  }
  while (begin < end) {
    const auto [branch, after] = NextBranch(begin, end);
    if (begin < branch) MEMPLAN_TRY(EnqueueSegment(begin, branch));
    MEMPLAN_TRY(Issue(branch, after, nullptr));
    begin = after;
  }
  return {};
}

Status Executor::Run(uint32_t entry_point, Observer* observer) noexcept {
  if (!bound_) return {Code::kBadArgument, "no memory is bound"};
  const auto& entries = *program_.table->entry_points();
  if (entry_point >= entries.size()) {
    return {Code::kBadArgument, "the plan has no such entry point"};
  }
  Status status = IssueEntry(*entries[entry_point], observer);
  // Even after a failure, nothing may still be using the caller's memory.
  if (transport_ != nullptr) status = transport_->Finish(status);
  const Status finished = backend_->Finish();
  return status.ok() ? finished : status;
}

Status CopyBytes(Device* device, std::span<const std::byte> from,
                 std::byte* to) {
  if (device != nullptr) return device->Copy(from, to);
  // GCC 12 makes a loop of bytes of std::ranges::copy.
  std::copy(from.begin(), from.end(), to);
  return {};
}

Status InitializeState(const Executor& executor, Device* device) {
  const Program& program = executor.program();
  const Memory& memory = executor.memory();
  const auto state =
      memory.state.first(static_cast<size_t>(program.table->state_bytes()));
  if (device != nullptr) {
    MEMPLAN_TRY(device->Fill(state, std::byte{0}));
  } else {
    std::ranges::fill(state, std::byte{0});
  }
  for (const fb::InitialState& initial :
       AsSpan(program.table->initial_state())) {
    const fb::Buffer& buffer = program.buffers[initial.buffer()];
    if (buffer.size() == 0) continue;
    MEMPLAN_TRY(CopyBytes(
        device, memory.weights.subspan(initial.offset(), buffer.size()),
        &state[buffer.offset()]));
  }
  return {};
}

}  // namespace memplan
