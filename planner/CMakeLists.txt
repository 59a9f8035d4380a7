memplan_library(memplan_ir ir memplan_support)
memplan_library(memplan_placement placement Threads::Threads)
memplan_library(memplan_pools placement/pools memplan_placement)
memplan_library(memplan_build build memplan_ir)
memplan_library(memplan_fold build/fold memplan_ops memplan_cpu)
memplan_library(memplan_import_common import/common memplan_build)
memplan_library(memplan_import_pt2 import/pt2
  memplan_import_common simdjson::simdjson PkgConfig::libzip)
memplan_library(memplan_import_onnx import/onnx
  memplan_import_common memplan_fold memplan_schema_onnx)
memplan_sources(onnx_compute import/onnx/compute)
target_sources(memplan_import_onnx PRIVATE ${onnx_compute})
memplan_library(memplan_import_list import/list
  memplan_support memplan_placement ${CSV_LIBRARY})
memplan_library(memplan_import_tflite import/tflite
  memplan_import_common memplan_fold)
memplan_flatbuffer(memplan_import_tflite import/tflite model)
memplan_library(memplan_hosts hosts memplan_ir memplan_verify)
memplan_library(memplan_tflite_micro hosts/tflite_micro
  memplan_hosts memplan_import_tflite memplan_placement memplan_schedule)
memplan_sources(tflite_rewrite hosts/tflite_micro/rewrite)
target_sources(memplan_tflite_micro PRIVATE ${tflite_rewrite})
memplan_library(memplan_executorch hosts/executorch memplan_hosts)
memplan_flatbuffer(memplan_executorch hosts/executorch program)
memplan_flatbuffer(memplan_executorch hosts/executorch xnnpack)
memplan_library(memplan_ops ops memplan_build)
memplan_library(memplan_analysis analysis memplan_ops memplan_placement)
memplan_library(memplan_transform_base transform memplan_analysis)
# All the transforms. Each folder may use the base, and no other folder.
add_library(memplan_transform INTERFACE)
foreach(folder simplify schedule fuse tile stream recompute differentiate speed)
  memplan_library(memplan_${folder} transform/${folder} memplan_transform_base)
  target_link_libraries(memplan_transform INTERFACE memplan_${folder})
endforeach()
target_link_libraries(memplan_speed PUBLIC memplan_fold)
memplan_sources(speed_integers transform/speed/integers)
target_sources(memplan_speed PRIVATE ${speed_integers})
memplan_library(memplan_parallel parallel memplan_analysis memplan_build)
memplan_library(memplan_models models memplan_parallel memplan_transform)
memplan_sources(models_train models/train)
target_sources(memplan_models PRIVATE ${models_train})
memplan_library(memplan_import_hf import/hf memplan_models)
memplan_library(memplan_emit emit memplan_ops memplan_pools memplan_verify)
memplan_library(memplan_driver driver
  memplan_import_pt2 memplan_import_list memplan_analysis memplan_transform
  memplan_tflite_micro memplan_executorch memplan_import_onnx memplan_import_hf
  memplan_emit memplan_verify memplan_cpu)
memplan_library(memplan_driver_gate driver/gate memplan_driver memplan_gate)
target_compile_definitions(memplan_ir PUBLIC MEMPLAN_VERSION="${PROJECT_VERSION}")
