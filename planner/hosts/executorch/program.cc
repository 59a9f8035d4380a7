#include "planner/hosts/executorch/program.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <set>
#include <utility>

#include "llvm/ADT/StringRef.h"
#include "llvm/Support/Endian.h"
#include "planner/hosts/executorch/operators.h"
#include "planner/hosts/executorch/program_generated.h"
#include "planner/hosts/executorch/tables.h"
#include "schema/limits.h"
#include "schema/support/digest.h"
#include "schema/support/error.h"

namespace memplan::pte {
namespace {

constexpr size_t kHeaderAt = 8;
constexpr size_t kShortestHeader = 24;
constexpr int8_t kExternal = 1;
constexpr int8_t kBounded = 1;
// XNNPACK's kernels read past the end of a tensor.
constexpr int64_t kXnnpackSlack = 64;

// Quantised and packed types are sized as the integers that hold them.
std::optional<DType> DTypeOf(int8_t scalar_type) {
  using enum DType;
  static const std::map<int, DType> types = {
      {0, kU8},        {1, kI8},          {2, kI16},         {3, kI32},
      {4, kI64},       {5, kF16},         {6, kF32},         {7, kF64},
      {8, kComplex32}, {9, kComplex64},   {10, kComplex128}, {11, kBool},
      {12, kI8},       {13, kU8},         {14, kI32},        {15, kBF16},
      {16, kU8},       {17, kU8},         {18, kU8},         {19, kU8},
      {20, kU8},       {21, kU8},         {22, kU16},        {23, kF8E5M2},
      {24, kF8E4M3FN}, {25, kF8E5M2FNUZ}, {26, kF8E4M3FNUZ}, {27, kU16},
      {28, kU32},      {29, kU64}};
  const auto found = types.find(scalar_type);
  if (found == types.end()) return std::nullopt;
  return found->second;
}

// What all methods of one file share while they are parsed.
struct Context {
  std::span<const std::byte> file;
  const et::Program& root;
  Program& program;
  Budget budget;
  Digest digest;
  std::map<std::string, uint32_t> weight_by_key;
  std::set<size_t> patched;

  size_t PositionOf(const void* address) const {
    return static_cast<const std::byte*>(address) - file.data();
  }

  // The writer changes these, so each must have one meaning.
  size_t Claim(const void* address) {
    if (!patched.insert(PositionOf(address)).second) {
      program.untouchable = "several tensors or methods share one table";
    }
    return PositionOf(address);
  }

  uint32_t Weight(const std::string& key, Storage storage) {
    std::vector<Storage>& weights = program.weights;
    const auto [found, added] = weight_by_key.try_emplace(key, weights.size());
    storage.space = Space::kWeight;
    if (storage.name.empty()) storage.name = key;
    if (added) weights.push_back(std::move(storage));
    return found->second;
  }

  llvm::Expected<uint32_t> SegmentWeight(uint32_t index, std::string name) {
    MEMPLAN_ASSIGN_OR_RETURN(const et::Segment* segment,
                             At(root.segments(), index, "segment"));
    return Weight(Format("segment{0}", index),
                  {.name = std::move(name),
                   .shape = {static_cast<int64_t>(segment->bytes())}});
  }
};

class MethodParser {
 public:
  MethodParser(Context& context, const et::Method& table)
      : context_(context),
        table_(table),
        data_of_(VectorLength(table.values())) {}

