#include "planner/hosts/tflite_micro/rewrite/draft.h"

#include <algorithm>
#include <deque>
#include <map>
#include <string_view>
#include <tuple>
#include <utility>

#include "llvm/ADT/STLExtras.h"
#include "planner/hosts/tflite_micro/offline_plan.h"
#include "planner/hosts/tflite_micro/rewrite/file_tree.h"
#include "planner/hosts/tflite_micro/rewrite/rewritable.h"
#include "planner/import/tflite/model_generated.h"
#include "schema/support/error.h"

namespace memplan::tflite {
namespace {

// An operator that a draft may add, with the versions of it that first took
// each type and more than four axes.
struct NewBuiltin {
  std::string_view name;
  uint8_t number;
  uint32_t int8_version;
  uint32_t int16_version;
  uint32_t five_axes_version;
};

constexpr NewBuiltin kNewBuiltins[] = {
    {"CONCATENATION", 2, 2, 3, 1}, {"MAX_POOL_2D", 17, 2, 3, 1},
    {"PAD", 34, 2, 3, 4},          {"RESHAPE", 22, 1, 1, 1},
    {"SLICE", 65, 2, 4, 5},
};

// Converters join the names of all the layers that they fuse, each with a path.
std::string_view ShortName(std::string_view name) {
  constexpr size_t kMaxBytes = 24;
  name = name.substr(0, name.find(';'));
  name.remove_prefix(name.size() - std::min(name.size(), kMaxBytes));
  // Not from the middle of a UTF-8 character.
  while (!name.empty() && (name[0] & 0xC0) == 0x80) name.remove_prefix(1);
  return name;
}

// Nothing if the tensor's data does not have that part.
std::optional<std::string> CutData(const TensorInfo& tensor, ChannelCut cut) {
  if (cut.axis >= tensor.shape.size() || cut.begin < 0 ||
      cut.begin >= cut.end || cut.end > tensor.shape[cut.axis]) {
    return std::nullopt;
  }
  const int64_t bits = tensor.packed_bits != 0 ? tensor.packed_bits
                                               : 8 * ElementBytes(tensor.dtype);
  const int64_t all_bits = ElementCount(tensor.shape) * bits;
  if (all_bits == 0 || all_bits > 8 * std::ssize(tensor.data)) {
    return std::nullopt;
  }
  int64_t channel_bits = bits;
  for (size_t axis = cut.axis + 1; axis < tensor.shape.size(); ++axis) {
    channel_bits *= tensor.shape[axis];
  }
  const int64_t run_bits = (cut.end - cut.begin) * channel_bits;
  std::string part;
  int64_t written = 0;
  for (int64_t run = cut.begin * channel_bits; run < all_bits;
       run += tensor.shape[cut.axis] * channel_bits) {
    if (channel_bits % 8 == 0) {
      part += tensor.data.substr(run / 8, run_bits / 8);
      continue;
    }
    // Packed elements fill a byte from its lowest bit.
    for (int64_t at = run; at < run + run_bits; at += bits, written += bits) {
      const unsigned byte = static_cast<uint8_t>(tensor.data[at / 8]);
      if (written % 8 == 0) part += '\0';
      part.back() |= (byte >> at % 8 & ((1u << bits) - 1)) << written % 8;
    }
  }
  return part;
}

class DraftWriter {
 public:
  DraftWriter(const Model& model, const Draft& draft, FileTree tree)
      : model_(model),
        draft_(draft),
        tree_(std::move(tree)),
        own_count_(model.subgraphs[0].end),
        old_tensors_(Take(main(), SubgraphField::kTensors)),
        old_operators_(Take(main(), SubgraphField::kOperators)),
        old_buffers_(Take(tree_.root, ModelField::kBuffers)),
        old_codes_(Take(tree_.root, ModelField::kCodes)),
        uses_(own_count_ + draft.tensors.size()),
        numbers_(uses_.size()) {}

