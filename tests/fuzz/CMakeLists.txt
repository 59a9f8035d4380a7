# Every build compiles the targets. Only that of scripts/fuzz links them.
memplan_library(memplan_fuzz_targets . memplan_driver memplan_gate memplan_html memplan_npy)
target_sources(memplan_fuzz_targets PRIVATE ${PROJECT_SOURCE_DIR}/cli/token_text.cc)
memplan_library(memplan_fuzz_mutators mutators memplan_support PkgConfig::flatbuffers)
target_compile_definitions(memplan_fuzz_mutators PRIVATE
  MEMPLAN_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
target_link_libraries(memplan_fuzz_targets PUBLIC memplan_fuzz_mutators)
if(NOT MEMPLAN_FUZZ)
  target_compile_options(memplan_fuzz_targets PRIVATE -O0)
  target_compile_options(memplan_fuzz_mutators PRIVATE -O0)
  return()
endif()

# Watching the mutators would only slow the search down.
target_compile_options(memplan_fuzz_mutators PRIVATE -fno-sanitize=all)
file(CONFIGURE OUTPUT empty.cc CONTENT "")
foreach(name Pt2 Onnx Tflite Pte Config List Text Plan)
  string(TOLOWER ${name}_fuzzer program)
  add_executable(${program} ${CMAKE_CURRENT_BINARY_DIR}/empty.cc)
  target_link_libraries(${program} PRIVATE memplan_fuzz_targets)
  # One unit holds all targets, so the linker gives one libFuzzer's names.
  target_link_options(${program} PRIVATE -fsanitize=fuzzer
    LINKER:--defsym=LLVMFuzzerTestOneInput=Fuzz${name}
    LINKER:--defsym=LLVMFuzzerCustomMutator=Mutate${name})
endforeach()
