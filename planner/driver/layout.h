// From the options to a request for placement, and from its answer to a layout.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <vector>

#include "llvm/Support/Error.h"
#include "planner/driver/options.h"
#include "planner/emit/plan_writer.h"

namespace memplan {

// The name of the only pool, when the caller gives none.
inline constexpr const char* kDefaultPool = "arena";

// One program's arena buffers.
struct LayoutTask {
  Problem problem;
  // See ArenaLayout.
  std::vector<StorageId> storages;
  // See PoolRequest.
  std::vector<int64_t> uses;
  std::vector<std::optional<uint32_t>> pools;
  StoredLayout stored;
};

// Refuses pools, a cap or a time limit that make no sense for any input.
llvm::Error CheckLayoutOptions(const PlanOptions& options);

// The most that the arenas may hold for every verdict to be yes. The room can
// be negative, and the budget is then 0.
std::optional<int64_t> ArenaRoom(const StoredLayout& stored,
                                 const PlanOptions& options);
std::optional<int64_t> ArenaBudget(const StoredLayout& stored,
                                   const PlanOptions& options);

enum class Effort : uint8_t { kQuick, kFull };

// The searches for one job. Each has its own limit on work, and the programs
// share the time limit. Borrows the options.
class LayoutSearch {
 public:
  // With `frugal`, they also share the default limit on work, but for one that
  // needs more memory than all before it and so may set the job's figure.
  LayoutSearch(const PlanOptions& options, size_t programs,
               bool frugal = false);
  ~LayoutSearch();
  LayoutSearch(const LayoutSearch&) = delete;
  LayoutSearch& operator=(const LayoutSearch&) = delete;

  bool frugal() const { return frugal_; }

  // Before each program's searches.
  void NextProgram();

  // Fails if a buffer cannot fit under the cap.
  llvm::Expected<ArenaLayout> Place(LayoutTask task, Effort effort);

  // For a program whose searches cannot be counted beforehand. With `timed`, a
  // time limit stands in for the limit on work, and this may take half of what
  // is left of it.
  llvm::Expected<ArenaLayout> PlaceWithin(LayoutTask task, int64_t work_limit,
                                          bool timed);

 private:
  llvm::Expected<ArenaLayout> Run(LayoutTask task, int64_t work_limit);

  using Time = std::chrono::steady_clock::time_point;

  const PlanOptions& options_;
  SearchObserver* observer_;
  int64_t programs_left_;
  bool frugal_;
  int64_t shared_work_;
  // With weights and state: of the earlier programs, and of the current one.
  int64_t tallest_bytes_ = 0;
  int64_t latest_bytes_ = 0;
  std::optional<Time> last_deadline_;
  std::optional<Time> deadline_;
};

// One layout for each task, each as a program of its own.
llvm::Expected<std::vector<ArenaLayout>> LayOut(std::vector<LayoutTask> tasks,
                                                const PlanOptions& options);

}  // namespace memplan
