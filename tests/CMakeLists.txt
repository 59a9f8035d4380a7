find_package(GTest REQUIRED)
include(GoogleTest)

memplan_test(schema_test schema memplan_schema)
memplan_test(conformance_test runtime/conformance memplan_cpu)
memplan_test(cpu_test runtime/cpu memplan_cpu)
memplan_test(pt2_test planner/import/pt2 memplan_import_pt2)
memplan_test(list_test planner/import/list memplan_import_list)
memplan_test(npy_test profiler/npy memplan_npy)

memplan_library(memplan_test_support support memplan_driver memplan_measure)
target_compile_options(memplan_test_support PRIVATE -O0)
memplan_test(ir_test planner/ir memplan_ir)
memplan_test(placement_test planner/placement memplan_placement)
memplan_test(analysis_test planner/analysis memplan_test_support)
memplan_test(transform_test planner/transform memplan_test_support)
memplan_test(driver_test planner/driver memplan_test_support)
memplan_test(verify_test profiler/verify memplan_test_support)
memplan_test(measure_test profiler/measure memplan_test_support)
memplan_test(core_test runtime/core memplan_test_support)

# Through the built program, with Python's standard library only.
find_program(PYTHON python3 REQUIRED)
file(GLOB command_tests CONFIGURE_DEPENDS cli/test_*.py)
foreach(path ${command_tests})
  get_filename_component(name ${path} NAME_WE)
  add_test(NAME cli.${name} COMMAND ${PYTHON} -B -m unittest ${name}
    WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}/cli)
  set_tests_properties(cli.${name} PROPERTIES
    ENVIRONMENT MEMPLAN=$<TARGET_FILE:memplan>)
endforeach()
