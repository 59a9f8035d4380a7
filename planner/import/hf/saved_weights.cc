#include "planner/import/hf/saved_weights.h"

#include <algorithm>
#include <cassert>
#include <cstring>
#include <string_view>
#include <vector>

#include "planner/ir/refusal.h"
#include "schema/limits.h"
#include "schema/support/error.h"

namespace memplan::hf {
namespace {

// The part of a parameter that is read, by the axes of a SavedPlace.
struct ReadBox {
  ReadBox(const SavedPlace& place, [[maybe_unused]] const Dims& shape,
          llvm::ArrayRef<AxisRange> ranges)
      : experts{.count = place.experts},
        rows{.count = place.rows},
        columns{.count = place.columns} {
    const size_t row_axis = place.stacked ? 1 : 0;
    for (const AxisRange& range : ranges) {
      assert(range.axis <= row_axis || shape[range.axis] == place.columns);
      (range.axis < row_axis ? experts
                             : (range.axis == row_axis ? rows : columns)) =
          range;
    }
  }

  AxisRange experts;
  AxisRange rows;
  AxisRange columns;
};

// How many indices of `range` an axis of `extent` has.
int64_t CountPresent(const AxisRange& range, int64_t extent) {
  return std::clamp<int64_t>(extent - range.begin, 0, range.count);
}

// Adds an adapter's product to rows of one parameter, in f64.
class AdapterMerger {
 public:
  explicit AdapterMerger(const Adapter::Factors& factors)
      : factors_(factors),
        a_(AsDoubles(factors.a->data, *factors.a->float_type())),
        b_(AsDoubles(factors.b->data, *factors.b->float_type())) {}

  // `values` are those of the row from `column` on.
  void AddTo(int64_t expert, int64_t row, int64_t column,
             std::vector<double>& values) const {
    const SavedPlace& place = factors_.place;
    const int64_t rank = factors_.rank;
    for (int64_t k = 0; k < rank; ++k) {
      const double weight =
          factors_.scale *
          b_[(place.SavedRow(row) * rank + k) * place.experts + expert];
      const double* const of_a =
          &a_[(expert * rank + k) * place.columns + column];
      for (size_t i = 0; i < values.size(); ++i) values[i] += weight * of_a[i];
    }
  }

