#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

namespace tandem::jinja {

/// No value nests deeper or weighs more than these, so walking one is always safe.
inline constexpr int kMaxValueDepth = 128;
inline constexpr size_t kMaxValueBytes = size_t{64} << 20;
/// What one item of a list or dict weighs, and what one step of a template costs.
inline constexpr size_t kItemBytes = 64;

/// Refuses to make a value or an output of more than kMaxValueBytes.
void require_fits(size_t bytes);

class Value;
class Dict;
class Object;
struct Function;
using List = std::vector<Value>;

/// An immutable Python value, as JSON holds and as templates compute. Copies share their contents.
/// An accessor for the wrong kind refuses, as Python would raise a TypeError.
class Value {
 public:
  enum class Kind : uint8_t {
    kUndefined,
    kNone,
    kBool,
    kInteger,
    kBigInteger,  // past 64 bits: it can be printed, and nothing more
    kFloat,
    kString,
    kList,
    kTuple,
    kGenerator,  // what `map` and `select` give: a list that is true even when empty
    kDict,
    kFunction,
    kObject,
  };

  Value() = default;
  explicit Value(bool flag) : kind_(Kind::kBool), integer_(flag ? 1 : 0) {}
  explicit Value(int64_t integer) : kind_(Kind::kInteger), integer_(integer) {}
  explicit Value(size_t count) : Value(static_cast<int64_t>(count)) {}
  explicit Value(double number) : kind_(Kind::kFloat), float_(number) {}
  explicit Value(std::string text, Kind kind = Kind::kString);
  explicit Value(std::string_view text) : Value(std::string(text)) {}
  explicit Value(const char* text) : Value(std::string(text)) {}
  explicit Value(List items, Kind kind = Kind::kList);
  explicit Value(Dict entries);
  explicit Value(Function function);
  /// The object belongs to the running template, so one that refers to itself does not leak.
  explicit Value(Object* object) : kind_(Kind::kObject), object_(object) {}
  static Value none();
  /// What the `safe` filter gives: a string that escapes, as HTML, whatever is added to it.
  static Value markup(std::string text);
  /// `name` is what the template asked for, and appears in messages.
  static Value undefined(std::string_view name);

  Kind kind() const { return kind_; }
  bool is_undefined() const { return kind_ == Kind::kUndefined; }
  bool is_none() const { return kind_ == Kind::kNone; }
  /// Neither undefined nor None.
  bool is_given() const { return !is_undefined() && !is_none(); }
  bool is_integer() const { return kind_ == Kind::kBool || kind_ == Kind::kInteger; }
  bool is_number() const { return is_integer() || kind_ == Kind::kFloat; }
  bool is_string() const { return kind_ == Kind::kString; }
  bool is_markup() const { return markup_; }
  bool is_list() const { return kind_ >= Kind::kList && kind_ <= Kind::kGenerator; }
  bool is_dict() const { return kind_ == Kind::kDict; }

  bool truthy() const;
  int64_t integer() const;
  double number() const;
  const std::string& string() const;
  const std::string& big_integer_digits() const { return contents<std::string>(); }
  const List& list() const;
  const Dict& dict() const;
  const Function& function() const;
  /// Null for any other kind.
  Object* object() const { return kind_ == Kind::kObject ? object_ : nullptr; }

  /// A dict's entry. Undefined if there is none, or if this is no dict.
  Value operator[](std::string_view key) const;

  /// Adds a string's or list's `tail` in place. False if it cannot, as when a copy would see it.
  bool grow(const Value& tail);

  /// Bytes in the whole tree, counting a shared part each time that it appears.
  size_t weight() const { return weight_; }
  /// Bytes in the top level alone.
  size_t own_weight() const;

  /// For messages: "a string", "None", "the undefined 'name'".
  std::string describe() const;

  friend bool operator==(const Value& left, const Value& right);

 private:
  template <typename T>
  const T& contents() const {
    return *static_cast<const T*>(contents_.get());
  }
  void hold(const Value& child);
  void expect(bool right_kind, std::string_view wanted) const;

  Kind kind_ = Kind::kUndefined;
  bool markup_ = false;
  uint8_t depth_ = 0;
  uint32_t weight_ = 0;
  union {
    int64_t integer_ = 0;
    double float_;
    Object* object_;
  };
  std::shared_ptr<void> contents_;
};

/// A map that keeps its keys in the order of their first insertion.
class Dict {
 public:
  using Entry = std::pair<Value, Value>;

  const Value* find(std::string_view key) const;
  const Value* find(const Value& key) const;
  void set(Value key, Value value);
  void set(std::string_view key, Value value) { set(Value(key), std::move(value)); }

  size_t size() const { return entries_.size(); }
  bool empty() const { return entries_.empty(); }
  auto begin() const { return entries_.begin(); }
  auto end() const { return entries_.end(); }

 private:
  size_t position_of(const Value& key) const;

  std::vector<Entry> entries_;
  // Views into the keys, whose text is shared and so never moves.
  std::unordered_map<std::string_view, size_t> string_positions_;
  std::vector<size_t> other_positions_;
};

/// A built-in function, or a method bound to `self`.
struct Function {
  std::string name;
  Value self;
};

/// A value with an identity: a namespace, a loop or a macro.
class Object {
 public:
  virtual ~Object() = default;
  virtual Value attribute(std::string_view name) const { return Value::undefined(name); }
};

/// Python's `<`.
bool less(const Value& left, const Value& right);

/// What a `for` visits, as a list: items, keys or characters. Undefined gives nothing.
Value iterate(const Value& value);

}  // namespace tandem::jinja