  llvm::Expected<Method> Parse() {
    method_.name = Text(table_.name());
    context_.digest.AddText(method_.name);
    MEMPLAN_RETURN_IF_ERROR(Arenas());
    for (uint32_t i = 0; i < data_of_.size(); ++i) {
      const et::Value& value = *table_.values()->Get(i);
      if (!IsKnown(value.content_type())) {
        context_.program.untouchable = "it has a kind of value that is new";
      }
      if (const et::Tensor* tensor = value.content_as_Tensor()) {
        MEMPLAN_RETURN_IF_ERROR(
            WithContext(Format("value {0}", i), AddTensor(i, *tensor)));
      }
    }
    MEMPLAN_RETURN_IF_ERROR(Expand(AsSpan(table_.inputs()), method_.inputs));
    MEMPLAN_RETURN_IF_ERROR(Expand(AsSpan(table_.outputs()), method_.outputs));
    for (uint32_t i = 0; i < VectorLength(table_.chains()); ++i) {
      MEMPLAN_RETURN_IF_ERROR(AddChain(*table_.chains()->Get(i)));
    }
    for (const auto& [position, condition] : false_conditions_) {
      method_.instructions[position].always_jumps =
          !passed_.contains(condition);
    }
    return std::move(method_);
  }

 private:
  llvm::Error Arenas() {
    const auto* const sizes = table_.arena_bytes();
    MEMPLAN_RETURN_IF_ERROR(context_.budget.Check(VectorLength(sizes)));
    if (VectorLength(sizes) < 2) return llvm::Error::success();
    method_.arena_bytes_at = context_.Claim(sizes->Data());
    method_.arena_bytes.resize(sizes->size());
    // FlatBuffers' verifier does not check that they are aligned.
    std::memcpy(method_.arena_bytes.data(), sizes->Data(),
                sizes->size() * sizeof(int64_t));
    method_.arena_bytes[0] = 0;
    for (const int64_t bytes : method_.arena_bytes) {
      if (bytes < 0 || bytes > kMaxBytes) {
        return BadInput("an arena's size is given as {0}", bytes);
      }
    }
    return llvm::Error::success();
  }

  llvm::Error Allocate(Data& data, const et::Allocation& allocation,
                       const uint8_t* reference) {
    const uint32_t memory = allocation.memory_id();
    if (memory == 0 || memory >= method_.arena_bytes.size()) {
      return BadInput("the method has no arena with memory id {0}", memory);
    }
    const uint64_t offset =
        uint64_t{allocation.offset_high()} << 32 | allocation.offset_low();
    if (std::cmp_greater(offset, kMaxBytes - data.size_bytes)) {
      return BadInput("its offset, {0}, is out of range", offset);
    }
    if (HasFieldAfter(allocation, et::Allocation::VT_OFFSET_HIGH)) {
      context_.program.untouchable = "an allocation has a field that is new";
    }
    const auto begin = static_cast<int64_t>(offset);
    data.place = {memory, begin, begin + data.size_bytes};
    data.reference_at = context_.Claim(reference);
    return llvm::Error::success();
  }

  llvm::Error Size(Data& data, const et::Tensor& tensor) {
    const std::optional<DType> dtype = DTypeOf(tensor.scalar_type());
    if (!dtype) {
      return BadInput("scalar type {0} is unknown", int{tensor.scalar_type()});
    }
    data.dtype = *dtype;
    data.dynamic = tensor.dynamism() != 0;
    if (data.dynamic && tensor.dynamism() != kBounded) {
      return BadInput(
          "its shape has no upper bound; export it with a `max` for each "
          "dynamic dimension");
    }
    if (tensor.storage_offset() != 0) {
      return BadInput("it has a storage offset, which ExecuTorch refuses");
    }
    const std::span<const int32_t> sizes = AsSpan(tensor.sizes());
    MEMPLAN_RETURN_IF_ERROR(context_.budget.Check(sizes.size()));
    data.shape.assign(sizes.begin(), sizes.end());
    const std::optional<int64_t> count = CheckedElementCount(data.shape);
    if (!count || *count > kMaxBytes / ElementBytes(data.dtype)) {
      return BadInput("its shape is negative or overflows");
    }
    if (*count == 0 || data.shape.size() > kMaxRank) data.shape = {*count};
    data.size_bytes = *count * ElementBytes(data.dtype);
    context_.digest.AddNumber(tensor.scalar_type());
    for (const int32_t size : sizes) context_.digest.AddNumber(size);
    return llvm::Error::success();
  }

