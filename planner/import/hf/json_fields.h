// The JSON of a Hugging Face folder. All of this throws a Refusal.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "llvm/ADT/STLFunctionalExtras.h"
#include "llvm/Support/JSON.h"
#include "llvm/Support/MemoryBuffer.h"
#include "planner/ir/refusal.h"

namespace memplan::hf {

// Also takes a byte order mark, and Infinity and NaN as Python writes them.
llvm::json::Value ParsePythonJson(std::string_view text);

// Whether a relative path stays below the folder that it starts from.
bool IsWithinFolder(const std::string& path);

// A value, and where it was found. Borrows the value.
class JsonField {
 public:
  explicit JsonField(const llvm::json::Value& value, std::string path = "")
      : value_(&value), path_(std::move(path)) {}

  // Such as "rope_scaling.factor".
  const std::string& path() const { return path_; }
  llvm::json::Value::Kind kind() const { return value_->kind(); }
  // Whether Python takes it for true: not null, false, 0 or empty.
  bool Truthy() const;

  int64_t Int(int64_t least, int64_t most) const;
  // Finite, as an f32 too.
  double Real() const;
  double Positive() const;
  // Any number past an f32's is infinity, as is the object in which
  // transformers writes that.
  double RealOrInfinity() const;
  bool Bool() const;
  std::string Text() const;
  std::vector<JsonField> Items() const;
  // In ascending order.
  std::vector<std::string> Keys() const;

  // Even if it is null.
  bool Has(llvm::StringRef key) const { return Object().get(key) != nullptr; }
  // Nothing if it is absent or null.
  std::optional<JsonField> Find(llvm::StringRef key) const;
  // Nothing unless it is truthy.
  std::optional<JsonField> FindSet(llvm::StringRef key) const;
  JsonField operator[](llvm::StringRef key) const;

  int64_t IntOr(llvm::StringRef key, int64_t fallback, int64_t least,
                int64_t most) const {
    return Find(key) ? (*this)[key].Int(least, most) : fallback;
  }
  double PositiveOr(llvm::StringRef key, double fallback) const {
    return Find(key) ? (*this)[key].Positive() : fallback;
  }
  bool BoolOr(llvm::StringRef key, bool fallback) const {
    return Find(key) ? (*this)[key].Bool() : fallback;
  }
  std::string TextOr(llvm::StringRef key, const std::string& fallback) const {
    return Find(key) ? (*this)[key].Text() : fallback;
  }

  // "'PATH' is VALUE, `reason`".
  [[noreturn]] void Reject(const std::string& reason) const;

 private:
  const llvm::json::Object& Object() const;
  std::string PathOf(llvm::StringRef key) const {
    return path_.empty() ? key.str() : path_ + "." + key.str();
  }

  const llvm::json::Value* value_;
  std::string path_;
};

// Maps the file and calls `read`, whose refusals then name the file.
std::unique_ptr<llvm::MemoryBuffer> MapFile(
    const std::string& path, llvm::function_ref<void(std::string_view)> read);
// The same for JSON. A file over `max_mib` is refused as too large for `what`.
void ReadJsonFile(const std::string& path, size_t max_mib, const char* what,
                  llvm::function_ref<void(const JsonField&)> read);

}  // namespace memplan::hf
