#include <algorithm>
#include <cstring>
#include <optional>
#include <utility>

#include "flatbuffers/idl.h"
#include "flatbuffers/util.h"
#include "llvm/ADT/STLFunctionalExtras.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/DataExtractor.h"
#include "llvm/Support/LEB128.h"
#include "schema/support/error.h"
#include "tests/fuzz/mutators/mutators.h"

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t max_size);

namespace memplan::fuzz {
namespace {

using llvm::json::Value;
using Decoder = llvm::function_ref<std::optional<Value>(llvm::StringRef)>;
using Encoder = llvm::function_ref<std::optional<std::string>(const Value&)>;

size_t ChangeBytes(const Mutation& input) {
  return LLVMFuzzerMutate(input.data, input.size, input.max_size);
}

// Many times faster than a tree, and most of a FlatBuffer is numbers.
template <typename Word>
size_t ChangeWord(const Mutation& input, Random& random) {
  uint8_t* const place =
      input.data + random() % (input.size / sizeof(Word)) * sizeof(Word);
  Word word = 0;
  std::memcpy(&word, place, sizeof word);
  word = static_cast<Word>(ChangeNumber(word, random));
  std::memcpy(place, &word, sizeof word);
  return input.size;
}

size_t Replace(const Mutation& input, const std::string& bytes) {
  if (bytes.size() > input.max_size) return ChangeBytes(input);
  std::ranges::copy(bytes, input.data);
  return bytes.size();
}

size_t ChangeAsTree(const Mutation& input, Decoder decode, Encoder encode) {
  Random random(input.seed);
  if (random() % 16 == 0) return ChangeBytes(input);
  const std::optional<Value> tree = decode(input.text());
  for (int tries = 0; tree && tries < 4; ++tries) {
    Value changed = *tree;
    MutateTree(changed, random);
    if (const auto bytes = encode(changed)) return Replace(input, *bytes);
  }
  return ChangeBytes(input);
}

std::optional<Value> ParseTree(llvm::StringRef text) {
  llvm::Expected<Value> tree = llvm::json::parse(text);
  if (tree) return std::move(*tree);
  llvm::consumeError(tree.takeError());
  return std::nullopt;
}

std::optional<std::string> PrintTree(const Value& tree) {
  return Format("{0}", tree);
}

// Protobuf without a schema. A message is an object of lists, whose keys are a
// letter for the kind, the field's number and that of the enclosing field:
// varint, float, string, message, or bytes as 8-byte words or one by one.
std::optional<Value> DecodeMessage(llvm::StringRef bytes, uint64_t outer,
                                   int depth);

std::pair<char, Value> DecodeBytes(llvm::StringRef bytes, uint64_t number,
                                   int depth) {
  if (llvm::all_of(bytes, llvm::isPrint)) return {'s', bytes.str()};
  if (auto message = DecodeMessage(bytes, number, depth + 1)) {
    return {'m', std::move(*message)};
  }
  const uint32_t width = bytes.size() % 8 == 0 ? 8 : 1;
  const llvm::DataExtractor data(bytes, /*IsLittleEndian=*/true, 8);
  llvm::json::Array words;
  for (uint64_t at = 0; at < bytes.size();) {
    words.push_back(data.getSigned(&at, width));
  }
  return {width == 8 ? 'w' : 'b', std::move(words)};
}

std::optional<Value> DecodeMessage(llvm::StringRef bytes, uint64_t outer,
                                   int depth) {
  const llvm::DataExtractor data(bytes, /*IsLittleEndian=*/true, 8);
  llvm::DataExtractor::Cursor at(0);
  llvm::json::Object fields;
  bool valid = depth < 64;
  while (valid && at && !data.eof(at)) {
    const uint64_t tag = data.getULEB128(at);
    std::pair<char, Value> field = {'v', nullptr};
    if (tag % 8 == 0) {
      field.second = static_cast<int64_t>(data.getULEB128(at));
    } else if (tag % 8 == 5) {
      field = {'f', int64_t{data.getU32(at)}};
    } else if (tag % 8 == 2) {
      const uint64_t length = data.getULEB128(at);
      const llvm::StringRef rest = data.getData().substr(at.tell());
      data.skip(at, length);
      field = DecodeBytes(rest.take_front(length), tag / 8, depth);
    }
    valid = tag >= 8 && field.second != nullptr;
    const std::string key = Format("{0}{1}/{2}", field.first, tag / 8, outer);
    fields.try_emplace(key, llvm::json::Array())
        .first->second.getAsArray()
        ->push_back(std::move(field.second));
  }
  if (llvm::errorToBool(at.takeError()) || !valid) return std::nullopt;
  return Value(std::move(fields));
}

uint64_t BitsOf(const Value& value) {
  const auto number = value.getAsInteger();
  return number ? *number : 0;
}

std::string LowBytes(const Value& value, size_t count) {
  const uint64_t bits = BitsOf(value);
  return {reinterpret_cast<const char*>(&bits), count};
}

// Whatever a mutation has made of the tree.
std::string EncodeBytes(const Value& value, char kind) {
  std::string bytes;
  llvm::raw_string_ostream out(bytes);
  if (const auto text = value.getAsString()) out << *text;
  if (const auto* const words = value.getAsArray()) {
    for (const Value& word : *words) out << LowBytes(word, kind == 'w' ? 8 : 1);
  }
  if (value.getAsObject() == nullptr) return bytes;
  for (const auto& [name, items] : *value.getAsObject()) {
    const llvm::StringRef key = name;
    uint64_t number = 0;
    key.substr(1).split('/').first.getAsInteger(10, number);
    if (items.getAsArray() == nullptr) continue;
    for (const Value& item : *items.getAsArray()) {
      const int wire = key[0] == 'v' ? 0 : key[0] == 'f' ? 5 : 2;
      const std::string body =
          wire == 5 ? LowBytes(item, 4) : EncodeBytes(item, key[0]);
      llvm::encodeULEB128(number * 8 + wire, out);
      if (wire == 0) llvm::encodeULEB128(BitsOf(item), out);
      if (wire == 2) llvm::encodeULEB128(body.size(), out);
      if (wire != 0) out << body;
    }
  }
  return bytes;
}

// A parser that has failed cannot be used again.
std::unique_ptr<flatbuffers::Parser> ParserFor(const char* schema) {
  flatbuffers::IDLOptions options;
  options.strict_json = true;
  options.indent_step = -1;
  options.output_default_scalars_in_json = true;
  options.output_enum_identifiers = false;
  auto parser = std::make_unique<flatbuffers::Parser>(options);
  const std::string path = Format("{0}/{1}", MEMPLAN_SOURCE_DIR, schema);
  std::string text;
  if (!flatbuffers::LoadFile(path.c_str(), /*binary=*/false, &text) ||
      !parser->Parse(text.c_str())) {
    llvm::report_fatal_error(llvm::Twine("cannot read ") + path);
  }
  // A deprecated field is not verified, so it must seem absent when printed.
  for (const flatbuffers::StructDef* table : parser->structs_.vec) {
    for (flatbuffers::FieldDef* field : table->fields.vec) {
      if (field->deprecated) field->value.offset = UINT16_MAX - 1;
    }
  }
  return parser;
}

}  // namespace

size_t MutateJson(const Mutation& input) {
  return ChangeAsTree(input, ParseTree, PrintTree);
}

size_t MutateProtobuf(const Mutation& input) {
  return ChangeAsTree(
      input, [](llvm::StringRef bytes) { return DecodeMessage(bytes, 0, 0); },
      [](const Value& tree) { return std::optional(EncodeBytes(tree, 'm')); });
}

size_t MutateFlatBuffer(const Mutation& input, const char* schema,
                        bool verified) {
  if (Random random(~input.seed); verified && random() % 8 != 0) {
    return random() % 2 == 0 ? ChangeWord<int32_t>(input, random)
                             : ChangeWord<int64_t>(input, random);
  }
  static std::unique_ptr<flatbuffers::Parser> parser = ParserFor(schema);
  const auto decode = [&](llvm::StringRef bytes) -> std::optional<Value> {
    std::string text;
    if (!verified || !GenerateText(*parser, bytes.data(), &text)) return {};
    return ParseTree(text);
  };
  const auto encode = [&](const Value& tree) -> std::optional<std::string> {
    if (!parser->ParseJson(Format("{0}", tree).c_str())) {
      parser = ParserFor(schema);
      return {};
    }
    const uint8_t* const bytes = parser->builder_.GetBufferPointer();
    return std::string(bytes, bytes + parser->builder_.GetSize());
  };
  return ChangeAsTree(input, decode, encode);
}

size_t MutateNumbers(const Mutation& input) {
  if (input.text().starts_with('{')) return MutateJson(input);
  constexpr const char* kDigits = "0123456789";
  Random random(input.seed);
  std::string text(input.text());
  const size_t begin = text.find_first_of(kDigits, random() % (input.size + 1));
  if (begin == std::string::npos || random() % 2 == 0) {
    return ChangeBytes(input);
  }
  const size_t count = text.find_first_not_of(kDigits, begin) - begin;
  int64_t number = 0;
  llvm::StringRef(text).substr(begin, count).getAsInteger(10, number);
  text.replace(begin, count, std::to_string(ChangeNumber(number, random)));
  return Replace(input, text);
}

}  // namespace memplan::fuzz
