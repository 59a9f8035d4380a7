// When a line buffer is full, the rows that are still needed slide to its top:
//
//   before   0 1 2
//   after    1 2 3
#include "planner/transform/stream/writer.h"

#include "llvm/ADT/STLExtras.h"
#include "planner/transform/rewrite.h"
#include "schema/rewrites.h"

namespace memplan::stream {
namespace {

class TurnWriter {
 public:
  TurnWriter(const Rows& rows, const Pipeline& pipeline, Graph& graph)
      : rows_(rows),
        pipeline_(pipeline),
        graph_(graph),
        like_(rows.node(pipeline.spec().end - 1)),
        move_origin_(AddMoveOrigin(like_, graph)) {
    for (const Pipeline::Buffer& buffer : pipeline.buffers()) {
      lines_.push_back({AddBuffer(buffer)});
    }
  }

  void Add(const Pipeline::Turn& turn, Phrase& phrase) {
    for (const Pipeline::Hold& hold : turn.holds) MakeRoom(hold, phrase);
    if (!turn.node) {
      const uint32_t buffer = turn.holds.front().buffer;
      Tensor moved = RowsIn(buffer, turn.units);
      Tensor place = moved;
      place.storage = pipeline_.spec().takeover.value().input;
      place.offset += lines_[buffer].top * place.shape.back();
      return AddCopy(moved, place, phrase);
    }
    Node& node = phrase.emplace_back(rows_.Slice(*turn.node, turn.units));
    for (Operand& operand : node.operands) {
      if (!operand.present()) continue;
      Tensor& x = operand.tensor;
      for (const Pipeline::Hold& hold : turn.holds) {
        const Pipeline::Buffer& buffer = pipeline_.buffers()[hold.buffer];
        if (buffer.storage != x.storage) continue;
        x = rows_.InBuffer(x, buffer.height, lines_[hold.buffer].top);
        x.storage = lines_[hold.buffer].storage;
        break;
      }
    }
  }

  // So that each lives no longer than its phrase.
  void SeparateTransients(Phrase& phrase) {
    Renaming own;
    for (Node& node : phrase) {
      for (Operand& operand : node.operands) {
        const StorageId id = operand.tensor.storage;
        const auto line = std::ranges::find(lines_, id, &Line::storage);
        if (operand.present() && line != lines_.end() && !own.contains(id)) {
          const auto& buffer = pipeline_.buffers()[line - lines_.begin()];
          if (buffer.transient) own[id] = AddBuffer(buffer);
        }
        Rename(own, operand);
      }
    }
  }

 private:
  struct Line {
    StorageId storage{};
    // The image's row that lies first in it.
    int64_t top = 0;
  };

  // The type of the elements in which whole rows are copied.
  DType RowType(StorageId id) const {
    const DType dtype = graph_.storage(id).dtype;
    return rows_.image(id).row_bytes % ElementBytes(dtype) == 0 ? dtype
                                                                : DType::kU8;
  }

  StorageId AddBuffer(const Pipeline::Buffer& buffer) {
    const Image& image = rows_.image(buffer.storage);
    const DType dtype = RowType(buffer.storage);
    return AddRelatedTensor(
               graph_, buffer.storage, ".rows", dtype,
               {image.BytesOf(buffer.height) / ElementBytes(dtype)})
        .storage;
  }

  // As [planes, rows, row].
  Tensor RowsIn(uint32_t index, RowRange range) const {
    const Pipeline::Buffer& buffer = pipeline_.buffers()[index];
    const Image& image = rows_.image(buffer.storage);
    const DType dtype = RowType(buffer.storage);
    const int64_t row = image.row_bytes / ElementBytes(dtype);
    return {lines_[index].storage,
            dtype,
            {image.planes, range.count(), row},
            {buffer.height * row, row, 1},
            (range.begin - lines_[index].top) * row};
  }

  void AddCopy(const Tensor& x, const Tensor& y, Phrase& phrase) const {
    phrase.push_back(
        {Op::kCopy, {}, {Read(x), Write(y)}, move_origin_, like_.stream});
  }

  void MakeRoom(const Pipeline::Hold& hold, Phrase& phrase) {
    // A copy may not overlap itself.
    const int64_t shift = hold.top - hold.old_top;
    const int64_t last = hold.top + hold.kept_rows();
    for (int64_t row = hold.top; row < last; row += shift) {
      const int64_t end = std::min(row + shift, last);
      AddCopy(RowsIn(hold.buffer, {row, end}),
              RowsIn(hold.buffer, {row - shift, end - shift}), phrase);
    }
    lines_[hold.buffer].top = hold.top;
  }

  const Rows& rows_;
  const Pipeline& pipeline_;
  Graph& graph_;
  const Node& like_;
  OriginId move_origin_;
  std::vector<Line> lines_;
};

}  // namespace

void WritePipeline(const Rows& rows, const Pipeline& pipeline, Graph& graph,
                   LoopRoller& loops, std::vector<Node>& out) {
  TurnWriter writer(rows, pipeline, graph);
  std::vector<Phrase> phrases;
  bool continues = false;
  for (const Pipeline::Turn& turn : pipeline.turns()) {
    if (!std::exchange(continues, turn.continues)) phrases.emplace_back();
    writer.Add(turn, phrases.back());
  }
  for (Phrase& phrase : loops.Roll(std::move(phrases))) {
    writer.SeparateTransients(phrase);
    std::ranges::move(phrase, std::back_inserter(out));
  }
}

OriginId AddMoveOrigin(const Node& like, Graph& graph) {
  Origin origin = graph.origins[Index(like.origin)];
  origin.op = kRowMoveName;
  return graph.AddOrigin(std::move(origin));
}

std::vector<int64_t> CountOriginUsers(const Graph& graph) {
  std::vector<int64_t> users(graph.origins.size());
  for (const EntryPoint& entry : graph.entry_points) {
    for (const Node& node : entry.nodes) ++users[Index(node.origin)];
  }
  return users;
}

void SeparateOrigins(llvm::MutableArrayRef<Node> nodes,
                     const std::vector<int64_t>& users, Graph& graph) {
  for (Node& node : nodes) {
    if (users[Index(node.origin)] > 1)
      node.origin = graph.AddOrigin(graph.origins[Index(node.origin)]);
  }
}

}  // namespace memplan::stream
