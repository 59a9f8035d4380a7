/* memplan's serving library, in memplan::serve: runs all the ranks of a plan on
 * whole tensors, generates tokens and trains, as the program's commands do.
 *
 * It takes the memory that the plan needs itself, opens no file and prints
 * nothing. Structs and errors are as in runtime.h. A model serves one call at a
 * time, from any thread, and refuses a second; callbacks run on the calling
 * thread, and must not throw.
 *
 * Bad arguments are refused before anything runs, and change nothing. After a
 * step has failed the state is undefined, and a model of several ranks can only
 * be closed.
 *
 * Ranks are threads, unless a launcher started a process for each. Then every
 * process makes the same calls with the same arguments, and only that of rank 0
 * gets outputs and callbacks. */
#ifndef MEMPLAN_SERVE_H
#define MEMPLAN_SERVE_H

/* NOLINTBEGIN(readability-identifier-naming) */
#include "memplan/runtime.h"

#ifdef __cplusplus
extern "C" {
#endif

#if defined(__GNUC__)
#pragma GCC visibility push(default)
#endif

/* Models */

typedef struct memplan_model memplan_model;

typedef struct memplan_model_options {
  size_t size;
  /* The plan's file, which is copied. */
  memplan_region plan;
  /* The whole weights file, aligned to MEMPLAN_WEIGHTS_ALIGNMENT. It is only
   * read, and must stay unchanged until the model is closed. */
  memplan_region weights;
  /* Null for the CPU, or memplan_cuda_backend(). */
  const memplan_backend* backend;
  /* Of each rank on the CPU; 0 divides the cores among the ranks. */
  uint32_t threads;
  /* As in memplan_options. */
  bool allow_tf32;
  bool no_graphs;
  /* The longest that a rank waits for another, or for a callback; 0 is 300. */
  double timeout_seconds;
} memplan_model_options;

/* Checks the plan, and every byte of the weights against their digest. */
memplan_code memplan_open_model(const memplan_model_options* options,
                                memplan_model** model, memplan_error* error);

/* Takes null too. Waits for the other processes. The model is gone even if that
 * fails, but stays if another call is using it. */
memplan_code memplan_close_model(memplan_model* model, memplan_error* error);

/* Calls. `entry` is a name: "forward", or one such as "prefill". */

/* These describe whole tensors, which are contiguous and have no `strides` or
 * `data`. An index past the last gives MEMPLAN_BAD_ARGUMENT. */
memplan_code memplan_get_model_input(memplan_model* model, const char* entry,
                                     uint32_t index, memplan_tensor* tensor,
                                     memplan_error* error);
memplan_code memplan_get_model_output(memplan_model* model, const char* entry,
                                      uint32_t index, memplan_tensor* tensor,
                                      memplan_error* error);

typedef struct memplan_model_call {
  size_t size;
  const char* entry;
  /* A region of the host's memory for each tensor, of exactly its bytes. An
   * output whose region has no data is left out. */
  const memplan_region* inputs;
  uint32_t input_count;
  const memplan_region* outputs;
  uint32_t output_count;
  /* Which set of caches to use, in a decode plan that has several. */
  uint32_t lane;
} memplan_model_call;

/* The state lasts from one call to the next, until it is reset. */
memplan_code memplan_call_model(memplan_model* model,
                                const memplan_model_call* call,
                                memplan_error* error);
memplan_code memplan_reset_model(memplan_model* model, memplan_error* error);

/* Generating, with a plan made with --mode decode */

typedef struct memplan_tokens {
  const int64_t* ids;
  size_t count;
} memplan_tokens;

typedef int32_t memplan_stop_reason;
enum {
  MEMPLAN_NOT_STOPPED = 0,
  MEMPLAN_STOP_TOKEN = 1,
  MEMPLAN_MAX_NEW_TOKENS = 2,
  MEMPLAN_CACHE_FULL = 3
};

typedef struct memplan_generation {
  size_t size;
  /* Any number. Those that find no free row wait for one. */
  const memplan_tokens* prompts;
  size_t prompt_count;
  int64_t max_new_tokens;
  memplan_tokens stop_tokens;
  /* Gets each new token, with the index of its prompt and, if it is the last,
   * the reason. Returning false ends that prompt and frees its row. */
  bool (*on_token)(void* context, size_t prompt, int64_t token,
                   memplan_stop_reason reason);
  void* context;
} memplan_generation;

/* Decodes greedily, and returns when every prompt has ended. It takes over all
 * rows of the caches, so requests begun with memplan_call_model start again. */
memplan_code memplan_generate(memplan_model* model,
                              const memplan_generation* generation,
                              memplan_error* error);

/* Training, with a plan made with --mode train */

typedef struct memplan_batch {
  size_t size;
  /* Both are [rows, seq]. A target of -100 does not count. Without targets,
   * each token's is the next in its row. */
  memplan_tokens ids;
  memplan_tokens targets;
  /* AdamW's for this step. PyTorch's defaults are 1e-3, 0.9, 0.999, 1e-8 and
   * 0.01; zero is not replaced by them. */
  double learning_rate, beta1, beta2, epsilon, weight_decay;
} memplan_batch;

/* Gives the loss before the update, which may not be finite. */
memplan_code memplan_train_step(memplan_model* model,
                                const memplan_batch* batch, double* loss,
                                memplan_error* error);

/* Gives `write` the bytes of "model.safetensors" and then those of
 * "optimizer.safetensors", piece by piece. It returns false if it has failed.
 * Adapters go to "adapter_model.safetensors" instead, and
 * "adapter_config.json" comes last.
 * Parameters that are not finite are refused before anything is written. */
memplan_code memplan_save_training(memplan_model* model,
                                   bool (*write)(void* context,
                                                 const char* file_name,
                                                 const void* data,
                                                 size_t bytes),
                                   void* context, memplan_error* error);

/* From those two files, which any layout of the same model may have saved.
 * Gives the number of steps that they have had, unless `steps` is null. */
memplan_code memplan_resume_training(memplan_model* model,
                                     memplan_region model_file,
                                     memplan_region optimizer_file,
                                     int64_t* steps, memplan_error* error);

#if defined(__GNUC__)
#pragma GCC visibility pop
#endif

#ifdef __cplusplus
}
#endif
/* NOLINTEND(readability-identifier-naming) */

#endif /* MEMPLAN_SERVE_H */
