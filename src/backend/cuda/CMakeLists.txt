tandem_library(cuda_backend
  SOURCES cublas.cpp cuda_backend.cpp cuda_error.cpp cuda_timeline.cpp device_matrix.cpp gpu.cpp
          graph.cpp mla.cpp expanded_mla.cpp matmul.cpp queue.cpp self_check.cpp shared_library.cpp
          uploader.cpp
  PUBLIC tandem_backend
  PRIVATE tandem_cuda_kernels CUDA::cudart_static ${CMAKE_DL_LIBS})
