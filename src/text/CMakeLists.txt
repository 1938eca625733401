tandem_library(text
  SOURCES chat_template.cpp conversation.cpp json.cpp template_rules.cpp text_codec.cpp
          tokenizer_config.cpp user_text.cpp
          jinja/arguments.cpp jinja/evaluator.cpp jinja/expression_parser.cpp jinja/filters.cpp
          jinja/functions.cpp jinja/lexer.cpp jinja/methods.cpp jinja/operators.cpp jinja/parser.cpp
          jinja/printing.cpp jinja/strings.cpp jinja/tests.cpp jinja/value.cpp
          tokenizer/added_tokens.cpp tokenizer/bpe.cpp tokenizer/bpe_files.cpp tokenizer/load.cpp
          tokenizer/merge_queue.cpp tokenizer/pattern.cpp tokenizer/pre_tokenizer.cpp
          tokenizer/tokenizer.cpp tokenizer/unicode.cpp tokenizer/vocabulary.cpp
  PUBLIC tandem_core
  PRIVATE nlohmann_json::nlohmann_json simdjson::simdjson PkgConfig::PCRE2 PkgConfig::UTF8PROC)
