memplan_library(memplan_cpu . memplan_reference Threads::Threads memplan_highway)
memplan_sources(conv_sources conv)
target_sources(memplan_cpu PRIVATE ${conv_sources})

# Highway compiles each of these once for each instruction set, by including it again.
# SVE's vectors cannot be array elements, and SSSE3 alone is too rare for its code.
memplan_sources(simd_sources simd)
target_sources(memplan_cpu PRIVATE ${simd_sources})
set_source_files_properties(${simd_sources} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
# Every 64-bit Arm core has NEON, so only x86 has a choice to make.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
  set(left_out HWY_SSSE3 HWY_AVX3_DL)
  # Instrumenting each takes half a minute, and threads are the same in all.
  if(MEMPLAN_SANITIZE)
    list(APPEND left_out HWY_SSE4)
  endif()
  if(MEMPLAN_SANITIZE STREQUAL thread)
    list(APPEND left_out HWY_AVX3)
  endif()
  list(JOIN left_out | left_out)
  target_compile_definitions(memplan_cpu PRIVATE "HWY_DISABLED_TARGETS=(${left_out})")
  # GCC's own way to clear a small struct takes longer than a short row.
  target_compile_options(memplan_cpu PRIVATE $<$<CXX_COMPILER_ID:GNU>:-mstringop-strategy=libcall>)
else()
  target_compile_definitions(memplan_cpu PRIVATE HWY_COMPILE_ONLY_STATIC
    "HWY_DISABLED_TARGETS=(HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128)")
endif()

# Without errno and traps, square roots and selections vectorise; no result
# changes. Without contraction, an element gets the same bits from a loop's
# vector body as from its scalar tail. Products fuse every multiply and add.
target_compile_options(memplan_cpu PRIVATE
  -fopenmp-simd -fno-math-errno -fno-trapping-math -ffp-contract=off
  # Clang warns of each loop that it leaves scalar, as it does when it instruments.
  $<$<CXX_COMPILER_ID:Clang>:-Wno-pass-failed>)
# Else GCC works out the pointers of a block's rows in vector registers, and
# stalls on copying structs that it has just written.
target_compile_options(memplan_cpu PRIVATE -fno-tree-slp-vectorize)
set_property(SOURCE simd/functions.cc simd/moves.cc simd/passes.cc APPEND PROPERTY
  COMPILE_OPTIONS -ftree-slp-vectorize)
if(MEMPLAN_SANITIZE)
  # UBSan takes a minute to instrument its unrolled loops. ASan still checks them.
  set_property(SOURCE ${simd_sources} APPEND PROPERTY COMPILE_OPTIONS -fno-sanitize=undefined)
endif()
# Its assertions call into its library, and only its headers are used.
set_property(SOURCE ${simd_sources} APPEND PROPERTY COMPILE_DEFINITIONS HWY_IS_DEBUG_BUILD=0)
