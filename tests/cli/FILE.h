/* Written by memplan 0.3.0. */
#ifndef FILE_FIRMWARE_H
#define FILE_FIRMWARE_H

#include <memplan/runtime.h>

#define FILE_FLASH_BYTES 24464
#define FILE_RAM_BYTES 3932
#define FILE_ARENA_BYTES 2048
#define FILE_STATE_BYTES 0
#define FILE_INPUT_COUNT 1
#define FILE_OUTPUT_COUNT 1
#define FILE_EXTERNAL_COUNT 0

#ifdef __cplusplus
extern "C" {
#endif

/* Call one of these first, and again to reset the model's state. The second
 * takes a kernel for each opaque operator. `error` may be null. */
memplan_code file_init(memplan_error* error);
memplan_code file_init_with(
    const memplan_kernel* kernels, uint32_t count, memplan_error* error);

/* Then, if inputs are external, say where all FILE_EXTERNAL_COUNT lie. Call it
 * again to move one. */
memplan_code file_bind(const memplan_region* externals, memplan_error* error);

/* Where a tensor lies, with its type and shape; not `present` if there is no
 * such tensor. Write every input before each run, and read the outputs before
 * writing the next inputs, since they share the arena. */
memplan_tensor file_input(uint32_t index);
memplan_tensor file_output(uint32_t index);

memplan_code file_run(memplan_error* error);

/* For the rest of the C API, such as other entry points. */
memplan_instance* file_instance(void);

#ifdef __cplusplus
}
#endif

#endif
