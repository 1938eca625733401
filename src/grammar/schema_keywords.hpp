#pragma once

// What JSON Schema's keywords mean, one schema at a time and not within its subschemas.

#include <nlohmann/json.hpp>
#include <string_view>

namespace tandem::grammar {

using Json = nlohmann::ordered_json;

/// A set of JSON's types.
using Types = unsigned;
inline constexpr Types kNull = 1, kBoolean = 2, kInteger = 4, kNumber = kInteger | 8, kString = 16,
                       kArray = 32, kObject = 64, kAnyType = 127;

Types type_of_value(const Json& value);
/// Those that its `type` and `enum` allow.
Types types_of(const Json& schema);
/// The types of the values that a keyword constrains; none for `type`, `enum` and the applicators.
Types constrained_by(std::string_view keyword);

/// `problem` follows the keyword's name.
[[noreturn]] void refuse_keyword(std::string_view keyword, std::string_view problem = "");

/// An object in draft 2020-12's spelling, with no annotations, `type` as a list and `const` as an
/// `enum`. Refuses a keyword that is malformed, or that no grammar can enforce.
Json normalised(const Json& schema);

/// What matches both. They are normalised, and have no `$ref` or `allOf`.
Json conjunction(Json one, const Json& other);

}  // namespace tandem::grammar
