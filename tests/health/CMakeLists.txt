tandem_test(health SOURCES diagnosis_test.cpp LINK tandem_health)
