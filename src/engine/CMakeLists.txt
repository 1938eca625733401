tandem_library(engine
  SOURCES constraints.cpp engine.cpp engine_core.cpp frontend.cpp input_processor.cpp messages.cpp
          replica.cpp roles.cpp token_channel.cpp
  PUBLIC tandem_grammar tandem_health tandem_runtime tandem_text)
