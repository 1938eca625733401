tandem_library(grammar
  SOURCES child_process.cpp grammar.cpp json_schema.cpp regex.cpp schema_keywords.cpp
          structural_tag.cpp utf8_masks.cpp
  PUBLIC tandem_core
  PRIVATE nlohmann_json::nlohmann_json xgrammar)
# XGrammar does the work, and JSON is slow to optimise.
tandem_optimize_lightly(tandem_grammar)
