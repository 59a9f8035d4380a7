#include "profiler/npy/npy.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringSet.h"
#include "llvm/Support/Endian.h"
#include "schema/dtype.h"
#include "schema/limits.h"
#include "schema/support/error.h"

namespace memplan {
namespace {

// The part of a file before its data.
struct NpyHeader {
  DType dtype = DType::kF32;
  bool big_endian = false;
  bool fortran_order = false;
  // As written: the extents are not negative, but their product is unchecked.
  std::vector<int64_t> shape;
  // The rest of the file.
  std::string_view data;
};

using llvm::StringRef;

constexpr llvm::StringLiteral kMagic = "\x93NUMPY";

struct TypeCode {
  llvm::StringLiteral code;
  DType dtype;
};

// NumPy has no bf16; ml_dtypes saves it as two anonymous bytes.
constexpr TypeCode kTypeCodes[] = {
    {"b1", DType::kBool},        {"u1", DType::kU8},
    {"i1", DType::kI8},          {"u2", DType::kU16},
    {"i2", DType::kI16},         {"u4", DType::kU32},
    {"i4", DType::kI32},         {"u8", DType::kU64},
    {"i8", DType::kI64},         {"f2", DType::kF16},
    {"f4", DType::kF32},         {"f8", DType::kF64},
    {"V2", DType::kBF16},        {"c8", DType::kComplex64},
    {"c16", DType::kComplex128},
};

// Reads the Python literal
//   {'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }
class DictionaryParser {
 public:
  explicit DictionaryParser(StringRef text) : rest_(text) {}

  llvm::Expected<NpyHeader> Parse() && {
    if (!Take("{")) return Expected("'{'");
    llvm::StringSet<> keys;
    while (!Take("}")) {
      const std::optional<StringRef> key = TakeString();
      if (!key || !Take(":")) return Expected("a key");
      MEMPLAN_RETURN_IF_ERROR(ParseValue(*key));
      keys.insert(*key);
      if (!Take(",") && !Sees("}")) return Expected("',' or '}'");
    }
    if (keys.size() != 3) return Expected("descr, fortran_order and shape");
    return std::move(header_);
  }

 private:
  static llvm::Error Expected(StringRef what) {
    return BadInput("damaged .npy header: expected {0}; save the array again",
                    what);
  }

  bool Sees(StringRef token) const {
    return rest_.ltrim().take_front(token.size()) == token;
  }

  bool Take(StringRef token) {
    rest_ = rest_.ltrim();
    return rest_.consume_front(token);
  }

  std::optional<StringRef> TakeString() {
    for (const StringRef quote : {"'", "\""}) {
      if (!Take(quote)) continue;
      const auto [text, after] = rest_.split(quote);
      rest_ = after;
      if (llvm::all_of(text, llvm::isPrint)) return text;
    }
    return std::nullopt;
  }

  llvm::Error ParseValue(StringRef key) {
    if (key == "descr") return ParseType();
    if (key == "shape") return ParseShape();
    if (key != "fortran_order") return Expected("no key '" + key.str() + "'");
    header_.fortran_order = Take("True");
    if (!header_.fortran_order && !Take("False")) {
      return Expected("True or False");
    }
    return llvm::Error::success();
  }

  llvm::Error ParseType() {
    if (Sees("[")) {
      return BadInput(
          "the array is structured; save one of its fields as a plain array");
    }
    const std::optional<StringRef> descr = TakeString();
    if (!descr) return Expected("a type");
    header_.big_endian = descr->take_front() == ">";
    const StringRef code = descr->ltrim("<>|=");
    for (const TypeCode& known : kTypeCodes) {
      if (known.code != code) continue;
      header_.dtype = known.dtype;
      return llvm::Error::success();
    }
    if (code.take_front() == "O") {
      return BadInput(
          "the array holds pickled Python objects, which are never loaded; "
          "save a numeric array");
    }
    return BadInput(
        "NumPy type '{0}' is no tensor type; convert it with astype()", *descr);
  }

  llvm::Error ParseShape() {
    if (!Take("(")) return Expected("a shape");
    header_.shape.clear();
    while (!Take(")")) {
      const StringRef digits = rest_.take_while(llvm::isDigit);
      if (digits.empty()) return Expected("an extent of 0 or more");
      if (rest_.consumeInteger(10, header_.shape.emplace_back())) {
        return BadInput("the extent {0} overflows; the header is damaged",
                        digits.take_front(40));
      }
      Take("L");  // Python 2's long.
      if (!Take(",") && !Sees(")")) return Expected("',' or ')'");
    }
    if (header_.shape.size() > kMaxRank) {
      return BadInput("the array has {0} axes; the limit is {1}",
                      header_.shape.size(), kMaxRank);
    }
    return llvm::Error::success();
  }