  llvm::Error AddTensor(uint32_t value, const et::Tensor& tensor) {
    Data data{.value = value};
    MEMPLAN_RETURN_IF_ERROR(Size(data, tensor));
    const et::TensorExtras* const extras = tensor.extras();
    if (extras != nullptr) data.name = Text(extras->name());
    const bool external = extras != nullptr && extras->location() == kExternal;
    data.external = external;
    data.initialised = external || tensor.data_index() > 0;
    if (tensor.allocation() != nullptr) {
      MEMPLAN_RETURN_IF_ERROR(
          Allocate(data, *tensor.allocation(),
                   AsTable(tensor).GetAddressOf(et::Tensor::VT_ALLOCATION)));
    } else if (data.initialised) {
      data.weight = context_.Weight(
          external ? "external " + data.name
                   : Format("constant{0}", tensor.data_index()),
          {.name = data.name, .dtype = data.dtype, .shape = data.shape});
    }
    data_of_[value] = method_.data.size();
    method_.data.push_back(std::move(data));
    return llvm::Error::success();
  }

  llvm::Expected<const et::Value*> ValueAt(int32_t index) const {
    return At(table_.values(), index, "value");
  }

  static const et::TensorList* AsList(const et::Value& value) {
    const et::TensorList* const list = value.content_as_TensorList();
    return list != nullptr ? list : value.content_as_OptionalTensorList();
  }

  // Appends the tensors that the values are or hold.
  llvm::Error Expand(std::span<const int32_t> values,
                     std::vector<uint32_t>& tensors) {
    for (const int32_t& index : values) {
      MEMPLAN_ASSIGN_OR_RETURN(const et::Value* value, ValueAt(index));
      const et::TensorList* const list = AsList(*value);
      const std::span<const int32_t> items =
          list != nullptr ? AsSpan(list->items()) : std::span(&index, 1);
      MEMPLAN_RETURN_IF_ERROR(context_.budget.Check(items.size() + 1));
      for (const int32_t item : items) {
        context_.digest.AddNumber(item);
        if (item == -1) continue;
        MEMPLAN_ASSIGN_OR_RETURN(const et::Value* held, ValueAt(item));
        if (held->content_type() == et::Content::Bool) passed_.insert(item);
        if (data_of_[item]) tensors.push_back(*data_of_[item]);
      }
    }
    return llvm::Error::success();
  }

  llvm::Expected<KernelArguments> Split(std::span<const int32_t> values) {
    KernelArguments split;
    if (values.empty()) return split;
    MEMPLAN_RETURN_IF_ERROR(
        Expand(values.first(values.size() - 1), split.operands));
    MEMPLAN_RETURN_IF_ERROR(Expand(values.last(1), split.results));
    return split;
  }

  llvm::Expected<Instruction> Kernel(const et::KernelCall& call) {
    MEMPLAN_ASSIGN_OR_RETURN(const et::Operator* op,
                             At(table_.operators(), call.op(), "operator"));
    MEMPLAN_ASSIGN_OR_RETURN(const KernelArguments arguments,
                             Split(AsSpan(call.arguments())));
    if (HasFieldAfter(call, et::KernelCall::VT_ARGUMENTS)) {
      context_.program.untouchable = "a kernel call has a field that is new";
    }
    const std::string name = Text(op->name());
    const std::string overload = Text(op->overload());
    Instruction result = DescribeKernel(name, overload, arguments);
    result.origin.op = overload.empty() ? name : name + "." + overload;
    return result;
  }

  llvm::Expected<uint32_t> BlobOf(const et::BlobReference& reference) {
    const uint32_t index = reference.index();
    if (reference.location() == kInSegment) {
      return context_.SegmentWeight(index, "");
    }
    MEMPLAN_ASSIGN_OR_RETURN(const et::Blob* blob,
                             At(context_.root.blobs(), index, "blob"));
    return context_.Weight(
        Format("blob{0}", index),
        {.shape = {static_cast<int64_t>(VectorLength(blob->data()))}});
  }

