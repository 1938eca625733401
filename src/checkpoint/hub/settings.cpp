#include "checkpoint/hub/settings.hpp"

#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "core/error.hpp"
#include "util/files.hpp"
#include "util/process.hpp"
#include "util/strings.hpp"

namespace tandem::hub {
namespace {

namespace fs = std::filesystem;

/// The first of `names` that is set and not empty.
std::string variable(std::initializer_list<const char*> names, const std::string& fallback = "") {
  for (const char* name : names) {
    std::string value(trimmed(environment(name).value_or("")));
    if (!value.empty()) return value;
  }
  return fallback;
}

bool is_on(const char* name) {
  return is_among(lower_case(variable({name})), {"1", "on", "yes", "true"});
}

/// Capped, as people set these to years to switch them off, and every rank would wait that long.
Seconds timeout(const char* name, double most) {
  const std::string text = variable({name}, "10");
  char* end = nullptr;
  const double seconds = std::strtod(text.c_str(), &end);
  if (*end != '\0' || !(seconds > 0)) {
    refuse("{} is \"{}\"; set it to a positive number of seconds, or unset it", name, text);
  }
  return Seconds(std::min(seconds, most));
}

std::string home_folder() {
  if (std::string home = variable({"HOME"}); !home.empty()) return home;
  passwd entry{};
  passwd* found = nullptr;
  char strings[4096];
  getpwuid_r(getuid(), &entry, strings, sizeof strings, &found);
  return found != nullptr ? found->pw_dir : "~";
}

}  // namespace

fs::path expand_home(const std::string& path) {
  return path == "~" || path.starts_with("~/") ? home_folder() + path.substr(1) : path;
}

Settings Settings::from_environment() {
  const std::string home =
      variable({"HF_HOME"}, variable({"XDG_CACHE_HOME"}, "~/.cache") + "/huggingface");
  Settings settings;
  settings.cache = expand_home(variable({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, home + "/hub"));
  settings.endpoint = variable({"HF_ENDPOINT"}, "https://huggingface.co");
  while (settings.endpoint.ends_with('/')) settings.endpoint.pop_back();
  for (const char* name : {"TRANSFORMERS_OFFLINE", "HF_HUB_OFFLINE"}) {
    if (is_on(name)) settings.offline_variable = name;
  }
  if (!is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN")) {
    settings.token = variable({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"});
    settings.token_file = expand_home(variable({"HF_TOKEN_PATH"}, home + "/token"));
  }
  settings.ca_file = variable({"REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE"});
  settings.ca_folder = variable({"SSL_CERT_DIR"});
  settings.answer_timeout = timeout("HF_HUB_ETAG_TIMEOUT", 15);
  settings.stall_timeout = timeout("HF_HUB_DOWNLOAD_TIMEOUT", 60);
  settings.symlinks = !is_on("HF_HUB_DISABLE_SYMLINKS");
  settings.progress = !is_on("HF_HUB_DISABLE_PROGRESS_BARS");
  return settings;
}

std::string Settings::bearer_token() const {
  // In an HF_HOME that users share, the file may be someone else's.
  const bool from_file = token.empty() && access(token_file.c_str(), R_OK) == 0;
  std::string value = from_file ? std::string(trimmed(read_text_file(token_file))) : token;
  if (std::any_of(value.begin(), value.end(),
                  [](unsigned char c) { return c <= ' ' || c > '~'; })) {
    refuse("{} holds more than an access token; leave only the token in it",
           from_file ? token_file.string() : "HF_TOKEN");
  }
  return value;
}

}  // namespace tandem::hub
