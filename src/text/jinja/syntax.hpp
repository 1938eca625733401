#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "text/jinja/value.hpp"

namespace tandem::jinja {

struct Expression {
  enum class Kind : uint8_t {
    kLiteral,      // value
    kVariable,     // name
    kList,         // [operands...]
    kTuple,        // (operands...)
    kDict,         // {key: value, ...}, in turn
    kAttribute,    // operand.name
    kSubscript,    // operand[operand]
    kSlice,        // operand[start:stop:step]
    kCall,         // operand(arguments...)
    kFilter,       // operand | name(arguments...)
    kTest,         // operand is name(arguments...)
    kNamed,        // a keyword argument, or a comparator, and its operand
    kNot,          // not operand
    kAnd,          // operand and operand
    kOr,           // operand or operand
    kBinary,       // operand name operand: arithmetic or ~
    kComparison,   // an operand, then a kNamed for each link of a < b < c
    kSign,         // name operand, with + or -
    kConditional,  // operands: condition, result if true, result if false
  };

  Kind kind = Kind::kLiteral;
  int line = 0;
  int depth = 1;
  std::string name;
  Value value;
  std::vector<Expression> operands;
};

struct Statement;
using Block = std::vector<Statement>;

struct Statement {
  enum class Kind : uint8_t {
    kPrint,    // expressions: the value
    kIf,       // expressions: the conditions; blocks: one for each, then perhaps `else`
    kFor,      // expressions: target, items, perhaps a condition; blocks: body, perhaps `else`
    kSet,      // expressions: target, value
    kCapture,  // expressions: the filtered kCaptured, perhaps a target to set; blocks: the body
    kMacro,    // expressions: its name, then its parameters; blocks: the body
    kBreak,
    kContinue,
  };

  Kind kind = Kind::kPrint;
  std::vector<Expression> expressions;
  std::vector<Block> blocks;
};

/// The variable through which a captured block's text reaches its filters. No template can name it.
inline constexpr std::string_view kCaptured = "(captured)";

}  // namespace tandem::jinja
