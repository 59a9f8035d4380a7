memplan_library(memplan_cpu . memplan_core OpenMP::OpenMP_CXX ${DNNL_LIBRARY})

# Without errno and traps, square roots and selections vectorise; no result
# changes. Without contraction, an element gets the same bits from a loop's
# vector body as from its scalar tail.
target_compile_options(memplan_cpu PRIVATE
  -fno-math-errno -fno-trapping-math -ffp-contract=off)
