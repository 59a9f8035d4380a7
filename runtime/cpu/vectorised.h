#pragma once

#include <cstdlib>  // Defines __GLIBC__.

// Compiles a function, and all that it inlines, once for each vector width;
// the loader picks. Clang cannot clone templates, and ThreadSanitizer starts
// too late for the code that picks.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) && \
    !defined(__SANITIZE_THREAD__)
#define MEMPLAN_VECTORISED \
  __attribute__((flatten, target_clones("avx512f", "avx2", "default")))
#else
#define MEMPLAN_VECTORISED __attribute__((flatten))
#endif
