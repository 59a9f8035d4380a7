#include "profiler/measure/heap_counter.h"

#include <atomic>

namespace memplan {
namespace {

struct HeapTally {
  llvm::function_ref<bool()> in_library;
  std::atomic<int64_t> own_allocations;
  std::atomic<int64_t> library_allocations;
  std::atomic<int64_t> library_bytes;
};

// Static, since another thread may be in malloc as the count ends.
HeapTally process_tally;
// Null while nothing is counted.
std::atomic<HeapTally*> of_all_threads;
thread_local std::atomic<HeapTally*> of_this_thread;

}  // namespace

void NoteAllocation(size_t bytes) {
  HeapTally* tally = of_this_thread.load(std::memory_order_relaxed);
  if (tally == nullptr) tally = of_all_threads.load(std::memory_order_acquire);
  if (tally == nullptr) return;
  if (tally->in_library()) {
    ++tally->library_allocations;
    tally->library_bytes += static_cast<int64_t>(bytes);
  } else {
    ++tally->own_allocations;
  }
}

std::optional<HeapCounts> CountAllocations(
    CountedThreads threads, llvm::function_ref<bool()> in_library,
    llvm::function_ref<void()> work) {
  if (!malloc_is_watched) {
    work();
    return std::nullopt;
  }
  HeapTally thread_tally{};
  const bool all = threads == CountedThreads::kAll;
  HeapTally& tally = all ? process_tally : thread_tally;
  std::atomic<HeapTally*>& watched = all ? of_all_threads : of_this_thread;
  tally.in_library = in_library;
  tally.own_allocations = tally.library_allocations = tally.library_bytes = 0;
  watched = &tally;
  work();
  watched = nullptr;
  return HeapCounts{tally.own_allocations, tally.library_allocations,
                    tally.library_bytes};
}

}  // namespace memplan
