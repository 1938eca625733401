# It uses the engine through include/tandem alone. A program links the engine in beside it.
tandem_library(protocol
  SOURCES protocol/api.cpp protocol/api_error.cpp protocol/batch_line.cpp protocol/call_grammar.cpp
          protocol/chat_prompt.cpp protocol/completion.cpp protocol/completion_request.cpp
          protocol/completions_writer.cpp protocol/constraint_fields.cpp protocol/dialect.cpp
          protocol/json.cpp protocol/json_call.cpp protocol/messages_request.cpp
          protocol/messages_writer.cpp protocol/metrics.cpp protocol/reply_parser.cpp
          protocol/response_writer.cpp protocol/responses_request.cpp protocol/responses_writer.cpp
          protocol/tool_call_parser.cpp protocol/xml_call.cpp protocol/dsml_call.cpp
  PUBLIC tandem_core nlohmann_json::nlohmann_json
  PRIVATE OpenSSL::Crypto PkgConfig::PROMETHEUS)
tandem_library(server
  SOURCES http/access.cpp http/listener.cpp http/routes.cpp http/server.cpp
  PUBLIC tandem_protocol
  PRIVATE Boost::headers OpenSSL::Crypto)
target_compile_definitions(tandem_server PRIVATE TANDEM_VERSION="${PROJECT_VERSION}")
# A token costs microseconds here, and Beast and JSON are slow to optimise.
tandem_optimize_lightly(tandem_protocol tandem_server)
