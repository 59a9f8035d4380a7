/* Runs a model once, from flash, with no heap. It reads the inputs' elements
 * from input.raw, one input after another, and writes output.raw likewise. */

#include "board.h"
#include "model.h"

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
  Check(model_init(&error));
  const int input = OpenFile("input.raw", kReadBytes);
  for (int i = 0; i < MODEL_INPUT_COUNT; ++i) {
    const memplan_tensor tensor = model_input(i);
    if (tensor.present) ReadFile(input, ElementsOf(&tensor), tensor.bytes);
  }
  Check(model_run(&error));
  const int output = OpenFile("output.raw", kWriteBytes);
  for (int i = 0; i < MODEL_OUTPUT_COUNT; ++i) {
    const memplan_tensor tensor = model_output(i);
    if (tensor.present) WriteFile(output, ElementsOf(&tensor), tensor.bytes);
  }
  return 0;
}