  llvm::Error AddScratch(const et::Scratch& scratch, Instruction& user) {
    if (scratch.allocation() == nullptr ||
        std::cmp_greater(scratch.bytes(), kMaxBytes)) {
      return BadInput("its scratch has no allocation, or too large a size");
    }
    const auto bytes = static_cast<int64_t>(scratch.bytes());
    const auto index = static_cast<uint32_t>(method_.data.size());
    Data data{.value = static_cast<uint32_t>(data_of_.size()) + scratch_++,
              .shape = {bytes},
              .size_bytes = bytes};
    MEMPLAN_RETURN_IF_ERROR(
        Allocate(data, *scratch.allocation(),
                 AsTable(scratch).GetAddressOf(et::Scratch::VT_ALLOCATION)));
    method_.data.push_back(std::move(data));
    user.mentions.push_back({index, Role::kWrite});
    return llvm::Error::success();
  }

  llvm::Expected<Instruction> Delegate(const et::DelegateCall& call) {
    MEMPLAN_ASSIGN_OR_RETURN(
        const et::Delegate* delegate,
        At(table_.delegates(), call.delegate(), "delegate"));
    MEMPLAN_ASSIGN_OR_RETURN(const KernelArguments arguments,
                             Split(AsSpan(call.arguments())));
    Instruction result{.kind = Instruction::Kind::kDelegate,
                       .origin = {.op = Text(delegate->backend())}};
    if (llvm::StringRef(result.origin.op).contains_insensitive("xnnpack")) {
      method_.slack_bytes = kXnnpackSlack;
    }
    // The outputs come last, and there is at least one.
    for (const uint32_t data : arguments.operands) {
      result.mentions.push_back({data, Role::kUnknown});
    }
    for (const uint32_t data : arguments.results) {
      result.mentions.push_back({data, Role::kWrite});
    }
    for (uint32_t i = 0; i < VectorLength(call.scratch()); ++i) {
      MEMPLAN_RETURN_IF_ERROR(AddScratch(*call.scratch()->Get(i), result));
    }
    if (HasFieldAfter(call, et::DelegateCall::VT_SCRATCH)) {
      context_.program.untouchable = "a delegate call has a field that is new";
    }
    if (delegate->blob() != nullptr) {
      MEMPLAN_ASSIGN_OR_RETURN(result.blobs.emplace_back(),
                               BlobOf(*delegate->blob()));
    }
    return result;
  }

  llvm::Expected<Instruction> Move(const et::Move& move) {
    const std::array values = {move.source(), move.target()};
    MEMPLAN_ASSIGN_OR_RETURN(const KernelArguments ends, Split(values));
    Instruction result{.kind = Instruction::Kind::kMove,
                       .origin = {.op = "move"}};
    if (data_of_[move.source()] && data_of_[move.target()]) {
      result.mentions = {{ends.operands[0], Role::kRead}};
      result.alias = ends.results[0];
    } else if (!ends.operands.empty() || !ends.results.empty()) {
      context_.program.untouchable =
          "it moves a list, or a tensor to or from another kind of value";
    }
    return result;
  }

  llvm::Expected<Instruction> Jump(const et::JumpFalse& jump, size_t chain_at,
                                   size_t chain_length) {
    if (jump.destination() < 0 ||
        std::cmp_greater(jump.destination(), chain_length)) {
      return BadInput("it jumps to instruction {0}, of {1}", jump.destination(),
                      chain_length);
    }
    MEMPLAN_ASSIGN_OR_RETURN(const et::Value* condition,
                             ValueAt(jump.condition()));
    Instruction result{
        .kind = Instruction::Kind::kJump,
        .origin = {.op = "jump_false"},
        .destination = static_cast<uint32_t>(chain_at + jump.destination())};
    if (const std::optional<uint32_t> data = data_of_[jump.condition()]) {
      result.mentions = {{*data, Role::kRead}};
    }
    const et::Bool* const flag = condition->content_as_Bool();
    if (flag != nullptr && !flag->value()) {
      false_conditions_.emplace_back(method_.instructions.size(),
                                     jump.condition());
    }
    return result;
  }

