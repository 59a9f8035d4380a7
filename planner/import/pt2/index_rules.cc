// Reading and writing at places that tensors name.

#include <algorithm>

#include "llvm/ADT/STLExtras.h"
#include "planner/import/pt2/rules.h"

namespace memplan::pt2 {
namespace {

using Indices = std::vector<OptionalTensor>;

IndexOptions Wrapping(bool accumulate = false) {
  return {.wrap_negative = true, .accumulate = accumulate};
}

// index_select and its kin: a vector of places along `dim`.
Places AlongVector(const AtenCall& call, const Tensor& x) {
  const Tensor table = AtLeast1d(x);
  return SlicesAt(table, call.Axis("dim", table.rank()),
                  AtLeast1d(call.In("index")));
}

// An assigned value may have more leading axes of extent 1 than its target.
Tensor WithoutLeadingOnes(Tensor x) {
  while (x.rank() > 0 && x.shape[0] == 1) x = Select(x, 0, 0);
  return x;
}

void Scatter(AtenCall& call, const Places& places, const Input& values,
             const IndexOptions& options = {}) {
  call.Scatter(WithoutLeadingOnes(call.ToTensor(values, places.table.dtype)),
               places, options);
}

// The place of each element among the true ones of `mask`, within [0, count).
Tensor RankAmongTrue(AtenCall& call, const Tensor& mask, int64_t count) {
  Require(count > 0);
  const Tensor ranks = call.Temporary(DType::kI64, mask.shape);
  const Tensor flat = ViewAs(ranks, {ElementCount(mask.shape)});
  call.Copy(mask, ranks);
  call.Scan(Reduction::kSum, flat, 0, flat);
  call.Map(Function::kSub, {ranks, 1}, ranks);
  // Ranks past the last value stay, and fail the run as they do in PyTorch.
  call.Map(Function::kMaximum, {ranks, 0}, ranks);
  return ranks;
}

// x[:, mask] = values, where the mask's axes start at `first`. The values have
// one axis in place of the mask's.
void PutWhere(AtenCall& call, Tensor mask, size_t first, bool accumulate) {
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
    const Places places =
        SlicesAt(values, first, RankAmongTrue(call, mask, values.shape[first]));
    values = call.Temporary(values.dtype, places.shape());
    call.Gather(places, values);
  }
  while (first + mask.rank() < x.rank()) mask = Unsqueeze(mask, mask.rank());
  call.MaskedFill(mask, values, accumulate ? Input(0) : Input(x), y);
  if (accumulate) call.Map(Function::kAdd, {x, y}, y);
}

void LowerIndexPut(AtenCall& call) {
  const Indices indices = call.OptionalList("indices");
  const bool accumulate = call.Flag("accumulate");
  const auto present = [](const auto& index) { return index.has_value(); };
  const auto first = llvm::find_if(indices, present);
  if (llvm::count_if(indices, present) == 1 &&
      ((*first)->dtype == DType::kBool || (*first)->dtype == DType::kU8)) {
    return PutWhere(call, **first, first - indices.begin(), accumulate);
  }
  Scatter(call, Indexed(call.CopyOfSelf(), indices), call.In("values"),
          Wrapping(accumulate));
}

// As if the input were flat.
void LowerTake(AtenCall& call) {
  const Tensor x = call.In(0);
  const Tensor flat = call.ReshapeOrCopy(x, {ElementCount(x.shape)});
  call.Gather(Indexed(flat, {call.In(1)}), call.Result(), Wrapping());
}

void LowerTakeAlongDim(AtenCall& call) {
  if (!call.Has("dim")) return LowerTake(call);
  const Tensor x = call.In(0);
  const Tensor y = call.Result();
  const size_t axis = call.Axis("dim", x.rank());
  Require(y.rank() == x.rank());
  Dims shape = y.shape;
  shape[axis] = x.shape[axis];
  const Places places = ElementsAt(BroadcastTo(x, shape), axis,
                                   BroadcastTo(call.In("indices"), y.shape));
  call.Gather(places, y, Wrapping());
}

void LowerScatter(AtenCall& call) {
  const llvm::StringRef reduce = call.Text("reduce", "");
  Require((reduce.empty() || reduce == "add" || reduce == "sum") &&
          call.Flag("include_self", true));
  const Tensor y = AtLeast1d(call.CopyOfSelf());
  const Tensor index = AtLeast1d(call.In("index"));
  const Input values =
      call.Has("src") ? Input(Corner(AtLeast1d(call.In("src")), index.shape))
                      : Input(call.Number("value"));
  Scatter(call, ElementsAt(y, call.Axis("dim", y.rank()), index), values,
          {.accumulate = !reduce.empty() || call.node().name.contains("add")});
}

void LowerEmbeddingBackward(AtenCall& call) {
  const Tensor dw = call.Result();
  const Indices indices = {call.In("indices")};
  Require(dw.rank() == 2);
  call.Fill(dw, 0);
  Scatter(call, Indexed(dw, indices), call.In(0), {.accumulate = true});
  if (call.Flag("scale_grad_by_freq")) {
    const Tensor counts = call.Temporary(DType::kI64, {dw.shape[0]});
    call.Fill(counts, 0);
    Scatter(call, Indexed(counts, indices), 1, {.accumulate = true});
    call.Map(Function::kMaximum, {counts, 1}, counts);
    call.Map(Function::kDiv, {dw, Unsqueeze(counts, 1)}, dw);
  }
  const int64_t padding = call.Int("padding_idx");
  if (padding >= 0 && padding < dw.shape[0]) {
    call.Fill(Select(dw, 0, padding), 0);
  }
}

// Each gradient goes to its maximum's place in its plane of `axes` axes.
void MaxPoolBackward(AtenCall& call, size_t axes) {
  const Tensor dx = call.Result();
  const Tensor index = call.In("indices");
  Require(dx.rank() > axes && index.rank() == dx.rank());
  const size_t planes = dx.rank() - axes;
  Dims shape(dx.shape.begin(), dx.shape.begin() + planes);
  shape.append(axes, 1);
  shape.push_back(ElementCount(std::span<const int64_t>(dx.shape).last(axes)));
  const Tensor flat = ViewAs(dx, shape);
  std::ranges::copy(index.shape, shape.begin());
  call.Fill(dx, 0);
  Scatter(call, {BroadcastTo(flat, shape), {index}}, call.In(0),
          {.accumulate = true});
}

}  // namespace

