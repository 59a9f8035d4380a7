#include "planner/import/pt2/program.h"

#include <limits>

#include "llvm/ADT/DenseMap.h"
#include "llvm/ADT/STLExtras.h"
#include "planner/import/pt2/lower.h"
#include "planner/import/pt2/values.h"

namespace memplan::pt2 {
namespace {

using llvm::StringRef;
using Kind = Argument::Kind;

// Minor versions only add to the format.
constexpr int64_t kSchemaMajor = 8;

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
  llvm::DenseMap<StringRef, NumberId> numbers;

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
    program_.dims = values_.Bind(DynamicAxes(graph, scope),
                                 root["range_constraints"], dims);
    for (const Json input : graph["inputs"].Items()) {
      if (const std::optional<Json> tensor = input.Find("as_tensor")) {
        values_.BindLayout(
            Scope::Lookup(scope.tensor_metadata, (*tensor)["name"].Text()));
      }
    }
    program_.graph = ParseGraph(graph, scope);
    if (!program_.graph.objection.empty()) {
      Refuse("{0}", program_.graph.objection);
    }
    for (const Argument& output : program_.graph.outputs) {
      program_.needs_numbers |= output.run_number.has_value();
    }
    program_.data_remedy = values_.Finish();
    ParseSignature(root["graph_module"]["signature"]);
    CheckGuards(root, program_);
  }

  void ParsePayloads(Json root, const std::string& folder) {
    for (const Json field : root["config"].Fields()) {
      Payload& payload = program_.payloads[field.key()];
      payload.entry = folder + field["path_name"].Text().str();
      payload.pickled = field["use_pickle"].Bool();
      if (!payload.pickled) {
        payload.value = values_.Parse(field.key(), field["tensor_meta"]);
      }
    }
  }

 private:
  // Whether a tensor's name introduces it or refers to it.
  enum class Role { kDefine, kUse };

  Argument ParseTensor(Json json, Scope& scope, Role role) {
    const StringRef name = json["name"].Text();
    if (role == Role::kDefine) {
      scope.defined[name] = static_cast<ValueId>(program_.values.size());
      program_.values.push_back(
          values_.Parse(name, Scope::Lookup(scope.tensor_metadata, name)));
    }
    const auto found = scope.defined.find(name);
    if (found == scope.defined.end()) {
      Refuse("value '{0}' is used before it is defined; export the model again",
             name);
    }
    return {.kind = Kind::kTensor, .value = found->second};
  }

