#include "planner/transform/distribute/rings.h"

#include <array>
#include <optional>
#include <utility>

#include "planner/build/node_writer.h"

namespace memplan {
namespace {

// Attention's operands are [batch, heads, tokens, ...].
constexpr size_t kTokenAxis = 2;
// Past it, softplus(x) is x in f32.
constexpr double kSoftplusThreshold = 20;

// The first or second of a rank's chunks: `fixed`, or else a variable's value.
struct Chunk {
  int64_t fixed = 0;
  std::optional<VariableId> chosen;

  Tensor Of(const Tensor& x) const {
    const int64_t length = x.shape[kTokenAxis] / 2;
    Tensor half = Slice(x, kTokenAxis, fixed * length, length);
    if (chosen) half.terms.push_back({*chosen, length * x.strides[kTokenAxis]});
    return half;
  }
};

// Queries and keys that attend to each other in one call.
struct ChunkPair {
  Chunk queries;
  Chunk keys;
  // They are the same tokens. Then it is also the queries' first call.
  bool diagonal = false;
  // How many chunks the queries lie after the keys.
  int64_t distance = 0;
  llvm::SmallVector<Term, 2> distance_terms;
};

// The block of step i is that of member r - i + C * wrapped.
std::vector<ChunkPair> PairsOfStep(const Ring& ring, int64_t size,
                                   int64_t step) {
  ChunkPair always{.queries = {1},
                   .distance = 2 * size - 1 + step,
                   .distance_terms = {{ring.member, -2}}};
  if (step == 0) return {{{0}, {0}, true}, {{1}, {1}, true}, always};
  const VariableId wrapped = ring.wrapped[step - 1];
  always.distance_terms.push_back({wrapped, -size});
  const Chunk either{0, wrapped};
  return {always, {either, either, false, step, {{wrapped, size - 2 * step}}}};
}

Tensor TokensFirst(const Tensor& x) {
  Dims order = {2, 0, 1, 3};
  order.resize(x.rank());
  return Permute(x, order);
}

// Keys and values, or their gradients.
using KeyBlock = std::array<Tensor, 2>;

class RingWriter {
 public:
  RingWriter(NodeWriter& out, const Ring& ring, uint8_t stream,
             const Node& node)
      : out_(out),
        ring_(ring),
        size_(out.GroupSize(ring.communicator)),
        stream_(stream),
        node_(node),
        first_(node.op == Op::kAttention ? 0 : 1),
        window_(node.attributes.window[0]),
        q_(At(0)) {}

  void Expand() {
    out_.set_origin(node_.origin);
    if (window_ >= size_ * q_.shape[kTokenAxis]) window_ = 0;
    if (window_ > 0) WriteBand();
    if (size_ == 1) {
      std::vector<Operand> operands = node_.operands;
      operands[first_ + 3] = MaskFor({.diagonal = true}, q_);
      out_.Emit(node_.op, AttributesFor({.diagonal = true}),
                std::move(operands));
    } else if (node_.op == Op::kAttention) {
      Forward();
    } else {
      Backward();
    }
  }

 private:
  // Counted from the queries.
  const Tensor& At(size_t index) const {
    return node_.operands[first_ + index].tensor;
  }

  // With the tokens outermost, as the model's own tensors are.
  Tensor Like(const Tensor& x, DType dtype, const char* suffix) {
    Dims order = {1, 2, 0, 3};
    order.resize(x.rank());
    return Permute(out_.New(suffix, dtype, TokensFirst(x).shape), order);
  }

  // A window's mask depends only on how far a key lies before its query, so it
  // is a view of one row. That row also has room for values of the variables
  // that no rank combines.
  void WriteBand() {
    const int64_t length = size_ * q_.shape[kTokenAxis];
    const Tensor band = out_.New(".window", DType::kBool, {3 * length + 1});
    out_.Fill(band, false);
    out_.Fill(Slice(band, 0, 2 * length + 1 - window_, window_), true);
    own_key_ = Select(band, 0, 2 * length);
  }

