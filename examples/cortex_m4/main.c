/* Runs a model once, from flash, with no heap. It reads the inputs' elements
 * from input.raw, one input after another, and writes output.raw likewise. */

#include <memplan/runtime.h>
#include <stdalign.h>

#include "board.h"

#define IN_FLASH(name, path)                                             \
  __asm__(".pushsection .rodata\n.balign 16\n" #name ": .incbin \"" path \
          "\"\n" #name "_end:\n.popsection");                            \
  extern const char name[], name##_end[]

IN_FLASH(plan_file, "model.mplan");
IN_FLASH(weights_file, "model.mweights");

/* C has no empty arrays. */
static alignas(16) char arena[ARENA_BYTES ? ARENA_BYTES : 1];
static alignas(16) char state[STATE_BYTES ? STATE_BYTES : 1];
static char storage[4096];

static memplan_error error = {sizeof error};

static void Check(memplan_code code) {
  if (code != MEMPLAN_OK) Halt(error.message);
}

/* Tensors are used where they lie, so that none needs a second copy. */
static void* ElementsOf(const memplan_tensor* tensor) {
  if (!tensor->contiguous) Halt("a tensor is not in C order");
  return tensor->data;
}

int main(void) {
  const memplan_plan* plan = NULL;
  Check(memplan_load_plan(plan_file, plan_file_end - plan_file, &plan, &error));
  memplan_sizes sizes = {sizeof sizes};
  Check(memplan_get_sizes(plan, 0, &sizes, &error));
  memplan_entry entry = {sizeof entry};
  Check(memplan_get_entry(plan, 0, 0, &entry, &error));
  const void* weights = NULL;
  Check(memplan_find_weights(plan, 0, weights_file,
                             weights_file_end - weights_file, &weights,
                             &error));

  const memplan_options options = {.size = sizeof options,
                                   .backend = memplan_reference_backend()};
  memplan_instance* instance = NULL;
  Check(memplan_create(plan, &options, storage, sizeof storage, &instance,
                       &error));
  const memplan_region arenas[] = {{arena, sizeof arena}};
  const memplan_memory memory = {.size = sizeof memory,
                                 .arenas = arenas,
                                 .arena_count = 1,
                                 .weights = weights,
                                 .weight_bytes = sizes.weight_bytes,
                                 .state = {state, sizeof state}};
  Check(memplan_bind(instance, &memory, &error));

  memplan_tensor tensor = {sizeof tensor};
  const int input = OpenFile("input.raw", kReadBytes);
  for (uint32_t i = 0; i < entry.input_count; ++i) {
    Check(memplan_get_input(instance, 0, i, &tensor, &error));
    if (tensor.present) ReadFile(input, ElementsOf(&tensor), tensor.bytes);
  }
  Check(memplan_run(instance, 0, &error));
  const int output = OpenFile("output.raw", kWriteBytes);
  for (uint32_t i = 0; i < entry.output_count; ++i) {
    Check(memplan_get_output(instance, 0, i, &tensor, &error));
    if (tensor.present) WriteFile(output, ElementsOf(&tensor), tensor.bytes);
  }
  return 0;
}
