# Finds the CUDA toolkit, or says why this is a CPU build. Sets
#   TANDEM_HAVE_CUDA, and with it the CUDAToolkit package and the CUDA language
#   TANDEM_HAVE_NCCL, and with it TANDEM_NCCL_INCLUDE_DIR
# Only headers and the static runtime are needed here: cuBLAS and NCCL are loaded at run time.

set(TANDEM_HAVE_CUDA OFF)
set(TANDEM_HAVE_NCCL OFF)

# Sets `obstacle` to why the CUDA backend cannot be built, or else sets `nvcc` and `nvcc_version`.
function(tandem_find_nvcc)
  set(obstacle "" PARENT_SCOPE)
  if(NOT TANDEM_CUDA)
    set(obstacle "TANDEM_CUDA is off" PARENT_SCOPE)
    return()
  endif()

  find_program(found NAMES ${CMAKE_CUDA_COMPILER} $ENV{CUDACXX} nvcc
               HINTS ${CUDAToolkit_ROOT} ENV CUDAToolkit_ROOT ENV CUDA_HOME
               PATHS /usr/local/cuda PATH_SUFFIXES bin NO_CACHE)
  if(NOT found)
    set(obstacle "nvcc is neither on PATH nor in /usr/local/cuda; for GPUs, install CUDA 12.4 or later"
        PARENT_SCOPE)
    return()
  endif()

  execute_process(COMMAND ${found} --version OUTPUT_VARIABLE banner ERROR_QUIET)
  if(NOT banner MATCHES "release ([0-9]+\\.[0-9]+)")
    set(obstacle "${found} does not run; reinstall the CUDA toolkit" PARENT_SCOPE)
    return()
  endif()
  set(version ${CMAKE_MATCH_1})
  if(version VERSION_LESS 12.4)
    set(obstacle "${found} is CUDA ${version}; for GPUs, install 12.4 or later and set CUDACXX to its nvcc"
        PARENT_SCOPE)
    return()
  endif()

  # Each toolkit rejects host compilers newer than itself.
  execute_process(COMMAND ${found} -ccbin ${host_compiler} -x cu -E /dev/null
                  RESULT_VARIABLE failed OUTPUT_QUIET ERROR_QUIET)
  if(failed)
    set(obstacle "CUDA ${version} does not accept ${host_compiler}; set CUDAHOSTCXX to an older g++"
        PARENT_SCOPE)
    return()
  endif()

  set(nvcc ${found} PARENT_SCOPE)
  set(nvcc_version ${version} PARENT_SCOPE)
endfunction()

# Sets `obstacle` if this machine has no GPU to build for. Otherwise it sets `architectures`, or
# leaves that empty where they cannot be told or `nvcc` does not know one.
function(tandem_find_gpus)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  RESULT_VARIABLE failed OUTPUT_VARIABLE listing ERROR_QUIET TIMEOUT 60)
  if(failed AND EXISTS /dev/nvidiactl)
    return()
  elseif(failed)
    set(listing "")
  endif()
  string(REPLACE "." "" listing "${listing}")
  string(REGEX MATCHALL "[0-9]+" cards "${listing}")
  list(FILTER cards EXCLUDE REGEX "^[0-7].$")
  if(NOT cards)
    set(obstacle "this machine has no GPU of sm_80 or later; for other machines' GPUs, set CUDAARCHS"
        PARENT_SCOPE)
    return()
  endif()
  execute_process(COMMAND ${nvcc} --list-gpu-code OUTPUT_VARIABLE known)
  foreach(card IN LISTS cards)
    if(NOT known MATCHES "sm_${card}\n")
      return()
    endif()
  endforeach()
  list(REMOVE_DUPLICATES cards)
  list(TRANSFORM cards APPEND -real)
  set(architectures ${cards} PARENT_SCOPE)
endfunction()

if(DEFINED ENV{CUDAHOSTCXX})
  set(host_compiler $ENV{CUDAHOSTCXX})
elseif(CMAKE_CUDA_HOST_COMPILER)
  set(host_compiler ${CMAKE_CUDA_HOST_COMPILER})
else()
  set(host_compiler ${CMAKE_CXX_COMPILER})
endif()

tandem_find_nvcc()
set(architectures "")
if(NOT CMAKE_CUDA_ARCHITECTURES AND DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES $ENV{CUDAARCHS})
endif()
if(NOT obstacle AND TANDEM_CUDA STREQUAL "NATIVE" AND NOT CMAKE_CUDA_ARCHITECTURES)
  tandem_find_gpus()
endif()
if(obstacle)
  message(STATUS "Tandem: building for the CPU only, as ${obstacle}")
  return()
endif()

if(architectures)
  set(CMAKE_CUDA_ARCHITECTURES ${architectures})
elseif(NOT CMAKE_CUDA_ARCHITECTURES)
  # sm_80 code also runs on sm_86 and sm_89. The last entry adds PTX, for later cards.
  if(nvcc_version VERSION_LESS 12.8)
    set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
  else()
    set(CMAKE_CUDA_ARCHITECTURES 80-real 90-real 100-real 120)
  endif()
endif()
# Cached, so that a later run without the same environment keeps to the same toolkit.
set(CMAKE_CUDA_COMPILER ${nvcc} CACHE FILEPATH "The nvcc to use")
set(CMAKE_CUDA_HOST_COMPILER ${host_compiler} CACHE FILEPATH "The host compiler for nvcc")
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
# Targets that need the runtime link CUDA::cudart_static by name, so the emulator never meets it.
set(CMAKE_CUDA_RUNTIME_LIBRARY None)
enable_language(CUDA)
set(CMAKE_CUDA_STANDARD 20)
if(CMAKE_VERSION VERSION_LESS 3.25.2)  # Debian 12's does not know that nvcc has C++20
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()
find_package(CUDAToolkit REQUIRED)
set(TANDEM_HAVE_CUDA ON)

find_path(TANDEM_NCCL_INCLUDE_DIR nccl.h
          HINTS ${NCCL_ROOT} ENV NCCL_ROOT ENV NCCL_HOME ${CUDAToolkit_INCLUDE_DIRS}
          PATH_SUFFIXES include DOC "The folder that holds nccl.h")
if(TANDEM_NCCL_INCLUDE_DIR)
  set(TANDEM_HAVE_NCCL ON)
  message(STATUS "Tandem: building for the CPU and for CUDA ${nvcc_version} "
                 "(architectures ${CMAKE_CUDA_ARCHITECTURES})")
else()
  message(STATUS "Tandem: building for the CPU and for one GPU only, as nccl.h was not found; "
                 "for several GPUs, install libnccl-dev or set NCCL_ROOT")
endif()
