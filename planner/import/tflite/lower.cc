// Walks the subgraphs, and hands each operator to its rule.
#include "planner/import/tflite/lower.h"

#include <algorithm>
#include <utility>

#include "llvm/ADT/STLExtras.h"
#include "llvm/Support/SaveAndRestore.h"
#include "planner/import/common/dynamic_axes.h"
#include "planner/import/common/origins.h"
#include "planner/import/tflite/rules.h"

namespace memplan::tflite {
namespace {

constexpr size_t kMaxCallDepth = 64;
// Operands, steps and subgraphs' tensors, which loops and calls multiply.
constexpr int64_t kMaxLoweringWork = 1 << 21;
// Folding may turn 4 bits into floats, but not a number into an image.
constexpr int64_t kMaxFoldedGrowth = 8;
constexpr int64_t kSmallConstantBytes = 4096;

const Rules::Rule* RuleFor(const Model& model, const OperatorInfo& op) {
  const std::string name = op.custom ? "CUSTOM." + op.name : op.name;
  if (const TensorInfo* first = model.Input(op, 0)) {
    const std::string typed = name + ':' + std::string(DTypeName(first->dtype));
    if (const Rules::Rule* rule = AllRules().Find(typed)) return rule;
  }
  if (const Rules::Rule* rule = AllRules().Find(name)) return rule;
  const auto next = AllRules().by_name().lower_bound(name + ':');
  const bool known =
      next != AllRules().by_name().end() && next->first.starts_with(name + ':');
  Decline("memplan has no rule for it{0}", known ? " with these types" : "");
}

bool IsWorthFolding(const Model& model, const OperatorInfo& op) {
  int64_t room = kSmallConstantBytes;
  for (const std::optional<TensorIndex>& input : op.inputs) {
    if (input && room < kMaxFoldedGrowth << 40) {
      room += kMaxFoldedGrowth * model.tensors[*input].bytes;
    }
  }
  return op.callees.empty() && llvm::all_of(op.outputs, [&](TensorIndex y) {
           return model.tensors[y].bytes <= room;
         });
}

bool HasOnlyEmptyResults(const Model& model, const OperatorInfo& op) {
  return !op.custom && op.callees.empty() && !op.outputs.empty() &&
         !op.Is("VAR_HANDLE") && llvm::all_of(op.outputs, [&](TensorIndex y) {
           return model.tensors[y].bytes == 0;
         });
}

void CheckLowerable(const Model& model) {
  for (const wire::Metadata* entry : model.metadata) {
    if (flatbuffers::GetStringView(entry->name()) == "COMPRESSION_METADATA") {
      throw Unlowerable("its weights are compressed; convert it without that");
    }
  }
  for (const SubgraphInfo& subgraph : model.subgraphs) {
    for (const OperatorInfo& op : subgraph.operators) {
      if (!op.IsCustom("ethos-u")) continue;
      throw Unlowerable(
          "Vela compiled it for an NPU; name the model that it was made from");
    }
  }
}

void NoteWhatIsLeftOut(ModelImporter& importer) {
  const Model& model = importer.model();
  if (model.dynamic_tensor) {
    importer.Note(
        Format("'{0}' has a dynamic shape signature; this plan has the stored "
               "shapes. For others, convert the model with them",
               *model.dynamic_tensor));
  }
  std::vector<bool> called(model.subgraphs.size());
  for (const SubgraphInfo& subgraph : model.subgraphs) {
    for (const OperatorInfo& op : subgraph.operators) {
      for (const uint32_t callee : op.callees) called[callee] = true;
    }
  }
  const auto other = std::find(called.begin() + 1, called.end(), false);
  if (other == called.end()) return;
  importer.Note(
      Format("Nothing calls subgraph '{0}', so this plan leaves it out. If it "
             "is another signature, convert that by itself",
             model.subgraphs[other - called.begin()].name));
}

Graph LowerMain(const Model& model) {
  CheckLowerable(model);
  ModelImporter importer(model);
  NoteWhatIsLeftOut(importer);
  const SubgraphInfo& main = model.subgraphs.front();
  EntryPoint& entry = importer.entry();
  std::vector<Value> inputs;
  for (const TensorIndex index : main.inputs) {
    const TensorInfo& info = model.tensors[index];
    inputs.push_back({importer.AddFor(info)});
    entry.inputs.push_back({info.name, Write(inputs.back().tensor)});
  }
  const std::vector<Value> outputs = importer.Lower(0, inputs);
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (outputs[i].resource != nullptr) {
      throw Unlowerable("it returns the handle of a variable");
    }
    entry.outputs.push_back(
        {model.tensors[main.outputs[i]].name, Read(outputs[i].tensor)});
  }
  return std::move(importer).Finish();
}

}  // namespace

const Rules& AllRules() {
  static const Rules rules = {
      AddActivationRules, AddArithmeticRules, AddControlRules, AddCopyRules,
      AddDetectionRules,  AddFrameRules,      AddIndexRules,   AddProductRules,
      AddRecurrentRules,  AddReductionRules,  AddResizeRules,  AddSpectrumRules,
  };
  return rules;
}

