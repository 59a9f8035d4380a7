#include "profiler/measure/session.h"

#include <algorithm>
#include <utility>

#include "runtime/cpu/cpu_backend.h"
#include "schema/error.h"

namespace memplan {

llvm::Error CheckInput(const Plan& plan, const Program& program,
                       const fb::Port& port, const Array& array) {
  const Layout wanted = program.LayoutOf(port.operand());
  const bool same_type =
      array.dtype == wanted.dtype ||
      (array.dtype == DType::kF32 && wanted.dtype == DType::kBF16);
  if (same_type && std::ranges::equal(array.shape, wanted.shape)) {
    return llvm::Error::success();
  }
  return BadInput(
      "input '{0}' has the wrong {1}: the plan takes {2} {3}, not {4} {5}",
      Printable(plan.string(port.name())), same_type ? "shape" : "dtype",
      std::string(DTypeName(wanted.dtype)), FormatShape(wanted.shape),
      std::string(DTypeName(array.dtype)), FormatShape(array.shape));
}

Session::Session(const Plan& plan, const SessionOptions& options)
    : plan_(&plan),
      options_(options),
      backend_(MakeCpuBackend()),
      executor_(plan, options.rank, *backend_),
      names_(plan, executor_.program()) {}

llvm::Expected<std::span<std::byte>> Session::Allocate(int64_t bytes,
                                                       int64_t alignment,
                                                       const char* purpose,
                                                       bool sparse) {
  MEMPLAN_ASSIGN_OR_RETURN(Pages pages,
                           Pages::Map(bytes, alignment, purpose, sparse));
  return owned_.emplace_back(std::move(pages)).bytes();
}

llvm::Expected<std::unique_ptr<Session>> Session::Load(
    const Plan& plan, const SessionOptions& options) {
  std::unique_ptr<Session> session(new Session(plan, options));
  Session& s = *session;
  MEMPLAN_RETURN_IF_ERROR(
      ToError(s.executor_.Prepare(options.kernels), &s.names_));
  const fb::Program& table = *s.program().table;
  for (const fb::Pool* pool : *table.pools()) {
    MEMPLAN_ASSIGN_OR_RETURN(s.pools_.emplace_back(),
                             s.Allocate(pool->size(), plan.base_alignment(),
                                        "arena", options.sparse_arena));
  }
  MEMPLAN_ASSIGN_OR_RETURN(
      s.state_,
      s.Allocate(table.state_bytes(), plan.base_alignment(), "state"));
  MEMPLAN_ASSIGN_OR_RETURN(const auto workspace,
                           s.Allocate(s.backend_->workspace_bytes(),
                                      kWorkspaceAlignment, "workspace"));
  MEMPLAN_RETURN_IF_ERROR(ToError(
      s.executor_.Bind({s.pools_, options.weights, s.state_, workspace})));
  s.ResetState();
  return session;
}

void Session::ResetState() {
  InitializeState(program(), options_.weights, state_);
}

llvm::Error Session::SetInputs(std::span<const Array> inputs) {
  const auto ports = AsSpan(entry().inputs());
  if (inputs.size() != ports.size()) {
    return BadInput("the plan takes {0} inputs, not {1}", ports.size(),
                    inputs.size());
  }
  for (size_t i = 0; i < ports.size(); ++i) {
    MEMPLAN_RETURN_IF_ERROR(CheckInput(*plan_, program(), ports[i], inputs[i]));
    const TensorRef target = executor_.Resolve(ports[i].operand());
    if (inputs[i].dtype == target.dtype) {
      UnpackArray(inputs[i], target, target.data);
    } else {
      UnpackArray(RoundToBF16(inputs[i]), target, target.data);
    }
  }
  return llvm::Error::success();
}

Array Session::ReadPort(const fb::Port& port) const {
  const TensorRef source = executor_.Resolve(port.operand());
  return PackArray(source, source.data);
}

Outputs Session::ReadOutputs() const {
  Outputs outputs;
  for (const fb::Port& port : AsSpan(entry().outputs())) {
    outputs.emplace_back();
    if (port.operand().access() != Access::kAbsent) {
      outputs.back() = ReadPort(port);
    }
  }
  return outputs;
}

}  // namespace memplan
