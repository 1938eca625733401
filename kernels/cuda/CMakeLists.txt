tandem_library(cuda_kernels
  SOURCES attention.cu elementwise.cu fast_attention.cu fast_latent.cu grouped_product.cu latent.cu
          norm.cu product.cu rotate.cu route.cu sampling.cu sorted_experts.cu streamed_experts.cu
          widen.cu
  PUBLIC tandem_base CUDA::cudart_static)
target_compile_options(tandem_cuda_kernels PRIVATE --expt-relaxed-constexpr -Xcompiler=-Wall
  -Xptxas=--warn-on-spills
  "$<$<BOOL:${TANDEM_WERROR}>:--Werror=all-warnings>")
