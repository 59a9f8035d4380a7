#include "planner/hosts/executorch/operators.h"

#include <algorithm>
#include <array>

#include "llvm/ADT/STLExtras.h"

namespace memplan::pte {
namespace {

// An element of the result depends on elements that lie elsewhere.
constexpr auto kNeverInPlace = std::to_array<std::string_view>(
    {"aten::addmm", "aten::avg_pool2d", "aten::bmm", "aten::convolution",
     "aten::linear", "aten::max_pool2d_with_indices", "aten::mm"});

constexpr auto kPlainCopies = std::to_array<std::string_view>(
    {"aten::alias_copy", "aten::clone", "aten::copy", "aten::copy_",
     "aten::detach_copy", "aten::squeeze_copy", "aten::unsqueeze_copy",
     "aten::view_copy", "dim_order_ops::_clone_dim_order"});

// These take no scratch. Vendors' "nop" operators stand for a slice or a
// concatenation that the plan itself performs.
bool IsStandard(std::string_view name) {
  return (name.starts_with("aten::") || name.starts_with("dim_order_ops::") ||
          name.starts_with("executorch_prim::")) &&
         !name.ends_with("_nop");
}

Overlap OverlapOf(std::string_view name) {
  if (!IsStandard(name)) return Overlap::kAnyhow;
  if (llvm::is_contained(kNeverInPlace, name)) return Overlap::kNone;
  return llvm::is_contained(kPlainCopies, name) ? Overlap::kCopies
                                                : Overlap::kReplaces;
}

}  // namespace

bool HasKnownHeap(std::string_view name) {
  return (IsStandard(name) && !name.starts_with("aten::_fft_")) ||
         name.starts_with("quantized_decomposed::") ||
         name.starts_with("cortex_m::");
}

Instruction DescribeKernel(std::string_view name, std::string_view overload,
                           const KernelArguments& arguments) {
  const auto& [operands, results] = arguments;
  Instruction call{.overlap = OverlapOf(name)};
  const Role input = IsStandard(name) ? Role::kRead : Role::kUnknown;
  for (const uint32_t data : operands) call.mentions.push_back({data, input});
  const auto mention_results = [&](Role role) {
    for (const uint32_t data : results) call.mentions.push_back({data, role});
  };
  if (operands.empty()) {
    mention_results(Role::kUnknown);
    return call;
  }
  if (name == "executorch_prim::et_view" && results.size() == 1) {
    call.kind = Instruction::Kind::kView;
    call.alias = results[0];
    return call;
  }

  const bool repeats =
      results.size() <= operands.size() &&
      std::equal(results.rbegin(), results.rend(), operands.rbegin());
  const bool in_place = name.ends_with('_') && !name.ends_with("__");
  // ATen also names out variants after their tensors, as in `topk.values`.
  const bool out_variant = overload.find("out") != std::string_view::npos ||
                           (IsStandard(name) && !overload.empty());
  if (name == "executorch_prim::et_copy_index") {
    // Its loop keeps the whole alive.
    call.writes_a_row = true;
    call.mentions[0].role = Role::kWrite;
  } else if (in_place) {
    call.mentions[0].role =
        name == "aten::copy_" ? Role::kOverwrite : Role::kUpdate;
  } else if (repeats && out_variant) {
    call.mentions.resize(operands.size() - results.size());
    mention_results(Role::kWrite);
    return call;
  }
  if (in_place && results.size() == 1 && results[0] == operands[0]) return call;
  mention_results(Role::kUnknown);
  if (results.size() == 1 && !repeats) call.alias = results[0];
  return call;
}

}  // namespace memplan::pte
