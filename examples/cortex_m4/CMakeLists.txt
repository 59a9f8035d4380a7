# Firmware for the MPS2 AN386 board, which qemu-system-arm emulates.
cmake_minimum_required(VERSION 3.22)
project(firmware LANGUAGES C CXX)

set(MODEL "" CACHE FILEPATH "What `memplan plan` takes")
set(PLAN_FLAGS "" CACHE STRING "Its further flags, such as --capacity;64KiB")

find_package(memplan 0.3 REQUIRED COMPONENTS reference)
memplan_add_model(model "${MODEL}" OPTIONS ${PLAN_FLAGS})

add_executable(firmware main.c board.c)
target_link_libraries(firmware PRIVATE model)
target_link_options(firmware PRIVATE -nostartfiles -T${PROJECT_SOURCE_DIR}/board.ld)
