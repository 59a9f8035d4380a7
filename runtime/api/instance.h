// An executor in the caller's storage, as the C API has it.
#pragma once

#include <optional>
#include <span>

#include "runtime/api/handles.h"
#include "runtime/core/executor.h"

namespace memplan::api {

// Its arrays follow it in the storage.
class Instance {
 public:
  static Status Measure(const memplan_plan* plan,
                        const memplan_options* options, size_t& bytes);

  // Leaves the instance to be started, and then destroyed in place.
  static Status Place(const memplan_plan* plan, const memplan_options* options,
                      std::span<std::byte> storage, Instance*& instance);
  Status Start(const memplan_options& options);

  Instance(const Instance&) = delete;
  Instance& operator=(const Instance&) = delete;
  ~Instance();

  int64_t workspace_bytes() const { return backend_->workspace_bytes(); }
  const char* warning() const { return backend_->report().warning; }
  Status Bind(const memplan_memory* memory);
  Status ResetState();
  Status SetScalar(const char* name, int64_t value);
  Status Run(uint32_t entry);

  struct PortName {
    uint32_t entry = 0;
    bool is_input = false;
    uint32_t index = 0;
  };
  Status DescribePort(PortName port, memplan_tensor* tensor) const;
  // To an input from `host`, or from an output to it.
  Status CopyPort(PortName port, std::span<std::byte> host) const;

  // Names the operator of the status's step, if it has one.
  memplan_code ReportStep(Status status, memplan_error* error) const;

 private:
  Instance(const memplan_plan* plan, const memplan_options& options);

  Status ExpectBound() const;
  Status FindPort(PortName name, const fb::Port*& port) const;

  Plan plan_;
  uint32_t rank_;
  const memplan_backend* maker_;
  Device* device_ = nullptr;
  Backend* backend_ = nullptr;
  // Null until it is connected.
  memplan_world* world_ = nullptr;
  std::optional<Executor> executor_;
  std::span<std::span<std::byte>> pools_;
  std::span<std::span<std::byte>> externals_;
  std::span<Kernel> kernels_;
  std::span<memplan_kernel> given_kernels_;
  bool ever_bound_ = false;
  bool bound_ = false;
};

}  // namespace memplan::api
