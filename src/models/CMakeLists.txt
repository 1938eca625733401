tandem_library(models SOURCES model.cpp qwen.cpp PUBLIC tandem_layers)
