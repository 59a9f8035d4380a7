find_package(GTest REQUIRED)
include(GoogleTest)

# Those that `scripts/test --sanitize thread` builds and runs.
set(threaded_tests
  api_test comm_test conformance_test cpu_test placement_test pools_test serve_test
  session_test)

memplan_test(schema_test schema memplan_schema)
memplan_test(conformance_test runtime/conformance memplan_reference memplan_loader)
memplan_test(cpu_test runtime/cpu memplan_interpose)
memplan_test(comm_test runtime/comm memplan_loader)
memplan_test(pt2_test planner/import/pt2 memplan_import_pt2)
memplan_test(onnx_compute_test planner/import/onnx/compute memplan_import_onnx)
memplan_test(tflite_page_test planner/import/tflite memplan_import_tflite)
memplan_test(tflite_rewrite_test planner/hosts/tflite_micro/rewrite memplan_tflite_micro)
memplan_test(list_test planner/import/list memplan_import_list)
memplan_test(npy_test profiler/npy memplan_npy)

memplan_library(memplan_test_support support memplan_driver memplan_measure memplan_npy)
target_compile_options(memplan_test_support PRIVATE -O0)
memplan_test(ir_test planner/ir memplan_ir)
memplan_test(ops_test planner/ops memplan_ops)
memplan_test(fold_test planner/build/fold memplan_test_support)
memplan_test(placement_test planner/placement memplan_placement)
memplan_test(pools_test planner/placement/pools memplan_pools)
memplan_test(analysis_test planner/analysis memplan_test_support)
memplan_test(transform_test planner/transform memplan_test_support)
memplan_test(tile_test planner/transform/tile memplan_test_support)
memplan_test(stream_test planner/transform/stream memplan_test_support)
memplan_test(simplify_test planner/transform/simplify memplan_test_support)
memplan_test(schedule_test planner/transform/schedule memplan_test_support)
memplan_test(recompute_test planner/transform/recompute memplan_test_support)
memplan_test(differentiate_test planner/transform/differentiate memplan_test_support)
memplan_test(fuse_test planner/transform/fuse memplan_test_support)
memplan_test(speed_test planner/transform/speed memplan_test_support)
memplan_test(parallel_test planner/parallel memplan_parallel)
memplan_test(models_test planner/models memplan_models)
memplan_test(driver_test planner/driver memplan_test_support)
memplan_test(verify_test profiler/verify memplan_test_support)
memplan_test(measure_test profiler/measure memplan_test_support memplan_interpose)
memplan_test(session_test runtime/session memplan_test_support memplan_ranks memplan_interpose)
memplan_test(serve_test runtime/serve memplan_test_support memplan_serve)
memplan_test(core_test runtime/core memplan_test_support)
memplan_test(api_test runtime/api memplan_test_support memplan_interpose
  memplan::reference memplan::cpu memplan::ranks)
memplan_test(planner_library_test cli/library memplan::planner)
memplan_test(cuda_test runtime/cuda memplan_test_support memplan_loader)

add_custom_target(threaded_tests DEPENDS ${threaded_tests})

# For the programs that tests build against the installed libraries.
list(JOIN MEMPLAN_SANITIZER_FLAGS " " flags)
set(environment MEMPLAN=$<TARGET_FILE:memplan>
  CC=${CMAKE_C_COMPILER} CXX=${CMAKE_CXX_COMPILER} CFLAGS=${flags} CXXFLAGS=${flags})

# The CUDA backend as plain C++ on stand-ins for NVIDIA's libraries.
if(MEMPLAN_HAS_CUDA)
  set(emulated_dir ${PROJECT_BINARY_DIR}/lib/emulated)
  file(GLOB kernels CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/runtime/cuda/kernels/*.cu)
  set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS
    "-include;${CMAKE_CURRENT_SOURCE_DIR}/runtime/cuda/emulator/device_code.h")
  memplan_sources(emulator runtime/cuda/emulator)
  memplan_cuda_module(memplan_cuda_emulated ${emulated_dir} ${kernels} ${emulator})
  set_target_properties(memplan_cuda_emulated PROPERTIES UNITY_BUILD OFF)
  target_compile_options(memplan_cuda_emulated PRIVATE -O1 -fno-strict-aliasing -Wno-unknown-pragmas)
  if(MEMPLAN_HAS_NCCL)
    # One file under two names, so that both modules see the same emulated GPU.
    memplan_sources(nccl ../runtime/comm/nccl)
    target_sources(memplan_cuda_emulated PRIVATE ${nccl} runtime/cuda/emulator/nccl/nccl.cc)
    target_link_libraries(memplan_cuda_emulated PRIVATE memplan_comm)
    target_include_directories(memplan_cuda_emulated SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
    target_compile_definitions(memplan_cuda_emulated PRIVATE MEMPLAN_VERSION="${PROJECT_VERSION}")
    file(MAKE_DIRECTORY ${emulated_dir})
    file(CREATE_LINK libmemplan_cuda.so ${emulated_dir}/libmemplan_nccl.so SYMBOLIC)
    file(CREATE_LINK ../libmemplan_mpi.so ${emulated_dir}/libmemplan_mpi.so SYMBOLIC)
  endif()
  foreach(test conformance_test cuda_test)
    target_compile_definitions(${test} PRIVATE MEMPLAN_EMULATED_DIR="${emulated_dir}")
    add_dependencies(${test} memplan_cuda_emulated)
  endforeach()
  memplan_test(emulator_test runtime/cuda/emulator/tests memplan_schema)
  target_sources(emulator_test PRIVATE runtime/cuda/emulator/runtime.cc
    runtime/cuda/emulator/streams.cc runtime/cuda/emulator/threads.cc)
  set_target_properties(emulator_test PROPERTIES UNITY_BUILD OFF)
  target_include_directories(emulator_test SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
  list(APPEND environment MEMPLAN_EMULATED_DIR=${emulated_dir})
endif()

# Through the built program, with Python's standard library only.
find_program(PYTHON python3 REQUIRED)
file(GLOB command_tests CONFIGURE_DEPENDS cli/test_*.py)
foreach(path ${command_tests})
  get_filename_component(name ${path} NAME_WE)
  add_test(NAME cli.${name} COMMAND ${PYTHON} -B -m unittest ${name}
    WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}/cli)
  # These are the longest, and a cost starts them first.
  set_tests_properties(cli.${name} PROPERTIES ENVIRONMENT "${environment}" COST 1000)
endforeach()
