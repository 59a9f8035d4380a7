set(generated ${PROJECT_BINARY_DIR}/generated/schema/tflite)
add_custom_command(
  OUTPUT ${generated}/model_generated.h
  COMMAND ${FLATC} --cpp --cpp-std c++17 --scoped-enums
          -o ${generated} ${CMAKE_CURRENT_SOURCE_DIR}/model.fbs
  DEPENDS model.fbs)

add_library(memplan_schema_tflite INTERFACE ${generated}/model_generated.h)
target_link_libraries(memplan_schema_tflite INTERFACE memplan_schema)
