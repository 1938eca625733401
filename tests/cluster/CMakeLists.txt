tandem_test(cluster SOURCES cluster_test.cpp LINK tandem_cluster)
