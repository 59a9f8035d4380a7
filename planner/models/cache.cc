#include "planner/models/cache.h"

#include <algorithm>
#include <utility>
#include <variant>

#include "llvm/ADT/STLExtras.h"
#include "planner/models/layers.h"
#include "schema/limits.h"

namespace memplan::models {
namespace {

int64_t WithinCache(const Recipe& recipe, int64_t window) {
  return window == 0 ? recipe.seq : std::min(window, recipe.seq);
}

int64_t SlotsFor(const Recipe& recipe, int64_t window) {
  return DivideUp(std::min(window + recipe.prefill_chunk - 1, recipe.seq),
                  recipe.cp);
}

std::vector<Tensor> CachesOfStage(DecoderBuilder& build) {
  std::vector<Tensor> all;
  for (const int64_t layer : build.stage.layers()) {
    const auto tensors = [&](const auto& cache) {
      return cache.Tensors(build, layer);
    };
    llvm::append_range(all,
                       std::visit(tensors, build.spec.layers[layer].cache));
  }
  return all;
}

// The call's rows of one of a layer's caches, with `heads` on this rank.
std::vector<Tensor> CacheTensors(DecoderBuilder& build, int64_t layer,
                                 const char* which, int64_t heads,
                                 int64_t features, int64_t window = 0) {
  const Recipe& recipe = build.recipe;
  const Dims shape = {recipe.lanes, recipe.batch, heads,
                      SlotsFor(recipe, WithinCache(recipe, window)), features};
  const std::string name =
      Format("{0}.self_attn.{1}_cache", LayerName(layer), which);
  std::vector<Tensor> parts =
      recipe.kv_quantization
          ? AddQuantized(build, name, *recipe.kv_quantization, shape,
                         BufferRole::kCache, Space::kState)
          : std::vector{build.Shared(name, recipe.kv_dtype, shape,
                                     BufferRole::kCache, Space::kState)};
  for (Tensor& part : parts) part = build.RowsOfCall(part);
  return parts;
}

Tensor NewAttended(DecoderBuilder& build, DType dtype, const Tensor& q,
                   int64_t features) {
  return build.Temporary(dtype, {q.shape[0], q.shape[1], q.shape[2], features});
}

}  // namespace

std::vector<Tensor> KeyValueCache::Tensors(DecoderBuilder& build,
                                           int64_t layer) const {
  const int64_t own = DivideUp(heads, build.recipe.tp);
  std::vector<Tensor> tensors;
  for (const char* which : {"key", "value"}) {
    llvm::append_range(
        tensors, CacheTensors(build, layer, which, own, head_size, window));
  }
  return tensors;
}

std::vector<Tensor> LatentCache::Latents(DecoderBuilder& build,
                                         int64_t layer) const {
  return CacheTensors(build, layer, "latent", 1, width);
}

std::vector<Tensor> LatentCache::IndexKeys(DecoderBuilder& build,
                                           int64_t layer) const {
  if (index_width == 0) return {};
  return CacheTensors(build, layer, "indexer.key", 1, index_width);
}

std::vector<Tensor> LatentCache::Tensors(DecoderBuilder& build,
                                         int64_t layer) const {
  std::vector<Tensor> tensors = Latents(build, layer);
  llvm::append_range(tensors, IndexKeys(build, layer));
  return tensors;
}

void ClearPositions(DecoderBuilder& build, const Tensor& lengths) {
  constexpr int64_t kSlotsInBlock = 256;
  constexpr size_t kSlotAxis = 2;
  std::map<int64_t, std::vector<Tensor>> by_slots;
  for (const Tensor& cache : CachesOfStage(build))
    by_slots[cache.shape[kSlotAxis]].push_back(cache);
  for (const auto& [slots, caches] : by_slots) {
    build.Enter("model", "clear_cache", "written_blocks");
    // Blocks overlap a little, so that the last ends with the cache.
    const int64_t blocks = DivideUp(slots, kSlotsInBlock);
    const int64_t stride = slots / blocks;
    const VariableId block =
        build.graph().AddVariable({"block", VariableKind::kLoopIndex, blocks});
    const Tensor written = build.Apply(
        Function::kLt,
        {build.Count(blocks, 0, stride * build.mesh.cp.size), lengths},
        DType::kBool);
    build.Emit(Op::kLoop, {.variable = Index(block)}, {});
    build.Emit(Op::kIf, {}, {Read(Select(written, 0, block))});
    for (const Tensor& cache : caches) {
      Tensor windows =
          Repeated(Slice(cache, kSlotAxis, 0, slots - (blocks - 1) * stride), 0,
                   {blocks});
      windows.strides[0] = stride * cache.strides[kSlotAxis];
      build.Fill(Select(windows, 0, block), 0);
    }
    build.Emit(Op::kEnd, {}, {});
    build.Emit(Op::kEnd, {}, {});
  }
}

CacheAccess::CacheAccess(DecoderBuilder& build, Tensor positions,
                         Tensor lengths, bool prefills)
    : build_(build),
      positions_(std::move(positions)),
      lengths_(std::move(lengths)),
      prefills_(prefills) {
  build.Enter("model", "cache_positions", "kept_tokens");
  const ProcessGroup& cp = build.mesh.cp;
  const int64_t count = DivideUp(build.tokens.count, cp.size);
  const Pointwise first = (build.ValueOf(cp.member) - positions_) % cp.size;
  kept_ = build.Compute("", DType::kI64, {count, build.batch},
                        first + Unsqueeze(build.Count(count, 0, cp.size), 1));
  present_ = build.Apply(Function::kLt, {kept_, lengths_}, DType::kBool);
}

Tensor CacheAccess::CheckedPositions(int64_t window, int64_t period) {
  const Recipe& recipe = build_.recipe;
  if (period >= recipe.seq || window == 1) return positions_;
  // The most tokens that each row has had since it was last at position 0.
  const std::string name = Format("model.furthest_in_window_{0}", window);
  const Tensor furthest = build_.RowsOfCall(
      build_.Shared(name, DType::kI64, {recipe.lanes, recipe.batch},
                    BufferRole::kCache, Space::kState));

  // An index out of range is how a step fails without a branch.
  build_.Enter("model", "cache_positions", "keys_lost_behind_sliding_window");
  const Pointwise oldest(Function::kMaximum, {positions_ - (window - 1), 0});
  const Pointwise lost = Choose(positions_, oldest + period < furthest, 0);
  Tensor checked =
      build_.Take(Unsqueeze(positions_, 1),
                  build_.Compute(".index", DType::kI64, positions_.shape,
                                 Choose(0 < lengths_, Choose(lost, -1, 0), 0)));

  build_.Enter("model", "cache_positions", "furthest");
  const Pointwise end = checked + lengths_;
  const Pointwise reached(Function::kMaximum,
                          {end, Choose(checked, furthest, 0)});
  Choose(Choose(0 < lengths_, IsWithin(end, 1, recipe.seq + 1), 0), reached,
         furthest)
      .StoreExact(build_, furthest);
  return checked;
}

const CacheAccess::Addressing& CacheAccess::AddressingFor(
    int64_t layer, int64_t kept, const Scores& scores) {
  const Recipe& recipe = build_.recipe;
  kept = WithinCache(recipe, kept);
  const int64_t window = WithinCache(recipe, scores.window);
  const bool chunked = scores.chunked && window < recipe.seq;
  const auto [found, is_new] = by_window_.try_emplace({kept, window, chunked});
  Addressing& made = found->second;
  if (!is_new) return made;
  const ProcessGroup& cp = build_.mesh.cp;
  made.slots = SlotsFor(recipe, kept);
  const int64_t period = made.slots * cp.size;
  const Tensor starts = CheckedPositions(kept, period);
  build_.Enter(LayerName(layer) + ".self_attn", "attention");

  // A token that the row lacks has a slot of its own too, and leaves it as it
  // is.
  const Pointwise position = starts + kept_;
  const Pointwise slot =
      Pointwise(Function::kDivFloor, {position, cp.size}) % made.slots;
  made.slot = build_.Compute(".slots", DType::kI64, kept_.shape,
                             Choose(IsWithin(position, 0, recipe.seq), slot,
                                    Choose(present_, -1, slot)));

  // Slots that this request has not written lie further back than its first
  // token, so whatever an earlier one left there is hidden.
  const int64_t queries =
      build_.tokens.local * (build_.tokens.context_parallel ? cp.size : 1);
  const Tensor token = Unsqueeze(build_.Count(queries), 1);
  const Tensor query = build_.Apply(
      Function::kAdd, {ViewAs(positions_, {build_.batch, 1, 1, 1}), token},
      DType::kI64);
  const Pointwise seen =
      chunked ? query % window + 1
              : Pointwise(Function::kMinimum, {query + 1, window});
  const Tensor reach = build_.Compute(
      ".reach", DType::kI64, query.shape,
      Choose(token < ViewAs(lengths_, {build_.batch, 1, 1, 1}), seen, 0));
  const Tensor key = build_.Apply(
      Function::kAdd,
      {build_.Count(made.slots, 0, cp.size), build_.ValueOf(cp.member)},
      DType::kI64);
  Pointwise visible = key < reach;
  if (window < recipe.seq) {
    const Pointwise back =
        build_.Apply(Function::kRemainder, {query, period}, DType::kI64) - key;
    visible = Choose(back < 0, back + period, back) < reach;
  }
  made.mask = build_.Compute(".mask", DType::kBool,
                             {build_.batch, 1, queries, made.slots}, visible);
  return made;
}

Tensor CacheAccess::FromAllRanks(const Tensor& x) {
  return build_.tokens.context_parallel
             ? build_.AllGather(x, build_.mesh.cp.communicator)
             : x;
}

void CacheAccess::ClearNewRows() {
  build_.Enter("model", "clear_cache", "new_rows");
  const Tensor fresh =
      build_.Compute("", DType::kBool, lengths_.shape,
                     Choose(build_.ValueOf(build_.stage.cleared), 0,
                            Choose(positions_, 0, 0 < lengths_)));
  const Tensor any = build_.Temporary(DType::kBool, {});
  build_.Reduce(Reduction::kAny, fresh, {0}, any);
  build_.Emit(Op::kIf, {}, {Read(any)});
  for (const Tensor& part : CachesOfStage(build_)) {
    Dims rows(part.rank(), 1);
    rows[0] = part.shape[0];
    build_.Map(Function::kWhere, {ViewAs(fresh, rows), 0, part}, part);
  }
  build_.Emit(Op::kEnd, {}, {});
}

Tensor CacheAccess::KeptRows(const Tensor& x) {
  const int64_t count = kept_.shape[0];
  const Tensor all = FromAllRanks(x);
  if (build_.mesh.cp.size == 1) return Slice(all, 0, 0, count);
  const Tensor nearest =
      build_.Apply(Function::kMinimum, {kept_, all.shape[0] - 1}, DType::kI64);
  return build_.Take(Repeated(MoveToBack(all, {0}), 0, {count}),
                     Unsqueeze(Unsqueeze(nearest, 2), 3));
}

void CacheAccess::Store(const std::vector<Tensor>& cache,
                        llvm::ArrayRef<Tensor> rows, const Tensor& slots) {
  const Recipe& recipe = build_.recipe;
  if (const auto& method = recipe.kv_quantization) {
    const size_t parts = cache.size() / rows.size();
    for (size_t i = 0; i < rows.size(); ++i) {
      std::vector<Operand> operands = {Read(KeptRows(rows[i])), Read(slots),
                                       Read(present_)};
      for (size_t j = 0; j < parts; ++j)
        operands.push_back(Update(cache[i * parts + j]));
      build_.Emit(Op::kOpaque, QuantizedKernel(*method, "cache_write"),
                  std::move(operands));
    }
    return;
  }
  const auto write = [&](size_t i) -> Builder::CacheRows {
    return {HeadsFirst(build_.Cast(KeptRows(rows[i]), recipe.kv_dtype)),
            cache[i]};
  };
  const Tensor places = Transpose(slots, 0, 1);
  const Tensor keeps = Transpose(present_, 0, 1);
  const Builder::CacheRows keys = write(0);
  if (rows.size() == 1) return build_.CacheWrite(places, keeps, keys);
  if (build_.merges_steps())
    return build_.CacheWrite(places, keeps, keys, write(1));
  build_.CacheWrite(places, keeps, keys);
  build_.CacheWrite(places, keeps, write(1));
}

Tensor CacheAccess::Append(int64_t layer, const std::vector<Tensor>& cache,
                           const Tensor& keys) {
  const Addressing& addressing = AddressingFor(layer, 0, {});
  Store(cache, {keys}, addressing.slot);
  return addressing.mask;
}

Tensor CacheAccess::MergeRanks(const Tensor& y, const Tensor& log_sum_exp,
                               const OptionalTensor& sinks) {
  const ProcessGroup& cp = build_.mesh.cp;
  if (cp.size == 1) {
    const Pointwise excess = Unsqueeze(log_sum_exp, 3) - Unsqueeze(*sinks, 1);
    return build_.Compute("", y.dtype, y.shape,
                          y * Pointwise(Function::kSigmoid, {excess}));
  }
  Tensor all = build_.AllGather(Unsqueeze(log_sum_exp, 0), cp.communicator);
  if (sinks) {
    // They count as one more rank, which has no values.
    const Tensor more = build_.Temporary(
        all.dtype, WithAxis(log_sum_exp.shape, 0, cp.size + 1));
    build_.Concat({all, BroadcastTo(*sinks, WithAxis(log_sum_exp.shape, 0, 1))},
                  0, more);
    all = more;
  }
  const Tensor shares = build_.New(".shares", DType::kF32, all.shape);
  build_.Softmax(all, 0, shares, {.safe = true});
  const Tensor part = build_.Apply(
      Function::kMul, {y, Unsqueeze(Select(shares, 0, cp.member), 3)}, y.dtype);
  return build_.tokens.context_parallel
             ? build_.ReduceScatter(part, cp.communicator)
             : build_.AllReduce(part, cp.communicator);
}

Tensor CacheAccess::Attend(int64_t layer, const Builder::Qkv& qkv,
                           const Scores& scores) {
  const Recipe& recipe = build_.recipe;
  const int64_t owner = scores.source.value_or(layer);
  const Cache& kind = build_.spec.layers[owner].cache;
  const auto* const paired = std::get_if<KeyValueCache>(&kind);
  const Addressing& addressing =
      AddressingFor(layer, paired != nullptr ? paired->window : 0, scores);
  const std::vector<Tensor> cache =
      paired != nullptr ? paired->Tensors(build_, owner)
                        : std::get<LatentCache>(kind).Latents(build_, owner);
  if (paired == nullptr) {
    Store(cache, {qkv.k}, addressing.slot);
  } else if (!scores.source) {
    Store(cache, {qkv.k, qkv.v}, addressing.slot);
  }
  const Tensor& q = qkv.q;
  const Tensor queries = FromAllRanks(
      recipe.kv_quantization ? q : build_.Cast(q, recipe.kv_dtype));

  const int64_t features =
      paired != nullptr ? paired->head_size : qkv.v.shape[3];
  const Tensor y = NewAttended(build_, q.dtype, queries, features);
  OptionalTensor log_sum_exp;
  AttentionOptions options{.mask = scores.selected.value_or(addressing.mask),
                           .scale = scores.scale,
                           .soft_cap = scores.soft_cap};
  if (build_.mesh.cp.size > 1 || scores.sinks) {
    log_sum_exp = build_.New(".log_sum_exp", DType::kF32,
                             {y.shape[0], y.shape[1], y.shape[2]});
    options.log_sum_exp = Permute(*log_sum_exp, {1, 2, 0});
  }
  if (const auto& method = recipe.kv_quantization) {
    std::vector<Operand> operands = {Read(HeadsFirst(queries))};
    for (const Tensor& part : cache) operands.push_back(Read(part));
    operands.push_back(
        Read(BroadcastTo(*options.mask, {build_.batch, q.shape[2],
                                         queries.shape[0], addressing.slots})));
    operands.push_back(Write(HeadsFirst(y)));
    operands.push_back(Optional(options.log_sum_exp, Access::kWrite));
    build_.Emit(Op::kOpaque, QuantizedKernel(*method, "attention"),
                std::move(operands));
  } else {
    build_.Attention(HeadsFirst(queries), cache.front(),
                     Slice(cache.back(), 3, 0, features), HeadsFirst(y),
                     options);
  }
  return log_sum_exp ? MergeRanks(y, *log_sum_exp, scores.sinks) : y;
}

Tensor Attend(DecoderBuilder& build, int64_t layer, const Builder::Qkv& qkv,
              const Scores& scores) {
  if (build.caches != nullptr) return build.caches->Attend(layer, qkv, scores);
  const Builder::Qkv& own = build.attended[layer] = qkv;
  const Builder::Qkv& read =
      scores.source ? build.attended.at(*scores.source) : own;
  Tensor y = NewAttended(build, qkv.q.dtype, qkv.q, read.v.shape[3]);
  AttentionOptions options{.mask = scores.selected,
                           .scale = scores.scale,
                           .causal = true,
                           .ring_chunks = scores.chunked,
                           .ring_sinks = scores.sinks,
                           .soft_cap = scores.soft_cap};
  if (!scores.selected) options.ring_window = scores.window;
  build.Attention(HeadsFirst(qkv.q), HeadsFirst(read.k), HeadsFirst(read.v),
                  HeadsFirst(y), options);
  return y;
}

}  // namespace memplan::models
