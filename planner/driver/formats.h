// The table of the formats that memplan reads. Commands ask a file's row what
// to do with it, and never which format it is.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "llvm/ADT/StringRef.h"
#include "planner/driver/planner.h"
#include "planner/hosts/host.h"

namespace memplan {

enum class Match : uint8_t {
  kNo,
  // The contents could be of the format, unless the file's name says otherwise.
  kPossible,
  // They bear its signature, which outweighs the name.
  kCertain,
};

// The functions' errors do not name the file.
struct InputFormat {
  // In lower case, with its dot. It decides where the contents do not.
  llvm::StringRef extension;
  Match (*recognise)(llvm::StringRef contents, llvm::StringRef extension);

  // A format that can be planned has one of these three readers.
  // For an exported graph. Several such files make the ranks of one job.
  llvm::Expected<Graph> (*read_graph)(const std::string& path,
                                      std::span<const DimBinding>) = nullptr;
  // If not null, it stands in for that for a header, and under --as-given with
  // --target custom.
  decltype(read_graph) read_for_own_kernels = nullptr;
  // For a model that another runtime executes.
  const Host* host = nullptr;
  // For any other.
  llvm::Expected<Planned> (*plan)(const InputFile&,
                                  const PlanOptions&) = nullptr;

  // Checks the offsets that a file holds. A host's format needs none.
  llvm::Expected<Audit> (*audit)(const InputFile&,
                                 std::optional<int64_t> alignment) = nullptr;
  // The other files that it may read, which no output may replace.
  llvm::Expected<std::vector<std::string>> (*side_files)(const InputFile&) =
      nullptr;
  // Settings such as --batch and --tp decide what graph is built from it.
  bool takes_settings = false;

  // The defaults of these options. A host's format has no alignment here, since
  // each file shows its own.
  std::optional<int64_t> alignment;
  bool weights_in_rom = false;
  Runtime runtime = Runtime::kMemplan;

  bool is_model() const { return read_graph != nullptr || host != nullptr; }
  bool is_finished_plan() const { return !is_model() && plan == nullptr; }
  bool holds_offsets() const { return audit != nullptr || host != nullptr; }
};

// The error names the file, and what it is if that is known.
llvm::Expected<const InputFormat*> FormatOf(const InputFile& file);

// Null if there is none.
const InputFormat* FormatByContents(llvm::StringRef contents,
                                    llvm::StringRef extension, Match match);
const InputFormat* FormatByExtension(llvm::StringRef extension);

// A file that memplan does not plan, but can name.
struct ForeignFile {
  // Such as "a GGUF model".
  const char* what = nullptr;
  // Null if there is none but to choose another file.
  const char* remedy = nullptr;
  // Whether its name alone marks it as a model or weights.
  bool is_model = true;
};

// By its first bytes alone.
std::optional<ForeignFile> ForeignByContents(llvm::StringRef bytes);

// `extension` is in lower case, with its dot.
std::optional<ForeignFile> ForeignByExtension(llvm::StringRef extension);

// For messages: ".tflite and .pte".
std::string ListHostFormats();

// Refuses the options that are for other formats, and a file that cannot be one
// of so many ranks.
llvm::Error CheckOptionsFor(const InputFormat& format, size_t ranks,
                            const PlanOptions& options);

PlanOptions WithDefaults(const InputFormat& format, PlanOptions options);

}  // namespace memplan
