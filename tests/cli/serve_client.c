/* A client of memplan/serve.h, which makes the calls that its arguments name
 * and prints a line for each result. A failure's line is "error CODE MESSAGE".
 *
 * usage: serve_client PLAN WEIGHTS [CALL ARGUMENT...]...
 */
#include <memplan/serve.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { kMaxIds = 256, kMaxPrompts = 16 };

static memplan_model* model;
static memplan_error error = {sizeof error};

static bool Succeeded(memplan_code code) {
  if (code != MEMPLAN_OK) printf("error %d %s\n", (int)code, error.message);
  return code == MEMPLAN_OK;
}

static memplan_region ReadFile(const char* path) {
  FILE* file = fopen(path, "rb");
  if (file == NULL) return (memplan_region){NULL, 0};
  fseek(file, 0, SEEK_END);
  const size_t bytes = (size_t)ftell(file);
  void* data = malloc(bytes);
  rewind(file);
  const memplan_region region = {data, fread(data, 1, bytes, file)};
  fclose(file);
  return region;
}

/* Reads "1,2,3", and leaves `text` at whatever follows. */
static memplan_tokens ParseIds(char** text, int64_t* ids) {
  size_t count = 0;
  while (**text != '\0' && **text != '/') {
    ids[count++] = strtoll(*text, text, 10);
    if (**text == ',') ++*text;
  }
  return (memplan_tokens){count > 0 ? ids : NULL, count};
}

/* Ends the prompt whose index is `*context` after its first token. */
static bool OnToken(void* context, size_t prompt, int64_t token,
                    memplan_stop_reason reason) {
  printf("token %zu %lld %d\n", prompt, (long long)token, (int)reason);
  if (memplan_reset_model(model, NULL) != MEMPLAN_BAD_ARGUMENT ||
      memplan_close_model(model, NULL) != MEMPLAN_BAD_ARGUMENT) {
    puts("error 0 a callback could use the model");
  }
  return (int)prompt != *(int*)context;
}

/* generate IDS/IDS/... MAX_NEW_TOKENS STOP_IDS PROMPT_TO_END */
static void Generate(char** words) {
  int64_t ids[kMaxPrompts + 1][kMaxIds];
  memplan_tokens prompts[kMaxPrompts];
  size_t count = 0;
  do {
    prompts[count] = ParseIds(&words[0], ids[count]);
    ++count;
  } while (*words[0]++ == '/');
  int ended = atoi(words[3]);
  const memplan_generation generation = {sizeof generation,
                                         prompts,
                                         count,
                                         atoll(words[1]),
                                         ParseIds(&words[2], ids[count]),
                                         OnToken,
                                         &ended};
  Succeeded(memplan_generate(model, &generation, &error));
}

/* call ENTRY IDS, of an entry point from ids to f32. */
static void Call(char** words) {
  int64_t ids[kMaxIds];
  const memplan_region input = {ids,
                                sizeof ids[0] * ParseIds(&words[1], ids).count};
  memplan_tensor in = {sizeof in};
  memplan_tensor out = {sizeof out};
  if (!Succeeded(memplan_get_model_input(model, words[0], 0, &in, &error)) ||
      !Succeeded(memplan_get_model_output(model, words[0], 0, &out, &error))) {
    return;
  }
  float* values = malloc(out.bytes);
  const memplan_region output = {values, out.bytes};
  const memplan_model_call call = {sizeof call, words[0], &input,
                                   1,           &output,  1};
  if (Succeeded(memplan_call_model(model, &call, &error))) {
    printf("ports %s %lld %s %u\nvalues", in.name, (long long)in.shape[0],
           out.name, out.axis_count);
    for (size_t i = 0; i < out.bytes / sizeof(float); ++i)
      printf(" %.17g", values[i]);
    puts("");
  }
  free(values);
}

/* step IDS TARGETS LEARNING_RATE */
static void Step(char** words) {
  int64_t ids[kMaxIds];
  int64_t targets[kMaxIds];
  const memplan_batch batch = {sizeof batch,
                               ParseIds(&words[0], ids),
                               ParseIds(&words[1], targets),
                               atof(words[2]),
                               0.9,
                               0.999,
                               1e-8,
                               0.01};
  double loss = 0;
  if (Succeeded(memplan_train_step(model, &batch, &loss, &error)))
    printf("loss %.17g\n", loss);
}

static bool Append(void* folder, const char* name, const void* data,
                   size_t bytes) {
  char path[FILENAME_MAX];
  snprintf(path, sizeof path, "%s/%s", (const char*)folder, name);
  FILE* file = fopen(path, "ab");
  if (file == NULL) return false;
  const bool written = fwrite(data, 1, bytes, file) == bytes;
  return fclose(file) == 0 && written;
}

/* save FOLDER */
static void Save(char** words) {
  Succeeded(memplan_save_training(model, Append, words[0], &error));
}

/* resume MODEL_FILE OPTIMIZER_FILE */
static void Resume(char** words) {
  const memplan_region files[] = {ReadFile(words[0]), ReadFile(words[1])};
  int64_t steps = 0;
  if (Succeeded(
          memplan_resume_training(model, files[0], files[1], &steps, &error))) {
    printf("steps %lld\n", (long long)steps);
  }
  free(files[0].data);
  free(files[1].data);
}

static void Reset(char** words) {
  (void)words;
  Succeeded(memplan_reset_model(model, &error));
}

/* Passes null for whatever can be, and prints the codes. */
static void PassNulls(char** words) {
  (void)words;
  memplan_model* other = NULL;
  const memplan_generation no_size = {0};
  printf("codes %d %d %d %d %d %d %d %d %d\n",
         memplan_open_model(NULL, &other, NULL),
         memplan_open_model(NULL, NULL, NULL), memplan_reset_model(NULL, NULL),
         memplan_get_model_input(model, NULL, 0, NULL, NULL),
         memplan_call_model(model, NULL, NULL),
         memplan_generate(model, NULL, NULL),
         memplan_generate(model, &no_size, NULL),
         memplan_train_step(model, NULL, NULL, NULL),
         memplan_save_training(model, NULL, NULL, NULL));
}

static const struct {
  const char* name;
  int argument_count;
  void (*run)(char** words);
} kCalls[] = {{"generate", 4, Generate}, {"call", 2, Call},
              {"step", 3, Step},         {"save", 1, Save},
              {"resume", 2, Resume},     {"reset", 0, Reset},
              {"nulls", 0, PassNulls}};

int main(int argc, char** argv) {
  const memplan_model_options options = {sizeof options, ReadFile(argv[1]),
                                         ReadFile(argv[2])};
  const bool opened = Succeeded(memplan_open_model(&options, &model, &error));
  free(options.plan.data);
  for (int i = 3; opened && i < argc;) {
    size_t kind = 0;
    while (strcmp(kCalls[kind].name, argv[i]) != 0) ++kind;
    kCalls[kind].run(&argv[i + 1]);
    i += 1 + kCalls[kind].argument_count;
  }
  Succeeded(memplan_close_model(model, &error));
  free(options.weights.data);
  return EXIT_SUCCESS;
}
