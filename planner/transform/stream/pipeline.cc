#include "planner/transform/stream/pipeline.h"

#include <bit>

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/Sequence.h"

namespace memplan::stream {
namespace {

// Longer runs of turns could seldom be rolled into loops.
constexpr size_t kLongestEpisode = 8;
// A buffer that keeps many rows gets room to slide in about so many copies.
constexpr int64_t kMostSlideCopies = 8;

bool AnyAccess(Access /*access*/) { return true; }

// How many units begin above `row`.
int64_t UnitsAbove(const Reach& reach, int64_t units, int64_t row) {
  if (reach.bounds.begin >= row) return 0;
  if (reach.step == 0) return units;
  return std::min(units, DivideUp(row - reach.first.begin, reach.step));
}

// How many end above it.
int64_t UnitsWhollyAbove(const Reach& reach, int64_t units, int64_t row) {
  if (reach.bounds.end <= row) return units;
  if (reach.step == 0) return 0;
  return std::min(units, DivideUp(row + 1 - reach.first.end, reach.step));
}

}  // namespace

Pipeline::Pipeline(const Rows& rows, const PipelineSpec& spec)
    : rows_(rows), spec_(spec), done_(spec.end - spec.begin) {
  for (uint32_t node = spec.begin; node < spec.end; ++node) {
    for (const Pass& pass : rows.sweep(node).passes) {
      shared_[Index(pass.storage)].users.push_back({node, &pass});
    }
  }
  const auto add_buffer = [&](StorageId id, bool inner) {
    SharedOf(id).buffer = buffers_.size();
    SharedOf(id).inner = inner;
    buffers_.push_back({id});
  };
  for (const StorageId id : spec.inner) add_buffer(id, true);
  if (spec.takeover) add_buffer(spec.takeover->result, false);

  std::vector<User> sinks;
  for (uint32_t node = spec.begin; node < spec.end; ++node) {
    for (const Pass& pass : rows.sweep(node).passes) {
      if (Writes(pass.access) && !SharedOf(pass.storage).inner)
        sinks.push_back({node, &pass});
    }
  }
  // How far down its image it is. The one that lags goes next.
  const auto progress = [&](const User& sink) {
    const std::optional<int64_t> row = NextRow(sink);
    if (!row) return 2.0;
    const bool moves = sink.pass->reach.step > 0 || Done(sink.node) == 0;
    return static_cast<double>(moves ? *row : Done(sink.node)) /
           static_cast<double>(moves ? rows.image(sink.pass->storage).rows
                                     : rows.sweep(sink.node).units);
  };
  while (!sinks.empty()) {
    const User next = std::ranges::min(sinks, {}, progress);
    if (!NextRow(next)) break;
    const int64_t left = rows.sweep(next.node).units - Done(next.node);
    Advance(next.node, Done(next.node) + std::min(left, spec.thickness));
    if (spec.takeover) MoveFinishedRows();
  }
  SettleBuffers();
}

Pipeline::Shared& Pipeline::SharedOf(StorageId id) {
  return shared_.find(Index(id))->second;
}

std::optional<int64_t> Pipeline::NextRow(const User& user) {
  const int64_t done = Done(user.node);
  if (done == rows_.sweep(user.node).units) return std::nullopt;
  return user.pass->reach.Of({done, done + 1}).begin;
}

int64_t Pipeline::FirstNeeded(StorageId id, bool (*counts)(Access)) {
  int64_t first = rows_.image(id).rows;
  for (const User& user : SharedOf(id).users) {
    if (counts(user.pass->access))
      first = std::min(first, NextRow(user).value_or(first));
  }
  return first;
}

bool Pipeline::IsInner(uint32_t node) {
  return llvm::all_of(rows_.sweep(node).passes, [&](const Pass& pass) {
    return !Writes(pass.access) || SharedOf(pass.storage).inner;
  });
}

void Pipeline::SkipUnread(uint32_t node) {
  const Sweep& sweep = rows_.sweep(node);
  int64_t unread = sweep.units;
  for (const Pass& pass : sweep.passes) {
    if (!Writes(pass.access)) continue;
    unread =
        UnitsWhollyAbove(pass.reach, unread, FirstNeeded(pass.storage, Reads));
  }
  Done(node) = std::max(Done(node), unread);
}

void Pipeline::Advance(uint32_t node, int64_t until) {
  int64_t& done = Done(node);
  if (done >= until) return;
  // A short first turn makes the later ones end where their readers' do.
  bool is_first = done == 0;
  if (IsInner(node)) SkipUnread(node);
  while (done < until) {
    int64_t count = until - done;
    if (spec_.all_alike) {
      count = std::exchange(is_first, false) ? (count - 1) % spec_.thickness + 1
                                             : spec_.thickness;
    }
    TakeTurn(node, {done, std::min(done + count, rows_.sweep(node).units)});
  }
}

void Pipeline::TakeTurn(uint32_t node, RowRange units) {
  const auto& passes = rows_.sweep(node).passes;
  // Earlier nodes must have left these rows, if either of the two writes them.
  for (const Pass& pass : passes) {
    const int64_t end = pass.reach.Of(units).end;
    for (const User& user : SharedOf(pass.storage).users) {
      if (user.node >= node) break;
      if (!Writes(pass.access) && !Writes(user.pass->access)) continue;
      Advance(user.node,
              UnitsAbove(user.pass->reach, rows_.sweep(user.node).units, end));
    }
  }
  turns_.push_back({node, units});
  for (const Pass& pass : passes) {
    AddHold(pass.storage, pass.reach.Of(units), Writes(pass.access));
  }
  Done(node) = units.end;
}

void Pipeline::AddHold(StorageId id, RowRange rows, bool writes) {
  Shared& shared = SharedOf(id);
  if (!shared.buffer) return;
  Buffer& buffer = buffers_[*shared.buffer];
  const int64_t first =
      std::min(FirstNeeded(id, AnyAccess),
               shared.inner ? rows.begin : std::min(rows.begin, moved_rows_));
  const RowRange held = {first, std::max(shared.written, rows.end)};
  const size_t now = turns_.size() - 1;
  turns_.back().holds.push_back({*shared.buffer, held, shared.written});
  buffer.height = std::max(buffer.height, held.count());
  if (writes) {
    buffer.transient &= first >= shared.written;
    shared.written = held.end;
    shared.filled_at = now;
  } else if (buffer.transient) {
    buffer.transient =
        now - shared.filled_at < kLongestEpisode && rows.end <= shared.written;
    episodes_.push_back({*shared.buffer, shared.filled_at, now});
  }
}

void Pipeline::MoveFinishedRows() {
  const auto [result, input] = spec_.takeover.value();
  const int64_t free_bytes =
      FirstNeeded(input, AnyAccess) * rows_.image(input).row_bytes;
  // After the last turn, the rows that are left of the input are not needed.
  const bool is_last =
      llvm::all_of(llvm::seq(spec_.begin, spec_.end), [&](uint32_t node) {
        return IsInner(node) || Done(node) == rows_.sweep(node).units;
      });
  int64_t end = SharedOf(result).written;
  if (!is_last) {
    end = std::min({end, FirstNeeded(result, AnyAccess),
                    free_bytes / rows_.image(result).row_bytes});
  }
  if (end <= moved_rows_) return;
  turns_.push_back({std::nullopt, {moved_rows_, end}});
  AddHold(result, {moved_rows_, end}, false);
  moved_rows_ = end;
}

void Pipeline::SettleBuffers() {
  for (Buffer& buffer : buffers_) {
    const int64_t spare =
        std::bit_floor<uint64_t>(buffer.height / kMostSlideCopies);
    if (!buffer.transient && spare > spec_.thickness)
      buffer.height += spare - spec_.thickness;
    buffer.height = std::min(buffer.height, rows_.image(buffer.storage).rows);
  }
  std::vector<int64_t> tops(buffers_.size());
  for (Turn& turn : turns_) {
    for (Hold& hold : turn.holds) {
      Buffer& buffer = buffers_[hold.buffer];
      int64_t& top = tops[hold.buffer];
      hold.old_top = top;
      const bool is_empty = hold.rows.begin >= hold.written;
      // After a short turn, many rows would slide a little way, in as many
      // copies. A little more room is cheaper.
      if (hold.written - hold.rows.begin >
          4 * kMostSlideCopies * (hold.rows.begin - top)) {
        buffer.height = std::max(buffer.height, hold.rows.end - top);
      }
      if (buffer.height < rows_.image(buffer.storage).rows &&
          (is_empty || hold.rows.end - top > buffer.height)) {
        top = hold.rows.begin;
      }
      hold.top = top;
    }
  }
  std::erase_if(episodes_, [&](const Episode& episode) {
    return !buffers_[episode.buffer].transient;
  });
  for (const Episode& episode : episodes_) {
    for (size_t i = episode.first; i < episode.last; ++i)
      turns_[i].continues = true;
  }
}

int64_t Pipeline::PeakBytes(int64_t alignment) const {
  const auto bytes_of = [&](const Buffer& buffer) {
    return RoundUp(rows_.image(buffer.storage).BytesOf(buffer.height),
                   alignment);
  };
  std::vector<int64_t> transient(turns_.size() + 1);
  // By buffer: the turns before this one have counted it.
  std::vector<size_t> counted(buffers_.size());
  for (const auto [buffer, first, last] : episodes_) {
    for (size_t i = std::max(first, counted[buffer]); i <= last; ++i)
      transient[i] += bytes_of(buffers_[buffer]);
    counted[buffer] = last + 1;
  }
  int64_t bytes = std::ranges::max(transient);
  for (const Buffer& buffer : buffers_) {
    if (!buffer.transient) bytes += bytes_of(buffer);
  }
  return bytes;
}

}  // namespace memplan::stream
