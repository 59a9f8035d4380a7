#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <map>
#include <utility>

#include "llvm/ADT/STLExtras.h"
#include "llvm/Support/Endian.h"
#include "planner/hosts/executorch/tables.h"
#include "planner/hosts/executorch/xnnpack_generated.h"
#include "planner/hosts/executorch/xnnpack_graph.h"
#include "schema/support/error.h"

namespace memplan::pte::xnnpack {
namespace {

constexpr size_t kMostAxes = 6;
constexpr uint32_t kNoValue = std::numeric_limits<uint32_t>::max();
// Of a value.
constexpr uint32_t kInputFlag = 1;
constexpr uint32_t kOutputFlag = 2;
// Of a node.
constexpr uint32_t kTransposedFlag = 1;
constexpr uint32_t kSamplingFlags = 4 | 8;
constexpr uint32_t kKeepAxesFlag = 64;

// A header, if there is one, says where the FlatBuffer lies. It is copied,
// since it need not be aligned.
llvm::Expected<std::vector<uint8_t>> GraphBytes(std::span<const std::byte> blob,
                                                Budget& budget) {
  using llvm::support::endian::read32le;
  constexpr size_t kHeaderBytes = 30;
  constexpr size_t kOffsetAt = 10;
  constexpr size_t kSizeAt = 14;
  const auto is = [&](const char* identifier) {
    return blob.size() >= kHeaderBytes &&
           std::memcmp(&blob[4], identifier, 4) == 0;
  };
  if (is("XH00")) {
    const size_t offset = read32le(&blob[kOffsetAt]);
    const size_t size = read32le(&blob[kSizeAt]);
    if (offset + size > blob.size()) return BadInput("it is truncated");
    blob = blob.subspan(offset, size);
  }
  if (!is("XN00") && !is("XN01")) return BadInput("its format is unknown");
  MEMPLAN_RETURN_IF_ERROR(budget.Check(blob.size()));
  const auto* const begin = reinterpret_cast<const uint8_t*>(blob.data());
  if (blob.size() < FLATBUFFERS_MAX_BUFFER_SIZE) {
    std::vector<uint8_t> bytes(begin, begin + blob.size());
    flatbuffers::Verifier verifier(bytes.data(), bytes.size());
    if (xnn::VerifyGraphBuffer(verifier)) return bytes;
  }
  return BadInput("it is damaged");
}

llvm::Expected<Type> TypeOf(int16_t number) {
  using enum Type;
  static const std::map<int, Type> types = {
      {1, kF32},      {2, kF16},   {3, kInt8},  {4, kInt8},
      {5, kInt32},    {6, kInt8},  {7, kInt32}, {8, kInt4},
      {9, kDynamic8}, {10, kInt4}, {12, kInt32}};
  const auto found = types.find(number);
  if (found == types.end()) return BadInput("type {0} is unknown", number);
  return found->second;
}

llvm::Expected<Shape> ShapeOf(const flatbuffers::Vector<uint32_t>* axes) {
  if (VectorLength(axes) > kMostAxes) return BadInput("it has too many axes");
  if (axes == nullptr) return Shape();
  return Shape(axes->begin(), axes->end());
}

template <typename T>
std::array<Window, 2> WindowsOf(const T& table) {
  std::array<Window, 2> windows = {
      Window{.size = table.height(),
             .stride = table.height(),
             .padding = int64_t{table.top()} + table.bottom()},
      Window{.size = table.width(),
             .stride = table.width(),
             .padding = int64_t{table.left()} + table.right()}};
  if constexpr (requires { table.row_stride(); }) {
    windows[0].stride = table.row_stride();
    windows[1].stride = table.column_stride();
    // An average pool leaves them out.
    windows[0].dilation = std::max(table.row_dilation(), 1U);
    windows[1].dilation = std::max(table.column_dilation(), 1U);
  }
  return windows;
}

class GraphReader {
 public:
  llvm::Expected<Graph> Read(const xnn::Graph& root) {
    for (uint32_t i = 0; i < VectorLength(root.values()); ++i) {
      MEMPLAN_RETURN_IF_ERROR(AddValue(*root.values()->Get(i)));
    }
    for (uint32_t i = 0; i < VectorLength(root.nodes()); ++i) {
      MEMPLAN_RETURN_IF_ERROR(AddNode(*root.nodes()->Get(i)));
    }
    for (uint32_t i = 0; i < VectorLength(root.constants()); ++i) {
      const xnn::Constant& constant = *root.constants()->Get(i);
      if (constant.key() == nullptr) continue;
      if (std::cmp_greater(constant.bytes(), kTooManyBytes)) {
        return BadInput("its sizes overflow");
      }
      graph_.named[Text(constant.key())] =
          static_cast<int64_t>(constant.bytes());
    }
    return std::move(graph_);
  }

