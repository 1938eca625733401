tandem_library(cuda_kernels SOURCES attention.cu elementwise.cu norm.cu rotate.cu sampling.cu
               PUBLIC tandem_base CUDA::cudart_static)
target_compile_options(tandem_cuda_kernels PRIVATE --expt-relaxed-constexpr -Xcompiler=-Wall
  "$<$<BOOL:${TANDEM_WERROR}>:--Werror=all-warnings>")
