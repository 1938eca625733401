add_executable(read_bandwidth read_bandwidth.cpp)
target_link_libraries(read_bandwidth PRIVATE tandem_settings fmt::fmt PkgConfig::HWY Threads::Threads)

add_executable(dump_logits dump_logits.cpp ${PROJECT_SOURCE_DIR}/tests/support/thread_ranks.cpp)
target_link_libraries(dump_logits PRIVATE tandem_models tandem_cpu_backend)

add_executable(grammar_masks grammar_masks.cpp)
target_link_libraries(grammar_masks PRIVATE
  tandem_engine tandem_without_cuda $<TARGET_OBJECTS:tandem_runtime>)

add_executable(text_scaling text_scaling.cpp)
target_link_libraries(text_scaling PRIVATE tandem_text)

if(TANDEM_HAVE_CUDA)
  add_library(tandem_kernel_limits OBJECT
    deepseek_kernels.cpp kernel_limits.cpp kernel_meter.cpp kernel_rig.cpp)
  target_link_libraries(tandem_kernel_limits PUBLIC tandem_backend)
  target_include_directories(tandem_kernel_limits SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})

  add_executable(kernel_limits)
  target_link_libraries(kernel_limits PRIVATE
    tandem_kernel_limits tandem_cuda_backend CUDA::cudart_static)
  add_executable(kernel_limits-emulated)
  target_link_libraries(kernel_limits-emulated PRIVATE tandem_kernel_limits tandem_cuda_emulated)
endif()
