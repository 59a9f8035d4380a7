/* memplan's planner, in memplan::planner: the commands plan, inspect, verify,
 * apply, check and fit, inside the caller's process. It prints nothing,
 * installs no signal handler, and may be called from several threads at once.
 */
#ifndef MEMPLAN_PLANNER_H
#define MEMPLAN_PLANNER_H

/* NOLINTBEGIN(readability-identifier-naming) */
#include <stdbool.h>
#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

#if defined(__GNUC__)
#pragma GCC visibility push(default)
#endif

typedef struct memplan_command {
  size_t size;
  /* As on the command line, without the program: {"plan", "model.pt2"}. */
  const char* const* arguments;
  size_t argument_count;
  /* May be null. Polled from any thread while plan, inspect or apply searches;
   * once it is true, the best placement so far is used. */
  bool (*should_stop)(void* context);
  void* context;
} memplan_command;

/* The library owns it, and may append fields. */
typedef struct memplan_report {
  size_t size;
  /* The program's exit status: 0 yes; 1 no; 2 bad input; 3 the environment
   * failed. */
  int status;
  /* What the program prints with --json, and without it. */
  const char* json;
  const char* text;
  /* Why the status is not 0, or empty. */
  const char* error;
} memplan_report;

/* Null if the command is null or incomplete, or if memory has run out. */
const memplan_report* memplan_execute(const memplan_command* command);

/* Takes null too. */
void memplan_free_report(const memplan_report* report);

#if defined(__GNUC__)
#pragma GCC visibility pop
#endif

#ifdef __cplusplus
}
#endif
/* NOLINTEND(readability-identifier-naming) */

#endif /* MEMPLAN_PLANNER_H */
