# MEMPLAN_CORE_ONLY: memplan::core and memplan::reference as static libraries, for
# any target. They need only flatc and FlatBuffers' headers, both the host's.
find_program(FLATC flatc REQUIRED)
get_filename_component(flatc_folder ${FLATC} DIRECTORY)
find_path(FLATBUFFERS_HEADERS flatbuffers/flatbuffers.h HINTS ${flatc_folder}/../include
  NO_CMAKE_FIND_ROOT_PATH REQUIRED)
include(cmake/plan_schema.cmake)
# The folder around them holds the host's C library too.
file(MAKE_DIRECTORY ${generated})
file(CREATE_LINK ${FLATBUFFERS_HEADERS}/flatbuffers ${generated}/flatbuffers SYMBOLIC)

function(memplan_firmware_library name)
  set(target memplan_${name})
  file(GLOB sources CONFIGURE_DEPENDS ${ARGN})
  add_library(${target} STATIC ${sources})
  add_library(memplan::${name} ALIAS ${target})
  add_dependencies(${target} memplan_plan_header)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR})
  target_include_directories(${target} SYSTEM PRIVATE ${generated})
  # A failed assertion would print, and so link the heap.
  target_compile_definitions(${target} PRIVATE NDEBUG)
  target_compile_options(${target} PRIVATE -fno-exceptions -fno-rtti -fno-threadsafe-statics
    -fno-math-errno -ffunction-sections -fdata-sections)
  # As one unit, each shares its copies of inline functions.
  set_target_properties(${target} PROPERTIES
    POSITION_INDEPENDENT_CODE OFF UNITY_BUILD_BATCH_SIZE 0)
  memplan_publish(${target} ${name})
endfunction()

memplan_firmware_library(core schema/*.cc schema/ops/*.cc runtime/core/*.cc runtime/api/*.cc)
memplan_firmware_library(reference runtime/reference/*.cc
  runtime/api/backends/reference.cc runtime/api/backends/firmware.cc)
target_link_libraries(memplan_reference PUBLIC memplan_core)

# Where an integer model spends its time: the hot loops, and what each step costs.
foreach(name byte_conv depthwise integer_layer moves quantized runs)
  set_source_files_properties(runtime/reference/${name}.cc PROPERTIES
    SKIP_UNITY_BUILD_INCLUSION ON
    # GCC's first scheduling pass makes the loops run out of registers.
    COMPILE_OPTIONS "-O2;$<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>")
endforeach()
