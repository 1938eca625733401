tandem_library(scheduler
  SOURCES admission.cpp dp_schedulers.cpp draft_policy.cpp groups.cpp page_pool.cpp request_router.cpp scheduler.cpp
          sequence.cpp snapshots.cpp speculator.cpp
  PUBLIC tandem_core)
