function(memplan_warnings target)
  target_compile_options(${target} PRIVATE
    "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wshadow;-Wno-missing-field-initializers>"
    "$<$<AND:$<COMPILE_LANGUAGE:CXX>,$<BOOL:${MEMPLAN_WERROR}>>:-Werror>")
endfunction()

# The sources directly in `folder`, relative to the calling CMakeLists.txt.
function(memplan_sources result folder)
  file(GLOB found CONFIGURE_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/${folder}/*.cc)
  set(${result} ${found} PARENT_SCOPE)
endfunction()

# memplan_library(NAME FOLDER DEPENDENCY...)
function(memplan_library name folder)
  memplan_sources(sources ${folder})
  add_library(${name} STATIC ${sources})
  target_include_directories(${name} PUBLIC ${PROJECT_SOURCE_DIR})
  target_link_libraries(${name} PUBLIC ${ARGN})
  memplan_warnings(${name})
endfunction()

# memplan_test(NAME FOLDER DEPENDENCY...)
function(memplan_test name folder)
  memplan_sources(sources ${folder})
  add_executable(${name} ${sources})
  target_link_libraries(${name} PRIVATE ${ARGN} GTest::gmock GTest::gtest_main)
  target_compile_definitions(${name} PRIVATE
    MEMPLAN_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
  # Test bodies are long to optimise and quick to run.
  target_compile_options(${name} PRIVATE -O0)
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES)
endfunction()
