/* Runs a model as examples/cortex_m4 does, on that board. It also writes to
 * measured.raw how deep the model's calls took the stack, in bytes, and how
 * many ticks of the clock the run took. It keeps no function or datum that it
 * does not use, so all else in the firmware is the model's. */

#include <stdint.h>

#include "board.h"
#include "model.h"

#define SYSTICK ((volatile uint32_t*)0xE000E010)
enum { kControl, kReload, kCurrent };
enum { kMostTicks = 0xFFFFFF, kRunsOnCoreClock = 5, kWrapped = 1 << 16 };
enum { kPaintedWords = 1536, kPaint = 0x5AC3A53C };

static memplan_error error = {sizeof error};
static memplan_tensor tensor;

int main(void) {
  volatile uint32_t* top;
  __asm__ volatile("mov %0, sp" : "=r"(top));
  for (int i = 1; i <= kPaintedWords; ++i) top[-i] = kPaint;

  if (model_init(&error) != MEMPLAN_OK) Halt(error.message);
  /* So that every function of the header is linked, and has run. */
  if (model_bind(NULL, &error) != MEMPLAN_OK || !model_instance())
    Halt(error.message);
  const int input = OpenFile("input.raw", kReadBytes);
  for (int i = 0; i < MODEL_INPUT_COUNT; ++i) {
    tensor = model_input(i);
    if (tensor.present) ReadFile(input, tensor.data, tensor.bytes);
  }

  SYSTICK[kReload] = kMostTicks;
  SYSTICK[kCurrent] = 0;
  SYSTICK[kControl] = kRunsOnCoreClock;
  if (model_run(&error) != MEMPLAN_OK) Halt(error.message);
  const uint32_t ticks = -SYSTICK[kCurrent] & kMostTicks;
  if (SYSTICK[kControl] & kWrapped) Halt("the run is too long to time");

  const int output = OpenFile("output.raw", kWriteBytes);
  for (int i = 0; i < MODEL_OUTPUT_COUNT; ++i) {
    tensor = model_output(i);
    if (tensor.present) WriteFile(output, tensor.data, tensor.bytes);
  }
  int words = kPaintedWords;
  while (top[-words] == kPaint) --words;
  const uint32_t measured[] = {4 * words, ticks};
  WriteFile(OpenFile("measured.raw", kWriteBytes), measured, sizeof measured);
  return 0;
}
