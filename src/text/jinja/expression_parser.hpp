#pragma once

#include <initializer_list>
#include <string_view>
#include <vector>

#include "text/jinja/lexer.hpp"
#include "text/jinja/syntax.hpp"

namespace tandem::jinja {

/// A cursor over tokens, and Jinja's grammar of expressions.
class ExpressionParser {
 public:
  explicit ExpressionParser(std::vector<Token> tokens) : tokens_(std::move(tokens)) {}

  /// Counts one level of recursion while it lives, and refuses too many.
  class Nesting {
   public:
    explicit Nesting(ExpressionParser& parser);
    ~Nesting() { --depth_; }
    Nesting(const Nesting&) = delete;
    Nesting& operator=(const Nesting&) = delete;

   private:
    int& depth_;
  };

  const Token& peek(size_t ahead = 0) const;
  const Token& next();
  /// Whether this name or symbol comes next.
  bool at(std::string_view word, size_t ahead = 0) const;
  bool accept(std::string_view word);
  void expect(std::string_view word);
  const Token& expect(Token::Kind kind, std::string_view wanted);
  [[noreturn]] void unexpected(std::string_view wanted) const;

  Expression literal(Value value) const;
  Expression variable();
  Expression node(Expression::Kind kind, std::string_view name,
                  std::vector<Expression> operands) const;

  using Rule = Expression (ExpressionParser::*)();
  /// One `item`, or a tuple of them with no parentheses.
  Expression comma_list(Rule item);
  Expression conditional();
  Expression disjunction();
  Expression postfix();
  /// A filter's name and arguments.
  Expression filter(Expression subject);
  /// Appends the arguments in parentheses.
  void arguments(std::vector<Expression>& operands);

 private:
  Expression conjunction();
  Expression negation();
  Expression comparison();
  Expression left_to_right(std::initializer_list<std::string_view> symbols, Rule operand);
  Expression sum();
  Expression concatenation();
  Expression product();
  Expression power();
  Expression filtered();
  Expression signed_value();
  Expression primary();
  Expression number();
  Expression collection(Expression::Kind kind, std::string_view closer);
  Expression subscript(Expression subject);
  Expression test(Expression subject);

  std::vector<Token> tokens_;
  size_t position_ = 0;
  int depth_ = 0;
};

/// Moves expressions into a vector, where an initializer list would copy whole trees.
template <typename... Expressions>
std::vector<Expression> gather(Expressions... expressions) {
  std::vector<Expression> operands;
  (operands.push_back(std::move(expressions)), ...);
  return operands;
}

}  // namespace tandem::jinja
