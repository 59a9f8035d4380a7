# The runtime and the conformance suite for another processor; scripts/aarch64
# builds it. It needs no library of that processor's, only the host's headers.
cmake_minimum_required(VERSION 3.22)
find_program(CMAKE_CXX_COMPILER_LAUNCHER ccache)
project(memplan_cross VERSION 0 LANGUAGES CXX)

get_filename_component(PROJECT_SOURCE_DIR ../.. ABSOLUTE)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_UNITY_BUILD ON)
set(MEMPLAN_WERROR ON)
add_compile_options(-O2)
include(${PROJECT_SOURCE_DIR}/cmake/targets.cmake)
include(${PROJECT_SOURCE_DIR}/cmake/sanitizers.cmake)

find_package(Threads REQUIRED)
find_program(FLATC flatc REQUIRED)
include(${PROJECT_SOURCE_DIR}/cmake/plan_schema.cmake)
# The folder around them holds the host's C library too.
file(MAKE_DIRECTORY ${generated})
foreach(headers flatbuffers hwy)
  file(CREATE_LINK /usr/include/${headers} ${generated}/${headers} SYMBOLIC)
endforeach()
include_directories(SYSTEM ${generated})
add_library(memplan_highway INTERFACE)

memplan_library(memplan_schema ../../schema)
memplan_sources(ops ../../schema/ops)
target_sources(memplan_schema PRIVATE ${ops})
add_dependencies(memplan_schema memplan_plan_header)
memplan_library(memplan_core ../../runtime/core memplan_schema)
memplan_library(memplan_reference ../../runtime/reference memplan_core)
add_subdirectory(../../runtime/cpu cpu)
add_subdirectory(../../runtime/comm comm)
memplan_library(memplan_loader ../../runtime/loader memplan_comm memplan_cpu ${CMAKE_DL_LIBS})
target_compile_definitions(memplan_loader PRIVATE
  MEMPLAN_VERSION="0" MEMPLAN_HAS_CUDA=0 MEMPLAN_HAS_MPI=0 MEMPLAN_HAS_NCCL=0)

set(googletest /usr/src/googletest/googletest)
memplan_sources(tests ../runtime/conformance)
add_executable(conformance_test ${tests}
  ${googletest}/src/gtest-all.cc ${googletest}/src/gtest_main.cc)
set_source_files_properties(${googletest}/src/gtest-all.cc PROPERTIES
  SKIP_UNITY_BUILD_INCLUSION ON)
target_include_directories(conformance_test SYSTEM PRIVATE ${googletest} ${googletest}/include)
target_link_libraries(conformance_test PRIVATE memplan_reference memplan_loader)
target_compile_options(conformance_test PRIVATE -O0)
# Emulated, most of the time goes to filling and comparing tensors.
set_source_files_properties(../runtime/conformance/tensor.cc PROPERTIES COMPILE_OPTIONS -O2)

enable_testing()
set(shards 4)
foreach(shard RANGE 1 ${shards})
  math(EXPR index "${shard} - 1")
  add_test(NAME conformance.${shard} COMMAND conformance_test --gtest_filter=*/cpu:*/cpu_no_dots)
  set_tests_properties(conformance.${shard} PROPERTIES ENVIRONMENT
    "GTEST_TOTAL_SHARDS=${shards};GTEST_SHARD_INDEX=${index}")
endforeach()
