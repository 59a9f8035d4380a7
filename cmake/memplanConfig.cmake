# find_package(memplan [COMPONENTS core reference cpu cuda ranks serve planner]) gives
# a target memplan::NAME for each library that is installed, and the functions
# memplan_add_check and memplan_add_model.
include("${CMAKE_CURRENT_LIST_DIR}/memplanTargets.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/memplanCuda.cmake" OPTIONAL)
include("${CMAKE_CURRENT_LIST_DIR}/MemplanCheck.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/MemplanModel.cmake")
find_program(MEMPLAN_EXECUTABLE memplan HINTS "${CMAKE_CURRENT_LIST_DIR}/../../../bin")

foreach(component IN LISTS memplan_FIND_COMPONENTS)
  set(memplan_${component}_FOUND FALSE)
  if(TARGET memplan::${component})
    set(memplan_${component}_FOUND TRUE)
  elseif(memplan_FIND_REQUIRED_${component})
    set(memplan_FOUND FALSE)
    set(memplan_NOT_FOUND_MESSAGE "this memplan has no component '${component}'")
  endif()
endforeach()
