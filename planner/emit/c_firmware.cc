#include "planner/emit/c_firmware.h"

#include <algorithm>
#include <set>
#include <string>

#include "llvm/Support/Format.h"
#include "llvm/Support/Path.h"
#include "planner/emit/c_header.h"
#include "runtime/session/firmware.h"
#include "runtime/session/names.h"
#include "schema/support/error.h"

namespace memplan {
namespace {

// In these texts, @ stands for the prefix in small letters and $ in capitals.

constexpr const char* kDeclarations = R"(
#ifdef __cplusplus
extern "C" {
#endif

/* Call one of these first, and again to reset the model's state. The second
 * takes a kernel for each opaque operator, and has no room for others. `error`
 * may be null. */
memplan_code @_init(memplan_error* error);
memplan_code @_init_with(
    const memplan_kernel* kernels, uint32_t count, memplan_error* error);

/* Then, if inputs are external, say where all $_EXTERNAL_COUNT lie. Call it
 * again to move one. */
memplan_code @_bind(const memplan_region* externals, memplan_error* error);

/* Where a tensor lies, with its type and shape; not `present` if there is no
 * such tensor. Write every input before each run, and read the outputs before
 * writing the next inputs, since they share the arena. */
memplan_tensor @_input(uint32_t index);
memplan_tensor @_output(uint32_t index);

memplan_code @_run(memplan_error* error);

/* For the rest of the C API, such as other entry points. */
memplan_instance* @_instance(void);

#ifdef __cplusplus
}
#endif

#endif
)";

constexpr const char* kDefinitions = R"(
static memplan_instance* instance;

memplan_code @_init_with(
    const memplan_kernel* kernels, uint32_t count, memplan_error* error) {
  return memplan_start_firmware(&firmware, kernels, count, &instance, error);
}

memplan_code @_init(memplan_error* error) {
  return @_init_with(NULL, 0, error);
}

memplan_code @_bind(const memplan_region* externals, memplan_error* error) {
  memplan_memory memory = firmware.memory;
  memory.externals = externals;
  return memplan_bind(instance, &memory, error);
}

memplan_tensor @_input(uint32_t index) {
  memplan_tensor tensor = {.size = sizeof tensor};
  memplan_get_input(instance, 0, index, &tensor, NULL);
  return tensor;
}

memplan_tensor @_output(uint32_t index) {
  memplan_tensor tensor = {.size = sizeof tensor};
  memplan_get_output(instance, 0, index, &tensor, NULL);
  return tensor;
}

memplan_code @_run(memplan_error* error) {
  return memplan_run(instance, 0, error);
}

memplan_instance* @_instance(void) { return instance; }
)";

class FirmwareText {
 public:
  FirmwareText(llvm::StringRef path, llvm::raw_ostream& out)
      : prefix_(MacroPrefix(path)), out_(out) {
    out << kFirmwareStamp << MEMPLAN_VERSION ". */\n";
  }

  void Put(llvm::StringRef text) {
    for (const char c : text) {
      if (c == '@' || c == '$') {
        out_ << (c == '@' ? llvm::StringRef(prefix_).lower() : prefix_);
      } else {
        out_ << c;
      }
    }
  }

  // C has no empty arrays, here or below.
  void PutBytes(const char* name, std::string_view bytes) {
    constexpr size_t kPerLine = 32;
    Put(Format("\nstatic _Alignas(16) const unsigned char @_{0}[] = ", name));
    out_ << (bytes.empty() ? "{0" : "{");
    for (size_t i = 0; i < bytes.size(); ++i) {
      if (i % kPerLine == 0) out_ << '\n';
      out_ << unsigned{static_cast<uint8_t>(bytes[i])} << ',';
    }
    out_ << "};\n";
  }

  // Gives its memplan_region.
  std::string PutMemory(const std::string& name, int64_t bytes,
                        int64_t alignment) {
    if (bytes == 0) return "{NULL, 0}";
    Put(Format("static _Alignas({0}) unsigned char @_{1}[{2}];\n", alignment,
               name, bytes));
    return "{@_" + name + ", sizeof @_" + name + "}";
  }

  void PutSteps(std::span<const reference::Choice> steps) {
    std::set<std::string> names;
    const auto address = [&](const reference::Routine* routine) -> std::string {
      if (routine == nullptr) return "NULL";
      return "&" +
             *names.insert(Format("memplan_routine_{0}", routine->name)).first;
    };
    std::string rows = steps.empty() ? "  {NULL, NULL},\n" : "";
    for (const auto& [kernel, activation] : steps) {
      rows += "  {" + address(kernel) + ", " + address(activation) + "},\n";
    }
    for (const std::string& name : names) {
      out_ << "extern const memplan_routine " << name << ";\n";
    }
    Put("\nstatic const memplan_linked_step @_steps[] = {\n" + rows + "};\n");
  }