  Operand MaskFor(const ChunkPair& pair, const Tensor& q) const {
    if (window_ == 0) return {};
    const int64_t length = q.shape[kTokenAxis];
    Tensor mask = own_key_;
    mask.shape = {q.shape[0], q.shape[1], length, length};
    mask.strides = {0, 0, -1, 1};
    mask.offset -= pair.distance * length;
    for (const Term& term : pair.distance_terms) {
      mask.terms.push_back({term.variable, -term.stride * length});
    }
    return Read(mask);
  }

  Attributes AttributesFor(const ChunkPair& pair) const {
    return {.alpha = node_.attributes.alpha, .causal = pair.diagonal};
  }

  // Starts to pass the blocks on, and gives those that will arrive.
  std::vector<KeyBlock> Shift(const std::vector<KeyBlock>& blocks) {
    std::vector<KeyBlock> arriving = blocks;
    std::vector<NodeWriter::Message> sent;
    std::vector<NodeWriter::Message> received;
    out_.set_role(BufferRole::kCommunication);
    for (KeyBlock& block : arriving) {
      for (Tensor& x : block) {
        sent.push_back({TokensFirst(x), 1});
        x = Like(x, x.dtype,
                 &x == block.data() ? ".ring_keys" : ".ring_values");
        received.push_back({TokensFirst(x), -1});
      }
    }
    out_.set_role(BufferRole::kActivation);
    out_.Exchange(ring_.communicator, sent, received, stream_);
    return arriving;
  }

  // Each query has seen itself by now, so `total` is finite.
  void Merge(const Tensor& part, const Tensor& part_total, const Tensor& sum,
             const Tensor& total) {
    const Tensor share = Like(total, DType::kF32, ".share");
    const Pointwise excess = Pointwise(part_total) - total;
    Pointwise(Function::kSigmoid, {excess}).Store(out_, share);
    out_.Map(Function::kLerp, {sum, part, Unsqueeze(share, 3)}, sum);
    (total + Pointwise(Function::kSoftplus, {excess, 1, kSoftplusThreshold}))
        .Store(out_, total);
  }

  void Attend(const ChunkPair& pair, const KeyBlock& block, const Tensor& sums,
              const Tensor& totals) {
    const Tensor q = pair.queries.Of(q_);
    const Tensor sum = pair.queries.Of(sums);
    const Tensor total = pair.queries.Of(totals);
    // The fast kernels give their result in the type of the queries.
    const bool direct = pair.diagonal && sum.dtype == q.dtype;
    const Tensor part = direct ? sum : Like(sum, q.dtype, ".partial");
    const Tensor part_total =
        pair.diagonal ? total
                      : Like(total, DType::kF32, ".partial_log_sum_exp");
    out_.Emit(
        Op::kAttention, AttributesFor(pair),
        {Read(q), Read(pair.keys.Of(block[0])), Read(pair.keys.Of(block[1])),
         MaskFor(pair, q), Write(part), Write(part_total)});
    if (!pair.diagonal) {
      Merge(part, part_total, sum, total);
    } else if (!direct) {
      out_.Copy(part, sum);
    }
  }

  Tensor Accumulator(const Tensor& y) {
    return y.dtype == DType::kF32 ? y : Like(y, DType::kF32, ".sum");
  }

  void Forward() {
    const Tensor& y = At(4);
    const Tensor sums = Accumulator(y);
    const Tensor totals =
        node_.operands[5].present()
            ? At(5)
            : Like(Select(y, 3, int64_t{0}), DType::kF32, ".log_sum_exp");
    KeyBlock block = {At(1), At(2)};
    for (int64_t step = 0; step < size_; ++step) {
      const KeyBlock next = step + 1 < size_ ? Shift({block})[0] : block;
      for (const ChunkPair& pair : PairsOfStep(ring_, size_, step)) {
        Attend(pair, block, sums, totals);
      }
      block = next;
    }
    if (sums != y) out_.Copy(sums, y);
  }

