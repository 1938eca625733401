add_library(tandem_backend INTERFACE)
target_link_libraries(tandem_backend INTERFACE tandem_core)

tandem_library(cpu_backend SOURCES cpu/cpu_backend.cpp cpu/delta_rule.cpp cpu/expanded_mla.cpp
               cpu/expert_mixer.cpp cpu/host_memory.cpp cpu/paged_attention.cpp
               cpu/sparse_attention.cpp cpu/thread_pool.cpp
               PUBLIC tandem_backend PRIVATE tandem_cpu_kernels)