 private:
  llvm::Error AddValue(const xnn::Value& table) {
    const xnn::QuantisedTensor* quantised = table.content_as_QuantisedTensor();
    const xnn::Tensor* const tensor =
        quantised != nullptr ? quantised->tensor() : table.content_as_Tensor();
    if (tensor == nullptr || HasFieldAfter(*tensor, xnn::Tensor::VT_ID) ||
        (quantised != nullptr &&
         quantised->scaling_type() > xnn::Scaling::MAX)) {
      return BadInput("a value is of an unknown kind");
    }
    Value value{.constant = tensor->constant() != 0,
                .is_output = (tensor->flags() & kOutputFlag) != 0};
    MEMPLAN_ASSIGN_OR_RETURN(value.type, TypeOf(tensor->type()));
    MEMPLAN_ASSIGN_OR_RETURN(value.shape, ShapeOf(tensor->shape()));
    value.stored_elements = value.elements();
    if (tensor->flags() != 0) value.argument = tensor->argument();
    if (quantised != nullptr) {
      if (const auto* tokens = quantised->scaling_as_PerToken()) {
        value.token_axes = std::max(tokens->token_axes(), 0);
      } else if (const auto* groups = quantised->scaling_as_PerGroup()) {
        value.group_size = std::max(groups->group_size(), 1);
        value.float_scales = VectorLength(groups->scales());
      }
    }
    index_of_.try_emplace(tensor->id(), graph_.values.size());
    written_.push_back(value.constant || (tensor->flags() & kInputFlag) != 0);
    graph_.values.push_back(std::move(value));
    return llvm::Error::success();
  }

  // Adds the node, after checking what all tables have in common.
  template <typename T>
  llvm::Error Add(Node node, const T& table, llvm::ArrayRef<uint32_t> input_ids,
                  uint32_t known_flags = 0,
                  flatbuffers::voffset_t last = T::VT_FLAGS) {
    if (HasFieldAfter(table, last) || (table.flags() & ~known_flags) != 0) {
      return BadInput("a node has an unknown field or flag");
    }
    node.inputs.assign(input_ids.begin(), input_ids.end());
    if (node.inputs.size() == 3 && node.inputs[2] == kNoValue &&
        node.kind != Kind::kConcat) {
      node.inputs.pop_back();
    }
    node.outputs.insert(node.outputs.begin(), table.output());
    for (uint32_t& id : node.inputs) {
      MEMPLAN_ASSIGN_OR_RETURN(id, Find(id, /*written=*/true));
    }
    for (uint32_t& id : node.outputs) {
      MEMPLAN_ASSIGN_OR_RETURN(id, Find(id, /*written=*/false));
      written_[id] = true;
    }
    if (node.kind == Kind::kUnary &&
        graph_.values[node.outputs[0]].type == Type::kDynamic8) {
      node.kind = Kind::kQuantise;
    }
    graph_.nodes.push_back(std::move(node));
    return llvm::Error::success();
  }

  llvm::Expected<uint32_t> Find(uint32_t id, bool written) const {
    const auto found = index_of_.find(id);
    if (found == index_of_.end() || written_[found->second] != written) {
      return BadInput("value {0} is missing, unwritten or written twice", id);
    }
    return found->second;
  }

  llvm::Error AddUnary(Kind kind, const xnn::Unary& table) {
    return Add(
        {.kind = kind, .keeps_axes = (table.flags() & kKeepAxesFlag) != 0},
        table, {table.input()}, kind == Kind::kMean ? kKeepAxesFlag : 0);
  }

