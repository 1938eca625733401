# tandem_emulator: stand-ins for the CUDA runtime, cuBLAS and NCCL.
# tandem_cuda_emulated: the shipped CUDA sources, compiled as host C++ against those.

find_package(Boost CONFIG REQUIRED COMPONENTS context)

tandem_library(emulator
  SOURCES card.cpp fault.cpp machine.cpp memory.cpp streams.cpp
          device/access_checks.cpp device/async_copies.cpp device/block.cpp
          device/device_races.cpp device/matrix_instructions.cpp device/races.cpp
          device/shared_memory.cpp
          libraries/cublas.cpp libraries/elements.cpp libraries/shared_library.cpp
          runtime/devices.cpp runtime/graphs.cpp runtime/launches.cpp runtime/queues.cpp
          runtime/transfers.cpp
  PUBLIC tandem_core
  PRIVATE Boost::context ${CMAKE_DL_LIBS})
target_include_directories(tandem_emulator SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS})
# Optimised in every build type. Sanitizers cannot follow the fibres.
target_compile_options(tandem_emulator PRIVATE -O2 -fno-sanitize=all -ftls-model=initial-exec)

if(TANDEM_HAVE_NCCL)
  target_sources(tandem_emulator PRIVATE libraries/collective.cpp libraries/nccl.cpp
                 libraries/nccl_host.cpp libraries/transfer.cpp)
  target_include_directories(tandem_emulator SYSTEM PUBLIC ${TANDEM_NCCL_INCLUDE_DIR})
  target_link_libraries(tandem_emulator PRIVATE MPI::MPI_CXX)
  set_source_files_properties(libraries/shared_library.cpp PROPERTIES
    COMPILE_DEFINITIONS TANDEM_EMULATE_NCCL)
endif()

# Makes the calling folder's targets compile these .cu files for the emulator. The sanitizer flags
# only insert calls, which the prelude redirects; no sanitizer library is linked.
function(tandem_emulate_kernels)
  set(options
    -include ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/device/prelude.hpp
    -O2 -g1 -fwrapv -fno-strict-aliasing -fno-math-errno -ftls-model=initial-exec -U_FORTIFY_SOURCE
    -ftrivial-auto-var-init=pattern
    -fno-sanitize=all -fsanitize=thread,alignment,bounds -fno-sanitize-recover=all)
  set_source_files_properties(${ARGN} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS "${options}")
endfunction()

set(shipped_targets tandem_cuda_kernels tandem_cuda_backend tandem_nccl)
set(sources "")
set(libraries "")
foreach(target IN LISTS shipped_targets)
  get_target_property(folder ${target} SOURCE_DIR)
  get_target_property(files ${target} SOURCES)
  get_target_property(links ${target} LINK_LIBRARIES)
  list(TRANSFORM files PREPEND ${folder}/ REGEX "^[^/]")
  list(APPEND sources ${files})
  list(APPEND libraries ${links})
endforeach()
list(FILTER sources EXCLUDE REGEX "/shared_library\\.cpp$")
list(FILTER libraries EXCLUDE REGEX "^CUDA::")
list(REMOVE_ITEM libraries ${shipped_targets})

set(kernels ${sources})
list(FILTER kernels INCLUDE REGEX "\\.cu$")
list(REMOVE_ITEM sources ${kernels})
add_library(tandem_emulated_kernels OBJECT ${kernels})
target_link_libraries(tandem_emulated_kernels PRIVATE tandem_emulator)
set_target_properties(tandem_emulated_kernels PROPERTIES TANDEM_UNSANITIZED ON)
tandem_emulate_kernels(${kernels})

tandem_library(cuda_emulated SOURCES ${sources} $<TARGET_OBJECTS:tandem_emulated_kernels>
               PUBLIC ${libraries} tandem_emulator)

if(NOT TANDEM_SANITIZE)
  add_subdirectory(self_test)
endif()
