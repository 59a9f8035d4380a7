// Weights of a few bits in blocks, which stay at the width that they are
// stored.

#include <algorithm>
#include <utility>

#include "llvm/Support/MathExtras.h"
#include "planner/import/onnx/compute/quantized.h"
#include "schema/limits.h"

namespace memplan::onnx {
namespace {

// A product dequantises this many weights at a time, unless that would take
// more than so many steps.
constexpr int64_t kSlabWeights = 1 << 16;
constexpr int64_t kMaxSlabs = 32;

int BitsOf(const OnnxCall& call) {
  const int64_t bits = call.Int("bits", 4);
  Require(bits == 2 || bits == 4 || bits == 8);
  return static_cast<int>(bits);
}

// The first `count` values in each row of bytes.
Tensor UnpackRows(OnnxCall& call, const Tensor& bytes, int bits, int64_t count,
                  DType dtype = DType::kU8) {
  Require(bytes.dtype == DType::kU8 &&
          count <= bytes.shape.back() * (8 / bits));
  if (bits == 8) return Slice(bytes, bytes.rank() - 1, 0, count);
  Dims shape = bytes.shape;
  shape.back() = count;
  Tensor values = call.Temporary(dtype, shape);
  UnpackBits(call, bytes, bits, values);
  return values;
}

// The weight is a blob, which the attributes describe.
void DeclareBlockProduct(OnnxCall& call) {
  Dims weight = {call.Int("K"), call.Int("N")};
  if (!call.Flag("transB", true)) std::swap(weight[0], weight[1]);
  call.DeclareShape(ProductShape(call.Shape(0), weight));
}

void LowerMatMulNBits(OnnxCall& call) {
  DeclareBlockProduct(call);
  const int bits = BitsOf(call);
  const int64_t depth = call.Int("K");
  const int64_t outputs = call.Int("N");
  const int64_t block = call.Int("block_size");
  Require(!call.Has(4) && !call.Flag("weight_prepacked") && depth > 0 &&
          outputs > 0 && block > 0 && block <= INT32_MAX && block % 8 == 0);
  const auto rows = [&](size_t input) {
    return call.ReshapeOrCopy(
        call.In(input), {outputs, ElementCount(call.Shape(input)) / outputs});
  };
  const Tensor weight = rows(1);
  const Tensor scales = rows(2);
  const OptionalTensor zeros =
      call.Has(3) ? OptionalTensor(rows(3)) : std::nullopt;
  const int64_t blocks = DivideUp(depth, block);
  Require(scales.shape[1] == blocks &&
          weight.shape[1] == blocks * (block * bits / 8));
  const Tensor y = call.Result();
  // Whole panels of outputs keep the product fast.
  const int64_t slab = RoundUp(
      std::max(DivideUp(kSlabWeights, depth), DivideUp(outputs, kMaxSlabs)),
      64);
  for (int64_t first = 0; first < outputs; first += slab) {
    const int64_t count = std::min(slab, outputs - first);
    const auto cut = [&](const Tensor& x, size_t axis = 0) {
      return Slice(x, axis, first, count);
    };
    QParams qparams{cut(scales), Scalar(1 << (bits - 1)), {1, block}};
    if (zeros) {
      qparams.zero_point = IsFloat(zeros->dtype)
                               ? cut(*zeros)
                               : UnpackRows(call, cut(*zeros), bits, blocks);
    }
    const Tensor reals = call.Temporary(y.dtype, {count, depth});
    DequantizeAffine(call, UnpackRows(call, cut(weight), bits, depth), qparams,
                     reals);
    MatmulOptions options;
    if (call.Has(5)) options.bias = cut(ViewAs(call.In(5), {outputs}));
    call.Product(call.In(0), Transpose(reals, 0, 1), cut(y, y.rank() - 1),
                 options);
  }
}

void LowerBlockGather(OnnxCall& call) {
  Dims shape = RankedShape(call, 0, 1);
  const Type type = call.TypeOf(0);
  // Bytes hold several narrower elements of the last axis.
  if (type == DType::kU8) {
    shape.back() = CheckedMul(shape.back(), Divide(8, call.Int("bits", 4)));
  }
  const size_t rank = shape.size();
  const size_t axis = call.Axis("gather_axis", rank, 0);
  const auto gathered = [&](Dims whole) {
    const Dims& indices = call.Shape(1);
    whole.insert(whole.erase(whole.begin() + axis), indices.begin(),
                 indices.end());
    return whole;
  };
  const Tensor y = call.Result(0, call.TypeOf(2), gathered(shape));
  Require(call.Axis("quantize_axis", rank, 1) == rank - 1 && axis < rank - 1);
  const auto gather = [&](const Tensor& table) {
    Require(table.rank() == rank);
    Tensor rows = call.Temporary(table.dtype, gathered(table.shape));
    call.Gather(SlicesAt(table, axis, call.In(1)), rows,
                {.wrap_negative = true});
    return rows;
  };
  // Only the rows that are wanted are unpacked, if each starts a byte.
  const auto integers = [&](size_t input, int64_t count) {
    const OnnxValue& table = call.ValueOf(input);
    if (!table.type.packed()) {
      return UnpackRows(call, gather(table.tensor), BitsOf(call), count);
    }
    const int bits = table.type.bits();
    Dims bytes = RankedShape(call, input, rank, rank);
    if (bytes.back() * bits % 8 != 0)
      return gather(StoredIntegers(call, input));
    bytes.back() = bytes.back() * bits / 8;
    return UnpackRows(call, gather(ViewAs(table.tensor, bytes)), bits, count,
                      IntegerFormOf(table.type).dtype);
  };
  const Tensor scales = gather(call.In(2));
  QParams qparams{.scale = scales, .block = Dims(y.rank(), 1)};
  qparams.block.back() = call.Int("block_size", 128);
  if (call.Has(3)) {
    qparams.zero_point = integers(3, scales.shape.back());
  } else if (!type.packed()) {
    qparams.zero_point = Scalar(1 << (BitsOf(call) - 1));
  }
  DequantizeAffine(call, integers(0, shape.back()), qparams, y);
}

int64_t GroupCount(int64_t whole, int64_t part) {
  if (part <= 0) Refuse("its group_size must be positive");
  return CheckedAdd(whole, part - 1) / part;
}

void SizePack(OnnxCall& call) {
  Dims shape = call.Shape(0);
  int64_t& extent = shape[call.Axis("axis", shape.size(), -1)];
  int64_t bits = call.Int("bits", 0);
  // A group is stored as one number, with a digit for each element.
  if (!call.HasAttribute("bits")) {
    const int64_t radix = call.Int("radix");
    if (radix < 2) Refuse("its radix must be at least 2");
    int64_t values = 1;
    for (int64_t i = 0; i < call.Int("group_size"); ++i) {
      values = CheckedMul(values, radix);
    }
    bits = llvm::Log2_64_Ceil(values);
    extent = GroupCount(extent, call.Int("group_size"));
  }
  const Type word = TypeAttribute(call, "output_type", DType::kU8);
  extent = GroupCount(CheckedMul(extent, bits), word.bits());
  call.Declare(0, word, shape);
}

}  // namespace

void AddLowBitRules(Rules& rules) {
  rules.Add("com.microsoft.MatMulNBits", LowerMatMulNBits);
  rules.Add("com.microsoft.GatherBlockQuantized", LowerBlockGather);
  rules.AddPlanned("com.microsoft.MatMulBnb4", DeclareBlockProduct);
  rules.AddPlanned("DequantizePacked", [](OnnxCall& call) {
    call.Declare(0, TypeAttribute(call, "output_dtype", DType::kF32),
                 call.Ints("shape"));
  });
  rules.AddPlanned("Pack", SizePack);
  rules.AddPlanned("Unpack", [](OnnxCall& call) {
    Dims shape = call.Shape(0);
    shape[call.Axis("axis", shape.size(), -1)] = call.ConstantNumber(1).integer;
    call.Declare(0, DType::kU8, shape);
  });
}

}  // namespace memplan::onnx
