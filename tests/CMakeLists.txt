find_package(GTest REQUIRED)
include(GoogleTest)

memplan_test(schema_test schema memplan_schema)
memplan_test(conformance_test runtime/conformance memplan_cpu)
memplan_test(cpu_test runtime/cpu memplan_cpu)
memplan_test(pt2_test planner/import/pt2 memplan_import_pt2)
memplan_test(list_test planner/import/list memplan_import_list)
memplan_test(npy_test profiler/npy memplan_npy)
