tandem_library(cpu_kernels SOURCES packed_groups.cpp packed_matrix.cpp rotary.cpp routing.cpp
               sampling.cpp vector_kernels.cpp PUBLIC tandem_core PRIVATE PkgConfig::HWY)
# Highway includes this file again for each instruction set.
set_source_files_properties(vector_kernels.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
# A fused multiply-add that the compiler makes in one tile shape but not in another would let a
# row's result depend on its batch.
target_compile_options(tandem_cpu_kernels PRIVATE -ffp-contract=off)
