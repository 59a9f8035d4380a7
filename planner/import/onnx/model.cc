#include "planner/import/onnx/model.h"

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/wire_format_lite.h>

#include <climits>
#include <memory>
#include <utility>

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/JSON.h"
#include "llvm/Support/MemoryBuffer.h"
#include "planner/import/common/origins.h"
#include "planner/import/onnx/type.h"
#include "planner/ir/refusal.h"
#include "schema/onnx/model.pb.h"

namespace memplan::onnx {
namespace {

using llvm::StringRef;

constexpr int kGraphField = 7;
constexpr int kExternalLocation = 1;

[[noreturn]] void RefuseDamaged() {
  Refuse("this is not an ONNX model, or it is damaged or cut short");
}

// Gives the payloads of the field `number`, uncopied, and merges the other
// fields into `rest`. Parsing the whole would copy every weight.
std::vector<std::string_view> SplitField(std::string_view bytes, int number,
                                         google::protobuf::MessageLite& rest) {
  using Wire = google::protobuf::internal::WireFormatLite;
  const int size = static_cast<int>(bytes.size());
  google::protobuf::io::CodedInputStream stream(
      reinterpret_cast<const uint8_t*>(bytes.data()), size);
  std::vector<std::string_view> payloads;
  std::string others;
  for (int begin = 0; begin < size; begin = stream.CurrentPosition()) {
    const uint32_t tag = stream.ReadTag();
    if (tag != Wire::MakeTag(number, Wire::WIRETYPE_LENGTH_DELIMITED)) {
      if (!Wire::SkipField(&stream, tag)) RefuseDamaged();
      others += bytes.substr(begin, stream.CurrentPosition() - begin);
      continue;
    }
    int length = 0;
    if (!stream.ReadVarintSizeAsInt(&length) || !stream.Skip(length)) {
      RefuseDamaged();
    }
    payloads.push_back(bytes.substr(stream.CurrentPosition() - length, length));
  }
  if (!rest.MergeFromString(others)) RefuseDamaged();
  return payloads;
}

std::string Utf8(const std::string& bytes) {
  return llvm::json::isUTF8(bytes) ? bytes : llvm::json::fixUTF8(bytes);
}

std::vector<std::string> Utf8(
    const google::protobuf::RepeatedPtrField<std::string>& list) {
  std::vector<std::string> texts;
  for (const std::string& bytes : list) texts.push_back(Utf8(bytes));
  return texts;
}

std::string DomainName(const std::string& bytes) {
  return bytes == "ai.onnx" ? "" : Utf8(bytes);
}

std::map<std::string, std::string> ToMap(
    const google::protobuf::RepeatedPtrField<proto::Pair>& pairs) {
  std::map<std::string, std::string> map;
  for (const proto::Pair& pair : pairs) map[pair.key()] = Utf8(pair.value());
  return map;
}

// The low `bits` of each number, low bits first.
template <typename Numbers>
std::string PackBits(const Numbers& numbers, int bits) {
  std::string bytes;
  uint64_t pending = 0;
  int held = 0;
  for (const auto number : numbers) {
    pending |= (static_cast<uint64_t>(number) & ((1ULL << bits) - 1)) << held;
    for (held += bits; held >= 8; held -= 8, pending >>= 8) {
      bytes += static_cast<char>(pending);
    }
  }
  if (held > 0) bytes += static_cast<char>(pending);
  return bytes;
}

template <typename Numbers>
std::string BytesOf(const Numbers& numbers) {
  if (numbers.empty()) return {};
  return {reinterpret_cast<const char*>(numbers.data()),
          numbers.size() * sizeof *numbers.data()};
}

// What the typed fields hold, as raw data would have it.
std::string TypedBytes(const proto::Tensor& tensor) {
  const Type type = Type::FromCode(tensor.type());
  switch (type.dtype()) {
    case DType::kF32:
    case DType::kComplex64:
      return BytesOf(tensor.floats());
    case DType::kF64:
    case DType::kComplex128:
      return BytesOf(tensor.doubles());
    case DType::kI64:
      return BytesOf(tensor.int64s());
    case DType::kU64:
      return BytesOf(tensor.uint64s());
    case DType::kU32:
      return PackBits(tensor.uint64s(), 32);
    default:
      // Widths that divide a byte come packed already, a byte to an entry.
      return PackBits(tensor.int32s(), 8 % type.bits() == 0 ? 8 : type.bits());
  }
}

void Hold(SourceTensor& tensor, std::shared_ptr<const void> owner,
          std::string_view bytes) {
  if (bytes.empty()) return;
  tensor.stored_bytes = bytes.size();
  tensor.contents = [owner = std::move(owner), bytes](ByteSink sink) {
    sink(bytes);
    return llvm::Error::success();
  };
}

void PointOutside(const proto::Tensor& from, SourceTensor& tensor) {
  std::map<std::string, std::string> entries = ToMap(from.external());
  const auto number = [&](const char* key) -> std::optional<int64_t> {
    const llvm::StringRef text = entries[key];
    int64_t value = 0;
    if (text.empty()) return {};
    if (text.getAsInteger(10, value) || value < 0) {
      Refuse("its external data has the {0} '{1}'", key, text);
    }
    return value;
  };
  tensor.location = entries["location"];
  if (tensor.location.empty()) Refuse("its external data has no location");
  tensor.offset = number("offset").value_or(0);
  // Writers give 0 for a length that they do not know.
  if (number("length") > 0) tensor.stored_bytes = number("length");
}

SourceTensor ToSourceTensor(const proto::Tensor& from) {
  SourceTensor tensor{.name = Utf8(from.name()),
                      .type_code = from.type(),
                      .shape = Dims(from.dims().begin(), from.dims().end())};
  try {
    if (from.location() == kExternalLocation) {
      PointOutside(from, tensor);
    } else {
      const auto bytes = std::make_shared<const std::string>(
          from.raw().empty() ? TypedBytes(from) : from.raw());
      Hold(tensor, bytes, *bytes);
    }
  } catch (const Refusal& refusal) {
    tensor.fault = refusal.what();
  }
  return tensor;
}

ValueInfo ToInfo(const proto::ValueInfo& from) {
  const proto::ValueType& type = from.type();
  ValueInfo info{.name = Utf8(from.name()), .type_code = type.tensor().type()};
  if (type.has_sequence()) info.other_kind = "a sequence";
  if (type.has_map()) info.other_kind = "a map";
  if (type.has_opaque()) info.other_kind = "an opaque value";
  if (type.has_sparse()) info.other_kind = "a sparse tensor";
  if (type.has_maybe()) info.other_kind = "an optional";
  if (!type.tensor().has_shape()) return info;
  info.shape.emplace();
  for (const proto::Extent& given : type.tensor().shape().extents()) {
    SourceExtent& extent = info.shape->emplace_back();
    // Converters write -1 and these words for an extent that has no name.
    if (given.has_number() && given.number() >= 0) {
      extent.number = given.number();
    } else if (given.symbol() != "?" && given.symbol() != "None" &&
               given.symbol() != "-1") {
      extent.symbol = Utf8(given.symbol());
    }
  }
  return info;
}

void AddInfos(const google::protobuf::RepeatedPtrField<proto::ValueInfo>& infos,
              SourceGraph& graph) {
  for (const proto::ValueInfo& from : infos) {
    ValueInfo info = ToInfo(from);
    ValueInfo& known = graph.infos[info.name];
    if (!known.shape) known = std::move(info);
  }
}

void AddInitializer(SourceTensor tensor, SourceGraph& graph) {
  const std::string name = tensor.name;
  if (!graph.initializers.emplace(name, std::move(tensor)).second) {
    Refuse("two initializers are named '{0}'", name);
  }
}

SourceGraph ToGraph(const proto::Graph& from, SourceGraph graph = {});

Attribute ToAttribute(const proto::Attribute& from) {
  Attribute attribute{
      .name = Utf8(from.name()),
      .reference = Utf8(from.reference()),
      .kind = static_cast<Attribute::Kind>(from.kind()),
      .ints = Dims(from.integers().begin(), from.integers().end()),
      .reals = std::vector<double>(from.reals().begin(), from.reals().end()),
      .texts = Utf8(from.texts())};
  // Some writers leave out a value that is zero or empty.
  switch (attribute.kind) {
    case Attribute::Kind::kInt:
      attribute.ints = {from.integer()};
      break;
    case Attribute::Kind::kReal:
      attribute.reals = {from.real()};
      break;
    case Attribute::Kind::kText:
      attribute.texts = {Utf8(from.text())};
      break;
    case Attribute::Kind::kTensor:
      attribute.tensors.push_back(ToSourceTensor(from.tensor()));
      break;
    case Attribute::Kind::kGraph:
      attribute.graphs.push_back(ToGraph(from.graph()));
      break;
    default:
      for (const proto::Graph& graph : from.graphs()) {
        attribute.graphs.push_back(ToGraph(graph));
      }
  }
  return attribute;
}

// "['', 'encoder', 'encoder.fc', 'linear']": each module, then the node.
StringRef InnermostScope(StringRef scopes) {
  return scopes.rsplit("', '").first.rsplit('\'').second;
}

// "/layer1/layer1.0/conv1/Conv", where an item repeats the name of its list.
std::string ModuleInName(StringRef name) {
  llvm::SmallVector<StringRef> parts;
  name.substr(0, name.rfind('/') + 1).split(parts, '/', -1, false);
  llvm::SmallVector<StringRef> kept;
  for (const StringRef part : parts) {
    if (!kept.empty() && part.rsplit('.').first == kept.back() &&
        part != kept.back()) {
      kept.pop_back();
    }
    kept.push_back(part);
  }
  return llvm::join(kept, ".");
}

// Lines of "model.py(12): forward", innermost first.
void SetScriptSource(StringRef doc, Origin& origin) {
  while (!doc.empty()) {
    const auto [frame, rest] = doc.split('\n');
    doc = rest;
    const auto [file, number] = frame.split("): ").first.rsplit('(');
    uint32_t line = 0;
    if (number.getAsInteger(10, line) || IsInsideTorch(file)) continue;
    origin.file = file.str();
    origin.line = line;
    return;
  }
}

// Fills in the module path and the source line from what exporters leave.
void AddSourcePlace(StringRef doc,
                    const std::map<std::string, std::string>& metadata,
                    Origin& origin) {
  const auto scopes = metadata.find("pkg.torch.onnx.name_scopes");
  origin.module = scopes != metadata.end()
                      ? InnermostScope(scopes->second).str()
                      : ModuleInName(origin.name);
  const auto trace = metadata.find("pkg.torch.onnx.stack_trace");
  if (trace != metadata.end()) {
    SetSource(trace->second, origin);
  } else {
    SetScriptSource(doc, origin);
  }
}

SourceNode ToNode(const proto::Node& from) {
  SourceNode node{.domain = DomainName(from.domain()),
                  .op = Utf8(from.op()),
                  .overload = Utf8(from.overload()),
                  .inputs = Utf8(from.inputs()),
                  .outputs = Utf8(from.outputs())};
  for (const proto::Attribute& attribute : from.attributes()) {
    node.attributes.push_back(ToAttribute(attribute));
  }
  Origin& origin = node.origin;
  origin.name = Utf8(from.name());
  origin.op = node.domain.empty() ? node.op : node.domain + "." + node.op;
  AddSourcePlace(Utf8(from.doc()), ToMap(from.metadata()), origin);
  for (const std::string& output : node.outputs) {
    if (origin.name.empty()) origin.name = output;
  }
  if (node.op.empty()) Refuse("node '{0}' has no operator", origin.name);
  return node;
}

SourceGraph ToGraph(const proto::Graph& from, SourceGraph graph) {
  for (const proto::Tensor& tensor : from.initializers()) {
    AddInitializer(ToSourceTensor(tensor), graph);
  }
  for (const proto::SparseTensor& sparse : from.sparse_initializers()) {
    AddInitializer({.name = Utf8(sparse.values().name()),
                    .fault = "it is sparse; save it as a dense initializer"},
                   graph);
  }
  for (const proto::ValueInfo& input : from.inputs()) {
    graph.inputs.push_back(ToInfo(input));
  }
  // Older files list every initializer as an input.
  std::erase_if(graph.inputs, [&](const ValueInfo& input) {
    return graph.initializers.contains(input.name);
  });
  for (const proto::ValueInfo& output : from.outputs()) {
    graph.outputs.push_back(Utf8(output.name()));
  }
  AddInfos(from.outputs(), graph);
  AddInfos(from.value_infos(), graph);
  for (const proto::Node& node : from.nodes()) {
    graph.nodes.push_back(ToNode(node));
  }
  SortNodes(graph);
  return graph;
}

Opsets ToOpsets(const google::protobuf::RepeatedPtrField<proto::Opset>& list) {
  Opsets opsets;
  for (const proto::Opset& opset : list) {
    int64_t& version = opsets[DomainName(opset.domain())];
    version = std::max<int64_t>(version, opset.version());
  }
  return opsets;
}

SourceFunction ToFunction(const proto::Function& from) {
  SourceFunction function{.opsets = ToOpsets(from.opsets())};
  SourceGraph& body = function.body;
  for (const std::string& name : from.inputs()) {
    body.inputs.push_back({.name = Utf8(name)});
  }
  body.outputs = Utf8(from.outputs());
  AddInfos(from.value_infos(), body);
  // Its symbols are not the model's, and may differ from call to call.
  for (auto& [name, info] : body.infos) {
    if (!info.shape) continue;
    for (SourceExtent& extent : *info.shape) extent.symbol.clear();
  }
  for (const proto::Node& node : from.nodes()) {
    body.nodes.push_back(ToNode(node));
  }
  SortNodes(body);
  for (const proto::Attribute& attribute : from.defaults()) {
    function.defaults.push_back(ToAttribute(attribute));
  }
  return function;
}

SourceGraph ToMainGraph(const std::vector<std::string_view>& pieces,
                        const std::shared_ptr<const void>& file) {
  proto::Graph rest;
  SourceGraph graph;
  for (const std::string_view piece : pieces) {
    for (const std::string_view bytes :
         SplitField(piece, proto::Graph::kInitializersFieldNumber, rest)) {
      proto::Tensor header;
      const std::vector<std::string_view> raw =
          SplitField(bytes, proto::Tensor::kRawFieldNumber, header);
      SourceTensor tensor = ToSourceTensor(header);
      if (!raw.empty() && tensor.location.empty()) {
        Hold(tensor, file, raw.back());
      }
      AddInitializer(std::move(tensor), graph);
    }
  }
  return ToGraph(rest, std::move(graph));
}

}  // namespace

Model ParseModel(const std::string& path) {
  auto opened = llvm::MemoryBuffer::getFile(path, /*IsText=*/false,
                                            /*RequiresNullTerminator=*/false);
  if (!opened) Refuse("cannot read it: {0}", opened.getError().message());
  const std::shared_ptr<const llvm::MemoryBuffer> file = std::move(*opened);
  const std::string_view bytes = file->getBuffer();
  if (bytes.starts_with("version https://git-lfs")) {
    Refuse("this is a Git LFS pointer, not the model; run `git lfs pull`");
  }
  if (bytes.size() >= INT_MAX) {
    Refuse("an ONNX file holds less than 2 GiB; save it with external data");
  }
  proto::Model parsed;
  const std::vector<std::string_view> graph =
      SplitField(bytes, kGraphField, parsed);
  // The opsets follow the graph, so a file can be cut cleanly before them.
  if (graph.empty() || parsed.opsets().empty()) RefuseDamaged();
  Model model{.graph = ToMainGraph(graph, file),
              .opsets = ToOpsets(parsed.opsets()),
              .size_bytes = std::ssize(bytes)};
  for (const proto::Function& function : parsed.functions()) {
    const std::tuple key(DomainName(function.domain()), Utf8(function.name()),
                         Utf8(function.overload()));
    if (!model.functions.emplace(key, ToFunction(function)).second) {
      Refuse("two functions are named '{0}'", std::get<1>(key));
    }
  }
  return model;
}

}  // namespace memplan::onnx
