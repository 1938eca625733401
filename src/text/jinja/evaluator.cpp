#include "text/jinja/evaluator.hpp"

#include <algorithm>
#include <memory>
#include <unordered_map>
#include <utility>

#include "core/error.hpp"
#include "text/jinja/builtins.hpp"
#include "text/jinja/objects.hpp"
#include "text/jinja/operators.hpp"
#include "text/jinja/printing.hpp"

namespace tandem::jinja {
namespace {

// Blocks and expressions in progress, through all macro calls. It keeps the stack under 1 MiB.
constexpr int kMaxDepth = 600;

enum class Flow : uint8_t { kNext, kBreak, kContinue };

class Evaluator {
 public:
  Evaluator(Dict variables, size_t max_steps)
      : globals_(std::move(variables)), budget_(max_steps) {}

  std::string run(const Block& program) {
    try {
      const Scope scope(*this, nullptr);
      return capture(program);
    } catch (const Error& error) {
      refuse("line {}: {}", line_, error.what());
    }
  }

 private:
  /// The variables of a loop turn, macro call or captured block; the current scope while it lives.
  struct Scope {
    Scope(Evaluator& owner, const Scope* enclosing)
        : evaluator(owner), parent(enclosing), previous(owner.scope_), id(++owner.scope_count_) {
      evaluator.scope_ = this;
    }
    ~Scope() { evaluator.scope_ = previous; }
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

    Evaluator& evaluator;
    const Scope* parent;  // where to look next for a name
    Scope* previous;      // the scope to return to
    uint64_t id;
    std::unordered_map<std::string_view, Value> variables;
  };

  // An error ends the rendering, so it need not restore the depth or the output.
  void enter() {
    budget_.spend(kItemBytes);
    if (++depth_ > kMaxDepth) refuse("macros and blocks nest more than {} deep", kMaxDepth);
  }

  template <typename Type, typename... Parts>
  Type* create(Parts&&... parts) {
    budget_.spend(8 * kItemBytes);
    objects_.push_back(std::make_unique<Type>(std::forward<Parts>(parts)...));
    return static_cast<Type*>(objects_.back().get());
  }

  std::string capture(const Block& block) {
    std::string outer = std::exchange(output_, {});
    execute(block);
    return std::exchange(output_, std::move(outer));
  }

  void print(const Value& value) {
    const std::string text = to_text(value);
    budget_.spend(text.size());
    require_fits(output_.size() + text.size());
    output_ += text;
  }

  Flow execute(const Block& block) {
    enter();
    Flow flow = Flow::kNext;
    for (size_t i = 0; i < block.size() && flow == Flow::kNext; ++i) flow = execute(block[i]);
    --depth_;
    return flow;
  }

  Flow execute(const Statement& statement) {
    const std::vector<Expression>& expressions = statement.expressions;
    switch (statement.kind) {
      case Statement::Kind::kPrint:
        print(evaluate(expressions[0]));
        break;
      case Statement::Kind::kIf:
        for (size_t i = 0; i < statement.blocks.size(); ++i) {
          if (i == expressions.size() || evaluate(expressions[i]).truthy()) {
            return execute(statement.blocks[i]);
          }
        }
        break;
      case Statement::Kind::kFor:
        return execute_loop(statement);
      case Statement::Kind::kSet:
        execute_set(expressions[0], expressions[1]);
        break;
      case Statement::Kind::kCapture:
        execute_capture(statement);
        break;
      case Statement::Kind::kMacro:
        assign(expressions[0], Value(create<Macro>(statement, scope_->id)));
        break;
      case Statement::Kind::kBreak:
        return Flow::kBreak;
      case Statement::Kind::kContinue:
        return Flow::kContinue;
    }
    return Flow::kNext;
  }

  Value loop_items(const Statement& statement) {
    Value items = budget_.pay_for(iterate(evaluate(statement.expressions[1])));
    if (statement.expressions.size() < 3) return items;
    const Scope scope(*this, scope_);
    List kept;
    for (const Value& item : items.list()) {
      assign(statement.expressions[0], item);
      if (evaluate(statement.expressions[2]).truthy()) kept.push_back(item);
    }
    return Value(std::move(kept));
  }

