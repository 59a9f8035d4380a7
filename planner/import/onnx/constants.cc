#include "planner/import/onnx/constants.h"

#include <memory>
#include <new>
#include <set>
#include <utility>

#include "planner/import/onnx/sizing.h"
#include "runtime/cpu/cpu_backend.h"

namespace memplan::onnx {
namespace {

constexpr int64_t kKeptBytes = 4096;
// Limits on reading shapes: for one value, and in all for a model.
constexpr int64_t kMaxNumbers = 1 << 20;
constexpr double kMaxBytesForNumbers = 1 << 28;
constexpr double kMaxWork = 1 << 30;

double CountOf(const Operand& operand) {
  return static_cast<double>(ElementCount(operand.tensor.shape));
}

// An upper bound on its arithmetic. Views repeat elements, so bytes are none.
double WorkOf(const Node& step) {
  const std::vector<Operand>& operands = step.operands;
  switch (step.op) {
    case Op::kGather:
      return CountOf(operands.back());
    case Op::kMatmul:
    case Op::kConv:
    case Op::kAttention:
      return (1 + CountOf(operands[0])) * (1 + CountOf(operands[1])) +
             CountOf(operands[step.op == Op::kAttention ? 4 : 3]);
    case Op::kPool: {
      double work = CountOf(operands[0]) + CountOf(operands[1]);
      for (const int64_t extent : step.attributes.window) {
        work *= static_cast<double>(extent);
      }
      return work;
    }
    default:
      return CountOf(operands[0]);
  }
}

// `bases` holds the address of each operand's storage.
Status RunStep(const Node& step, const std::vector<std::byte*>& bases) {
  flatbuffers::FlatBufferBuilder packed;
  packed.Finish(fb::Attributes::Pack(packed, &step.attributes));
  std::vector<TensorRef> operands(bases.size());
  for (size_t i = 0; i < bases.size(); ++i) {
    const Tensor& x = step.operands[i].tensor;
    operands[i] = {{x.layout(), step.operands[i].access}};
    if (bases[i] != nullptr && ElementCount(x.shape) > 0) {
      operands[i].data = bases[i] + x.offset * ElementBytes(x.dtype);
    }
  }
  const memplan::Call call{.op = step.op,
                           .attributes = flatbuffers::GetRoot<fb::Attributes>(
                               packed.GetBufferPointer()),
                           .operands = operands};
  const std::unique_ptr<Backend> backend = MakeCpuBackend(1);
  MEMPLAN_TRY(backend->Reserve({.steps = 1}));
  MEMPLAN_TRY(backend->Prepare(call));
  const auto size = static_cast<size_t>(backend->workspace_bytes());
  std::vector<std::byte> memory(size + kWorkspaceAlignment);
  void* start = memory.data();
  size_t room = memory.size();
  std::align(kWorkspaceAlignment, size, start, room);
  MEMPLAN_TRY(backend->BindWorkspace({static_cast<std::byte*>(start), size}));
  return backend->Launch(call);
}

template <typename T>
std::vector<Scalar> ReadAs(DType dtype, const Tensor& x, std::byte* base) {
  std::vector<T> values(ElementCount(x.shape));
  const Tensor y{{}, dtype, x.shape, ContiguousStrides(x.shape)};
  const Status status =
      RunStep({.op = Op::kCopy, .operands = {Read(x), Write(y)}},
              {base, reinterpret_cast<std::byte*>(values.data())});
  if (!status.ok()) Refuse("cannot read a constant: {0}", status.message);
  return std::vector<Scalar>(values.begin(), values.end());
}

void ForEachStorage(const std::vector<Node>& steps,
                    llvm::function_ref<void(StorageId)> visit) {
  for (const Node& step : steps) {
    for (const Operand& operand : step.operands) {
      if (operand.present()) visit(operand.tensor.storage);
    }
  }
}

}  // namespace

void Constants::AddStored(StorageId id, const Storage& storage) {
  entries_[id] = {storage.name, storage.size_bytes(), storage.contents};
}

void Constants::AddComputed(std::vector<Node> steps, const Graph& graph) {
  ForEachStorage(steps, [&](StorageId id) {
    const Storage& storage = graph.storage(id);
    entries_.try_emplace(
        id, Entry{storage.name, storage.size_bytes(), {}, recipes_.size()});
  });
  std::string origin = graph.origins[Index(steps.front().origin)].name;
  recipes_.push_back({std::move(steps), std::move(origin)});
}

std::vector<size_t> Constants::RecipesFor(StorageId id) const {
  std::set<size_t> found;
  std::vector<StorageId> pending = {id};
  while (!pending.empty()) {
    const StorageId next = pending.back();
    pending.pop_back();
    const std::optional<size_t> recipe = entries_.at(next).recipe;
    if (!recipe || kept_.contains(next) || !found.insert(*recipe).second) {
      continue;
    }
    ForEachStorage(recipes_[*recipe].steps,
                   [&](StorageId used) { pending.push_back(used); });
  }
  return {found.begin(), found.end()};
}

void Constants::Charge(StorageId id) {
  std::set<StorageId> touched = {id};
  for (const size_t recipe : RecipesFor(id)) {
    const std::vector<Node>& steps = recipes_[recipe].steps;
    for (const Node& step : steps) work_ += WorkOf(step);
    ForEachStorage(steps, [&](StorageId used) { touched.insert(used); });
  }
  double bytes = 0;
  for (const StorageId used : touched) {
    bytes += static_cast<double>(entries_.at(used).size_bytes);
  }
  work_ += bytes / 8;
  if (bytes > kMaxBytesForNumbers || work_ > kMaxWork) {
    Refuse(
        "'{0}' takes too much to compute while planning; fold the model's "
        "constants first",
        entries_.at(id).name);
  }
}

std::byte* Constants::Fetch(StorageId id, Held& held) {
  if (kept_.contains(id)) return kept_[id].data();
  if (held.contains(id)) return held[id].data();
  const Entry& entry = entries_.at(id);
  Bytes bytes;
  if (entry.recipe || entry.size_bytes == 0) {
    bytes.resize(entry.size_bytes);
  } else if (!entry.stored) {
    Refuse("the model was saved without the data of '{0}'", entry.name);
  } else if (llvm::Error error = entry.stored([&](std::string_view piece) {
               const auto more = std::as_bytes(std::span(piece));
               bytes.reserve(entry.size_bytes);
               bytes.insert(bytes.end(), more.begin(), more.end());
             })) {
    Refuse("{0}", llvm::toString(std::move(error)));
  }
  return (held[id] = std::move(bytes)).data();
}

Constants::Held Constants::Compute(StorageId id) {
  const std::vector<size_t> recipes = RecipesFor(id);
  std::map<StorageId, size_t> last_use;
  for (const size_t recipe : recipes) {
    ForEachStorage(recipes_[recipe].steps,
                   [&](StorageId used) { last_use[used] = recipe; });
  }
  Held held;
  for (const size_t index : recipes) {
    const Recipe& recipe = recipes_[index];
    for (const Node& step : recipe.steps) {
      std::vector<std::byte*> bases;
      for (const Operand& operand : step.operands) {
        bases.push_back(operand.present() ? Fetch(operand.tensor.storage, held)
                                          : nullptr);
      }
      if (const Status status = RunStep(step, bases); !status.ok()) {
        const std::string message =
            Format("cannot compute the constant of node '{0}': {1}",
                   recipe.origin, status.message);
        if (status.code == Code::kIndexOutOfRange) throw Misfit(message);
        throw Refusal(message);
      }
    }
    ForEachStorage(recipe.steps, [&](StorageId used) {
      if (entries_.at(used).size_bytes <= kKeptBytes) {
        kept_.insert(held.extract(used));
      } else if (used != id && last_use[used] == index) {
        held.erase(used);
      }
    });
  }
  return held;
}

std::vector<Scalar> Constants::Numbers(const Tensor& x) {
  const int64_t count = ElementCount(x.shape);
  if (count == 0) return {};
  if (count > kMaxNumbers) {
    Refuse("'{0}' has {1} elements, too many to decide a shape",
           entries_.at(x.storage).name, count);
  }
  Require(IsComputeType(x.dtype));
  // Rules may keep what they read, so this bounds their memory too.
  work_ += 64 * static_cast<double>(count);
  Charge(x.storage);
  Held held = Compute(x.storage);
  std::byte* const base = Fetch(x.storage, held);
  return IsFloat(x.dtype) ? ReadAs<double>(DType::kF64, x, base)
                          : ReadAs<int64_t>(DType::kI64, x, base);
}

llvm::Error Constants::Stream(StorageId id, ByteSink sink) {
  const Entry& entry = entries_.at(id);
  try {
    Held held = Compute(id);
    sink({reinterpret_cast<const char*>(Fetch(id, held)),
          static_cast<size_t>(entry.size_bytes)});
    return llvm::Error::success();
  } catch (const Refusal& refusal) {
    return BadInput("{0}", refusal.what());
  } catch (const std::bad_alloc&) {
    return EnvironmentFailure("out of memory while computing weight '{0}'",
                              entry.name);
  }
}

}  // namespace memplan::onnx
