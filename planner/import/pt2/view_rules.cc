// Operators that return views, always or when strides and types allow, and the
// `*_scatter` operators that write through the same views.

#include <algorithm>
#include <numeric>

#include "llvm/ADT/STLExtras.h"
#include "planner/import/pt2/rules.h"
#include "schema/limits.h"

namespace memplan::pt2 {
namespace {

// The view of `x` that a call's other arguments describe.
using ViewOf = Tensor (*)(AtenCall& call, const Tensor& x);

Tensor Same(AtenCall& /*call*/, const Tensor& x) { return x; }

// Conjugating a complex tensor sets a flag that our views lack.
Tensor SameIfReal(AtenCall& /*call*/, const Tensor& x) {
  Require(!IsOfKind<DTypeKind::kComplex>(x.dtype));
  return x;
}

Tensor Expanded(AtenCall& call, const Tensor& x) {
  return BroadcastTo(x, call.Expected().shape);
}

// A slice's bound counts from the end if negative, and stops at the ends.
int64_t ClampIndex(int64_t index, int64_t extent) {
  return std::clamp<int64_t>(index < 0 ? index + extent : index, 0, extent);
}

Tensor Sliced(AtenCall& call, const Tensor& x) {
  const size_t axis = call.Axis("dim", x.rank(), 0);
  const int64_t start = ClampIndex(call.Int("start", 0), x.shape[axis]);
  const int64_t end = ClampIndex(call.Int("end", INT64_MAX), x.shape[axis]);
  const int64_t step = call.Int("step", 1);
  Require(step > 0);
  return Slice(x, axis, start, end > start ? (end - start - 1) / step + 1 : 0,
               step);
}

// `count` elements from `start`, which counts from the end if negative.
Tensor Narrow(const Tensor& x, size_t axis, int64_t start, int64_t count) {
  const int64_t extent = x.shape[axis];
  const int64_t first = start < 0 ? start + extent : start;
  if (first < 0 || count < 0 || count > extent - first) {
    Refuse("{0} elements from index {1} lie outside axis {2} of shape {3}",
           count, start, axis, FormatShape(x.shape));
  }
  return Slice(x, axis, first, count);
}

Tensor Narrowed(AtenCall& call, const Tensor& x) {
  return Narrow(x, call.Axis("dim", x.rank()), call.Int("start"),
                call.Int("length"));
}

Tensor Selected(AtenCall& call, const Tensor& x) {
  const size_t axis = call.Axis("dim", x.rank());
  return Select(Narrow(x, axis, call.Int("index"), 1), axis, 0);
}

Tensor Permuted(AtenCall& call, const Tensor& x) {
  const Dims order = WrapAxes(call.Ints("dims"), x.rank());
  Require(order.size() == x.rank());
  return MoveToBack(x, order);
}

Tensor Transposed(AtenCall& call, const Tensor& x) {
  if (x.rank() == 0) return x;
  return Transpose(x, call.Axis(1, x.rank()), call.Axis(2, x.rank()));
}

Tensor Reversed(AtenCall& /*call*/, const Tensor& x) {
  Dims order(x.rank());
  std::iota(order.rbegin(), order.rend(), 0);
  return Permute(x, order);
}

Tensor MatrixTransposed(AtenCall& /*call*/, const Tensor& x) {
  return x.rank() < 2 ? x : Transpose(x, x.rank() - 2, x.rank() - 1);
}

Tensor Adjoint(AtenCall& call, const Tensor& x) {
  return MatrixTransposed(call, SameIfReal(call, x));
}

Tensor Moved(AtenCall& call, const Tensor& x) {
  if (x.rank() == 0) return x;
  const Dims from = WrapAxes(call.Ints("source"), x.rank());
  const Dims to = WrapAxes(call.Ints("destination"), x.rank());
  Require(from.size() == to.size());
  Dims order;
  int64_t next = 0;
  for (int64_t axis = 0; axis < std::ssize(x.shape); ++axis) {
    if (const auto* moved = llvm::find(to, axis); moved != to.end()) {
      order.push_back(from[moved - to.begin()]);
      continue;
    }
    while (llvm::is_contained(from, next)) ++next;
    order.push_back(next++);
  }
  return MoveToBack(x, order);
}

Tensor DiagonalOf(AtenCall& call, const Tensor& x) {
  const bool linalg = call.node().name == "linalg_diagonal";
  const Dims axes = WrapAxes(
      {call.Int("dim1", linalg ? -2 : 0), call.Int("dim2", linalg ? -1 : 1)},
      x.rank());
  return Diagonal(MoveToBack(x, axes), call.Int("offset", 0));
}

Tensor Unfolded(AtenCall& call, const Tensor& x) {
  Tensor view = AtLeast1d(x);
  const size_t axis = call.Axis("dimension", view.rank());
  const int64_t size = call.Int("size");
  const int64_t step = call.Int("step");
  Require(size >= 0 && size <= view.shape[axis] && step > 0);
  view.shape.push_back(size);
  view.strides.push_back(view.strides[axis]);
  view = Slice(view, axis, 0, (view.shape[axis] - size) / step + 1, step);
  return x.rank() == 0 ? Select(view, 0, 0) : view;
}

// The arguments describe the storage as the example had it, so they mean the
// same here only if the strides do; the offset is taken as relative.
Tensor Strided(AtenCall& call, const Tensor& x) {
  Tensor example = call.Example(0);
  const int64_t offset = call.Int("storage_offset", example.offset);
  Tensor view = x;
  view.shape = call.Ints("size");
  view.strides = call.Ints("stride");
  const auto in_range = [](int64_t n) { return n >= 0 && n <= kMaxBytes; };
  if (view.strides.size() != view.rank() || !CheckedElementCount(view.shape) ||
      !in_range(offset) || !llvm::all_of(view.strides, in_range)) {
    Refuse("its sizes, strides or offset are negative or overflow");
  }
  view.offset += offset - example.offset;
  example.offset = x.offset;
  if (ElementCount(view.shape) > 0 &&
      (ElementCount(x.shape) == 0 ||
       !SameElements(x.layout(), example.layout()))) {
    Refuse(
        "it addresses the storage of a tensor that was not dense when "
        "exported; export with contiguous example inputs, or clone it first");
  }
  return view;
}

Tensor AsReal(AtenCall& call, const Tensor& x) {
  return Reinterpret(Unsqueeze(x, x.rank()), call.Expected().dtype);
}

Tensor AsComplex(AtenCall& call, const Tensor& x) {
  Require(x.rank() > 0 && x.shape.back() == 2);
  return Select(Reinterpret(x, call.Expected().dtype), x.rank() - 1, 0);
}

Tensor ComplexPart(AtenCall& call, const Tensor& x) {
  if (x.dtype == call.Expected().dtype) return x;
  Require(ElementBytes(x.dtype) == 2 * ElementBytes(call.Expected().dtype));
  return Select(AsReal(call, x), x.rank(), call.node().name == "imag" ? 1 : 0);
}

// Our strides differ from the example's only downstream of a tensor that was
// not dense. If `may_copy`, we copy wherever the example did.
void LowerReshape(AtenCall& call, bool may_copy) {
  const Tensor x = call.In(0);
  const Dims& shape = call.Expected().shape;
  if (ElementCount(x.shape) != ElementCount(shape)) {
    Refuse("shape {0} cannot become {1}; check any values of --dim",
           FormatShape(x.shape), FormatShape(shape));
  }
  const bool copies = may_copy && !Reshape(call.Example(0), shape);
  if (const auto view = Reshape(x, shape); view && !copies) {
    return call.Return(*view);
  }
  const Tensor y = call.Result();
  if (const auto target = Reshape(y, x.shape)) {
    call.Copy(x, *target);
  } else {
    call.Copy(call.ReshapeOrCopy(x, shape), y);
  }
  if (!copies && !call.copies_views()) call.SetStandsInFor(x);
}

// Tracing takes a dynamic extent to be other than 1, and records no guard. The
// rest of the graph then has its axes numbered for the wrong rank.
void LowerSqueeze(AtenCall& call) {
  const Tensor x = call.In(0);
  std::vector<bool> named(x.rank(), !call.Has("dim"));
  for (const int64_t axis : call.Ints("dim")) {
    if (x.rank() > 0) named[WrapAxis(axis, x.rank())] = true;
  }
  Dims shape;
  for (size_t axis = 0; axis < x.rank(); ++axis) {
    if (!named[axis] || x.shape[axis] != 1) shape.push_back(x.shape[axis]);
  }
  if (shape.size() < call.Expected().rank()) {
    Refuse(
        "PyTorch squeezes {0} to {1}, but the export recorded {2}; give "
        "--dim a value that does not make that axis 1, or export with the axis "
        "fixed at 1",
        FormatShape(x.shape), FormatShape(shape),
        FormatShape(call.Expected().shape));
  }
  LowerReshape(call, /*may_copy=*/false);
}

void LowerView(AtenCall& call) {
  if (!call.Has("dtype")) return LowerReshape(call, /*may_copy=*/false);
  call.Return(Reinterpret(call.In(0), call.Expected().dtype));
}

// `to` and `contiguous` return their input unless they change something, which
// the result's description shows.
void LowerConversion(AtenCall& call) {
  const Program& program = call.importer().program();
  const Tensor& before = call.Example(0);
  const Tensor& after = call.Expected();
  // Such a tensor has the same strides in both formats, and `to` copies it.
  const bool ambiguous =
      call.node().name == "to" &&
      call.Text("memory_format", "").contains("channels_last") &&
      before.rank() > 0 && ElementCount(before.shape) == before.shape[0];
  if (call.Flag("copy") || ambiguous || before != after ||
      program.value(call.Id(0)).device !=
          program.value(call.node().results[0]).device) {
    call.CopyOfSelf();
  } else {
    call.Return(call.In(0));
  }
}

void LowerDropout(AtenCall& call) {
  Require(!call.Flag("train") || call.Real("p", 0) == 0);
  call.Return(call.In(0));
}

// Successive pieces, as long as the file says.
void Split(AtenCall& call, int64_t dim) {
  const Tensor x = call.In(0);
  Require(x.rank() > 0);
  const size_t axis = WrapAxis(dim, x.rank());
  int64_t start = 0;
  for (size_t i = 0; i < call.result_count(); ++i) {
    Require(call.Expected(i).rank() == x.rank());
    const int64_t count = call.Expected(i).shape[axis];
    Require(count <= x.shape[axis] - start);
    call.Return(Slice(x, axis, start, count), i);
    start += count;
  }
  Require(start == x.shape[axis]);
}

// Result i is `view`(input i, the result's shape).
void ViewEach(AtenCall& call,
              OptionalTensor (*view)(const Tensor&, llvm::ArrayRef<int64_t>)) {
  const std::vector<Tensor> inputs =
      call.Has("self") ? std::vector{call.In(0)} : call.List(0);
  for (size_t i = 0; i < inputs.size(); ++i) {
    call.Return(Must(view(inputs[i], call.Expected(i).shape)), i);
  }
}

void LowerMeshgrid(AtenCall& call) {
  const std::vector<Tensor> inputs = call.List(0);
  const bool swapped = call.Text("indexing", "ij") == "xy" && inputs.size() > 1;
  for (size_t i = 0; i < inputs.size(); ++i) {
    Dims shape(inputs.size(), 1);
    shape[swapped && i < 2 ? 1 - i : i] = ElementCount(inputs[i].shape);
    const Tensor line = ViewAs(inputs[i], shape);
    call.Return(BroadcastTo(line, call.Expected(i).shape), i);
  }
}

// Zeros, but for the gradient in the place of the forward operator's view.
void ViewBackward(AtenCall& call, ViewOf view) {
  const Tensor dx = call.Result();
  call.Fill(dx, 0);
  call.Copy(call.In(0), view(call, dx));
}

// A concatenation of zeros, the gradient and zeros, which writes nothing twice.
void LowerSliceBackward(AtenCall& call) {
  const Tensor dx = call.Result();
  const Tensor part = Sliced(call, dx);
  if (call.Int("step", 1) != 1 || ElementCount(part.shape) == 0) {
    return ViewBackward(call, Sliced);
  }
  const size_t axis = call.Axis("dim", dx.rank());
  const int64_t start = ClampIndex(call.Int("start", 0), dx.shape[axis]);
  const int64_t end = start + part.shape[axis];
  call.Copy(call.In(0), part);
  if (start > 0) call.Fill(Slice(dx, axis, 0, start), 0);
  if (end < dx.shape[axis]) {
    call.Fill(Slice(dx, axis, end, dx.shape[axis] - end), 0);
  }
}

}  // namespace

Tensor Reinterpret(Tensor x, DType dtype) {
  const int64_t from = ElementBytes(x.dtype);
  const int64_t to = ElementBytes(dtype);
  x.dtype = dtype;
  if (from == to) return x;
  Require(x.rank() > 0 && (x.strides.back() == 1 || x.shape.back() <= 1));
  const auto scale = [&](int64_t& count) {
    Require(count <= kMaxBytes / from && count * from % to == 0);
    count = count * from / to;
  };
  scale(x.offset);
  scale(x.shape.back());
  x.strides.back() = 1;
  for (size_t axis = 0; axis + 1 < x.rank(); ++axis) {
    if (x.shape[axis] > 1) scale(x.strides[axis]);
  }
  return x;
}

void AddViewRules(Rules& rules) {
  constexpr std::pair<const char*, ViewOf> kViews[] = {
      {"alias detach positive data resolve_neg", Same},
      {"conj _conj resolve_conj conj_physical", SameIfReal},
      {"expand expand_as broadcast_to", Expanded},
      {"slice", Sliced},
      {"narrow", Narrowed},
      {"select", Selected},
      {"permute", Permuted},
      {"transpose swapaxes swapdims", Transposed},
      {"t numpy_T", Reversed},
      {"mT", MatrixTransposed},
      {"mH adjoint matrix_H", Adjoint},
      {"movedim moveaxis", Moved},
      {"diagonal linalg_diagonal", DiagonalOf},
      {"unfold", Unfolded},
      {"as_strided", Strided},
      {"view_as_real", AsReal},
      {"view_as_complex", AsComplex},
      {"real imag", ComplexPart},
  };
  rules.AddRows(
      kViews,
      [](AtenCall& call, ViewOf view) { call.Return(view(call, call.In(0))); },
      Support::kView);
  constexpr std::pair<const char*, ViewOf> kScatters[] = {
      {"slice_scatter", Sliced},
      {"select_scatter", Selected},
      {"diagonal_scatter", DiagonalOf},
      {"as_strided_scatter", Strided},
  };
  rules.AddRows(kScatters, [](AtenCall& call, ViewOf view) {
    call.Copy(call.In("src"), view(call, call.CopyOfSelf()));
  });
  rules.Add("slice_backward", LowerSliceBackward);
  rules.Add("select_backward", ViewBackward, Selected);
  rules.Add("diagonal_backward", ViewBackward, DiagonalOf);
  rules.AddView("view view_as _unsafe_view _reshape_alias unflatten unsqueeze",
                LowerView);
  rules.AddView("squeeze", LowerSqueeze);
  rules.AddView("reshape reshape_as _reshape flatten", LowerReshape,
                /*may_copy=*/true);
  rules.AddView("ravel", [](AtenCall& call) {
    if (!IsContiguous(call.Example(0).layout())) call.SetCopiesViews();
    LowerReshape(call, /*may_copy=*/true);
  });
  rules.AddView("to type_as contiguous", LowerConversion);
  rules.AddView("dropout feature_dropout alpha_dropout feature_alpha_dropout",
                LowerDropout);
  rules.AddView(
      "split split_with_sizes chunk tensor_split unsafe_split unsafe_chunk "
      "unsafe_split_with_sizes",
      [](AtenCall& call) { Split(call, call.Int("dim", 0)); });
  rules.AddView("vsplit", Split, 0);
  rules.AddView("hsplit", [](AtenCall& call) {
    Split(call, call.In(0).rank() > 1 ? 1 : 0);
  });
  rules.AddView("dsplit", Split, 2);
  rules.AddView("unbind", [](AtenCall& call) {
    const Tensor x = call.In(0);
    const size_t axis = call.Axis("dim", x.rank(), 0);
    Require(x.shape[axis] == static_cast<int64_t>(call.result_count()));
    for (int64_t i = 0; i < x.shape[axis]; ++i) {
      call.Return(Select(x, axis, i), i);
    }
  });
  rules.AddView("atleast_1d atleast_2d atleast_3d", ViewEach, Reshape);
  rules.AddView("broadcast_tensors", ViewEach, Broadcast);
  rules.AddView("meshgrid", LowerMeshgrid);
}

}  // namespace memplan::pt2
