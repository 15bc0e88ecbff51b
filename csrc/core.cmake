# The library ringserve_core: everything but the Python bindings.
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
find_package(Threads REQUIRED)

set(csrc ${CMAKE_CURRENT_LIST_DIR})
# Without contraction, the source alone decides where a product is rounded.
set(core_options -Wall -Wextra -ffp-contract=off -fno-math-errno)

add_library(ringserve_core STATIC
  ${csrc}/attention_schedule.cpp
  ${csrc}/cache.cpp
  ${csrc}/dispatch.cpp
  ${csrc}/executor.cpp
  ${csrc}/experts.cpp
  ${csrc}/floors.cpp
  ${csrc}/int4.cpp
  ${csrc}/memory.cpp
  ${csrc}/placement.cpp
  ${csrc}/recurrent.cpp
  ${csrc}/stack.cpp
  ${csrc}/step.cpp
  ${csrc}/thread_pool.cpp)
target_include_directories(ringserve_core INTERFACE ${csrc})
target_compile_options(ringserve_core PRIVATE ${core_options})
target_link_libraries(ringserve_core PUBLIC Threads::Threads)

# Compiles the kernels over simd/<header>, with the flags that follow. dispatch.cpp lists the sets.
function(add_kernel_set name header)
  add_library(kernels_${name} OBJECT ${csrc}/kernels/kernel_set.cpp)
  target_include_directories(kernels_${name} PRIVATE ${csrc})
  target_compile_definitions(kernels_${name} PRIVATE
    RINGSERVE_ISA=${name} RINGSERVE_ISA_HEADER="simd/${header}")
  target_compile_options(kernels_${name} PRIVATE ${core_options} -fno-strict-aliasing ${ARGN})
  target_sources(ringserve_core PRIVATE $<TARGET_OBJECTS:kernels_${name}>)
endfunction()

add_kernel_set(portable portable.h)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  set(avx2_flags -mavx2 -mfma -mf16c)
  set(avx512_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    # GCC's scheduler would gather a loop's evenly spread prefetches into one burst. AVX2's integer
    # products are far slower without it.
    list(APPEND avx512_flags -fno-schedule-insns2)
  endif()
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
    # GCC 12 warns about its own AVX-512 intrinsics.
    list(APPEND avx512_flags -Wno-uninitialized -Wno-maybe-uninitialized)
  endif()
  add_kernel_set(avx2 avx2.h ${avx2_flags})
  add_kernel_set(avx512 avx512.h ${avx512_flags})
  set(bf16_flags ${avx512_flags} -mavx512bf16 -mavx512vbmi)
  add_kernel_set(avx512_bf16 avx512.h ${bf16_flags})
  add_kernel_set(avx512_bf16_zen4 avx512.h ${bf16_flags} -DRINGSERVE_ZEN4)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  add_kernel_set(neon neon.h -march=armv8.2-a+dotprod)
endif()
