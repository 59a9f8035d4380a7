/* memplan's runtime: runs a plan inside memory that the caller provides.
 *
 *   memplan_load_plan -> memplan_create -> memplan_bind -> memplan_run ...
 *
 * Every struct begins with its size, which the caller sets; zero the rest:
 *
 *   memplan_sizes sizes = {sizeof sizes};
 *
 * A call that can fail returns a code, and explains it in `error` unless that
 * is null. A plan and its weights are only read, so any number of instances and
 * threads may share them. An instance serves one thread at a time. */
#ifndef MEMPLAN_RUNTIME_H
#define MEMPLAN_RUNTIME_H

/* NOLINTBEGIN(readability-identifier-naming) */
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#if defined(__GNUC__)
#pragma GCC visibility push(default)
#endif

/* Such as "0.3.0". */
const char* memplan_version(void);

/* Errors */

typedef int32_t memplan_code;
enum {
  MEMPLAN_OK = 0,
  MEMPLAN_NOT_A_PLAN = 1,
  MEMPLAN_NEWER_FORMAT = 2,
  MEMPLAN_DAMAGED_PLAN = 3,
  MEMPLAN_WRONG_WEIGHTS = 4,
  MEMPLAN_BAD_ARGUMENT = 5,
  MEMPLAN_NO_KERNEL = 6,
  /* An index in the data, such as a token id. */
  MEMPLAN_INDEX_OUT_OF_RANGE = 7,
  /* The device, a library or one of the caller's kernels. */
  MEMPLAN_BACKEND_FAILED = 8,
  MEMPLAN_RANK_LOST = 9
};

/* Written only by a call that fails. */
typedef struct memplan_error {
  size_t size;
  memplan_code code;
  /* Names the step at fault, if there is one. */
  char message[256];
} memplan_error;

/* Plans */

typedef struct memplan_plan memplan_plan;

/* Checks a plan once. Nothing is copied and nothing needs freeing: `data` must
 * be aligned to 8, and stay unchanged for as long as the plan is used. */
memplan_code memplan_load_plan(const void* data, size_t bytes,
                               const memplan_plan** plan, memplan_error* error);

/* What one rank needs. A plan for one device has only rank 0. */
typedef struct memplan_sizes {
  size_t size;
  uint32_t rank_count;
  uint32_t entry_count;
  /* More than one only with --pool or --max-allocation. */
  uint32_t arena_count;
  /* Of inputs planned with --input-policy external. */
  uint32_t external_count;
  /* Of all its arenas together. */
  uint64_t arena_bytes;
  uint64_t state_bytes;
  uint64_t weight_bytes;
  /* Of each arena and of the state. */
  uint64_t alignment;
} memplan_sizes;

memplan_code memplan_get_sizes(const memplan_plan* plan, uint32_t rank,
                               memplan_sizes* sizes, memplan_error* error);

/* A block of memory that the caller must bind. */
typedef struct memplan_block {
  size_t size;
  /* Of the pool, or of the input. */
  const char* name;
  uint64_t bytes;
} memplan_block;

memplan_code memplan_get_arena(const memplan_plan* plan, uint32_t rank,
                               uint32_t index, memplan_block* block,
                               memplan_error* error);
memplan_code memplan_get_external(const memplan_plan* plan, uint32_t rank,
                                  uint32_t index, memplan_block* block,
                                  memplan_error* error);

/* An exported model has one entry point; a decode plan has two. */
typedef struct memplan_entry {
  size_t size;
  const char* name;
  uint32_t input_count;
  uint32_t output_count;
} memplan_entry;

memplan_code memplan_get_entry(const memplan_plan* plan, uint32_t rank,
                               uint32_t index, memplan_entry* entry,
                               memplan_error* error);

#define MEMPLAN_WEIGHTS_ALIGNMENT 16

/* Finds the rank's `weight_bytes` within the weights file, if that was written
 * for this plan. It compares the digests in the header, and reads no data. */
memplan_code memplan_find_weights(const memplan_plan* plan, uint32_t rank,
                                  const void* file, size_t file_bytes,
                                  const void** weights, memplan_error* error);

