tandem_library(layout
  SOURCES advice.cpp axis.cpp cluster.cpp fit.cpp footprint.cpp layout.cpp parallelism.cpp
          planner.cpp prediction.cpp split.cpp stages.cpp step_cost.cpp
  PUBLIC tandem_base)
