#include "planner/hosts/tflite_micro/rewrite/stretch.h"

#include <algorithm>
#include <limits>

#include "llvm/ADT/STLExtras.h"

namespace memplan::tflite {
namespace {

// Where a chain that operator `begin` of the stretch starts is best ended: at
// its smallest result, which joining doubles. Nothing if that would not gain.
std::optional<Stretch::Chain> ChainFrom(const Survey& survey,
                                        const Stretch& stretch,
                                        uint32_t begin) {
  if (survey.facts[stretch.begin + begin].channels != ChannelRule::kMakes) {
    return std::nullopt;
  }
  const size_t first = stretch.makes[begin][0];
  const auto bytes = [&](size_t image) {
    return survey.HeadBytes(stretch.images[image]);
  };
  std::optional<Stretch::Chain> best;
  int64_t least_bytes = bytes(first);
  uint32_t read_until = survey.read_until[stretch.images[first]];
  for (uint32_t i = begin + 1; i < stretch.size(); ++i) {
    const uint32_t op = stretch.begin + i;
    const auto is_own = [&](size_t image) { return image >= first; };
    const auto is_shared = [&](std::optional<TensorIndex> input) {
      return input && survey.tensor(*input).home == Home::kHead &&
             !llvm::is_contained(llvm::drop_begin(stretch.images, first),
                                 *input);
    };
    if (survey.facts[op].channels != ChannelRule::kKeeps ||
        !llvm::all_of(stretch.reads[i], is_own) ||
        llvm::any_of(survey.op(op).inputs, is_shared)) {
      break;
    }
    const size_t made = stretch.makes[i][0];
    if (read_until <= op + 1 && bytes(made) < least_bytes) {
      least_bytes = bytes(made);
      best = {begin, i + 1};
    }
    read_until = std::max(read_until, survey.read_until[stretch.images[made]]);
  }
  return best;
}

// Those of less than half the largest image are not worth their operators.
void FindChains(const Survey& survey, Stretch& stretch) {
  int64_t largest_bytes = 0;
  for (const TensorIndex image :
       llvm::drop_begin(stretch.images, stretch.source_count)) {
    largest_bytes = std::max(largest_bytes, survey.HeadBytes(image));
  }
  for (uint32_t i = 0; i < stretch.size(); ++i) {
    const std::optional<Stretch::Chain> chain = ChainFrom(survey, stretch, i);
    if (chain && 2 * survey.HeadBytes(stretch.images[stretch.makes[i][0]]) >=
                     largest_bytes) {
      stretch.chains.push_back(*chain);
    }
  }
}

}  // namespace

std::optional<Stretch> DescribeStretch(const Survey& survey, uint32_t begin,
                                       uint32_t end, size_t axis) {
  Stretch stretch{.begin = begin, .end = end, .axis = axis};
  std::vector<TensorIndex> made;
  std::vector<TensorIndex> whole;
  for (uint32_t i = begin; i < end; ++i) {
    if (!survey.facts[i].rows[axis - 1]) return std::nullopt;
    const OperatorInfo& op = survey.op(i);
    for (size_t k = 0; k < op.inputs.size(); ++k) {
      const std::optional<TensorIndex> input = op.inputs[k];
      if (!input) continue;
      const bool inner = llvm::is_contained(made, *input);
      if (!llvm::is_contained(survey.rule(i, axis).cut, k)) {
        if (inner) return std::nullopt;
        whole.push_back(*input);
      } else if (!inner && !llvm::is_contained(stretch.images, *input)) {
        stretch.images.push_back(*input);
      }
    }
    if (llvm::all_of(op.outputs, [&](TensorIndex y) {
          return survey.read_until[y] <= i;
        })) {
      return std::nullopt;
    }
    llvm::append_range(made, op.outputs);
  }
  stretch.source_count = stretch.images.size();
  for (const TensorIndex source : stretch.images) {
    stretch.dies.push_back(survey.read_until[source] <= end &&
                           !llvm::is_contained(whole, source));
  }
  llvm::append_range(stretch.images, made);
  const auto place_of = [&](TensorIndex image) -> size_t {
    return llvm::find(stretch.images, image) - stretch.images.begin();
  };
  stretch.units = std::numeric_limits<int64_t>::max();
  for (uint32_t i = begin; i < end; ++i) {
    auto& reads = stretch.reads.emplace_back();
    auto& makes = stretch.makes.emplace_back();
    for (const size_t k : survey.rule(i, axis).cut) {
      reads.push_back(place_of(survey.op(i).inputs[k].value()));
    }
    for (const TensorIndex y : survey.op(i).outputs) {
      makes.push_back(place_of(y));
      if (survey.read_until[y] <= end) continue;
      stretch.results.push_back(makes.back());
      stretch.units = std::min(stretch.units, survey.tensor(y).shape[axis]);
    }
  }
  FindChains(survey, stretch);
  return stretch;
}

}  // namespace memplan::tflite
