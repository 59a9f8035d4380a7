set(generated ${PROJECT_BINARY_DIR}/generated)
add_custom_command(
  OUTPUT ${generated}/schema/plan_generated.h
  COMMAND ${FLATC} --cpp --cpp-std c++17 --scoped-enums --gen-object-api
          -o ${generated}/schema ${CMAKE_CURRENT_SOURCE_DIR}/plan.fbs
  DEPENDS plan.fbs)

memplan_library(memplan_schema .)
target_sources(memplan_schema PRIVATE ${generated}/schema/plan_generated.h)
target_include_directories(memplan_schema SYSTEM PUBLIC
  ${generated} ${flatbuffers_INCLUDE_DIRS})

# Headers that the planner and the profiler share and the runtime never uses.
add_library(memplan_offline INTERFACE)
target_link_libraries(memplan_offline INTERFACE
  memplan_schema memplan_llvm PkgConfig::xxhash)
add_subdirectory(tflite)
add_subdirectory(onnx)
add_subdirectory(pte)