/* Tensors */

typedef int32_t memplan_dtype;
/* Higher values are those of DType in plan.fbs; they are only copied. */
enum {
  MEMPLAN_BOOL = 0,
  MEMPLAN_U8 = 1,
  MEMPLAN_I8 = 2,
  MEMPLAN_I16 = 3,
  MEMPLAN_I32 = 4,
  MEMPLAN_I64 = 5,
  MEMPLAN_F16 = 6,
  MEMPLAN_BF16 = 7,
  MEMPLAN_F32 = 8,
  MEMPLAN_F64 = 9
};

typedef struct memplan_tensor {
  size_t size;
  /* Empty for a kernel's operand. */
  const char* name;
  /* False for a None, of which nothing else is set. */
  bool present;
  /* In C order, without holes. */
  bool contiguous;
  /* Whether the caller, or the kernel, is to write it. */
  bool writable;
  memplan_dtype dtype;
  uint32_t axis_count;
  const int64_t* shape;
  /* In elements. One may be zero or negative. */
  const int64_t* strides;
  /* Of all its elements, packed. */
  uint64_t bytes;
  /* Element [0, ..., 0], on the backend's device. Null until memory is bound,
   * and if there are no elements. */
  void* data;
} memplan_tensor;

/* Kernels, for the operators that the planner lists as opaque */

typedef struct memplan_call memplan_call;

/* The operator's tensor arguments in order, and then its new results. */
uint32_t memplan_call_operand_count(const memplan_call* call);
memplan_code memplan_call_operand(const memplan_call* call, uint32_t index,
                                  memplan_tensor* tensor, memplan_error* error);
/* Its other arguments, as a JSON object. */
const char* memplan_call_arguments(const memplan_call* call);

typedef struct memplan_kernel {
  size_t size;
  /* As the plan's report lists the operator. Borrowed. */
  const char* name;
  /* Returns null, or why it failed. It must not throw. The call lasts until it
   * returns. */
  const char* (*run)(const memplan_call* call, void* context);
  void* context;
} memplan_kernel;

/* Backends, each in a library of its own */

typedef struct memplan_backend memplan_backend;

/* memplan::reference: plain loops that need no heap, threads or workspace. */
const memplan_backend* memplan_reference_backend(void);
/* memplan::cpu */
const memplan_backend* memplan_cpu_backend(void);
/* memplan::cuda. All memory that is bound must be the GPU's. That is the
 * current device of the thread that calls memplan_create or memplan_open_world.
 * A thread without one gets GPU 0, or under a launcher the GPU whose turn it
 * is. No call changes a device that a thread has chosen. */
const memplan_backend* memplan_cuda_backend(void);
/* The same on the GPU that cudaSetDevice numbers so. Null unless 0 to 63. */
const memplan_backend* memplan_cuda_backend_on(int32_t device);

/* Several ranks, in memplan::ranks */

typedef struct memplan_world memplan_world;

/* Joins the ranks of the plan at `data`, which has loaded: by MPI or NCCL if a
 * launcher started several processes, and otherwise as threads of this one. A
 * rank that another waits for in vain for `timeout_seconds` is lost. */
memplan_code memplan_open_world(const void* data, size_t bytes,
                                const memplan_backend* backend,
                                double timeout_seconds, memplan_world** world,
                                memplan_error* error);
/* This process must run `count` ranks from `first` on, each on its own thread.
 */
void memplan_get_local_ranks(const memplan_world* world, uint32_t* first,
                             uint32_t* count);
/* After its instances are destroyed. Waits for the other processes. The world
 * is gone even if this fails. */
memplan_code memplan_close_world(memplan_world* world, memplan_error* error);

/* Instances */

typedef struct memplan_instance memplan_instance;

