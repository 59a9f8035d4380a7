// A plan with its weights and all its ranks, as the libraries offer it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/serve/decoder.h"
#include "runtime/session/direct_call.h"
#include "runtime/session/runner.h"

namespace memplan {

struct ModelOptions {
  // The plan's file, which is copied.
  std::span<const std::byte> plan;
  // The whole weights file, which is borrowed; without data if there is none.
  std::string_view weights;
  Device* device = &CpuDevice();
  BackendOptions backend;
  // 0 is the default.
  double timeout_seconds = 0;
};

// Serves one thread at a time. All else requires a successful Open.
class LoadedModel {
 public:
  LoadedModel() = default;
  LoadedModel(const LoadedModel&) = delete;
  LoadedModel& operator=(const LoadedModel&) = delete;

  llvm::Error Open(const ModelOptions& options);
  // Waits for the other processes.
  llvm::Error Close();

  const Plan& plan() const { return plan_; }
  Engine& engine() { return *engine_; }

  // Both last as long as the model.
  llvm::Expected<const Interface*> FindEntryPoint(std::string_view name);
  llvm::Expected<Decoder*> FindDecoder();

  // `interface` is from FindEntryPoint. Checks the rest before anything runs.
  llvm::Error Call(const Interface& interface, const CallerTensors& tensors,
                   int64_t lane);
  llvm::Error Reset();

 private:
  struct Entry {
    Interface interface;
    std::optional<DirectCall> direct;
  };

  llvm::Error Load(const ModelOptions& given);

  // Each borrows those before it.
  std::vector<std::byte> plan_bytes_;
  Plan plan_;
  std::optional<LocalRanks> ranks_;
  std::optional<Engine> engine_;
  std::map<std::string, Entry> entries_;
  std::optional<Decoder> decoder_;
};

}  // namespace memplan
