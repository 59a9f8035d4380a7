# Sets MEMPLAN_HAS_CUDA, and what the CUDA module needs if it is true.
set(MEMPLAN_HAS_CUDA OFF)
if(NOT MEMPLAN_CUDA)
  return()
endif()

find_package(CUDAToolkit 12 QUIET)
if(CUDAToolkit_FOUND)
  find_path(CUDNN_INCLUDE_DIR cudnn.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
  find_library(CUDNN_LIBRARY cudnn HINTS ${CUDAToolkit_LIBRARY_DIR})
endif()
if(CUDAToolkit_NVCC_EXECUTABLE AND TARGET CUDA::cublasLt
   AND CUDNN_INCLUDE_DIR AND CUDNN_LIBRARY)
  set(MEMPLAN_HAS_CUDA ON)
  message(STATUS "CUDA backend: on, with toolkit ${CUDAToolkit_VERSION}")
else()
  message(STATUS "CUDA backend: off; it needs CUDA 12 or later, and cuDNN")
endif()

# memplan_cuda_objects(RESULT SOURCE...) compiles .cu files. It calls nvcc itself
# because CMake has C++20 for CUDA only from 3.25.2 on.
function(memplan_cuda_objects result)
  set(host_flags -fPIC,-fvisibility=hidden,-Wall,-Wextra,-Wno-missing-field-initializers)
  set(objects)
  foreach(source ${ARGN})
    get_filename_component(name ${source} NAME)
    set(object ${CMAKE_CURRENT_BINARY_DIR}/${name}.o)
    # One pass of the front end serves both GPUs and the PTX, unless the source
    # tells the GPUs apart.
    set(gpus -gencode "arch=compute_80,code=[sm_80,sm_90,compute_80]")
    if(name MATCHES tensor_core)
      set(gpus -gencode "arch=compute_80,code=[sm_80,compute_80]"
               -gencode arch=compute_90,code=sm_90)
    endif()
    add_custom_command(
      OUTPUT ${object}
      COMMAND ${CMAKE_CXX_COMPILER_LAUNCHER} ${CUDAToolkit_NVCC_EXECUTABLE}
              -std=c++20 -O2 -DNDEBUG --expt-relaxed-constexpr
              -ccbin ${CMAKE_CXX_COMPILER} -Xcompiler ${host_flags}
              "$<$<BOOL:${MEMPLAN_WERROR}>:-Werror;all-warnings>"
              ${gpus}
              -I${PROJECT_SOURCE_DIR} -isystem ${PROJECT_BINARY_DIR}/generated
              -MD -MF ${object}.d -c ${source} -o ${object}
      DEPENDS ${source} memplan_schema
      DEPFILE ${object}.d
      WORKING_DIRECTORY ${PROJECT_BINARY_DIR}
      COMMENT "Building CUDA object ${name}"
      COMMAND_EXPAND_LISTS VERBATIM)
    list(APPEND objects ${object})
  endforeach()
  set(${result} ${objects} PARENT_SCOPE)
endfunction()

# memplan_cuda_module(NAME FOLDER SOURCE...) links libmemplan_cuda.so in FOLDER. The
# program loads it when asked to, and an embedder links it.
function(memplan_cuda_module name folder)
  add_library(${name} SHARED ${ARGN})
  target_link_libraries(${name} PRIVATE memplan_cuda_host ${CMAKE_DL_LIBS})
  target_link_options(${name} PRIVATE ${MEMPLAN_NO_UNDEFINED} LINKER:--exclude-libs,ALL)
  set_target_properties(${name} PROPERTIES
    OUTPUT_NAME memplan_cuda LIBRARY_OUTPUT_DIRECTORY ${folder}
    CXX_VISIBILITY_PRESET hidden LINKER_LANGUAGE CXX)
endfunction()
