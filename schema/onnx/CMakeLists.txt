set(stem ${PROJECT_BINARY_DIR}/generated/schema/onnx/model.pb)
add_custom_command(
  OUTPUT ${stem}.h ${stem}.cc
  COMMAND ${PROTOC} --cpp_out=${PROJECT_BINARY_DIR}/generated
          -I ${PROJECT_SOURCE_DIR} ${CMAKE_CURRENT_SOURCE_DIR}/model.proto
  DEPENDS model.proto)

add_library(memplan_schema_onnx STATIC ${stem}.cc)
target_include_directories(memplan_schema_onnx SYSTEM PUBLIC
  ${PROJECT_BINARY_DIR}/generated)
target_link_libraries(memplan_schema_onnx PUBLIC
  ${PROTOBUF_LITE_LIBRARY} Threads::Threads)
