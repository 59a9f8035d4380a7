#include "planner/import/hf/cache.h"

#include <algorithm>
#include <utility>

#include "planner/import/hf/layers.h"
#include "planner/import/hf/quantized.h"
#include "schema/limits.h"

namespace memplan::hf {
namespace {

// [tokens, batch] against [tokens, batch, heads, head_size].
Tensor ForEachFeature(const Tensor& x) { return Unsqueeze(Unsqueeze(x, 2), 3); }

// `x` with its axis `axis` last, repeated for each of `tokens`.
Tensor AsTable(const Tensor& x, int64_t axis, int64_t tokens) {
  const Tensor table = MoveToBack(x, {axis});
  Dims shape = table.shape;
  shape.insert(shape.begin(), tokens);
  return Must(Broadcast(table, shape));
}

int64_t WithinCache(const Recipe& recipe, int64_t window) {
  return window == 0 ? recipe.seq : std::min(window, recipe.seq);
}

int64_t WindowOf(const Pass& pass, int64_t layer) {
  return WithinCache(pass.recipe, pass.config.windows[layer]);
}

int64_t SlotsFor(const Recipe& recipe, int64_t window) {
  return DivideUp(std::min(window + recipe.prefill_chunk - 1, recipe.seq),
                  recipe.cp);
}

}  // namespace

CachedAttention::CachedAttention(Pass& pass, Tensor positions, Tensor lengths,
                                 bool prefills)
    : pass_(pass),
      positions_(std::move(positions)),
      lengths_(std::move(lengths)),
      prefills_(prefills) {
  pass.Enter("model", "cache_positions", "kept_tokens");
  const Axis& cp = pass.mesh.cp;
  const int64_t count = DivideUp(pass.tokens.count, cp.size);
  const Pointwise first = (pass.ValueOf(cp.member) - positions_) % cp.size;
  kept_ = pass.Compute("", DType::kI64, {count, pass.recipe.batch},
                       first + Unsqueeze(pass.Count(count, 0, cp.size), 1));
  present_ = pass.Apply(Function::kLt, {kept_, lengths_}, DType::kBool);
}

Tensor CachedAttention::CheckedPositions(int64_t window, int64_t period) {
  const Recipe& recipe = pass_.recipe;
  if (period >= recipe.seq || window == 1) return positions_;
  // The most tokens that each row has had since it was last at position 0.
  const std::string name = Format("model.furthest_in_window_{0}", window);
  const Tensor furthest = Select(
      pass_.stage.Shared(name,
                         [&] {
                           return std::vector{pass_.New(
                               name, DType::kI64, {recipe.lanes, recipe.batch},
                               BufferRole::kCache, Space::kState)};
                         })[0],
      0, pass_.mesh.lane);

  // An index out of range is how a step fails without a branch.
  pass_.Enter("model", "cache_positions", "keys_lost_behind_sliding_window");
  const Pointwise oldest(Function::kMaximum, {positions_ - (window - 1), 0});
  const Pointwise lost = Choose(positions_, oldest + period < furthest, 0);
  Tensor checked =
      pass_.Take(Unsqueeze(positions_, 1),
                 pass_.Compute(".index", DType::kI64, positions_.shape,
                               Choose(0 < lengths_, Choose(lost, -1, 0), 0)));

  pass_.Enter("model", "cache_positions", "furthest");
  const Pointwise end = checked + lengths_;
  const Pointwise reached(Function::kMaximum,
                          {end, Choose(checked, furthest, 0)});
  Choose(Choose(0 < lengths_, IsWithin(end, 1, recipe.seq + 1), 0), reached,
         furthest)
      .StoreExact(pass_, furthest);
  return checked;
}

const CachedAttention::Addressing& CachedAttention::AddressingFor(
    int64_t layer) {
  const Recipe& recipe = pass_.recipe;
  const int64_t kept = WindowOf(pass_, layer);
  const int64_t window =
      prefills_ ? kept
                : WithinCache(recipe, pass_.config.decode_windows[layer]);
  const auto [found, is_new] = by_window_.try_emplace({kept, window});
  Addressing& made = found->second;
  if (!is_new) return made;
  const Axis& cp = pass_.mesh.cp;
  made.slots = SlotsFor(recipe, kept);
  const int64_t period = made.slots * cp.size;
  const Tensor starts = CheckedPositions(kept, period);
  pass_.Enter(LayerName(layer) + ".self_attn", "attention");

  // A token that the row lacks has a slot of its own too, and leaves it as it
  // is.
  const Pointwise position = starts + kept_;
  const Pointwise slot =
      Pointwise(Function::kDivFloor, {position, cp.size}) % made.slots;
  made.slot = pass_.Compute(".slots", DType::kI64, kept_.shape,
                            Choose(IsWithin(position, 0, recipe.seq), slot,
                                   Choose(present_, -1, slot)));

  // Slots that this request has not written lie further back than its first
  // token, so whatever an earlier one left there is hidden.
  const int64_t queries =
      pass_.tokens.local * (pass_.tokens.spread ? cp.size : 1);
  const Tensor token = Unsqueeze(pass_.Count(queries), 1);
  const Tensor query = pass_.Apply(
      Function::kAdd, {ViewAs(positions_, {recipe.batch, 1, 1, 1}), token},
      DType::kI64);
  const Tensor reach =
      pass_.Compute(".reach", DType::kI64, query.shape,
                    Choose(token < ViewAs(lengths_, {recipe.batch, 1, 1, 1}),
                           {Function::kMinimum, {query + 1, window}}, 0));
  const Tensor key = pass_.Apply(
      Function::kAdd,
      {pass_.Count(made.slots, 0, cp.size), pass_.ValueOf(cp.member)},
      DType::kI64);
  const Tensor wrapped =
      pass_.Apply(Function::kRemainder, {query, period}, DType::kI64);
  const Pointwise back = wrapped - key;
  made.mask = pass_.Compute(".mask", DType::kBool,
                            {recipe.batch, 1, queries, made.slots},
                            Choose(back < 0, back + period, back) < reach);
  return made;
}

Tensor CachedAttention::FromAllRanks(const Tensor& x) {
  return pass_.tokens.spread ? pass_.AllGather(x, pass_.mesh.cp.communicator)
                             : x;
}

std::vector<Tensor> CachedAttention::CacheOf(int64_t layer, const char* which) {
  const Recipe& recipe = pass_.recipe;
  const Config& config = pass_.config;
  const std::string name =
      Format("{0}.self_attn.{1}_cache", LayerName(layer), which);
  const Dims shape = {
      recipe.lanes, recipe.batch, DivideUp(config.kv_heads, recipe.tp),
      SlotsFor(recipe, WindowOf(pass_, layer)), config.head_size};
  std::vector<Tensor> cache = pass_.stage.Shared(name, [&] {
    if (recipe.kv_quantization) {
      return AddQuantized(pass_, name, *recipe.kv_quantization, shape,
                          BufferRole::kCache, Space::kState);
    }
    return std::vector{pass_.New(name, recipe.kv_dtype, shape,
                                 BufferRole::kCache, Space::kState)};
  });
  for (Tensor& part : cache) part = Select(part, 0, pass_.mesh.lane);
  return cache;
}

void CachedAttention::ClearNewRows() {
  pass_.Enter("model", "clear_cache", "new_rows");
  const Tensor fresh = pass_.Compute("", DType::kBool, lengths_.shape,
                                     Choose(positions_, 0, 0 < lengths_));
  const Tensor any = pass_.Temporary(DType::kBool, {});
  pass_.Reduce(Reduction::kAny, fresh, {0}, any);
  pass_.Emit(Op::kIf, {}, {Read(any)});
  const Stage& stage = pass_.stage;
  for (int64_t layer = stage.begin_layer(); layer < stage.end_layer();
       ++layer) {
    for (const char* which : {"key", "value"}) {
      for (const Tensor& part : CacheOf(layer, which)) {
        Dims rows(part.rank(), 1);
        rows[0] = part.shape[0];
        pass_.Map(Function::kWhere, {ViewAs(fresh, rows), 0, part}, part);
      }
    }
  }
  pass_.Emit(Op::kEnd, {}, {});
}

Tensor CachedAttention::KeptRows(const Tensor& x) {
  const int64_t count = kept_.shape[0];
  const Tensor all = FromAllRanks(x);
  if (pass_.mesh.cp.size == 1) return Slice(all, 0, 0, count);
  const Tensor nearest =
      pass_.Apply(Function::kMinimum, {kept_, all.shape[0] - 1}, DType::kI64);
  return pass_.Take(AsTable(all, 0, count), ForEachFeature(nearest));
}

void CachedAttention::Store(const std::vector<Tensor>& keys,
                            const std::vector<Tensor>& values, const Tensor& k,
                            const Tensor& v, const Tensor& slots) {
  const Recipe& recipe = pass_.recipe;
  const auto rows = [&](const Tensor& x) {
    return Read(HeadsFirst(pass_.Cast(KeptRows(x), recipe.kv_dtype)));
  };
  const Operand places = Read(Transpose(slots, 0, 1));
  const Operand keeps = Read(Transpose(present_, 0, 1));
  if (pass_.joins() && !recipe.kv_quantization) {
    return pass_.Emit(
        Op::kCacheWrite, {},
        {rows(k), rows(v), places, keeps, Update(keys[0]), Update(values[0])});
  }
  for (const auto& [cache, x] :
       {std::pair(&keys, &k), std::pair(&values, &v)}) {
    if (!recipe.kv_quantization) {
      pass_.Emit(Op::kCacheWrite, {},
                 {rows(*x), {}, places, keeps, Update(cache->front()), {}});
      continue;
    }
    std::vector<Operand> operands = {Read(KeptRows(*x)), Read(slots),
                                     Read(present_)};
    for (const Tensor& part : *cache) operands.push_back(Update(part));
    pass_.Emit(Op::kOpaque,
               QuantizedKernel(*recipe.kv_quantization, "cache_write"),
               std::move(operands));
  }
}

Tensor CachedAttention::MergeRanks(const Tensor& y, const Tensor& log_sum_exp) {
  const Axis& cp = pass_.mesh.cp;
  const Tensor all =
      pass_.AllGather(Unsqueeze(log_sum_exp, 0), cp.communicator);
  const Tensor shares = pass_.New(".shares", DType::kF32, all.shape);
  pass_.Emit(Op::kSoftmax, {.safe = true},
             {Read(MoveToBack(all, {0})), Write(MoveToBack(shares, {0}))});
  const Tensor part = pass_.Apply(
      Function::kMul, {y, Unsqueeze(Select(shares, 0, cp.member), 3)}, y.dtype);
  return pass_.tokens.spread ? pass_.ReduceScatter(part, cp.communicator)
                             : pass_.AllReduce(part, cp.communicator);
}

Tensor CachedAttention::operator()(int64_t layer, const Tensor& q,
                                   const Tensor& k, const Tensor& v) {
  const Recipe& recipe = pass_.recipe;
  const Addressing& addressing = AddressingFor(layer);
  const std::vector<Tensor> keys = CacheOf(layer, "key");
  const std::vector<Tensor> values = CacheOf(layer, "value");
  Store(keys, values, k, v, addressing.slot);
  const Tensor queries =
      FromAllRanks(recipe.kv_quantization ? q : pass_.Cast(q, recipe.kv_dtype));

  std::vector<Operand> operands = {Read(HeadsFirst(queries))};
  for (const auto* cache : {&keys, &values}) {
    for (const Tensor& part : *cache) operands.push_back(Read(part));
  }
  operands.push_back(Read(
      Must(Broadcast(addressing.mask, {recipe.batch, q.shape[2],
                                       queries.shape[0], addressing.slots}))));
  Tensor y = pass_.Temporary(q.dtype, queries.shape);
  operands.push_back(Write(HeadsFirst(y)));
  std::optional<Tensor> log_sum_exp;
  if (pass_.mesh.cp.size > 1) {
    log_sum_exp = pass_.New(".log_sum_exp", DType::kF32,
                            {y.shape[0], y.shape[1], y.shape[2]});
  }
  operands.push_back(log_sum_exp ? Write(Permute(*log_sum_exp, {1, 2, 0}))
                                 : Operand());
  if (recipe.kv_quantization) {
    pass_.Emit(Op::kOpaque,
               QuantizedKernel(*recipe.kv_quantization, "attention"),
               std::move(operands));
  } else {
    pass_.Emit(Op::kAttention, {.alpha = AttentionScale(pass_.config)},
               std::move(operands));
  }
  return log_sum_exp ? MergeRanks(y, *log_sum_exp) : y;
}

}  // namespace memplan::hf
