// A Hugging Face config.json, of a family in families/.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "llvm/Support/Error.h"
#include "planner/import/hf/saved_form.h"
#include "planner/models/spec.h"

namespace memplan::hf {

inline constexpr const char* kPredictionNote =
    "The layers for multi-token prediction are left out, as transformers "
    "leaves them out of this model";

struct Config : models::DecoderSpec {
  // Of the whole model, if that is multimodal.
  std::string model_type;
  SavedForm saved;
  // Where transformers' modules of a multimodal model have the decoder and its
  // head, in place of "model" and "lm_head". PEFT names modules by them.
  std::string decoder_module = "model";
  std::string head_module = "lm_head";
  // The checkpoint's file or index in the folder; empty for the usual names.
  std::string weights_name;
  // Whether the file itself sets tie_word_embeddings.
  bool claims_tying = false;
  // What the user should know of how it was read.
  std::vector<std::string> notes;
};

// Errors name the key, not the file. `untied` overrides tie_word_embeddings.
llvm::Expected<Config> ReadConfig(std::string_view json, bool untied = false);

}  // namespace memplan::hf
