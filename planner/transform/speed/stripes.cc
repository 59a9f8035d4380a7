// Runs a chain of convolutions a few rows at a time, so that the images between
// them stay in the second-level cache. Each such image becomes a buffer of a
// few rows. Those that two stripes need are moved up, not computed again:
//
//   stripe 0   0 1 2 3 4
//   stripe 1   3 4 5 6 7 8
#include <algorithm>
#include <map>

#include "llvm/ADT/STLExtras.h"
#include "planner/analysis/footprint.h"
#include "planner/analysis/ordering.h"
#include "planner/ops/window.h"
#include "planner/transform/speed/handoffs.h"
#include "planner/transform/speed/speed.h"
#include "schema/limits.h"

namespace memplan::speed {
namespace {

constexpr size_t kRowAxis = 2;
constexpr size_t kLongestChain = 6;
// Bounds the work for an image of any height.
constexpr int64_t kMaxStripes = 512;

using Nodes = std::vector<Node>;

int64_t BytesOf(const Tensor& x) {
  return ElementCount(x.shape) * ElementBytes(x.dtype);
}

// The same nodes, but for their views' offsets.
bool DifferOnlyInOffsets(const Nodes& a, const Nodes& b) {
  const auto alike = [](const Operand& x, const Operand& y) {
    return x.tensor.storage == y.tensor.storage &&
           x.tensor.shape == y.tensor.shape;
  };
  return std::ranges::equal(a, b, [&](const Node& x, const Node& y) {
    return x.op == y.op &&
           x.attributes.pads_before == y.attributes.pads_before &&
           x.attributes.pads_after == y.attributes.pads_after &&
           std::ranges::equal(x.operands, y.operands, alike);
  });
}

// How far each view moves from one stripe to the next, if that is all.
std::optional<Dims> ShiftsBetween(const Nodes& a, const Nodes& b) {
  if (!DifferOnlyInOffsets(a, b)) return std::nullopt;
  Dims shifts;
  for (size_t i = 0; i < a.size(); ++i) {
    for (size_t k = 0; k < a[i].operands.size(); ++k) {
      shifts.push_back(b[i].tensor(k).offset - a[i].tensor(k).offset);
      // Views that move apart could not be shown not to overlap.
      if (a[i].op == Op::kCopy && shifts.back() != 0) return std::nullopt;
    }
  }
  return shifts;
}

// Writes loops. Those of one name never nest, so they can share an index.
class LoopMaker {
 public:
  explicit LoopMaker(Graph& graph) : graph_(graph) {}

  // Appends the rounds, with a loop for each run that moves evenly.
  void Roll(const char* name, const std::vector<Nodes>& rounds, Nodes& out) {
    for (size_t begin = 0, end = 1; begin < rounds.size(); begin = end++) {
      const std::optional<Dims> shifts =
          end < rounds.size() ? ShiftsBetween(rounds[begin], rounds[end])
                              : std::nullopt;
      while (shifts && end < rounds.size() &&
             ShiftsBetween(rounds[end - 1], rounds[end]) == shifts) {
        ++end;
      }
      const auto count = static_cast<int64_t>(end - begin);
      if (count == 1) {
        llvm::append_range(out, rounds[begin]);
        continue;
      }
      const VariableId index = IndexOver(name, count);
      Nodes body = rounds[begin];
      const int64_t* shift = shifts->begin();
      for (Node& node : body) {
        for (Operand& operand : node.operands) {
          if (*shift != 0) operand.tensor.terms.push_back({index, *shift});
          ++shift;
        }
      }
      Enclose(index, body, out);
    }
  }

  VariableId IndexOver(const char* name, int64_t count) {
    const auto [place, added] = indices_.try_emplace({name, count});
    if (added) {
      place->second =
          graph_.AddVariable({name, VariableKind::kLoopIndex, count});
    }
    return place->second;
  }

