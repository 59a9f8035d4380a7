// What a caller asks of the planner.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "planner/ir/graph.h"
#include "planner/placement/portfolio.h"

namespace memplan {

using fb::Algorithm;

// A kind of memory.
struct Pool {
  std::string name;
  std::optional<int64_t> capacity_bytes;
};

// Watches the search for offsets, and can end it.
class SearchObserver {
 public:
  virtual ~SearchObserver() = default;

  // Once for a job, around the searches of all its programs.
  virtual void Begin() = 0;
  virtual void End() = 0;
  // Many times a second, on the planner's thread, for one arena at a time.
  virtual void Progress(const SearchProgress& progress) = 0;
  // Polled from any thread. Once true, the best placement so far is used.
  virtual bool Interrupted() const = 0;
};

inline constexpr uint32_t kDefaultTargetThreads = 16;

// Whose rules a plan follows.
enum class Runtime : uint8_t { kMemplan, kHost };

// An empty name stands for every input that no other rule names.
struct InputRule {
  std::string name;
  InputPolicy policy = InputPolicy::kOverwrite;
};

// Each member that a user can set has a row in option_table.cc.
struct PlanOptions {
  bool as_given = false;
  Algorithm algorithm = Algorithm::kAuto;
  // A power of two; by default 64, 16 for a host's model and 1 for a list.
  std::optional<int64_t> alignment;
  std::vector<DimBinding> dims;
  std::optional<int64_t> arena_budget;
  std::optional<int64_t> capacity;
  int64_t reserve = 0;
  // By default only for a .tflite file.
  std::optional<bool> weights_in_rom;
  // The caller will write the weights, so the plan names their contents.
  bool with_weights = false;

  // By default the host, for a model that has one.
  std::optional<Runtime> runtime;
  // By default the CPU, or all of a host's.
  std::optional<fb::Target> target;
  // The most threads that the CPU's workspace is sized for.
  std::optional<uint32_t> target_threads;
  // Lets a host's operators write over an input where its reference kernels
  // can.
  bool in_place = false;

  // The fastest first. None is one pool of any size.
  std::vector<Pool> pools;
  std::optional<int64_t> max_allocation;
  // Of the search, in place of its limit on counted work.
  std::optional<double> time_limit_seconds;
  // 0 is one for each core. The plan does not depend on it.
  unsigned threads = 0;
  // Borrowed.
  SearchObserver* observer = nullptr;

  // Instead of a budget: the smallest arena for a little more arithmetic.
  bool smallest = false;
  // Without a budget, also find what `smallest` would reach.
  bool estimate_smallest = false;
  // For a model with experts, also find its arenas under balanced routing.
  bool estimate_balanced = false;
  // Builds the graphs for that, which must not run.
  bool balanced_routing = false;
  // Places each micro-batch of a long training step, rather than repeat some.
  bool every_microbatch = false;
  // The offsets are for a C header, and so for the user's own kernels.
  bool for_header = false;
  std::vector<InputRule> input_rules;
  // For a model's configuration: "tp" is "2". See planner/models/recipe.h.
  std::map<std::string, std::string> settings;
  // For exported ranks: by a process group's name, the sets of ranks that use
  // that name among themselves. Any other name is all the ranks'.
  std::map<std::string, std::vector<std::vector<uint32_t>>> groups;
};

}  // namespace memplan
