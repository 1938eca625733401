tandem_library(checkpoint
  SOURCES aliases.cpp checkpoint.cpp config.cpp dummy.cpp fingerprint.cpp locate.cpp
          module_patterns.cpp placeholder.cpp quantization.cpp quantizer.cpp safetensors.cpp
          slice_reader.cpp stored_codes.cpp weight_file.cpp
          hub/cache.cpp hub/client.cpp hub/download.cpp hub/http.cpp hub/settings.cpp
          hub/snapshot.cpp
  PUBLIC tandem_core
  PRIVATE nlohmann_json::nlohmann_json simdjson::simdjson CURL::libcurl OpenSSL::Crypto
          PkgConfig::PCRE2)
# Hosts must quantise alike, whether or not they have a fused multiply-add.
set_source_files_properties(quantizer.cpp PROPERTIES
  COMPILE_OPTIONS "-ffp-contract=off;-Wno-psabi;$<$<CONFIG:Release>:-O3>")
