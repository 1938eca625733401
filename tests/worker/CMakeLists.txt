if(NOT TANDEM_HAVE_NCCL)
  return()
endif()

# One test to CTest, as both its ranks run every case together.
add_executable(step_emulated_test deepseek_step_test.cpp drafted_step_test.cpp step_test.cpp
               $<TARGET_OBJECTS:tandem_runtime>)
target_link_libraries(step_emulated_test PRIVATE
  tandem_engine tandem_cuda_emulated tandem_mpi_transport tandem_test_support)
target_compile_options(step_emulated_test PRIVATE -O0)
set_target_properties(step_emulated_test PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
add_test(NAME worker_emulated.Steps
         COMMAND ${MPIEXEC_EXECUTABLE} -np 2 --oversubscribe --allow-run-as-root --bind-to none
                 $<TARGET_FILE:step_emulated_test> --gtest_brief=1)

add_executable(mtp_driver mtp_driver.cpp $<TARGET_OBJECTS:tandem_runtime>)
target_link_libraries(mtp_driver PRIVATE tandem_engine tandem_cuda_emulated tandem_mpi_transport)
target_compile_options(mtp_driver PRIVATE -O0)
set_target_properties(mtp_driver PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)

find_path(TANDEM_NVTX_DIR nvtx3/nvToolsExt.h PATHS ${CUDAToolkit_INCLUDE_DIRS} NO_DEFAULT_PATH)
if(TANDEM_NVTX_DIR)
  add_library(nvtx_recorder MODULE nvtx_recorder.cpp)
  target_include_directories(nvtx_recorder SYSTEM PRIVATE ${TANDEM_NVTX_DIR})
  set_target_properties(nvtx_recorder PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/lib)
endif()