  llvm::Expected<Instruction> Describe(const et::Instruction& instruction,
                                       size_t chain_at, size_t chain_length) {
    if (const auto* call = instruction.action_as_KernelCall()) {
      return Kernel(*call);
    }
    if (const auto* call = instruction.action_as_DelegateCall()) {
      return Delegate(*call);
    }
    if (const auto* move = instruction.action_as_Move()) return Move(*move);
    if (const auto* jump = instruction.action_as_JumpFalse()) {
      return Jump(*jump, chain_at, chain_length);
    }
    if (instruction.action_type() == et::Action::Free) {
      return Instruction{.kind = Instruction::Kind::kFree,
                         .origin = {.op = "free"}};
    }
    return BadInput("its kind, {0}, is unknown or has no arguments",
                    static_cast<int>(instruction.action_type()));
  }

  static void Locate(const et::Trace& trace, Origin& origin) {
    if (VectorLength(trace.frames()) == 0) return;
    const et::Frame& frame = *trace.frames()->Get(trace.frames()->size() - 1);
    origin.file = Text(frame.file());
    origin.line = std::max(frame.line(), 0);
    origin.code = Text(frame.code());
  }

  llvm::Error AddChain(const et::Chain& chain) {
    const size_t chain_at = method_.instructions.size();
    const size_t length = VectorLength(chain.instructions());
    for (uint32_t i = 0; i < length; ++i) {
      llvm::Expected<Instruction> instruction =
          Describe(*chain.instructions()->Get(i), chain_at, length);
      if (!instruction) {
        return WithContext(Format("instruction {0}", chain_at + i),
                           instruction.takeError());
      }
      Origin& origin = instruction->origin;
      origin.name = Format("{0}:{1}", method_.name, chain_at + i);
      if (VectorLength(chain.traces()) == length) {
        Locate(*chain.traces()->Get(i), origin);
      }
      context_.digest.AddText(origin.op);
      context_.digest.AddNumber(instruction->destination);
      method_.instructions.push_back(std::move(*instruction));
    }
    return llvm::Error::success();
  }

