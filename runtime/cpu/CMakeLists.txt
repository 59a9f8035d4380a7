memplan_library(memplan_cpu . memplan_core OpenMP::OpenMP_CXX ${DNNL_LIBRARY})
