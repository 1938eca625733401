#include "text/jinja/expression_parser.hpp"

#include <algorithm>
#include <charconv>

#include "core/error.hpp"

namespace tandem::jinja {
namespace {

// Brackets and blocks, each of which costs the parser a dozen stack frames.
constexpr int kMaxNesting = 64;
// Levels of one expression's tree, in which a + b + c has three.
constexpr int kMaxExpressionDepth = 256;
// Of one call or macro, where each keyword is found by a linear search.
constexpr size_t kMaxArguments = 128;

}  // namespace

ExpressionParser::Nesting::Nesting(ExpressionParser& parser) : depth_(parser.depth_) {
  if (++depth_ > kMaxNesting) {
    refuse("line {}: brackets and blocks nest more than {} deep", parser.peek().line, kMaxNesting);
  }
}

const Token& ExpressionParser::peek(size_t ahead) const {
  return tokens_[std::min(position_ + ahead, tokens_.size() - 1)];
}

const Token& ExpressionParser::next() {
  const Token& token = peek();
  ++position_;
  return token;
}

bool ExpressionParser::at(std::string_view word, size_t ahead) const {
  const Token& token = peek(ahead);
  return (token.kind == Token::Kind::kName || token.kind == Token::Kind::kSymbol) &&
         token.text == word;
}

bool ExpressionParser::accept(std::string_view word) {
  if (!at(word)) return false;
  next();
  return true;
}

void ExpressionParser::expect(std::string_view word) {
  if (!accept(word)) unexpected(fmt::format("'{}'", word));
}

const Token& ExpressionParser::expect(Token::Kind kind, std::string_view wanted) {
  if (peek().kind != kind) unexpected(wanted);
  return next();
}

void ExpressionParser::unexpected(std::string_view wanted) const {
  const Token& token = peek();
  refuse("line {}: expected {} but found {}", token.line, wanted,
         token.kind == Token::Kind::kString ? "a string" : fmt::format("'{}'", token.text));
}

Expression ExpressionParser::node(Expression::Kind kind, std::string_view name,
                                  std::vector<Expression> operands) const {
  Expression result{.kind = kind, .line = tokens_[position_ - 1].line, .name = std::string(name)};
  for (const Expression& operand : operands) {
    result.depth = std::max(result.depth, operand.depth + 1);
  }
  if (result.depth > kMaxExpressionDepth) {
    refuse("line {}: an expression nests more than {} deep", result.line, kMaxExpressionDepth);
  }
  result.operands = std::move(operands);
  return result;
}

Expression ExpressionParser::literal(Value value) const {
  return {.line = peek().line, .value = std::move(value)};
}

Expression ExpressionParser::variable() {
  return node(Expression::Kind::kVariable, expect(Token::Kind::kName, "a name").text, {});
}

Expression ExpressionParser::comma_list(Rule item) {
  Expression first = (this->*item)();
  if (!at(",")) return first;
  std::vector<Expression> items = gather(std::move(first));
  while (accept(",") && !at(")") && !at("in") && peek().kind != Token::Kind::kClose) {
    items.push_back((this->*item)());
  }
  return node(Expression::Kind::kTuple, "", std::move(items));
}

Expression ExpressionParser::conditional() {
  const Nesting nesting(*this);
  Expression result = disjunction();
  while (accept("if")) {
    Expression condition = disjunction();
    Expression otherwise = accept("else") ? conditional() : literal({});
    result = node(Expression::Kind::kConditional, "",
                  gather(std::move(condition), std::move(result), std::move(otherwise)));
  }
  return result;
}

Expression ExpressionParser::disjunction() {
  Expression result = conjunction();
  while (accept("or"))
    result = node(Expression::Kind::kOr, "", gather(std::move(result), conjunction()));
  return result;
}

Expression ExpressionParser::conjunction() {
  Expression result = negation();
  while (accept("and"))
    result = node(Expression::Kind::kAnd, "", gather(std::move(result), negation()));
  return result;
}

Expression ExpressionParser::negation() {
  if (!accept("not")) return comparison();
  const Nesting nesting(*this);
  return node(Expression::Kind::kNot, "", gather(negation()));
}

Expression ExpressionParser::comparison() {
  const auto comparator = [&]() -> std::string_view {
    if (at("not") && at("in", 1) && accept("not") && accept("in")) return "not in";
    for (const std::string_view symbol : {"==", "!=", "<", "<=", ">", ">=", "in"}) {
      if (accept(symbol)) return symbol;
    }
    return {};
  };
  std::vector<Expression> operands = gather(sum());
  for (std::string_view symbol = comparator(); !symbol.empty(); symbol = comparator()) {
    operands.push_back(node(Expression::Kind::kNamed, symbol, gather(sum())));
  }
  if (operands.size() == 1) return std::move(operands[0]);
  return node(Expression::Kind::kComparison, "", std::move(operands));
}

Expression ExpressionParser::left_to_right(std::initializer_list<std::string_view> symbols,
                                           Rule operand) {
  Expression result = (this->*operand)();
  while (std::any_of(symbols.begin(), symbols.end(), [&](auto symbol) { return at(symbol); })) {
    const std::string& symbol = next().text;
    result = node(Expression::Kind::kBinary, symbol, gather(std::move(result), (this->*operand)()));
  }
  return result;
}

Expression ExpressionParser::sum() {
  return left_to_right({"+", "-"}, &ExpressionParser::concatenation);
}
Expression ExpressionParser::concatenation() {
  return left_to_right({"~"}, &ExpressionParser::product);
}
Expression ExpressionParser::product() {
  return left_to_right({"*", "/", "//", "%"}, &ExpressionParser::power);
}
Expression ExpressionParser::power() { return left_to_right({"**"}, &ExpressionParser::filtered); }

Expression ExpressionParser::filtered() {
  Expression result = signed_value();
  while (at("|") || at("is")) {
    result = next().text == "|" ? filter(std::move(result)) : test(std::move(result));
  }
  return result;
}

Expression ExpressionParser::signed_value() {
  if (!at("-") && !at("+")) return postfix();
  const Nesting nesting(*this);
  const std::string& sign = next().text;
  return node(Expression::Kind::kSign, sign, gather(signed_value()));
}

Expression ExpressionParser::postfix() {
  Expression result = primary();
  while (at(".") || at("[") || at("(")) {
    if (at("(")) {
      std::vector<Expression> operands = gather(std::move(result));
      arguments(operands);
      result = node(Expression::Kind::kCall, "", std::move(operands));
    } else if (next().text == "[") {
      result = subscript(std::move(result));
    } else if (peek().kind == Token::Kind::kInteger) {
      result = node(Expression::Kind::kSubscript, "", gather(std::move(result), number()));
    } else {
      const std::string& name = expect(Token::Kind::kName, "a name").text;
      result = node(Expression::Kind::kAttribute, name, gather(std::move(result)));
    }
  }
  return result;
}

Expression ExpressionParser::primary() {
  if (accept("true") || accept("True")) return literal(Value(true));
  if (accept("false") || accept("False")) return literal(Value(false));
  if (accept("none") || accept("None")) return literal(Value::none());
  if (accept("[")) return collection(Expression::Kind::kList, "]");
  if (accept("{")) return collection(Expression::Kind::kDict, "}");
  if (accept("(")) {
    Expression inner = at(")") ? node(Expression::Kind::kTuple, "", {})
                               : comma_list(&ExpressionParser::conditional);
    expect(")");
    return inner;
  }
  if (peek().kind == Token::Kind::kName) return variable();
  if (peek().kind == Token::Kind::kInteger || peek().kind == Token::Kind::kFloat) return number();
  std::string text = expect(Token::Kind::kString, "an expression").text;
  while (peek().kind == Token::Kind::kString) text += next().text;
  return literal(Value(std::move(text)));
}

Expression ExpressionParser::number() {
  const Token& token = next();
  const auto read_as = [&](auto number) {
    const char* digits = token.text.data();
    if (std::from_chars(digits, digits + token.text.size(), number).ec != std::errc()) {
      refuse("line {}: the number {} does not fit 64 bits", token.line, token.text);
    }
    return literal(Value(number));
  };
  return token.kind == Token::Kind::kInteger ? read_as(int64_t{}) : read_as(double{});
}

Expression ExpressionParser::collection(Expression::Kind kind, std::string_view closer) {
  std::vector<Expression> items;
  while (!at(closer)) {
    items.push_back(conditional());
    if (kind == Expression::Kind::kDict) {
      expect(":");
      items.push_back(conditional());
    }
    if (!accept(",")) break;
  }
  expect(closer);
  return node(kind, "", std::move(items));
}

Expression ExpressionParser::subscript(Expression subject) {
  const auto bound = [&] { return at(":") || at("]") ? literal(Value::none()) : conditional(); };
  std::vector<Expression> operands = gather(std::move(subject), at("]") ? primary() : bound());
  const bool is_slice = accept(":");
  if (is_slice) {
    operands.push_back(bound());
    operands.push_back(accept(":") ? bound() : literal(Value::none()));
  }
  expect("]");
  return node(is_slice ? Expression::Kind::kSlice : Expression::Kind::kSubscript, "",
              std::move(operands));
}

void ExpressionParser::arguments(std::vector<Expression>& operands) {
  expect("(");
  for (size_t count = 1; !at(")"); ++count) {
    if (count > kMaxArguments) {
      refuse("line {}: a call has more than {} arguments", peek().line, kMaxArguments);
    }
    if (at("*") || at("**")) {
      refuse("line {}: unpacking arguments with '{}' is not supported", peek().line, peek().text);
    }
    if (peek().kind == Token::Kind::kName && at("=", 1)) {
      const std::string& name = next().text;
      next();
      operands.push_back(node(Expression::Kind::kNamed, name, gather(conditional())));
    } else {
      operands.push_back(conditional());
    }
    if (!accept(",")) break;
  }
  expect(")");
}

Expression ExpressionParser::filter(Expression subject) {
  const std::string& name = expect(Token::Kind::kName, "a filter").text;
  std::vector<Expression> operands = gather(std::move(subject));
  if (at("(")) arguments(operands);
  return node(Expression::Kind::kFilter, name, std::move(operands));
}

Expression ExpressionParser::test(Expression subject) {
  const bool negated = accept("not");
  const std::string& name = expect(Token::Kind::kName, "a test").text;
  std::vector<Expression> operands = gather(std::move(subject));
  const Token::Kind following = peek().kind;
  const bool value_follows = following != Token::Kind::kSymbol && following != Token::Kind::kClose;
  if (at("(")) {
    arguments(operands);
  } else if ((value_follows || at("[") || at("{")) && !at("else") && !at("or") && !at("and")) {
    operands.push_back(postfix());
  }
  Expression result = node(Expression::Kind::kTest, name, std::move(operands));
  if (negated) return node(Expression::Kind::kNot, "", gather(std::move(result)));
  return result;
}

}  // namespace tandem::jinja