  llvm::Expected<std::string> Write() {
    // By convention the first buffer is empty, for all tensors without data.
    buffers().emplace_back();
    FindUses();
    for (DraftIndex i = 0; i < uses_.size(); ++i) {
      if (uses_[i] != Use::kNone) MEMPLAN_RETURN_IF_ERROR(AddTensor(i));
    }
    for (const DraftOperator& op : draft_.operators) {
      MEMPLAN_RETURN_IF_ERROR(AddOperator(op));
    }
    Renumber(main(), SubgraphField::kInputs);
    Renumber(main(), SubgraphField::kOutputs);
    ForEachSignaturePort(tree_.root, [&](TreeField& tensor) {
      tensor = NumberField(4, numbers_[tensor.number]);
    });
    KeepOtherSubgraphs();
    KeepMetadata();
    return WriteFileTree(tree_);
  }

 private:
  // A tensor that users can ask for is never merged with another.
  enum class Use : uint8_t { kNone, kOperand, kVisible };

  // Leaves the list empty.
  static std::vector<TreeTable> Take(TreeTable& table, size_t field) {
    table.Edit(field).kind = FieldKind::kTables;
    return std::exchange(table.Edit(field).tables, {});
  }

  TreeTable& main() {
    return tree_.root.Edit(ModelField::kSubgraphs).tables[0];
  }
  std::vector<TreeTable>& buffers() {
    return tree_.root.Edit(ModelField::kBuffers).tables;
  }
  std::vector<TreeTable>& codes() {
    return tree_.root.Edit(ModelField::kCodes).tables;
  }

  TreeField Own(FieldKind kind, std::string bytes) {
    return {.kind = kind, .bytes = owned_.emplace_back(std::move(bytes))};
  }

  template <typename List>
  TreeField Words(const List& list) {
    std::string bytes;
    for (const int32_t word : list) {
      bytes.append(reinterpret_cast<const char*>(&word), sizeof word);
    }
    TreeField field = Own(FieldKind::kNumbers, std::move(bytes));
    field.width = 4;
    return field;
  }

  void Mark(DraftIndex index, Use use) {
    uses_[index] = std::max(uses_[index], use);
  }

  void MarkAll(const TreeField& list) {
    for (size_t i = 0; i < list.count(); ++i) {
      if (list.Word(i) >= 0) Mark(list.Word(i), Use::kVisible);
    }
  }

  void FindUses() {
    MarkAll(main()[SubgraphField::kInputs]);
    MarkAll(main()[SubgraphField::kOutputs]);
    ForEachSignaturePort(tree_.root, [&](const TreeField& tensor) {
      Mark(tensor.number, Use::kVisible);
    });
    for (TensorIndex i = 0; i < own_count_; ++i) {
      if (model_.tensors[i].home == Home::kVariable) Mark(i, Use::kVisible);
    }
    for (const DraftOperator& op : draft_.operators) {
      for (const auto& input : op.inputs) {
        if (input) Mark(*input, Use::kOperand);
      }
      for (const DraftIndex output : op.outputs) Mark(output, Use::kVisible);
      if (op.like) {
        MarkAll(old_operators_[*op.like][OperatorField::kIntermediates]);
      }
    }
  }

  // Of a list of the first subgraph's tensors.
  void Renumber(TreeTable& table, size_t field) {
    const TreeField& old = table[field];
    if (old.kind == FieldKind::kAbsent) return;
    std::vector<int32_t> list;
    for (size_t i = 0; i < old.count(); ++i) {
      list.push_back(old.Word(i) < 0 ? -1 : numbers_[old.Word(i)]);
    }
    table.Edit(field) = Words(list);
  }

  uint32_t AddBuffer(TreeField data) {
    buffers().emplace_back().Edit(BufferField::kData) = std::move(data);
    return buffers().size() - 1;
  }

  uint32_t KeepBuffer(size_t old) {
    const TreeField& data = old_buffers_[old][BufferField::kData];
    if (data.bytes.empty()) return 0;
    uint32_t& kept = kept_buffers_[old];
    if (kept == 0) kept = AddBuffer(data);
    return kept;
  }

  void KeepBufferOf(TreeTable& table, size_t field) {
    const uint32_t kept = KeepBuffer(table[field].number);
    table.Edit(field) = kept != 0 ? NumberField(4, kept) : TreeField();
  }

