tandem_library(health
  SOURCES diagnosis.cpp monitor.cpp
  PUBLIC tandem_comm)