  void PutScales(const char* side,
                 std::span<const std::optional<PortScale>> ports) {
    for (size_t i = 0; i < ports.size(); ++i) {
      const std::optional<PortScale>& port = ports[i];
      if (!port) continue;
      // Nine digits give back every float.
      Put(Format("#define $_{0}_{1}_SCALE ", side, i));
      out_ << llvm::format("%.8ef\n", static_cast<double>(port->scale));
      Put(Format("#define $_{0}_{1}_ZERO_POINT ({2})\n", side, i,
                 port->zero_point));
    }
  }

 private:
  std::string prefix_;
  llvm::raw_ostream& out_;
};

}  // namespace

llvm::Error CheckFirmwarePath(llvm::StringRef path) {
  const std::string_view name = llvm::sys::path::filename(path);
  if (!name.ends_with(".c"))
    return BadInput("--firmware names a C source, such as model.c");
  // An #include has no escapes, and two question marks may begin a trigraph.
  if (std::ranges::any_of(name, [](unsigned char c) {
        return c < ' ' || c == '"' || c == '\\' || c == '?';
      })) {
    return BadInput(
        "--firmware: C cannot include a file whose name has a quotation mark, "
        "backslash, question mark or control character; choose another name");
  }
  if (MacroPrefix(path) == "MEMPLAN") {
    return BadInput(
        "--firmware: the model's functions would have the names of memplan's "
        "own; choose another name");
  }
  return llvm::Error::success();
}

void WriteFirmwareHeader(const Plan& plan, const PortScales& scales,
                         llvm::StringRef path, llvm::raw_ostream& out) {
  const Program program = plan.ProgramOfRank(0);
  const Firmware firmware = FirmwareOf(plan, 0);
  const fb::EntryPoint& entry = *program.table->entry_points()->Get(0);
  int64_t arena_bytes = 0;
  for (const fb::Pool* pool : *program.table->pools())
    arena_bytes += pool->size();
  FirmwareText text(path, out);
  text.Put(
      "#ifndef $_FIRMWARE_H\n#define $_FIRMWARE_H\n\n"
      "#include <memplan/runtime.h>\n\n");
  const std::pair<const char*, int64_t> macros[] = {
      {"FLASH_BYTES", firmware.flash_bytes},
      {"RAM_BYTES",
       arena_bytes + program.table->state_bytes() + firmware.runtime_bytes},
      {"ARENA_BYTES", arena_bytes},
      {"STATE_BYTES", program.table->state_bytes()},
      {"INPUT_COUNT", entry.inputs()->size()},
      {"OUTPUT_COUNT", entry.outputs()->size()},
      {"EXTERNAL_COUNT", std::ranges::count(program.buffers, Space::kCaller,
                                            &fb::Buffer::space)}};
  for (const auto& [name, value] : macros) {
    text.Put(Format("#define $_{0} {1}\n", name, value));
  }
  text.PutScales("INPUT", scales.inputs);
  text.PutScales("OUTPUT", scales.outputs);
  text.Put(kDeclarations);
}

llvm::Error WriteFirmwareSource(const Plan& plan, const WeightsFile& weights,
                                llvm::StringRef path, llvm::raw_ostream& out) {
  const Program program = plan.ProgramOfRank(0);
  const Firmware firmware = FirmwareOf(plan, 0);
  // The firmware will not check it.
  Plan stripped;
  MEMPLAN_RETURN_IF_ERROR(
      ToError(Plan::Load(std::as_bytes(std::span(firmware.plan)), stripped)));
  std::string data;
  MEMPLAN_RETURN_IF_ERROR(
      weights.ReadAll([&](std::string_view bytes) { data += bytes; }));

  FirmwareText text(path, out);
  out << "#include \"" << llvm::sys::path::stem(path)
      << ".h\"\n\n#include <memplan/firmware.h>\n\n";
  text.PutSteps(firmware.steps);
  text.PutBytes("plan", firmware.plan);
  text.PutBytes("weights", data);
  out << '\n';
  const auto& pools = *program.table->pools();
  std::string arenas = pools.size() == 0 ? "{NULL, 0}" : "";
  for (uint32_t i = 0; i < pools.size(); ++i) {
    arenas += text.PutMemory(Format("arena_{0}", i), pools[i]->size(),
                             plan.base_alignment()) +
              ", ";
  }
  const std::string state = text.PutMemory(
      "state", program.table->state_bytes(), plan.base_alignment());
  text.Put(Format(
      "static _Alignas(8) unsigned char @_storage[{0} * sizeof(void*)];\n",
      firmware.instance_bytes / 4));
  text.Put("static const memplan_region @_arenas[] = {" + arenas + "};\n");
  text.Put(
      "\nstatic const memplan_firmware firmware = {\n"
      "  @_plan, @_steps, {@_storage, sizeof @_storage},\n"
      "  {.size = sizeof(memplan_memory), .arenas = @_arenas,\n" +
      Format(
          "   .arena_count = {0}, .weights = @_weights, .weight_bytes = {1},\n"
          "   .state = {2}, .external_count = $_EXTERNAL_COUNT",
          pools.size(), data.size(), state) +
      "}};\n");
  text.Put(kDefinitions);
  return llvm::Error::success();
}

}  // namespace memplan
