tandem_test(models SOURCES published_test.cpp state_test.cpp LINK tandem_models tandem_cpu_backend)
