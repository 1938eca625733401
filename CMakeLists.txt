cmake_minimum_required(VERSION 3.25)
project(tandem VERSION 0.1.0 LANGUAGES C CXX
        DESCRIPTION "One language model across several GPUs and machines")

option(TANDEM_CUDA "Build the CUDA backend where the toolkit is found" ON)
option(TANDEM_TESTS "Build the tests, the CUDA emulator and the benchmarks" ${PROJECT_IS_TOP_LEVEL})
option(TANDEM_WERROR "Treat compiler warnings as errors" OFF)

include(cmake/Targets.cmake)
include(cmake/Dependencies.cmake)
include(cmake/Cuda.cmake)

add_subdirectory(src/base)
add_subdirectory(src/checkpoint)
add_subdirectory(src/text)
add_subdirectory(kernels/cpu)
add_subdirectory(src/backend)
add_subdirectory(src/comm)
if(TANDEM_HAVE_CUDA)
  add_subdirectory(kernels/cuda)
  add_subdirectory(src/backend/cuda)
  add_subdirectory(src/comm/nccl)
endif()

if(TANDEM_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
