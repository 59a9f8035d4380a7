#include "planner/hosts/tflite_micro/refusals.h"

#include <algorithm>
#include <map>
#include <optional>
#include <span>
#include <utility>

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/SmallVector.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringRef.h"
#include "planner/hosts/tflite_micro/blocks.h"
#include "planner/hosts/tflite_micro/cmsis_nn.h"
#include "planner/hosts/tflite_micro/in_place.h"
#include "planner/hosts/tflite_micro/kernel_limits.h"
#include "planner/hosts/tflite_micro/kernel_table.h"
#include "planner/hosts/tflite_micro/kernels.h"
#include "planner/import/tflite/model_generated.h"
#include "schema/ops/primitives.h"
#include "schema/support/error.h"

namespace memplan::tflite {
namespace {

using Cause = std::optional<std::string>;
// Null where an input is omitted.
using Operands = llvm::SmallVector<const TensorInfo*, 4>;

std::string TypeNameOf(const TensorInfo& tensor) {
  if (tensor.packed_bits == 0) return std::string(DTypeName(tensor.dtype));
  return Format("{0}int{1}", tensor.dtype == DType::kU8 ? "u" : "",
                tensor.packed_bits);
}

std::string TypeNamesOf(const Operands& operands) {
  constexpr size_t kMaxNamed = 8;
  std::vector<std::string> names;
  for (const TensorInfo* operand : operands) {
    if (operand == nullptr) continue;
    if (names.size() == kMaxNamed) return llvm::join(names, ", ") + ", ...";
    names.push_back(TypeNameOf(*operand));
  }
  return names.empty() ? "nothing" : llvm::join(names, ", ");
}

// Compares operands with one of a kernel's signatures.
class SignatureMatch {
 public:
  SignatureMatch(llvm::StringRef signature, llvm::StringRef types,
                 const Operands& inputs, const Operands& outputs)
      : types_(types) {
    const auto [before, after] = signature.split("->");
    matches_ = Match(before, inputs) && Match(after, outputs);
  }

  bool matches() const { return matches_; }
  // The first input that should be a constant and is not.
  std::optional<size_t> computed() const { return computed_; }

 private:
  bool Allows(llvm::StringRef choices, const std::string& type) {
    while (!choices.empty()) {
      const auto [choice, rest] = choices.split('|');
      if (choice == "any" || choice == type) return true;
      if (choice == "T" &&
          (bound_.empty() ? Allows(types_, type) : bound_ == type)) {
        bound_ = type;
        return true;
      }
      choices = rest;
    }
    return false;
  }

  bool Match(llvm::StringRef list, const Operands& operands) {
    llvm::SmallVector<llvm::StringRef, 6> words;
    list.split(words, ' ', -1, false);
    size_t i = 0;
    for (llvm::StringRef word : words) {
      const bool repeats = word.consume_back("*");
      const bool optional = word.consume_back("?");
      const bool constant = word.consume_back("!");
      for (const size_t end = repeats ? operands.size() : i + 1; i < end; ++i) {
        const TensorInfo* operand = i < operands.size() ? operands[i] : nullptr;
        if (operand == nullptr) {
          if (optional || (repeats && word == "any")) continue;
          return false;
        }
        if (!Allows(word, TypeNameOf(*operand))) return false;
        if (constant && operand->home != Home::kConstant && !computed_) {
          computed_ = i;
        }
      }
    }
    return i >= operands.size();
  }

