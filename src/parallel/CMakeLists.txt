tandem_library(parallel
  SOURCES axis.cpp layout.cpp parallelism.cpp stages.cpp
  PUBLIC tandem_core)