  Flow execute_loop(const Statement& statement) {
    // As in Jinja, `else` runs unless some turn reached the end of the body.
    bool finished_a_turn = false;
    for (Loop* loop = create<Loop>(loop_items(statement)); !loop->done(); loop->advance()) {
      Scope scope(*this, scope_);
      budget_.spend(2 * kItemBytes);
      scope.variables["loop"] = Value(loop);
      assign(statement.expressions[0], loop->item());
      const Flow flow = execute(statement.blocks[0]);
      if (flow == Flow::kBreak) break;
      finished_a_turn |= flow == Flow::kNext;
    }
    if (finished_a_turn || statement.blocks.size() == 1) return Flow::kNext;
    const Scope scope(*this, scope_);
    return execute(statement.blocks[1]);
  }

  /// Templates gather text with `set ns.text = ns.text + a + b`. The namespace lets go of its value
  /// once the operands are known, so that the value grows in place and is not copied each time.
  void execute_set(const Expression& target, const Expression& source) {
    if (target.kind != Expression::Kind::kAttribute) return assign(target, evaluate(source));
    std::vector<std::pair<const Expression*, Value>> operations;
    const Expression* first = &source;
    for (; first->kind == Expression::Kind::kBinary; first = &first->operands[0]) {
      operations.emplace_back(first, Value());
    }
    std::reverse(operations.begin(), operations.end());
    Value result = evaluate(*first);
    for (auto& [operation, right] : operations) right = evaluate(operation->operands[1]);
    assign(target, {});
    for (const auto& [operation, right] : operations) {
      result = apply(*operation, std::move(result), right);
    }
    assign(target, result);
  }

  void execute_capture(const Statement& statement) {
    Value result;
    {
      Scope scope(*this, scope_);
      scope.variables[kCaptured] = Value(capture(statement.blocks[0]));
      result = evaluate(statement.expressions[0]);
    }
    if (statement.expressions.size() == 1) return print(result);
    assign(statement.expressions[1], result);
  }

  void assign(const Expression& target, const Value& value) {
    budget_.spend(kItemBytes);
    if (target.kind == Expression::Kind::kVariable) {
      scope_->variables[target.name] = value;
    } else if (target.kind == Expression::Kind::kAttribute) {
      const Value owner = evaluate(target.operands[0]);
      auto* space = dynamic_cast<Namespace*>(owner.object());
      if (space == nullptr) refuse("cannot set '{}' of {}", target.name, owner.describe());
      space->set(target.name, value);
    } else {
      const Value parts = iterate(value);
      if (parts.list().size() != target.operands.size()) {
        refuse("cannot unpack {} values into {}", parts.list().size(), target.operands.size());
      }
      for (size_t i = 0; i < target.operands.size(); ++i) {
        assign(target.operands[i], parts.list()[i]);
      }
    }
  }

  Value look_up(const std::string& name) const {
    for (const Scope* scope = scope_; scope != nullptr; scope = scope->parent) {
      const auto found = scope->variables.find(name);
      if (found != scope->variables.end()) return found->second;
    }
    if (const Value* value = globals_.find(name)) return *value;
    return is_global(name) ? Value(Function{name, {}}) : Value::undefined(name);
  }

  Value evaluate(const Expression& expression) {
    line_ = expression.line;
    enter();
    Value result = compute(expression);
    --depth_;
    return result;
  }

  List evaluate_all(const std::vector<Expression>& expressions) {
    List values;
    values.reserve(expressions.size());
    for (const Expression& expression : expressions) values.push_back(evaluate(expression));
    return values;
  }

  Value compute(const Expression& expression) {
    using enum Expression::Kind;
    const std::vector<Expression>& operands = expression.operands;
    switch (expression.kind) {
      case kLiteral:
        return expression.value;
      case kVariable:
        return look_up(expression.name);
      case kAnd:
      case kOr: {
        Value left = evaluate(operands[0]);
        return left.truthy() == (expression.kind == kOr) ? std::move(left) : evaluate(operands[1]);
      }
      case kConditional:
        return evaluate(operands[evaluate(operands[0]).truthy() ? 1 : 2]);
      case kComparison:
        return Value(holds(operands));
      case kCall:
        return call(expression);
      case kFilter:
      case kTest: {
        const Value subject = evaluate(operands[0]);
        Arguments given = arguments(expression, expression.name);
        return expression.kind == kFilter ? apply_filter(subject, std::move(given))
                                          : Value(apply_test(subject, std::move(given)));
      }
      default:
        return operate(expression, evaluate_all(operands));
    }
  }

