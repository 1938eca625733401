tandem_library(scheduler SOURCES drafter.cpp lanes.cpp page_pool.cpp request_router.cpp
               scheduler.cpp step.cpp PUBLIC tandem_base)
