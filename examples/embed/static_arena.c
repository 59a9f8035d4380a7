/* Runs a model once, in memory whose size is fixed at compile time.
 *
 * usage: static_arena PLAN WEIGHTS INPUT...
 *
 * An input is a file of its raw elements, as NumPy's `tofile` writes it. Each
 * f32 output is printed on a line. To keep a model within these sizes, plan it
 * with --arena-budget 1MiB. */

#include <memplan/runtime.h>
#include <stdalign.h>
#include <stdio.h>
#include <stdlib.h>

enum { kKiB = 1024, kMiB = 1024 * 1024 };

static alignas(8) char plan_file[kMiB];
static alignas(MEMPLAN_WEIGHTS_ALIGNMENT) char weights_file[16 * kMiB];
static alignas(64) char arena[kMiB];
static alignas(64) char state[kMiB];
static alignas(MEMPLAN_WORKSPACE_ALIGNMENT) char workspace[4 * kMiB];
static char storage[8 * kKiB];
static float values[kMiB / sizeof(float)];

static memplan_error error = {sizeof error};

static void Fail(const char* what, const char* why) {
  fprintf(stderr, "%s: %s\n", what, why);
  exit(EXIT_FAILURE);
}

static void Check(memplan_code code) {
  if (code != MEMPLAN_OK) Fail("memplan", error.message);
}

static size_t ReadFile(const char* path, void* place, size_t room) {
  FILE* file = fopen(path, "rb");
  if (file == NULL) Fail(path, "cannot open it");
  const size_t bytes = fread(place, 1, room, file);
  if (ferror(file)) Fail(path, "cannot read it");
  if (fgetc(file) != EOF) Fail(path, "it is larger than its static buffer");
  fclose(file);
  return bytes;
}

int main(int argc, char** argv) {
  if (argc < 3) Fail("usage", "static_arena PLAN WEIGHTS INPUT...");

  const memplan_plan* plan = NULL;
  size_t bytes = ReadFile(argv[1], plan_file, sizeof plan_file);
  Check(memplan_load_plan(plan_file, bytes, &plan, &error));
  memplan_sizes sizes = {sizeof sizes};
  Check(memplan_get_sizes(plan, 0, &sizes, &error));
  memplan_entry entry = {sizeof entry};
  Check(memplan_get_entry(plan, 0, 0, &entry, &error));
  if (entry.input_count != (uint32_t)argc - 3) {
    Fail(argv[1], "it takes another number of inputs");
  }

  const void* weights = NULL;
  bytes = ReadFile(argv[2], weights_file, sizeof weights_file);
  Check(memplan_find_weights(plan, 0, weights_file, bytes, &weights, &error));

  const memplan_options options = {
      .size = sizeof options, .backend = memplan_cpu_backend(), .threads = 1};
  memplan_instance* instance = NULL;
  Check(memplan_create(plan, &options, storage, sizeof storage, &instance,
                       &error));

  /* This fails if any of them is too small for the plan. */
  const memplan_region arenas[] = {{arena, sizeof arena}};
  const memplan_memory memory = {.size = sizeof memory,
                                 .arenas = arenas,
                                 .arena_count = 1,
                                 .weights = weights,
                                 .weight_bytes = sizes.weight_bytes,
                                 .state = {state, sizeof state},
                                 .workspace = {workspace, sizeof workspace}};
  Check(memplan_bind(instance, &memory, &error));

  for (uint32_t i = 0; i < entry.input_count; ++i) {
    bytes = ReadFile(argv[3 + i], values, sizeof values);
    Check(memplan_write_input(instance, 0, i, values, bytes, &error));
  }
  Check(memplan_run(instance, 0, &error));

  for (uint32_t i = 0; i < entry.output_count; ++i) {
    memplan_tensor output = {sizeof output};
    Check(memplan_get_output(instance, 0, i, &output, &error));
    if (!output.present || output.dtype != MEMPLAN_F32) continue;
    if (output.bytes > sizeof values)
      Fail(output.name, "it is too large to print");
    Check(memplan_read_output(instance, 0, i, values, output.bytes, &error));
    for (size_t k = 0; k < output.bytes / sizeof(float); ++k) {
      printf(k == 0 ? "%.9g" : " %.9g", values[k]);
    }
    printf("\n");
  }
  memplan_destroy(instance);
  return EXIT_SUCCESS;
}
