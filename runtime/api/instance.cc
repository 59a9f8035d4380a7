#include "runtime/api/instance.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <functional>
#include <memory>
#include <new>
#include <utility>

#include "runtime/api/arguments.h"
#include "runtime/core/assertion.h"
#include "runtime/core/host_access.h"
#include "schema/byte_runs.h"

namespace memplan::api {
namespace {

using Region = std::span<std::byte>;

// Takes `count` elements from the front of aligned storage.
template <typename T>
std::span<T> Carve(std::byte*& next, size_t count) {
  static_assert(alignof(T) == alignof(void*));
  T* const first = reinterpret_cast<T*>(next);
  std::uninitialized_value_construct_n(first, count);
  next += count * sizeof(T);
  return {first, count};
}

// The caller's structs may be longer than this version's.
const memplan_kernel* KernelAt(const memplan_options& options, uint32_t index) {
  return reinterpret_cast<const memplan_kernel*>(
      reinterpret_cast<const std::byte*>(options.kernels) +
      index * options.kernels->size);
}

Status CallKernel(const Call& call, void* context) noexcept {
  const auto& kernel = *static_cast<const memplan_kernel*>(context);
  const char* failure =
      kernel.run(reinterpret_cast<const memplan_call*>(&call), kernel.context);
  return failure == nullptr ? Status{} : Status{Code::kBackendFailed, failure};
}

Status TakeRegions(const memplan_region* given, uint32_t count,
                   std::span<Region> regions, const char* message) {
  MEMPLAN_TRY(Expect(
      count == regions.size() && (count == 0 || given != nullptr), message));
  std::transform(given, given + count, regions.begin(), BytesOf);
  return {};
}

bool Overlap(Region a, Region b) {
  const std::less<> before;
  return !a.empty() && !b.empty() && before(a.data(), b.data() + b.size()) &&
         before(b.data(), a.data() + a.size());
}

// Of the bytes that the plan uses.
bool RegionsOverlap(const Executor& executor, int64_t workspace_bytes) {
  const Memory& memory = executor.memory();
  const fb::Program& table = *executor.program().table;
  const Region state = memory.state.first(table.state_bytes());
  const Region workspace = memory.workspace.first(workspace_bytes);
  for (uint32_t i = 0; i < memory.pools.size(); ++i) {
    const Region arena = memory.pools[i].first(table.pools()->Get(i)->size());
    if (Overlap(arena, state) || Overlap(arena, workspace)) return true;
  }
  return Overlap(state, workspace);
}

}  // namespace

Status Instance::Measure(const memplan_plan* plan,
                         const memplan_options* options, size_t& bytes) {
  MEMPLAN_TRY(ExpectStruct(options, offsetof(memplan_options, stream)));
  MEMPLAN_TRY(ExpectRank(plan, options->rank));
  MEMPLAN_TRY(
      Expect(options->backend != nullptr, "the options name no backend"));
  if (options->kernel_count > 0) MEMPLAN_TRY(ExpectStruct(options->kernels));
  for (uint32_t i = 0; i < options->kernel_count; ++i) {
    const memplan_kernel* kernel = KernelAt(*options, i);
    MEMPLAN_TRY(ExpectStruct(kernel));
    MEMPLAN_TRY(Expect(kernel->name != nullptr && kernel->run != nullptr,
                       "a kernel has no name or no function"));
  }
  const Program program = PlanOf(plan).ProgramOfRank(options->rank);
  bytes = alignof(Instance) - 1 + sizeof(Instance) +
          sizeof(Region) * (size_t{program.table->pools()->size()} +
                            ExternalCount(program)) +
          (sizeof(Kernel) + sizeof(memplan_kernel)) * options->kernel_count;
  return {};
}

Status Instance::Place(const memplan_plan* plan, const memplan_options* options,
                       std::span<std::byte> storage, Instance*& instance) {
  size_t bytes = 0;
  MEMPLAN_TRY(Measure(plan, options, bytes));
  MEMPLAN_TRY(Expect(storage.size() >= bytes,
                     "the storage is smaller than memplan_instance_bytes"));
  void* place = storage.data();
  std::align(alignof(Instance), sizeof(Instance), place, bytes);
  instance = new (place) Instance(plan, *options);
  return {};
}

Instance::Instance(const memplan_plan* plan, const memplan_options& options)
    : plan_(PlanOf(plan)), rank_(options.rank), maker_(options.backend) {
  const Program program = plan_.ProgramOfRank(rank_);
  auto* next = reinterpret_cast<std::byte*>(this + 1);
  pools_ = Carve<Region>(next, program.table->pools()->size());
  externals_ = Carve<Region>(next, ExternalCount(program));
  kernels_ = Carve<Kernel>(next, options.kernel_count);
  given_kernels_ = Carve<memplan_kernel>(next, options.kernel_count);
  for (uint32_t i = 0; i < options.kernel_count; ++i) {
    given_kernels_[i] = *KernelAt(options, i);
    kernels_[i] = {given_kernels_[i].name, CallKernel, &given_kernels_[i]};
  }
}

Status Instance::Start(const memplan_options& options) {
  if (maker_->open_device != nullptr) {
    MEMPLAN_TRY(maker_->open_device(maker_->ordinal, device_));
  }
  // The fields that the caller's struct lacks are zero.
  memplan_options whole = {};
  std::memcpy(&whole, &options, std::min(options.size, sizeof whole));
  MEMPLAN_TRY(maker_->make(device_,
                           {.allow_tf32 = whole.allow_tf32,
                            .threads = whole.threads,
                            .stream = whole.stream,
                            .no_graphs = whole.no_graphs},
                           backend_));
  Transport* transport = nullptr;
  if (options.world != nullptr) {
    MEMPLAN_TRY(options.world->Connect(HandleOf(plan_), rank_, device_,
                                       *backend_, transport));
    world_ = options.world;
  }
  return executor_.emplace(plan_, rank_, *backend_, transport)
      .Prepare(kernels_);
}

Instance::~Instance() {
  if (world_ != nullptr) world_->Disconnect(rank_);
  if (backend_ != nullptr) maker_->destroy(backend_);
}

Status Instance::Bind(const memplan_memory* memory) {
  bound_ = false;
  MEMPLAN_TRY(ExpectStruct(memory));
  MEMPLAN_TRY(TakeRegions(memory->arenas, memory->arena_count, pools_,
                          "the plan has another number of arenas"));
  MEMPLAN_TRY(TakeRegions(memory->externals, memory->external_count, externals_,
                          "the plan has another number of external inputs"));
  // The whole file would pass for its data, and give wrong numbers.
  const int64_t weight_bytes = plan_.WeightsRange(rank_).size();
  MEMPLAN_TRY(Expect(
      weight_bytes == 0 || std::cmp_equal(memory->weight_bytes, weight_bytes),
      "weight_bytes is not the plan's; use memplan_find_weights"));
  MEMPLAN_TRY(executor_->Bind(
      {pools_, BytesAt(memory->weights, memory->weight_bytes),
       BytesOf(memory->state), BytesOf(memory->workspace), externals_}));
  MEMPLAN_TRY(Expect(!RegionsOverlap(*executor_, workspace_bytes()),
                     "the state or the workspace overlaps another region"));
  if (!ever_bound_ && !memory->keep_state) {
    MEMPLAN_TRY(InitializeState(*executor_, device_));
  }
  ever_bound_ = true;
  bound_ = true;
  return {};
}

Status Instance::ExpectBound() const {
  return Expect(bound_, "no memory is bound");
}

Status Instance::ResetState() {
  MEMPLAN_TRY(ExpectBound());
  return InitializeState(*executor_, device_);
}

Status Instance::SetScalar(const char* name, int64_t value) {
  const std::optional<uint32_t> variable =
      plan_.FindScalar(executor_->program(), name != nullptr ? name : "");
  MEMPLAN_TRY(Expect(variable.has_value(), "the plan has no such scalar"));
  return executor_->SetScalar(*variable, value);
}

Status Instance::Run(uint32_t entry) {
  MEMPLAN_TRY(ExpectBound());
  return executor_->Run(entry);
}

Status Instance::FindPort(PortName name, const fb::Port*& port) const {
  const auto& entries = *executor_->program().table->entry_points();
  MEMPLAN_TRY(
      Expect(name.entry < entries.size(), "the plan has no such entry point"));
  const fb::EntryPoint& entry = *entries[name.entry];
  const auto ports = AsSpan(name.is_input ? entry.inputs() : entry.outputs());
  MEMPLAN_TRY(Expect(name.index < ports.size(),
                     name.is_input ? "the entry point has no such input"
                                   : "the entry point has no such output"));
  port = &ports[name.index];
  return {};
}

Status Instance::DescribePort(PortName name, memplan_tensor* tensor) const {
  const fb::Port* port = nullptr;
  MEMPLAN_TRY(FindPort(name, port));
  return Describe(
      bound_ ? executor_->Resolve(port->operand())
             : TensorRef{executor_->program().LayoutOf(port->operand())},
      TextOf(plan_, port->name()), tensor);
}

Status Instance::CopyPort(PortName name, std::span<std::byte> host) const {
  MEMPLAN_TRY(ExpectBound());
  memplan_tensor tensor = {sizeof tensor};
  MEMPLAN_TRY(DescribePort(name, &tensor));
  MEMPLAN_TRY(Expect(host.size() == tensor.bytes,
                     "the number of bytes is not the tensor's"));
  if (host.empty()) return {};
  const Layout layout{static_cast<DType>(tensor.dtype),
                      {tensor.shape, tensor.axis_count},
                      {tensor.strides, tensor.axis_count}};
  Status status;
  std::byte* next = host.data();
  ForEachByteRun(layout, [&](int64_t offset, int64_t size_bytes) {
    std::byte* const run = static_cast<std::byte*>(tensor.data) + offset;
    const auto size = static_cast<size_t>(size_bytes);
    if (status.ok()) {
      status = name.is_input ? CopyBytes(device_, {next, size}, run)
                             : CopyBytes(device_, {run, size}, next);
    }
    next += size;
  });
  return status;
}

memplan_code Instance::ReportStep(Status status, memplan_error* error) const {
  if (!status.step) return Report(status, error);
  const Program program = plan_.ProgramOfRank(rank_);
  const fb::Step& step = program.steps[*status.step];
  status.message = MessageOf(status, program);
  return Report(
      status, error,
      step.op() == Op::kOpaque
          ? program.AttributesOf(step).kernel()->c_str()
          : TextOf(plan_, program.table->origins()->Get(step.origin())->op()));
}

}  // namespace memplan::api
