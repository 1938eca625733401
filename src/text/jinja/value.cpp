#include "text/jinja/value.hpp"

#include <algorithm>

#include "core/error.hpp"
#include "util/utf8.hpp"

namespace tandem::jinja {
namespace {

// Such keys are found by a linear search.
constexpr size_t kMaxNonStringKeys = 256;

bool equal_dicts(const Dict& left, const Dict& right) {
  return left.size() == right.size() &&
         std::all_of(left.begin(), left.end(), [&](const Dict::Entry& entry) {
           const Value* other = right.find(entry.first);
           return other != nullptr && *other == entry.second;
         });
}

}  // namespace

void require_fits(size_t bytes) {
  if (bytes > kMaxValueBytes) refuse("a value grows past {} MiB", kMaxValueBytes >> 20);
}

Value::Value(std::string text, Kind kind) : kind_(kind), weight_(text.size()) {
  require_fits(text.size());
  contents_ = std::make_shared<std::string>(std::move(text));
}

Value::Value(List items, Kind kind) : kind_(kind) {
  for (const Value& item : items) hold(item);
  contents_ = std::make_shared<List>(std::move(items));
}

Value::Value(Dict entries) : kind_(Kind::kDict) {
  for (const auto& [key, value] : entries) {
    hold(key);
    hold(value);
  }
  contents_ = std::make_shared<Dict>(std::move(entries));
}

Value::Value(Function function) : kind_(Kind::kFunction) {
  hold(function.self);
  contents_ = std::make_shared<Function>(std::move(function));
}

Value Value::none() {
  Value value;
  value.kind_ = Kind::kNone;
  return value;
}

Value Value::markup(std::string text) {
  Value value(std::move(text));
  value.markup_ = true;
  return value;
}

Value Value::undefined(std::string_view name) {
  constexpr size_t kMaxNameBytes = 64;
  return name.size() > kMaxNameBytes ? Value() : Value(std::string(name), Kind::kUndefined);
}

void Value::hold(const Value& child) {
  if (child.depth_ >= kMaxValueDepth) refuse("values nest more than {} deep", kMaxValueDepth);
  depth_ = std::max<int>(depth_, child.depth_ + 1);
  weight_ += kItemBytes + child.weight_;
  require_fits(weight_);
}

bool Value::grow(const Value& tail) {
  if (contents_.use_count() != 1 || kind_ != tail.kind_ || markup_ || tail.markup_) return false;
  if (is_string()) {
    require_fits(weight() + tail.weight());
    weight_ += tail.weight_;
    *static_cast<std::string*>(contents_.get()) += tail.string();
  } else if (is_list()) {
    for (const Value& item : tail.list()) {
      hold(item);
      static_cast<List*>(contents_.get())->push_back(item);
    }
  }
  return is_string() || is_list();
}

void Value::expect(bool right_kind, std::string_view wanted) const {
  if (!right_kind) refuse("expected {} but found {}", wanted, describe());
}

bool Value::truthy() const {
  switch (kind_) {
    case Kind::kUndefined:
    case Kind::kNone:
      return false;
    case Kind::kBool:
    case Kind::kInteger:
    case Kind::kFloat:
      return number() != 0;
    case Kind::kString:
    case Kind::kList:
    case Kind::kTuple:
    case Kind::kDict:
      return weight_ != 0;
    default:
      return true;
  }
}

int64_t Value::integer() const {
  expect(is_integer(), "an integer");
  return integer_;
}

double Value::number() const {
  expect(is_number(), "a number");
  return is_integer() ? static_cast<double>(integer_) : float_;
}

const std::string& Value::string() const {
  expect(is_string(), "a string");
  return contents<std::string>();
}

const List& Value::list() const {
  expect(is_list(), "a list");
  return contents<List>();
}

const Dict& Value::dict() const {
  expect(is_dict(), "a mapping");
  return contents<Dict>();
}

const Function& Value::function() const {
  expect(kind_ == Kind::kFunction, "a function");
  return contents<Function>();
}

Value Value::operator[](std::string_view key) const {
  const Value* value = is_dict() ? dict().find(key) : nullptr;
  return value != nullptr ? *value : undefined(key);
}

size_t Value::own_weight() const {
  if (is_list()) return list().size() * kItemBytes;
  if (is_dict()) return dict().size() * 2 * kItemBytes;
  return is_string() ? weight_ : 0;
}

std::string Value::describe() const {
  switch (kind_) {
    case Kind::kUndefined:
      return contents_ ? fmt::format("the undefined '{}'", contents<std::string>())
                       : "an undefined value";
    case Kind::kNone:
      return "None";
    case Kind::kBool:
      return "a boolean";
    case Kind::kInteger:
      return "an integer";
    case Kind::kBigInteger:
      return "an integer of more than 64 bits";
    case Kind::kFloat:
      return "a float";
    case Kind::kString:
      return "a string";
    case Kind::kList:
      return "a list";
    case Kind::kTuple:
      return "a tuple";
    case Kind::kGenerator:
      return "a generator";
    case Kind::kDict:
      return "a mapping";
    case Kind::kFunction:
      return fmt::format("the function '{}'", function().name);
    default:
      return "a namespace, loop or macro";
  }
}

bool operator==(const Value& left, const Value& right) {
  if (left.is_integer() && right.is_integer()) return left.integer_ == right.integer_;
  if (left.is_number() && right.is_number()) return left.number() == right.number();
  if (left.kind_ != right.kind_) return false;
  switch (left.kind_) {
    case Value::Kind::kUndefined:
    case Value::Kind::kNone:
      return true;
    case Value::Kind::kBigInteger:
    case Value::Kind::kString:
      return left.contents<std::string>() == right.contents<std::string>();
    case Value::Kind::kList:
    case Value::Kind::kTuple:
      return left.list() == right.list();
    case Value::Kind::kDict:
      return equal_dicts(left.dict(), right.dict());
    default:
      return left.contents_ == right.contents_ && left.object() == right.object();
  }
}

const Value* Dict::find(std::string_view key) const {
  const auto found = string_positions_.find(key);
  return found == string_positions_.end() ? nullptr : &entries_[found->second].second;
}

const Value* Dict::find(const Value& key) const {
  const size_t position = position_of(key);
  return position == size() ? nullptr : &entries_[position].second;
}

size_t Dict::position_of(const Value& key) const {
  if (key.is_string()) {
    const auto found = string_positions_.find(key.string());
    return found == string_positions_.end() ? size() : found->second;
  }
  for (const size_t position : other_positions_) {
    if (entries_[position].first == key) return position;
  }
  return size();
}

void Dict::set(Value key, Value value) {
  if (key.is_list() || key.is_dict()) refuse("{} as a key is not supported", key.describe());
  if (const size_t position = position_of(key); position != size()) {
    entries_[position].second = std::move(value);
    return;
  }
  if (key.is_string()) {
    string_positions_.emplace(key.string(), size());
  } else if (other_positions_.size() < kMaxNonStringKeys) {
    other_positions_.push_back(size());
  } else {
    refuse("a mapping has more than {} keys that are not strings", kMaxNonStringKeys);
  }
  entries_.emplace_back(std::move(key), std::move(value));
}

bool less(const Value& left, const Value& right) {
  if (left.is_integer() && right.is_integer()) return left.integer() < right.integer();
  if (left.is_number() && right.is_number()) return left.number() < right.number();
  if (left.is_string() && right.is_string()) return left.string() < right.string();
  if (!left.is_list() || left.kind() != right.kind()) {
    refuse("cannot order {} and {}", left.describe(), right.describe());
  }
  const List& a = left.list();
  const List& b = right.list();
  const auto [in_a, in_b] = std::mismatch(a.begin(), a.end(), b.begin(), b.end());
  return in_b != b.end() && (in_a == a.end() || less(*in_a, *in_b));
}

Value iterate(const Value& value) {
  if (value.is_list()) return value;
  List items;
  if (value.is_dict()) {
    for (const Dict::Entry& entry : value.dict()) items.push_back(entry.first);
  } else if (value.is_string()) {
    require_fits(utf8::count_characters(value.string()) * kItemBytes);
    for (std::string_view rest = value.string(); !rest.empty();) {
      const size_t size = utf8::front(rest).size;
      items.emplace_back(rest.substr(0, size));
      rest.remove_prefix(size);
    }
  } else if (!value.is_undefined()) {
    refuse("cannot iterate over {}", value.describe());
  }
  return Value(std::move(items));
}

}  // namespace tandem::jinja
