#include "planner/import/tflite/model.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "llvm/ADT/STLExtras.h"
#include "llvm/Support/JSON.h"
#include "planner/import/tflite/model_generated.h"
#include "schema/ops/primitives.h"
#include "schema/support/error.h"

namespace memplan::tflite {
namespace {

// A FlatBuffer may refer to one list many times, so the file's size bounds
// neither of these.
constexpr size_t kMaxListed = size_t{1} << 22;
constexpr size_t kMaxNameBytes = 256;
constexpr size_t kMaxAxes = 64;

constexpr const char* kBuiltinNames[] = {
#include "planner/import/tflite/builtin_names.inc"
};

struct ElementType {
  // Nothing for strings and variants.
  std::optional<DType> dtype;
  int packed_bits = 0;
};

// By the format's numbers. A resource handle is a 32-bit integer.
constexpr std::array<ElementType, 23> kTypes = {{
    {DType::kF32},      {DType::kF16},    {DType::kI32},
    {DType::kU8},       {DType::kI64},    {},
    {DType::kBool},     {DType::kI16},    {DType::kComplex64},
    {DType::kI8},       {DType::kF64},    {DType::kComplex128},
    {DType::kU64},      {DType::kI32},    {},
    {DType::kU32},      {DType::kU16},    {DType::kI8, 4},
    {DType::kBF16},     {DType::kI8, 2},  {DType::kU8, 4},
    {DType::kF8E4M3FN}, {DType::kF8E5M2},
}};

using Numbers = flatbuffers::Vector<int32_t>;

std::string Name(const flatbuffers::String* text, std::string otherwise) {
  if (text == nullptr || text->size() == 0) return otherwise;
  const llvm::StringRef name =
      llvm::StringRef(text->c_str(), text->size()).take_front(kMaxNameBytes);
  return llvm::json::isUTF8(name) ? name.str() : llvm::json::fixUTF8(name);
}

// Nothing if the options of an operator that enters subgraphs are missing.
std::optional<std::vector<int32_t>> Callees(const OperatorInfo& op) {
  using List = std::vector<int32_t>;
  const auto one = [](const auto* options) -> std::optional<List> {
    if (options == nullptr) return std::nullopt;
    return List{options->subgraph()};
  };
  const auto many = [](const auto* options) -> std::optional<List> {
    if (options == nullptr) return std::nullopt;
    const auto list = AsSpan(options->subgraphs());
    return List(list.begin(), list.end());
  };
  const auto loop = [](const wire::While* options) -> std::optional<List> {
    if (options == nullptr) return std::nullopt;
    return List{options->condition(), options->body()};
  };
  const wire::Operator& table = *op.table;
  if (op.Is("IF")) {
    const wire::If* options = table.options_as_If();
    if (options == nullptr) return std::nullopt;
    return List{options->then_subgraph(), options->else_subgraph()};
  }
  if (op.Is("WHILE")) return loop(table.options_as_While());
  if (op.Is("CALL_ONCE")) return one(table.options_as_CallOnce());
  if (op.Is("CALL")) return one(table.options_as_Call());
  switch (table.more_options_type()) {
    case wire::MoreOptions::CustomCall:
      return many(table.more_options_as_CustomCall());
    case wire::MoreOptions::Case:
      return many(table.more_options_as_Case());
    case wire::MoreOptions::While:
      return loop(table.more_options_as_While());
    case wire::MoreOptions::Reduce:
      return one(table.more_options_as_Reduce());
    case wire::MoreOptions::Scatter:
      return one(table.more_options_as_Scatter());
    case wire::MoreOptions::ReduceWindow:
      return one(table.more_options_as_ReduceWindow());
    case wire::MoreOptions::Sort:
      return one(table.more_options_as_Sort());
    case wire::MoreOptions::Composite:
      return one(table.more_options_as_Composite());
    default:
      return List();
  }
}

class Parser {
 public:
  explicit Parser(std::span<const std::byte> file)
      : file_(file), root_(*wire::GetModel(file.data())) {
    model_.root = &root_;
    if (root_.buffers()) llvm::append_range(model_.buffers, *root_.buffers());
    if (root_.metadata())
      llvm::append_range(model_.metadata, *root_.metadata());
  }

  llvm::Expected<Model> Parse() {
    if (flatbuffers::VectorLength(root_.subgraphs()) == 0) {
      return BadInput("the model has no subgraph");
    }
    for (const wire::Subgraph* table : *root_.subgraphs()) {
      const size_t number = model_.subgraphs.size();
      MEMPLAN_RETURN_IF_ERROR(
          WithContext(Format("subgraph {0}", number), AddSubgraph(*table)));
    }
    MEMPLAN_RETURN_IF_ERROR(SizeTensors(model_));
    Note(model_.dynamic_tensor,
         "'{0}' has a dynamic shape signature; TFLite Micro uses the stored "
         "shapes, and so does this plan");
    Note(outside_,
         "the data of '{0}' lies outside the FlatBuffer and counts as a "
         "weight; TFLite Micro cannot read it there");
    Note(intermediate_,
         "TFLite Micro refuses this model: the intermediate tensor '{0}' is "
         "not empty");
    return std::move(model_);
  }

