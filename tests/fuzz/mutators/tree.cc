#include <algorithm>
#include <map>
#include <utility>
#include <vector>

#include "tests/fuzz/mutators/mutators.h"

namespace memplan::fuzz {
namespace {

using llvm::json::Value;

template <typename Items>
auto& Pick(Items& items, Random& random) {
  return *std::next(std::begin(items), random() % std::size(items));
}

// By the key that they stand under; a list's items have "[]" after it.
using Places = std::map<std::string, std::vector<Value*>>;

void Collect(Value& value, const std::string& key, Places& places) {
  places[key].push_back(&value);
  if (auto* const array = value.getAsArray()) {
    const std::string item_key = key + "[]";
    for (Value& item : *array) Collect(item, item_key, places);
  } else if (auto* const object = value.getAsObject()) {
    for (auto& [name, field] : *object) Collect(field, name.str(), places);
  }
}

// Keeps a copy of `value`, and returns one that was kept under the same key.
Value Trade(const std::string& key, const Value& value, Random& random) {
  constexpr size_t kMaxKept = 64;
  static std::map<std::string, std::vector<Value>> kept;
  std::vector<Value>& values = kept[key];
  if (values.size() < kMaxKept) values.emplace_back(nullptr);
  Value& slot = values.back() == nullptr ? values.back() : Pick(values, random);
  slot = value;
  return Pick(values, random);
}

std::string ChangeString(std::string text, Random& random) {
  if (random() % 8 == 0) return "";
  const size_t size = text.size();
  text.resize(size + 24);
  const Mutation mutation{reinterpret_cast<uint8_t*>(text.data()), size,
                          text.size(), static_cast<unsigned>(random())};
  text.resize(MutateNumbers(mutation));
  return llvm::json::isUTF8(text) ? text : llvm::json::fixUTF8(text);
}

void ChangeList(llvm::json::Array& items, Random& random) {
  if (items.empty()) return items.push_back(ChangeNumber(0, random));
  const size_t at = random() % items.size();
  switch (random() % 8) {
    case 0:
      return items.clear();
    case 1:
    case 2:
      // A value does not survive being moved to itself.
      if (Value& other = Pick(items, random); &other != &items[at]) {
        std::swap(items[at], other);
      }
      return;
    case 3:
    case 4:
      std::rotate(items.begin() + at, items.begin() + at + 1, items.end());
      return items.pop_back();
    default:
      for (int copies = random() % 8 == 0 ? 12 : 1; copies > 0; --copies) {
        items.push_back(Value(items[at]));
      }
  }
}

void ChangeObject(const std::string& key, Value& value, Random& random) {
  llvm::json::Object& fields = *value.getAsObject();
  const Value other = Trade(key, value, random);
  const llvm::json::Object* const donor = other.getAsObject();
  if (donor != nullptr && !donor->empty() && random() % 3 != 0) {
    const auto& [name, field] = Pick(*donor, random);
    fields[name.str()] = field;
  } else if (!fields.empty()) {
    // A copy of an object brings back a key that `erase` took out of it.
    const std::string dropped = Pick(fields, random).first.str();
    llvm::json::Object rest;
    for (auto& [name, field] : fields) {
      if (name.str() != dropped) rest[name] = std::move(field);
    }
    fields = std::move(rest);
  }
}

// Changing all its copies at once keeps shapes in agreement.
void ChangeEverywhere(int64_t number, const Places& places, Random& random) {
  const int64_t changed = ChangeNumber(number, random);
  for (const auto& [key, values] : places) {
    if (random() % 4 == 0) continue;
    for (Value* const value : values) {
      if (value->getAsInteger() == number) *value = changed;
    }
  }
}

void ChangeOnce(Value& tree, Random& random) {
  Places places;
  Collect(tree, "", places);
  // By key half of the time, so that long lists do not drown rare fields.
  auto chosen = std::next(places.begin(), random() % places.size());
  for (int tries = random() % 2 * 4; tries > 0; --tries) {
    const auto other = std::next(places.begin(), random() % places.size());
    if (other->second.size() > chosen->second.size()) chosen = other;
  }
  const auto& [key, values] = *chosen;
  Value& value = *Pick(values, random);
  const unsigned way = random() % 32;
  if (way == 0) {
    value = Value(*Pick(Pick(places, random).second, random));
  } else if (way < 5) {
    value = Value(*Pick(values, random));
  } else if (way < 10) {
    value = Trade(key, value, random);
  } else if (const auto number = value.getAsInteger()) {
    if (way < 16) return ChangeEverywhere(*number, places, random);
    value = ChangeNumber(*number, random);
  } else if (value.getAsNumber()) {
    constexpr double kReals[] = {0, 0.5, -0.5, 1e-300, 1e19, -1e19, 1e308};
    value = Pick(kReals, random);
  } else if (const auto flag = value.getAsBoolean()) {
    value = !*flag;
  } else if (const auto text = value.getAsString()) {
    value = ChangeString(text->str(), random);
  } else if (auto* const items = value.getAsArray()) {
    ChangeList(*items, random);
  } else if (value.getAsObject() != nullptr) {
    ChangeObject(key, value, random);
  } else {
    value = ChangeNumber(0, random);
  }
}

}  // namespace

int64_t ChangeNumber(int64_t number, Random& random) {
  const auto bits = static_cast<uint64_t>(number);
  switch (random() % 10) {
    case 0:
      return 0;
    case 1:
      return static_cast<int64_t>(-bits);
    case 2:
      return static_cast<int64_t>(random() % 2 == 0 ? bits * 2 : bits / 2);
    case 3:
    case 4:
      return static_cast<int64_t>(bits + (random() % 2 == 0 ? 1 : -1));
    case 5:
    case 6: {
      constexpr int kEdges[] = {8, 16, 29, 30, 31, 32, 40, 58, 60, 62, 63};
      const uint64_t edge =
          (uint64_t{1} << Pick(kEdges, random)) - random() % 2;
      return static_cast<int64_t>(random() % 4 == 0 ? -edge : edge);
    }
    case 7:
      return static_cast<int64_t>(random() % 70);
    default:
      return static_cast<int64_t>(random() % 8) - 2;
  }
}

void MutateTree(Value& tree, Random& random) {
  do {
    ChangeOnce(tree, random);
  } while (random() % 4 == 0);
}

}  // namespace memplan::fuzz
