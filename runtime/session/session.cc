#include "runtime/session/session.h"

#include <algorithm>
#include <utility>

#include "runtime/core/executor.h"
#include "runtime/session/port_part.h"
#include "schema/decoder_ports.h"
#include "schema/support/digest.h"
#include "schema/support/error.h"
#include "schema/weights_stamp.h"

namespace memplan {

llvm::Error CheckInput(const std::string& name, DType dtype,
                       std::span<const int64_t> shape, const Array& array) {
  const bool same_type = array.dtype == dtype ||
                         (array.dtype == DType::kF32 && dtype == DType::kBF16);
  if (same_type && std::ranges::equal(array.shape, shape)) {
    return llvm::Error::success();
  }
  return BadInput(
      "input '{0}' has the wrong {1}: the plan takes {2} {3}, not {4} {5}",
      name, same_type ? "shape" : "dtype", std::string(DTypeName(dtype)),
      FormatShape(shape), std::string(DTypeName(array.dtype)),
      FormatShape(array.shape));
}

llvm::Error CheckRunnable(const Plan& plan) {
  for (uint32_t index = 0; index < plan.program_count(); ++index) {
    const Program program = plan.program(index);
    if (program.is_buffer_list()) {
      return BadInput(
          "this plan places a buffer list, which has nothing to run");
    }
    const auto opaque =
        std::ranges::find(program.steps, Op::kOpaque, &fb::Step::op);
    if (opaque == program.steps.end()) continue;
    const auto step = static_cast<uint32_t>(opaque - program.steps.begin());
    const Names names(plan, program);
    if (!names.Operator(step).starts_with("memplan.")) {
      return ToError({Code::kNoKernel, "memplan has no kernel for it", step},
                     &names);
    }
    return BadInput(
        "{0}: quantised weights and caches are sized for planning, and "
        "memplan has no kernel to run them; plan the model unquantised to "
        "run it",
        names.Step(step));
  }
  return llvm::Error::success();
}

llvm::Error FindIntactWeights(const Plan& plan, std::string_view file,
                              std::span<const std::byte>& data) {
  MEMPLAN_RETURN_IF_ERROR(
      ToError(plan.FindWeights(std::as_bytes(std::span(file)), data)));
  Digest digest;
  digest.AddBytes(file.substr(file.size() - data.size()));
  const WeightsStamp stamp(plan.root().weights()->layout_digest(),
                           digest.value());
  if (file.substr(kWeightsLengthBytes).starts_with(stamp.text())) {
    return llvm::Error::success();
  }
  return ToError({Code::kWrongWeights,
                  "the weights have changed since they were written"});
}

Session::Session(const Plan& plan, const SessionOptions& options,
                 std::unique_ptr<Backend> backend)
    : plan_(&plan),
      options_(options),
      backend_(std::move(backend)),
      executor_(plan, options.rank, *backend_,
                options.peers != nullptr ? &link_ : nullptr),
      names_(plan, executor_.program()) {
  ExplainFailuresBy(
      [this](const Status& status) { return ToError(status, &names_); });
}

Session::~Session() {
  Disconnect();
  const char* warning = backend_->report().warning;
  if (warning != nullptr && options_.warn) options_.warn(warning);
  for (const std::span<std::byte> memory : owned_) device().Free(memory);
}

int64_t Session::allocated_bytes() const {
  int64_t bytes = 0;
  for (const std::span<std::byte> memory : owned_) bytes += std::ssize(memory);
  return bytes;
}

llvm::Expected<std::span<std::byte>> Session::Allocate(int64_t bytes,
                                                       const char* purpose,
                                                       bool sparse) {
  std::span<std::byte> memory;
  if (bytes == 0) return memory;
  const int64_t alignment = plan_->base_alignment();
  const Status status = device().Allocate(
      bytes + std::max<int64_t>(alignment - kWorkspaceAlignment, 0), sparse,
      memory);
  if (!status.ok()) {
    std::optional<MemoryUse> use;
    const bool known = device().QueryMemory(use).ok() && use;
    return EnvironmentFailure(
        "cannot allocate {0:N} bytes for the {1}{2}: {3}", bytes, purpose,
        known ? Format(", with {0:N} free", use->free_bytes) : "",
        status.message);
  }
  owned_.push_back(memory);
  const auto address =
      static_cast<int64_t>(reinterpret_cast<uintptr_t>(memory.data()));
  return memory.subspan(RoundUp(address, alignment) - address, bytes);
}

llvm::Error Session::CheckRoom(int64_t weight_bytes) const {
  std::optional<MemoryUse> use;
  MEMPLAN_RETURN_IF_ERROR(ToError(device().QueryMemory(use)));
  const fb::Program& table = *program().table;
  int64_t arena_bytes = 0;
  for (const fb::Pool* pool : *table.pools()) arena_bytes += pool->size();
  const int64_t reserve_bytes = plan_->root().options()->reserve();
  const int64_t needed_bytes = arena_bytes + weight_bytes +
                               table.state_bytes() +
                               backend_->workspace_bytes() + reserve_bytes;
  if (!use || needed_bytes <= use->free_bytes) return llvm::Error::success();
  return EnvironmentFailure(
      "out of device memory on {0}: the plan needs {1:N} bytes (arena {2:N} + "
      "weights {3:N} + state {4:N} + workspace {5:N} + reserve {6:N}), and "
      "{7:N} are free",
      device().name(), needed_bytes, arena_bytes, weight_bytes,
      table.state_bytes(), backend_->workspace_bytes(), reserve_bytes,
      use->free_bytes);
}

llvm::Error Session::TakeMemory() {
  const bool upload = !device().is_host() && !options_.weights_on_device;
  MEMPLAN_RETURN_IF_ERROR(CheckRoom(upload ? std::ssize(options_.weights) : 0));
  const fb::Program& table = *program().table;
  for (const fb::Pool* pool : *table.pools()) {
    MEMPLAN_ASSIGN_OR_RETURN(
        pools_.emplace_back(),
        Allocate(pool->size(), "arena", options_.sparse_arena));
  }
  if (upload) {
    MEMPLAN_ASSIGN_OR_RETURN(const auto weights,
                             Allocate(std::ssize(options_.weights), "weights"));
    MEMPLAN_RETURN_IF_ERROR(
        ToError(device().Copy(options_.weights, weights.data())));
    options_.weights = weights;
    options_.weights_on_device = true;
  }
  MEMPLAN_ASSIGN_OR_RETURN(state_, Allocate(table.state_bytes(), "state"));
  MEMPLAN_ASSIGN_OR_RETURN(const auto workspace,
                           Allocate(backend_->workspace_bytes(), "workspace"));
  for (const fb::Buffer& buffer : program().buffers) {
    if (buffer.space() != Space::kCaller) continue;
    external_.resize(std::max<size_t>(external_.size(), buffer.pool() + 1));
    MEMPLAN_ASSIGN_OR_RETURN(external_[buffer.pool()],
                             Allocate(buffer.size(), "external input"));
  }
  return ToError(
      executor_.Bind({pools_, options_.weights, state_, workspace, external_}));
}

llvm::Expected<std::unique_ptr<Session>> Session::Load(
    const Plan& plan, const SessionOptions& options) {
  std::unique_ptr<Backend> backend;
  MEMPLAN_RETURN_IF_ERROR(
      ToError(options.device->MakeBackend(options.backend, backend)));
  std::unique_ptr<Session> session(
      new Session(plan, options, std::move(backend)));
  MEMPLAN_RETURN_IF_ERROR(
      ToError(session->executor_.Prepare(options.kernels), &session->names_));
  MEMPLAN_RETURN_IF_ERROR(session->TakeMemory());
  MEMPLAN_RETURN_IF_ERROR(session->ResetState());
  MEMPLAN_RETURN_IF_ERROR(session->Select(options.entry_point, options.lane));
  return session;
}

llvm::Error Session::Connect() {
  if (options_.peers == nullptr) return llvm::Error::success();
  return link_.Connect(*options_.peers, *backend_);
}

llvm::Error Session::Select(uint32_t entry_point, int64_t lane,
                            RowScalars row) {
  options_.entry_point = entry_point;
  options_.lane = lane;
  for (const auto& [name, value] : {std::pair{decoder_ports::kLane, lane},
                                    {decoder_ports::kRow, row.row},
                                    {decoder_ports::kCleared, row.cleared}}) {
    if (const auto variable = plan_->FindScalar(program(), name))
      MEMPLAN_RETURN_IF_ERROR(ToError(executor_.SetScalar(*variable, value)));
  }
  return llvm::Error::success();
}

llvm::Error Session::ResetState() {
  return ToError(InitializeState(executor_, &device()));
}

llvm::Error Session::SetInputs(std::span<const Array> inputs) {
  const auto ports = AsSpan(entry().inputs());
  if (inputs.size() != ports.size()) {
    return BadInput("the plan takes {0} inputs, not {1}", ports.size(),
                    inputs.size());
  }
  for (size_t i = 0; i < ports.size(); ++i) {
    const TensorRef target = executor_.Resolve(ports[i].operand());
    MEMPLAN_RETURN_IF_ERROR(CheckInput(names_.Text(ports[i].name()),
                                       target.dtype, target.shape, inputs[i]));
    const ByteRange extent = ExtentFromData(target);
    std::vector<std::byte> staged(extent.size());
    std::byte* const origin = staged.data() - extent.begin;
    if (inputs[i].dtype == target.dtype) {
      UnpackArray(inputs[i], target, origin);
    } else {
      UnpackArray(RoundToBF16(inputs[i]), target, origin);
    }
    MEMPLAN_RETURN_IF_ERROR(
        ToError(device().Copy(staged, target.data + extent.begin)));
  }
  return llvm::Error::success();
}

llvm::Expected<std::vector<std::byte>> Session::Download(
    std::span<const std::byte> memory) const {
  std::vector<std::byte> bytes(memory.size());
  MEMPLAN_RETURN_IF_ERROR(ToError(device().Copy(memory, bytes.data())));
  return bytes;
}

llvm::Expected<Array> Session::ReadPort(const fb::Port& port) const {
  const TensorRef source = executor_.Resolve(port.operand());
  if (device().is_host()) return PackArray(source, source.data);
  const ByteRange extent = ExtentFromData(source);
  MEMPLAN_ASSIGN_OR_RETURN(
      const auto staged,
      Download({source.data + extent.begin, source.data + extent.end}));
  return PackArray(source, staged.data() - extent.begin);
}

llvm::Expected<std::optional<Array>> Session::ReadOutput(uint32_t index) const {
  const fb::Port& port = *entry().outputs()->Get(index);
  if (port.operand().access() == Access::kAbsent) return std::nullopt;
  MEMPLAN_ASSIGN_OR_RETURN(Array array, ReadPort(port));
  return PortPart(*plan_, options_.rank, options_.entry_point,
                  PortSide::kOutput, index)
      .WithoutPadding(std::move(array));
}

llvm::Expected<Outputs> Session::ReadOutputs() const {
  Outputs outputs;
  for (uint32_t i = 0; i < entry().outputs()->size(); ++i) {
    MEMPLAN_ASSIGN_OR_RETURN(outputs.emplace_back(), ReadOutput(i));
  }
  return outputs;
}

}  // namespace memplan