  void KeepCodeOf(TreeTable& op) {
    const size_t old = op[OperatorField::kCode].number;
    const auto [kept, added] = kept_codes_.try_emplace(old, codes().size());
    if (added) codes().push_back(old_codes_[old]);
    op.Edit(OperatorField::kCode) = NumberField(4, kept->second);
  }

  // Old converters gave a depthwise bias the axis of its filter, which TFLite
  // Micro ignores and LiteRT refuses.
  TreeTable CopyOfTensor(TensorIndex index) const {
    TreeTable tensor = old_tensors_[index];
    if (model_.tensors[index].shape.size() == 1) {
      for (TreeTable& table : tensor.Edit(TensorField::kQuantization).tables) {
        table.Edit(QuantizationField::kAxis) = {};
      }
    }
    return tensor;
  }

  // Makes `index` another name of the first tensor with that key, if any.
  template <typename Map>
  bool Merge(DraftIndex index, Map& known, typename Map::key_type key) {
    numbers_[index] =
        known.try_emplace(std::move(key), numbers_[index]).first->second;
    return numbers_[index] < std::ssize(main()[SubgraphField::kTensors].tables);
  }

  llvm::Error AddTensor(DraftIndex index) {
    numbers_[index] = main()[SubgraphField::kTensors].tables.size();
    if (index >= own_count_) return AddNewTensor(index);
    constexpr size_t kMaxMergedBytes = 64;
    const TensorInfo& info = model_.tensors[index];
    if (uses_[index] == Use::kOperand && info.home == Home::kConstant &&
        info.dtype == DType::kI32 && info.Scales().empty() &&
        info.data.size() <= kMaxMergedBytes &&
        Merge(index, integers_, {info.shape, info.data})) {
      return llvm::Error::success();
    }
    TreeTable tensor = CopyOfTensor(index);
    KeepBufferOf(tensor, TensorField::kBuffer);
    main().Edit(SubgraphField::kTensors).tables.push_back(std::move(tensor));
    return llvm::Error::success();
  }

  llvm::Error AddNewTensor(DraftIndex index) {
    constexpr uint8_t kInt32Type = 2;
    const DraftTensor& wanted = draft_.tensors[index - own_count_];
    TreeTable tensor;
    if (!wanted.like) {
      const std::string_view data = Words(wanted.numbers).bytes;
      if (Merge(index, integers_, {wanted.shape, data})) {
        return llvm::Error::success();
      }
      tensor.Edit(TensorField::kType) = NumberField(1, kInt32Type);
      tensor.Edit(TensorField::kBuffer) =
          NumberField(4, AddBuffer({.kind = FieldKind::kData, .bytes = data}));
    } else if (const std::optional<ChannelCut> cut = wanted.cut) {
      if (model_.tensors[*wanted.like].home == Home::kConstant &&
          Merge(
              index, parts_,
              {*wanted.like, cut->axis, cut->begin, cut->end, wanted.shape})) {
        return llvm::Error::success();
      }
      MEMPLAN_ASSIGN_OR_RETURN(tensor, PartOf(*wanted.like, *cut));
    } else {
      tensor = CopyOfTensor(*wanted.like);
      KeepBufferOf(tensor, TensorField::kBuffer);
    }
    tensor.Edit(TensorField::kShape) = Words(wanted.shape);
    tensor.Edit(TensorField::kSignature) = {};
    tensor.Edit(TensorField::kIsVariable) = {};
    const std::string_view stem =
        wanted.like ? ShortName(model_.tensors[*wanted.like].name) : "";
    tensor.Edit(TensorField::kName) =
        Own(FieldKind::kText,
            std::string(stem) + '#' + std::to_string(numbers_[index]));
    main().Edit(SubgraphField::kTensors).tables.push_back(std::move(tensor));
    return llvm::Error::success();
  }

