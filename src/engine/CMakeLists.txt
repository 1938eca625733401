tandem_library(engine
  SOURCES frontend.cpp engine.cpp engine_core.cpp input_processor.cpp messages.cpp replica.cpp roles.cpp
          token_channel.cpp
  PUBLIC tandem_health tandem_runtime tandem_text)
