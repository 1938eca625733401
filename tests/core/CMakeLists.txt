tandem_test(core SOURCES dtype_test.cpp LINK tandem_core)
