// The C API's functions on instances, and on the calls of kernels.

#include <algorithm>
#include <cstring>
#include <functional>
#include <memory>
#include <new>
#include <optional>
#include <span>
#include <utility>

#include "runtime/api/arguments.h"
#include "runtime/api/handles.h"
#include "runtime/core/executor.h"
#include "runtime/core/plan.h"
#include "schema/layout.h"

namespace memplan::api {
namespace {

using Region = std::span<std::byte>;

// Takes `count` elements from the front of aligned storage. The types with the
// widest alignment must be taken first.
template <typename T>
std::span<T> Carve(std::byte*& next, size_t count) {
  static_assert(alignof(T) <= alignof(int64_t));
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

// An executor in the caller's storage, as the C API has it.
// Its arrays follow it in the storage.
class alignas(int64_t) Instance {
 public:
  static Status Measure(const memplan_plan* plan,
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
            sizeof(int64_t) * program.variables.size() +
            sizeof(TensorRef) * MostOperands(program) +
            sizeof(Region) * (size_t{program.table->pools()->size()} +
                              ExternalCount(program)) +
            (sizeof(Kernel) + sizeof(memplan_kernel)) * options->kernel_count;
    return {};
  }

  // Leaves the instance to be started, and then destroyed in place.
  static Status Place(const memplan_plan* plan, const memplan_options* options,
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

  Status Start(const memplan_options& options) {
    if (maker_->open_device != nullptr) {
      MEMPLAN_TRY(maker_->open_device(maker_->ordinal, device_));
    }
    // The fields that the caller's struct lacks are zero.
    memplan_options whole = {};
    std::memcpy(&whole, &options, std::min(options.size, sizeof whole));
    backend_ = maker_->ready;
    if (backend_ == nullptr) {
      MEMPLAN_TRY(maker_->make(device_,
                               {.allow_tf32 = whole.allow_tf32,
                                .threads = whole.threads,
                                .stream = whole.stream,
                                .no_graphs = whole.no_graphs},
                               backend_));
    }
    Transport* transport = nullptr;
    if (options.world != nullptr) {
      MEMPLAN_TRY(options.world->Connect(HandleOf(plan_), rank_, device_,
                                         *backend_, transport));
      world_ = options.world;
    }
    return executor_.emplace(plan_, rank_, *backend_, registers_, transport)
        .Prepare(kernels_);
  }

  Instance(const Instance&) = delete;
  Instance& operator=(const Instance&) = delete;
  ~Instance() {
    if (world_ != nullptr) world_->Disconnect(rank_);
    if (backend_ != nullptr && backend_ != maker_->ready)
      maker_->destroy(backend_);
  }

  int64_t workspace_bytes() const { return backend_->workspace_bytes(); }
  const char* warning() const { return backend_->report().warning; }
  Status Bind(const memplan_memory* memory) {
    bound_ = false;
    MEMPLAN_TRY(ExpectStruct(memory));
    MEMPLAN_TRY(TakeRegions(memory->arenas, memory->arena_count, pools_,
                            "the plan has another number of arenas"));
    MEMPLAN_TRY(TakeRegions(memory->externals, memory->external_count,
                            externals_,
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

  Status ResetState() {
    MEMPLAN_TRY(ExpectBound());
    return InitializeState(*executor_, device_);
  }

  Status SetScalar(const char* name, int64_t value) {
    const std::optional<uint32_t> variable =
        plan_.FindScalar(executor_->program(), name != nullptr ? name : "");
    MEMPLAN_TRY(Expect(variable.has_value(), "the plan has no such scalar"));
    return executor_->SetScalar(*variable, value);
  }

  Status Run(uint32_t entry) {
    MEMPLAN_TRY(ExpectBound());
    return executor_->Run(entry);
  }

  struct PortName {
    uint32_t entry = 0;
    bool is_input = false;
    uint32_t index = 0;
  };
  Status DescribePort(PortName name, memplan_tensor* tensor) const {
    const fb::Port* port = nullptr;
    MEMPLAN_TRY(FindPort(name, port));
    return Describe(
        bound_ ? executor_->Resolve(port->operand())
               : TensorRef{executor_->program().LayoutOf(port->operand())},
        TextOf(plan_, port->name()), tensor);
  }

  // To an input from `host`, or from an output to it.
  Status CopyPort(PortName name, std::span<std::byte> host) const {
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

  // Names the operator of the status's step, if it has one.
  memplan_code ReportStep(Status status, memplan_error* error) const {
    if (!status.step) return Report(status, error);
    const Program program = plan_.ProgramOfRank(rank_);
    const fb::Step& step = program.steps[*status.step];
    status.message = MessageOf(status, program);
    return Report(
        status, error,
        step.op() == Op::kOpaque
            ? program.AttributesOf(step).kernel()->c_str()
            : TextOf(plan_,
                     program.table->origins()->Get(step.origin())->op()));
  }

 private:
  Instance(const memplan_plan* plan, const memplan_options& options)
      : plan_(PlanOf(plan)), rank_(options.rank), maker_(options.backend) {
    const Program program = plan_.ProgramOfRank(rank_);
    auto* next = reinterpret_cast<std::byte*>(this + 1);
    registers_.values = Carve<int64_t>(next, program.variables.size());
    registers_.operands = Carve<TensorRef>(next, MostOperands(program));
    pools_ = Carve<Region>(next, program.table->pools()->size());
    externals_ = Carve<Region>(next, ExternalCount(program));
    kernels_ = Carve<Kernel>(next, options.kernel_count);
    given_kernels_ = Carve<memplan_kernel>(next, options.kernel_count);
    for (uint32_t i = 0; i < options.kernel_count; ++i) {
      given_kernels_[i] = *KernelAt(options, i);
      kernels_[i] = {given_kernels_[i].name, CallKernel, &given_kernels_[i]};
    }
  }

  Status ExpectBound() const { return Expect(bound_, "no memory is bound"); }

  Status FindPort(PortName name, const fb::Port*& port) const {
    const auto& entries = *executor_->program().table->entry_points();
    MEMPLAN_TRY(Expect(name.entry < entries.size(),
                       "the plan has no such entry point"));
    const fb::EntryPoint& entry = *entries[name.entry];
    const auto ports = AsSpan(name.is_input ? entry.inputs() : entry.outputs());
    MEMPLAN_TRY(Expect(name.index < ports.size(),
                       name.is_input ? "the entry point has no such input"
                                     : "the entry point has no such output"));
    port = &ports[name.index];
    return {};
  }

  Plan plan_;
  uint32_t rank_;
  const memplan_backend* maker_;
  Device* device_ = nullptr;
  Backend* backend_ = nullptr;
  // Null until it is connected.
  memplan_world* world_ = nullptr;
  Registers registers_;
  std::optional<Executor> executor_;
  std::span<std::span<std::byte>> pools_;
  std::span<std::span<std::byte>> externals_;
  std::span<Kernel> kernels_;
  std::span<memplan_kernel> given_kernels_;
  bool ever_bound_ = false;
  bool bound_ = false;
};

Instance* InstanceOf(memplan_instance* handle) {
  return reinterpret_cast<Instance*>(handle);
}

const Instance* InstanceOf(const memplan_instance* handle) {
  return reinterpret_cast<const Instance*>(handle);
}

template <typename Handle, typename Method, typename... Arguments>
memplan_code Invoke(Handle* handle, memplan_error* error, Method method,
                    Arguments... arguments) {
  if (handle == nullptr) {
    return Report({Code::kBadArgument, "the instance is null"}, error);
  }
  const Status status = (InstanceOf(handle)->*method)(arguments...);
  return InstanceOf(handle)->ReportStep(status, error);
}

// A backend's containers throw when memory runs out, and C cannot catch.
Status StartWithinMemory(Instance& instance, const memplan_options& options) {
#if __cpp_exceptions
  try {
    return instance.Start(options);
  } catch (const std::exception&) {
    return {Code::kBackendFailed, "out of memory or threads"};
  }
#else
  return instance.Start(options);
#endif
}

const Call& CallOf(const memplan_call* handle) {
  return *reinterpret_cast<const Call*>(handle);
}

}  // namespace

extern "C" {

size_t memplan_instance_bytes(const memplan_plan* plan,
                              const memplan_options* options) {
  size_t bytes = 0;
  return Instance::Measure(plan, options, bytes).ok() ? bytes : 0;
}

memplan_code memplan_create(const memplan_plan* plan,
                            const memplan_options* options, void* storage,
                            size_t storage_bytes, memplan_instance** instance,
                            memplan_error* error) {
  if (instance == nullptr) {
    return Report({Code::kBadArgument, "there is no place for the instance"},
                  error);
  }
  *instance = nullptr;
  Instance* made = nullptr;
  Status status =
      Instance::Place(plan, options, BytesOf({storage, storage_bytes}), made);
  if (!status.ok()) return Report(status, error);
  status = StartWithinMemory(*made, *options);
  // The message may be the backend's.
  const memplan_code code = made->ReportStep(status, error);
  if (status.ok()) {
    *instance = reinterpret_cast<memplan_instance*>(made);
  } else {
    std::destroy_at(made);
  }
  return code;
}

void memplan_destroy(memplan_instance* instance) {
  if (instance != nullptr) std::destroy_at(InstanceOf(instance));
}

uint64_t memplan_workspace_bytes(const memplan_instance* instance) {
  return instance != nullptr ? InstanceOf(instance)->workspace_bytes() : 0;
}

memplan_code memplan_bind(memplan_instance* instance,
                          const memplan_memory* memory, memplan_error* error) {
  return Invoke(instance, error, &Instance::Bind, memory);
}

memplan_code memplan_reset_state(memplan_instance* instance,
                                 memplan_error* error) {
  return Invoke(instance, error, &Instance::ResetState);
}

memplan_code memplan_set_scalar(memplan_instance* instance, const char* name,
                                int64_t value, memplan_error* error) {
  return Invoke(instance, error, &Instance::SetScalar, name, value);
}

memplan_code memplan_get_input(const memplan_instance* instance, uint32_t entry,
                               uint32_t index, memplan_tensor* tensor,
                               memplan_error* error) {
  return Invoke(instance, error, &Instance::DescribePort,
                Instance::PortName{entry, true, index}, tensor);
}

memplan_code memplan_get_output(const memplan_instance* instance,
                                uint32_t entry, uint32_t index,
                                memplan_tensor* tensor, memplan_error* error) {
  return Invoke(instance, error, &Instance::DescribePort,
                Instance::PortName{entry, false, index}, tensor);
}

memplan_code memplan_write_input(memplan_instance* instance, uint32_t entry,
                                 uint32_t index, const void* data, size_t bytes,
                                 memplan_error* error) {
  // It is only read.
  return Invoke(instance, error, &Instance::CopyPort,
                Instance::PortName{entry, true, index},
                BytesOf({const_cast<void*>(data), bytes}));
}

memplan_code memplan_read_output(const memplan_instance* instance,
                                 uint32_t entry, uint32_t index, void* data,
                                 size_t bytes, memplan_error* error) {
  return Invoke(instance, error, &Instance::CopyPort,
                Instance::PortName{entry, false, index},
                BytesOf({data, bytes}));
}

memplan_code memplan_run(memplan_instance* instance, uint32_t entry,
                         memplan_error* error) {
  return Invoke(instance, error, &Instance::Run, entry);
}

const char* memplan_warning(const memplan_instance* instance) {
  return instance != nullptr ? InstanceOf(instance)->warning() : nullptr;
}

uint32_t memplan_call_operand_count(const memplan_call* call) {
  return CallOf(call).operands.size();
}

memplan_code memplan_call_operand(const memplan_call* call, uint32_t index,
                                  memplan_tensor* tensor,
                                  memplan_error* error) {
  const auto operands = CallOf(call).operands;
  if (index >= operands.size()) {
    return Report({Code::kBadArgument, "the call has no such operand"}, error);
  }
  return Report(Describe(operands[index], "", tensor), error);
}

const char* memplan_call_arguments(const memplan_call* call) {
  const flatbuffers::String* arguments = CallOf(call).attributes->arguments();
  return arguments != nullptr && arguments->size() > 0 ? arguments->c_str()
                                                       : "{}";
}

}  // extern "C"

}  // namespace memplan::api