  void AddTo(const Tensor& sum, const Tensor& x) {
    out_.Map(Function::kAdd, {sum, x}, sum);
  }

  // Adds one step's gradients to `dq` and `gradient`.
  void Differentiate(int64_t step, const KeyBlock& block, const Tensor& dq,
                     const KeyBlock& gradient) {
    for (const Tensor& x : gradient) out_.Fill(x, 0);
    for (const ChunkPair& pair : PairsOfStep(ring_, size_, step)) {
      const Chunk& rows = pair.queries;
      const std::array sums = {rows.Of(dq), pair.keys.Of(gradient[0]),
                               pair.keys.Of(gradient[1])};
      std::vector<Operand> operands = {Read(rows.Of(node_.operands[0].tensor)),
                                       Read(rows.Of(q_)),
                                       Read(pair.keys.Of(block[0])),
                                       Read(pair.keys.Of(block[1])),
                                       MaskFor(pair, rows.Of(q_)),
                                       Read(rows.Of(At(4))),
                                       Read(rows.Of(At(5)))};
      std::array<Tensor, 3> parts;
      for (size_t i = 0; i < parts.size(); ++i) {
        parts[i] = Like(sums[i], q_.dtype, ".partial");
        operands.push_back(Write(parts[i]));
      }
      out_.Emit(Op::kAttentionBackward, AttributesFor(pair),
                std::move(operands));
      for (size_t i = 0; i < parts.size(); ++i) AddTo(sums[i], parts[i]);
    }
  }

  // A block's gradient follows it one step behind, from the first rank that it
  // visits, and so ends at its owner.
  void Backward() {
    const Tensor dq = Accumulator(At(6));
    const KeyBlock own = {At(7), At(8)};
    out_.Fill(dq, 0);
    KeyBlock block = {At(1), At(2)};
    KeyBlock gradient = own;
    for (int64_t step = 0; step <= size_; ++step) {
      std::vector<KeyBlock> leaving;
      if (step + 1 < size_) leaving.push_back(block);
      if (step >= 2) leaving.push_back(gradient);
      const std::vector<KeyBlock> arriving = Shift(leaving);
      gradient = own;
      if (step < size_) {
        if (step > 0) {
          for (Tensor& x : gradient) x = Like(x, x.dtype, ".ring_gradient");
        }
        Differentiate(step, block, dq, gradient);
      }
      for (size_t i = 0; i < own.size() && step >= 2; ++i) {
        AddTo(gradient[i], arriving.back()[i]);
      }
      if (step + 1 < size_) block = arriving.front();
    }
    if (dq != At(6)) out_.Copy(dq, At(6));
  }

  NodeWriter& out_;
  const Ring& ring_;
  int64_t size_;
  uint8_t stream_;
  const Node& node_;
  size_t first_;
  int64_t window_;
  const Tensor& q_;
  // The band's element for a query and its own key.
  Tensor own_key_;
};

}  // namespace

Attributes RingAttention(double scale, int64_t window) {
  return {.alpha = scale, .window = {window}, .causal = true};
}

Graph ExpandRings(Graph graph, const Ring& ring, uint8_t stream) {
  for (EntryPoint& entry : graph.entry_points) {
    std::vector<Node> given = std::exchange(entry.nodes, {});
    NodeWriter out(graph, entry.nodes);
    for (Node& node : given) {
      const bool attends =
          node.op == Op::kAttention || node.op == Op::kAttentionBackward;
      if (attends && !node.attributes.window.empty()) {
        RingWriter(out, ring, stream, node).Expand();
      } else {
        out.Append(std::move(node));
      }
    }
  }
  return graph;
}

}  // namespace memplan
