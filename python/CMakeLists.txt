find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(memplan_python NOMINSIZE NB_SUPPRESS_WARNINGS model.cc module.cc)
# nanobind's sources are not written to be compiled as one.
set_target_properties(nanobind-static PROPERTIES UNITY_BUILD OFF)
target_link_libraries(memplan_python PRIVATE memplan_planner_api)
# PyTorch and others in the process have an LLVM of their own.
file(CONFIGURE OUTPUT exports.map CONTENT "{ global: PyInit_*; local: *; };")
target_link_options(memplan_python PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_BINARY_DIR}/exports.map)
set_target_properties(memplan_python PROPERTIES OUTPUT_NAME _core)
memplan_warnings(memplan_python)
# The wheel holds these too.
add_dependencies(memplan_python memplan)
if(MEMPLAN_HAS_CUDA)
  add_dependencies(memplan_python memplan_cuda)
endif()
install(TARGETS memplan_python DESTINATION . COMPONENT python)
