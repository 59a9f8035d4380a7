memplan_library(memplan_ir ir memplan_offline)
memplan_library(memplan_placement placement Threads::Threads)
memplan_library(memplan_pools placement/pools memplan_placement)
memplan_library(memplan_build build memplan_ir memplan_cpu)
memplan_library(memplan_import_common import/common memplan_build)
memplan_library(memplan_import_pt2 import/pt2
  memplan_import_common simdjson::simdjson PkgConfig::libzip)
memplan_library(memplan_import_onnx import/onnx
  memplan_import_common memplan_schema_onnx)
memplan_sources(onnx_compute import/onnx/compute)
target_sources(memplan_import_onnx PRIVATE ${onnx_compute})
memplan_library(memplan_import_list import/list
  memplan_offline memplan_placement ${CSV_LIBRARY})
memplan_library(memplan_import_tflite import/tflite
  memplan_ir memplan_placement memplan_schema_tflite)
# Otherwise reading custom options would need the FlatBuffers library linked.
target_compile_definitions(memplan_import_tflite PRIVATE FLATBUFFERS_LOCALE_INDEPENDENT=0)
memplan_library(memplan_emit_tflite emit/tflite memplan_import_tflite)
memplan_library(memplan_import_pte import/pte memplan_ir)
add_dependencies(memplan_import_pte memplan_schema_pte)
memplan_library(memplan_analysis analysis memplan_ir memplan_placement)
memplan_library(memplan_transform transform memplan_analysis memplan_build)
foreach(folder simplify schedule fuse tile recompute differentiate)
  # A library each, since file-local names are unique only within a folder.
  memplan_library(memplan_${folder} transform/${folder} memplan_transform)
  target_link_libraries(memplan_transform PUBLIC memplan_${folder})
endforeach()
memplan_library(memplan_parallel parallel memplan_analysis memplan_build)
memplan_library(memplan_models models memplan_parallel memplan_transform)
memplan_sources(models_train models/train)
target_sources(memplan_models PRIVATE ${models_train})
memplan_library(memplan_import_hf import/hf memplan_models)
memplan_library(memplan_emit emit memplan_ir memplan_pools)
memplan_library(memplan_emit_pte emit/pte memplan_import_pte)
memplan_library(memplan_driver driver
  memplan_import_pt2 memplan_import_list memplan_analysis memplan_transform
  memplan_emit_tflite memplan_emit_pte memplan_import_onnx memplan_import_hf
  memplan_emit memplan_verify memplan_cpu)
target_compile_definitions(memplan_ir PUBLIC MEMPLAN_VERSION="${PROJECT_VERSION}")
