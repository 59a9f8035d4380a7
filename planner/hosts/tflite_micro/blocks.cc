#include "planner/hosts/tflite_micro/blocks.h"

#include <algorithm>
#include <set>
#include <utility>

#include "planner/hosts/tflite_micro/kernels.h"
#include "planner/import/tflite/model_generated.h"
#include "planner/placement/problem.h"
#include "schema/support/error.h"

namespace memplan::tflite {
namespace {

// The host's planner is quadratic in them, and so is our copy.
constexpr int64_t kMaxRequests = int64_t{1} << 16;

// By tensor: the input whose bytes it takes over.
using Donors = std::vector<std::optional<TensorIndex>>;
using PairFilter = llvm::function_ref<bool(TensorIndex, TensorIndex)>;

const OperatorInfo* FindOperator(const Model& model,
                                 bool (*wanted)(const OperatorInfo&)) {
  for (const SubgraphInfo& subgraph : model.subgraphs) {
    const auto found = std::ranges::find_if(subgraph.operators, wanted);
    if (found != subgraph.operators.end()) return &*found;
  }
  return nullptr;
}

std::optional<std::string> UnknownScratch(const Model& model) {
  if (const OperatorInfo* op = FindOperator(
          model, [](const OperatorInfo& o) { return !KnowsScratch(o); })) {
    return Format("the custom operator '{0}'", op->name);
  }
  for (const wire::Metadata* entry : model.metadata) {
    if (flatbuffers::GetStringView(entry->name()) == "COMPRESSION_METADATA") {
      return "decompressing weights";
    }
  }
  return std::nullopt;
}

// Gives each result without a donor the first input that `wanted` accepts, that
// its kernel may overwrite and that nothing needs later. Positions are within
// the subgraph, since each visit starts it afresh.
void AddDonors(const Analysis& analysis, const SubgraphInfo& subgraph,
               PairFilter wanted, Donors& donors) {
  const size_t count = subgraph.end - subgraph.begin;
  const int64_t end = std::ssize(subgraph.operators);
  std::vector<int64_t> first(count, end);
  std::vector<int64_t> last(count, -1);
  const auto mention = [&](TensorIndex tensor, int64_t position) {
    const size_t local = tensor - subgraph.begin;
    first[local] = std::min(first[local], position);
    last[local] = std::max(last[local], position);
  };
  for (const TensorIndex input : subgraph.inputs) mention(input, -1);
  for (const TensorIndex output : subgraph.outputs) mention(output, end);
  for (int64_t i = 0; i < end; ++i) {
    for (const auto& input : subgraph.operators[i].inputs) {
      if (input) mention(*input, i);
    }
    for (const TensorIndex output : subgraph.operators[i].outputs) {
      mention(output, i);
    }
  }
  const auto planned = [&](TensorIndex tensor) {
    return analysis.model.tensors[tensor].home == Home::kHead &&
           analysis.tensors[tensor].bytes > 0 &&
           analysis.tensors[tensor].life.begin > 0;
  };
  for (int64_t i = 0; i < end; ++i) {
    const OperatorInfo& op = subgraph.operators[i];
    for (size_t k = 0; k < op.inputs.size(); ++k) {
      if (!MayOverwrite(analysis.model, op, k)) continue;
      const TensorIndex x = *op.inputs[k];
      const TensorIndex y = op.outputs[0];
      if (!donors[y] && planned(x) && planned(y) &&
          first[x - subgraph.begin] < i && last[x - subgraph.begin] == i &&
          first[y - subgraph.begin] == i && wanted(x, y)) {
        donors[y] = x;
      }
    }
  }
}

Donors WithDonors(const Analysis& analysis, Donors donors, PairFilter wanted) {
  for (const SubgraphInfo& subgraph : analysis.model.subgraphs) {
    AddDonors(analysis, subgraph, wanted, donors);
  }
  return donors;
}

void Absorb(Block& block, TensorIndex tensor, Lifetime life) {
  block.tensors.push_back(tensor);
  block.place.life = {std::min(block.place.life.begin, life.begin),
                      std::max(block.place.life.end, life.end)};
}

// `placed` lists the tensors, and then any scratch to reserve room for.
std::vector<Block> Chain(const Donors& donors,
                         const std::vector<Request>& placed) {
  Donors heirs(donors.size());
  for (TensorIndex i = 0; i < donors.size(); ++i) {
    if (donors[i]) heirs[*donors[i]] = i;
  }
  std::vector<Block> blocks;
  for (TensorIndex i = 0; i < placed.size(); ++i) {
    const bool scratch = i >= donors.size();
    if (placed[i].bytes == 0 || (!scratch && donors[i])) continue;
    // The host would not find separate gaps in the order that we meant.
    if (scratch && i > donors.size() &&
        placed[i].life.begin == placed[i - 1].life.begin) {
      blocks.back().place.bytes += placed[i].bytes;
      continue;
    }
    Block& block = blocks.emplace_back(Block{.place = placed[i]});
    if (scratch) continue;
    for (std::optional<TensorIndex> next = i; next; next = heirs[*next]) {
      Absorb(block, *next, placed[*next].life);
    }
  }
  return blocks;
}

int64_t PeakOf(const std::vector<Request>& requests) {
  Problem problem;
  for (const Request& request : requests) {
    problem.buffers.push_back(
        {.live = request.life, .size_bytes = request.bytes});
  }
  return LivePeak(problem);
}

// Scratch goes wherever our offsets leave a gap, and at worst above them all.
// Where that could cost more than a better placement gains, it is planned too.
// The file's offsets have no say in that, or a second plan would differ.
HeadLayout Arrange(const Analysis& analysis, const Donors& donors,
                   bool may_reserve) {
  const Head bare = PlaceLikeHost(analysis.tensors);
  HeadLayout layout{Chain(donors, bare.placed), bare.bytes};
  if (!may_reserve || analysis.scratch.empty()) return layout;
  std::vector<Request> places;
  for (const Block& block : layout.blocks) places.push_back(block.place);
  const int64_t best = PeakOf(places);
  std::vector<Request> online = analysis.tensors;
  for (Request& request : online) request.offset = kOnline;
  if (best >= PlaceLikeHost(online).bytes ||
      best + PeakOf(analysis.scratch) <=
          PlaceLikeHost(online, analysis.scratch).bytes) {
    return layout;
  }
  const Head real = PlaceLikeHost(analysis.tensors, analysis.scratch);
  return {.blocks = Chain(donors, real.placed),
          .host_bytes = real.bytes,
          .notes = {"the arena and the host's figure include the reference "
                    "kernels' scratch, which could otherwise undo the gain"}};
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

// The host lends a variable's bytes to scratch outside the variable's uses.
void CheckScratchSparesVariables(const Analysis& analysis, HeadLayout& layout) {
  const std::vector<TensorInfo>& tensors = analysis.model.tensors;
  const Head head = PlaceLikeHost(analysis.tensors, analysis.scratch);
  for (size_t i = 0; i < tensors.size(); ++i) {
    const Request& variable = head.placed[i];
    if (tensors[i].home != Home::kVariable || variable.bytes == 0) continue;
    for (size_t k = tensors.size(); k < head.placed.size(); ++k) {
      if (!ShareBytes(variable, head.placed[k])) continue;
      layout.findings.push_back(Format(
          "the host would put a kernel's scratch on the variable '{0}', which "
          "must keep its value between calls",
          tensors[i].name));
      return;
    }
  }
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
  result.scratch = ScratchRequests(model, result.timeline, fb::Target::kAmd64);
  result.unknown_scratch = UnknownScratch(model);
  const int64_t requests =
      std::ssize(result.scratch) +
      std::ranges::count_if(result.tensors,
                            [](const Request& r) { return r.bytes > 0; });
  if (requests > kMaxRequests) {
    return BadInput("the arena would hold {0} buffers; the limit is {1}",
                    requests, kMaxRequests);
  }
  return result;
}

HeadLayout FormBlocks(const Analysis& analysis, Sharing sharing) {
  const bool vela = FindOperator(analysis.model, IsEthosU) != nullptr;
  const std::optional<std::string> untouchable = Untouchable(analysis, vela);
  const std::vector<int32_t>& offsets = analysis.plan.offsets;
  // Whoever wrote the file's plan has already opted into these.
  const Donors in_file = WithDonors(
      analysis, Donors(offsets.size()), [&](TensorIndex x, TensorIndex y) {
        return offsets[x] != kOnline && offsets[x] == offsets[y];
      });

  const bool replans = sharing != Sharing::kAsInFile && !untouchable;
  Donors donors = in_file;
  if (replans && sharing == Sharing::kInPlace) {
    const std::vector<bool> online = EntriesOfVariables(analysis.model);
    donors = WithDonors(analysis, in_file, [&](TensorIndex x, TensorIndex y) {
      return !online[x] && !online[y];
    });
  }
  HeadLayout layout = Arrange(analysis, donors, replans);
  layout.untouchable = untouchable;
  if (untouchable) CheckScratchSparesVariables(analysis, layout);
  if (vela) JoinForVela(analysis, layout);

  const auto overlaid = std::ranges::count_if(
      in_file, [](const auto& donor) { return donor.has_value(); });
  if (overlaid > 0) {
    layout.notes.push_back(Format(
        "the file's plan runs {0} of its operators in place, which the "
        "reference kernels allow; check any vendor's kernels that you link",
        overlaid));
  }
  if (analysis.unknown_scratch && replans) {
    layout.notes.push_back(
        Format("the scratch for {0} is unknown; measure the head on the host",
               *analysis.unknown_scratch));
  }
  return layout;
}

}  // namespace memplan::tflite
