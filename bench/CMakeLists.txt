find_package(benchmark REQUIRED)

add_executable(cpu_bench runtime/cpu_bench.cc)
target_link_libraries(cpu_bench PRIVATE memplan_cpu benchmark::benchmark)
memplan_warnings(cpu_bench)

add_executable(executor_bench runtime/executor_bench.cc)
target_link_libraries(executor_bench PRIVATE memplan_driver benchmark::benchmark)
memplan_warnings(executor_bench)
