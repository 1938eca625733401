tandem_library(layers SOURCES attention.cpp linear.cpp rope.cpp weights.cpp
               PUBLIC tandem_backend tandem_checkpoint tandem_comm tandem_layout)
