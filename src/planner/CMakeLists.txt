tandem_library(planner
  SOURCES advice.cpp cluster.cpp device_probe.cpp dry_run.cpp fit.cpp footprint.cpp link_probe.cpp
          planner.cpp prediction.cpp step_cost.cpp suggestions.cpp
  PUBLIC tandem_cpu_backend tandem_worker)