 private:
  const Adapter::Factors& factors_;
  std::vector<double> a_;
  std::vector<double> b_;
};

// Appends `count` elements of `width` bytes that lie `stride` elements apart.
void AppendStrided(const char* from, int64_t count, int64_t stride,
                   int64_t width, std::string& to) {
  if (stride == 1) {
    to.append(from, count * width);
    return;
  }
  const size_t at = to.size();
  to.resize(at + count * width);
  for (int64_t i = 0; i < count; ++i)
    std::memcpy(&to[at + i * width], from + i * stride * width, width);
}

// The box's rows and columns of one expert, or of a parameter that has none.
void WriteMatrix(const SavedTensor& tensor, const SavedPlace& place,
                 int64_t expert, const ReadBox& box,
                 const std::optional<AdapterMerger>& merger, DType dtype,
                 ByteSink sink) {
  // A piece ends with the row that takes it past this size.
  constexpr size_t kPieceBytes = size_t{1} << 18;
  const DType saved = *tensor.float_type();
  const DType held = merger ? DType::kF64 : saved;
  const int64_t width = ElementBytes(saved);
  const int64_t columns = CountPresent(box.columns, place.columns);
  const int64_t rows = columns == 0 ? 0 : CountPresent(box.rows, place.rows);
  std::string piece;
  for (int64_t row = box.rows.begin; row < box.rows.begin + rows; ++row) {
    const int64_t offset = expert * place.expert_stride() +
                           place.SavedRow(row) * place.row_stride() +
                           box.columns.begin * place.column_stride();
    const size_t start = piece.size();
    AppendStrided(tensor.data.data() + offset * width, columns,
                  place.column_stride(), width, piece);
    if (merger) {
      std::vector<double> sums =
          AsDoubles(std::string_view(piece).substr(start), saved);
      merger->AddTo(expert, row, box.columns.begin, sums);
      piece.resize(start);
      piece.append(reinterpret_cast<const char*>(sums.data()),
                   sums.size() * sizeof(double));
    }
    piece.append((box.columns.count - columns) * ElementBytes(held), '\0');
    if (piece.size() < kPieceBytes && row + 1 < box.rows.begin + rows) continue;
    if (held != dtype) piece = Converted(piece, held, dtype);
    sink(piece);
    piece.clear();
  }
  models::WriteZeros(
      (box.rows.count - rows) * box.columns.count * ElementBytes(dtype), sink);
}

}  // namespace

bool FitPlace(const SavedTensor& tensor, SavedPlace& place) {
  if (place.HasShape(tensor.shape)) return true;
  if (!place.stacked || place.name.ends_with(".weight")) return false;
  SavedPlace turned = place;
  turned.transposed = true;
  if (!turned.HasShape(tensor.shape)) return false;
  place = std::move(turned);
  return true;
}

std::string DescribeMisfit(const SavedTensor& tensor, const SavedPlace& place) {
  return Format("{0}: tensor '{1}' is {2}, but the config implies {3}",
                std::string(tensor.path), tensor.name,
                FormatShape(tensor.shape), FormatShape(place.SavedShape()));
}

SavedPlace SavedWeights::Locate(const std::string& name, const Dims& shape) {
  const std::vector<SavedPlace> places = form_.PlacesOf(name, shape, shapes_);
  const auto found = llvm::find_if(places, [&](const SavedPlace& place) {
    return !place.only_sized && checkpoint_->Find(place.Name(0)) != nullptr;
  });
  return found == places.end() ? places[0] : *found;
}

const SavedTensor& SavedWeights::TensorAt(SavedPlace& place, int64_t expert) {
  const SavedTensor& tensor = checkpoint_->FindFloats(place.Name(expert));
  if (!FitPlace(tensor, place)) Refuse("{0}", DescribeMisfit(tensor, place));
  if (!place.stacked && place.columns > 1 && tensor.shape.size() == 3 &&
      tensor.shape[2] == 1) {
    Refuse(
        "{0}: tensor '{1}' is {2}, as MLX converts it. That changes the norms "
        "too, so run the model's original checkpoint",
        std::string(tensor.path), tensor.name, FormatShape(tensor.shape));
  }
  return tensor;
}

llvm::Error SavedWeights::Read(const std::string& name, const Dims& shape,
                               llvm::ArrayRef<AxisRange> ranges, DType dtype,
                               ByteSink sink) try {
  SavedPlace place = Locate(name, shape);
  const ReadBox box(place, shape, ranges);
  std::optional<AdapterMerger> merger;
  if (adapter_.factors.contains(name)) merger.emplace(adapter_.factors[name]);
  const int64_t experts = CountPresent(box.experts, place.experts);
  for (int64_t i = 0; i < experts; ++i) {
    const int64_t expert = box.experts.begin + i;
    const SavedTensor& tensor = TensorAt(place, expert);
    WriteMatrix(tensor, place, expert, box, merger, dtype, sink);
  }
  models::WriteZeros((box.experts.count - experts) * box.rows.count *
                         box.columns.count * ElementBytes(dtype),
                     sink);
  return llvm::Error::success();
} catch (const Refusal& refusal) {
  return BadInput("{0}", refusal.what());
}

void SavedWeights::DescribeSavedForm(const Parameter& parameter,
                                     fb::ShardingT& sharding) {
  // A model whose weights cannot be read is only sized.
  if (!checkpoint_->is_open()) return;
  SavedPlace place = Locate(parameter.name, parameter.shape);
  const SavedTensor* const tensor = checkpoint_->Find(place.Name(0));
  if (tensor == nullptr || !FitPlace(*tensor, place)) return;
  if (place.name == kHeadName && parameter.name != kHeadName) return;
  if (tensor->name == parameter.name && tensor->shape == parameter.shape &&
      !place.transposed) {
    return;
  }
  const size_t prefix = tensor->name.size() - ShortName(tensor->name).size();
  sharding.saved_name =
      tensor->name.substr(0, prefix) + ShortName(place.name).str();
  sharding.saved_shape.assign(tensor->shape.begin(), tensor->shape.end());
  sharding.saved_offset = place.first * place.row_stride();
  sharding.saved_axes = {{place.experts, place.expert_stride()},
                         {place.groups, place.period * place.row_stride()},
                         {place.rows / place.groups, place.row_stride()},
                         {place.columns, place.column_stride()}};
}

}  // namespace memplan::hf
