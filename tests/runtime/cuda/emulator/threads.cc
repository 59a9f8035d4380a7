// A kernel's threads, as fibers that run until they must wait for each other.
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <utility>

#include "tests/runtime/cuda/emulator/device_code.h"
#include "tests/runtime/cuda/emulator/runtime.h"

namespace memplan::emulator {
namespace {

constexpr int kMaxThreads = 1024;
constexpr size_t kStackBytes = size_t{256} << 10;
constexpr size_t kGuardBytes = size_t{64} << 10;

using JumpBuffer = std::array<void*, 5>;

enum class Stop : uint8_t { kReturned, kBarrier, kWarpOperation };

struct Fiber {
  JumpBuffer resume = {};
  bool exists = false;
  Stop stop = Stop::kReturned;
  int line = 0;
  uint64_t value = 0;
};

std::array<Fiber, kMaxThreads> fibers;
JumpBuffer scheduler;
const std::function<void()>* running_kernel = nullptr;
LaneValues lane_values;
unsigned block_votes = 0;

[[noreturn]] void Abort(const char* problem) {
  std::fprintf(stderr, "CUDA emulator: block %u, thread %u: %s\n", blockIdx.x,
               threadIdx.x, problem);
  std::abort();
}

// Clang would otherwise make a tail call of what comes before it, and give up
// the frame that a later jump returns to.
[[gnu::always_inline]] inline void KeepFrame() { asm volatile(""); }

// swapcontext makes a system call, and the C library's longjmp may refuse to
// change stacks. The builtins do neither, but cannot share a function.
[[gnu::noinline, gnu::no_sanitize_address]] void Jump(JumpBuffer& to) {
  __builtin_longjmp(to.data(), 1);
}

[[gnu::noinline, gnu::no_sanitize_address]] void Switch(JumpBuffer& from,
                                                        JumpBuffer& to) {
  // Hides that Jump never returns, or callers would be taken not to either.
  void (*volatile jump)(JumpBuffer&) = Jump;
  if (__builtin_setjmp(from.data()) == 0) jump(to);
  KeepFrame();
}

[[gnu::noinline, gnu::no_sanitize_address]] void Enter(ucontext_t& context) {
  if (__builtin_setjmp(scheduler.data()) == 0) setcontext(&context);
  KeepFrame();
}

void Yield(Stop stop, uint64_t value, int line) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.stop = stop;
  fiber.value = value;
  fiber.line = line;
  Switch(fiber.resume, scheduler);
}

void FiberMain() {
  for (;;) {
    (*running_kernel)();
    Yield(Stop::kReturned, 0, 0);
  }
}

[[gnu::noinline]] void StartFiber() {
  void* mapping =
      mmap(nullptr, kGuardBytes + kStackBytes, PROT_READ | PROT_WRITE,
           MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK, -1, 0);
  static ucontext_t context;
  if (mapping == MAP_FAILED || mprotect(mapping, kGuardBytes, PROT_NONE) != 0 ||
      getcontext(&context) != 0) {
    Abort("cannot make a stack");
  }
  context.uc_stack.ss_sp = static_cast<char*>(mapping) + kGuardBytes;
  context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, FiberMain, 0);
  Enter(context);
}

void Resume(int thread) {
  threadIdx = {static_cast<unsigned>(thread), 0, 0};
  Fiber& fiber = fibers[thread];
  if (std::exchange(fiber.exists, true)) {
    Switch(scheduler, fiber.resume);
  } else {
    StartFiber();
  }
}

// Where threads [begin, end) have stopped, which must be one place.
Stop CommonStop(int begin, int end) {
  constexpr std::array kVerbs = {"has returned", "is at a barrier",
                                 "is at a warp operation"};
  const Fiber& first = fibers[begin];
  for (int thread = begin + 1; thread < end; ++thread) {
    const Fiber& other = fibers[thread];
    if (other.stop == first.stop && other.line == first.line) continue;
    std::array<char, 128> problem;
    std::snprintf(problem.data(), problem.size(),
                  "%s (line %d), but thread %d %s (line %d)",
                  kVerbs[static_cast<int>(other.stop)], other.line, begin,
                  kVerbs[static_cast<int>(first.stop)], first.line);
    threadIdx.x = thread;
    Abort(problem.data());
  }
  return first.stop;
}

// Runs threads [begin, end) to the next barrier, or to their end.
void RunWarp(int begin, int end, bool backwards) {
  for (;;) {
    for (int i = 0; i < end - begin; ++i) {
      Resume(backwards ? end - 1 - i : begin + i);
    }
    if (CommonStop(begin, end) != Stop::kWarpOperation) return;
    if (end - begin != kLanes) Abort("a warp operation in a partial warp");
    for (int i = 0; i < kLanes; ++i) lane_values[i] = fibers[begin + i].value;
  }
}

void RunBlock(int threads, bool backwards) {
  const int warps = (threads + kLanes - 1) / kLanes;
  for (;;) {
    for (int i = 0; i < warps; ++i) {
      const int begin = (backwards ? warps - 1 - i : i) * kLanes;
      RunWarp(begin, std::min(begin + kLanes, threads), backwards);
    }
    if (CommonStop(0, threads) == Stop::kReturned) return;
    block_votes = 0;
    for (int i = 0; i < threads; ++i) block_votes += fibers[i].value;
  }
}

// A missing barrier shows in only one of the two orders, so they alternate,
// from block to block and from launch to launch.
void RunGrid(const std::function<void()>& kernel, unsigned grid, int threads) {
  static bool backwards = false;
  backwards = !backwards;
  running_kernel = &kernel;
  gridDim = dim3(grid);
  blockDim = dim3(threads);
  for (unsigned i = 0; i < grid; ++i) {
    blockIdx = {backwards ? grid - 1 - i : i, 0, 0};
    RunBlock(threads, backwards != (i % 2 == 1));
  }
}

}  // namespace

unsigned MeetBlock(bool vote, int line) {
  Yield(Stop::kBarrier, vote, line);
  return block_votes;
}

const LaneValues& MeetWarp(unsigned mask, uint64_t value, int line) {
  if (mask != ~0U) Abort("a warp operation without the full mask");
  Yield(Stop::kWarpOperation, value, line);
  return lane_values;
}

}  // namespace memplan::emulator

cudaError_t LaunchOnHost(std::function<void()> kernel, unsigned grid,
                         int threads, cudaStream_t stream) {
  using namespace memplan::emulator;
  if (grid == 0 || grid > INT32_MAX || threads < 1 || threads > kMaxThreads) {
    return cudaErrorInvalidConfiguration;
  }
  if (const cudaError_t error = CheckStream(stream)) return error;
  Enqueue(stream, [body = std::move(kernel), grid, threads] {
    RunGrid(body, grid, threads);
  });
  return cudaSuccess;
}
