memplan_sources(sources .)
add_executable(memplan ${sources})
target_link_libraries(memplan PRIVATE memplan_driver memplan_report memplan_loader CLI11::CLI11)
memplan_warnings(memplan)
