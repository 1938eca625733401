tandem_test(parallel SOURCES layout_test.cpp LINK tandem_parallel)
