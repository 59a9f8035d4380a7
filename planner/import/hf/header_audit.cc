#include "planner/import/hf/header_audit.h"

#include <algorithm>
#include <utility>

#include "llvm/ADT/DenseSet.h"
#include "llvm/ADT/STLExtras.h"
#include "planner/import/hf/saved_weights.h"
#include "planner/ir/refusal.h"
#include "planner/models/linear.h"
#include "schema/decoder_ports.h"
#include "schema/limits.h"

namespace memplan::hf {
namespace {

// Buffers that are computed rather than read, and the scales of a cache.
bool IsNeverRead(const std::string& name) {
  constexpr const char* kEndings[] = {"rotary_emb.inv_freq",
                                      ".attn.bias",
                                      ".attn.masked_bias",
                                      ".kv_scale",
                                      ".k_scale",
                                      ".v_scale",
                                      ".q_scale",
                                      ".prob_scale"};
  return llvm::any_of(kEndings,
                      [&](const char* end) { return name.ends_with(end); });
}

class HeaderAuditor {
 public:
  HeaderAuditor(Checkpoint& checkpoint, const Config& config)
      : checkpoint_(checkpoint),
        tensors_(checkpoint.Tensors()),
        config_(config),
        shapes_(ParameterShapes(config)) {}

  HeaderAudit Run() && {
    for (const auto& [name, tensor] : tensors_) {
      audit_.complete &= !tensor.type.empty();
      if (IsNeverRead(name)) known_.insert(&tensor);
    }
    // Whatever else a matrix's module has is then a part of its packed form.
    for (const auto& [name, shape] : shapes_) {
      if (!models::IsMatrix(name, shape)) Take(name, shape);
    }
    not_packed_ = known_;
    for (const auto& [name, shape] : shapes_) {
      if (models::IsMatrix(name, shape)) Take(name, shape);
    }
    if (config_.tied_embeddings) TakeSecondTable();
    NoteUnread();
    return std::move(audit_);
  }

 private:
  using Parts = std::vector<const SavedTensor*>;

  void AddPartsFrom(const std::string& prefix, Parts& parts) const {
    for (auto x = tensors_.lower_bound(prefix);
         x != tensors_.end() && x->first.starts_with(prefix); ++x) {
      if (!not_packed_.contains(&x->second)) parts.push_back(&x->second);
    }
  }

  // The tensors that may store a matrix: its values, scales and the like.
  Parts PartsAt(const SavedPlace& place, int64_t expert) const {
    const std::string module = ShortName(place.Module(expert)).str();
    Parts parts;
    if (place.name.ends_with(".weight")) {
      AddPartsFrom(module + ".", parts);
    } else {
      // Such as gate_up_proj, gate_up_proj_blocks and gate_up_proj_scales.
      if (const SavedTensor* own = checkpoint_.Find(module))
        parts.push_back(own);
      AddPartsFrom(module + "_", parts);
    }
    return parts;
  }

  // bitsandbytes may pack into floats, and an index gives no types.
  bool IsPlain(SavedPlace& place, int64_t expert, const Parts& parts) const {
    const SavedTensor* const own = checkpoint_.Find(place.Name(expert));
    if (own == nullptr) return false;
    if (own->type.empty()) return parts.size() == 1;
    return own->float_type() && (parts.size() == 1 || FitPlace(*own, place));
  }

  void Take(const std::string& name, const Dims& shape) {
    std::vector<SavedPlace> places =
        config_.saved.PlacesOf(name, shape, shapes_);
    const bool is_matrix = models::IsMatrix(name, shape);
    const std::string module = models::ParentOf(name);
    for (SavedPlace& place : places) {
      const Parts parts = is_matrix ? PartsAt(place, 0) : Parts();
      if (!parts.empty() && !IsPlain(place, 0, parts))
        return TakePacked(module, place);
      if (checkpoint_.Find(place.Name(0)) == nullptr) continue;
      for (int64_t expert = 0; expert < place.tensors(); ++expert) {
        // Quantisers may leave out some experts.
        if (is_matrix && !IsPlain(place, expert, PartsAt(place, expert)) &&
            !PartsAt(place, expert).empty()) {
          return TakePacked(module, place);
        }
        TakePlain(place, expert);
      }
      return;
    }
    Parts halves;
    for (const std::string& half : MlxLatentHalves(ShortName(module)))
      AddPartsFrom(half + ".", halves);
    if (halves.size() <= 2) RefuseAsMissing(places);
    PackedMatrix& matrix = AddPacked(module, places[0]);
    for (const SavedTensor* x : halves) {
      if (x->name.ends_with(".weight"))
        matrix.value_bytes += std::ssize(x->data);
      matrix.bytes += std::ssize(x->data);
      known_.insert(x);
    }
  }

  [[noreturn]] void RefuseAsMissing(const std::string& name) const {
    Refuse("{0} has no tensor '{1}', which the config implies; {2}",
           checkpoint_.MainPath(), name, kSizeAloneAdvice);
  }

