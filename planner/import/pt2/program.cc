#include "planner/import/pt2/program.h"

#include <array>
#include <limits>

#include "llvm/ADT/DenseMap.h"
#include "planner/import/pt2/dimensions.h"
#include "planner/import/pt2/guards.h"
#include "planner/import/pt2/json.h"
#include "schema/limits.h"

namespace memplan::pt2 {
namespace {

using llvm::StringRef;
using Kind = Argument::Kind;

// Minor versions only add to the format.
constexpr int64_t kSchemaMajor = 8;

std::optional<DType> DTypeOf(int64_t code) {
  using enum DType;
  constexpr std::pair<int64_t, DType> kCodes[] = {
      {1, kU8},          {2, kI8},          {3, kI16},         {4, kI32},
      {5, kI64},         {6, kF16},         {7, kF32},         {8, kF64},
      {9, kComplex32},   {10, kComplex64},  {11, kComplex128}, {12, kBool},
      {13, kBF16},       {28, kU16},        {29, kF8E4M3FN},   {30, kF8E5M2},
      {31, kF8E4M3FNUZ}, {32, kF8E5M2FNUZ}, {33, kF8E8M0},     {34, kU32},
      {35, kU64}};
  for (const auto& [known, dtype] : kCodes) {
    if (known == code) return dtype;
  }
  return {};
}

constexpr int64_t kStridedLayout = 7;

StringRef MemoryFormatName(int64_t code) {
  constexpr const char* kNames[] = {"unknown", "contiguous_format",
                                    "channels_last", "channels_last_3d",
                                    "preserve_format"};
  return kNames[code > 0 && code < std::ssize(kNames) ? code : 0];
}

double ParseReal(Json json) {
  if (json.is_text()) {
    using Limits = std::numeric_limits<double>;
    if (json.Text() == "Infinity") return Limits::infinity();
    if (json.Text() == "-Infinity") return -Limits::infinity();
    if (json.Text() == "NaN") return Limits::quiet_NaN();
  }
  return json.Real();
}

Argument Number(Scalar number) {
  return {.kind = Kind::kNumber, .number = number};
}

Argument Text(StringRef text) { return {.kind = Kind::kText, .text = text}; }

// Assertions, and questions about sizes or single values.
bool ComputesNothing(const SourceNode& node) {
  if (!node.results.empty()) return false;
  if (node.space.empty() || node.space == "profiler") return true;
  const std::string_view name = node.name;
  return node.space == "aten" &&
         (!node.returns_nothing || name.starts_with("_assert") ||
          name.starts_with("sym_") || name == "_print" ||
          name == "_linalg_check_errors");
}

// The names of one graph; a subgraph sees none of its parent's.
struct Scope {
  llvm::DenseMap<StringRef, Json> tensor_metadata;
  llvm::DenseMap<StringRef, Json> scalars;
  llvm::DenseMap<StringRef, ValueId> defined;

  explicit Scope(Json graph) {
    for (const Json field : graph["tensor_values"].Fields()) {
      tensor_metadata.try_emplace(field.key(), field);
    }
    for (const char* key :
         {"sym_int_values", "sym_bool_values", "sym_float_values"}) {
      const std::optional<Json> table = graph.Find(key);
      if (!table) continue;
      for (const Json field : table->Fields()) {
        scalars.try_emplace(field.key(), field);
      }
    }
  }

  static Json Lookup(const llvm::DenseMap<StringRef, Json>& table,
                     StringRef name) {
    const auto found = table.find(name);
    if (found == table.end()) {
      Refuse("value '{0}' is not described; export the model again", name);
    }
    return found->second;
  }
};

std::vector<DynamicAxis> DynamicAxes(Json graph, const Scope& scope) {
  std::vector<DynamicAxis> axes;
  const auto add = [&](const std::string& name, Json size) {
    if (const std::optional<Json> expression = size.Find("as_expr")) {
      axes.push_back({name, (*expression)["expr_str"].Text()});
    }
  };
  for (const Json input : graph["inputs"].Items()) {
    const Json choice = input.Choice();
    if (choice.key() == "as_tensor") {
      const StringRef name = choice["name"].Text();
      const Json metadata = Scope::Lookup(scope.tensor_metadata, name);
      size_t axis = 0;
      for (const Json size : metadata["sizes"].Items()) {
        add(name.str() + "." + std::to_string(axis++), size);
      }
    } else if (choice.key() == "as_sym_int" && choice.Find("as_name")) {
      const StringRef name = choice["as_name"].Text();
      add(name.str(), Scope::Lookup(scope.scalars, name));
    }
  }
  return axes;
}

std::map<std::string, SymbolRange> SymbolRanges(Json constraints) {
  std::map<std::string, SymbolRange> ranges;
  for (const Json field : constraints.Fields()) {
    SymbolRange& range = ranges[field.key().str()];
    if (const auto least = field.Find("min_val")) range.least = least->Int();
    if (const auto most = field.Find("max_val")) range.most = most->Int();
  }
  return ranges;
}

class ProgramParser {
 public:
  explicit ProgramParser(Program& program) : program_(program) {}

