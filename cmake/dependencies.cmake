find_package(PkgConfig REQUIRED)
find_package(Threads REQUIRED)
find_package(CLI11 REQUIRED)
find_package(simdjson REQUIRED)
pkg_check_modules(libzip REQUIRED IMPORTED_TARGET libzip)
pkg_check_modules(xxhash REQUIRED IMPORTED_TARGET libxxhash)
pkg_check_modules(flatbuffers REQUIRED IMPORTED_TARGET flatbuffers)
find_program(FLATC flatc REQUIRED)

# Static in a program, which then does not depend on a version of protobuf.
# Debian's archive cannot go into a shared library.
find_library(PROTOBUF_LITE_ARCHIVE NAMES libprotobuf-lite.a protobuf-lite REQUIRED)
find_library(PROTOBUF_LITE_SHARED protobuf-lite REQUIRED)
set(PROTOBUF_LITE_LIBRARY
  $<IF:$<STREQUAL:$<TARGET_PROPERTY:TYPE>,EXECUTABLE>,${PROTOBUF_LITE_ARCHIVE},${PROTOBUF_LITE_SHARED}>)
find_program(PROTOC protoc REQUIRED)

# Only its headers.
pkg_check_modules(highway REQUIRED libhwy)
add_library(memplan_highway INTERFACE)
target_include_directories(memplan_highway SYSTEM INTERFACE ${highway_INCLUDE_DIRS})

# libcsv ships no package file.
find_library(CSV_LIBRARY csv REQUIRED)

file(GLOB llvm_prefixes /usr/lib/llvm-1[4-9])
find_package(LLVM REQUIRED CONFIG HINTS ${llvm_prefixes})
add_library(memplan_llvm INTERFACE)
target_include_directories(memplan_llvm SYSTEM INTERFACE ${LLVM_INCLUDE_DIRS})
target_link_libraries(memplan_llvm INTERFACE LLVMSupport)
# LLVM Support names libraries, such as Z3, that nothing here calls.
target_link_options(memplan_llvm INTERFACE LINKER:--as-needed)
# GCC warns about LLVM 14's formatv once it has inlined it into our code.
target_compile_options(memplan_llvm INTERFACE
  $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
