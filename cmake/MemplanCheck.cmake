# For projects that use memplan: include this file, or a copy of it.
#
# memplan_add_check(NAME
#   INPUTS file...           A model, or one for each rank.
#   BASELINE file
#   [TOLERANCE 1%|SIZE] [CAPACITY SIZE]
#   [MARKDOWN file] [JUNIT file]
#   [OPTIONS flag...]        Further flags, such as --dim batch=8.
#   [DEPENDS target...])     Those that make the inputs.
#
# Adds the test NAME, which runs `memplan check` and has the label `memplan`, and
# the target NAME_update, which rewrites the baseline. Relative inputs and
# baselines are in the source folder, and relative reports in the build folder.
# The program is MEMPLAN_EXECUTABLE, or else the `memplan` on the path.

include_guard(GLOBAL)

function(memplan_add_check name)
  cmake_parse_arguments(PARSE_ARGV 1 arg ""
    "BASELINE;TOLERANCE;CAPACITY;MARKDOWN;JUNIT" "INPUTS;OPTIONS;DEPENDS")
  if(DEFINED arg_UNPARSED_ARGUMENTS)
    message(FATAL_ERROR
      "memplan_add_check(${name}): unknown arguments: ${arg_UNPARSED_ARGUMENTS}")
  endif()
  if(NOT DEFINED arg_INPUTS OR NOT DEFINED arg_BASELINE)
    message(FATAL_ERROR "memplan_add_check(${name}) needs INPUTS and BASELINE")
  endif()
  find_program(MEMPLAN_EXECUTABLE memplan)
  if(NOT MEMPLAN_EXECUTABLE)
    message(FATAL_ERROR "memplan is not on the path; set MEMPLAN_EXECUTABLE")
  endif()

  set(judging)
  foreach(key TOLERANCE CAPACITY MARKDOWN JUNIT)
    if(NOT DEFINED arg_${key})
      continue()
    endif()
    set(value "${arg_${key}}")
    if(key MATCHES "^(MARKDOWN|JUNIT)$")
      get_filename_component(value "${value}" ABSOLUTE
        BASE_DIR "${CMAKE_CURRENT_BINARY_DIR}")
      get_filename_component(folder "${value}" DIRECTORY)
      file(MAKE_DIRECTORY "${folder}")
    endif()
    string(TOLOWER "--${key}" flag)
    list(APPEND judging ${flag} "${value}")
  endforeach()

  set(check "${MEMPLAN_EXECUTABLE}" check ${arg_INPUTS}
    --baseline "${arg_BASELINE}" ${arg_OPTIONS})
  add_test(NAME ${name} COMMAND ${check} ${judging}
    WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}")
  set_tests_properties(${name} PROPERTIES LABELS memplan)
  add_custom_target(${name}_update COMMAND ${check} --update
    WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}"
    COMMENT "Updating ${arg_BASELINE}" VERBATIM)
  if(DEFINED arg_DEPENDS)
    add_dependencies(${name}_update ${arg_DEPENDS})
    # CTest builds nothing, so the default build must.
    add_custom_target(${name}_inputs ALL)
    add_dependencies(${name}_inputs ${arg_DEPENDS})
  endif()
endfunction()
