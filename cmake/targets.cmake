function(memplan_warnings target)
  target_compile_options(${target} PRIVATE
    "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wshadow;-Wno-missing-field-initializers>"
    # GCC 12's std::stable_sort calls a function that its own headers deprecate.
    $<$<CXX_COMPILER_ID:Clang>:-Wno-deprecated-declarations>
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
  memplan_sanitize(${name})
  memplan_warnings(${name})
endfunction()

# Generates FOLDER/STEM_generated.h from FOLDER/STEM.fbs, for the target and
# those that link it.
function(memplan_flatbuffer target folder stem)
  file(RELATIVE_PATH path ${PROJECT_SOURCE_DIR} ${CMAKE_CURRENT_SOURCE_DIR}/${folder})
  set(schema ${PROJECT_SOURCE_DIR}/${path}/${stem}.fbs)
  set(into ${PROJECT_BINARY_DIR}/generated/${path})
  add_custom_command(OUTPUT ${into}/${stem}_generated.h DEPENDS ${schema}
    COMMAND ${FLATC} --cpp --cpp-std c++17 --scoped-enums -o ${into} ${schema})
  target_sources(${target} PRIVATE ${into}/${stem}_generated.h)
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
  memplan_sanitize(${name})
  set(label plain)
  if(name IN_LIST threaded_tests)
    set(label threaded)
  endif()
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES
    PROPERTIES LABELS ${label})
endfunction()

# Installs a library of the C API as memplan::NAME.
function(memplan_publish target name)
  target_include_directories(${target} PUBLIC
    $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/runtime/include> $<INSTALL_INTERFACE:include>)
  target_compile_definitions(${target} PRIVATE MEMPLAN_VERSION="${PROJECT_VERSION}")
  set_target_properties(${target} PROPERTIES EXPORT_NAME ${name})
  memplan_warnings(${target})
  install(TARGETS ${target} EXPORT memplan DESTINATION lib COMPONENT libraries)
  set_property(GLOBAL APPEND PROPERTY MEMPLAN_PUBLIC_LIBRARIES ${name})
endfunction()

# memplan_public_library(NAME SOURCES source... LINK dependency...) makes
# libmemplan_NAME.so, which exports only the C API, and installs it as
# memplan::NAME. It holds its own copy of the static libraries that it links.
function(memplan_public_library name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LINK")
  set(target memplan_public_${name})
  set(exports ${PROJECT_SOURCE_DIR}/cmake/exports.map)
  add_library(${target} SHARED ${arg_SOURCES})
  add_library(memplan::${name} ALIAS ${target})
  target_link_libraries(${target} PRIVATE ${arg_LINK})
  target_link_options(${target} PRIVATE LINKER:--version-script=${exports} LINKER:--gc-sections)
  # The C API only grows, so the SOVERSION stays.
  set_target_properties(${target} PROPERTIES
    OUTPUT_NAME memplan_${name} SOVERSION 0 LINK_DEPENDS ${exports}
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib INSTALL_RPATH $ORIGIN)
  memplan_publish(${target} ${name})
endfunction()
