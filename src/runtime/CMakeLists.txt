# The runtime leaves its CUDA entry points undefined. A program takes its objects and the engine's,
# and adds tandem_gpu or, in tests, the emulated build of the same code.
tandem_library(runtime
  SOURCES checkup.cpp cpu_share.cpp device.cpp layout_choice.cpp memory_plan.cpp model_source.cpp
          plan_report.cpp rank.cpp startup_checks.cpp survey.cpp
  PUBLIC tandem_build_id tandem_planner tandem_text)

tandem_library(without_cuda SOURCES without_cuda.cpp ../comm/nccl/without_nccl.cpp PUBLIC tandem_comm)

add_library(tandem_gpu INTERFACE)
if(TANDEM_HAVE_CUDA)
  target_link_libraries(tandem_gpu INTERFACE tandem_nccl tandem_cuda_backend)
else()
  target_link_libraries(tandem_gpu INTERFACE tandem_without_cuda)
endif()
