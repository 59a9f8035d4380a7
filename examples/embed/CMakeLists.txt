cmake_minimum_required(VERSION 3.22)
project(memplan_examples LANGUAGES C CXX)

if(NOT TARGET memplan::cpu)
  find_package(memplan 0.3 REQUIRED COMPONENTS cpu serve)
endif()
find_package(Threads REQUIRED)

add_executable(static_arena static_arena.c)
target_link_libraries(static_arena PRIVATE memplan::cpu)

add_executable(generate generate.c)
target_link_libraries(generate PRIVATE memplan::serve)

add_executable(server server.cc)
target_compile_features(server PRIVATE cxx_std_20)
target_link_libraries(server PRIVATE memplan::cpu Threads::Threads)
