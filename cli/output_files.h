// Writes a command's files whole or not at all.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "llvm/ADT/STLFunctionalExtras.h"
#include "llvm/Support/Error.h"
#include "llvm/Support/raw_ostream.h"

namespace memplan {

// Some outputs may also replace an earlier one of their kind, and no other may.
enum class Product : uint8_t {
  kOther,
  kArray,
  kTrained,
  // It replaces nothing else, not even text.
  kApplied,
  kTrace,
  // It replaces nothing else, not even text: the user did not name its header.
  kFirmware,
  // The caller has read what is there as a baseline.
  kBaseline,
  // The caller knows that nothing is lost.
  kLossless,
};

// A host's model has no field for its writer, so `apply` notes the digest of
// what it wrote in an extended attribute.
void MarkAsApplied(const std::string& path, std::string_view contents);

// Nothing that exists changes before Commit, devices and pipes apart.
class OutputFiles {
 public:
  using Writer = llvm::function_ref<llvm::Error(llvm::raw_ostream&)>;

  // No output may be one of `inputs`, under any name.
  explicit OutputFiles(std::vector<std::string> inputs)
      : inputs_(std::move(inputs)) {}
  OutputFiles(const OutputFiles&) = delete;
  OutputFiles& operator=(const OutputFiles&) = delete;
  ~OutputFiles();

  llvm::Error Write(const std::string& path, Writer writer,
                    Product product = Product::kOther);

  llvm::Error Commit();

 private:
  struct Staged {
    std::string temporary;
    std::string target;
  };

  std::vector<std::string> inputs_;
  std::vector<Staged> staged_;
};

// Of the kind that fits: a full disk is the machine's fault, a missing folder
// the user's.
llvm::Error CannotWrite(const std::string& path, std::error_code code);

}  // namespace memplan
