# Firmware for the MPS2 AN386 board, which qemu-system-arm emulates.
cmake_minimum_required(VERSION 3.22)
project(firmware LANGUAGES C CXX)

set(MODEL "" CACHE FILEPATH "What `memplan plan` takes")
set(PLAN_FLAGS "" CACHE STRING "Its further flags, such as --capacity;64KiB")

find_package(memplan 0.3 REQUIRED COMPONENTS reference)

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${MODEL}")
execute_process(
  COMMAND ${MEMPLAN_EXECUTABLE} plan "${MODEL}" --json --alignment 16 --weights-in rom
          --target cortex-m4 -o model.mplan --weights-out model.mweights ${PLAN_FLAGS}
  WORKING_DIRECTORY ${PROJECT_BINARY_DIR}
  OUTPUT_VARIABLE report COMMAND_ERROR_IS_FATAL ANY)
string(JSON arena_bytes GET "${report}" arena_bytes)
string(JSON state_bytes GET "${report}" state_bytes)

add_executable(firmware main.c board.c)
target_compile_definitions(firmware PRIVATE ARENA_BYTES=${arena_bytes} STATE_BYTES=${state_bytes})
target_compile_options(firmware PRIVATE -Wa,-I${PROJECT_BINARY_DIR})
set_source_files_properties(main.c PROPERTIES OBJECT_DEPENDS ${PROJECT_BINARY_DIR}/model.mplan)
target_link_libraries(firmware PRIVATE memplan::reference)
target_link_options(firmware PRIVATE -nostartfiles -T${PROJECT_SOURCE_DIR}/board.ld)