  Context& context_;
  const et::Method& table_;
  Method method_;
  // By value.
  std::vector<std::optional<uint32_t>> data_of_;
  uint32_t scratch_ = 0;
  // Bools that the caller or an instruction might change.
  std::set<int32_t> passed_;
  // Jumps, and their conditions, where those start as false.
  std::vector<std::pair<size_t, int32_t>> false_conditions_;
};

llvm::Error ReadHeader(std::span<const std::byte> file, FileLayout& layout) {
  using llvm::support::endian::read32le;
  using llvm::support::endian::read64le;
  layout.program_bytes = file.size();
  layout.has_header = file.size() >= kHeaderAt + kShortestHeader &&
                      std::memcmp(&file[kHeaderAt], "eh00", 4) == 0;
  if (!layout.has_header) return llvm::Error::success();
  const uint32_t length = read32le(&file[kHeaderAt + 4]);
  layout.program_bytes = read64le(&file[kProgramBytesAt]);
  layout.segment_base = read64le(&file[kSegmentBaseAt]);
  if (std::max(layout.program_bytes, layout.segment_base) > file.size()) {
    return BadInput(
        "it is truncated: its header needs {0} bytes, but it has {1}",
        std::max(layout.program_bytes, layout.segment_base), file.size());
  }
  if (length < kShortestHeader || kHeaderAt + length > layout.program_bytes ||
      (layout.segment_base != 0 &&
       layout.segment_base < layout.program_bytes)) {
    return BadInput("its extended header is damaged");
  }
  return llvm::Error::success();
}

llvm::Expected<const et::Program*> VerifiedRoot(
    std::span<const std::byte> bytes) {
  if (bytes.size() >= FLATBUFFERS_MAX_BUFFER_SIZE) {
    return BadInput("its program is larger than a FlatBuffer can be");
  }
  constexpr uint32_t kDepth = 16;
  // A table and the reference to it take this much, unless it is shared.
  constexpr size_t kLeastTableBytes = 8;
  const auto* const data = reinterpret_cast<const uint8_t*>(bytes.data());
  flatbuffers::Verifier verifier(data, bytes.size(), kDepth,
                                 bytes.size() / kLeastTableBytes + 1024);
  if (bytes.size() < kHeaderAt || !et::VerifyProgramBuffer(verifier)) {
    return BadInput("it is damaged or truncated: not a valid ET12 program");
  }
  return et::GetProgram(data);
}

llvm::Error CheckSegments(const Context& context) {
  const auto* const segments = context.root.segments();
  const size_t base = context.program.layout.segment_base;
  const size_t room = base == 0 ? 0 : context.file.size() - base;
  for (uint32_t i = 0; i < VectorLength(segments); ++i) {
    const et::Segment& segment = *segments->Get(i);
    if (segment.bytes() != 0 && (segment.offset() > room ||
                                 segment.bytes() > room - segment.offset())) {
      return BadInput("it is truncated: segment {0} lies outside the file", i);
    }
  }
  return llvm::Error::success();
}

// Only a delegate's blob says which named data it reads, so the first is
// charged with all of it.
llvm::Error ChargeNamedData(Context& context) {
  for (Method& method : context.program.methods) {
    const auto first = std::ranges::find(
        method.instructions, Instruction::Kind::kDelegate, &Instruction::kind);
    if (first == method.instructions.end()) continue;
    for (uint32_t i = 0; i < VectorLength(context.root.named_data()); ++i) {
      const et::NamedData& named = *context.root.named_data()->Get(i);
      MEMPLAN_ASSIGN_OR_RETURN(
          first->blobs.emplace_back(),
          context.SegmentWeight(named.segment(), Text(named.key())));
    }
    break;
  }
  return llvm::Error::success();
}

}  // namespace

std::string Method::NameOf(uint32_t index) const {
  const Data& named = data[index];
  return named.name.empty() ? Format("{0}%{1}", name, named.value) : named.name;
}

llvm::Error Budget::Check(size_t units) {
  Spend(units);
  if (!spent()) return llvm::Error::success();
  return BadInput("it is too large or too intricate to analyse");
}

llvm::Expected<Program> ParseProgram(std::span<const std::byte> file) {
  Program program;
  MEMPLAN_RETURN_IF_ERROR(ReadHeader(file, program.layout));
  MEMPLAN_ASSIGN_OR_RETURN(
      const et::Program* root,
      VerifiedRoot(file.first(program.layout.program_bytes)));
  // Lists can be shared, so a small file could expand without limit.
  constexpr int64_t kSpare = 1 << 20;
  Context context{
      file, *root, program,
      Budget(static_cast<int64_t>(program.layout.program_bytes) + kSpare)};
  MEMPLAN_RETURN_IF_ERROR(CheckSegments(context));
  if (root->version() != 0) {
    program.untouchable = Format("its version, {0}, is new", root->version());
  }
  if (VectorLength(root->methods()) == 0) return BadInput("it has no methods");
  for (const et::Method* table : *root->methods()) {
    MEMPLAN_ASSIGN_OR_RETURN(
        Method method, WithContext(Format("method '{0}'", Text(table->name())),
                                   MethodParser(context, *table).Parse()));
    program.methods.push_back(std::move(method));
  }
  MEMPLAN_RETURN_IF_ERROR(ChargeNamedData(context));
  program.fingerprint = context.digest.value();
  return program;
}

}  // namespace memplan::pte