  static void Enclose(VariableId index, const Nodes& body, Nodes& out) {
    const Node& like = body.back();
    out.push_back(
        {Op::kLoop, {.variable = Index(index)}, {}, like.origin, like.stream});
    llvm::append_range(out, body);
    out.push_back({Op::kEnd, {}, {}, like.origin, like.stream});
  }

 private:
  Graph& graph_;
  std::map<std::pair<std::string, int64_t>, VariableId> indices_;
};

// How one chain is cut.
class Striping {
 public:
  Striping(llvm::ArrayRef<Node> chain, int64_t samples, int64_t rows)
      : chain_(chain), samples_(samples), heights_(chain.size() - 1) {
    const int64_t height = ResultOf(chain.size() - 1).shape[kRowAxis];
    std::vector<RowRange> held(chain.size());
    for (int64_t begin = 0; begin < height && works_; begin += rows) {
      AddStripe({begin, std::min(begin + rows, height)}, held);
    }
  }

  bool works() const { return works_; }

  int64_t buffer_bytes() const {
    int64_t bytes = 0;
    for (size_t i = 0; i < heights_.size(); ++i) bytes += BytesOf(Buffer(i));
    return bytes;
  }

  void Write(Graph& graph, LoopMaker& loops, Nodes& out) const {
    const int64_t rounds = ResultOf(0).shape[0] / samples_;
    std::optional<VariableId> index;
    if (rounds > 1) index = loops.IndexOver("sample", rounds);
    std::vector<Tensor> buffers;
    for (size_t i = 0; i < heights_.size(); ++i) {
      Tensor& x = buffers.emplace_back(Buffer(i));
      x.storage = AddRelatedTensor(graph, x.storage, ".stripe", x.dtype,
                                   {ElementCount(x.shape)})
                      .storage;
    }
    std::vector<Nodes> stripes;
    for (const std::vector<Part>& parts : stripes_) {
      stripes.push_back(NodesOf(parts, buffers, index));
    }
    if (!index) return loops.Roll("stripe", stripes, out);
    Nodes body;
    loops.Roll("stripe", stripes, body);
    LoopMaker::Enclose(*index, body, out);
  }

 private:
  // One convolution's share of a stripe, in rows of its result.
  struct Part {
    RowRange made;
    // What its buffer holds before and after. The rows of both are moved up.
    RowRange before;
    RowRange after;

    int64_t kept() const { return made.begin - after.begin; }
  };

  const Tensor& ResultOf(size_t i) const {
    return chain_[i].tensor(ConvOp::kY);
  }

  // Channels-last, and still in the whole image's storage.
  Tensor Buffer(size_t i) const {
    Tensor x = ResultOf(i);
    x.shape[0] = samples_;
    x.shape[kRowAxis] = heights_[i];
    x.strides[1] = 1;
    int64_t stride = x.shape[1];
    for (size_t axis = x.rank(); axis-- > kRowAxis;) {
      x.strides[axis] = std::exchange(stride, stride * x.shape[axis]);
    }
    x.strides[0] = stride;
    x.offset = 0;
    return x;
  }

  void AddStripe(RowRange wanted, std::vector<RowRange>& held) {
    std::vector<Part>& parts = stripes_.emplace_back(chain_.size());
    for (size_t i = chain_.size(); i-- > 0;) {
      const Part part = parts[i] = {
          {std::max(wanted.begin, held[i].end), wanted.end}, held[i], wanted};
      held[i] = wanted;
      if (i < heights_.size()) {
        heights_[i] = std::max(heights_[i], wanted.count());
      }
      // A copy may not overlap itself.
      const int64_t shift = wanted.begin - part.before.begin;
      works_ &= shift == 0 || shift >= part.kept();
      if (part.made.count() == 0) return;
      wanted = InputRowsOf(chain_[i], kRowAxis, part.made).rows;
      works_ &= wanted.count() > 0;
    }
  }

