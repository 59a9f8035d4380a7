memplan_library(memplan_core core memplan_schema)
add_subdirectory(cpu)
