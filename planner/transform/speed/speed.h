// The rewrites for speed. Results are equal but for rounding, and the weights
// never grow. All but the last two run before NumberVersions.
#pragma once

#include "planner/transform/rewrite.h"

namespace memplan {

// Makes integer operators of the float steps between DequantizeAffine and
// QuantizeAffine. It leaves dead code and copies behind. A result may differ by
// one step where the floats were within their rounding of a half.
Rewritten FuseIntegers(Graph graph);
// Whether that could find anything to do.
bool HasQuantizedValues(const Graph& graph);

// Lets a convolution pad for itself, in place of a copy with zeros around it.
Rewritten FoldPads(Graph graph);

// Makes weights of the values that come from whole weights alone, where they
// are no larger than the weights that this frees. See also
// Graph::weights_hold_literals.
Rewritten FoldConstants(Graph graph);

// Moves inference batch norms, and constant scales and shifts of each channel,
// into the weight and bias of the product before them. Other such batch norms
// become multiply-adds, which chains can hold.
Rewritten FoldScales(Graph graph);

// Lets integer convolutions of bytes read them as unsigned numbers, as the
// CPU's dot products do, by moving the rest of their input's offset into the
// bias.
Rewritten FoldInputOffsets(Graph graph);

// Makes the channels the innermost axis of the images around convolutions, and
// of what layer norms read. Ports and state keep their layout. Never raises the
// live peak.
Rewritten PutChannelsLast(Graph graph, int64_t alignment);

// Lets a product do the work of the elementwise step that reads it. With
// `only_bias`, it gains no addend or activation. Never raises the live peak.
// Fusion and recomputation do not know these operands, so they must come first.
Rewritten FuseEpilogues(Graph graph, int64_t alignment, bool only_bias);

// Stores products' weights in the order in which the CPU's kernels read them.
// The firmware's read only integer weights in an order, and take no panels.
Rewritten PackWeights(Graph graph, bool for_firmware = false);

// Sets `winograd` on the convolutions that the method suits, and whose
// results reach no step that would magnify its rounding.
Rewritten AllowWinograd(Graph graph);

}  // namespace memplan