  llvm::StringRef types_;
  // What T stands for, once it is known.
  std::string bound_;
  std::optional<size_t> computed_;
  bool matches_ = false;
};

Cause SignatureFault(const Kernel& kernel, const Operands& inputs,
                     const Operands& outputs) {
  llvm::SmallVector<llvm::StringRef, 4> signatures;
  llvm::StringRef(kernel.signatures).split(signatures, ';');
  for (const llvm::StringRef signature : signatures) {
    const SignatureMatch match(signature, kernel.types, inputs, outputs);
    if (!match.matches()) continue;
    if (!match.computed()) return std::nullopt;
    return Format("whose input {0} is not a constant", *match.computed());
  }
  return Format("from {0} to {1}", TypeNamesOf(inputs), TypeNamesOf(outputs));
}

// As the end of "TFLite Micro has no CONV_2D ...". Empty if it has none at all.
Cause OperatorFault(const Model& model, const OperatorInfo& op,
                    fb::Target target) {
  const Kernel* kernel = FindKernel(op);
  if (kernel == nullptr) return op.custom ? Cause() : "";
  if (IsEthosU(op) && target == fb::Target::kAmd64) return "without an NPU";
  if (!op.custom && op.table->custom_options() != nullptr) {
    return "with custom options";
  }
  Operands inputs;
  Operands outputs;
  for (size_t i = 0; i < op.inputs.size(); ++i) {
    inputs.push_back(model.Input(op, i));
  }
  for (const TensorIndex i : op.outputs) outputs.push_back(&model.tensors[i]);
  if (Cause fault = SignatureFault(*kernel, inputs, outputs)) return fault;
  for (const TensorInfo* operand :
       llvm::concat<const TensorInfo*>(inputs, outputs)) {
    if (operand != nullptr && operand->shape.size() > kernel->max_rank) {
      return Format("for more than {0} axes", kernel->max_rank);
    }
  }
  for (const TensorInfo* y : outputs) {
    if (llvm::is_contained(y->shape, 0) && y->shape.size() > 1) {
      return "with an empty result";
    }
  }
  if (Cause limit = ExceededLimit(model, op)) return limit;
  return CmsisNnLimit(model, op, target);
}

// As the end of "TFLite Micro ...". It looks even at tensors that nothing uses.
Cause TensorFault(const Model& model, TensorIndex index) {
  // The format's numbers for these types.
  constexpr int kString = 5;
  constexpr int kVariant = 14;
  constexpr int kInt2 = 19;
  constexpr int kUint4 = 20;
  constexpr int kLastKnown = 22;
  const TensorInfo& tensor = model.tensors[index];
  const wire::Tensor& stored = StoredTensor(model, index);
  const int type = static_cast<uint8_t>(stored.type());
  if (type == kString || type == kVariant || type > kLastKnown)
    return "has no strings, variants or unknown types";
  if (type == kInt2 || type == kUint4)
    return "has no type " + TypeNameOf(tensor);
  if (tensor.sparse) return "cannot read sparse weights";
  if (tensor.home == Home::kConstant &&
      flatbuffers::VectorLength(model.buffers[stored.buffer()]->data()) == 0) {
    return "cannot read weights that lie outside the FlatBuffer";
  }
  return std::nullopt;
}

bool HasIntermediates(const Model& model, const SubgraphInfo& subgraph,
                      const OperatorInfo& op) {
  return std::ranges::any_of(AsSpan(op.table->intermediates()), [&](int32_t i) {
    return i >= 0 && model.tensors[subgraph.begin + i].bytes > 0;
  });
}

// Each cause once, in the order of their first places.
class RefusalList {
 public:
  void Add(const std::string& cause, const std::string& place) {
    const auto [known, is_new] = positions_.try_emplace(cause, entries_.size());
    if (is_new) entries_.push_back({cause, place});
    ++entries_[known->second].count;
  }

  std::vector<std::string> Sentences() const {
    constexpr size_t kMaxSentences = 32;
    std::vector<std::string> sentences;
    for (const auto& [cause, place, count] : entries_) {
      if (sentences.size() == kMaxSentences) {
        sentences.push_back(Format("TFLite Micro has {0} more such limits",
                                   entries_.size() - kMaxSentences));
        break;
      }
      sentences.push_back(
          Format("TFLite Micro {0} ({1}{2})", cause, place,
                 count > 1 ? Format(" and {0} more", count - 1) : ""));
    }
    return sentences;
  }

 private:
  struct Entry {
    std::string cause;
    std::string place;
    size_t count = 0;
  };

  std::vector<Entry> entries_;
  std::map<std::string, size_t> positions_;
};

}  // namespace

std::vector<std::string> Refusals(const Model& model, const Timeline& timeline,
                                  const OfflinePlan& plan, fb::Target target) {
  RefusalList list;
  for (size_t s = 0; s < model.subgraphs.size(); ++s) {
    const std::vector<OperatorInfo>& operators = model.subgraphs[s].operators;
    for (size_t i = 0; i < operators.size(); ++i) {
      const OperatorInfo& op = operators[i];
      const auto refuse = [&](const std::string& cause) {
        list.Add(cause, s == 0 ? Format("operator {0}", i)
                               : Format("operator {0} of subgraph {1}", i, s));
      };
      if (const Cause fault = OperatorFault(model, op, target)) {
        refuse(Format("has no {0}{1}{2}", op.name, fault->empty() ? "" : " ",
                      *fault));
      }
      if (HasIntermediates(model, model.subgraphs[s], op)) {
        refuse(Format("has no {0} with intermediate tensors", op.name));
      }
      if (timeline.operators[s].empty() &&
          !MemoryOf(model, op, target).scratch.empty()) {
        refuse(Format(
            "cannot place the scratch of {0} in a subgraph that nothing calls",
            op.name));
      }
    }
  }
  for (TensorIndex i = 0; i < model.tensors.size(); ++i) {
    if (const Cause fault = TensorFault(model, i)) {
      list.Add(*fault, Format("'{0}'", model.tensors[i].name));
    }
  }
  if (model.unwalked_caller) {
    list.Add("does not plan the subgraphs of some operators",
             *model.unwalked_caller);
  }
  for (const std::string& fault : plan.faults) {
    list.Add("cannot use the file's offsets", fault);
  }
  if (plan.stored == nullptr) return list.Sentences();
  const Head head = PlaceLikeHost(TensorRequests(model, timeline, plan.offsets),
                                  ScratchRequests(model, timeline, target));
  if (const TensorInfo* variable = VariableUnderScratch(model, head)) {
    list.Add("puts a kernel's scratch on a variable, with the file's offsets",
             Format("'{0}'", variable->name));
  }
  if (!AllowsOverlaps(target)) {
    for (const Handover& overlap :
         OverlapsIn(model, FindHandovers(model, timeline), plan.offsets)) {
      list.Add(
          "computes wrong numbers with CMSIS-NN where the file's offsets let a "
          "result overlap its input",
          Format("tensor {0}", overlap.result));
    }
  }
  return list.Sentences();
}

}  // namespace memplan::tflite
