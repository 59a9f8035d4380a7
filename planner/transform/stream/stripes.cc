// Chooses the chains of convolutions whose images would leave the second-level
// cache, and how thick their stripes are.
#include <algorithm>

#include "llvm/ADT/STLExtras.h"
#include "planner/analysis/footprint.h"
#include "planner/analysis/ordering.h"
#include "planner/transform/stream/stream.h"
#include "planner/transform/stream/writer.h"
#include "schema/limits.h"

namespace memplan::stream {
namespace {

constexpr size_t kRowAxis = 2;
constexpr size_t kLongestChain = 6;
// Bounds the work for an image of any height.
constexpr int64_t kMaxStripes = 512;

int64_t BytesOf(const Tensor& x) {
  return ElementCount(x.shape) * ElementBytes(x.dtype);
}

struct Striping {
  int64_t samples = 1;
  // Of the last result.
  int64_t rows = 1;
};

// Whole samples if they fit, and else the fewest even stripes of one that do.
std::optional<Striping> ChooseStriping(llvm::ArrayRef<Node> chain,
                                       const StripeSizes& sizes) {
  const Dims& y = chain.back().tensor(ConvOp::kY).shape;
  int64_t sample_bytes = 0;
  int64_t weight_bytes = 0;
  for (const Node& conv : chain) {
    weight_bytes += BytesOf(conv.tensor(ConvOp::kWeight));
    if (&conv != &chain.back()) {
      sample_bytes += BytesOf(conv.tensor(ConvOp::kY)) / y[0];
    }
  }
  // Every stripe reads all the weights. Other convolutions than grouped ones
  // do too much arithmetic to wait for memory.
  if (weight_bytes > sizes.buffer_bytes ||
      llvm::none_of(chain,
                    [](const Node& x) { return x.attributes.groups > 1; })) {
    return std::nullopt;
  }
  const int64_t height = y[kRowAxis];
  int64_t samples =
      std::clamp<int64_t>(sizes.buffer_bytes / sample_bytes, 1, y[0]);
  while (y[0] % samples != 0) --samples;
  const int64_t row_pixels = ElementCount(y) / y[0] / y[1] / height;
  const int64_t stripes = std::clamp<int64_t>(
      std::min(DivideUp(sample_bytes, sizes.buffer_bytes),
               height / DivideUp(sizes.least_pixels, row_pixels)),
      1, kMaxStripes);
  if (stripes == 1 && samples == y[0]) return std::nullopt;
  return Striping{samples, DivideUp(height, stripes)};
}

// The chain for so many samples, from the index's place on. The images within
// it get storages of that size, which `inner` lists.
std::vector<Node> ForSamples(llvm::ArrayRef<Node> chain, int64_t samples,
                             std::optional<VariableId> index, Graph& graph,
                             std::vector<StorageId>& inner) {
  std::vector<Node> nodes = chain.vec();
  const int64_t batch = chain.front().tensor(ConvOp::kX).shape[0];
  for (Node& conv : nodes) {
    for (size_t i = 0; i < conv.operands.size(); ++i) {
      Tensor& x = conv.operands[i].tensor;
      if (i != ConvOp::kWeight && x.rank() > kRowAxis)
        x = NeededTile(x, 0, {batch, 0, samples, index});
    }
  }
  for (size_t i = 0; i + 1 < nodes.size(); ++i) {
    Tensor& y = nodes[i].operands[ConvOp::kY].tensor;
    Dims shape = y.shape;
    std::rotate(&shape[1], &shape[2], shape.end());
    const Tensor pixels =
        AddRelatedTensor(graph, y.storage, "", y.dtype, shape);
    y = {pixels.storage, y.dtype, y.shape, pixels.strides};
    std::rotate(&y.strides[1], &y.strides.back(), y.strides.end());
    nodes[i + 1].operands[ConvOp::kX].tensor = y;
    inner.push_back(y.storage);
  }
  return nodes;
}

// False if its buffers would not fit in `room_bytes`.
bool WriteStripes(llvm::ArrayRef<Node> chain, Striping striping,
                  int64_t room_bytes, int64_t alignment, Graph& graph,
                  LoopRoller& loops, std::vector<Node>& out) {
  const int64_t rounds =
      chain.front().tensor(ConvOp::kX).shape[0] / striping.samples;
  const auto index = rounds > 1 ? loops.IndexOver(0, rounds) : std::nullopt;
  if (rounds > 1 && !index) return false;
  std::vector<StorageId> inner;
  const std::vector<Node> nodes =
      ForSamples(chain, striping.samples, index, graph, inner);
  const Rows rows(graph, nodes);
  const Pipeline pipeline(rows, {0, static_cast<uint32_t>(nodes.size()), inner,
                                 striping.rows, /*all_alike=*/false});
  if (pipeline.PeakBytes(alignment) >= room_bytes) return false;
  if (index) out.push_back(LoopBegin(*index, chain.back()));
  WritePipeline(rows, pipeline, graph, loops, out);
  if (index) out.push_back(LoopEnd(chain.back()));
  return true;
}

bool CanBeStriped(const Node& node) {
  return (node.op == Op::kConv || node.op == Op::kIntegerConv) &&
         !node.attributes.transposed && !HasEmptyOperand(node);
}

// Whether `next` alone reads the chain's large result, and writes nothing that
// the chain reads.
bool Continues(const Graph& graph, const UseLists& uses,
               llvm::ArrayRef<Node> chain, const Node& next,
               const StripeSizes& sizes) {
  const Tensor& y = chain.back().tensor(ConvOp::kY);
  if (!CanBeStriped(next) || next.stream != chain.back().stream ||
      !SameElements(y, next.tensor(ConvOp::kX)) || !CoversStorage(graph, y) ||
      !uses.IsPrivate(y.storage) || uses.of(y.storage).size() != 2 ||
      BytesOf(y) < sizes.least_image_bytes) {
    return false;
  }
  const StorageId result = next.tensor(ConvOp::kY).storage;
  return !uses.MayAlias(result) && llvm::none_of(chain, [&](const Node& conv) {
    return llvm::any_of(conv.operands, [&](const Operand& x) {
      return x.present() && x.tensor.storage == result;
    });
  });
}

void StripeEntry(Graph& graph, EntryPoint& entry, int64_t alignment,
                 const StripeSizes& sizes, LoopRoller& loops,
                 std::vector<OriginId>& sites) {
  if (llvm::none_of(entry.nodes, CanBeStriped)) return;
  const UseLists uses(graph, entry);
  const std::vector<Nesting> nesting = FindNesting(entry.nodes);
  const std::vector<int64_t> live = LiveBytes(graph, entry, alignment);
  const int64_t peak = std::ranges::max(live);
  const llvm::ArrayRef<Node> all = entry.nodes;
  std::vector<Node> nodes;
  for (size_t i = 0; i < all.size();) {
    llvm::ArrayRef<Node> chain = all.slice(i, 1);
    while (CanBeStriped(all[i]) && nesting[i].depth == 0 &&
           chain.size() < kLongestChain && i + chain.size() < all.size() &&
           Continues(graph, uses, chain, all[i + chain.size()], sizes)) {
      chain = all.slice(i, chain.size() + 1);
    }
    const std::optional<Striping> striping =
        chain.size() > 1 ? ChooseStriping(chain, sizes) : std::nullopt;
    const auto result_bytes = [&](const Node& conv) {
      return graph.storage(conv.tensor(ConvOp::kY).storage).size_bytes();
    };
    // The chain's input and its result are now live together.
    if (striping && WriteStripes(chain, *striping,
                                 peak - live[i] + result_bytes(chain.front()) -
                                     result_bytes(chain.back()),
                                 alignment, graph, loops, nodes)) {
      sites.push_back(chain.back().origin);
      i += chain.size();
    } else {
      nodes.push_back(all[i++]);
    }
  }
  entry.nodes = std::move(nodes);
}

}  // namespace
}  // namespace memplan::stream

namespace memplan {

Rewritten Stripe(Graph graph, int64_t alignment, const StripeSizes& sizes) {
  std::vector<OriginId> sites;
  stream::LoopRoller loops(graph);
  for (EntryPoint& entry : graph.entry_points) {
    stream::StripeEntry(graph, entry, alignment, sizes, loops, sites);
  }
  return {std::move(graph), std::move(sites)};
}

}  // namespace memplan