  void ParseModel(Json root, std::span<const DimBinding> dims) {
    const Json version = root["schema_version"];
    if (const int64_t major = version["major"].Int(); major != kSchemaMajor) {
      Refuse("its export schema is version {0}, and memplan reads {1}; {2}",
             major, kSchemaMajor,
             major > kSchemaMajor ? "update memplan"
                                  : "export it with a newer PyTorch");
    }
    const Json graph = root["graph_module"]["graph"];
    Scope scope(graph);
    BoundDimensions bound =
        BindDimensions(DynamicAxes(graph, scope),
                       SymbolRanges(root["range_constraints"]), dims);
    symbols_ = std::move(bound.symbols);
    program_.dims = std::move(bound.axes);
    program_.graph = ParseGraph(graph, scope);
    ParseSignature(root["graph_module"]["signature"]);
    CheckGuards(root, program_);
  }

  void ParsePayloads(Json root, const std::string& folder) {
    for (const Json field : root["config"].Fields()) {
      Payload& payload = program_.payloads[field.key()];
      payload.entry = folder + field["path_name"].Text().str();
      payload.pickled = field["use_pickle"].Bool();
      if (!payload.pickled) {
        payload.value = ParseValue(field.key(), field["tensor_meta"]);
      }
    }
  }

 private:
  // Whether a tensor's name introduces it or refers to it.
  enum class Role { kDefine, kUse };

  const Evaluation& EvaluateOnce(Json expression) {
    const StringRef text = expression["expr_str"].Text();
    const auto [entry, added] = evaluations_.try_emplace(text);
    if (added) entry->second = Evaluate(text, symbols_);
    return entry->second;
  }

  int64_t ParseSize(Json size, std::string& fault) {
    const Json choice = size.Choice();
    if (choice.key() != "as_expr") return choice.Int();
    const Evaluation& result = EvaluateOnce(choice);
    if (result.value) {
      if (result.value->is_real() &&
          result.value->real != std::trunc(result.value->real)) {
        fault = "has a fractional size; choose other values for --dim";
      }
      return result.value->integer;
    }
    fault = result.unbound.empty()
                ? "has a size that " + result.fault
                : Format(
                      "has a size or offset that depends on data ({0}), which "
                      "cannot be planned; use a form with fixed sizes, such as "
                      "torch.where in place of a boolean index, or "
                      "index_select and index_copy_ in place of a slice at a "
                      "position held in a tensor",
                      *result.unbound.begin());
    return 0;
  }

  Value ParseValue(StringRef name, Json metadata) {
    Value value{.name = name};
    Tensor& example = value.example;
    for (const Json size : metadata["sizes"].Items()) {
      example.shape.push_back(ParseSize(size, value.fault));
    }
    for (const Json stride : metadata["strides"].Items()) {
      example.strides.push_back(ParseSize(stride, value.fault));
    }
    example.offset = ParseSize(metadata["storage_offset"], value.fault);
    value.device = metadata["device"]["type"].Text().str();
    if (const auto index = metadata["device"].Find("index")) {
      value.device += ":" + std::to_string(index->Int());
    }
    const std::optional<DType> dtype = DTypeOf(metadata["dtype"].Int());
    example.dtype = dtype.value_or(DType::kU8);
    if (!dtype) {
      value.fault = Format("has the unknown dtype {0}; update memplan",
                           metadata["dtype"].Int());
    } else if (metadata["layout"].Int() != kStridedLayout) {
      value.fault = "is sparse or not strided; export it as a dense tensor";
    } else if (value.fault.empty()) {
      value.fault = LayoutFault(example);
    }
    return value;
  }

  static std::string LayoutFault(const Tensor& x) {
    if (x.rank() > kMaxRank) {
      return Format("has {0} axes, over the limit of {1}", x.rank(), kMaxRank);
    }
    if (x.strides.size() != x.rank()) return "has the wrong number of strides";
    const auto in_range = [](int64_t n) { return n >= 0 && n <= kMaxBytes; };
    if (!CheckedExtent(x.layout()) || !in_range(x.offset) ||
        !std::ranges::all_of(x.strides, in_range) ||
        ElementCount(x.shape) > kMaxBytes / ElementBytes(x.dtype)) {
      return Format(
          "has a size that is negative or overflows: {0}, strides {1}",
          FormatShape(x.shape), FormatShape(x.strides));
    }
    return {};
  }

