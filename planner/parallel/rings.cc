#include "planner/parallel/rings.h"

#include <array>
#include <optional>
#include <type_traits>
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
std::vector<ChunkPair> PairsOfStep(const Mesh& mesh, int64_t step) {
  const int64_t size = mesh.cp.size;
  ChunkPair always{.queries = {1},
                   .distance = 2 * size - 1 + step,
                   .distance_terms = {{mesh.cp.member, -2}}};
  if (step == 0) return {{{0}, {0}, true}, {{1}, {1}, true}, always};
  const VariableId wrapped = mesh.wrapped[step - 1];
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

// `Names` is AttentionOp or AttentionBackwardOp.
template <typename Names>
class RingWriter {
 public:
  RingWriter(NodeWriter& out, const Mesh& mesh, const Node& node)
      : out_(out), mesh_(mesh), node_(node) {}

  void Expand() {
    out_.set_origin(node_.origin);
    if (window_ >= size_ * q_.shape[kTokenAxis]) window_ = 0;
    if (window_ > 0) WriteBand();
    if (node_.operands[Names::kLogSumExp].present())
      log_sum_exp_ = node_.tensor(Names::kLogSumExp);
    if constexpr (std::is_same_v<Names, AttentionOp>) {
      Forward();
    } else {
      Backward();
    }
  }

 private:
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

  OptionalTensor MaskFor(const ChunkPair& pair, const Tensor& q) const {
    if (window_ == 0) return {};
    const int64_t length = q.shape[kTokenAxis];
    Tensor mask = own_key_;
    mask.shape = {q.shape[0], q.shape[1], length, length};
    mask.strides = {0, 0, -1, 1};
    mask.offset -= pair.distance * length;
    for (const Term& term : pair.distance_terms) {
      mask.terms.push_back({term.variable, -term.stride * length});
    }
    return mask;
  }

  AttentionOptions OptionsFor(const ChunkPair& pair, const Tensor& q,
                              const OptionalTensor& log_sum_exp) const {
    return {.mask = MaskFor(pair, q),
            .log_sum_exp = log_sum_exp,
            .scale = node_.attributes.alpha,
            .causal = pair.diagonal};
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
    out_.Exchange(mesh_.cp.communicator, sent, received, kRingStream);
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
    out_.Attention(q, pair.keys.Of(block[0]), pair.keys.Of(block[1]), part,
                   OptionsFor(pair, q, part_total));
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
    if (size_ == 1) {
      return out_.Attention(q_, keys_[0], keys_[1], y_,
                            OptionsFor({.diagonal = true}, q_, log_sum_exp_));
    }
    const Tensor sums = Accumulator(y_);
    const Tensor totals = log_sum_exp_ ? *log_sum_exp_
                                       : Like(Select(y_, 3, int64_t{0}),
                                              DType::kF32, ".log_sum_exp");
    KeyBlock block = keys_;
    for (int64_t step = 0; step < size_; ++step) {
      const KeyBlock next = step + 1 < size_ ? Shift({block})[0] : block;
      for (const ChunkPair& pair : PairsOfStep(mesh_, step)) {
        Attend(pair, block, sums, totals);
      }
      block = next;
    }
    if (sums != y_) out_.Copy(sums, y_);
  }

  void AddTo(const Tensor& sum, const Tensor& x) {
    out_.Map(Function::kAdd, {sum, x}, sum);
  }

  // Adds one step's gradients to `dq` and `gradient`.
  void Differentiate(int64_t step, const KeyBlock& block, const Tensor& dq,
                     const KeyBlock& gradient) {
    for (const Tensor& x : gradient) out_.Fill(x, 0);
    for (const ChunkPair& pair : PairsOfStep(mesh_, step)) {
      const Chunk& rows = pair.queries;
      const std::array sums = {rows.Of(dq), pair.keys.Of(gradient[0]),
                               pair.keys.Of(gradient[1])};
      std::array<Tensor, 3> parts;
      for (size_t i = 0; i < parts.size(); ++i)
        parts[i] = Like(sums[i], q_.dtype, ".partial");
      const Tensor q = rows.Of(q_);
      out_.AttentionBackward(
          rows.Of(node_.tensor(Names::kG)),
          {q, pair.keys.Of(block[0]), pair.keys.Of(block[1])}, rows.Of(y_),
          {parts[0], parts[1], parts[2]},
          OptionsFor(pair, q, rows.Of(*log_sum_exp_)));
      for (size_t i = 0; i < parts.size(); ++i) AddTo(sums[i], parts[i]);
    }
  }

  // A block's gradient follows it one step behind, from the first rank that it
  // visits, and so ends at its owner.
  void Backward() {
    const Tensor& result = node_.tensor(Names::kDq);
    const KeyBlock own = {node_.tensor(Names::kDk), node_.tensor(Names::kDv)};
    if (size_ == 1) {
      return out_.AttentionBackward(
          node_.tensor(Names::kG), {q_, keys_[0], keys_[1]}, y_,
          {result, own[0], own[1]},
          OptionsFor({.diagonal = true}, q_, log_sum_exp_));
    }
    const Tensor dq = Accumulator(result);
    out_.Fill(dq, 0);
    KeyBlock block = keys_;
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
    if (dq != result) out_.Copy(dq, result);
  }

  NodeWriter& out_;
  const Mesh& mesh_;
  const Node& node_;
  int64_t size_ = mesh_.cp.size;
  int64_t window_ = node_.attributes.window[0];
  const Tensor& q_ = node_.tensor(Names::kQ);
  const KeyBlock keys_ = {node_.tensor(Names::kK), node_.tensor(Names::kV)};
  const Tensor& y_ = node_.tensor(Names::kY);
  OptionalTensor log_sum_exp_;
  // The band's element for a query and its own key.
  Tensor own_key_;
};

}  // namespace

Graph ExpandRings(Graph graph, const Mesh& mesh) {
  for (EntryPoint& entry : graph.entry_points) {
    std::vector<Node> given = std::exchange(entry.nodes, {});
    NodeWriter out(graph, entry.nodes);
    for (Node& node : given) {
      const bool on_ring = !node.attributes.window.empty();
      if (on_ring && node.op == Op::kAttention) {
        RingWriter<AttentionOp>(out, mesh, node).Expand();
      } else if (on_ring && node.op == Op::kAttentionBackward) {
        RingWriter<AttentionBackwardOp>(out, mesh, node).Expand();
      } else {
        out.Append(std::move(node));
      }
    }
  }
  return graph;
}

}  // namespace memplan
