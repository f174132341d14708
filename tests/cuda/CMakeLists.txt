# Each test or example becomes test_cuda_<name> for a GPU, and test_cuda_host_<name> for the shim.
file(GLOB tests CONFIGURE_DEPENDS test_*.c ${PROJECT_SOURCE_DIR}/examples/cuda/*.c)

function(add_cuda_tests prefix)
  add_library(${prefix}_harness OBJECT harness.c mirror.c)
  target_link_libraries(${prefix}_harness PUBLIC opwright_draws ${ARGN})
  add_custom_target(${prefix}_all)
  foreach(source IN LISTS tests)
    get_filename_component(name ${source} NAME_WE)
    string(REGEX REPLACE "^test_" "" name ${name})
    set(name ${prefix}_${name})
    add_executable(${name} ${source})
    target_link_libraries(${name} PRIVATE ${prefix}_harness ${ARGN})
    set_target_properties(${name} PROPERTIES ENABLE_EXPORTS ON) # the shim's cuBLAS and driver, for dlsym
    add_dependencies(${prefix}_all ${name})
    add_test(NAME ${name} COMMAND ${name})
    if(OPWRIGHT_CUDA)
      add_test(NAME ${name}_sanitized COMMAND ${COMPUTE_SANITIZER} --error-exitcode 1
        --report-api-errors no $<TARGET_FILE:${name}>)
      set_tests_properties(${name}_sanitized PROPERTIES ENVIRONMENT OPWRIGHT_TEST_MOST_CASES=20)
    endif()
  endforeach()
endfunction()

if(OPWRIGHT_CUDA)
  find_program(COMPUTE_SANITIZER compute-sanitizer HINTS ${CUDAToolkit_BIN_DIR})
  add_cuda_tests(test_cuda CUDA::cudart_static)
  return()
endif()

# The back end's own sources as C++. Its objects are linked first, so they stand in for
# src/cuda/absent.c in the static library. UBSan catches the misaligned accesses that a GPU faults on.
file(GLOB shim CONFIGURE_DEPENDS shim/*.cpp)
add_library(opwright_cuda_on_host OBJECT ${shim} ${cuda_sources})
list(FILTER cuda_sources INCLUDE REGEX "\\.cu$")
set(checks -fsanitize=alignment,bounds -fno-sanitize-recover=all)
set_source_files_properties(${cuda_sources} planted_faults.cpp PROPERTIES LANGUAGE CXX COMPILE_OPTIONS "-O1;${checks}")
target_compile_features(opwright_cuda_on_host PUBLIC cxx_std_20)
target_compile_definitions(opwright_cuda_on_host PRIVATE OW_CUBLASLT_SONAME=nullptr OW_CUDA_DRIVER_SONAME=nullptr PUBLIC OW_BUILT_FOR_SM90A=1)
target_compile_options(opwright_cuda_on_host PUBLIC -Wno-unknown-pragmas -Wno-missing-field-initializers)
target_include_directories(opwright_cuda_on_host BEFORE PUBLIC shim/include)
target_link_libraries(opwright_cuda_on_host PUBLIC opwright_internals ${CMAKE_DL_LIBS})
target_link_options(opwright_cuda_on_host INTERFACE ${checks})
add_cuda_tests(test_cuda_host opwright_cuda_on_host)

add_executable(test_cuda_host_planted_faults planted_faults.cpp)
target_link_libraries(test_cuda_host_planted_faults PRIVATE opwright_cuda_on_host opwright_static)
add_dependencies(test_cuda_host_all test_cuda_host_planted_faults)
add_test(NAME test_cuda_host_planted_faults COMMAND test_cuda_host_planted_faults)
