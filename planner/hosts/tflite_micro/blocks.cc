#include "planner/hosts/tflite_micro/blocks.h"

#include <algorithm>
#include <set>
#include <utility>

#include "planner/hosts/tflite_micro/kernels.h"
#include "schema/support/error.h"

namespace memplan::tflite {
namespace {

void Absorb(Block& block, TensorIndex tensor, Lifetime life) {
  block.tensors.push_back(tensor);
  block.place.life = {std::min(block.place.life.begin, life.begin),
                      std::max(block.place.life.end, life.end)};
}

bool ShareBytes(const Request& a, const Request& b) {
  return a.offset < b.offset + b.bytes && b.offset < a.offset + a.bytes;
}

// Vela lays its scratch tensors over the whole arena, and may lay an NPU
// operator's results over the inputs that it has finished with.
std::optional<std::string> VelaFault(const Analysis& analysis,
                                     std::vector<Block> blocks) {
  const Model& model = analysis.model;
  std::set<TensorIndex> scratch;
  std::vector<bool> on_npu;
  for (const Tick& tick : analysis.timeline.ticks) {
    const OperatorInfo* op =
        tick.op ? &model.subgraphs[tick.subgraph].operators[*tick.op] : nullptr;
    on_npu.push_back(op != nullptr && IsEthosU(*op));
    if (!on_npu.back()) continue;
    // They follow the command stream and the weights.
    for (const size_t k : {2, 3}) {
      if (model.Input(*op, k) != nullptr) scratch.insert(*op->inputs[k]);
    }
  }
  std::erase_if(blocks, [&](const Block& block) {
    return scratch.contains(block.tensors[0]) || block.place.life.end == 1;
  });
  for (size_t i = 0; i < blocks.size(); ++i) {
    for (size_t k = 0; k < i; ++k) {
      const Request& a = blocks[k].place;
      const Request& b = blocks[i].place;
      const int64_t begin = std::max(a.life.begin, b.life.begin);
      const int64_t shared = std::min(a.life.end, b.life.end) - begin;
      if (shared > (on_npu[begin] ? 1 : 0) && ShareBytes(a, b)) {
        return Format("'{0}' at {1} and '{2}' at {3} overlap while both live",
                      model.tensors[blocks[k].tensors[0]].name, a.offset,
                      model.tensors[blocks[i].tensors[0]].name, b.offset);
      }
    }
  }
  return std::nullopt;
}

void JoinForVela(const Analysis& analysis, HeadLayout& layout) {
  if (auto fault = VelaFault(analysis, layout.blocks)) {
    layout.findings.push_back(std::move(*fault));
  }
  layout.vela = true;
  layout.notes.emplace_back(
      "Vela overlaps the NPU's tensors on purpose, so its arena counts as one "
      "buffer");
  if (layout.blocks.empty()) return;
  Block whole{.place = {layout.host_bytes, layout.blocks[0].place.life, 0}};
  for (const Block& block : layout.blocks) {
    for (const TensorIndex tensor : block.tensors) {
      Absorb(whole, tensor, block.place.life);
    }
  }
  layout.blocks = {std::move(whole)};
}

bool HasEthosU(const Model& model) {
  return std::ranges::any_of(model.subgraphs, [](const SubgraphInfo& subgraph) {
    return std::ranges::any_of(subgraph.operators, IsEthosU);
  });
}

std::optional<std::string> Untouchable(const Analysis& analysis, bool vela) {
  const Model& model = analysis.model;
  if (vela) return "Vela compiled its offsets into the Ethos-U command stream";
  if (model.unwalked_caller) {
    return Format("TFLite Micro does not plan the subgraphs of this {0}",
                  *model.unwalked_caller);
  }
  for (size_t i = 0; i < model.tensors.size(); ++i) {
    if (model.tensors[i].home == Home::kVariable &&
        analysis.tensors[i].bytes > 0) {
      return Format(
          "it has the variable '{0}' in the head, where moving other tensors "
          "could send scratch over it",
          model.tensors[i].name);
    }
  }
  return std::nullopt;
}

}  // namespace

llvm::Expected<Analysis> Analyse(std::span<const std::byte> file) {
  Analysis result;
  MEMPLAN_ASSIGN_OR_RETURN(result.model, ParseModel(file));
  const Model& model = result.model;
  MEMPLAN_ASSIGN_OR_RETURN(result.timeline, WalkModel(model));
  result.plan = ReadOfflinePlan(model);
  result.tensors = TensorRequests(model, result.timeline, result.plan.offsets);
  result.handovers = FindHandovers(model, result.timeline);
  return result;
}

std::vector<Block> ChainBlocks(const Analysis& analysis, Sharing sharing,
                               std::span<const Request> places) {
  const std::vector<int32_t>& offsets = analysis.plan.offsets;
  const std::vector<bool> online = EntriesOfVariables(analysis.model);
  // By tensor: the result that takes over its bytes.
  std::vector<std::optional<TensorIndex>> heirs(offsets.size());
  std::vector<bool> inherits(offsets.size());
  for (const bool in_file : {true, false}) {
    for (const auto& [x, y, lead_bytes] : analysis.handovers) {
      const bool wanted =
          in_file ? offsets[x] != kOnline && offsets[x] == offsets[y]
                  : sharing == Sharing::kInPlace && !online[x] && !online[y];
      if (!wanted || lead_bytes || inherits[y]) continue;
      heirs[x] = y;
      inherits[y] = true;
    }
  }
  std::vector<Block> blocks;
  for (TensorIndex i = 0; i < offsets.size(); ++i) {
    if (places[i].bytes == 0 || inherits[i]) continue;
    Block& block = blocks.emplace_back(Block{.place = places[i]});
    for (std::optional<TensorIndex> next = i; next; next = heirs[*next]) {
      Absorb(block, *next, places[*next].life);
    }
  }
  return blocks;
}

const TensorInfo* VariableUnderScratch(const Model& model, const Head& head) {
  const std::vector<TensorInfo>& tensors = model.tensors;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const Request& variable = head.placed[i];
    if (tensors[i].home != Home::kVariable || variable.bytes == 0) continue;
    for (size_t k = tensors.size(); k < head.placed.size(); ++k) {
      if (ShareBytes(variable, head.placed[k])) return &tensors[i];
    }
  }
  return nullptr;
}

