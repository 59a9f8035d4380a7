/* What the source that `memplan plan --firmware` writes asks of
 * memplan::reference. A program uses the header that is written with that
 * source, and nothing here: this may change with any release. */
#ifndef MEMPLAN_FIRMWARE_H
#define MEMPLAN_FIRMWARE_H

/* NOLINTBEGIN(readability-identifier-naming) */
#include "runtime.h"

#ifdef __cplusplus
extern "C" {
#endif

#if defined(__GNUC__)
#pragma GCC visibility push(default)
#endif

/* A kernel. The linker keeps only those that a source names. */
typedef struct memplan_routine memplan_routine;

/* What runs a step. Either may be null. */
typedef struct memplan_linked_step {
  const memplan_routine* kernel;
  const memplan_routine* activation;
} memplan_linked_step;

typedef struct memplan_firmware {
  /* It was checked when the source was written, and is not checked again. */
  const void* plan;
  const memplan_linked_step* steps;
  /* For the instance; aligned to 8. */
  memplan_region storage;
  /* Without the external inputs' regions. */
  memplan_memory memory;
} memplan_firmware;

/* Creates the instance, and binds the memory unless some inputs are external.
 * It fails if another version of memplan wrote the source. */
memplan_code memplan_start_firmware(const memplan_firmware* firmware,
                                    const memplan_kernel* kernels,
                                    uint32_t kernel_count,
                                    memplan_instance** instance,
                                    memplan_error* error);

#if defined(__GNUC__)
#pragma GCC visibility pop
#endif

#ifdef __cplusplus
}
#endif
/* NOLINTEND(readability-identifier-naming) */

#endif /* MEMPLAN_FIRMWARE_H */
