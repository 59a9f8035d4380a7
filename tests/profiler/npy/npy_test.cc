#include "profiler/npy/npy.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <span>
#include <string>

namespace memplan {
namespace {

using namespace std::string_literals;
using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

template <typename T>
Array MakeArray(DType dtype, std::vector<int64_t> shape,
                const std::vector<T>& values) {
  const auto bytes = std::as_bytes(std::span(values));
  return {dtype, std::move(shape), {bytes.begin(), bytes.end()}};
}

std::string Frame(const std::string& header, char major = 1) {
  std::string length(major == 1 ? 2 : 4, '\0');
  length[0] = static_cast<char>(header.size());
  return "\x93NUMPY"s + major + '\0' + length + header;
}

std::string Header(const std::string& descr, const std::string& shape,
                   const std::string& fortran = "False") {
  return "{'descr': '" + descr + "', 'fortran_order': " + fortran +
         ", 'shape': " + shape + ", }";
}

Array Read(std::string_view file) {
  llvm::Expected<Array> array = ReadNpy(file);
  if (array) return *array;
  ADD_FAILURE() << llvm::toString(array.takeError());
  return {};
}

std::string Refusal(std::string_view file) {
  return llvm::toString(ReadNpy(file).takeError());
}

std::string Write(const Array& array) {
  std::string file;
  llvm::raw_string_ostream out(file);
  EXPECT_EQ(llvm::toString(WriteNpy(array, out)), "");
  return file;
}

TEST(ReadNpyTest, ReadsEveryFormatVersion) {
  for (const char major : {'\1', '\2', '\3'}) {
    EXPECT_EQ(Read(Frame(Header("<i2", "(2,)"), major) + "\1\0\2\0"s),
              MakeArray<int16_t>(DType::kI16, {2}, {1, 2}));
  }
}

TEST(ReadNpyTest, ReadsHeadersOfOtherWriters) {
  EXPECT_EQ(Read(Frame(R"({"shape":(1L,2L),"fortran_order":False,)"
                       R"("descr":"u1"})") +
                 "\1\2"),
            MakeArray<uint8_t>(DType::kU8, {1, 2}, {1, 2}));
}

TEST(ReadNpyTest, ReordersFortranArrays) {
  EXPECT_EQ(Read(Frame(Header("|u1", "(2, 3, 2)", "True")) +
                 "\0\1\2\3\4\5\6\7\10\11\12\13"s),
            MakeArray<uint8_t>(DType::kU8, {2, 3, 2},
                               {0, 6, 2, 8, 4, 10, 1, 7, 3, 9, 5, 11}));
}

TEST(ReadNpyTest, SwapsBigEndianNumbersAndEachHalfOfAComplexOne) {
  EXPECT_EQ(Read(Frame(Header(">i4", "()")) + "\0\0\1\2"s),
            MakeArray<int32_t>(DType::kI32, {}, {258}));
  EXPECT_EQ(Read(Frame(Header(">c8", "()")) + "\x3f\x80\0\0\x40\0\0\0"s),
            MakeArray<float>(DType::kComplex64, {}, {1, 2}));
}

TEST(ReadNpyTest, TwoAnonymousBytesAreBF16) {
  for (const char* descr : {"<V2", "|V2"}) {
    EXPECT_EQ(Read(Frame(Header(descr, "(1,)")) + "\x80\x3f"),
              MakeArray<uint16_t>(DType::kBF16, {1}, {0x3f80}));
  }
}

TEST(ReadNpyTest, TrueIsAlwaysOne) {
  EXPECT_EQ(Read(Frame(Header("|b1", "(3,)")) + "\0\1\xff"s),
            MakeArray<uint8_t>(DType::kBool, {3}, {0, 1, 1}));
}

TEST(ReadNpyTest, NamesWhatItRefuses) {
  const std::pair<std::string, const char*> cases[] = {
      {"", "empty"},
      {"1,2,3\n", "not a .npy"},
      {"PK\3\4", ".npz"},
      {"\x80\4\x95", "pickle"},
      {Frame(Header("|O", "(1,)")), "pickled"},
      {Frame("{'descr': [('x', '<f4')], }"), "structured"},
      {Frame(Header("<U3", "(1,)")), "'<U3'"},
      {Frame(Header("<f4", "()"), 4), "format 4.0"},
      {Frame(Header("<f4", "(-1,)")), "0 or more"},
      {Frame(Header("<f4", "(2 3)")), "damaged"},
      {Frame(Header("<f4", "()", "1")), "True or False"},
      {Frame("{'descr': '<f4', 'shape': ()}"), "fortran_order"},
      {Frame(Header("<f4", "(99999999999999999999,)")), "overflows"},
      {Frame(Header("<f4", "(4294967296, 4294967296)")), "overflows"},
      {Frame(Header("<c16", "(1152921504606846976,)")), "overflows"},
      {Frame(Header("|u1", "(1,1,1,1,1,1,1,1,1,1,1,1,1)")), "13 axes"},
      {Frame(Header("|u1", "(1,)")) + "ab", "one array"},
  };
  for (const auto& [file, cause] : cases) {
    EXPECT_THAT(Refusal(file), HasSubstr(cause));
  }
}

TEST(ReadNpyTest, NoticesACutAnywhere) {
  const std::string file = Write(MakeArray<float>(DType::kF32, {2}, {1, 2}));
  for (size_t size = 6; size < file.size(); ++size) {
    EXPECT_THAT(Refusal(file.substr(0, size)), HasSubstr("cut off")) << size;
  }
}

TEST(WriteNpyTest, WritesTheBytesThatNumPyDoes) {
  EXPECT_EQ(Write(MakeArray<uint8_t>(DType::kU8, {2}, {1, 2})),
            "\x93NUMPY\1\0v\0"s + Header("|u1", "(2,)") + std::string(60, ' ') +
                "\n\1\2");
}

TEST(WriteNpyTest, ScalarsAndEmptyArraysComeBack) {
  for (const Array& array : {MakeArray<double>(DType::kF64, {}, {0.5}),
                             MakeArray<int64_t>(DType::kI64, {3, 0, 2}, {})}) {
    EXPECT_EQ(Read(Write(array)), array);
  }
}

TEST(WriteNpyTest, WidensBF16) {
  EXPECT_EQ(Read(Write(MakeArray<uint16_t>(DType::kBF16, {1}, {0xbfc0}))),
            MakeArray<float>(DType::kF32, {1}, {-1.5F}));
}

TEST(WriteNpyTest, WritesNothingOfATypeThatNumPyLacks) {
  std::string file;
  llvm::raw_string_ostream out(file);
  const Array array = MakeArray<uint8_t>(DType::kF8E5M2, {1}, {1});
  EXPECT_THAT(llvm::toString(WriteNpy(array, out)),
              AllOf(HasSubstr("NumPy"), HasSubstr("float8_e5m2")));
  EXPECT_EQ(file, "");
}

TEST(PackArrayTest, FollowsZeroAndNegativeStrides) {
  const int16_t memory[] = {1, 2, 3, 4, 5};
  const int64_t shape[] = {2, 2, 2};
  const int64_t strides[] = {0, -3, 1};
  EXPECT_EQ(
      PackArray({DType::kI16, shape, strides, /*offset=*/99},
                reinterpret_cast<const std::byte*>(&memory[3])),
      MakeArray<int16_t>(DType::kI16, {2, 2, 2}, {4, 5, 1, 2, 4, 5, 1, 2}));
}

TEST(UnpackArrayTest, LeavesTheHolesOfAViewAlone) {
  int16_t memory[] = {9, 9, 9, 9, 9};
  const int64_t shape[] = {2, 2};
  const int64_t strides[] = {1, 3};
  UnpackArray(MakeArray<int16_t>(DType::kI16, {2, 2}, {1, 2, 3, 4}),
              {DType::kI16, shape, strides},
              reinterpret_cast<std::byte*>(memory));
  EXPECT_THAT(memory, ElementsAre(1, 3, 9, 2, 4));
}

TEST(RoundToBF16Test, TiesGoToEvenAndNanStaysNan) {
  EXPECT_EQ(RoundToBF16(MakeArray<uint32_t>(
                DType::kF32, {5},
                {0x3f808000, 0x3f818000, 0x3f808001, 0x7f7fffff, 0x7f800001})),
            MakeArray<uint16_t>(DType::kBF16, {5},
                                {0x3f80, 0x3f82, 0x3f81, 0x7f80, 0x7fc0}));
}

}  // namespace
}  // namespace memplan