  llvm::Error AddBinary(Kind kind, const xnn::Binary& table) {
    return Add(
        {.kind = kind, .depth_first = (table.flags() & kTransposedFlag) == 0},
        table, {table.left(), table.right()},
        kind == Kind::kMatmul ? kTransposedFlag : 0);
  }

  llvm::Error AddConv(xnn::Operation operation, const xnn::Conv& table) {
    Node node{.kind = Kind::kConv,
              .windows = WindowsOf(table),
              .groups = table.groups(),
              .depth = table.group_inputs(),
              .width = table.group_outputs()};
    const auto is_point = [](const Window& window) {
      return window.size == 1 && window.stride == 1 && window.padding == 0;
    };
    if (operation == xnn::Operation::TransposedConv) {
      node.kind = Kind::kTransposedConv;
      node.windows[0].extra = table.extra_rows();
      node.windows[1].extra = table.extra_columns();
    } else if (operation == xnn::Operation::DepthwiseConv) {
      node.width /= std::max<int64_t>(node.depth, 1);
      node.depth = 1;
    } else if (node.groups == 1 && node.depth + node.width > 2 &&
               llvm::all_of(node.windows, is_point)) {
      node.kind = Kind::kLinear;
    }
    return Add(std::move(node), table,
               {table.input(), table.filter(), table.bias()});
  }

  llvm::Error AddPad(const xnn::Pad& table) {
    Node node{.kind = Kind::kPad};
    MEMPLAN_ASSIGN_OR_RETURN(node.axes, ShapeOf(table.before()));
    MEMPLAN_ASSIGN_OR_RETURN(const Shape after, ShapeOf(table.after()));
    if (after.size() != node.axes.size()) return BadInput("a pad is damaged");
    for (size_t i = 0; i < after.size(); ++i) node.axes[i] += after[i];
    node.pads_image_with_zeros = after.size() == 4 && node.axes[0] == 0 &&
                                 node.axes[3] == 0 && table.fill() == 0;
    return Add(std::move(node), table, {table.input()});
  }

  llvm::Error AddRearrange(Kind kind, const xnn::Rearrange& table) {
    Node node{.kind = kind};
    MEMPLAN_ASSIGN_OR_RETURN(node.axes, ShapeOf(table.axes()));
    return Add(std::move(node), table, {table.input()});
  }

  llvm::Error AddSlice(const xnn::Slice& table) {
    Node node{.kind = Kind::kSlice};
    MEMPLAN_ASSIGN_OR_RETURN(node.axes, ShapeOf(table.offsets()));
    MEMPLAN_ASSIGN_OR_RETURN(node.sizes, ShapeOf(table.sizes()));
    return Add(std::move(node), table, {table.input()});
  }

  llvm::Error AddConcat(size_t count, const xnn::Concat& table) {
    const std::array ids = {table.first(), table.second(), table.third(),
                            table.fourth(), table.fifth()};
    return Add({.kind = Kind::kConcat, .axes = {table.axis()}}, table,
               {ids.data(), count}, 0, xnn::Concat::VT_FIFTH);
  }

