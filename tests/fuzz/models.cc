// The readers of models and buffer lists, and the planner after them.

#include <zip.h>

#include <cstdlib>
#include <deque>
#include <filesystem>
#include <fstream>

#include "planner/driver/host_apply.h"
#include "planner/driver/host_input.h"
#include "planner/driver/list_input.h"
#include "planner/hosts/executorch/program_generated.h"
#include "planner/import/tflite/model_generated.h"
#include "schema/support/error.h"
#include "tests/fuzz/mutators/mutators.h"
#include "tests/fuzz/targets.h"

namespace memplan::fuzz {
namespace {

constexpr int64_t kMaxDataBytes = 1 << 16;
constexpr uint32_t kMaxReportedRanks = 256;

// Holds the files of one input.
class Folder {
 public:
  Folder() { std::filesystem::create_directories(path_); }
  Folder(const Folder&) = delete;
  Folder& operator=(const Folder&) = delete;
  ~Folder() { std::filesystem::remove_all(path_); }

  std::string Write(const char* name, std::string_view bytes) const {
    std::ofstream(path_ / name, std::ios::binary) << bytes;
    return path_ / name;
  }

 private:
  const std::filesystem::path path_ = std::filesystem::temp_directory_path() /
                                      Format("memplan-fuzz-{0}", getpid());
};

// The input's size chooses, since the input must stay a plain file.
PlanOptions OptionsFor(size_t size) {
  return {.as_given = size % 4 == 0,
          .algorithm = Algorithm::kGreedy,
          .threads = 1,
          .smallest = size % 4 == 1};
}

// The verifier must accept whatever the planner makes of a model.
void Judge(llvm::Expected<Planned> planned, bool may_be_invalid = false) {
  if (!Accepted(planned)) return;
  if (!planned->findings.empty() && !may_be_invalid) {
    llvm::errs() << "invalid plan: " << planned->findings[0] << '\n';
    std::abort();
  }
  if (planned->plan.rank_count() <= kMaxReportedRanks) ReportOn(planned->plan);
  if (planned->plan.root().weights()->data_bytes() <= kMaxDataBytes) {
    llvm::consumeError(planned->weights.Write(llvm::nulls()));
  }
}

void PlanPath(const std::string& path, const PlanOptions& options,
              size_t ranks = 1) {
  std::vector<InputFile> files;
  while (files.size() < ranks) {
    files.push_back(llvm::cantFail(InputFile::Open(path)));
  }
  // Bytes that are mutated enough pass for a buffer list or a host's model.
  llvm::Expected<const InputFormat*> format = FormatOf(files[0]);
  if (!Accepted(format) || (*format)->host != nullptr) return;
  Judge(PlanFiles(files, options), /*may_be_invalid=*/ranks > 1);
}

// A JSON object stands for several files. Each value is a file's text, a number
// of zero bytes, or its JSON.
std::string ContentsOf(const llvm::json::Value& value) {
  if (const auto text = value.getAsString()) return text->str();
  if (const auto size = value.getAsInteger()) {
    return std::string(std::clamp<int64_t>(*size, 0, kMaxDataBytes), '\0');
  }
  return Format("{0}", value);
}

const llvm::json::Object* ObjectIn(llvm::Expected<llvm::json::Value>& parsed) {
  return Accepted(parsed) ? parsed->getAsObject() : nullptr;
}

void WriteZip(const llvm::json::Object& entries, const std::string& path) {
  zip_t* const zip = zip_open(path.c_str(), ZIP_TRUNCATE, nullptr);
  std::deque<std::string> contents;
  for (const auto& [name, value] : entries) {
    const std::string& bytes = contents.emplace_back(ContentsOf(value));
    zip_source_t* const source =
        zip_source_buffer(zip, bytes.data(), bytes.size(), 0);
    const zip_int64_t index = zip_file_add(zip, name.str().c_str(), source, 0);
    if (index < 0) zip_source_free(source);
    if (index >= 0) zip_set_file_compression(zip, index, ZIP_CM_STORE, 0);
  }
  if (zip_close(zip) != 0) zip_discard(zip);
}

// FlatBuffers verifies a union without a type, and then crashes printing it.
bool UnionsHaveTypes(const et::Program& program) {
  const auto all = [](const auto* items, auto holds) {
    return items == nullptr || std::all_of(items->begin(), items->end(), holds);
  };
  const auto known = [](auto type) {
    using Type = decltype(type);
    return type != Type::NONE && type <= Type::MAX;
  };
  const auto valued = [&](const et::Value* v) {
    return known(v->content_type());
  };
  const auto acts = [&](const et::Instruction* i) {
    return known(i->action_type());
  };
  return all(program.methods(), [&](const et::Method* method) {
    return all(method->values(), valued) &&
           all(method->chains(), [&](const et::Chain* chain) {
             return all(chain->instructions(), acts);
           });
  });
}

void PlanForHost(const char* extension, std::span<const std::byte> file) {
  const InputFormat& format = *FormatByExtension(extension);
  llvm::Expected<Audit> audit = AuditHostFile(format, file, {});
  if (!Accepted(audit)) return;
  // FlatBuffers are padded to 4 or more.
  PlanOptions options = OptionsFor(file.size() / 16);
  options.in_place = file.size() / 64 % 2 == 0;
  llvm::Expected<Applied> applied = ApplyToHostFile(format, file, options);
  if (Accepted(applied)) ReportOn(applied->planned.plan);
  options.smallest = false;
  options.runtime = Runtime::kMemplan;
  Judge(PlanHostFile(format, file, options), !audit->findings.empty());
  if (format.host->lower == nullptr) return;
  options = OptionsFor(file.size() / 16);
  options.runtime = Runtime::kMemplan;
  options.input_rules = {{}};
  Judge(PlanHostFile(format, file, options));
}

}  // namespace

// A zip file, or its entries as JSON.
extern "C" int FuzzPt2(const uint8_t* data, size_t size) {
  const Folder folder;
  const std::string path = folder.Write("model.pt2", TextOf(data, size));
  llvm::Expected<llvm::json::Value> parsed =
      llvm::json::parse(TextOf(data, size));
  if (const auto* const entries = ObjectIn(parsed)) {
    if (entries->empty()) return 0;
    WriteZip(*entries, path);
  }
  const bool ranks = TextOf(data, size).find("c10d") != std::string_view::npos;
  if (std::filesystem::exists(path)) {
    PlanPath(path, OptionsFor(size), ranks ? 2 : 1);
  }
  return 0;
}

extern "C" int FuzzOnnx(const uint8_t* data, size_t size) {
  const Folder folder;
  folder.Write("data", std::string(256, '\1'));
  PlanPath(folder.Write("model.onnx", TextOf(data, size)), OptionsFor(size));
  return 0;
}

extern "C" int FuzzTflite(const uint8_t* data, size_t size) {
  PlanForHost(".tflite", BytesOf(data, size));
  return 0;
}

extern "C" int FuzzPte(const uint8_t* data, size_t size) {
  const std::span<const std::byte> file = BytesOf(data, size);
  PlanForHost(".pte", file);
  // It reads inside the delegates' blobs.
  llvm::Expected<fb::HostNeedT> need =
      FormatByExtension(".pte")->host->need({&file, 1}, fb::Target::kNone);
  if (Accepted(need) && need->bytes <= 0) std::abort();
  return 0;
}

// A folder's `config`, `index` and safetensors `header`, and the `settings`.
extern "C" int FuzzConfig(const uint8_t* data, size_t size) {
  const Folder folder;
  PlanOptions options = {.algorithm = Algorithm::kGreedy, .threads = 1};
  std::string config(TextOf(data, size));
  llvm::Expected<llvm::json::Value> parsed = llvm::json::parse(config);
  if (const auto* const parts = ObjectIn(parsed)) {
    if (const auto* const part = parts->get("config")) {
      config = ContentsOf(*part);
    }
    const auto* const index = parts->get("index");
    if (index != nullptr) {
      folder.Write("model.safetensors.index.json", ContentsOf(*index));
    }
    if (const auto* const part = parts->get("header")) {
      const std::string header = ContentsOf(*part);
      const uint64_t length = header.size();
      folder.Write(index != nullptr ? "part" : "model.safetensors",
                   std::string(reinterpret_cast<const char*>(&length), 8) +
                       header + std::string(kMaxDataBytes, '\0'));
    }
    if (const auto* const settings = parts->getObject("settings")) {
      for (const auto& [name, value] : *settings) {
        options.settings[name.str()] =
            value.getAsInteger() ? Format("{0}", value) : ContentsOf(value);
      }
    }
  }
  PlanPath(folder.Write("config.json", config), options);
  return 0;
}

extern "C" int FuzzList(const uint8_t* data, size_t size) {
  PlanOptions options = {.algorithm = Algorithm::kGreedy, .threads = 1};
  if (size % 4 == 1) options.pools = {{"sram", 256}, {"dram"}};
  if (size % 4 == 2) options.alignment = 64;
  llvm::Expected<PooledList> list =
      ReadPooledList(TextOf(data, size), options.pools.size() > 1);
  if (!Accepted(list)) return 0;
  const bool pinned = llvm::any_of(list->buffers, [](const Buffer& buffer) {
    return buffer.pinned_offset.has_value();
  });
  Judge(PlanBufferList(std::move(*list), options), pinned);
  return 0;
}

extern "C" size_t MutatePt2(uint8_t* data, size_t size, size_t max_size,
                            unsigned seed) {
  return MutateJson({data, size, max_size, seed});
}

extern "C" size_t MutateOnnx(uint8_t* data, size_t size, size_t max_size,
                             unsigned seed) {
  return MutateProtobuf({data, size, max_size, seed});
}

extern "C" size_t MutateTflite(uint8_t* data, size_t size, size_t max_size,
                               unsigned seed) {
  flatbuffers::Verifier verifier(data, size);
  return MutateFlatBuffer({data, size, max_size, seed},
                          "planner/import/tflite/model.fbs",
                          tflite::wire::VerifyModelBuffer(verifier));
}

extern "C" size_t MutatePte(uint8_t* data, size_t size, size_t max_size,
                            unsigned seed) {
  flatbuffers::Verifier verifier(data, size);
  return MutateFlatBuffer({data, size, max_size, seed},
                          "planner/hosts/executorch/program.fbs",
                          et::VerifyProgramBuffer(verifier) &&
                              UnionsHaveTypes(*et::GetProgram(data)));
}

extern "C" size_t MutateConfig(uint8_t* data, size_t size, size_t max_size,
                               unsigned seed) {
  return MutateJson({data, size, max_size, seed});
}

extern "C" size_t MutateList(uint8_t* data, size_t size, size_t max_size,
                             unsigned seed) {
  return MutateNumbers({data, size, max_size, seed});
}

}  // namespace memplan::fuzz
