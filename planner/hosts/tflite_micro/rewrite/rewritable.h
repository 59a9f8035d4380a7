// Which files can be written anew without losing anything.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>

#include "llvm/Support/Error.h"
#include "planner/hosts/tflite_micro/rewrite/file_tree.h"
#include "planner/import/tflite/model.h"

namespace memplan::tflite {

// Fails if a rewrite could lose something of the file. It also checks the
// numbers that ParseModel does not look at. `model` is of `file`.
llvm::Expected<FileTree> ReadRewritable(std::span<const std::byte> file,
                                        const Model& model);

// Why ReadRewritable fails, if it does.
std::optional<std::string> WhyNotRewritable(std::span<const std::byte> file,
                                            const Model& model);

// Calls `visit` with the field that numbers the tensor of each port of the
// first subgraph's signatures.
template <typename Visit>
void ForEachSignaturePort(TreeTable& root, Visit visit) {
  for (TreeTable& signature : root.Edit(ModelField::kSignatures).tables) {
    if (signature[SignatureField::kSubgraph].number != 0) continue;
    for (const auto side :
         {SignatureField::kInputs, SignatureField::kOutputs}) {
      for (TreeTable& port : signature.Edit(side).tables) {
        visit(port.Edit(SignaturePortField::kTensor));
      }
    }
  }
}

}  // namespace memplan::tflite
