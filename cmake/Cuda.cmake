# The CUDA back end, as the object library opwright_cuda. The runtime is linked statically and
# cuBLASLt is loaded on first use, so the library also starts, and runs CPU ops, without either.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  # sm_80's code also runs on sm_86 and sm_89, and newer GPUs compile its PTX.
  set(CMAKE_CUDA_ARCHITECTURES 80 90a-real)
endif()
enable_language(CXX CUDA)
find_package(CUDAToolkit 12 REQUIRED)

add_library(opwright_cuda OBJECT ${cuda_sources})
set_target_properties(opwright_cuda PROPERTIES CUDA_VISIBILITY_PRESET hidden)
target_link_libraries(opwright_cuda PRIVATE opwright_internals)
string(REGEX MATCH "90a" sm90a "${CMAKE_CUDA_ARCHITECTURES}")
target_compile_definitions(opwright_cuda PRIVATE OW_BUILT_FOR_SM90A=$<BOOL:${sm90a}>
  OW_CUDA_DRIVER_SONAME="libcuda.so.1" OW_CUBLASLT_SONAME="libcublasLt.so.${CUDAToolkit_VERSION_MAJOR}")
# CUDA_STANDARD knows nvcc's C++20 only from CMake 3.25.2 on.
# As on the CPU, a multiply-add is fused only where the code asks for it.
set(nvcc_flags -std=c++20 -fmad=false -lineinfo --expt-relaxed-constexpr -Xptxas=-warn-spills
  -Xcompiler=-Wall,-fno-strict-aliasing)
if(OPWRIGHT_WERROR)
  list(APPEND nvcc_flags -Werror=all-warnings)
endif()
target_compile_options(opwright_cuda PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:${nvcc_flags}>)

message(NOTICE "The CUDA back end is compiled and checked on the host only; it has not run on a GPU. "
  "`make test-cuda` checks it on yours.")

get_target_property(cudart CUDA::cudart_static IMPORTED_LOCATION)
list(APPEND system_libraries ${cudart} stdc++ rt ${CMAKE_DL_LIBS})
list(APPEND link_flags ${cudart} -lstdc++ -lrt -ldl)
# Where dlopen finds cuBLASLt, unless the process has loaded one already.
list(APPEND CMAKE_INSTALL_RPATH ${CUDAToolkit_LIBRARY_DIR})
# Otherwise CMake pads the path with an empty entry, which the loader reads as the current folder.
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