  StringRef rest_;
  NpyHeader header_;
};

llvm::Error NotNpy(std::string_view file) {
  if (file.starts_with("PK")) {
    return BadInput(
        "this is a zip archive, such as .npz or .pt; save one array with "
        "numpy.save");
  }
  if (file.starts_with('\x80')) {
    return BadInput(
        "this is a pickle, which is never loaded; save the array with "
        "numpy.save");
  }
  return BadInput("{0}; save the array with numpy.save",
                  file.empty() ? "the file is empty" : "not a .npy file");
}

llvm::Expected<NpyHeader> ReadNpyHeader(std::string_view file) {
  StringRef rest = file;
  if (!rest.consume_front(kMagic)) return NotNpy(file);
  const auto cut_off = [] {
    return BadInput("the file is cut off in its header; save the array again");
  };
  // The version and the longer form of the length.
  if (rest.size() < 6) return cut_off();
  const int major = rest.bytes_begin()[0];
  const int minor = rest.bytes_begin()[1];
  if (major < 1 || major > 3 || minor != 0) {
    return BadInput(".npy format {0}.{1} is unknown; save as 1.0, 2.0 or 3.0",
                    major, minor);
  }
  const size_t length = major == 1
                            ? llvm::support::endian::read16le(rest.data() + 2)
                            : llvm::support::endian::read32le(rest.data() + 2);
  rest = rest.drop_front(major == 1 ? 4 : 6);
  if (rest.size() < length) return cut_off();
  MEMPLAN_ASSIGN_OR_RETURN(NpyHeader header,
                           DictionaryParser(rest.take_front(length)).Parse());
  header.data = rest.drop_front(length);
  return header;
}

// Format 1.0, little-endian and in C order, byte for byte as NumPy writes it.
llvm::Expected<std::string> FormatNpyHeader(DType dtype,
                                            std::span<const int64_t> shape) {
  const TypeCode* type = llvm::find_if(
      kTypeCodes, [&](const TypeCode& known) { return known.dtype == dtype; });
  if (type == std::end(kTypeCodes)) {
    return BadInput("NumPy has no {0}; have the model return another type",
                    DTypeName(dtype));
  }
  std::string text =
      "{" +
      Format("'descr': '{0}{1}', 'fortran_order': False, 'shape': ({2}{3}), ",
             ElementBytes(dtype) == 1 ? '|' : '<', type->code,
             llvm::make_range(shape.data(), shape.data() + shape.size()),
             shape.size() == 1 ? "," : "") +
      "}";
  // NumPy leaves room for the first extent to grow, and aligns the data.
  constexpr size_t kGrowthDigits = 21;
  constexpr size_t kDataAlignment = 64;
  if (!shape.empty()) {
    text.append(kGrowthDigits - std::to_string(shape[0]).size(), ' ');
  }
  char version_and_length[4] = {1, 0};
  const size_t unpadded =
      kMagic.size() + sizeof(version_and_length) + text.size() + 1;
  text.append(kDataAlignment - unpadded % kDataAlignment, ' ');
  text += '\n';
  llvm::support::endian::write16le(version_and_length + 2, text.size());
  return kMagic.str().append(version_and_length, sizeof(version_and_length)) +
         text;
}

static_assert(std::endian::native == std::endian::little);

// Of a non-empty array, whose size bounds them.
std::vector<int64_t> StridesInFile(const NpyHeader& header) {
  const size_t rank = header.shape.size();
  std::vector<int64_t> strides(rank);
  int64_t stride = 1;
  for (size_t i = 0; i < rank; ++i) {
    const size_t axis = header.fortran_order ? i : rank - 1 - i;
    strides[axis] = stride;
    stride *= header.shape[axis];
  }
  return strides;
}

void SwapByteOrder(Array& array) {
  const bool complex =
      array.dtype == DType::kComplex64 || array.dtype == DType::kComplex128;
  const int64_t width = ElementBytes(array.dtype) / (complex ? 2 : 1);
  for (auto at = array.bytes.begin(); at != array.bytes.end(); at += width) {
    std::reverse(at, at + width);
  }
}

}  // namespace

llvm::Expected<Array> ReadNpy(std::string_view file) {
  MEMPLAN_ASSIGN_OR_RETURN(const NpyHeader header, ReadNpyHeader(file));
  const std::string what =
      Format("{0} {1}", DTypeName(header.dtype), FormatShape(header.shape));
  const int64_t width = ElementBytes(header.dtype);
  const std::optional<int64_t> count = CheckedElementCount(header.shape);
  if (!count || *count > kMaxBytes / width) {
    return BadInput("the size of {0} overflows; the header is damaged", what);
  }
  const size_t size_bytes = *count * width;
  if (header.data.size() != size_bytes) {
    return BadInput("{0} takes {1} bytes but the file holds {2}: {3}", what,
                    size_bytes, header.data.size(),
                    header.data.size() < size_bytes
                        ? "it is cut off; save the array again"
                        : "save one array to a file");
  }
  if (size_bytes == 0) return Array{header.dtype, header.shape, {}};

  const std::vector<int64_t> strides = StridesInFile(header);
  Array array =
      PackArray({header.dtype, header.shape, strides},
                reinterpret_cast<const std::byte*>(header.data.data()));
  if (header.big_endian) SwapByteOrder(array);
  if (array.dtype == DType::kBool) {
    // NumPy takes any other byte for true; kernels expect 1.
    for (std::byte& byte : array.bytes) byte = std::min(byte, std::byte{1});
  }
  return array;
}

llvm::Error WriteNpy(const Array& array, llvm::raw_ostream& out) {
  if (array.dtype == DType::kBF16) return WriteNpy(WidenBF16(array), out);
  MEMPLAN_ASSIGN_OR_RETURN(const std::string header,
                           FormatNpyHeader(array.dtype, array.shape));
  out << header << array.text();
  return llvm::Error::success();
}

}  // namespace memplan