 private:
  void Note(const std::optional<std::string>& example, const char* format) {
    if (example) model_.notes.push_back(Format(format, *example));
  }

  llvm::Error AddSubgraph(const wire::Subgraph& table) {
    const size_t number = model_.subgraphs.size();
    SubgraphInfo& subgraph = model_.subgraphs.emplace_back();
    subgraph.name = Name(table.name(),
                         number == 0 ? "main" : Format("subgraph{0}", number));
    subgraph.begin = model_.tensors.size();
    for (size_t i = 0; i < flatbuffers::VectorLength(table.tensors()); ++i) {
      MEMPLAN_RETURN_IF_ERROR(AddTensor(*table.tensors()->Get(i)));
    }
    subgraph.end = model_.tensors.size();
    MEMPLAN_ASSIGN_OR_RETURN(subgraph.inputs, Present(table.inputs()));
    MEMPLAN_ASSIGN_OR_RETURN(subgraph.outputs, Present(table.outputs()));
    for (size_t i = 0; i < flatbuffers::VectorLength(table.operators()); ++i) {
      if (llvm::Error failure = ReadOperator(
              *table.operators()->Get(i), subgraph.operators.emplace_back())) {
        return WithContext(Format("operator {0}", i), std::move(failure));
      }
    }
    return llvm::Error::success();
  }

  llvm::Error AddTensor(const wire::Tensor& table) {
    const size_t number = model_.tensors.size();
    TensorInfo& tensor = model_.tensors.emplace_back();
    tensor.name = Name(table.name(), Format("tensor{0}", number));
    const auto shape = AsSpan(table.shape());
    const auto signature = AsSpan(table.signature());
    if (std::max(shape.size(), signature.size()) > kMaxAxes) {
      return BadInput("tensor '{0}' has more than {1} axes", tensor.name,
                      kMaxAxes);
    }
    tensor.shape.assign(shape.begin(), shape.end());
    if (!model_.dynamic_tensor && std::ranges::count(signature, -1) > 0) {
      model_.dynamic_tensor = tensor.name;
    }
    MEMPLAN_RETURN_IF_ERROR(FindData(table, tensor));
    if (table.is_variable()) tensor.home = Home::kVariable;

    const auto code = static_cast<uint8_t>(table.type());
    const ElementType type =
        code < kTypes.size() ? kTypes[code] : ElementType();
    if (!type.dtype &&
        (tensor.home != Home::kConstant || tensor.data.empty())) {
      return BadInput(
          "tensor '{0}' cannot be sized: its type, number {1}, is a string, a "
          "variant or unknown",
          tensor.name, int{code});
    }
    tensor.dtype = type.dtype.value_or(DType::kU8);
    tensor.packed_bits = type.packed_bits;
    tensor.sparse = table.sparsity() != nullptr;
    tensor.quantization = table.quantization();
    return llvm::Error::success();
  }

  llvm::Error FindData(const wire::Tensor& table, TensorInfo& tensor) {
    const size_t count = model_.buffers.size();
    if (table.buffer() >= count) {
      return BadInput("tensor '{0}' names buffer {1} of {2}", tensor.name,
                      table.buffer(), count);
    }
    const wire::Buffer& buffer = *model_.buffers[table.buffer()];
    if (flatbuffers::VectorLength(buffer.data()) > 0) {
      tensor.data = {reinterpret_cast<const char*>(buffer.data()->data()),
                     buffer.data()->size()};
    } else if (buffer.file_offset() > 1 && buffer.size() > 0) {
      if (buffer.file_offset() > file_.size() ||
          buffer.size() > file_.size() - buffer.file_offset()) {
        return BadInput("the data of tensor '{0}' ends after the file does",
                        tensor.name);
      }
      tensor.data = {
          reinterpret_cast<const char*>(file_.data()) + buffer.file_offset(),
          buffer.size()};
      if (!outside_) outside_ = tensor.name;
    } else if (table.external_buffer() != 0) {
      tensor.external_buffer = table.external_buffer();
      if (!outside_) outside_ = tensor.name;
    } else {
      return llvm::Error::success();
    }
    tensor.home = Home::kConstant;
    return llvm::Error::success();
  }

