// JSON whose accessors refuse the file when it is not as they expect.
#pragma once

#include <simdjson.h>

#include <new>
#include <optional>
#include <string>
#include <vector>

#include "llvm/ADT/StringRef.h"
#include "planner/ir/refusal.h"

namespace memplan::pt2 {

class Json {
 public:
  // `key` says where the element was found, for messages.
  Json(simdjson::dom::element element, llvm::StringRef key)
      : element_(element), key_(key) {}

  // The result lives as long as `document`.
  static Json Parse(const std::string& text, const std::string& entry,
                    simdjson::dom::document& document) {
    simdjson::dom::element root;
    simdjson::dom::parser parser;
    const auto error = parser.parse_into_document(document, text).get(root);
    if (error == simdjson::MEMALLOC) throw std::bad_alloc();
    if (error != simdjson::SUCCESS) {
      Refuse("'{0}' is not valid JSON ({1}); export the model again", entry,
             simdjson::error_message(error));
    }
    return {root, "the document"};
  }

  llvm::StringRef key() const { return key_; }
  bool is_text() const { return element_.is_string(); }

  int64_t Int() const { return As<int64_t>("a 64-bit integer"); }
  double Real() const { return As<double>("a number"); }
  bool Bool() const { return As<bool>("true or false"); }
  llvm::StringRef Text() const { return As<std::string_view>("a string"); }

  // Nothing if the field is absent or null.
  std::optional<Json> Find(const char* key) const {
    simdjson::dom::element field;
    if (Object().at_key(key).get(field) != simdjson::SUCCESS ||
        field.is_null()) {
      return {};
    }
    return Json(field, key);
  }

  Json operator[](const char* key) const {
    const std::optional<Json> field = Find(key);
    if (!field) {
      Refuse("'{0}' lacks the field '{1}'; export the model again", key_, key);
    }
    return *field;
  }

  std::vector<Json> Items() const {
    std::vector<Json> items;
    for (const auto item : As<simdjson::dom::array>("a list")) {
      items.emplace_back(item, key_);
    }
    return items;
  }

  std::vector<Json> Fields() const {
    std::vector<Json> fields;
    for (const auto [key, value] : Object()) fields.emplace_back(value, key);
    return fields;
  }

  // The one field of a union.
  Json Choice() const {
    const simdjson::dom::object object = Object();
    if (object.size() != 1) RefuseAsNot("an object with one field");
    return {object.begin().value(), object.begin().key()};
  }

 private:
  [[noreturn]] void RefuseAsNot(const char* expected) const {
    Refuse("'{0}' is not {1}; export the model again", key_, expected);
  }

  template <typename T>
  T As(const char* expected) const {
    T value{};
    if (element_.get(value) != simdjson::SUCCESS) RefuseAsNot(expected);
    return value;
  }

  simdjson::dom::object Object() const {
    return As<simdjson::dom::object>("an object");
  }

  simdjson::dom::element element_;
  llvm::StringRef key_;
};

}  // namespace memplan::pt2
