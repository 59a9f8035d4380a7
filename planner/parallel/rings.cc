#include "planner/parallel/rings.h"

#include <algorithm>
#include <array>
#include <limits>
#include <numeric>
#include <optional>
#include <tuple>
#include <type_traits>
#include <utility>

#include "planner/build/node_writer.h"

namespace memplan {
namespace {

// Attention's operands are [batch, heads, tokens, ...].
constexpr size_t kTokenAxis = 2;
// Past it, softplus(x) is x in f32.
constexpr double kSoftplusThreshold = 20;
constexpr double kEndless = std::numeric_limits<double>::infinity();
// A finite log-sum-exp that is below any true one.
constexpr double kNoScores = -1e30;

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

// Queries and keys that attend to each other.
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

// Tokens [begin, end) of a chunk.
struct TokenRange {
  int64_t begin = 0;
  int64_t end = 0;

  Tensor Of(const Tensor& x) const {
    return Slice(x, kTokenAxis, begin, end - begin);
  }
};

// The part of a pair that one call takes.
struct PairPiece {
  ChunkPair pair;
  TokenRange queries;
  TokenRange keys;
  // If set, only the queries and keys of one span count: that of the token so
  // far on from the pair's first query.
  std::optional<int64_t> anchor;

  Tensor Queries(const Tensor& x) const {
    return queries.Of(pair.queries.Of(x));
  }
  Tensor Keys(const Tensor& x) const { return keys.Of(pair.keys.Of(x)); }
};

// Of chunks of `length` tokens. Where spans begin differs by rank, so a piece
// covers all that its span may be on any.
std::vector<PairPiece> PiecesOfStep(const Mesh& mesh, int64_t step,
                                    int64_t length, int64_t span) {
  // The most tokens of a span that lie before a chunk.
  const int64_t lead = span - std::gcd(span, length);
  std::vector<PairPiece> pieces;
  for (const ChunkPair& pair : PairsOfStep(mesh, step)) {
    if (span == 0 || (pair.diagonal && span % length == 0)) {
      pieces.push_back({pair, {0, length}, {0, length}});
    } else if (!pair.diagonal) {
      const int64_t most = std::min(lead, length);
      pieces.push_back({pair, {0, most}, {length - most, length}, 0});
    } else {
      for (int64_t anchor = 0; anchor - lead < length; anchor += span) {
        const TokenRange range = {std::max<int64_t>(anchor - lead, 0),
                                  std::min(anchor + span, length)};
        pieces.push_back({pair, range, range, anchor});
      }
    }
  }
  return pieces;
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
    if (!node_.attributes.strides.empty()) span_ = std::exchange(window_, 0);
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
            .causal = pair.diagonal,
            .soft_cap = node_.attributes.soft_cap};
  }

  int64_t chunk_length() const { return q_.shape[kTokenAxis] / 2; }

  // The runs of this rank's tokens that see only themselves. There are none if
  // some token sees another rank's.
  std::vector<TokenRange> ClosedRuns() const {
    if (size_ > 1 && (span_ == 0 || chunk_length() % span_ != 0)) return {};
    const int64_t count = q_.shape[kTokenAxis];
    const int64_t length = span_ == 0 ? count : span_;
    std::vector<TokenRange> runs;
    for (int64_t begin = 0; begin < count; begin += length)
      runs.push_back({begin, std::min(begin + length, count)});
    return runs;
  }

