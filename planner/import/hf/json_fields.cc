#include "planner/import/hf/json_fields.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "schema/support/text_limit.h"

namespace memplan::hf {
namespace {

// LLVM's parser recurses without a limit.
constexpr int kDeepestJson = 100;

std::string ToStrictJson(std::string_view text) {
  std::string strict;
  strict.reserve(text.size());
  int depth = 0;
  bool quoted = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (quoted) {
      if (c == '\\' && i + 1 < text.size()) strict += text[i++];
      quoted = c != '"';
    } else if (c == 'I' && text.substr(i).starts_with("Infinity")) {
      strict += "1e999999";
      i += 7;
      continue;
    } else if (c == 'N' && text.substr(i).starts_with("NaN")) {
      strict += "\"NaN\"";
      i += 2;
      continue;
    } else if (c == '[' || c == '{') {
      if (++depth > kDeepestJson) {
        Refuse("its JSON nests more than {0} deep", kDeepestJson);
      }
    } else if (c == ']' || c == '}') {
      --depth;
    } else {
      quoted = c == '"';
    }
    strict += text[i];
  }
  return strict;
}

}  // namespace

llvm::json::Value ParsePythonJson(std::string_view text) {
  if (text.starts_with("\xEF\xBB\xBF")) text.remove_prefix(3);
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) {
    Refuse("it is in UTF-16; save it as UTF-8");
  }
  llvm::Expected<llvm::json::Value> value =
      llvm::json::parse(ToStrictJson(text));
  if (!value) {
    Refuse("it is not valid JSON: {0}", llvm::toString(value.takeError()));
  }
  return std::move(*value);
}

bool IsWithinFolder(const std::string& path) {
  return !path.empty() && !path.starts_with('/') &&
         ("/" + path + "/").find("/../") == std::string::npos;
}

void JsonField::Reject(const std::string& reason) const {
  constexpr size_t kLongest = 80;
  std::string shown = Format("{0}", *value_);
  if (shown.size() > kLongest) {
    shown = llvm::json::fixUTF8(shown.substr(0, kLongest) + "\xFF") + "...";
  }
  Refuse("{0} is {1}, {2}", path_.empty() ? "its JSON" : "'" + path_ + "'",
         shown, reason);
}

bool JsonField::Truthy() const {
  if (const auto* object = value_->getAsObject()) return !object->empty();
  if (const auto* array = value_->getAsArray()) return !array->empty();
  if (const auto text = value_->getAsString()) return !text->empty();
  if (const auto number = value_->getAsNumber()) return *number != 0;
  const auto flag = value_->getAsBoolean();
  return flag && *flag;
}

int64_t JsonField::Int(int64_t least, int64_t most) const {
  // LLVM would convert 2^63 to an integer, which is undefined.
  const auto real = value_->getAsNumber();
  if (real && std::abs(*real) < 0x1p63) {
    const auto number = value_->getAsInteger();
    if (number && *number >= least && *number <= most) return *number;
  }
  Reject(Format("not a whole number from {0} to {1}", least, most));
}

double JsonField::Real() const {
  const auto number = value_->getAsNumber();
  if (!number || std::abs(*number) > std::numeric_limits<float>::max()) {
    Reject("not a finite number");
  }
  return *number;
}

double JsonField::Positive() const {
  const double number = Real();
  if (static_cast<float>(number) <= 0) Reject("not a positive number");
  return number;
}

double JsonField::RealOrInfinity() const {
  const auto number = value_->getAsNumber();
  const bool is_infinite =
      kind() == llvm::json::Value::Object
          ? TextOr("__float__", "") == "Infinity"
          : number && *number > std::numeric_limits<float>::max();
  return is_infinite ? std::numeric_limits<double>::infinity() : Real();
}

bool JsonField::Bool() const {
  const auto flag = value_->getAsBoolean();
  if (!flag) Reject("not true or false");
  return *flag;
}

std::string JsonField::Text() const {
  const auto text = value_->getAsString();
  if (!text) Reject("not a string");
  return text->str();
}

std::vector<JsonField> JsonField::Items() const {
  const llvm::json::Array* const array = value_->getAsArray();
  if (array == nullptr) Reject("not a list");
  std::vector<JsonField> items;
  for (const llvm::json::Value& item : *array) {
    items.emplace_back(item, path_ + "[" + std::to_string(items.size()) + "]");
  }
  return items;
}

std::vector<std::string> JsonField::Keys() const {
  std::vector<std::string> keys;
  for (const auto& field : Object()) keys.push_back(field.first.str());
  std::ranges::sort(keys);
  return keys;
}

const llvm::json::Object& JsonField::Object() const {
  const llvm::json::Object* const object = value_->getAsObject();
  if (object == nullptr) Reject("not an object");
  return *object;
}

std::optional<JsonField> JsonField::Find(llvm::StringRef key) const {
  const llvm::json::Value* const value = Object().get(key);
  if (value == nullptr || value->getAsNull()) return std::nullopt;
  return JsonField(*value, PathOf(key));
}

std::optional<JsonField> JsonField::FindSet(llvm::StringRef key) const {
  const std::optional<JsonField> field = Find(key);
  return field && field->Truthy() ? field : std::nullopt;
}

JsonField JsonField::operator[](llvm::StringRef key) const {
  std::optional<JsonField> field = Find(key);
  if (!field) Refuse("'{0}' is missing", PathOf(key));
  return std::move(*field);
}

std::unique_ptr<llvm::MemoryBuffer> MapFile(
    const std::string& path,
    llvm::function_ref<void(std::string_view)> read) try {
  auto buffer = llvm::MemoryBuffer::getFile(path, /*IsText=*/false,
                                            /*RequiresNullTerminator=*/false);
  if (!buffer) Refuse("cannot read it: {0}", buffer.getError().message());
  const std::string_view bytes = (*buffer)->getBuffer();
  if (bytes.starts_with("version https://git-lfs")) {
    Refuse("this is a Git LFS pointer; fetch the file with `git lfs pull`");
  }
  read(bytes);
  return std::move(*buffer);
} catch (const Refusal& refusal) {
  Refuse("{0}: {1}", path, refusal.what());
}

void ReadJsonFile(const std::string& path, size_t max_mib, const char* what,
                  llvm::function_ref<void(const JsonField&)> read) {
  MapFile(path, [&](std::string_view text) {
    if (auto error = RefuseOverMib(text.size(), max_mib, what)) {
      Refuse("{0}", llvm::toString(std::move(error)));
    }
    read(JsonField(ParsePythonJson(text)));
  });
}

}  // namespace memplan::hf
