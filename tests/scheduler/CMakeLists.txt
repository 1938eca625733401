tandem_test(scheduler SOURCES draft_policy_test.cpp request_router_test.cpp scheduler_test.cpp
            LINK tandem_scheduler)
