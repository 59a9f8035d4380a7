memplan_library(memplan_cpu . memplan_core Threads::Threads)

# Without errno and traps, square roots and selections vectorise; no result
# changes. Without contraction, an element gets the same bits from a loop's
# vector body as from its scalar tail. Products fuse every multiply and add.
target_compile_options(memplan_cpu PRIVATE
  -fopenmp-simd -fno-math-errno -fno-trapping-math -ffp-contract=off
  # Clang warns of each loop that it leaves scalar, as it does when it instruments.
  $<$<CXX_COMPILER_ID:Clang>:-Wno-pass-failed>)
set_source_files_properties(gemm.cc PROPERTIES COMPILE_OPTIONS -ffp-contract=fast)
if(MEMPLAN_SANITIZE)
  # UBSan takes a minute to instrument its unrolled loops. ASan still checks them.
  set_property(SOURCE gemm.cc APPEND PROPERTY COMPILE_OPTIONS -fno-sanitize=undefined)
endif()
