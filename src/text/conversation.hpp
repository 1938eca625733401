#pragma once

#include "tandem/request.hpp"
#include "text/json.hpp"

namespace tandem {

/// A JSON object of template variables, which messages call `name`. Empty text has none.
Json read_variables(const std::string& text, const char* name);

/// A chat request's fields, parsed and checked.
struct Conversation {
  explicit Conversation(const Request& request, const Json& default_variables = {});

  Json messages;   // a list of objects, each with a role, and with text parts joined
  Json tools;      // a list of objects, or None
  Json variables;  // an object
  bool continues;  // the last message
};

}  // namespace tandem