  Argument ParseTensor(Json json, Scope& scope, Role role) {
    const StringRef name = json["name"].Text();
    if (role == Role::kDefine) {
      scope.defined[name] = static_cast<ValueId>(program_.values.size());
      program_.values.push_back(
          ParseValue(name, Scope::Lookup(scope.tensor_metadata, name)));
    }
    const auto found = scope.defined.find(name);
    if (found == scope.defined.end()) {
      Refuse("value '{0}' is used before it is defined; export the model again",
             name);
    }
    return {.kind = Kind::kTensor, .value = found->second};
  }

  Argument ParseArgument(Json json, Scope& scope, Role role) {
    const Json choice = json.Choice();
    StringRef kind = choice.key();
    kind.consume_front("as_");
    return ParseAs(kind, choice, scope, role);
  }

  Argument ParseAs(StringRef kind, Json json, Scope& scope, Role role) {
    if (kind == "tensor") return ParseTensor(json, scope, role);
    if (kind == "int") return Number(json.Int());
    if (kind == "float") return Number(ParseReal(json));
    if (kind == "bool") return Number(json.Bool());
    if (kind == "none") return {};
    if (kind == "string" || kind == "operator") return Text(json.Text());
    if (kind == "device") return {.kind = Kind::kDevice};
    if (kind == "memory_format") return Text(MemoryFormatName(json.Int()));
    if (kind == "layout") {
      return Text(json.Int() == kStridedLayout ? "strided" : "other");
    }
    if (kind == "scalar_type" && DTypeOf(json.Int())) {
      const std::string_view name = DTypeName(*DTypeOf(json.Int()));
      return Text({name.data(), name.size()});
    }
    if (kind == "sym_int" || kind == "sym_float" || kind == "sym_bool" ||
        kind == "optional_tensor") {
      return ParseArgument(json, scope, role);
    }
    if (kind == "name") {
      const Json scalar = Scope::Lookup(scope.scalars, json.Text());
      if (scalar.Choice().key() == "as_name") return {.kind = Kind::kUnknown};
      return ParseArgument(scalar, scope, role);
    }
    if (kind == "expr") {
      if (const auto& value = EvaluateOnce(json).value) return Number(*value);
    }
    if (kind == "graph") {
      Scope inner(json["graph"]);
      return {.kind = Kind::kGraph,
              .graph = std::make_unique<SourceGraph>(
                  ParseGraph(json["graph"], inner))};
    }
    return ParseCollection(kind, json, scope, role);
  }

  Argument ParseCollection(StringRef kind, Json json, Scope& scope, Role role) {
    Argument list{.kind = Kind::kList};
    if (kind == "complex") {
      list.items.push_back(Number(ParseReal(json["real"])));
      list.items.push_back(Number(ParseReal(json["imag"])));
      return list;
    }
    if (kind == "string_to_argument") {
      for (const Json field : json.Fields()) {
        list.items.push_back(Text(field.key()));
        list.items.push_back(ParseArgument(field, scope, role));
      }
      return list;
    }
    // A list's kind is the plural of its items'.
    if (kind == "int_lists") {
      kind = "ints";
    } else if (kind == "float_lists") {
      kind = "floats";
    } else if (!kind.consume_front("nested_") && !kind.consume_back("s")) {
      return {.kind = Kind::kUnknown};
    }
    for (const Json item : json.Items()) {
      list.items.push_back(ParseAs(kind, item, scope, role));
    }
    return list;
  }

  SourceNode ParseNode(Json json, Scope& scope) {
    SourceNode node{.target = json["target"].Text()};
    if (node.target.consume_front("torch.ops.")) {
      std::tie(node.space, node.name) = node.target.split('.');
      std::tie(node.name, node.overload) = node.name.split('.');
    }
    for (const Json input : json["inputs"].Items()) {
      node.arguments.push_back(
          {input["name"].Text(),
           ParseArgument(input["arg"], scope, Role::kUse)});
    }
    node.returns_nothing = true;
    for (const Json output : json["outputs"].Items()) {
      const Argument result = ParseArgument(output, scope, Role::kDefine);
      result.CollectTensors(node.results);
      node.returns_nothing &= result.kind == Kind::kNone;
    }
    const Json metadata = json["metadata"];
    if (const auto stack = metadata.Find("nn_module_stack")) {
      node.module_stack = stack->Text();
    }
    if (const auto trace = metadata.Find("stack_trace")) {
      node.stack_trace = trace->Text();
    }
    return node;
  }

