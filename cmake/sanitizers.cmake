# With MEMPLAN_SANITIZE, instruments everything. Optimising would double the
# build's time, which only the few libraries that tests spend theirs in repay.
if(MEMPLAN_SANITIZE)
  # The vptr check needs a C++ runtime, which the tests' C programs do not link.
  set(MEMPLAN_SANITIZER_FLAGS
    -fsanitize=${MEMPLAN_SANITIZE} -fno-sanitize=vptr -fno-sanitize-recover=all)
  add_compile_options(${MEMPLAN_SANITIZER_FLAGS} -O0)
  add_link_options(${MEMPLAN_SANITIZER_FLAGS} $<$<CXX_COMPILER_ID:Clang>:-fuse-ld=lld>)
else()
  # A sanitizer's runtime is in the program, so its modules cannot have this.
  set(MEMPLAN_NO_UNDEFINED LINKER:--no-undefined)
endif()

function(memplan_optimise_when_sanitized)
  foreach(name ${ARGN})
    if(MEMPLAN_SANITIZE)
      target_compile_options(memplan_${name} PRIVATE -O1)
    endif()
  endforeach()
endfunction()
