#include "runtime/serve/saved_parameters.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <span>
#include <utility>

#include "runtime/session/names.h"
#include "schema/limits.h"
#include "schema/support/error.h"

namespace memplan {
namespace {

// Experts, groups of rows, rows and columns.
constexpr size_t kSavedAxes = 4;

const fb::Sharding* ShardingOfOutput(const Plan& plan,
                                     const Interface& parameters,
                                     const WholePort& output) {
  const auto [rank, port] = output.holders[0];
  const auto* const shardings = plan.ProgramOfRank(rank)
                                    .table->entry_points()
                                    ->Get(parameters.entry_points[rank])
                                    ->output_shardings();
  return shardings == nullptr ? nullptr : shardings->Get(port);
}

// kMaxBytes stands for any larger count, and for a side that is not positive.
int64_t TimesSide(int64_t count, int64_t side) {
  if (side <= 0) return kMaxBytes;
  return static_cast<int64_t>(
      std::min<__int128>(static_cast<__int128>(count) * side, kMaxBytes));
}

int64_t CountSaved(std::span<const int64_t> shape) {
  int64_t count = 1;
  for (const int64_t side : shape) count = TimesSide(count, side);
  return count;
}

bool IsViewOf(const fb::Sharding& sharding, int64_t elements) {
  int64_t count = 1;
  __int128 last = sharding.saved_offset();
  for (const fb::SavedAxis& axis : AsSpan(sharding.saved_axes())) {
    count = TimesSide(count, axis.count());
    if (count > elements || axis.stride() < 0) return false;
    last += static_cast<__int128>(axis.count() - 1) * axis.stride();
  }
  const int64_t saved = CountSaved(AsSpan(sharding.saved_shape()));
  return AsSpan(sharding.saved_axes()).size() == kSavedAxes &&
         count == elements && sharding.saved_offset() >= 0 && last < saved &&
         saved < kMaxBytes;
}

Array ZerosOf(DType dtype, const std::vector<int64_t>& shape) {
  return {dtype, shape,
          std::vector<std::byte>(CountSaved(shape) * ElementBytes(dtype))};
}

}  // namespace

template <typename Visit>
void SavedParameters::View::ForEachElement(const Visit& visit) const {
  int64_t index = 0;
  for (int64_t expert = 0; expert < axes[0].count(); ++expert) {
    const size_t tensor = tensors[expert % std::ssize(tensors)];
    for (int64_t group = 0; group < axes[1].count(); ++group) {
      for (int64_t row = 0; row < axes[2].count(); ++row) {
        const int64_t start = offset + expert * axes[0].stride() +
                              group * axes[1].stride() + row * axes[2].stride();
        for (int64_t column = 0; column < axes[3].count(); ++column)
          visit(tensor, start + column * axes[3].stride(), index++);
      }
    }
  }
}

llvm::Expected<SavedParameters> SavedParameters::Of(
    const Plan& plan, const Interface& parameters) {
  // A safetensors header has no room for more.
  constexpr int64_t kMaxTensors = 2'000'000;
  SavedParameters saved;
  std::map<std::string, size_t> indices;
  // The tensors' elements, less the parameters'.
  __int128 spare = 0;
  bool agree = true;
  const auto add = [&](const WholePort& tensor, bool shared) {
    const auto [found, is_new] = indices.emplace(tensor.name, indices.size());
    if (is_new) {
      saved.tensors_.push_back(tensor);
      spare += CountSaved(tensor.shape);
    }
    const WholePort& first = saved.tensors_[found->second];
    agree &= (is_new || shared) && first.shape == tensor.shape &&
             first.dtype == tensor.dtype;
    saved.views_.back().tensors.push_back(found->second);
  };
  for (const WholePort& port : parameters.outputs) {
    View& view = saved.views_.emplace_back(View{port.dtype, port.shape});
    spare -= CountSaved(port.shape);
    const fb::Sharding* sharding = ShardingOfOutput(plan, parameters, port);
    if (sharding == nullptr || sharding->saved_name() == nullptr) {
      add({port.name, false, port.dtype, port.shape}, /*shared=*/false);
      continue;
    }
    agree &= IsViewOf(*sharding, CountSaved(port.shape));
    if (!agree) break;
    view.offset = sharding->saved_offset();
    llvm::append_range(view.axes, AsSpan(sharding->saved_axes()));
    const std::string name = Printable(sharding->saved_name()->str());
    const size_t star = name.find('*');
    const int64_t count = star == std::string::npos ? 1 : view.axes[0].count();
    agree &= std::ssize(indices) + count <= kMaxTensors;
    for (int64_t i = 0; agree && i < count; ++i) {
      WholePort tensor{name, false, port.dtype};
      if (star != std::string::npos)
        tensor.name.replace(star, 1, std::to_string(i));
      llvm::append_range(tensor.shape, AsSpan(sharding->saved_shape()));
      add(tensor, /*shared=*/true);
    }
  }
  // No view may lie in a tensor that is a parameter by itself.
  std::vector<bool> is_whole(saved.tensors_.size());
  for (const View& view : saved.views_) {
    if (agree && view.axes.empty()) is_whole[view.tensors[0]] = true;
  }
  for (const View& view : saved.views_) {
    for (const size_t tensor : view.tensors)
      agree &= view.axes.empty() || !is_whole[tensor];
  }
  if (agree && spare == 0) return saved;
  return BadInput(
      "the plan is damaged: its parameters do not make up the tensors that it "
      "would save");
}

std::vector<const Array*> SavedParameters::Save(
    const std::vector<Array>& parameters, std::vector<Array>& made) const {
  if (parameters.empty()) return {};
  std::vector<const Array*> arrays(tensors_.size());
  made.assign(tensors_.size(), Array());
  for (size_t i = 0; i < views_.size(); ++i) {
    const View& view = views_[i];
    if (view.axes.empty()) {
      arrays[view.tensors[0]] = &parameters[i];
      continue;
    }
    for (const size_t tensor : view.tensors) {
      if (made[tensor].bytes.empty())
        made[tensor] = ZerosOf(view.dtype, tensors_[tensor].shape);
      arrays[tensor] = &made[tensor];
    }
    const int64_t width = ElementBytes(view.dtype);
    view.ForEachElement([&](size_t tensor, int64_t there, int64_t here) {
      std::memcpy(&made[tensor].bytes[there * width],
                  &parameters[i].bytes[here * width], width);
    });
  }
  return arrays;
}

std::vector<Array> SavedParameters::Load(std::vector<Array> tensors) const {
  std::vector<Array> parameters;
  for (const View& view : views_) {
    if (view.axes.empty()) {
      parameters.push_back(std::move(tensors[view.tensors[0]]));
      continue;
    }
    Array& own = parameters.emplace_back(ZerosOf(view.dtype, view.shape));
    const int64_t width = ElementBytes(view.dtype);
    view.ForEachElement([&](size_t tensor, int64_t there, int64_t here) {
      std::memcpy(&own.bytes[here * width],
                  &tensors[tensor].bytes[there * width], width);
    });
  }
  return parameters;
}

}  // namespace memplan