void AddIndexRules(Rules& rules) {
  rules.Add("embedding", [](AtenCall& call) {
    call.Gather(Indexed(call.In("weight"), {call.In("indices")}),
                call.Result());
  });
  rules.Add("index _unsafe_index", [](AtenCall& call) {
    call.Gather(Indexed(call.In(0), call.OptionalList("indices")),
                call.Result(), Wrapping());
  });
  rules.Add("index_select", [](AtenCall& call) {
    call.Gather(AlongVector(call, call.In(0)), call.Result());
  });
  rules.Add("gather", [](AtenCall& call) {
    // An empty index may have any rank.
    if (ElementCount(call.Expected().shape) == 0)
      return call.Fill(call.Result(), 0);
    const Tensor x = AtLeast1d(call.In(0));
    call.Gather(
        ElementsAt(x, call.Axis("dim", x.rank()), AtLeast1d(call.In("index"))),
        call.Result());
  });
  rules.Add("take", LowerTake);
  rules.Add("take_along_dim", LowerTakeAlongDim);
  rules.Add("index_put _unsafe_index_put _index_put_impl", LowerIndexPut);
  rules.Add("masked_scatter", [](AtenCall& call) {
    const Tensor y = call.Result();
    const Tensor mask = BroadcastTo(call.In("mask"), y.shape);
    const int64_t count = ElementCount(call.In("source").shape);
    const Tensor source = call.ReshapeOrCopy(call.In("source"), {count});
    call.Gather(Indexed(source, {RankAmongTrue(call, mask, count)}), y);
    call.MaskedFill(mask, y, call.In(0), y);
  });
  rules.Add("scatter scatter_add scatter_reduce", LowerScatter);
  rules.Add("index_copy", [](AtenCall& call) {
    Scatter(call, AlongVector(call, call.CopyOfSelf()), call.In("source"));
  });
  rules.Add("index_fill", [](AtenCall& call) {
    Scatter(call, AlongVector(call, call.CopyOfSelf()),
            call.TensorOrNumber("value"), Wrapping());
  });
  rules.Add("index_add", [](AtenCall& call) {
    Tensor source = call.In("source");
    if (const Scalar alpha = call.Number("alpha", 1); alpha.real != 1) {
      source = call.Apply(Function::kMul, {source, alpha}, source.dtype);
    }
    Scatter(call, AlongVector(call, call.CopyOfSelf()), source,
            {.accumulate = true});
  });
  rules.Add("one_hot", [](AtenCall& call) {
    const Tensor x = call.In(0);
    const Tensor y = call.Result();
    call.Fill(y, 0);
    Require(y.rank() > 0);
    Scatter(call, ElementsAt(y, y.rank() - 1, Unsqueeze(x, x.rank())), 1);
  });
  rules.Add("embedding_dense_backward", LowerEmbeddingBackward);
  rules.Add("max_pool2d_with_indices_backward adaptive_max_pool2d_backward",
            MaxPoolBackward, /*axes=*/2);
  rules.Add("max_pool3d_with_indices_backward adaptive_max_pool3d_backward",
            MaxPoolBackward, /*axes=*/3);
}

}  // namespace memplan::pt2