  llvm::Expected<TreeTable> PartOf(TensorIndex whole, ChannelCut cut) {
    const TensorInfo& info = model_.tensors[whole];
    TreeTable tensor = CopyOfTensor(whole);
    tensor.Edit(TensorField::kBuffer) = {};
    if (info.home == Home::kConstant) {
      std::optional<std::string> data = CutData(info, cut);
      if (!data) {
        return BadInput("the data of '{0}' does not fill its shape {1}",
                        info.name, FormatShape(info.shape));
      }
      // Tensors that shared a buffer share its parts.
      TreeField field = Own(FieldKind::kData, std::move(*data));
      uint32_t& buffer = part_buffers_[field.bytes];
      if (buffer == 0) buffer = AddBuffer(std::move(field));
      tensor.Edit(TensorField::kBuffer) = NumberField(4, buffer);
    }
    for (TreeTable& table : tensor.Edit(TensorField::kQuantization).tables) {
      if (table[QuantizationField::kAxis].number != cut.axis) continue;
      for (const auto field :
           {QuantizationField::kMin, QuantizationField::kMax,
            QuantizationField::kScales, QuantizationField::kZeroPoints}) {
        TreeField& list = table.Edit(field);
        if (list.count() <= 1) continue;
        if (std::cmp_less(list.count(), cut.end)) {
          return BadInput("'{0}' has fewer scales than channels", info.name);
        }
        list.bytes = list.bytes.substr(cut.begin * list.width,
                                       (cut.end - cut.begin) * list.width);
      }
    }
    return tensor;
  }

  llvm::Error AddOperator(const DraftOperator& wanted) {
    TreeTable op;
    if (wanted.like) {
      op = old_operators_[*wanted.like];
      KeepCodeOf(op);
      Renumber(op, OperatorField::kIntermediates);
    } else {
      MEMPLAN_ASSIGN_OR_RETURN(op, NewOperator(wanted));
    }
    // These are the first options of every operator that has them.
    for (TreeTable& options : op.Edit(OperatorField::kOptions).tables) {
      if (wanted.pads_same) {
        options.Edit(0) = NumberField(
            1, static_cast<uint8_t>(*wanted.pads_same ? wire::Padding::kSame
                                                      : wire::Padding::kValid));
      }
      if (wanted.strides) {
        options.Edit(1) = NumberField(4, wanted.strides->second);
        options.Edit(2) = NumberField(4, wanted.strides->first);
      }
    }
    std::vector<int32_t> list;
    for (const auto& input : wanted.inputs) {
      list.push_back(input ? numbers_[*input] : -1);
    }
    op.Edit(OperatorField::kInputs) = Words(list);
    list.clear();
    for (const DraftIndex output : wanted.outputs) {
      list.push_back(numbers_[output]);
    }
    op.Edit(OperatorField::kOutputs) = Words(list);
    main().Edit(SubgraphField::kOperators).tables.push_back(std::move(op));
    return llvm::Error::success();
  }

  // The place among the old codes of that builtin, which is added if need be.
  size_t CodeOf(const NewBuiltin& builtin) {
    const auto found = llvm::find_if(old_codes_, [&](const TreeTable& code) {
      return std::max(code[CodeField::kNarrowBuiltin].number,
                      code[CodeField::kBuiltin].number) == builtin.number;
    });
    if (found != old_codes_.end()) return found - old_codes_.begin();
    TreeTable& code = old_codes_.emplace_back();
    code.Edit(CodeField::kNarrowBuiltin) = NumberField(1, builtin.number);
    code.Edit(CodeField::kBuiltin) = NumberField(4, builtin.number);
    return old_codes_.size() - 1;
  }

  uint64_t VersionFor(const NewBuiltin& builtin, DraftIndex result) const {
    const DraftTensor* added =
        result < own_count_ ? nullptr : &draft_.tensors[result - own_count_];
    const TensorInfo& like = model_.tensors[added ? *added->like : result];
    return std::max((added ? added->shape : like.shape).size() > 4
                        ? builtin.five_axes_version
                        : 1,
                    like.dtype == DType::kI16  ? builtin.int16_version
                    : like.dtype == DType::kI8 ? builtin.int8_version
                                               : 1);
  }

