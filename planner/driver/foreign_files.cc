#include "planner/driver/foreign_files.h"

#include <string_view>

#include "llvm/ADT/STLExtras.h"

namespace memplan {
namespace {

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

}  // namespace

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

}  // namespace memplan
