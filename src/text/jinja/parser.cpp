#include "text/jinja/parser.hpp"

#include <algorithm>
#include <utility>

#include "core/error.hpp"
#include "text/jinja/expression_parser.hpp"

namespace tandem::jinja {
namespace {

class Parser : private ExpressionParser {
 public:
  using ExpressionParser::ExpressionParser;

  /// Reads statements up to the name of one of the `enders` tags, or with none to the very end.
  Block block(std::initializer_list<std::string_view> enders) {
    const Nesting nesting(*this);
    const int first_line = peek().line;
    Block statements;
    while (peek().kind != Token::Kind::kEnd) {
      const Token& token = next();
      if (token.kind == Token::Kind::kText) {
        statements.push_back({Statement::Kind::kPrint, gather(literal(Value(token.text)))});
      } else if (token.kind == Token::Kind::kOpenPrint) {
        statements.push_back({Statement::Kind::kPrint, gather(values())});
        close_tag();
      } else if (std::any_of(enders.begin(), enders.end(), [&](auto name) { return at(name); })) {
        return statements;
      } else {
        statements.push_back(tag());
        close_tag();
      }
    }
    if (enders.size() != 0) {
      refuse("line {}: the block that begins here has no '{}'", first_line, *enders.begin());
    }
    return statements;
  }

 private:
  Expression values() { return comma_list(&Parser::conditional); }
  void close_tag() { expect(Token::Kind::kClose, "the end of the tag"); }

  Block body(std::initializer_list<std::string_view> enders) {
    accept(":");
    close_tag();
    return block(enders);
  }

  /// A body that `break` and `continue` cannot leave, and its end tag.
  Block closed_body(std::string_view ender) {
    const bool was_in_loop = std::exchange(in_loop_, false);
    Block statements = body({ender});
    in_loop_ = was_in_loop;
    next();
    return statements;
  }

  Statement tag() {
    const Token& token = expect(Token::Kind::kName, "a tag's name");
    const std::string& name = token.text;
    if (name == "if") return if_tag();
    if (name == "for") return for_tag();
    if (name == "set") return set_tag();
    if (name == "macro") return macro_tag();
    if (name == "filter") return capture(filters(filter(captured())), "endfilter");
    if (name == "generation") return capture(captured(), "endgeneration");
    if (name == "break" || name == "continue") {
      if (!in_loop_) refuse("line {}: '{}' is outside a loop", token.line, name);
      return {name == "break" ? Statement::Kind::kBreak : Statement::Kind::kContinue};
    }
    if (name.starts_with("end") || name == "else" || name == "elif") {
      refuse("line {}: '{}' matches no open block", token.line, name);
    }
    refuse("line {}: the tag '{}' is not supported", token.line, name);
  }

  Statement if_tag() {
    Statement statement{Statement::Kind::kIf};
    do {
      statement.expressions.push_back(comma_list(&Parser::disjunction));
      statement.blocks.push_back(body({"endif", "elif", "else"}));
    } while (accept("elif"));
    if (accept("else")) statement.blocks.push_back(body({"endif"}));
    next();
    return statement;
  }

  Statement for_tag() {
    Statement statement{Statement::Kind::kFor, gather(target())};
    expect("in");
    statement.expressions.push_back(comma_list(&Parser::disjunction));
    if (accept("if")) statement.expressions.push_back(conditional());
    if (at("recursive")) refuse("line {}: 'recursive' loops are not supported", peek().line);
    const bool was_in_loop = std::exchange(in_loop_, true);
    statement.blocks.push_back(body({"endfor", "else"}));
    in_loop_ = was_in_loop;
    if (accept("else")) statement.blocks.push_back(body({"endfor"}));
    next();
    return statement;
  }

  Statement set_tag() {
    Expression assigned = target();
    if (accept("=")) return {Statement::Kind::kSet, gather(std::move(assigned), values())};
    Statement statement = capture(filters(captured()), "endset");
    statement.expressions.push_back(std::move(assigned));
    return statement;
  }

  Statement macro_tag() {
    Statement statement{Statement::Kind::kMacro, gather(variable())};
    arguments(statement.expressions);
    for (const Expression& parameter : statement.expressions) {
      if (parameter.kind != Expression::Kind::kVariable &&
          parameter.kind != Expression::Kind::kNamed) {
        refuse("line {}: a macro's parameter is not a name", parameter.line);
      }
    }
    statement.blocks.push_back(closed_body("endmacro"));
    return statement;
  }

  Expression captured() const { return node(Expression::Kind::kVariable, kCaptured, {}); }

  Expression filters(Expression subject) {
    while (accept("|")) subject = filter(std::move(subject));
    return subject;
  }

  Statement capture(Expression result, std::string_view ender) {
    Statement statement{Statement::Kind::kCapture, gather(std::move(result))};
    statement.blocks.push_back(closed_body(ender));
    return statement;
  }

  Expression target() {
    Expression result = comma_list(&Parser::postfix);
    require_assignable(result);
    return result;
  }

  static void require_assignable(const Expression& target) {
    using enum Expression::Kind;
    if (target.kind == kTuple) {
      for (const Expression& part : target.operands) require_assignable(part);
    } else if ((target.kind == kAttribute ? target.operands[0] : target).kind != kVariable) {
      refuse("line {}: only a name or a namespace's attribute can be assigned to", target.line);
    }
  }

  bool in_loop_ = false;
};

}  // namespace

Block parse(std::string_view source) { return Parser(tokenize(source)).block({}); }

}  // namespace tandem::jinja