std::vector<Value> ModelImporter::LowerOpaque(const OperatorInfo& op,
                                              Origin origin,
                                              const std::string& why) {
  const auto give_up = [&] {
    return Unlowerable(Format("{0} does not run, as in '{1}': {2}", op.name,
                              origin.name, why));
  };
  if (!op.callees.empty()) throw give_up();
  Node node{.attributes = {.kernel = op.name}};
  for (const std::optional<TensorIndex>& input : op.inputs) {
    Operand& operand = node.operands.emplace_back();
    if (!input) continue;
    const Value value = Find(*input);
    if (value.resource != nullptr) throw give_up();
    const bool changes = model_.tensors[*input].home == Home::kVariable;
    operand = changes ? Update(value.tensor) : Read(value.tensor);
  }
  std::vector<Value> results;
  for (const TensorIndex output : op.outputs) {
    results.push_back({AddFor(model_.tensors[output])});
    node.operands.push_back(Write(results.back().tensor));
  }
  opaque_.try_emplace({op.name, why}, origin.name);
  node.origin = graph_.AddOrigin(std::move(origin));
  Append(std::move(node));
  return results;
}

void ModelImporter::LowerOperator(const OperatorInfo& op,
                                  const SubgraphInfo& subgraph) {
  const Origin origin{
      .name = op.outputs.empty()
                  ? Format("operator {0}", &op - subgraph.operators.data())
                  : model_.tensors[op.outputs.front()].name,
      .op = op.name,
      .module = subgraph.name};
  const size_t first = entry().nodes.size();
  std::optional<std::vector<Value>> results;
  std::string why = "memplan has no rule for it with these shapes and types";
  try {
    const Rules::Rule* rule = RuleFor(model_, op);
    OperatorCall call(*this, op, origin);
    if (HasOnlyEmptyResults(model_, op)) {
      for (size_t i = 0; i < op.outputs.size(); ++i)
        call.Fill(call.Result(i), 0);
    } else {
      rule->lower(call);
    }
    results = call.Results();
  } catch (const Declined& declined) {
    why = declined.why;
  } catch (const Unsupported&) {
    // The general reason stands.
  } catch (const Refusal& refusal) {
    if (!op.callees.empty()) throw;
    throw Refusal(AboutNode(origin, refusal.what()));
  }
  work_ += 1 + std::ssize(op.inputs) + std::ssize(op.outputs) +
           static_cast<int64_t>(entry().nodes.size() - first);
  if (!results) {
    entry().nodes.resize(first);
    results = LowerOpaque(op, origin, why);
  } else if (IsWorthFolding(model_, op)) {
    FoldFrom(first);
  }
  for (size_t i = 0; i < op.outputs.size(); ++i) {
    const TensorInfo& info = model_.tensors[op.outputs[i]];
    const Value& result = (*results)[i];
    if (info.home == Home::kConstant) {
      Refuse("'{0}' is both a constant and a result of {1}", info.name,
             op.name);
    }
    if (info.home != Home::kVariable || result.resource != nullptr) {
      values_[op.outputs[i]] = result;
      continue;
    }
    RegionBuilder(*this, origin)
        .Copy(result.tensor, Find(op.outputs[i]).tensor);
  }
}

std::vector<Value> ModelImporter::Lower(uint32_t number,
                                        const std::vector<Value>& inputs) {
  const llvm::SaveAndRestore<size_t> depth(depth_, depth_ + 1);
  const SubgraphInfo& subgraph = model_.subgraphs[number];
  const auto charge = [&](size_t work) {
    work_ += static_cast<int64_t>(work);
    if (work_ <= kMaxLoweringWork && depth_ <= kMaxCallDepth) return;
    throw Unlowerable("its loops and calls expand to too many steps");
  };
  charge(1 + inputs.size() + subgraph.outputs.size());
  const auto misfit = [&] {
    return Unlowerable(Format(
        "the inputs of subgraph '{0}' do not fit its call", subgraph.name));
  };
  if (inputs.size() != subgraph.inputs.size()) throw misfit();
  for (size_t i = 0; i < inputs.size(); ++i) {
    const TensorInfo& info = model_.tensors[subgraph.inputs[i]];
    Value input = inputs[i];
    if (input.resource == nullptr) {
      const OptionalTensor view = Reshape(input.tensor, info.shape);
      if (!view || view->dtype != info.dtype || info.home != Home::kHead) {
        throw misfit();
      }
      input.tensor = *view;
    }
    values_[subgraph.inputs[i]] = std::move(input);
  }
  for (const OperatorInfo& op : subgraph.operators) {
    LowerOperator(op, subgraph);
    charge(0);
  }
  std::vector<Value> outputs;
  for (const TensorIndex index : subgraph.outputs) {
    outputs.push_back(Find(index));
  }
  return outputs;
}

llvm::Expected<std::variant<Graph, std::string>> LowerModel(
    std::span<const std::byte> file) {
  MEMPLAN_ASSIGN_OR_RETURN(const Model model, ParseModel(file));
  return CatchRefusal([&]() -> std::variant<Graph, std::string> {
    try {
      return LowerMain(model);
    } catch (const Unlowerable& cause) {
      return std::string(cause.what());
    } catch (const Unsupported&) {
      return std::string("a variable is written in another shape than its own");
    }
  });
}

}  // namespace memplan::tflite
