memplan_library(memplan_core core memplan_schema)
# Otherwise GCC inlines no method of the executor, which doubles a step's cost.
target_compile_options(memplan_core PRIVATE -fno-semantic-interposition)
memplan_library(memplan_reference reference memplan_core)
add_subdirectory(cpu)
add_subdirectory(comm)

memplan_library(memplan_loader loader memplan_comm memplan_cpu ${CMAKE_DL_LIBS})
target_compile_definitions(memplan_loader PRIVATE
  MEMPLAN_VERSION="${PROJECT_VERSION}" MEMPLAN_HAS_CUDA=$<BOOL:${MEMPLAN_HAS_CUDA}>
  MEMPLAN_HAS_MPI=$<BOOL:${MEMPLAN_HAS_MPI}> MEMPLAN_HAS_NCCL=$<BOOL:${MEMPLAN_HAS_NCCL}>)
if(MEMPLAN_HAS_CUDA)
  add_subdirectory(cuda)
endif()

# Only these two use LLVM Support and the heap freely.
memplan_library(memplan_session session memplan_loader memplan_reference memplan_support)
memplan_library(memplan_serve serve memplan_session)

add_subdirectory(api)

# So that building the program alone builds what it loads for several ranks.
if(MEMPLAN_HAS_MPI)
  add_dependencies(memplan_loader memplan_mpi)
endif()
if(MEMPLAN_HAS_NCCL)
  add_dependencies(memplan_cuda memplan_nccl)
endif()
