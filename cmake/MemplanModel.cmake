# memplan_add_model(NAME MODEL
#   [OPTIONS flag...]        For `memplan plan`, such as --capacity 64KiB.
#   [DEPENDS file|target...])  What makes the model, or what else it reads.
#
# Adds the static library NAME, which holds the model's plan, its weights, its
# memory and the kernels that it uses. Link it, and include NAME.h. The build
# plans the model, and again when it changes, and fails if it does not fit.
# A relative model is in the source folder. The program is MEMPLAN_EXECUTABLE.

include_guard(GLOBAL)

function(memplan_add_model name model)
  cmake_parse_arguments(PARSE_ARGV 2 arg "" "" "OPTIONS;DEPENDS")
  if(DEFINED arg_UNPARSED_ARGUMENTS)
    message(FATAL_ERROR
      "memplan_add_model(${name}): unknown arguments: ${arg_UNPARSED_ARGUMENTS}")
  endif()
  if(NOT name MATCHES "^[a-z][a-z0-9]*(_[a-z0-9]+)*$")
    message(FATAL_ERROR "memplan_add_model(${name}): the name begins each C function's, "
      "so write it in small letters, digits and single underscores")
  endif()
  if(NOT CMAKE_C_COMPILER_LOADED OR NOT CMAKE_CXX_COMPILER_LOADED)
    message(FATAL_ERROR "memplan_add_model needs project(... LANGUAGES C CXX)")
  endif()
  if(NOT MEMPLAN_EXECUTABLE)
    message(FATAL_ERROR "memplan is not on the path; set MEMPLAN_EXECUTABLE")
  endif()

  get_filename_component(model "${model}" ABSOLUTE)
  set(folder "${CMAKE_CURRENT_BINARY_DIR}/memplan/${name}")
  # It changes with the command, so that every generator plans again.
  file(CONFIGURE OUTPUT "${folder}/options.txt" CONTENT "@model@ @arg_OPTIONS@\n" @ONLY)
  if(IS_ABSOLUTE "${MEMPLAN_EXECUTABLE}")
    list(APPEND arg_DEPENDS "${MEMPLAN_EXECUTABLE}")
  endif()
  add_custom_command(OUTPUT "${folder}/${name}.c" "${folder}/${name}.h"
    COMMAND "${MEMPLAN_EXECUTABLE}" plan "${model}" --firmware "${folder}/${name}.c"
            ${arg_OPTIONS}
    DEPENDS "${model}" "${folder}/options.txt" ${arg_DEPENDS}
    COMMENT "Planning ${name}" VERBATIM)
  add_library(${name} STATIC "${folder}/${name}.c" "${folder}/${name}.h")
  target_compile_features(${name} PRIVATE c_std_11)
  target_include_directories(${name} PUBLIC "${folder}")
  target_link_libraries(${name} PUBLIC memplan::reference)
  # This is what leaves the other kernels out.
  if(CMAKE_C_COMPILER_ID MATCHES "^(GNU|Clang)$" AND NOT APPLE)
    target_compile_options(${name} PRIVATE -ffunction-sections -fdata-sections)
    target_link_options(${name} INTERFACE LINKER:--gc-sections)
  endif()
endfunction()
