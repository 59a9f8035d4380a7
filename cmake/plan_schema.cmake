# The target memplan_plan_header writes schema/plan_generated.h under `generated`.
set(generated ${PROJECT_BINARY_DIR}/generated)
add_custom_command(
  OUTPUT ${generated}/schema/plan_generated.h
  COMMAND ${FLATC} --cpp --cpp-std c++17 --scoped-enums --gen-object-api
          -o ${generated}/schema ${PROJECT_SOURCE_DIR}/schema/plan.fbs
  DEPENDS ${PROJECT_SOURCE_DIR}/schema/plan.fbs)
add_custom_target(memplan_plan_header DEPENDS ${generated}/schema/plan_generated.h)
