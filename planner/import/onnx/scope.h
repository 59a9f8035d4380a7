// The names that a graph's nodes can see.
#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <string>

#include "planner/import/onnx/importer.h"
#include "planner/ir/refusal.h"

namespace memplan::onnx {

// What the subgraphs of the model, or of one call of a function, have in
// common.
struct Frame {
  Opsets opsets;
  // The function's own, which its nodes' attributes may refer to.
  BoundAttributes attributes;
  // The node that calls the function; empty for the model.
  Origin caller;
};

class Scope {
 public:
  // For the model's graph or a function's body, which capture nothing.
  Scope(const SourceGraph& graph, const Frame& frame)
      : graph_(graph), frame_(frame) {}
  Scope(const SourceGraph& graph, Scope& parent)
      : graph_(graph), frame_(parent.frame_), parent_(&parent) {}

  const SourceGraph& graph() const { return graph_; }
  const Frame& frame() const { return frame_; }

  // Nothing stands for an input that a function's caller leaves out.
  void Bind(const std::string& name, std::optional<OnnxValue> value) {
    if (!name.empty()) values_[name] = std::move(value);
  }

  // Nothing for an operand that is left out. Refuses an undefined name.
  std::optional<OnnxValue> Find(const std::string& name,
                                ModelImporter& importer) const {
    if (name.empty()) return {};
    if (values_.contains(name)) return values_.at(name);
    if (graph_.initializers.contains(name)) {
      return importer.Weight(graph_.initializers.at(name), name);
    }
    if (parent_ == nullptr) Refuse("value '{0}' is undefined", name);
    return parent_->Find(name, importer);
  }

  bool IsSequence(const std::string& name) const {
    const auto found = values_.find(name);
    if (found != values_.end()) return found->second && found->second->items;
    return parent_ != nullptr && parent_->IsSequence(name);
  }

  // Null if the file says nothing of the value.
  const ValueInfo* Info(const std::string& name) const {
    const auto found = graph_.infos.find(name);
    if (found != graph_.infos.end()) return &found->second;
    return outer_infos_.contains(name) ? outer_infos_.at(name) : nullptr;
  }

  // What the file says of one axis of an operand, which may be an input.
  SourceExtent StatedExtent(const std::string& name, size_t axis) const {
    const auto input = std::ranges::find(graph_.inputs, name, &ValueInfo::name);
    const ValueInfo* info = input != graph_.inputs.end() ? &*input : Info(name);
    if (info == nullptr && parent_ != nullptr)
      return parent_->StatedExtent(name, axis);
    if (info == nullptr || !info->shape || axis >= info->shape->size())
      return {};
    return (*info->shape)[axis];
  }

  // What the graph that calls a function says of one of its outputs.
  void SetOuterInfo(const std::string& name, const ValueInfo* info) {
    outer_infos_[name] = info;
  }

 private:
  const SourceGraph& graph_;
  const Frame& frame_;
  const Scope* parent_ = nullptr;
  std::map<std::string, std::optional<OnnxValue>> values_;
  std::map<std::string, const ValueInfo*> outer_infos_;
};

}  // namespace memplan::onnx
