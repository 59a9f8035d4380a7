# `cpack` in the build folder makes a .deb of all but the CUDA modules, whose
# libraries Debian does not have.
set(CPACK_GENERATOR DEB)
set(CPACK_DEB_COMPONENT_INSTALL ON)
set(CPACK_COMPONENTS_ALL program libraries development mpi documents)
set(CPACK_COMPONENTS_GROUPING ALL_COMPONENTS_IN_ONE)
set(CPACK_STRIP_FILES ON)
set(CPACK_PACKAGE_CONTACT "memplan developers" CACHE STRING "The .deb's maintainer")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "Memory planner, profiler and runtime for ML models")
set(CPACK_DEBIAN_PACKAGE_DESCRIPTION
  "The memplan command, and the C libraries of its runtime and planner.")
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
file(CONFIGURE OUTPUT triggers CONTENT "activate-noawait ldconfig\n")
set(CPACK_DEBIAN_PACKAGE_CONTROL_EXTRA ${PROJECT_BINARY_DIR}/triggers)
install(FILES LICENSE README.md DESTINATION share/doc/memplan COMPONENT documents)
install(DIRECTORY docs DESTINATION share/doc/memplan COMPONENT documents)
include(CPack)
