tandem_library(util
  SOURCES files.cpp host_limits.cpp process.cpp strings.cpp text_stream.cpp utf8.cpp
  PUBLIC fmt::fmt Threads::Threads PRIVATE ICU::uc)
