set(header ${PROJECT_BINARY_DIR}/generated/schema/pte/program_generated.h)
add_custom_command(
  OUTPUT ${header}
  COMMAND ${FLATC} --cpp --cpp-std c++17 --scoped-enums
          -o ${PROJECT_BINARY_DIR}/generated/schema/pte
          ${CMAKE_CURRENT_SOURCE_DIR}/program.fbs
  DEPENDS program.fbs)
add_custom_target(memplan_schema_pte DEPENDS ${header})
