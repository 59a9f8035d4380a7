#include "profiler/measure/tracer.h"

#include <algorithm>

#include "profiler/verify/lives.h"

namespace memplan {

Tracer::Tracer(const Session& session, Findings& findings)
    : session_(session), findings_(findings), marks_(session.pools().size()) {
  for (const fb::Port& input : AsSpan(session.entry().inputs())) {
    OnWrite(input.operand(), std::nullopt);
  }
}

std::optional<ByteRange> Tracer::AddressesOf(const fb::Operand& operand) const {
  const Program& program = session_.program();
  const TensorRef tensor = session_.executor().Resolve(operand);
  if (tensor.data == nullptr) return std::nullopt;
  const fb::Buffer& buffer = program.buffers[program.BufferOf(operand)];
  if (buffer.space() != Space::kArena) return std::nullopt;
  const int64_t at = tensor.data - session_.pools()[buffer.pool()].data();
  const ByteRange extent = ExtentFromData(tensor);
  return ByteRange{at + extent.begin, at + extent.end};
}

AddressMap<Tracer::Mark>& Tracer::MarksOf(uint32_t buffer) {
  return marks_[session_.program().buffers[buffer].pool()];
}

void Tracer::OnRead(const fb::Operand& operand, std::optional<uint32_t> step) {
  const std::optional<ByteRange> bytes = AddressesOf(operand);
  if (!bytes) return;
  const Names& names = session_.names();
  const auto who = [&](std::optional<uint32_t> actor) {
    return actor ? names.Step(*actor) : "the caller";
  };
  const uint32_t buffer = session_.program().BufferOf(operand);
  const auto latest = latest_.find(buffer);
  if (latest == latest_.end()) {
    findings_.Add("{0} read '{1}', which nothing had written", who(step),
                  names.Buffer(buffer));
    return;
  }
  ObservedValue& value = values_[latest->second];
  value.last = time_;
  MarksOf(buffer).ForEach(*bytes, [&](const Mark& mark, ByteRange shared) {
    // Older marks lie in the holes of a strided view.
    if (mark.value == latest->second || mark.time < value.first) return;
    if (mark.value < latest->second && mark.time == value.first) return;
    findings_.Add(
        "{0} read '{1}' after {2} had written '{3}' over bytes [{4}, {5})",
        who(step), names.Buffer(buffer), who(mark.step),
        names.Buffer(values_[mark.value].buffer), shared.begin, shared.end);
  });
}

void Tracer::OnWrite(const fb::Operand& operand, std::optional<uint32_t> step) {
  const std::optional<ByteRange> bytes = AddressesOf(operand);
  if (!bytes) return;
  const Program& program = session_.program();
  const uint32_t buffer = program.BufferOf(operand);
  // A loop that fills a buffer slice by slice repeats its first write.
  const bool starts_anew =
      operand.version() == 0 &&
      std::ranges::none_of(program.TermsOf(operand), [&](const fb::Term& term) {
        return program.variables[term.variable()].kind() ==
                   fb::VariableKind::kLoopIndex &&
               session_.executor().value(term.variable()) > 0;
      });
  if (starts_anew || !latest_.contains(buffer)) {
    latest_[buffer] = values_.size();
    values_.push_back({buffer, *bytes, time_});
  }
  ObservedValue& value = values_[latest_[buffer]];
  value.bytes = {std::min(value.bytes.begin, bytes->begin),
                 std::max(value.bytes.end, bytes->end)};
  value.last = time_;
  MarksOf(buffer).Claim(*bytes, {latest_[buffer], time_, step});
}

// Writes first: a step's results and inputs exist together, so a result placed
// on an input of its own step spoils that input too.
Status Tracer::Before(const Call& call) noexcept {
  const Program& program = session_.program();
  const auto operands = program.OperandsOf(program.steps[call.step]);
  for (const fb::Operand& operand : operands) {
    if (operand.access() == Access::kUpdate) OnRead(operand, call.step);
    if (Writes(operand.access())) OnWrite(operand, call.step);
  }
  for (const fb::Operand& operand : operands) {
    if (operand.access() == Access::kRead) OnRead(operand, call.step);
  }
  return {};
}

Status Tracer::After(const Call& /*call*/) noexcept {
  ++time_;
  return {};
}

std::vector<ObservedValue> Tracer::Finish() {
  for (const auto* ports :
       {session_.entry().inputs(), session_.entry().outputs()}) {
    for (const fb::Port& port : AsSpan(ports)) {
      if (Reads(port.operand().access())) OnRead(port.operand(), std::nullopt);
    }
  }
  for (const fb::Port& port : UnchangedInputs(session_.entry())) {
    OnRead(port.operand(), std::nullopt);
  }
  return std::move(values_);
}

Reaper::Reaper(const Session& session, const Program& traced,
               std::span<const ObservedValue> values, Action action)
    : action_(std::move(action)) {
  for (const ObservedValue& value : values) {
    const fb::Buffer& buffer = session.program().buffers[value.buffer];
    const int64_t moved =
        buffer.offset() - traced.buffers[value.buffer].offset();
    deaths_.emplace_back(value.last,
                         session.pools()[buffer.pool()].subspan(
                             value.bytes.begin + moved, value.bytes.size()));
  }
  std::ranges::sort(deaths_, std::greater<>(), &Death::first);
}

Status Reaper::After(const Call& /*call*/) noexcept {
  for (; !deaths_.empty() && deaths_.back().first == time_;
       deaths_.pop_back()) {
    MEMPLAN_TRY(action_(deaths_.back().second));
  }
  ++time_;
  return {};
}

Reaper Poisoner(const Session& session, std::span<const ObservedValue> values) {
  return {session, session.program(), values,
          [&session](std::span<std::byte> dead) -> Status {
            MEMPLAN_TRY(session.backend().Finish());
            return session.device().Fill(dead, kPoison);
          }};
}

Runner::Instrument PoisoningInstrument() {
  return [values = std::optional<std::vector<ObservedValue>>()](
             Session& session,
             std::span<const Array> inputs) mutable -> llvm::Error {
    for (const std::span<std::byte> pool : session.pools()) {
      MEMPLAN_RETURN_IF_ERROR(ToError(session.device().Fill(pool, kPoison)));
    }
    MEMPLAN_RETURN_IF_ERROR(session.SetInputs(inputs));
    if (values) {
      Reaper poisoner = Poisoner(session, *values);
      return ToError(session.Run(&poisoner), &session.names());
    }
    Findings findings;
    Tracer tracer(session, findings);
    MEMPLAN_RETURN_IF_ERROR(ToError(session.Run(&tracer), &session.names()));
    values = tracer.Finish();
    if (findings.messages().empty()) return llvm::Error::success();
    return BadInput("the plan is at fault: {0}", findings.messages()[0]);
  };
}

}  // namespace memplan
