tandem_library(worker SOURCES batch_arrays.cpp device_times.cpp micro_batches.cpp sharded_sampler.cpp
               step_graphs.cpp worker.cpp PUBLIC tandem_models tandem_scheduler)
