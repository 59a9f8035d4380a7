#include "planner/driver/host_formats.h"

#include <vector>

#include "planner/emit/pte/writer.h"
#include "planner/emit/tflite/writer.h"
#include "planner/import/pte/reader.h"
#include "planner/import/tflite/reader.h"

namespace memplan {

const HostFormat* HostFormatOf(InputFile::Kind kind) {
  static const std::vector<HostFormat> formats = {
      {InputFile::Kind::kTflite, fb::Host::kTfliteMicro, ReadTflite,
       WriteTflite, /*weights_in_rom=*/true},
      {InputFile::Kind::kPte, fb::Host::kExecuTorch, ReadPte, WritePte,
       /*weights_in_rom=*/false, /*aliases_by_offset=*/true},
  };
  for (const HostFormat& format : formats) {
    if (format.kind == kind) return &format;
  }
  return nullptr;
}

}  // namespace memplan
