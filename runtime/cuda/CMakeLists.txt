memplan_sources(own .)
memplan_sources(libraries libraries)
add_library(memplan_cuda_host OBJECT ${own} ${libraries})
target_link_libraries(memplan_cuda_host PUBLIC memplan_schema)
target_include_directories(memplan_cuda_host SYSTEM PUBLIC
  ${CUDAToolkit_INCLUDE_DIRS} ${CUDNN_INCLUDE_DIR})
target_compile_definitions(memplan_cuda_host PRIVATE MEMPLAN_VERSION="${PROJECT_VERSION}")
# Each library's source has its own Check, which the others would hide.
set_target_properties(memplan_cuda_host PROPERTIES CXX_VISIBILITY_PRESET hidden UNITY_BUILD OFF)
memplan_warnings(memplan_cuda_host)

file(GLOB kernels CONFIGURE_DEPENDS kernels/*.cu)
memplan_cuda_objects(objects ${kernels})
memplan_cuda_module(memplan_cuda ${PROJECT_BINARY_DIR}/lib ${objects})
target_link_libraries(memplan_cuda PRIVATE
  CUDA::cudart_static CUDA::cublasLt ${CUDNN_LIBRARY})
target_link_libraries(memplan_cuda INTERFACE memplan::core)
set_target_properties(memplan_cuda PROPERTIES EXPORT_NAME cuda INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS memplan_cuda EXPORT memplan_cuda DESTINATION lib COMPONENT cuda)