typedef struct memplan_options {
  size_t size;
  const memplan_backend* backend;
  /* The array is copied. */
  const memplan_kernel* kernels;
  uint32_t kernel_count;
  /* For the CPU backend; 0 is one for each core. */
  uint32_t threads;
  /* Needed if the rank communicates. It takes one instance for each rank. */
  memplan_world* world;
  uint32_t rank;
  /* On CUDA, lets f32 products round their factors to 10 bits. */
  bool allow_tf32;
  /* On CUDA, a cudaStream_t of that GPU, or null. memplan_run then runs on it,
   * after the work that is there. Borrowed. */
  void* stream;
  /* On CUDA, records no graphs. Set it if another thread may synchronise the
   * whole device during memplan_bind or memplan_run, which CUDA does not allow
   * while a graph is being recorded. */
  bool no_graphs;
} memplan_options;

/* The host memory, of any alignment, that an instance keeps its books in: from
 * 300 bytes to about 4 KiB. 0 if an argument is null or out of range. */
size_t memplan_instance_bytes(const memplan_plan* plan,
                              const memplan_options* options);

/* Prepares every step. Only this and memplan_bind may allocate, and only in the
 * CPU and CUDA backends. */
memplan_code memplan_create(const memplan_plan* plan,
                            const memplan_options* options, void* storage,
                            size_t storage_bytes, memplan_instance** instance,
                            memplan_error* error);

/* Takes null too. The storage and all bound memory are then the caller's. */
void memplan_destroy(memplan_instance* instance);

#define MEMPLAN_WORKSPACE_ALIGNMENT 256

/* The backend's scratch memory, which the plan cannot know. */
uint64_t memplan_workspace_bytes(const memplan_instance* instance);

typedef struct memplan_region {
  void* data;
  size_t bytes;
} memplan_region;

/* The memory is borrowed, and the two arrays are copied. A region of which the
 * plan needs no bytes may be left zero. Regions must not overlap. */
typedef struct memplan_memory {
  size_t size;
  const memplan_region* arenas;
  uint32_t arena_count;
  /* As memplan_find_weights gives them. They may lie in ROM. */
  const void* weights;
  size_t weight_bytes;
  memplan_region state;
  memplan_region workspace;
  /* Each aligned to its elements. Bind again to move one. */
  const memplan_region* externals;
  uint32_t external_count;
  /* An instance's first binding resets the state, unless this is set. Later
   * ones never do. */
  bool keep_state;
} memplan_memory;

/* After a failure, no memory is bound. */
memplan_code memplan_bind(memplan_instance* instance,
                          const memplan_memory* memory, memplan_error* error);

/* To what the model was saved with. */
memplan_code memplan_reset_state(memplan_instance* instance,
                                 memplan_error* error);

/* For the following runs. A decode plan with several caches has "lane". */
memplan_code memplan_set_scalar(memplan_instance* instance, const char* name,
                                int64_t value, memplan_error* error);

/* Inputs and outputs share the arena. Write every input before each run, and
 * read the outputs before writing the next inputs. */
memplan_code memplan_get_input(const memplan_instance* instance, uint32_t entry,
                               uint32_t index, memplan_tensor* tensor,
                               memplan_error* error);
memplan_code memplan_get_output(const memplan_instance* instance,
                                uint32_t entry, uint32_t index,
                                memplan_tensor* tensor, memplan_error* error);

/* These copy from and to the host's memory, in C order, whatever the tensor's
 * strides and device. `bytes` must be the tensor's. */
memplan_code memplan_write_input(memplan_instance* instance, uint32_t entry,
                                 uint32_t index, const void* data, size_t bytes,
                                 memplan_error* error);
memplan_code memplan_read_output(const memplan_instance* instance,
                                 uint32_t entry, uint32_t index, void* data,
                                 size_t bytes, memplan_error* error);

/* Returns when the outputs are complete. After a failure they and the state are
 * undefined; an instance without a world can run again. */
memplan_code memplan_run(memplan_instance* instance, uint32_t entry,
                         memplan_error* error);

/* Null, or what the backend has worked round at a cost in speed, such as a step
 * that a library refused or a plan for a CPU. Lasts as long as `instance`. */
const char* memplan_warning(const memplan_instance* instance);

#if defined(__GNUC__)
#pragma GCC visibility pop
#endif

#ifdef __cplusplus
}
#endif
/* NOLINTEND(readability-identifier-naming) */

#endif /* MEMPLAN_RUNTIME_H */
