// Reading and writing at places that tensors name.

#include <algorithm>

#include "llvm/ADT/STLExtras.h"
#include "planner/import/pt2/emit.h"
#include "planner/import/pt2/rules.h"

namespace memplan::pt2 {
namespace {

using Indices = std::vector<std::optional<Tensor>>;

// The operands that kGather and kScatter share: table[P..., N1..Nk] and k
// indices of shape P.
struct Places {
  Tensor table;
  std::vector<Tensor> indices;
  bool wrap_negative = false;

  const Dims& shape() const { return indices.front().shape; }
};

Dims BroadcastShapes(Dims a, Dims b) {
  if (a.size() < b.size()) std::swap(a, b);
  for (size_t i = 0; i < b.size(); ++i) {
    int64_t& extent = a[a.size() - b.size() + i];
    if (extent == 1) extent = b[i];
  }
  return a;
}

// x[indices], by NumPy's rules: the indices broadcast together, and their shape
// replaces the indexed axes if those are adjacent, and else comes first.
Places Advanced(const Tensor& x, const Indices& indices, bool wrap_negative) {
  Require(indices.size() <= x.rank());
  Dims axes;
  Dims common;
  for (size_t axis = 0; axis < indices.size(); ++axis) {
    if (!indices[axis]) continue;
    axes.push_back(static_cast<int64_t>(axis));
    common = BroadcastShapes(common, indices[axis]->shape);
  }
  Require(!axes.empty());
  const bool adjacent = axes.back() - axes.front() + 1 == std::ssize(axes);
  const int64_t at = adjacent ? axes.front() : 0;
  Places places{MoveToBack(x, axes), {}, wrap_negative};
  Tensor& table = places.table;
  table.shape.insert(table.shape.begin() + at, common.begin(), common.end());
  table.strides.insert(table.strides.begin() + at, common.size(), 0);
  const auto shape =
      llvm::ArrayRef<int64_t>(table.shape).drop_back(axes.size());
  for (const int64_t axis : axes) {
    Tensor index = Must(Broadcast(*indices[axis], common));
    while (at + index.rank() < shape.size()) {
      index = Unsqueeze(index, index.rank());
    }
    places.indices.push_back(Must(Broadcast(index, shape)));
  }
  return places;
}

// index_select and its kin: a vector of places along `dim`.
Places AlongVector(const Call& call, const Tensor& x, bool wrap_negative) {
  const Tensor table = AtLeast1d(x);
  Indices indices(call.Axis("dim", table.rank()));
  indices.emplace_back(AtLeast1d(call.In("index")));
  return Advanced(table, indices, wrap_negative);
}

// The corner of `x` that has the given shape.
Tensor Corner(Tensor x, const Dims& shape) {
  Require(x.rank() == shape.size());
  for (size_t axis = 0; axis < x.rank(); ++axis) {
    Require(shape[axis] <= x.shape[axis]);
  }
  x.shape = shape;
  return x;
}

// gather and scatter: each element of `index` replaces its own place on `axis`.
Places AlongAxis(Tensor x, size_t axis, const Tensor& index) {
  Require(x.rank() == index.rank());
  const int64_t extent = std::exchange(x.shape[axis], index.shape[axis]);
  const int64_t stride = std::exchange(x.strides[axis], 0);
  x = Corner(x, index.shape);
  x.shape.push_back(extent);
  x.strides.push_back(stride);
  return {x, {index}};
}

void Emit(Call& call, Op op, const Places& places, Operand first, Operand last,
          bool accumulate) {
  std::vector<Operand> operands = {std::move(first)};
  for (const Tensor& index : places.indices) operands.push_back(Read(index));
  operands.push_back(std::move(last));
  Attributes attributes;
  attributes.wrap_negative = places.wrap_negative;
  attributes.accumulate = accumulate;
  call.Emit(op, std::move(attributes), std::move(operands));
}

void Gather(Call& call, const Places& places, const Tensor& y) {
  Emit(call, Op::kGather, places, Read(places.table),
       Write(Must(Reshape(y, places.shape()))), false);
}

// An assigned value may have more leading axes of extent 1 than its target.
Tensor WithoutLeadingOnes(Tensor x) {
  while (x.rank() > 0 && x.shape[0] == 1) x = Select(x, 0, 0);
  return x;
}

void Scatter(Call& call, const Places& places, const Input& values,
             bool accumulate) {
  const Tensor source =
      WithoutLeadingOnes(ToTensor(call, values, places.table.dtype));
  Emit(call, Op::kScatter, places,
       Read(Must(Broadcast(source, places.shape()))), Update(places.table),
       accumulate);
}

// The place of each element among the true ones of `mask`, within [0, count).
Tensor RankAmongTrue(Call& call, const Tensor& mask, int64_t count) {
  Require(count > 0);
  const Tensor ranks = call.Temporary(DType::kI64, mask.shape);
  const Tensor flat = Must(Reshape(ranks, {ElementCount(mask.shape)}));
  Copy(call, mask, ranks);
  Scan(call, Reduction::kSum, flat, 0, flat);
  Map(call, Function::kSub, {ranks, 1}, ranks);
  // Ranks past the last value stay, and fail the run as they do in PyTorch.
  Map(call, Function::kMaximum, {ranks, 0}, ranks);
  return ranks;
}

// x[:, mask] = values, where the mask's axes start at `first`. The values have
// one axis in place of the mask's.
void PutWhere(Call& call, Tensor mask, size_t first, bool accumulate) {
  const Tensor x = call.In(0);
  const Tensor y = call.Result();
  Require(first + mask.rank() <= x.rank());
  const size_t rank = x.rank() - mask.rank() + 1;
  Tensor values = WithoutLeadingOnes(call.In("values"));
  Require(values.rank() <= rank);
  while (values.rank() < rank) values = Unsqueeze(values, 0);
  if (values.shape[first] == 1) {
    values = Select(values, first, 0);
    for (size_t i = 0; i < mask.rank(); ++i) values = Unsqueeze(values, first);
  } else {
    Indices indices(first);
    indices.emplace_back(RankAmongTrue(call, mask, values.shape[first]));
    const Places places = Advanced(values, indices, false);
    values = call.Temporary(values.dtype, places.shape());
    Gather(call, places, values);
  }
  while (first + mask.rank() < x.rank()) mask = Unsqueeze(mask, mask.rank());
  MaskedFill(call, mask, values, accumulate ? Input(0) : Input(x), y);
  if (accumulate) Map(call, Function::kAdd, {x, y}, y);
}

void LowerIndexPut(Call& call) {
  const Indices indices = call.OptionalList("indices");
  const bool accumulate = call.Flag("accumulate");
  const auto present = [](const auto& index) { return index.has_value(); };
  const auto first = llvm::find_if(indices, present);
  if (llvm::count_if(indices, present) == 1 &&
      ((*first)->dtype == DType::kBool || (*first)->dtype == DType::kU8)) {
    return PutWhere(call, **first, first - indices.begin(), accumulate);
  }
  Scatter(call, Advanced(CopyOfSelf(call), indices, true), call.In("values"),
          accumulate);
}

void LowerMaskedScatter(Call& call) {
  const Tensor y = call.Result();
  const Tensor mask = Must(Broadcast(call.In("mask"), y.shape));
  const int64_t count = ElementCount(call.In("source").shape);
  const Tensor source = ReshapeOrCopy(call, call.In("source"), {count});
  Gather(call, Advanced(source, {RankAmongTrue(call, mask, count)}, false), y);
  MaskedFill(call, mask, y, call.In(0), y);
}

void LowerGather(Call& call) {
  // An empty index may have any rank.
  if (ElementCount(call.Expected().shape) == 0)
    return Fill(call, call.Result(), 0);
  const Tensor x = AtLeast1d(call.In(0));
  Gather(call,
         AlongAxis(x, call.Axis("dim", x.rank()), AtLeast1d(call.In("index"))),
         call.Result());
}

// As if the input were flat.
void LowerTake(Call& call) {
  const Tensor x = call.In(0);
  const Tensor flat = ReshapeOrCopy(call, x, {ElementCount(x.shape)});
  Gather(call, Advanced(flat, {call.In(1)}, true), call.Result());
}

void LowerTakeAlongDim(Call& call) {
  if (!call.Has("dim")) return LowerTake(call);
  const Tensor x = call.In(0);
  const Tensor y = call.Result();
  const size_t axis = call.Axis("dim", x.rank());
  Require(y.rank() == x.rank());
  Dims shape = y.shape;
  shape[axis] = x.shape[axis];
  Places places = AlongAxis(Must(Broadcast(x, shape)), axis,
                            Must(Broadcast(call.In("indices"), y.shape)));
  places.wrap_negative = true;
  Gather(call, places, y);
}

void LowerScatter(Call& call) {
  const llvm::StringRef reduce = call.Text("reduce", "");
  Require((reduce.empty() || reduce == "add" || reduce == "sum") &&
          call.Flag("include_self", true));
  const Tensor y = AtLeast1d(CopyOfSelf(call));
  const Tensor index = AtLeast1d(call.In("index"));
  const Input values =
      call.Has("src") ? Input(Corner(AtLeast1d(call.In("src")), index.shape))
                      : Input(call.Number("value"));
  Scatter(call, AlongAxis(y, call.Axis("dim", y.rank()), index), values,
          !reduce.empty() || call.node().name.contains("add"));
}

void LowerIndexAdd(Call& call) {
  Tensor source = call.In("source");
  if (const Scalar alpha = call.Number("alpha", 1); alpha.real != 1) {
    const Tensor scaled = call.Temporary(source.dtype, source.shape);
    Map(call, Function::kMul, {source, alpha}, scaled);
    source = scaled;
  }
  Scatter(call, AlongVector(call, CopyOfSelf(call), false), source, true);
}

void LowerOneHot(Call& call) {
  const Tensor x = call.In(0);
  const Tensor y = call.Result();
  Fill(call, y, 0);
  Require(y.rank() > 0);
  Scatter(call, AlongAxis(y, y.rank() - 1, Unsqueeze(x, x.rank())), 1, false);
}

void LowerEmbeddingBackward(Call& call) {
  const Tensor dw = call.Result();
  const Indices indices = {call.In("indices")};
  Require(dw.rank() == 2);
  Fill(call, dw, 0);
  Scatter(call, Advanced(dw, indices, false), call.In(0), true);
  if (call.Flag("scale_grad_by_freq")) {
    const Tensor counts = call.Temporary(DType::kI64, {dw.shape[0]});
    Fill(call, counts, 0);
    Scatter(call, Advanced(counts, indices, false), 1, true);
    Map(call, Function::kMaximum, {counts, 1}, counts);
    Map(call, Function::kDiv, {dw, Unsqueeze(counts, 1)}, dw);
  }
  const int64_t padding = call.Int("padding_idx");
  if (padding >= 0 && padding < dw.shape[0]) {
    Fill(call, Select(dw, 0, padding), 0);
  }
}

// Each gradient goes to its maximum's place in its plane of `axes` axes.
void MaxPoolBackward(Call& call, size_t axes) {
  const Tensor dx = call.Result();
  const Tensor index = call.In("indices");
  Require(dx.rank() > axes && index.rank() == dx.rank());
  const size_t planes = dx.rank() - axes;
  Dims shape(dx.shape.begin(), dx.shape.begin() + planes);
  shape.append(axes, 1);
  shape.push_back(ElementCount(std::span<const int64_t>(dx.shape).last(axes)));
  const Tensor flat = Must(Reshape(dx, shape));
  std::ranges::copy(index.shape, shape.begin());
  Fill(call, dx, 0);
  Scatter(call, {Must(Broadcast(flat, shape)), {index}}, call.In(0), true);
}

}  // namespace

void AddIndexRules(Rules& rules) {
  rules.Add("embedding", [](Call& call) {
    Gather(call, Advanced(call.In("weight"), {call.In("indices")}, false),
           call.Result());
  });
  rules.Add("index _unsafe_index", [](Call& call) {
    Gather(call, Advanced(call.In(0), call.OptionalList("indices"), true),
           call.Result());
  });
  rules.Add("index_select", [](Call& call) {
    Gather(call, AlongVector(call, call.In(0), false), call.Result());
  });
  rules.Add("gather", LowerGather);
  rules.Add("take", LowerTake);
  rules.Add("take_along_dim", LowerTakeAlongDim);
  rules.Add("index_put _unsafe_index_put _index_put_impl", LowerIndexPut);
  rules.Add("masked_scatter", LowerMaskedScatter);
  rules.Add("scatter scatter_add scatter_reduce", LowerScatter);
  rules.Add("index_copy", [](Call& call) {
    Scatter(call, AlongVector(call, CopyOfSelf(call), false), call.In("source"),
            false);
  });
  rules.Add("index_fill", [](Call& call) {
    Scatter(call, AlongVector(call, CopyOfSelf(call), true),
            call.TensorOrNumber("value"), false);
  });
  rules.Add("index_add", LowerIndexAdd);
  rules.Add("one_hot", LowerOneHot);
  rules.Add("embedding_dense_backward", LowerEmbeddingBackward);
  for (const size_t axes : {2, 3}) {
    rules.Add(
        Format(
            "max_pool{0}d_with_indices_backward adaptive_max_pool{0}d_backward",
            axes),
        [axes](Call& call) { MaxPoolBackward(call, axes); });
  }
}

}  // namespace memplan::pt2
