tandem_test(comm SOURCES comm_test.cpp LINK tandem_comm)
