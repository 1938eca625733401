tandem_library(cuda_kernels
  SOURCES attention.cu elementwise.cu fast_attention.cu fast_mla.cu grouped_gemm.cu mla.cu
          marks.cu norm.cu gemv.cu rotate.cu route.cu sampling.cu sorted_experts.cu
          streamed_experts.cu dequantize.cu drafting.cu wire.cu delta_rule.cu indexer.cu
          expanded_mla.cu mla_gemv.cu
  PUBLIC tandem_core CUDA::cudart_static)
set_target_properties(tandem_cuda_kernels PROPERTIES UNITY_BUILD OFF)
target_compile_options(tandem_cuda_kernels PRIVATE --expt-relaxed-constexpr -Xcompiler=-Wall
  -Xptxas=--warn-on-spills
  "$<$<BOOL:${TANDEM_WERROR}>:--Werror=all-warnings>")
