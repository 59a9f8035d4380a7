add_executable(plan_bench plan_bench.cc)
target_link_libraries(plan_bench PRIVATE memplan_llvm benchmark::benchmark)
target_compile_definitions(plan_bench PRIVATE
  MEMPLAN_PROGRAM="${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/memplan"
  MEMPLAN_EXAMPLES="${PROJECT_SOURCE_DIR}/examples")
memplan_warnings(plan_bench)
