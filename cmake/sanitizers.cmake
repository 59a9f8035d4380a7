# With MEMPLAN_SANITIZE, instruments everything; it needs Clang. Optimising would
# double the build's time, which only the libraries that tests spend theirs in repay.
if(MEMPLAN_SANITIZE)
  # The vptr check needs a C++ runtime, which the tests' C programs do not link.
  set(MEMPLAN_SANITIZER_FLAGS
    -fsanitize=${MEMPLAN_SANITIZE} -fno-sanitize=vptr -fno-sanitize-recover=all)
  add_compile_options(${MEMPLAN_SANITIZER_FLAGS} -O0)
  add_link_options(${MEMPLAN_SANITIZER_FLAGS} -fuse-ld=lld)
  # Clang takes a precompiled header only with the flags that it was made with.
  set(CMAKE_CXX_COMPILE_OPTIONS_PIE -fPIC)
  file(CONFIGURE OUTPUT empty.cc CONTENT "")
  foreach(kind plain optimised test)
    add_library(precompiled_${kind} OBJECT ${PROJECT_BINARY_DIR}/empty.cc)
    target_link_libraries(precompiled_${kind} PRIVATE memplan_schema memplan_llvm)
    target_precompile_headers(precompiled_${kind} PRIVATE cmake/precompiled.h)
    # Otherwise ccache would miss whenever the header is made again.
    target_compile_options(precompiled_${kind} PRIVATE "SHELL:-Xclang -fno-pch-timestamp")
  endforeach()
  target_compile_options(precompiled_optimised PRIVATE -O1)
  target_compile_definitions(precompiled_test PRIVATE GTEST_HAS_PTHREAD=1)
  target_precompile_headers(precompiled_test PRIVATE <gmock/gmock.h>)
else()
  # A sanitizer's runtime is in the program, so its modules cannot have this.
  set(MEMPLAN_NO_UNDEFINED LINKER:--no-undefined)
endif()

function(memplan_sanitize target)
  if(NOT MEMPLAN_SANITIZE)
    return()
  endif()
  set(kind plain)
  if(target MATCHES "_test(_support)?$")
    set(kind test)
    set_target_properties(${target} PROPERTIES UNITY_BUILD ON)
  elseif(target MATCHES "_(schema|core|cpu|reference|placement|pools|ir|analysis|schedule|recompute|tile|verify)$")
    set(kind optimised)
    target_compile_options(${target} PRIVATE -O1)
  endif()
  # These have flags of their own, and no large headers.
  if(NOT target MATCHES "_(schema|core|cpu|comm)$")
    target_precompile_headers(${target} REUSE_FROM precompiled_${kind})
  endif()
endfunction()
