include(../cmake/plan_schema.cmake)
memplan_library(memplan_schema .)
memplan_sources(ops ops)
target_sources(memplan_schema PRIVATE ${ops})
add_dependencies(memplan_schema memplan_plan_header)
target_include_directories(memplan_schema SYSTEM PUBLIC
  ${generated} ${flatbuffers_INCLUDE_DIRS})

# Headers that the planner and the profiler share and the runtime never uses.
add_library(memplan_offline INTERFACE)
target_link_libraries(memplan_offline INTERFACE
  memplan_schema memplan_llvm PkgConfig::xxhash)
memplan_library(memplan_safetensors safetensors memplan_offline)
add_subdirectory(onnx)
