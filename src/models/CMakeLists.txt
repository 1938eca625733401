tandem_library(models SOURCES decoder.cpp deepseek.cpp model.cpp qwen.cpp PUBLIC tandem_layers)
