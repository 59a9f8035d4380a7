// Lowering a graph: its weights, and the nodes in it that no rule lowers.
#pragma once

#include "planner/import/pt2/call.h"
#include "planner/import/pt2/effects.h"
#include "planner/import/pt2/importer.h"

namespace memplan::pt2 {

// Appends the steps of a graph whose inputs are bound, and binds its values.
void LowerNodes(const SourceGraph& graph, ProgramImporter& importer);

// Operators that call subgraphs. Both functions are false for any other node.
//
// `no_grad` and `autocast`.
bool InlineWrapper(const SourceNode& node, ProgramImporter& importer);

// `cond`, `map`, `scan` and `while_loop`, as regions.
bool LowerControlFlow(const SourceNode& node, ProgramImporter& importer);

// torchvision's `nms`, padded to its bound.
void LowerNms(AtenCall& call);

// That of each result of a call that reads such padding. Unsupported if the
// padding would reach other rows.
Padding PaddingOfResults(AtenCall& call);

// One kOpaque step: the tensor arguments in order, then the new results. See
// kBoundedArgument for the mark.
void LowerOpaque(AtenCall& call, const Effects& effects,
                 bool mark_bounded = false);

// auto_functionalized_v2 wraps a custom operator that mutates: it copies the
// bases of what is written, and the operator updates the copies.
void LowerFunctionalized(AtenCall& call);

// Python's arithmetic on numbers that come from tensors.
// The node must be one that `computes_number`.
void LowerNumber(const SourceNode& node, ProgramImporter& importer);

// Whether it checks the data, as `torch._check` does. If so, its first argument
// is what it checks.
bool IsAssertion(const SourceNode& node);

void LowerAssertion(AtenCall& call);

// A functional collective only starts its work, and `wait_tensor` ends it. One
// file does not say who takes part, so the reader leaves both opaque.
//
// One step for each tensor, whose result is that tensor itself.
void LowerWait(AtenCall& call);

// Makes each wait update the collective's result and read its input, so that
// both live until then. Adds the waits that are missing at the end, and drops
// those that have nothing to wait for.
void HoldUntilWaits(EntryPoint& entry);

// Gives each used parameter, buffer and constant its tensor. Those that share
// bytes of an entry share a storage, whose `contents` keeps the archive open.
void BindWeights(const std::shared_ptr<const Archive>& archive,
                 ProgramImporter& importer);

// If the node takes a tensor out of a weight that is a subclass, as torchao's
// are, that tensor becomes a weight of its own. The outer one, which has no
// bytes of its own, then counts only if something else reads it.
bool BindInnerWeight(const SourceNode& node, ProgramImporter& importer);

// Every parameter, buffer and constant, used or not. Those that share an entry
// of the archive are one, and one without data has the size of its shape.
std::vector<SavedWeight> ListSavedWeights(const Archive& archive,
                                          const Program& program);

}  // namespace memplan::pt2
