// The shapes that TFLite Micro's kernels give their results at load.

#include <algorithm>
#include <limits>

#include "llvm/Support/MathExtras.h"
#include "planner/import/tflite/model.h"
#include "planner/import/tflite/model_generated.h"
#include "schema/support/error.h"

namespace memplan::tflite {
namespace {

// Leaves room to add up the sizes of as many tensors as a file can hold.
constexpr int64_t kMaxElements = int64_t{1} << 36;
constexpr size_t kMaxRewrittenAxes = 64;

using Axes = llvm::ArrayRef<int64_t>;
// Nothing where the kernel would refuse its operands.
using Rewritten = std::optional<Dims>;

std::optional<int64_t> Count(Axes shape) {
  int64_t count = 1;
  for (const int64_t extent : shape) {
    if (extent < 0 || llvm::MulOverflow(count, extent, count) ||
        count > kMaxElements) {
      return std::nullopt;
    }
  }
  return count;
}

Dims Join(std::initializer_list<Axes> parts) {
  Dims joined;
  for (const Axes part : parts) joined.append(part.begin(), part.end());
  return joined;
}

Rewritten Reshaped(const OperatorInfo& op, Axes input, Dims output) {
  // Old converters wrote a scalar's shape as [0].
  if (op.inputs.size() == 1 && output == Dims{0}) return Dims();
  auto* const open = std::ranges::find(output, -1);
  if (open == output.end()) return std::nullopt;
  *open = 1;
  const int64_t others = Count(output).value_or(0);
  if (others == 0) return std::nullopt;
  *open = *Count(input) / others;
  return output;
}

Rewritten Gathered(const wire::Gather* options, Axes table, Axes indices) {
  int64_t axis = options != nullptr ? options->axis() : 0;
  int64_t batch = options != nullptr ? options->batch_axes() : 0;
  if (axis < 0) axis += std::ssize(table);
  if (batch < 0) batch += std::ssize(indices);
  if (batch < 0 || batch > axis || axis >= std::ssize(table) ||
      batch > std::ssize(indices)) {
    return std::nullopt;
  }
  return Join({table.take_front(axis), indices.drop_front(batch),
               table.drop_front(axis + 1)});
}

Rewritten GatheredNd(Axes table, Axes indices) {
  if (indices.empty() || indices.back() > std::ssize(table)) {
    return std::nullopt;
  }
  return Join({indices.drop_back(), table.drop_front(indices.back())});
}

// Axes that the stored shape has beyond the table's stay.
Rewritten LookedUp(Axes ids, Axes table, Axes output) {
  if (ids.size() != 1 || table.size() < 2 || output.size() < table.size()) {
    return std::nullopt;
  }
  return Join({ids, table.drop_front(), output.drop_front(table.size())});
}

Rewritten Multiplied(const wire::BatchMatmul* options, Axes left, Axes right) {
  if (left.size() < 2 || right.size() < 2) return std::nullopt;
  Dims shape(std::max(left.size(), right.size()), 1);
  for (const Axes side : {left, right}) {
    for (size_t i = 0; i < side.size(); ++i) {
      int64_t& extent = shape[shape.size() - side.size() + i];
      if (extent == 1) extent = side[i];
    }
  }
  const bool flip_left = options != nullptr && options->transpose_left();
  const bool flip_right = options != nullptr && options->transpose_right();
  shape[shape.size() - 2] = left[left.size() - (flip_left ? 1 : 2)];
  shape[shape.size() - 1] = right[right.size() - (flip_right ? 2 : 1)];
  return shape;
}

Rewritten Pooled(const wire::Pool& pool, Axes image) {
  if (pool.stride_height() <= 0 || pool.stride_width() <= 0) {
    return std::nullopt;
  }
  const auto slide = [&](int64_t extent, int64_t window, int64_t stride) {
    return (extent + stride -
            (pool.padding() == wire::Padding::kSame ? 1 : window)) /
           stride;
  };
  return Dims{
      image[0], slide(image[1], pool.window_height(), pool.stride_height()),
      slide(image[2], pool.window_width(), pool.stride_width()), image[3]};
}

Rewritten OfImage(const OperatorInfo& op, Axes image) {
  constexpr int64_t kMaxBlock = 1 << 12;
  if (const auto* pool = op.table->options_as_Pool();
      pool != nullptr && op.Is("L2_POOL_2D")) {
    return Pooled(*pool, image);
  }
  if (const auto* options = op.table->options_as_DepthToSpace();
      options != nullptr && op.Is("DEPTH_TO_SPACE")) {
    const int64_t b = options->block();
    if (b <= 0 || b > kMaxBlock) return std::nullopt;
    return Dims{image[0], image[1] * b, image[2] * b, image[3] / b / b};
  }
  if (const auto* options = op.table->options_as_SpaceToDepth();
      options != nullptr && op.Is("SPACE_TO_DEPTH")) {
    const int64_t b = options->block();
    if (b <= 0 || b > kMaxBlock) return std::nullopt;
    return Dims{image[0], image[1] / b, image[2] / b, image[3] * b * b};
  }
  return std::nullopt;
}

Rewritten Rewrite(const Model& model, const OperatorInfo& op) {
  const TensorInfo* first = model.Input(op, 0);
  if (first == nullptr || !Count(first->shape)) return std::nullopt;
  const Axes a = first->shape;
  const Dims& output = model.tensors[op.outputs[0]].shape;
  if (op.Is("RESHAPE")) return Reshaped(op, a, output);
  const TensorInfo* second = model.Input(op, 1);
  if (second == nullptr) return a.size() == 4 ? OfImage(op, a) : std::nullopt;
  if (!Count(second->shape)) return std::nullopt;
  const Axes b = second->shape;
  if (op.Is("GATHER")) return Gathered(op.table->options_as_Gather(), a, b);
  if (op.Is("GATHER_ND")) return GatheredNd(a, b);
  if (op.Is("EMBEDDING_LOOKUP")) return LookedUp(a, b, output);
  if (op.Is("BATCH_MATMUL")) {
    return Multiplied(op.table->options_as_BatchMatmul(), a, b);
  }
  return std::nullopt;
}

bool HostCanHold(const Dims& shape) {
  return shape.size() <= kMaxRewrittenAxes &&
         std::ranges::all_of(shape, [](int64_t extent) {
           return extent <= std::numeric_limits<int32_t>::max();
         });
}

}  // namespace

llvm::Error SizeTensors(Model& model) {
  for (const SubgraphInfo& subgraph : model.subgraphs) {
    for (const OperatorInfo& op : subgraph.operators) {
      if (op.outputs.size() != 1) continue;
      const Rewritten shape = Rewrite(model, op);
      if (shape && HostCanHold(*shape)) {
        model.tensors[op.outputs[0]].shape = *shape;
      }
    }
  }
  for (TensorInfo& tensor : model.tensors) {
    const std::optional<int64_t> count = Count(tensor.shape);
    if (!count) {
      return BadInput(
          "tensor '{0}' cannot be sized: its shape {1} is negative or too "
          "large; convert the model with fixed shapes",
          tensor.name, FormatShape(tensor.shape));
    }
    tensor.bytes = tensor.home == Home::kConstant && !tensor.data.empty()
                       ? std::ssize(tensor.data)
                       : *count * ElementBytes(tensor.dtype);
  }
  return llvm::Error::success();
}

}  // namespace memplan::tflite
