#include "planner/driver/formats.h"

#include <algorithm>
#include <functional>
#include <string_view>

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/Path.h"
#include "planner/driver/config_input.h"
#include "planner/driver/list_input.h"
#include "planner/hosts/executorch/executorch.h"
#include "planner/hosts/tflite_micro/tflite_micro.h"
#include "planner/import/onnx/reader.h"
#include "planner/import/pt2/reader.h"
#include "profiler/verify/verify.h"
#include "runtime/session/names.h"
#include "schema/hosts.h"
#include "schema/support/error.h"
#include "schema/targets.h"

namespace memplan {
namespace {

using llvm::StringRef;

// A FlatBuffer's identifier follows the offset of its root.
Match MatchIdentifier(StringRef contents, StringRef identifier) {
  return contents.substr(4, 4) == identifier ? Match::kCertain : Match::kNo;
}

Match MatchPlan(StringRef contents, StringRef) {
  return MatchIdentifier(contents, fb::PlanIdentifier());
}

Match MatchTflite(StringRef contents, StringRef) {
  return MatchIdentifier(contents, "TFL3");
}

Match MatchPte(StringRef contents, StringRef) {
  return MatchIdentifier(contents, "ET12");
}

// torch.export.save takes any name. Under those that torch.save uses too, the
// reader tells the two apart.
Match MatchPt2(StringRef contents, StringRef extension) {
  if (contents.take_front(4) != "PK\3\4") return Match::kNo;
  constexpr StringRef kNames[] = {".pt", ".pth", ".ckpt", ".zip"};
  const bool foreign =
      ForeignByExtension(extension) && !llvm::is_contained(kNames, extension);
  return foreign ? Match::kPossible : Match::kCertain;
}

// Protobuf has no signature, but a model begins with its IR version (field 1,
// which is 3 or more) and goes on with a non-empty one of fields 2 to 8. So
// does one of Core ML.
Match MatchOnnx(StringRef contents, StringRef extension) {
  const bool is_model =
      extension != ".mlmodel" && contents.size() > 4 && contents[0] == '\x08' &&
      contents[1] >= 3 && contents[1] < 32 && contents[3] != 0 &&
      StringRef("\x12\x1a\x22\x28\x32\x3a\x42").contains(contents[2]);
  return is_model ? Match::kCertain : Match::kNo;
}

Match MatchJsonObject(StringRef contents, StringRef) {
  const std::string_view text = contents.trim();
  return text.starts_with('{') && text.ends_with('}') ? Match::kPossible
                                                      : Match::kNo;
}

// A spreadsheet may write UTF-16, with or without its mark.
Match MatchText(StringRef contents, StringRef) {
  const StringRef head = contents.take_front(16);
  const bool is_text =
      head.take_front(2) == "\xff\xfe" || head.take_front(2) == "\xfe\xff" ||
      (!head.contains(StringRef("\0\0\0\0", 4)) &&
       std::ranges::none_of(head, [](unsigned char c) {
         return c != 0 && c < ' ' && c != '\t' && c != '\n' && c != '\r';
       }));
  return is_text ? Match::kPossible : Match::kNo;
}

llvm::Expected<Audit> AuditPlanFile(const InputFile& file,
                                    std::optional<int64_t> alignment) {
  if (alignment) {
    return BadInput(
        "a plan records its alignment; --alignment is for a buffer list");
  }
  Plan plan;
  MEMPLAN_RETURN_IF_ERROR(ToError(Plan::Load(file.bytes(), plan)));
  return Audit{.planned = Planned{nullptr, plan, {}, WeightsFile({})},
               .findings = Verify(plan)};
}

// Of several that match equally well, the first is taken.
constexpr InputFormat kInputFormats[] = {
    {.extension = ".mplan", .recognise = MatchPlan, .audit = AuditPlanFile},
    {.extension = ".pt2",
     .recognise = MatchPt2,
     .read_graph = ReadPt2,
     .alignment = kModelAlignment},
    {.extension = ".onnx",
     .recognise = MatchOnnx,
     .read_graph = ReadOnnx,
     .read_for_own_kernels = ReadOnnxForOwnKernels,
     .side_files =
         [](const InputFile& file) { return OnnxDataFiles(file.path()); },
     .alignment = kModelAlignment},
    {.extension = ".tflite",
     .recognise = MatchTflite,
     .host = &tflite::kHost,
     .weights_in_rom = true,
     .runtime = Runtime::kHost},
    {.extension = ".pte",
     .recognise = MatchPte,
     .host = &pte::kHost,
     .runtime = Runtime::kHost},
    {.extension = ".json",
     .recognise = MatchJsonObject,
     .plan = PlanConfigFile,
     .side_files = CheckpointPaths,
     .takes_settings = true,
     .alignment = kModelAlignment},
    // A buffer list goes by no name: .csv is given to much else.
    {.recognise = MatchText,
     .plan = PlanListFile,
     .audit = AuditListFile,
     .alignment = 1},
};

using std::string_view_literals::operator""sv;

struct ForeignFormat {
  // Separated by spaces.
  llvm::StringRef extensions;
  std::string_view magic;
  size_t magic_at = 0;
  ForeignFile file;
};

constexpr const char* kNameTheFolder = "name the folder with its config.json";
constexpr const char* kExportIt = "export the model with torch.export.save";
constexpr const char* kConvertIt = "convert it to .tflite or .onnx";
constexpr const char* kNameTheSource = "name the model that it was made from";
constexpr const char* kSaveTheSheet = "save the sheet as CSV";

constexpr ForeignFile kCompressed = {"an archive", "unpack it", false};
constexpr ForeignFile kWebPage = {"a web page",
                                  "download the raw file that it shows", false};
constexpr ForeignFile kNcnn = {"an ncnn model", kNameTheSource};
constexpr ForeignFile kWorkbook = {"a workbook", kSaveTheSheet, false};
constexpr ForeignFile kSafetensors = {
    "a safetensors file, which has weights and no graph", kNameTheFolder};

constexpr ForeignFormat kForeignFormats[] = {
    {".ort", "ORTM", 4, {"an ONNX Runtime .ort model", kNameTheSource}},
    {".gguf", "GGUF\3\0"sv, 0, {"a GGUF model", kNameTheSource}},
    {".ggml", "lmgg", 0, {"a GGML model", kNameTheSource}},
    {".safetensors", "\0\0\0\0{"sv, 4, kSafetensors},
    {".npy .npz", "\x93NUMPY", 0, {"a NumPy file", nullptr, false}},
    {".h5 .hdf5 .keras", "\x89HDF", 0, {"a Keras or HDF5 file", kConvertIt}},
    {".pt .pth .ckpt",
     "\x80\x02\x8a\x0a",
     0,
     {"a PyTorch checkpoint", kExportIt}},
    {".pkl .pickle .joblib", "\x80\x04\x95", 0, {"a Python pickle"}},
    {".ptd", "FT01", 4, {"ExecuTorch's external data", "name the .pte file"}},
    {".onnx_data", "", 0, {"ONNX's external data", "name the .onnx file"}},
    {".pb .pbtxt",
     "",
     0,
     {"a protobuf file, such as TensorFlow's", kConvertIt}},
    {".mlmodel", "", 0, {"a Core ML model", kNameTheSource}},
    {".engine .trt", "ftrt", 0, {"a TensorRT engine", kNameTheSource}},
    {".caffemodel .prototxt", "", 0, {"a Caffe model", kConvertIt}},
    {".param", "7767517\n", 0, kNcnn},
    {"", "7767517\r\n", 0, kNcnn},
    {".pdmodel .pdiparams", "", 0, {"a PaddlePaddle model", kConvertIt}},
    {".msgpack", "", 0, {"a MessagePack file, such as Flax's", kNameTheFolder}},
    {".xlsx .xls .ods", "\xd0\xcf\x11\xe0", 0, kWorkbook},
    {".gz .tgz .zip .7z", "\x1f\x8b", 0, kCompressed},
    {".xz", "\xfd\x37zXZ", 0, kCompressed},
    {".zst", "\x28\xb5\x2f\xfd", 0, kCompressed},
    {".bz2", "1AY&SY", 4, kCompressed},
    {".tar", "ustar\0"sv, 257, kCompressed},
    {".html .htm", "<!DOCTYPE html", 0, kWebPage},
    {"", "<!doctype html", 0, kWebPage},
    {"", "<html", 0, kWebPage},
    {"", "<?xml", 0, {"XML, such as OpenVINO's", kNameTheSource, false}},
    {".py .ipynb", "", 0, {"Python source", kExportIt, false}},
    {".pdf", "%PDF-", 0, {"a PDF document", nullptr, false}},
    {".png", "\x89PNG", 0, {"an image", nullptr, false}},
    {".jpg .jpeg", "\xff\xd8\xff", 0, {"an image", nullptr, false}},
    {".so", "\177ELF", 0, {"compiled code", kNameTheSource, false}},
};

template <typename Predicate>
const InputFormat* FirstFormat(Predicate holds) {
  const InputFormat* const found = std::ranges::find_if(kInputFormats, holds);
  return found == std::end(kInputFormats) ? nullptr : found;
}

template <typename Property>
std::string ListExtensions(Property property) {
  std::vector<StringRef> all;
  for (const InputFormat& format : kInputFormats) {
    if (std::invoke(property, format)) all.push_back(format.extension);
  }
  return Format("{0} and {1}", llvm::join(all.begin(), all.end() - 1, ", "),
                all.back());
}

bool RunsOnHost(const InputFormat& format, const PlanOptions& options) {
  return options.runtime.value_or(format.runtime) == Runtime::kHost;
}

// Refuses a target that is another runtime's.
llvm::Error CheckTargetsRuntime(const InputFormat& format,
                                const PlanOptions& options) {
  const bool on_host = RunsOnHost(format, options);
  if (on_host && options.target_threads) {
    return BadInput("--target-threads needs --runtime memplan");
  }
  if (!options.target) return llvm::Error::success();
  const TargetTraits& target = TraitsOf(*options.target);
  const auto has_target = [&](const InputFormat& other) {
    return other.host != nullptr &&
           std::ranges::count(TraitsOf(other.host->id).targets, *options.target,
                              &HostTarget::target) > 0;
  };
  if (on_host ? has_target(format) : target.holds_for != nullptr) {
    return llvm::Error::success();
  }
  std::vector<StringRef> names;
  if (on_host) {
    for (const HostTarget& row : TraitsOf(format.host->id).targets) {
      names.emplace_back(TraitsOf(row.target).name);
    }
  } else {
    for (const TargetTraits& row : kTargets) {
      if (row.holds_for != nullptr) names.emplace_back(row.name);
    }
  }
  std::erase(names, "");
  const std::string choice = names.empty()
                                 ? "leave it out"
                                 : "choose one of " + llvm::join(names, ", ");
  if (target.holds_for != nullptr) {
    return BadInput(
        "--target {0} is for memplan's runtime, and this is planned for {1}; "
        "{2}, or add --runtime memplan",
        target.name, TraitsOf(format.host->id).title, choice);
  }
  const InputFormat& owner = *FirstFormat(has_target);
  return BadInput("--target {0} is for {1} files on {2}; {3}{4}", target.name,
                  owner.extension, TraitsOf(owner.host->id).title, choice,
                  &owner == &format ? ", or leave out --runtime memplan" : "");
}

}  // namespace

const InputFormat* FormatByContents(StringRef contents, StringRef extension,
                                    Match match) {
  return FirstFormat([&](const InputFormat& format) {
    return format.recognise(contents, extension) == match;
  });
}

const InputFormat* FormatByExtension(StringRef extension) {
  return FirstFormat([&](const InputFormat& format) {
    return !extension.empty() && format.extension == extension;
  });
}

std::optional<ForeignFile> ForeignByContents(llvm::StringRef bytes) {
  for (const ForeignFormat& format : kForeignFormats) {
    if (!format.magic.empty() && std::string_view(bytes.substr(format.magic_at))
                                     .starts_with(format.magic)) {
      return format.file;
    }
  }
  return std::nullopt;
}

std::optional<ForeignFile> ForeignByExtension(llvm::StringRef extension) {
  for (const ForeignFormat& format : kForeignFormats) {
    llvm::SmallVector<llvm::StringRef> known;
    format.extensions.split(known, ' ', /*MaxSplit=*/-1, /*KeepEmpty=*/false);
    if (llvm::is_contained(known, extension)) return format.file;
  }
  return std::nullopt;
}

llvm::Expected<const InputFormat*> FormatOf(const InputFile& file) {
  const std::string extension = llvm::sys::path::extension(file.path()).lower();
  const StringRef contents = file.text();
  const auto refuse = [&](const ForeignFile& foreign) {
    return BadInput(
        "{0}: this is {1}{2}. memplan plans {3} files, Hugging Face folders "
        "and buffer lists (CSV)",
        file.path(), foreign.what,
        foreign.remedy ? Format("; {0}", foreign.remedy) : "",
        ListExtensions(&InputFormat::is_model));
  };
  const auto accept =
      [&](const InputFormat* format) -> llvm::Expected<const InputFormat*> {
    // Such a reader opens the path again, and files beside it.
    if (format->read_graph == nullptr ||
        llvm::sys::fs::is_regular_file(file.path()))
      return format;
    return BadInput("{0}: a {1} model cannot come from a pipe; name a file",
                    file.path(), format->extension);
  };
  // From the strongest evidence to the weakest.
  if (auto* format = FormatByContents(contents, extension, Match::kCertain)) {
    return accept(format);
  }
  if (auto foreign = ForeignByContents(contents)) return refuse(*foreign);
  if (auto* format = FormatByExtension(extension)) return accept(format);
  if (auto foreign = ForeignByExtension(extension)) return refuse(*foreign);
  if (auto* format = FormatByContents(contents, extension, Match::kPossible)) {
    return accept(format);
  }
  return refuse({"binary data of no format that memplan knows"});
}

std::string ListHostFormats() { return ListExtensions(&InputFormat::host); }

llvm::Error CheckOptionsFor(const InputFormat& format, size_t ranks,
                            const PlanOptions& options) {
  if (format.is_finished_plan()) {
    return BadInput("this is a plan, not a model; see `memplan inspect`");
  }
  if (format.host == nullptr &&
      (options.runtime == Runtime::kHost || options.in_place)) {
    return BadInput("--runtime host and --in-place are for {0} files",
                    ListHostFormats());
  }
  MEMPLAN_RETURN_IF_ERROR(CheckTargetsRuntime(format, options));
  if (!format.takes_settings && !options.settings.empty()) {
    const std::string& name = options.settings.begin()->first;
    return BadInput("--{0} is for a Hugging Face folder or config.json{1}",
                    name,
                    name == "batch" || name == "seq"
                        ? "; bind an exported model's dimensions with --dim"
                        : "");
  }
  if (format.read_graph != nullptr) return llvm::Error::success();
  const std::string graphs = ListExtensions(&InputFormat::read_graph);
  if (ranks > 1 && !(RunsOnHost(format, options) &&
                     TraitsOf(format.host->id).has_tensor_arena())) {
    return BadInput(
        "only {0} files can be planned together, as ranks, and .tflite files "
        "for their host, in one tensor arena",
        graphs);
  }
  if (!options.groups.empty()) {
    return BadInput("--group is for .pt2 files, one for each rank");
  }
  if (format.takes_settings) return llvm::Error::success();
  if (!options.dims.empty()) {
    return BadInput("its sizes are fixed, so it has no dimensions to bind");
  }
  if (format.host != nullptr && format.host->lower != nullptr) {
    if ((!options.with_weights && options.input_rules.empty()) ||
        (options.runtime == Runtime::kMemplan && !options.in_place)) {
      return llvm::Error::success();
    }
    return BadInput(
        "{0} needs --runtime memplan, without --in-place{1}",
        options.with_weights ? "--weights-out" : "--input-policy",
        options.with_weights ? "; for the host, see `memplan apply`" : "");
  }
  if (options.with_weights) {
    return BadInput("memplan cannot run it, so it has no weights to write{0}",
                    format.host != nullptr ? "; see `memplan apply`" : "");
  }
  if (!options.input_rules.empty()) {
    return BadInput("--input-policy is for {0} models", graphs);
  }
  return llvm::Error::success();
}

PlanOptions WithDefaults(const InputFormat& format, PlanOptions options) {
  const bool ours = !RunsOnHost(format, options);
  // A host needs no header to run what `apply` makes of the model.
  options.as_given |= ours && options.for_header;
  if (ours && options.for_header && !options.target && !options.target_threads)
    options.target = fb::Target::kCustom;
  if (ours && options.target && TraitsOf(*options.target).is_firmware) {
    if (!options.alignment) options.alignment = kWidestElementBytes;
    if (!options.weights_in_rom) options.weights_in_rom = true;
  }
  if (!options.alignment) options.alignment = format.alignment;
  if (!options.weights_in_rom) options.weights_in_rom = format.weights_in_rom;
  if (!options.runtime) options.runtime = format.runtime;
  return options;
}

}  // namespace memplan
