#include "runtime/session/direct_call.h"

#include <algorithm>
#include <functional>

#include "llvm/ADT/ScopeExit.h"
#include "runtime/session/port_part.h"
#include "schema/support/error.h"

namespace memplan {
namespace {

bool ShareBytes(std::span<const std::byte> a, std::span<const std::byte> b) {
  const std::less<> before;
  return before(a.data(), b.data() + b.size()) &&
         before(b.data(), a.data() + a.size());
}

bool AnOutputOverlaps(const CallerTensors& tensors) {
  for (size_t i = 0; i < tensors.outputs.size(); ++i) {
    const auto overlaps = [&](std::span<const std::byte> other) {
      return ShareBytes(tensors.outputs[i], other);
    };
    if (std::ranges::any_of(tensors.inputs, overlaps) ||
        std::ranges::any_of(tensors.outputs.first(i), overlaps)) {
      return true;
    }
  }
  return false;
}

// Whether the operand is all of a buffer that lasts one call, in C order.
bool FillsItsBuffer(const Program& program, const fb::Operand& operand) {
  if (operand.access() == Access::kAbsent) return false;
  const fb::Buffer& buffer = program.buffers[program.BufferOf(operand)];
  const Layout layout = program.LayoutOf(operand);
  return (buffer.space() == Space::kArena ||
          buffer.space() == Space::kCaller) &&
         buffer.size() > 0 && IsContiguous(layout) &&
         Extent(layout).size() == buffer.size();
}

}  // namespace

std::optional<DirectCall> DirectCall::Of(Session& session,
                                         uint32_t entry_point) {
  const Plan& plan = session.plan();
  if (session.options().peers != nullptr || !session.device().is_host())
    return std::nullopt;
  DirectCall call(session, entry_point);
  for (const auto& [side, count] :
       {std::pair{PortSide::kInput, call.inputs_.size()},
        {PortSide::kOutput, call.outputs_.size()}}) {
    for (uint32_t i = 0; i < count; ++i) {
      if (!PortPart(plan, 0, entry_point, side, i).is_whole())
        return std::nullopt;
    }
  }
  return call;
}

DirectCall::DirectCall(Session& session, uint32_t entry_point)
    : session_(&session),
      entry_point_(entry_point),
      addresses_(session.program().buffers.size()) {
  const Program& program = session.program();
  const fb::EntryPoint& entry =
      *program.table->entry_points()->Get(entry_point);
  std::vector<int64_t> alignments(program.buffers.size());
  for (const fb::View& view : program.views) {
    int64_t& alignment = alignments[view.buffer()];
    alignment = std::max<int64_t>(alignment, ElementBytes(view.dtype()));
  }
  std::vector<bool> written(program.buffers.size());
  for (const fb::Step& step :
       program.steps.subspan(entry.steps()->begin(), entry.steps()->count())) {
    for (const fb::Operand& operand : program.OperandsOf(step)) {
      if (Writes(operand.access())) written[program.BufferOf(operand)] = true;
    }
  }
  const auto describe = [&](const fb::Operand& operand, bool writable) {
    const bool moves = FillsItsBuffer(program, operand) &&
                       (writable || !written[program.BufferOf(operand)]);
    return Port{&operand, moves ? alignments[program.BufferOf(operand)] : 0};
  };
  for (const fb::Port& port : AsSpan(entry.inputs()))
    inputs_.push_back(describe(port.operand(), /*writable=*/false));
  for (const fb::Port& port : AsSpan(entry.outputs()))
    outputs_.push_back(describe(port.operand(), /*writable=*/true));
}

void DirectCall::Move(const Port& port, const std::byte* data) {
  if (port.alignment == 0 ||
      reinterpret_cast<uintptr_t>(data) % port.alignment != 0) {
    return;
  }
  std::byte*& address = addresses_[session_->program().BufferOf(*port.operand)];
  // An input moves only if no step writes it.
  if (address == nullptr) address = const_cast<std::byte*>(data);
}

llvm::Error DirectCall::Run(const CallerTensors& tensors, int64_t lane) {
  MEMPLAN_RETURN_IF_ERROR(session_->Select(entry_point_, lane));
  Executor& executor = session_->executor();
  std::ranges::fill(addresses_, nullptr);
  if (!AnOutputOverlaps(tensors)) {
    // Outputs first: an input that shares a buffer with one is copied there.
    for (size_t i = 0; i < outputs_.size(); ++i)
      Move(outputs_[i], tensors.outputs[i].data());
    for (size_t i = 0; i < inputs_.size(); ++i)
      Move(inputs_[i], tensors.inputs[i].data());
  }
  executor.Relocate(addresses_);
  const auto move_back = llvm::make_scope_exit([&] { executor.Relocate({}); });
  for (size_t i = 0; i < inputs_.size(); ++i) {
    const TensorRef port = executor.Resolve(*inputs_[i].operand);
    const std::span<const std::byte> given = tensors.inputs[i];
    if (!given.empty() && port.data != given.data())
      UnpackBytes(given.data(), port, port.data);
  }
  MEMPLAN_RETURN_IF_ERROR(ToError(session_->Run(), &session_->names()));
  for (size_t i = 0; i < outputs_.size(); ++i) {
    const TensorRef port = executor.Resolve(*outputs_[i].operand);
    const std::span<std::byte> wanted = tensors.outputs[i];
    if (!wanted.empty() && port.data != wanted.data())
      PackBytes(port, port.data, wanted.data());
  }
  return llvm::Error::success();
}

}  // namespace memplan