  llvm::Expected<TreeTable> NewOperator(const DraftOperator& wanted) {
    const NewBuiltin* builtin =
        std::ranges::find(kNewBuiltins, wanted.name, &NewBuiltin::name);
    if (builtin == std::end(kNewBuiltins)) {
      return BadInput("a rewrite cannot add the operator {0}", wanted.name);
    }
    TreeTable op;
    op.Edit(OperatorField::kCode) = NumberField(4, CodeOf(*builtin));
    KeepCodeOf(op);
    TreeField& version =
        codes()[op[OperatorField::kCode].number].Edit(CodeField::kVersion);
    version = NumberField(
        4, std::max(version.number, VersionFor(*builtin, wanted.outputs[0])));
    const auto options = [&](wire::Options type) -> TreeTable& {
      op.Edit(OperatorField::kOptionsType) =
          NumberField(1, static_cast<uint8_t>(type));
      TreeField& field = op.Edit(OperatorField::kOptions);
      field.kind = FieldKind::kTable;
      return field.tables.emplace_back();
    };
    if (wanted.name == "CONCATENATION") {
      options(wire::Options::Concatenation).Edit(0) =
          NumberField(4, wanted.axis);
    } else if (wanted.name == "MAX_POOL_2D") {
      // The window's width and height follow the strides.
      TreeTable& pool = options(wire::Options::Pool);
      for (const size_t field : {3, 4}) pool.Edit(field) = NumberField(4, 1);
    }
    return op;
  }

  void KeepOtherSubgraphs() {
    for (TreeTable& subgraph :
         llvm::drop_begin(tree_.root.Edit(ModelField::kSubgraphs).tables)) {
      for (TreeTable& tensor : subgraph.Edit(SubgraphField::kTensors).tables) {
        KeepBufferOf(tensor, TensorField::kBuffer);
      }
      for (TreeTable& op : subgraph.Edit(SubgraphField::kOperators).tables) {
        KeepCodeOf(op);
      }
    }
  }

  void KeepMetadata() {
    auto& entries = tree_.root.Edit(ModelField::kMetadata).tables;
    std::erase_if(entries, [](const TreeTable& entry) {
      return entry[MetadataField::kName].bytes == kPlanName;
    });
    for (TreeTable& entry : entries) {
      KeepBufferOf(entry, MetadataField::kBuffer);
    }
    TreeField& old = tree_.root.Edit(ModelField::kOldMetadata);
    std::vector<int32_t> list;
    for (size_t i = 0; i < old.count(); ++i) {
      list.push_back(KeepBuffer(old.Word(i)));
    }
    if (!list.empty()) old = Words(list);
  }

  const Model& model_;
  const Draft& draft_;
  FileTree tree_;
  // Of the first subgraph's tensors.
  const TensorIndex own_count_;
  const std::vector<TreeTable> old_tensors_;
  const std::vector<TreeTable> old_operators_;
  const std::vector<TreeTable> old_buffers_;
  std::vector<TreeTable> old_codes_;
  // Both by DraftIndex. The numbers are those in the new file.
  std::vector<Use> uses_;
  std::vector<int32_t> numbers_;
  // From old numbers to new ones.
  std::map<size_t, uint32_t> kept_buffers_;
  std::map<size_t, uint32_t> kept_codes_;
  // The new numbers of constants, by what makes them equal.
  std::map<std::pair<Dims, std::string_view>, int32_t> integers_;
  std::map<std::tuple<TensorIndex, size_t, int64_t, int64_t, Dims>, int32_t>
      parts_;
  std::map<std::string_view, uint32_t> part_buffers_;
  // What the tree borrows, besides the file.
  std::deque<std::string> owned_;
};

}  // namespace

Draft DraftOf(const Model& model) {
  Draft draft;
  for (const OperatorInfo& op : model.subgraphs[0].operators) {
    draft.operators.push_back(
        {.like = static_cast<uint32_t>(draft.operators.size()),
         .inputs = op.inputs,
         .outputs = op.outputs});
  }
  return draft;
}

llvm::Expected<std::string> WriteDraft(std::span<const std::byte> file,
                                       const Model& model, const Draft& draft) {
  MEMPLAN_ASSIGN_OR_RETURN(FileTree tree,
                           WithContext("the model cannot be rewritten",
                                       ReadRewritable(file, model)));
  return DraftWriter(model, draft, std::move(tree)).Write();
}

}  // namespace memplan::tflite
