memplan_library(memplan_core core memplan_schema)
add_subdirectory(cpu)

memplan_library(memplan_loader loader memplan_core ${CMAKE_DL_LIBS})
target_compile_definitions(memplan_loader PRIVATE
  MEMPLAN_VERSION="${PROJECT_VERSION}" MEMPLAN_HAS_CUDA=$<BOOL:${MEMPLAN_HAS_CUDA}>)
if(MEMPLAN_HAS_CUDA)
  add_subdirectory(cuda)
endif()