  llvm::Error ReadOperator(const wire::Operator& table, OperatorInfo& op) {
    const size_t count = flatbuffers::VectorLength(root_.codes());
    if (table.code() >= count) {
      return BadInput("it names operator code {0} of {1}", table.code(), count);
    }
    const wire::OperatorCode& code = *root_.codes()->Get(table.code());
    const auto builtin = static_cast<uint32_t>(
        std::max<int32_t>(code.builtin(), code.narrow_builtin()));
    op.table = &table;
    op.name = builtin < std::size(kBuiltinNames)
                  ? kBuiltinNames[builtin]
                  : Format("BUILTIN_{0}", builtin);
    if (op.Is("CUSTOM")) {
      op.custom = true;
      op.name = Name(code.custom(), op.name);
    }
    MEMPLAN_ASSIGN_OR_RETURN(op.inputs, Resolve(table.inputs()));
    MEMPLAN_ASSIGN_OR_RETURN(op.outputs, Present(table.outputs()));
    MEMPLAN_ASSIGN_OR_RETURN(const auto intermediates,
                             Present(table.intermediates()));
    for (const TensorIndex index : intermediates) {
      const TensorInfo& tensor = model_.tensors[index];
      if (std::ranges::count(tensor.shape, 0) == 0) intermediate_ = tensor.name;
    }
    if (op.Is("VAR_HANDLE") && !op.outputs.empty()) {
      model_.tensors[op.outputs[0]].home = Home::kHandle;
    }
    MEMPLAN_RETURN_IF_ERROR(FindCallees(op));
    // The host's planner looks only at the wide field.
    const bool walked = (op.Is("IF") || op.Is("WHILE") || op.Is("CALL_ONCE")) &&
                        code.builtin() >= code.narrow_builtin();
    if (!op.callees.empty() && !walked) model_.unwalked_caller = op.name;
    return llvm::Error::success();
  }

  llvm::Error FindCallees(OperatorInfo& op) {
    const auto callees = Callees(op);
    if (!callees) return BadInput("{0} does not name its subgraphs", op.name);
    MEMPLAN_RETURN_IF_ERROR(Count(callees->size()));
    for (const int32_t callee : *callees) {
      if (static_cast<uint32_t>(callee) >= root_.subgraphs()->size()) {
        return BadInput("{0} enters subgraph {1} of {2}", op.name, callee,
                        root_.subgraphs()->size());
      }
      op.callees.push_back(callee);
    }
    return llvm::Error::success();
  }

  llvm::Error Count(size_t listed) {
    listed_ += listed;
    if (listed_ <= kMaxListed) return llvm::Error::success();
    return BadInput("the model has more than {0} operands", kMaxListed);
  }

  // From the numbers of the subgraph that is being read.
  llvm::Expected<std::vector<std::optional<TensorIndex>>> Resolve(
      const Numbers* list) {
    MEMPLAN_RETURN_IF_ERROR(Count(AsSpan(list).size()));
    const SubgraphInfo& subgraph = model_.subgraphs.back();
    const uint32_t count = subgraph.end - subgraph.begin;
    std::vector<std::optional<TensorIndex>> resolved;
    for (const int32_t local : AsSpan(list)) {
      if (local == -1) {
        resolved.emplace_back();
      } else if (static_cast<uint32_t>(local) < count) {
        resolved.emplace_back(subgraph.begin + local);
      } else {
        return BadInput("it names tensor {0} of {1}", local, count);
      }
    }
    return resolved;
  }

  llvm::Expected<std::vector<TensorIndex>> Present(const Numbers* list) {
    MEMPLAN_ASSIGN_OR_RETURN(const auto resolved, Resolve(list));
    std::vector<TensorIndex> present;
    for (const std::optional<TensorIndex>& index : resolved) {
      if (index) present.push_back(*index);
    }
    return present;
  }

  std::span<const std::byte> file_;
  const wire::Model& root_;
  Model model_;
  size_t listed_ = 0;
  // A tensor of each kind that deserves a note.
  std::optional<std::string> outside_;
  std::optional<std::string> intermediate_;
};

}  // namespace

std::span<const float> TensorInfo::Scales() const {
  return AsSpan(quantization != nullptr ? quantization->scales() : nullptr);
}

int64_t TensorInfo::ZeroPoint(size_t i) const {
  const auto* list =
      quantization != nullptr ? quantization->zero_points() : nullptr;
  if (flatbuffers::VectorLength(list) == 0) return 0;
  // Converters have not always aligned them.
  int64_t zero_point = 0;
  std::memcpy(&zero_point,
              list->Data() + sizeof zero_point * (i < list->size() ? i : 0),
              sizeof zero_point);
  return zero_point;
}

ResourceName NameOfResource(const OperatorInfo& op) {
  constexpr size_t kMaxCompared = 1024;
  const wire::VarHandle* options = op.table->options_as_VarHandle();
  if (options == nullptr) return {};
  return {
      flatbuffers::GetStringView(options->container()).substr(0, kMaxCompared),
      flatbuffers::GetStringView(options->name()).substr(0, kMaxCompared)};
}

llvm::Expected<Model> ParseModel(std::span<const std::byte> file) {
  // A larger file keeps its data after the FlatBuffer.
  flatbuffers::Verifier verifier(
      reinterpret_cast<const uint8_t*>(file.data()),
      std::min<size_t>(file.size(), FLATBUFFERS_MAX_BUFFER_SIZE - 1));
  if (!wire::VerifyModelBuffer(verifier)) {
    return BadInput("it is not a TFLite model, or it is cut off or corrupt");
  }
  return Parser(file).Parse();
}

}  // namespace memplan::tflite
