tandem_library(op_harness SOURCES attention_layer.cpp device.cpp expert_layer.cpp grid.cpp
               latent_layer.cpp reference.cpp sampler.cpp stack.cpp
               PUBLIC tandem_backend tandem_test_support)

# Compiled once, and linked whole into a program for each set of backends.
add_library(tandem_op_suite OBJECT attention_test.cpp delta_rule_test.cpp dense_test.cpp
            drafting_test.cpp float8_cache_test.cpp mix_experts_test.cpp sparse_attention_test.cpp
            experts_test.cpp float8_test.cpp fused_test.cpp grouped_test.cpp latent_test.cpp
            ops.cpp sampling_test.cpp)
target_link_libraries(tandem_op_suite PUBLIC tandem_op_harness)
target_compile_options(tandem_op_suite PRIVATE -O0)

tandem_test(backend SOURCES cpu_test.cpp rounded_inputs_test.cpp
            LINK tandem_op_suite tandem_cpu_backend PkgConfig::HWY)

if(TANDEM_HAVE_CUDA)
  target_sources(backend_test PRIVATE cuda_test.cpp)
  target_link_libraries(backend_test PRIVATE tandem_cuda_backend CUDA::cudart_static)
  # Lets the loader find the cuBLAS of a toolkit in an unusual place.
  set_target_properties(backend_test PROPERTIES BUILD_RPATH ${CUDAToolkit_LIBRARY_DIR})

  add_library(tandem_kernel_suite OBJECT attention_kernels_test.cpp expert_kernels_test.cpp
              far_offsets_test.cpp latent_kernels_test.cpp tile_edges_test.cpp wire_test.cpp)
  target_link_libraries(tandem_kernel_suite PUBLIC tandem_op_harness)
  target_include_directories(tandem_kernel_suite SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
  target_compile_options(tandem_kernel_suite PRIVATE -O0)
  target_link_libraries(backend_test PRIVATE tandem_kernel_suite)

  add_library(tandem_emulated_suite OBJECT emulated_test.cpp expert_launches_test.cpp
              kernel_work_test.cpp latent_emulated_test.cpp)
  target_link_libraries(tandem_emulated_suite PUBLIC tandem_op_harness tandem_emulator)
  target_compile_options(tandem_emulated_suite PRIVATE -O0)
  tandem_test(backend_emulated
              LINK tandem_emulated_suite tandem_kernel_suite tandem_op_suite tandem_cuda_emulated)
endif()

if(TANDEM_HAVE_NCCL)
  target_link_libraries(backend_test PRIVATE tandem_nccl)
  target_include_directories(backend_test SYSTEM PRIVATE ${TANDEM_NCCL_INCLUDE_DIR})
  set_source_files_properties(cuda_test.cpp PROPERTIES COMPILE_DEFINITIONS TANDEM_HAVE_NCCL)

  # One test to CTest, as all its ranks run every case together.
  add_executable(nccl_emulated_test nccl_test.cpp)
  target_link_libraries(nccl_emulated_test PRIVATE
    tandem_op_harness tandem_cuda_emulated tandem_mpi_transport)
  target_compile_options(nccl_emulated_test PRIVATE -O0)
  set_target_properties(nccl_emulated_test PROPERTIES
    RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
  add_test(NAME backend_emulated.Nccl
           COMMAND ${MPIEXEC_EXECUTABLE} -np 3 --oversubscribe --allow-run-as-root --bind-to none
                   $<TARGET_FILE:nccl_emulated_test> --gtest_brief=1)
endif()
