memplan_library(memplan_comm . memplan_core Threads::Threads)
target_compile_options(memplan_comm PRIVATE -fopenmp-simd -fno-trapping-math)

# memplan_world_module(NAME FOLDER DEPENDENCY...) links libNAME.so in lib/.
function(memplan_world_module name folder)
  memplan_sources(sources ${folder})
  add_library(${name} MODULE ${sources})
  target_link_libraries(${name} PRIVATE memplan_comm ${ARGN})
  target_link_options(${name} PRIVATE LINKER:--no-undefined LINKER:--exclude-libs,ALL)
  target_compile_definitions(${name} PRIVATE MEMPLAN_VERSION="${PROJECT_VERSION}")
  set_target_properties(${name} PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib CXX_VISIBILITY_PRESET hidden)
  memplan_warnings(${name})
endfunction()

if(MEMPLAN_HAS_MPI)
  memplan_world_module(memplan_mpi mpi MPI::MPI_C)
  target_compile_definitions(memplan_mpi PRIVATE OMPI_SKIP_MPICXX MPICH_SKIP_MPICXX)
endif()
if(MEMPLAN_HAS_NCCL)
  memplan_world_module(memplan_nccl nccl CUDA::cudart_static ${NCCL_LIBRARY})
  target_sources(memplan_nccl PRIVATE ../cuda/check.cc)
  target_include_directories(memplan_nccl SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
endif()