  Argument ParseNumber(Json json, DType dtype, Scope& scope, Role role) {
    Argument number = ParseArgument(json, scope, role);
    const std::optional<Json> name = json.Find("as_name");
    if (number.kind != Kind::kUnknown || !name) return number;
    const auto [entry, added] = scope.numbers.try_emplace(
        name->Text(), static_cast<NumberId>(program_.numbers.size()));
    if (added) program_.numbers.push_back({name->Text(), dtype});
    number.run_number = entry->second;
    return number;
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
      return Text(DTypeName(*DTypeOf(json.Int())));
    }
    if (kind == "sym_int") return ParseNumber(json, DType::kI64, scope, role);
    if (kind == "sym_float") return ParseNumber(json, DType::kF64, scope, role);
    if (kind == "sym_bool") return ParseNumber(json, DType::kBool, scope, role);
    if (kind == "optional_tensor") return ParseArgument(json, scope, role);
    if (kind == "name") {
      const Json scalar = Scope::Lookup(scope.scalars, json.Text());
      if (scalar.Choice().key() == "as_name") return {.kind = Kind::kUnknown};
      return ParseArgument(scalar, scope, role);
    }
    if (kind == "expr") {
      if (const auto& value = values_.Exact(json).value) return Number(*value);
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

  // The extents of a tensor or the value of an integer, if known exactly.
  std::optional<Dims> SizesOf(const Argument& leaf) const {
    if (leaf.kind == Kind::kNumber && leaf.number.dtype == DType::kI64) {
      return Dims{leaf.number.integer};
    }
    if (!leaf.is_tensor()) return {};
    const SourceValue& value = program_.value(leaf.value);
    if (value.bounded || !value.fault.empty()) return {};
    return value.example.shape;
  }

  // Where the arms' sizes differ, PyTorch gives the result a symbol that
  // depends on data. It does not if --dim picks the arm, or makes the two
  // agree.
  void SettleResults(const SourceNode& node, const Branch& branch,
                     const Scope& scope) {
    const Leaves results = LeavesOf(node.outputs);
    const SourceGraph* taken = branch.Taken();
    const Leaves first = LeavesOf((taken ? taken : branch.arms[0])->outputs);
    const Leaves second = LeavesOf((taken ? taken : branch.arms[1])->outputs);
    if (first.size() != results.size() || second.size() != results.size()) {
      return;
    }
    for (size_t i = 0; i < results.size(); ++i) {
      const std::optional<Dims> sizes = SizesOf(*first[i]);
      if (!sizes || sizes != SizesOf(*second[i])) continue;
      if (const auto id = results[i]->run_number; id && sizes->size() == 1) {
        const StringRef name = program_.numbers[Index(*id)].name;
        values_.Settle(Scope::Lookup(scope.scalars, name), sizes->front());
      }
      if (!results[i]->is_tensor()) continue;
      SourceValue& value = program_.values[Index(results[i]->value)];
      if (!value.bounded) continue;
      const Json metadata = Scope::Lookup(scope.tensor_metadata, value.name);
      const std::vector<Json> extents = metadata["sizes"].Items();
      for (const auto& [extent, size] : llvm::zip(extents, *sizes)) {
        values_.Settle(extent, size);
      }
      value = values_.Parse(value.name, metadata);
    }
  }

  bool ReadsBounded(const SourceNode& node) const {
    return llvm::any_of(node.arguments, [&](const NamedArgument& named) {
      const Argument& x = named.argument;
      if (x.is_tensor()) return program_.value(x.value).bounded;
      return x.run_number &&
             program_.numbers[Index(*x.run_number)].from_bounded;
    });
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
      const Argument& result = node.outputs.emplace_back(
          ParseArgument(output, scope, Role::kDefine));
      result.CollectTensors(node.results);
      node.returns_nothing &= result.kind == Kind::kNone;
    }
    node.computes_number = ComputesNothing(node) && node.outputs.size() == 1 &&
                           node.outputs[0].run_number;
    if (node.computes_number) {
      program_.numbers[Index(*node.outputs[0].run_number)].from_bounded =
          ReadsBounded(node);
    }
    node.asserts = IsAssertion(node) && !ReadsBounded(node) &&
                   node.arguments[0].argument.kind != Kind::kNumber;
    if (const std::optional<Branch> branch = AsBranch(node)) {
      program_.needs_numbers |= branch->predicate->run_number.has_value();
      SettleResults(node, *branch, scope);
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

  static void CheckAssertion(const SourceNode& node, SourceGraph& graph) {
    if (node.name != "_assert_scalar" || node.arguments.size() < 2) return;
    const Argument& condition = node.arguments[0].argument;
    if (condition.kind == Kind::kNumber && condition.number.real == 0 &&
        graph.objection.empty()) {
      graph.objection =
          Format("the model does not accept these values of --dim: {0}",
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
      CheckAssertion(node, graph);
      if (ComputesNothing(node) && !node.computes_number && !node.asserts)
        continue;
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
    if (!input.is_tensor()) return {};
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
      if (inputs[i].Choice().key() == "parameter" && input.is_tensor()) {
        program_.parameters.push_back(input.value);
      }
      program_.input_specs.push_back(spec);
    }
    for (const Json output : outputs) {
      const Json spec = output.Choice();
      StringRef kind = spec.key();
      if (kind.contains("gradient")) {
        program_.graph.outputs[program_.output_specs.size()].CollectTensors(
            program_.gradients);
      }
      OutputSpec& parsed = program_.output_specs.emplace_back();
      if (kind == "token") parsed.kind = OutputSpec::Kind::kToken;
      program_.names_gradients |=
          kind == "loss_output" || kind.contains("gradient");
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
  ValueParser values_;
};

}  // namespace

std::optional<Branch> AsBranch(const SourceNode& node) {
  const std::vector<NamedArgument>& arguments = node.arguments;
  if (node.target != "higher_order.cond" || arguments.size() < 3 ||
      !arguments[1].argument.graph || !arguments[2].argument.graph) {
    return {};
  }
  return Branch{
      &arguments[0].argument,
      {arguments[1].argument.graph.get(), arguments[2].argument.graph.get()}};
}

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
