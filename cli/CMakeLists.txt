memplan_library(memplan_commands . memplan_driver_gate memplan_html
  memplan_npy memplan_ranks memplan_serve memplan_trace CLI11::CLI11)

memplan_sources(sources program)
add_executable(memplan ${sources})
target_link_libraries(memplan PRIVATE memplan_commands memplan_interpose)
memplan_warnings(memplan)
install(TARGETS memplan DESTINATION bin COMPONENT program)

add_library(memplan_planner_api OBJECT library/planner.cc)
target_link_libraries(memplan_planner_api PUBLIC memplan_commands)
memplan_warnings(memplan_planner_api)
memplan_public_library(planner LINK memplan_planner_api)