  llvm::Error AddOperation(const xnn::Node& table) {
    using Op = xnn::Operation;
    const Op operation = table.operation_type();
    const void* const fields = table.operation();
    if (fields == nullptr) return BadInput("a node is damaged");
    const auto* const unary = static_cast<const xnn::Unary*>(fields);
    const auto* const binary = static_cast<const xnn::Binary*>(fields);
    const auto* const concat = static_cast<const xnn::Concat*>(fields);
    switch (operation) {
      case Op::Abs:
      case Op::ApproximateGelu:
      case Op::Ceiling:
      case Op::Convert:
      case Op::Cos:
      case Op::Exp:
      case Op::Floor:
      case Op::Gelu:
      case Op::Hardswish:
      case Op::Log:
      case Op::Negate:
      case Op::Rsqrt:
      case Op::Sigmoid:
      case Op::Sin:
      case Op::Square:
      case Op::SquareRoot:
      case Op::Tanh:
        return AddUnary(Kind::kUnary, *unary);
      case Op::Clamp:
        return AddUnary(Kind::kClamp, *unary);
      case Op::Copy:
        return AddUnary(Kind::kCopy, *unary);
      case Op::Softmax:
        return AddUnary(Kind::kSoftmax, *unary);
      case Op::GlobalAveragePool:
        return AddUnary(Kind::kMean, *unary);
      case Op::Elu:
      case Op::LeakyRelu: {
        const auto& sloped = *static_cast<const xnn::Sloped*>(fields);
        return Add({}, sloped, {sloped.input()});
      }
      case Op::Add:
      case Op::Divide:
      case Op::Multiply:
      case Op::Prelu:
      case Op::Subtract:
        return AddBinary(Kind::kBinary, *binary);
      case Op::Maximum:
      case Op::Minimum:
        return AddBinary(Kind::kBound, *binary);
      case Op::BatchMatmul:
        return AddBinary(Kind::kMatmul, *binary);
      case Op::FullyConnected: {
        const xnn::Linear& linear = *table.operation_as_FullyConnected();
        return Add({.kind = Kind::kLinear,
                    .depth_first = (linear.flags() & kTransposedFlag) != 0},
                   linear, {linear.input(), linear.filter(), linear.bias()},
                   kTransposedFlag);
      }
      case Op::Conv:
      case Op::DepthwiseConv:
      case Op::TransposedConv:
        return AddConv(operation, *static_cast<const xnn::Conv*>(fields));
      case Op::AveragePool:
      case Op::MaxPool: {
        const auto& pool = *static_cast<const xnn::Pool*>(fields);
        return Add({.kind = operation == Op::MaxPool ? Kind::kMaxPool
                                                     : Kind::kAveragePool,
                    .windows = WindowsOf(pool)},
                   pool, {pool.input()}, kKeepAxesFlag);
      }
      case Op::ArgMaxPool: {
        const xnn::ArgMaxPool& pool = *table.operation_as_ArgMaxPool();
        return Add({.kind = Kind::kArgMaxPool,
                    .outputs = {pool.indices()},
                    .windows = WindowsOf(pool)},
                   pool, {pool.input()});
      }
      case Op::Resize: {
        const xnn::Resize& resize = *table.operation_as_Resize();
        return Add(
            {.kind = Kind::kResize, .axes = {resize.height(), resize.width()}},
            resize, {resize.input()}, kSamplingFlags);
      }
      case Op::Pad:
        return AddPad(*table.operation_as_Pad());
      case Op::Reshape:
        return AddRearrange(Kind::kReshape, *table.operation_as_Reshape());
      case Op::Transpose:
        return AddRearrange(Kind::kTranspose, *table.operation_as_Transpose());
      case Op::Slice:
        return AddSlice(*table.operation_as_Slice());
      case Op::Concat2:
        return AddConcat(2, *concat);
      case Op::Concat3:
        return AddConcat(3, *concat);
      case Op::Concat4:
        return AddConcat(4, *concat);
      case Op::Concat5:
        return AddConcat(5, *concat);
      default:
        return BadInput("node kind {0} is unknown",
                        static_cast<int>(operation));
    }
  }

  // Products and pools keep to their limits by themselves. These get a clamp.
  llvm::Error AddNode(const xnn::Node& table) {
    MEMPLAN_RETURN_IF_ERROR(AddOperation(table));
    Node& node = graph_.nodes.back();
    const xnn::Limits* const limits = table.limits();
    if (limits == nullptr ||
        (std::isinf(limits->low()) && std::isinf(limits->high())) ||
        (node.kind != Kind::kBinary && node.kind != Kind::kMean)) {
      return llvm::Error::success();
    }
    const auto between = static_cast<uint32_t>(graph_.values.size());
    const uint32_t result = std::exchange(node.outputs[0], between);
    graph_.values.push_back({.type = graph_.values[result].type});
    graph_.nodes.push_back(
        {.kind = Kind::kClamp, .inputs = {between}, .outputs = {result}});
    return llvm::Error::success();
  }

  Graph graph_;
  std::map<uint32_t, uint32_t> index_of_;
  // By value of the blob.
  std::vector<bool> written_;
};

}  // namespace

llvm::Expected<Graph> ReadGraph(std::span<const std::byte> blob,
                                Budget& budget) {
  MEMPLAN_ASSIGN_OR_RETURN(const std::vector<uint8_t> bytes,
                           GraphBytes(blob, budget));
  return GraphReader().Read(*xnn::GetGraph(bytes.data()));
}

}  // namespace memplan::pte::xnnpack