  static void CheckAssertion(const SourceNode& node) {
    if (node.name != "_assert_scalar" || node.arguments.size() < 2) return;
    const Argument& condition = node.arguments[0].argument;
    if (condition.kind == Kind::kNumber && condition.number.real == 0) {
      Refuse("the model does not accept these values of --dim: {0}",
             node.arguments[1].argument.text);
    }
  }

  void MarkUsed(const Argument& argument) {
    std::vector<ValueId> tensors;
    argument.CollectTensors(tensors);
    for (const ValueId id : tensors) program_.values[Index(id)].used = true;
  }

  SourceGraph ParseGraph(Json json, Scope& scope) {
    SourceGraph graph;
    for (const Json input : json["inputs"].Items()) {
      graph.inputs.push_back(ParseArgument(input, scope, Role::kDefine));
    }
    for (const Json item : json["nodes"].Items()) {
      SourceNode node = ParseNode(item, scope);
      CheckAssertion(node);
      if (ComputesNothing(node)) continue;
      for (const NamedArgument& named : node.arguments) {
        MarkUsed(named.argument);
      }
      graph.nodes.push_back(std::move(node));
    }
    for (const Json output : json["outputs"].Items()) {
      graph.outputs.push_back(ParseArgument(output, scope, Role::kUse));
      MarkUsed(graph.outputs.back());
    }
    return graph;
  }

  InputSpec ParseInputSpec(Json spec, const Argument& input) const {
    if (input.kind != Kind::kTensor) return {};
    for (const char* key :
         {"parameter_name", "buffer_name", "tensor_constant_name"}) {
      if (const std::optional<Json> name = spec.Find(key)) {
        return {InputSpec::Kind::kWeight, name->Text()};
      }
    }
    if (spec.key() == "token") return {};
    if (spec.key() != "user_input") {
      Refuse("input kind '{0}' is unknown; update memplan", spec.key());
    }
    return {InputSpec::Kind::kUser, program_.value(input.value).name};
  }

  void ParseSignature(Json signature) {
    const std::vector<Json> inputs = signature["input_specs"].Items();
    const std::vector<Json> outputs = signature["output_specs"].Items();
    if (inputs.size() != program_.graph.inputs.size() ||
        outputs.size() != program_.graph.outputs.size()) {
      Refuse("its signature does not match its graph; export the model again");
    }
    // A weight and an input may have the same name.
    llvm::StringMap<ValueId> weights;
    llvm::StringMap<ValueId> users;
    for (size_t i = 0; i < inputs.size(); ++i) {
      const Argument& input = program_.graph.inputs[i];
      const InputSpec spec = ParseInputSpec(inputs[i].Choice(), input);
      if (spec.kind == InputSpec::Kind::kWeight) {
        weights[spec.name] = input.value;
      }
      if (spec.kind == InputSpec::Kind::kUser) users[spec.name] = input.value;
      program_.input_specs.push_back(spec);
    }
    for (const Json output : outputs) {
      const Json spec = output.Choice();
      StringRef kind = spec.key();
      OutputSpec& parsed = program_.output_specs.emplace_back();
      if (kind == "token") parsed.kind = OutputSpec::Kind::kToken;
      if (!kind.consume_back("_mutation")) continue;
      const std::string key = kind.str() + "_name";
      const StringRef name = spec[key.c_str()].Text();
      const auto& targets = kind == "user_input" ? users : weights;
      if (targets.count(name) == 0) {
        Refuse("it mutates '{0}', which is not among its inputs", name);
      }
      parsed = {OutputSpec::Kind::kMutation, targets.lookup(name)};
      program_.values[Index(parsed.target)].used = true;
    }
  }

  Program& program_;
  SymbolValues symbols_;
  llvm::StringMap<Evaluation> evaluations_;
};

}  // namespace

Program ParseProgram(const Archive& archive, std::span<const DimBinding> dims) {
  const auto documents =
      std::make_shared<std::array<simdjson::dom::document, 3>>();
  size_t count = 0;
  const auto read = [&](const std::string& entry) {
    return Json::Parse(archive.ReadText(entry), entry, (*documents)[count++]);
  };
  Program program{.text = documents};
  ProgramParser parser(program);
  parser.ParseModel(read("models/" + archive.model() + ".json"), dims);
  for (const char* kind : {"weights", "constants"}) {
    const std::string folder = Format("data/{0}/", kind);
    const std::string entry =
        Format("{0}{1}_{2}_config.json", folder, archive.model(), kind);
    // PyTorch 2.8 pickled all weights into one entry, and wrote no index.
    if (archive.SizeBytes(entry)) parser.ParsePayloads(read(entry), folder);
  }
  return program;
}

}  // namespace memplan::pt2
