# What `cmake --install` adds to the program and the libraries, whose own lists
# install them. They go to lib/ on every system: the program finds its modules there.
include(CMakePackageConfigHelpers)

set(package_dir lib/cmake/memplan)
install(DIRECTORY runtime/include/ DESTINATION include COMPONENT development)
install(EXPORT memplan NAMESPACE memplan:: FILE memplanTargets.cmake
  DESTINATION ${package_dir} COMPONENT development)
write_basic_package_version_file(memplanConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/memplanConfig.cmake cmake/MemplanCheck.cmake cmake/MemplanModel.cmake
  ${PROJECT_BINARY_DIR}/memplanConfigVersion.cmake
  DESTINATION ${package_dir} COMPONENT development)
install(FILES schema/plan.fbs DESTINATION share/memplan COMPONENT development)

function(memplan_pkg_config name library component)
  set(requires "memplan-core = ${PROJECT_VERSION}")
  if(library MATCHES "^(core|planner)$")
    set(requires)
  endif()
  configure_file(cmake/memplan.pc.in pkgconfig/${name}.pc @ONLY)
  install(FILES ${PROJECT_BINARY_DIR}/pkgconfig/${name}.pc
    DESTINATION lib/pkgconfig COMPONENT ${component})
endfunction()

get_property(libraries GLOBAL PROPERTY MEMPLAN_PUBLIC_LIBRARIES)
foreach(library ${libraries})
  memplan_pkg_config(memplan-${library} ${library} development)
endforeach()
if(cpu IN_LIST libraries)
  # The name that most people try first.
  memplan_pkg_config(memplan cpu development)
endif()

# Apart, since a package may leave CUDA out.
if(MEMPLAN_HAS_CUDA)
  install(EXPORT memplan_cuda NAMESPACE memplan:: FILE memplanCuda.cmake
    DESTINATION ${package_dir} COMPONENT cuda_development)
  memplan_pkg_config(memplan-cuda cuda cuda_development)
endif()