llvm::Expected<HeadLayout> FormBlocks(const Analysis& analysis,
                                      Sharing sharing) {
  const Model& model = analysis.model;
  const std::vector<Request> scratch =
      ScratchRequests(model, analysis.timeline, fb::Target::kAmd64);
  MEMPLAN_RETURN_IF_ERROR(CheckRequestCount(analysis.tensors, scratch));
  const Head head = PlaceLikeHost(analysis.tensors, scratch);
  const bool vela = HasEthosU(model);
  HeadLayout layout{.host_bytes = head.bytes,
                    .untouchable = Untouchable(analysis, vela)};
  layout.blocks = ChainBlocks(
      analysis, layout.untouchable ? Sharing::kAsInFile : sharing, head.placed);
  if (sharing == Sharing::kAsInFile && !vela) {
    layout.overlaps =
        OverlapsIn(model, analysis.handovers, analysis.plan.offsets);
  }
  if (const TensorInfo* variable = VariableUnderScratch(model, head)) {
    layout.findings.push_back(Format(
        "the host would put a kernel's scratch on the variable '{0}', which "
        "must keep its value between calls",
        variable->name));
  }
  if (vela) JoinForVela(analysis, layout);

  size_t in_place = 0;
  for (const Block& block :
       ChainBlocks(analysis, Sharing::kAsInFile, head.placed)) {
    in_place += block.tensors.size() - 1;
  }
  if (in_place > 0) {
    layout.notes.push_back(
        Format("the file's plan runs {0} of its operators in place, which the "
               "reference kernels and CMSIS-NN allow; check any other vendor's "
               "kernels that you link",
               in_place));
  }
  if (!layout.overlaps.empty()) {
    layout.notes.push_back(Format(
        "the file's plan lets {0} of its convolutions and pools overlap their "
        "inputs, which only the reference kernels allow",
        layout.overlaps.size()));
  }
  return layout;
}

}  // namespace memplan::tflite
