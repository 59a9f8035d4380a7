# What `cmake --install` adds to the program and the libraries, whose own lists
# install them. They go to lib/ on every system: the program finds its modules there.
include(CMakePackageConfigHelpers)

set(package_dir lib/cmake/memplan)
install(DIRECTORY runtime/include/ DESTINATION include COMPONENT development)
install(EXPORT memplan NAMESPACE memplan:: FILE memplanTargets.cmake
  DESTINATION ${package_dir} COMPONENT development)
write_basic_package_version_file(memplanConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/memplanConfig.cmake cmake/MemplanCheck.cmake
  ${PROJECT_BINARY_DIR}/memplanConfigVersion.cmake
  DESTINATION ${package_dir} COMPONENT development)
install(FILES schema/plan.fbs DESTINATION share/memplan COMPONENT development)

get_property(libraries GLOBAL PROPERTY MEMPLAN_PUBLIC_LIBRARIES)
foreach(library ${libraries})
  set(requires "memplan-core = ${PROJECT_VERSION}")
  if(library MATCHES "^(core|planner)$")
    set(requires)
  endif()
  configure_file(cmake/memplan.pc.in pkgconfig/memplan-${library}.pc @ONLY)
endforeach()
# The name that most people try first.
if(cpu IN_LIST libraries)
  set(library cpu)
  set(requires "memplan-core = ${PROJECT_VERSION}")
  configure_file(cmake/memplan.pc.in pkgconfig/memplan.pc @ONLY)
endif()
install(DIRECTORY ${PROJECT_BINARY_DIR}/pkgconfig DESTINATION lib COMPONENT development)
