# usage: cmake -P cmake/layering.cmake, from the root of the checkout
# Fails if a source includes a header that its layer may not use. Every build runs it.
cmake_minimum_required(VERSION 3.22)

# layer(FOLDER USES...): FOLDER, with those of its subfolders that have no row, may use
# the named layers and all that they may use. They must stand above it, so there is no cycle.
function(layer folder)
  set(usable ${folder})
  foreach(used ${ARGN})
    if(NOT DEFINED usable_${used})
      message(FATAL_ERROR "The layer ${used} must stand above ${folder}, which uses it")
    endif()
    list(APPEND usable ${usable_${used}})
  endforeach()
  list(REMOVE_DUPLICATES usable)
  set(usable_${folder} ${usable} PARENT_SCOPE)
endfunction()

layer(llvm)
layer(schema)

# The nearest folder around `path` that has a row, or nothing.
function(layer_of result path)
  while(path AND NOT DEFINED usable_${path})
    cmake_path(GET path PARENT_PATH path)
  endwhile()
  set(${result} "${path}" PARENT_SCOPE)
endfunction()

set(patterns)
foreach(folder schema runtime planner profiler cli)
  list(APPEND patterns ${folder}/*.h ${folder}/*.cc ${folder}/*.cu ${folder}/*.cuh)
endforeach()
file(GLOB_RECURSE sources RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} ${patterns})

foreach(source ${sources})
  layer_of(own ${source})
  if(NOT own)
    message(SEND_ERROR "${source} is in no layer; give its folder a row")
    continue()
  endif()
  file(STRINGS ${source} lines REGEX "^ *# *include [\"<](\\.\\.|llvm|schema|runtime|planner|profiler|cli|tests)/")
  foreach(line ${lines})
    string(REGEX REPLACE "^[^\"<]*[\"<]([^\">]*).*" "\\1" header "${line}")
    layer_of(used ${header})
    if(NOT used IN_LIST usable_${own})
      message(SEND_ERROR "${source} includes ${header}, which the layer ${own} may not use")
    endif()
  endforeach()
endforeach()
