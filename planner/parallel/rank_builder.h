// Builds an entry point of the program that several ranks of a mesh run.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "planner/build/node_writer.h"
#include "planner/parallel/mesh.h"

namespace memplan {

// The tokens of one call. Activations are [tokens * batch, features], with the
// tokens outermost, since that is the axis that collectives split.
struct Tokens {
  // Of a row, before padding.
  int64_t count = 0;
  // What this rank attends with, padding included.
  int64_t local = 0;
  // Whether context-parallel ranks divide them.
  bool context_parallel = false;
  // Whether tensor-parallel ranks divide `local` outside attention and MLP.
  bool sequence_parallel = false;
};

// Pads `count` until the mesh divides it. A rank's tokens are `chunks` equal
// runs.
Tokens DivideTokens(const Mesh& mesh, int64_t count, int64_t chunks);

// A whole sequence in one call, in the chunks that rings.h describes.
Tokens SequenceTokens(const Mesh& mesh, int64_t count);

// Borrows its arguments.
class RankBuilder : public NodeWriter {
 public:
  // `rows` are those of all the micro-batches of one data-parallel rank.
  RankBuilder(Graph& graph, EntryPoint& entry, const Mesh& ranks, int64_t rows,
              Tokens call)
      : NodeWriter(graph, entry.nodes),
        mesh(ranks),
        tokens(call),
        entry_(entry),
        rows_(rows) {}

  // What follows is the work of `module`, and is named `module`.`detail`.
  void Enter(const std::string& module, const std::string& op,
             const std::string& detail = "");

  // A port of i64[rows]. `token_split` adds an axis of this rank's tokens.
  Tensor AddInput(const std::string& name,
                  std::optional<fb::SplitKind> token_split);

  // `shape` is the whole tensor's, for one data-parallel rank.
  void AddOutput(const std::string& name, const Tensor& x, Dims shape,
                 std::vector<fb::Split> splits);

  fb::Split TokenSplit(fb::SplitKind kind) const;
  // How SequenceTokens are split.
  fb::SplitKind SequenceSplit() const {
    return mesh.cp.size > 1 ? fb::SplitKind::kZigZag : fb::SplitKind::kBlock;
  }
  // The positions of this rank's SequenceTokens, as [tokens, 1].
  Tensor SequencePositions();
  // Where a position lies when the ranks' tokens follow one another.
  int64_t PlaceInRing(int64_t position) const;

  // `table`[P..., N] holds the entries from `first` on of one that ranks share.
  // Gives the entries `wanted`, which broadcasts to P, and zeros for those of
  // other ranks. One outside [0, limit) fails the run.
  Tensor TakeOwn(const Tensor& table, const Tensor& wanted, const Tensor& first,
                 int64_t limit);
  Tensor Take(const Tensor& table, const Tensor& wanted);

  const Mesh& mesh;
  const Tokens tokens;

 private:
  fb::ShardingT ShardingOf(const Tensor& x, Dims shape,
                           std::vector<fb::Split> splits) const;

  EntryPoint& entry_;
  int64_t rows_;
};

}  // namespace memplan
