// The C API's functions on instances, and on the calls of kernels.

#include "runtime/api/arguments.h"
#include "runtime/api/instance.h"

namespace memplan::api {
namespace {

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
