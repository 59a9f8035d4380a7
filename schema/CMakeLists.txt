include(../cmake/plan_schema.cmake)
memplan_library(memplan_schema .)
memplan_sources(ops ops)
target_sources(memplan_schema PRIVATE ${ops})
add_dependencies(memplan_schema memplan_plan_header)
target_include_directories(memplan_schema SYSTEM PUBLIC
  ${generated} ${flatbuffers_INCLUDE_DIRS})
# Otherwise reading TFLite's custom options would need the FlatBuffers library linked.
target_compile_definitions(memplan_schema PUBLIC FLATBUFFERS_LOCALE_INDEPENDENT=0)

memplan_library(memplan_support support memplan_schema memplan_llvm PkgConfig::xxhash)
add_subdirectory(onnx)