  // Names the form that the Hub most likely has.
  [[noreturn]] void RefuseAsMissing(
      const std::vector<SavedPlace>& places) const {
    const auto likely = llvm::find_if(places, [&](const SavedPlace& place) {
      return place.stacked ? place.one_by_one() : place.period != place.rows;
    });
    RefuseAsMissing((likely == places.end() ? places[0] : *likely).Name(0));
  }

  void TakePlain(SavedPlace& place, int64_t expert) {
    const SavedTensor* const x = checkpoint_.Find(place.Name(expert));
    if (x == nullptr) RefuseAsMissing(place.Name(expert));
    known_.insert(x);
    if (x->type.empty()) return;
    if (!x->float_type()) {
      Refuse("{0}: tensor '{1}' is {2}, which memplan cannot size; {3}",
             std::string(x->path), x->name, x->type, kSizeAloneAdvice);
    }
    if (!FitPlace(*x, place))
      Refuse("{0}; {1}", DescribeMisfit(*x, place), kSizeAloneAdvice);
  }

  PackedMatrix& AddPacked(const std::string& module, const SavedPlace& place) {
    audit_.packed.push_back(
        {module, place.Module(0),
         Dims{place.experts, place.saved_rows(), place.columns}});
    return audit_.packed.back();
  }

  void TakePacked(const std::string& module, const SavedPlace& place) {
    PackedMatrix& matrix = AddPacked(module, place);
    for (int64_t expert = 0; expert < place.tensors(); ++expert) {
      const Parts parts = PartsAt(place, expert);
      if (parts.empty()) RefuseAsMissing(place.Name(expert));
      int64_t largest = 0;
      for (const SavedTensor* x : parts) {
        largest = std::max(largest, std::ssize(x->data));
        matrix.bytes += std::ssize(x->data);
        known_.insert(x);
      }
      matrix.value_bytes += largest;
    }
  }

  void TakeSecondTable() {
    std::vector<SavedPlace> places =
        config_.saved.PlacesOf(decoder_ports::kEmbeddingTable,
                               {config_.vocabulary, config_.hidden}, shapes_);
    SavedPlace& head = places.back();
    const Parts parts = PartsAt(head, 0);
    const auto is_taken = [&](auto* x) { return known_.contains(x); };
    if ((checkpoint_.Find(kHeadName) == nullptr && parts.size() < 2) ||
        llvm::any_of(parts, is_taken)) {
      return;
    }
    if (IsPlain(head, 0, parts)) {
      TakePlain(head, 0);
    } else {
      TakePacked("lm_head", head);
    }
    audit_.packs_a_table =
        llvm::any_of(audit_.packed, [](const PackedMatrix& matrix) {
          return matrix.module == "model.embed_tokens" ||
                 matrix.module == "lm_head";
        });
    if (audit_.packs_a_table) return;
    audit_.second_table = checkpoint_.Find(kHeadName);
    for (const SavedPlace& place : places) {
      if (audit_.table == nullptr) audit_.table = checkpoint_.Find(place.name);
    }
  }

  // Their own module, or a layer after the last that has an enorm.
  bool PredictsMoreTokens(llvm::StringRef name) const {
    if (name.consume_front("mtp.")) return true;
    return name.consume_front("layers.") &&
           checkpoint_.Find(Format("layers.{0}.enorm.weight",
                                   name.split('.').first)) != nullptr;
  }

  void NoteUnread() {
    Parts unread;
    bool predicts = false;
    for (const auto& [name, tensor] : tensors_) {
      if (known_.contains(&tensor) || (config_.towers && IsOfTower(name)))
        continue;
      if (PredictsMoreTokens(name)) {
        predicts = true;
      } else {
        unread.push_back(&tensor);
      }
    }
    audit_.has_unread = !unread.empty();
    if (audit_.has_unread) {
      audit_.notes.push_back(
          Format("The config has no use for {0} of the checkpoint's tensors, "
                 "such as '{1}'; as in transformers, they are left out",
                 unread.size(), unread[0]->name));
    }
    const auto says_so = [](const std::string& note) {
      return note.starts_with(kPredictionNote);
    };
    if (predicts && llvm::none_of(config_.notes, says_so))
      audit_.notes.emplace_back(kPredictionNote);
  }

  Checkpoint& checkpoint_;
  const SavedTensors& tensors_;
  const Config& config_;
  const Shapes shapes_;
  HeaderAudit audit_;
  llvm::DenseSet<const SavedTensor*> known_;
  // Those that were known before any matrix was taken.
  llvm::DenseSet<const SavedTensor*> not_packed_;
};

}  // namespace

HeaderAudit AuditHeaders(Checkpoint& checkpoint, const Config& config) {
  return HeaderAuditor(checkpoint, config).Run();
}

}  // namespace memplan::hf
