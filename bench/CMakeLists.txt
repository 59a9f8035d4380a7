find_package(benchmark REQUIRED)

add_subdirectory(planner)
add_subdirectory(runtime)
