/* Prints a prompt's continuation token by token, with a plan of any layout that
 * was made with --mode decode.
 *
 * usage: generate PLAN WEIGHTS MAX_NEW_TOKENS ID...
 */
#define _POSIX_C_SOURCE 200809L

#include <fcntl.h>
#include <memplan/serve.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

/* For the life of the process. */
static memplan_region MapFile(const char* path) {
  const int file = open(path, O_RDONLY);
  const size_t bytes = (size_t)lseek(file, 0, SEEK_END);
  void* data = mmap(NULL, bytes, PROT_READ, MAP_PRIVATE, file, 0);
  if (data == MAP_FAILED) {
    fprintf(stderr, "%s: cannot map it\n", path);
    exit(EXIT_FAILURE);
  }
  close(file);
  return (memplan_region){data, bytes};
}

/* Stops once the output is closed, as a server would when its client leaves. */
static bool PrintToken(void* out, size_t prompt, int64_t token,
                       memplan_stop_reason reason) {
  (void)prompt;
  fprintf(out, "%lld%c", (long long)token,
          reason == MEMPLAN_NOT_STOPPED ? ',' : '\n');
  return fflush(out) == 0;
}

int main(int argc, char** argv) {
  if (argc < 5) {
    fputs("usage: generate PLAN WEIGHTS MAX_NEW_TOKENS ID...\n", stderr);
    return EXIT_FAILURE;
  }
  int64_t ids[argc - 4];
  for (int i = 4; i < argc; ++i) ids[i - 4] = atoll(argv[i]);
  const memplan_tokens prompt = {ids, (size_t)argc - 4};
  const memplan_model_options options = {sizeof options, MapFile(argv[1]),
                                         MapFile(argv[2])};
  const memplan_generation generation = {.size = sizeof generation,
                                         .prompts = &prompt,
                                         .prompt_count = 1,
                                         .max_new_tokens = atoll(argv[3]),
                                         .on_token = PrintToken,
                                         .context = stdout};
  memplan_model* model = NULL;
  memplan_error error = {sizeof error};
  const bool done =
      memplan_open_model(&options, &model, &error) == MEMPLAN_OK &&
      memplan_generate(model, &generation, &error) == MEMPLAN_OK;
  if (!done) fprintf(stderr, "%s\n", error.message);
  memplan_close_model(model, NULL);
  return done ? EXIT_SUCCESS : EXIT_FAILURE;
}
