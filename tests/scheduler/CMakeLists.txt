tandem_test(scheduler SOURCES drafter_test.cpp request_router_test.cpp scheduler_test.cpp
            LINK tandem_scheduler)
