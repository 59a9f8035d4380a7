cmake_minimum_required(VERSION 3.22)

find_program(CCACHE ccache)
if(CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CCACHE})
endif()

# Release keeps assertions: a broken invariant must not become a wrong plan.
set(CMAKE_CXX_FLAGS_RELEASE "-O2" CACHE STRING "")
set(CMAKE_BUILD_TYPE Release CACHE STRING "")

# Most of a source's time goes to the libraries' headers, so several share them.
set(CMAKE_UNITY_BUILD ON CACHE BOOL "Compile a few sources as one")

project(memplan VERSION 0.3.0 LANGUAGES C CXX)

option(MEMPLAN_TESTS "Build the tests and benchmarks" ON)
option(MEMPLAN_WERROR "Treat compiler warnings in the source as errors" OFF)
option(MEMPLAN_CUDA "Build the CUDA backend if its toolkit is found" ON)
option(MEMPLAN_MPI "Build the MPI and NCCL transports if their libraries are found" ON)
option(MEMPLAN_CORE_ONLY "Build only the core and the reference kernels, for firmware" OFF)
option(MEMPLAN_PYTHON "Build the Python extension; pip sets it" OFF)
option(MEMPLAN_FUZZ "Link the fuzzers; scripts/fuzz sets the flags that they need" OFF)
set(MEMPLAN_SANITIZE "" CACHE STRING "What -fsanitize takes, such as address,undefined")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

# Binaries name no folder of the machine that built them, and clones share ccache.
add_compile_options(-ffile-prefix-map=${PROJECT_SOURCE_DIR}/=)
include_directories(runtime/include)

include(cmake/targets.cmake)
if(MEMPLAN_CORE_ONLY)
  include(cmake/core_only.cmake)
  include(cmake/install.cmake)
  return()
endif()

include(cmake/dependencies.cmake)
include(cmake/sanitizers.cmake)
include(cmake/cuda.cmake)
include(cmake/transports.cmake)

add_subdirectory(schema)
add_subdirectory(runtime)
add_subdirectory(profiler)
add_subdirectory(planner)
add_subdirectory(cli)
add_custom_target(layering COMMAND ${CMAKE_COMMAND} -P cmake/layering.cmake
  WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
add_dependencies(memplan layering)
if(MEMPLAN_PYTHON)
  add_subdirectory(python)
endif()
include(cmake/install.cmake)
include(cmake/debian.cmake)

if(MEMPLAN_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(bench)
  add_subdirectory(examples/embed)
endif()
if(MEMPLAN_TESTS OR MEMPLAN_FUZZ)
  add_subdirectory(tests/fuzz)
endif()
