// The graph inside an XNNPACK delegate's blob, and what XNNPACK makes of it.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "llvm/ADT/SmallVector.h"
#include "llvm/Support/Error.h"
#include "planner/hosts/executorch/heap.h"
#include "planner/hosts/executorch/program.h"
#include "schema/limits.h"

namespace memplan::pte::xnnpack {

// The bytes of constants that lie outside the blob, by key.
using NamedSizes = std::map<std::string, int64_t>;

using Shape = llvm::SmallVector<int64_t, 6>;

// The types, as far as they differ in memory. kDynamic8 is quantised at run
// time, and kInt32 is a bias or an index.
enum class Type : uint8_t {
  kF32,
  kF16,
  kInt8,
  kDynamic8,
  kInt4,
  kInt32,
};

constexpr int64_t BytesOf(Type type, int64_t elements) {
  switch (type) {
    case Type::kF32:
    case Type::kInt32:
      return 4 * elements;
    case Type::kF16:
      return 2 * elements;
    case Type::kInt4:
      return DivideUp(elements, 2);
    case Type::kInt8:
    case Type::kDynamic8:
      break;
  }
  return elements;
}

struct Value {
  Type type = Type::kF32;
  // Images are NHWC.
  Shape shape;
  // In the blob's shape. XNNPACK never gives a value less room than that.
  int64_t stored_elements = 0;
  bool constant = false;
  // A constant that XNNPACK converted, and keeps.
  bool copied = false;
  // Of the delegate's call, which supplies its memory.
  std::optional<uint32_t> argument;
  bool is_output = false;
  // For kDynamic8, the last axes that share a scale.
  int64_t token_axes = 1;
  // For weights quantised in groups, how many share a scale.
  int64_t group_size = 0;
  // Of scales that the blob has as floats, and that loading converts.
  int64_t float_scales = 0;

  int64_t elements() const { return CappedProduct(shape); }
  bool in_workspace() const { return !constant && !argument; }
};

enum class Kind : uint8_t {
  kUnary,
  kClamp,
  kBinary,
  // Minimum or maximum.
  kBound,
  kCopy,
  kSoftmax,
  // To kDynamic8.
  kQuantise,
  kLinear,
  kMatmul,
  kConv,
  kTransposedConv,
  kAveragePool,
  kMaxPool,
  kArgMaxPool,
  kMean,
  kResize,
  kPad,
  kReshape,
  kTranspose,
  kSlice,
  kConcat,
};

// Along the rows or the columns of an image.
struct Window {
  int64_t size = 1;
  int64_t stride = 1;
  int64_t dilation = 1;
  // On both sides together.
  int64_t padding = 0;
  // Added to a transposed convolution's result.
  int64_t extra = 0;
};

struct Node {
  Kind kind = Kind::kUnary;
  // Indices of values. A product has its input, its weights and perhaps a bias.
  llvm::SmallVector<uint32_t, 3> inputs;
  llvm::SmallVector<uint32_t, 1> outputs;
  std::array<Window, 2> windows;
  // A product has `groups` matrices of weights, each `depth` by `width`.
  int64_t groups = 1;
  int64_t depth = 1;
  int64_t width = 1;
  // The weights' last two axes are depth and width, in this order.
  bool depth_first = false;
  bool keeps_axes = false;
  // A pad that a convolution can do by itself.
  bool pads_image_with_zeros = false;
  // A transposition's order, a new shape or size, a slice's offsets, what a pad
  // adds, or the axis of a concatenation.
  Shape axes;
  // Of a slice.
  Shape sizes;
  // A product that quantises its input by itself.
  bool quantises = false;
  // Of a function that became a table: what computing that table takes.
  int64_t tabulating_bytes = 0;
};

struct Graph {
  // In XNNPACK's order, which breaks ties in its planner.
  std::vector<Value> values;
  // Each reads only constants, inputs and what earlier ones wrote.
  std::vector<Node> nodes;
  NamedSizes named;
};

// An error says why the blob cannot be read. Constants' data is not looked at.
llvm::Expected<Graph> ReadGraph(std::span<const std::byte> blob,
                                Budget& budget);

// Gives the inputs the shapes of a call's arguments, and the other values those
// that follow. Without arguments, the inputs keep the blob's shapes.
llvm::Error InferShapes(Graph& graph, std::span<const Shape> arguments);

// Removes the nodes that XNNPACK does. It needs the shapes.
llvm::Error Fuse(Graph& graph, Budget& budget);

// On x86-64, resizing and quantising products have no kernels for f16. They,
// and all that follows from them, run in f32.
void WidenHalves(Graph& graph);

}  // namespace memplan::pte::xnnpack
