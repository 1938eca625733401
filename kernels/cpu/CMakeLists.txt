tandem_library(cpu_kernels SOURCES packed_matrix.cpp rotary.cpp routing.cpp sampling.cpp
               vector_kernels.cpp PUBLIC tandem_base PRIVATE PkgConfig::HWY)
# A fused multiply-add that the compiler makes in one tile shape but not in another would let a
# row's result depend on its batch.
target_compile_options(tandem_cpu_kernels PRIVATE -ffp-contract=off)
