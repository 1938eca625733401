tandem_library(worker
  SOURCES batch_arrays.cpp device_times.cpp drafter.cpp sharded_sampler.cpp step_graphs.cpp
          worker.cpp workspace.cpp
  PUBLIC tandem_models tandem_scheduler)
