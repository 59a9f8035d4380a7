// Reads and writes a struct's member, whatever its type, as an option's items.
#pragma once

#include <algorithm>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>
#include <vector>

#include "llvm/ADT/STLExtras.h"
#include "planner/driver/option_syntax.h"

namespace memplan {

// The member is a number, an enumeration or a string, perhaps optional; or a
// list of structs that each hold a name and one of those.
template <typename Owner>
class OptionMember {
 public:
  OptionMember() = default;
  template <typename T>
  OptionMember(T Owner::* member)  // Implicit, for the table's rows.
      : get([member](const Owner& from) { return Items(from.*member); }),
        set([member](const OptionItems& items, Owner& to) {
          for (const OptionItem& item : items) Put(item, to.*member);
        }) {}

  std::function<OptionItems(const Owner&)> get;
  // Appends to a list. An unset value changes nothing.
  std::function<void(const OptionItems&, Owner&)> set;

 private:
  // The alternative of OptionItem::Value that holds a T.
  template <typename T>
  using Held = std::conditional_t<std::is_integral_v<T> || std::is_enum_v<T>,
                                  int64_t, T>;

  template <typename T>
  static OptionItems Items(const T& value) {
    return {{"", static_cast<Held<T>>(value)}};
  }
  template <typename T>
  static void Put(const OptionItem& item, T& to) {
    if (const auto* value = std::get_if<Held<T>>(&item.value)) {
      to = static_cast<T>(*value);
    }
  }

  template <typename T>
  static OptionItems Items(const std::optional<T>& value) {
    return value ? Items(*value) : OptionItems(1);
  }
  template <typename T>
  static void Put(const OptionItem& item, std::optional<T>& to) {
    if (std::holds_alternative<Held<T>>(item.value)) Put(item, to.emplace());
  }

  // FlatBuffers' lists hold their structs by pointer.
  template <typename T>
  static OptionItems Items(const std::vector<T>& list) {
    OptionItems items;
    for (const T& element : list) {
      const auto& [name, value] = *Address(element);
      items.push_back({name, Items(value)[0].value});
    }
    return items;
  }
  template <typename T>
  static void Put(const OptionItem& item, std::vector<T>& list) {
    T& element = list.emplace_back();
    if constexpr (requires { element.get(); }) {
      element = std::make_unique<typename T::element_type>();
    }
    auto& [name, value] = *Address(element);
    name = item.name;
    Put(item, value);
  }
  template <typename T>
  static auto* Address(T& element) {
    if constexpr (requires { element.get(); }) {
      return element.get();
    } else {
      return &element;
    }
  }

  // A name that comes again adds to its sets of ranks.
  static OptionItems Items(const std::map<std::string, RankSets>& groups) {
    OptionItems items;
    for (const auto& [name, sets] : groups) items.push_back({name, sets});
    return items;
  }
  static void Put(const OptionItem& item,
                  std::map<std::string, RankSets>& groups) {
    llvm::append_range(groups[item.name], std::get<RankSets>(item.value));
    std::ranges::sort(groups[item.name]);
  }
};

}  // namespace memplan
