// A whole .tflite file as a tree that can be edited and written anew. Unlike
// model.fbs it has every field, though it knows only how each is stored.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "llvm/Support/Error.h"

namespace memplan::tflite {

// How a field is stored.
enum class FieldKind : uint8_t {
  kAbsent,
  kNumber,
  kNumbers,
  // Bytes that are aligned to 16, and never merged with equal ones.
  kData,
  kText,
  kTable,
  kTables,
};

struct TreeTable;

struct TreeField {
  FieldKind kind = FieldKind::kAbsent;
  // Of a number, or of each of several, in bytes.
  uint8_t width = 1;
  // 0 if the field is absent.
  uint64_t number = 0;
  // Borrowed.
  std::string_view bytes;
  std::vector<TreeTable> tables;

  size_t count() const { return bytes.size() / width; }
  int32_t Word(size_t i) const;
};

struct TreeTable {
  std::vector<TreeField> fields;

  // A field past the last one is absent.
  const TreeField& operator[](size_t field) const;
  TreeField& Edit(size_t field);
};

inline TreeField NumberField(uint8_t width, uint64_t number) {
  return {.kind = FieldKind::kNumber, .width = width, .number = number};
}

// The format's numbers for the fields that a rewrite looks at.
struct ModelField {
  enum {
    kCodes = 1,
    kSubgraphs,
    kBuffers = 4,
    kOldMetadata,
    kMetadata,
    kSignatures
  };
};
struct SubgraphField {
  enum { kTensors, kInputs, kOutputs, kOperators };
};
struct TensorField {
  enum {
    kShape,
    kType,
    kBuffer,
    kName,
    kQuantization,
    kIsVariable,
    kSignature = 7
  };
};
struct QuantizationField {
  enum { kMin, kMax, kScales, kZeroPoints, kAxis = 6 };
};
struct OperatorField {
  enum { kCode, kInputs, kOutputs, kOptionsType, kOptions, kIntermediates = 8 };
};
struct CodeField {
  enum { kNarrowBuiltin, kVersion = 2, kBuiltin };
};
struct BufferField {
  enum { kData };
};
struct MetadataField {
  enum { kName, kBuffer };
};
struct SignatureField {
  enum { kInputs, kOutputs, kSubgraph = 4 };
};
struct SignaturePortField {
  enum { kTensor = 1 };
};

// Borrows from the file.
struct FileTree {
  TreeTable root;
  // What follows the FlatBuffer, such as the zip of a model's associated files.
  std::string_view trailer;
  size_t trailer_position = 0;
};

// Fails for a field that is damaged or that it cannot copy.
llvm::Expected<FileTree> ReadFileTree(std::span<const std::byte> file);

// Equal lists, texts and tables are stored once.
llvm::Expected<std::string> WriteFileTree(const FileTree& tree);

}  // namespace memplan::tflite
