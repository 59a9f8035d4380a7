#include "runtime/session/port_part.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace memplan {

PortPart::PortPart(const Plan& plan, uint32_t rank, uint32_t entry_point,
                   PortSide side, uint32_t index)
    : program_(plan.ProgramOfRank(rank)),
      rank_(plan.root().ranks()->Get(rank)) {
  const fb::EntryPoint& entry =
      *program_.table->entry_points()->Get(entry_point);
  const bool input = side == PortSide::kInput;
  const fb::Port& port =
      *(input ? entry.inputs() : entry.outputs())->Get(index);
  layout_ = program_.LayoutOf(port.operand());
  whole_shape_ = layout_.shape;
  const auto* shardings =
      input ? entry.input_shardings() : entry.output_shardings();
  if (shardings == nullptr) return;
  splits_ = AsSpan(shardings->Get(index)->splits());
  if (!splits_.empty()) whole_shape_ = AsSpan(shardings->Get(index)->shape());
}

int64_t PortPart::size_bytes() const {
  return ElementCount(layout_.shape) * ElementBytes(layout_.dtype);
}

std::vector<int64_t> PortPart::Starts(const fb::Split& split) const {
  const auto binding =
      std::ranges::count(program_.variables.first(split.variable()),
                         fb::VariableKind::kRankBinding, &fb::Variable::kind);
  const int64_t value = AsSpan(rank_->bindings())[binding];
  const int64_t start = value * split.width();
  if (split.kind() == fb::SplitKind::kBlock) return {start};
  if (split.kind() == fb::SplitKind::kFlat) return {start - split.begin()};
  const int64_t count = program_.variables[split.variable()].count();
  return {start, (2 * count - 1 - value) * split.width()};
}

std::vector<int64_t> PortPart::Identity() const {
  std::vector<int64_t> identity;
  for (const fb::Split& split : splits_) {
    identity.insert(identity.end(), {static_cast<int64_t>(split.kind()),
                                     split.axis(), split.width()});
    for (const int64_t start : Starts(split)) identity.push_back(start);
  }
  return identity;
}

std::vector<PortPart::Segment> PortPart::Segments() const {
  std::vector<int64_t> shape(whole_shape_.begin(), whole_shape_.end());
  if (ElementCount(shape) == 0) return {};
  std::vector<Segment> segments = {{0, 0, ElementCount(shape)}};
  for (const fb::Split& split : splits_) {
    std::vector<Segment> kept;
    // Moves elements [begin, end) of what the earlier splits left to `to`.
    const auto keep = [&](int64_t begin, int64_t end, int64_t to) {
      auto old = std::ranges::partition_point(segments, [&](const Segment& s) {
        return s.in_part + s.count <= begin;
      });
      for (; old != segments.end() && old->in_part < end; ++old) {
        const int64_t low = std::max(begin, old->in_part);
        const int64_t high = std::min(end, old->in_part + old->count);
        kept.push_back(
            {to + low - begin, old->in_whole + low - old->in_part, high - low});
      }
    };
    if (split.kind() == fb::SplitKind::kFlat) shape = {ElementCount(shape)};
    const int64_t outer = ElementCount(std::span(shape).first(split.axis()));
    const int64_t inner =
        ElementCount(std::span(shape).subspan(split.axis() + 1));
    const int64_t length = shape[split.axis()];
    const std::vector<int64_t> starts = Starts(split);
    int64_t to = 0;
    for (int64_t row = 0; row < outer; ++row) {
      for (const int64_t start : starts) {
        const int64_t low = std::max<int64_t>(start, 0);
        const int64_t high = std::min(start + split.width(), length);
        if (low < high) {
          keep((row * length + low) * inner, (row * length + high) * inner,
               to + (low - start) * inner);
        }
        to += split.width() * inner;
      }
    }
    shape[split.axis()] = split.width() * std::ssize(starts);
    segments = std::move(kept);
  }
  return segments;
}

Array PortPart::Cut(const Array& whole) const {
  const int64_t width = ElementBytes(whole.dtype);
  Array part{whole.dtype,
             {layout_.shape.begin(), layout_.shape.end()},
             std::vector<std::byte>(ElementCount(layout_.shape) * width)};
  for (const Segment& segment : Segments()) {
    std::memcpy(&part.bytes[segment.in_part * width],
                &whole.bytes[segment.in_whole * width], segment.count * width);
  }
  return part;
}

void PortPart::Paste(std::span<const std::byte> part, Array& whole) const {
  const int64_t width = ElementBytes(whole.dtype);
  for (const Segment& segment : Segments()) {
    std::memcpy(&whole.bytes[segment.in_whole * width],
                &part[segment.in_part * width], segment.count * width);
  }
}

Array PortPart::WithoutPadding(Array part) const {
  const int64_t width = ElementBytes(part.dtype);
  auto padding = part.bytes.begin();
  for (const Segment& segment : Segments()) {
    const auto next = part.bytes.begin() + segment.in_part * width;
    std::fill(padding, next, std::byte{0});
    padding = next + segment.count * width;
  }
  std::fill(padding, part.bytes.end(), std::byte{0});
  return part;
}

}  // namespace memplan
