if(TANDEM_HAVE_NCCL)
  tandem_library(nccl SOURCES exchange.cpp nccl_api.cpp nccl_environment.cpp nccl_communicator.cpp
                 PUBLIC tandem_comm PRIVATE tandem_cuda_backend tandem_cuda_kernels
                 CUDA::cudart_static)
  target_include_directories(tandem_nccl SYSTEM PRIVATE ${TANDEM_NCCL_INCLUDE_DIR})
else()
  tandem_library(nccl SOURCES without_nccl.cpp PUBLIC tandem_comm)
endif()