  Nodes NodesOf(const std::vector<Part>& parts,
                const std::vector<Tensor>& buffers,
                std::optional<VariableId> index) const {
    const auto of_whole = [&](const Tensor& x, RowRange rows) {
      Tensor part =
          Slice(Slice(x, 0, 0, samples_), kRowAxis, rows.begin, rows.count());
      if (index) part.terms.push_back({*index, samples_ * x.strides[0]});
      return part;
    };
    Nodes nodes;
    for (size_t i = 0; i < chain_.size(); ++i) {
      const auto [made, before, after] = parts[i];
      const int64_t kept = parts[i].kept();
      Node conv = chain_[i];
      if (kept > 0 && after.begin > before.begin) {
        const int64_t from = after.begin - before.begin;
        nodes.push_back({Op::kCopy,
                         {},
                         {Read(Slice(buffers[i], kRowAxis, from, kept)),
                          memplan::Write(Slice(buffers[i], kRowAxis, 0, kept))},
                         conv.origin,
                         conv.stream});
      }
      if (made.count() == 0) continue;
      const NeededRows needed = InputRowsOf(conv, kRowAxis, made);
      conv.attributes.pads_before[0] = needed.pad_before;
      conv.attributes.pads_after[0] = needed.pad_after;
      Tensor& x = conv.operands[ConvOp::kX].tensor;
      x = i == 0 ? of_whole(x, needed.rows)
                 : Slice(buffers[i - 1], kRowAxis, 0, needed.rows.count());
      // The result, and any addend.
      for (Operand& y : llvm::drop_begin(conv.operands, ConvOp::kY)) {
        y.tensor = i < buffers.size() && Writes(y.access)
                       ? Slice(buffers[i], kRowAxis, kept, made.count())
                       : of_whole(y.tensor, made);
      }
      nodes.push_back(std::move(conv));
    }
    return nodes;
  }

  llvm::ArrayRef<Node> chain_;
  int64_t samples_;
  // By convolution but the last: the most rows that its buffer holds.
  Dims heights_;
  std::vector<std::vector<Part>> stripes_;
  bool works_ = true;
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
  for (int64_t rows = DivideUp(height, stripes);
       rows < height || (stripes == 1 && samples < y[0]); rows *= 2) {
    Striping striping(chain, samples, rows);
    if (striping.works()) return striping;
    if (rows >= height) break;
  }
  return std::nullopt;
}

bool CanBeStriped(const Node& node) {
  return node.op == Op::kConv && !node.attributes.transposed &&
         !HasEmptyOperand(node);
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
                 const StripeSizes& sizes, LoopMaker& loops,
                 std::vector<OriginId>& sites) {
  if (llvm::none_of(entry.nodes, CanBeStriped)) return;
  const UseLists uses(graph, entry);
  const std::vector<Nesting> nesting = FindNesting(entry.nodes);
  const std::vector<int64_t> live = LiveBytes(graph, entry, alignment);
  const int64_t peak = std::ranges::max(live);
  const llvm::ArrayRef<Node> all = entry.nodes;
  Nodes nodes;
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
    // The chain's input and its result are now live together. A plan has only
    // so many variables, and a chain may add several.
    if (striping && graph.variables.size() < kMaxVariables / 2 &&
        live[i] - result_bytes(chain.front()) + result_bytes(chain.back()) +
                striping->buffer_bytes() <
            peak) {
      striping->Write(graph, loops, nodes);
      sites.push_back(chain.back().origin);
      i += chain.size();
    } else {
      nodes.push_back(all[i++]);
    }
  }
  entry.nodes = std::move(nodes);
}

}  // namespace
}  // namespace memplan::speed

namespace memplan {

Rewritten Stripe(Graph graph, int64_t alignment, const StripeSizes& sizes) {
  std::vector<OriginId> sites;
  speed::LoopMaker loops(graph);
  for (EntryPoint& entry : graph.entry_points) {
    speed::StripeEntry(graph, entry, alignment, sizes, loops, sites);
  }
  return {std::move(graph), std::move(sites)};
}

}  // namespace memplan
