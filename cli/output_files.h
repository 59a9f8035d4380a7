// Writes a command's files whole or not at all.
#pragma once

#include <string>
#include <vector>

#include "cli/replacing.h"
#include "llvm/ADT/STLFunctionalExtras.h"
#include "llvm/Support/Error.h"
#include "llvm/Support/raw_ostream.h"

namespace memplan {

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

  llvm::Error RefuseInput(const std::string& path) const;

  std::vector<std::string> inputs_;
  std::vector<Staged> staged_;
};

// Of the kind that fits: a full disk is the machine's fault, a missing folder
// the user's.
llvm::Error CannotWrite(const std::string& path, std::error_code code);

}  // namespace memplan
