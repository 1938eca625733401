tandem_library(layers
               SOURCES attention.cpp delta_net.cpp mla.cpp linear.cpp matrix_recipe.cpp moe.cpp
                       rope.cpp weights.cpp
               PUBLIC tandem_backend tandem_checkpoint tandem_comm tandem_parallel)
