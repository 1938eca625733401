# The engine leaves its CUDA entry points undefined. A program takes the engine's objects and adds
# tandem_gpu or, in tests, the emulated build of the same code.
tandem_library(engine
  SOURCES checkup.cpp cpu_share.cpp desk.cpp device_choice.cpp engine.cpp engine_core.cpp intake.cpp
          layout_choice.cpp memory_plan.cpp messages.cpp plan_report.cpp rank.cpp replica.cpp
          roles.cpp startup_checks.cpp survey.cpp token_channel.cpp
  PUBLIC tandem_build_id tandem_cpu_backend tandem_probe tandem_text tandem_worker)

tandem_library(without_cuda SOURCES without_cuda.cpp ../comm/nccl/without_nccl.cpp PUBLIC tandem_comm)

add_library(tandem_gpu INTERFACE)
if(TANDEM_HAVE_CUDA)
  target_link_libraries(tandem_gpu INTERFACE tandem_nccl tandem_cuda_backend)
else()
  target_link_libraries(tandem_gpu INTERFACE tandem_without_cuda)
endif()