  /// The expressions that need all of their operands.
  Value operate(const Expression& expression, List values) {
    using enum Expression::Kind;
    line_ = expression.line;
    switch (expression.kind) {
      case kList:
        return Value(std::move(values));
      case kTuple:
        return Value(std::move(values), Value::Kind::kTuple);
      case kDict: {
        Dict entries;
        for (size_t i = 0; i < values.size(); i += 2) {
          budget_.spend(values[i].weight());
          entries.set(values[i], values[i + 1]);
        }
        return Value(std::move(entries));
      }
      case kAttribute:
        return attribute(values[0], expression.name);
      case kSubscript:
        return subscript(values[0], values[1], budget_);
      case kSlice:
        return slice(values[0], values[1], values[2], values[3], budget_);
      case kNot:
        return Value(!values[0].truthy());
      case kSign:
        if (!values[0].is_number()) refuse("cannot give {} a sign", values[0].describe());
        return combine("*", values[0], Value(int64_t{expression.name == "-" ? -1 : 1}));
      case kBinary:
        return apply(expression, std::move(values[0]), values[1]);
      default:
        return values[0];
    }
  }

  Value apply(const Expression& binary, Value left, const Value& right) {
    line_ = binary.line;
    if ((binary.name == "+" || (binary.name == "~" && left.is_string())) && left.grow(right)) {
      budget_.spend(kItemBytes + right.own_weight());
      return left;
    }
    return budget_.pay_for(combine(binary.name, left, right));
  }

  bool holds(const std::vector<Expression>& chain) {
    Value left = evaluate(chain[0]);
    for (size_t i = 1; i < chain.size(); ++i) {
      Value right = evaluate(chain[i].operands[0]);
      if (!compare(chain[i].name, left, right, budget_)) return false;
      left = std::move(right);
    }
    return true;
  }

  Arguments arguments(const Expression& call, std::string_view callee) {
    Arguments result(callee, budget_);
    for (size_t i = 1; i < call.operands.size(); ++i) {
      const Expression& argument = call.operands[i];
      Value value = evaluate(argument);
      if (argument.kind == Expression::Kind::kNamed) {
        result.add(argument.name, std::move(value));
      } else {
        result.add(std::move(value));
      }
    }
    line_ = call.line;
    return result;
  }

  Value call(const Expression& expression) {
    const Expression& named = expression.operands[0];
    const Value callee = evaluate(named);
    if (const auto* macro = dynamic_cast<const Macro*>(callee.object())) {
      return call_macro(*macro, arguments(expression, macro->definition.expressions[0].name));
    }
    if (callee.is_undefined() && !named.name.empty()) {
      refuse("the {} '{}' is not supported here",
             named.kind == Expression::Kind::kAttribute ? "method" : "function", named.name);
    }
    const Function& function = callee.function();
    Arguments given = arguments(expression, function.name);
    if (!function.self.is_undefined()) return call_method(function.self, std::move(given));
    Value result = call_global(std::move(given));
    if (function.name == "namespace") return Value(create<Namespace>(result.dict()));
    return result;
  }

  Value call_macro(const Macro& macro, Arguments given) {
    const Scope* home = scope_;
    while (home != nullptr && home->id != macro.scope_id) home = home->previous;
    if (home == nullptr) refuse("calling '{}' after its block is not supported", given.callee());
    Scope scope(*this, home);
    const std::vector<Expression>& signature = macro.definition.expressions;
    for (size_t i = 1; i < signature.size(); ++i) {
      const Expression& parameter = signature[i];
      const bool by_default = !parameter.operands.empty() && !given.has(parameter.name);
      budget_.spend(kItemBytes);
      Value value = by_default ? evaluate(parameter.operands[0])
                               : given.take(parameter.name, Value::undefined(parameter.name));
      scope.variables[parameter.name] = std::move(value);
    }
    given.finish();
    return Value(capture(macro.definition.blocks[0]));
  }

  Dict globals_;
  Budget budget_;
  std::vector<std::unique_ptr<Object>> objects_;
  Scope* scope_ = nullptr;
  uint64_t scope_count_ = 0;
  std::string output_;
  int depth_ = 0;
  int line_ = 1;
};

}  // namespace

std::string render(const Block& program, Dict variables, size_t max_steps) {
  return Evaluator(std::move(variables), max_steps).run(program);
}

}  // namespace tandem::jinja
