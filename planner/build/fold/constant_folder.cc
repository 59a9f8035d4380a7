#include "planner/build/fold/constant_folder.h"

#include <algorithm>
#include <map>
#include <new>
#include <set>
#include <utility>

#include "planner/ir/refusal.h"
#include "planner/ops/ops.h"
#include "runtime/cpu/cpu_backend.h"

namespace memplan {
namespace {

constexpr int64_t kKeptBytes = 4096;
// Limits on reading shapes: for one value, and in all for a model.
constexpr int64_t kMaxNumbers = 1 << 20;
constexpr double kMaxBytesForNumbers = 1 << 28;
constexpr double kMaxWork = 1 << 30;

// Its arithmetic, or the elements that it moves. Bytes do not bound either,
// since views repeat elements.
double WorkOf(const Node& step) {
  const bool sparse = RulesOf(step.op).sparse_operand.has_value();
  const Operand& moved = sparse ? step.operands.back() : step.operands.front();
  return std::max(CountFlops(step),
                  static_cast<double>(ElementCount(moved.tensor.shape)));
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
  const Call call{.op = step.op,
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

void ForEachStorage(llvm::ArrayRef<Node> steps,
                    llvm::function_ref<void(StorageId)> visit) {
  for (const Node& step : steps) {
    for (const Operand& operand : step.operands) {
      if (operand.present()) visit(operand.tensor.storage);
    }
  }
}

}  // namespace

// Storages go by the ids that the graph had when their steps were folded.
class ConstantFolder::Evaluator {
 public:
  // Does nothing if the storage is known.
  void Add(StorageId id, const Storage& storage) {
    if (entries_.contains(id)) return;
    entries_[id] = {storage.name, storage.size_bytes(), storage.contents};
    if (storage.space != Space::kWeight) entries_[id].recipe = recipes_.size();
  }
  // The steps that write the storages just added that are not yet weights.
  void AddRecipe(llvm::ArrayRef<Node> steps, std::string origin) {
    recipes_.push_back({steps.vec(), std::move(origin)});
  }

  std::vector<Scalar> Numbers(const Tensor& x) {
    const int64_t count = ElementCount(x.shape);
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

  llvm::Error Stream(StorageId id, ByteSink sink) {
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

 private:
  using Bytes = std::vector<std::byte>;
  using Held = std::map<StorageId, Bytes>;

  struct Entry {
    std::string name;
    int64_t size_bytes = 0;
    Contents stored;
    // Indexes `recipes_`.
    std::optional<size_t> recipe;
  };
  struct Recipe {
    std::vector<Node> steps;
    // The node, for messages.
    std::string origin;
  };

  // In the order in which to run them.
  std::vector<size_t> RecipesFor(StorageId id) const {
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

  // Counts the work of computing `id`, and refuses too much.
  void Charge(StorageId id) {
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

  std::byte* Fetch(StorageId id, Held& held) {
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

  // Leaves `id` ready to fetch.
  Held Compute(StorageId id) {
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
          bases.push_back(operand.present()
                              ? Fetch(operand.tensor.storage, held)
                              : nullptr);
        }
        if (const Status status = RunStep(step, bases); !status.ok()) {
          const bool asserts = status.code == Code::kIndexOutOfRange &&
                               !step.attributes.arguments.empty();
          const std::string message = Format(
              "cannot compute the constant of node '{0}': {1}", recipe.origin,
              asserts ? step.attributes.arguments
                      : std::string(status.message));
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

  std::map<StorageId, Entry> entries_;
  std::vector<Recipe> recipes_;
  // Small values are kept, so that a chain of shape arithmetic runs once.
  Held kept_;
  double work_ = 0;
};

ConstantFolder::ConstantFolder(Graph& graph)
    : graph_(graph), evaluator_(std::make_shared<Evaluator>()) {}

bool ConstantFolder::IsConstant(const Tensor& x) const {
  const Storage& storage = graph_.storage(x.storage);
  // A view with terms moves with the index of a loop, or with the rank.
  return storage.space == Space::kWeight && !storage.shard_contents &&
         x.terms.empty();
}

bool ConstantFolder::Fold(llvm::ArrayRef<Node> steps) {
  std::set<StorageId> written;
  for (const Node& step : steps) {
    if (HasEffects(step.op) || IsControl(step.op)) return false;
    for (const Operand& operand : step.operands) {
      const Tensor& x = operand.tensor;
      if (Reads(operand.access) && !IsConstant(x) &&
          !written.contains(x.storage)) {
        return false;
      }
      if (!x.terms.empty()) return false;
      if (!Writes(operand.access)) continue;
      if (graph_.storage(x.storage).space != Space::kArena) return false;
      written.insert(x.storage);
    }
  }
  if (steps.empty()) return true;
  ForEachStorage(
      steps, [&](StorageId id) { evaluator_->Add(id, graph_.storage(id)); });
  evaluator_->AddRecipe(steps, graph_.origins[Index(steps[0].origin)].name);
  for (const StorageId id : written) {
    graph_.storage(id).space = Space::kWeight;
    graph_.storage(id).contents = [evaluator = evaluator_, id](ByteSink sink) {
      return evaluator->Stream(id, sink);
    };
  }
  folded_steps_ += std::ssize(steps);
  return true;
}

std::vector<Scalar> ConstantFolder::Numbers(const Tensor& x) {
  if (ElementCount(x.shape) == 0) return {};
  evaluator_->Add(x.storage, graph_.storage(x.storage));
  return evaluator_->Numbers(x);
}

}  // namespace memplan
