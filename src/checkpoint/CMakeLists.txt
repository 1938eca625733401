tandem_library(checkpoint
  SOURCES checkpoint.cpp config.cpp dummy.cpp fingerprint.cpp locate.cpp placeholder.cpp
          safetensors.cpp weight_file.cpp
          hub/cache.cpp hub/client.cpp hub/download.cpp hub/http.cpp hub/settings.cpp
          hub/snapshot.cpp
  PUBLIC tandem_base
  PRIVATE nlohmann_json::nlohmann_json simdjson::simdjson CURL::libcurl OpenSSL::Crypto)