  // Which of a piece's queries, and which of its keys, lie in its anchor's
  // span.
  std::pair<Tensor, Tensor> InSpan(const PairPiece& piece) {
    const ChunkPair& pair = piece.pair;
    const int64_t length = chunk_length();
    const Pointwise low = out_.ValueOf(mesh_.cp.member, length);
    const Pointwise high = (2 * size_ - 1) * length - low;
    Pointwise first = pair.queries.fixed == 0 ? low : high;
    if (pair.queries.chosen)
      first = Choose(out_.ValueOf(*pair.queries.chosen), high, low);
    // From here on, places count from the first query.
    const Tensor begin =
        out_.Compute(".span", DType::kI64, {}, *piece.anchor - first % span_);
    Pointwise apart = pair.distance * length;
    for (const Term& term : pair.distance_terms)
      apart = apart + out_.ValueOf(term.variable, term.stride * length);
    const auto within = [&](TokenRange range, const Pointwise& origin) {
      const int64_t count = range.end - range.begin;
      return out_.Compute(
          ".in_span", DType::kBool, {count},
          IsWithin(out_.Count(count, range.begin) - origin, 0, span_));
    };
    return {within(piece.queries, begin), within(piece.keys, begin + apart)};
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

  // `total` is finite.
  void Merge(const Input& part, const Tensor& part_total, const Tensor& sum,
             const Tensor& total) {
    const Tensor share = Like(total, DType::kF32, ".share");
    const Pointwise excess = Pointwise(part_total) - total;
    Pointwise(Function::kSigmoid, {excess}).Store(out_, share);
    out_.Map(Function::kLerp, {sum, part, Unsqueeze(share, 3)}, sum);
    const Pointwise gap(Function::kAbs, {excess});
    (Pointwise(Function::kMaximum, {total, part_total}) +
     Pointwise(Function::kSoftplus, {0 - gap, 1, kSoftplusThreshold}))
        .Store(out_, total);
  }

  void Attend(const PairPiece& piece, const KeyBlock& block, const Tensor& sums,
              const Tensor& totals) {
    const Tensor q = piece.Queries(q_);
    const Tensor sum = piece.Queries(sums);
    const Tensor total = piece.Queries(totals);
    const bool is_first = piece.pair.diagonal && !piece.anchor;
    // The fast kernels give their result in the type of the queries.
    const bool direct = is_first && sum.dtype == q.dtype;
    const Tensor part = direct ? sum : Like(sum, q.dtype, ".partial");
    const Tensor part_total =
        is_first ? total : Like(total, DType::kF32, ".partial_log_sum_exp");
    AttentionOptions options = OptionsFor(piece.pair, q, part_total);
    OptionalTensor counts;
    if (piece.anchor) std::tie(counts, options.mask) = InSpan(piece);
    out_.Attention(q, piece.Keys(block[0]), piece.Keys(block[1]), part,
                   options);
    if (counts)
      out_.Map(Function::kWhere, {*counts, part_total, -kEndless}, part_total);
    if (!is_first) {
      Merge(part, part_total, sum, total);
    } else if (!direct) {
      out_.Copy(part, sum);
    }
  }

  Tensor Accumulator(const Tensor& y) {
    return y.dtype == DType::kF32 ? y : Like(y, DType::kF32, ".sum");
  }

  OptionalTensor TotalsOf(TokenRange run) const {
    return log_sum_exp_ ? run.Of(*log_sum_exp_) : OptionalTensor();
  }

  void GoRound(const Tensor& sums, const Tensor& totals) {
    if (span_ % chunk_length() != 0) {
      out_.Fill(sums, 0);
      out_.Fill(totals, kNoScores);
    }
    KeyBlock block = keys_;
    for (int64_t step = 0; step < size_; ++step) {
      const KeyBlock next = step + 1 < size_ ? Shift({block})[0] : block;
      for (const PairPiece& piece :
           PiecesOfStep(mesh_, step, chunk_length(), span_)) {
        Attend(piece, block, sums, totals);
      }
      block = next;
    }
  }

  void Forward() {
    const std::vector<TokenRange> runs = ClosedRuns();
    const Operand& sinks = node_.operands[Names::kMask];
    const Tensor sums = runs.empty() ? Accumulator(y_) : y_;
    if (!log_sum_exp_ && (runs.empty() || sinks.present()))
      log_sum_exp_ =
          Like(Select(y_, 3, int64_t{0}), DType::kF32, ".log_sum_exp");
    if (runs.empty()) GoRound(sums, *log_sum_exp_);
    for (const TokenRange run : runs) {
      out_.Attention(run.Of(q_), run.Of(keys_[0]), run.Of(keys_[1]), run.Of(y_),
                     OptionsFor({.diagonal = true}, q_, TotalsOf(run)));
    }
    if (sinks.present())
      Merge(0, Select(sinks.tensor, 3, int64_t{0}), sums, *log_sum_exp_);
    if (sums != y_) out_.Copy(sums, y_);
  }

  void AddTo(const Tensor& sum, const Tensor& x) {
    out_.Map(Function::kAdd, {sum, x}, sum);
  }

  // Adds one step's gradients to `dq` and `gradient`.
  void Differentiate(int64_t step, const KeyBlock& block, const Tensor& dq,
                     const KeyBlock& gradient) {
    for (const Tensor& x : gradient) out_.Fill(x, 0);
    for (const PairPiece& piece :
         PiecesOfStep(mesh_, step, chunk_length(), span_)) {
      const std::array sums = {piece.Queries(dq), piece.Keys(gradient[0]),
                               piece.Keys(gradient[1])};
      std::array<Tensor, 3> parts;
      for (size_t i = 0; i < parts.size(); ++i)
        parts[i] = Like(sums[i], q_.dtype, ".partial");
      const Tensor q = piece.Queries(q_);
      const Tensor total = piece.Queries(*log_sum_exp_);
      AttentionOptions options = OptionsFor(piece.pair, q, total);
      if (piece.anchor) {
        // Beside an endless total, no key has any weight.
        Tensor counts;
        std::tie(counts, options.mask) = InSpan(piece);
        options.log_sum_exp = out_.Apply(
            Function::kWhere, {counts, total, kEndless}, total.dtype);
      }
      out_.AttentionBackward(piece.Queries(node_.tensor(Names::kG)),
                             {q, piece.Keys(block[0]), piece.Keys(block[1])},
                             piece.Queries(y_), {parts[0], parts[1], parts[2]},
                             options);
      for (size_t i = 0; i < parts.size(); ++i) AddTo(sums[i], parts[i]);
    }
  }

  // A block's gradient follows it one step behind, from the first rank that it
  // visits, and so ends at its owner.
  void Backward() {
    const Tensor& result = node_.tensor(Names::kDq);
    const KeyBlock own = {node_.tensor(Names::kDk), node_.tensor(Names::kDv)};
    const std::vector<TokenRange> runs = ClosedRuns();
    for (const TokenRange run : runs) {
      out_.AttentionBackward(run.Of(node_.tensor(Names::kG)),
                             {run.Of(q_), run.Of(keys_[0]), run.Of(keys_[1])},
                             run.Of(y_),
                             {run.Of(result), run.Of(own[0]), run.Of(own[1])},
                             OptionsFor({.diagonal = true}, q_, TotalsOf(run)));
    }
    if (!runs.empty()) return;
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
  int64_t span_ = 0;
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
