tandem_library(scheduler SOURCES drafter.cpp dp_schedulers.cpp page_pool.cpp request_router.cpp
               scheduler.cpp PUBLIC tandem_core)
