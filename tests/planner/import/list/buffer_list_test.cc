#include "planner/import/list/buffer_list.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <random>
#include <string>

namespace memplan {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

llvm::Expected<std::vector<Buffer>> ReadBufferList(std::string_view text) {
  llvm::Expected<PooledList> list = ReadPooledList(text, /*with_uses=*/false);
  if (!list) return list.takeError();
  return std::move(list->buffers);
}

std::vector<Buffer> Read(std::string_view text) {
  llvm::Expected<std::vector<Buffer>> buffers = ReadBufferList(text);
  if (buffers) return *buffers;
  ADD_FAILURE() << llvm::toString(buffers.takeError());
  return {};
}

std::string Refusal(std::string_view text) {
  return llvm::toString(ReadBufferList(text).takeError());
}

template <typename... Words>
auto Says(Words... words) {
  return AllOf(HasSubstr(words)...);
}

std::string Write(const std::vector<Buffer>& buffers,
                  const std::vector<int64_t>& offsets) {
  std::string text;
  llvm::raw_string_ostream out(text);
  WriteBufferList(buffers, offsets, out);
  return text;
}

std::string WithSize(const std::string& cell) {
  return "id,lower,upper,size\na,0,1,\"" + cell + "\"\n";
}

std::string WithGaps(const std::string& cell) {
  return "id,lower,upper,size,gaps\na,1,10,64," + cell + "\n";
}

std::vector<Buffer> TwoBuffers() {
  return {{.name = "a", .live = {0, 2}, .size_bytes = 64},
          {.name = "b", .live = {1, 3}, .size_bytes = 32}};
}

TEST(ReadBufferListTest, SavedFormsReadLikeTheCleanOne) {
  for (const char* text : {
           "id,lower,upper,size\na,0,2,64\nb,1,3,32\n",
           "id,lower,upper,size\na,0,2,64\nb,1,3,32",
           "\ufeff\"id\",lower,upper,size\r\na,0,2,64\r\nb,1,3,32\r\n",
           "id,lower,upper,size\ra,0,2,64\rb,1,3,32\r",
           "id;lower;upper;size\na;0;2;64,0\nb;1;3;32,00\n",
           "id\tnote\tlower\tupper\tsize\na\t\t0\t2\t64\nb\t\t1\t3\t32\n",
           "id | lower | upper | size\na | 0 | 2 | 64\nb | 1 | 3 | 32\n",
           "sep=;\nid;lower;upper;size\na;0;2;64\nb;1;3;32\n",
           "sep=:\nid:lower:upper:size\na:0:2:64\nb:1:3:32\n",
           " Buffer ID ,LOWER,\" Upper \",Size (bytes)\na,0,2,64\nb,1,3,32\n",
           "The \"big one\nid, size\n\nid;lower;upper;size\na;0;2;64\nb;1;3;32",
           "id,lower,upper,size\n\na,0,2,64\n,,,\n  \nb,1,3,32\n,,,\n\n",
           "id,lower,upper,size,,\na,0,2,64,,see b\nb,1,3,32,,,,\n",
           ",size,note,upper,lower,id\n0,64,\"x,\ny\",2,0,a\n1,32,,3,1,b\n",
           "id,lower,upper,size\n\"a\",\"0\",\" 2\",64.0\nb,1,3,32\u00a0\n",
           "id,lower,upper,size,offset,gaps\na,0,2,64\nb,1,3,32,,\n",
           "id,lower,upper,size\na,0,2,64\nid,lower,upper,size\nb,1,3,32\n",
           "buffer,begin,upper,size\na,0,2,64\nb,1,3,32\n",
           "buffer_id,start,end,size\na,0,1,64\nb,1,2,32\n",
       }) {
    SCOPED_TRACE(text);
    EXPECT_EQ(Read(text), TwoBuffers());
  }
}

TEST(ReadBufferListTest, ReadsUtf16InEitherByteOrder) {
  std::string little = "\xff\xfe";
  std::string big = "\xfe\xff";
  for (const char letter :
       std::string("id\tlower\tupper\tsize\r\na\t0\t2\t64\r\nb\t1\t3\t32")) {
    little += {letter, '\0'};
    big += {'\0', letter};
  }
  EXPECT_EQ(Read(little), TwoBuffers());
  EXPECT_EQ(Read(big), TwoBuffers());
  EXPECT_THAT(Refusal(little + "x"), Says("UTF-16", "damaged"));
}

TEST(ReadBufferListTest, EmptyThingsAreLegal) {
  EXPECT_THAT(Read("id,lower,upper,size"), IsEmpty());
  EXPECT_THAT(Read("id,lower,upper,size\na,2,2,8\nb,0,1,0\n"),
              ElementsAre(Buffer{"a", {2, 2}, 8}, Buffer{"b", {0, 1}, 0}));
}

TEST(ReadBufferListTest, ReadsOptionalColumns) {
  EXPECT_THAT(
      Read("id,lower,upper,size,alignment,offset,hint,gaps\n"
           "a,0,9,64,3,6,12,5-7@16:32 1-3\n"
           "b,-2,1,8,,,-1,\n"),
      ElementsAre(Buffer{.name = "a",
                         .live = {0, 9},
                         .size_bytes = 64,
                         .alignment = 3,
                         .pinned_offset = 6,
                         .hint = 12,
                         .gaps = {{{1, 3}, 0, 0}, {{5, 7}, 16, 32}}},
                  Buffer{.name = "b", .live = {-2, 1}, .size_bytes = 8}));
}

TEST(ReadBufferListTest, EndMakesGapsInclusiveButNotTheirBytes) {
  EXPECT_THAT(Read("id,start,end,size,gaps\na,0,9,64,2-2@0:8\n").at(0).gaps,
              ElementsAre(Piece{{2, 3}, 0, 8}));
}

TEST(ReadBufferListTest, ReadsNumbersThatHaveOneMeaning) {
  for (const char* cell :
       {"1048576", "+1048576", "01048576", "1048576.000", "1,048,576",
        "1.048.576", "1.048.576,00", "1,048,576.0", "1 048 576", "1'048'576",
        "1\u00a0048\u00a0576", "10,48,576", "0x100000", "1.048576000e+06",
        "1,048576E+06"}) {
    EXPECT_EQ(Read(WithSize(cell)).at(0).size_bytes, 1048576) << cell;
  }
}

TEST(ReadBufferListTest, RefusesOtherNumbersWithPlaceValueAndCause) {
  const std::pair<const char*, const char*> cases[] = {
      {"1,024", "ambiguous"},
      {"1.024", "ambiguous"},
      {"1.000", "ambiguous"},
      {"1.05E+06", "scientific notation"},
      {"1.25E+01", "not a whole number"},
      {"64.5", "not a whole number"},
      {"1,024.500", "not a whole number"},
      {"1,2,3", "not a whole number"},
      {"1.024.00", "not a whole number"},
      {"4 KiB", "not a whole number"},
      {"#REF!", "not a whole number"},
      {"-", "not a whole number"},
      {"-64", "0 or more"},
      {"1152921504606846977", "too large"},
      {"99999999999999999999", "too large"},
  };
  for (const auto& [cell, cause] : cases) {
    EXPECT_THAT(Refusal(WithSize(cell)),
                Says("line 2, column 'size'", cell, cause));
  }
}

TEST(ReadBufferListTest, RefusesCellsPushedPastTheHeader) {
  EXPECT_THAT(Refusal("id,lower,upper,size\na,0,1,1,024\n"),
              Says("line 2", "'024'", "thousands"));
  EXPECT_THAT(Refusal("id,lower,upper,size,\na,0,1,1,024,\n"), Says("'024'"));
}

TEST(ReadBufferListTest, RefusesDoubtfulHeaders) {
  EXPECT_THAT(Refusal("id,lower,upper,end,size\n"),
              Says("line 1", "'upper'", "'end'"));
  EXPECT_THAT(Refusal("id,lower,upper,size,Size\n"), Says("'size'", "'Size'"));
  EXPECT_THAT(Refusal("Title\nid,lower,upper,size (KiB)\n"),
              Says("line 2", "no 'size' column"));
  EXPECT_THAT(Refusal("id,lower,upper,size,align\n"), Says("'alignment'"));
  EXPECT_THAT(Refusal("id,lower,upper,size,ofset\n"), Says("'offset'"));
  EXPECT_THAT(Refusal("a,0,1,64\n"), Says("no header"));
  EXPECT_THAT(Refusal(""), Says("no header"));
}

TEST(ReadBufferListTest, RefusesImpossibleBuffers) {
  const std::string header = "id,lower,upper,size,alignment,offset\n";
  EXPECT_THAT(Refusal(header + "a,5,4,8"), Says("'upper': '4'", "5"));
  EXPECT_THAT(Refusal(header + "a,0,1,8,0"), Says("'alignment'", "1 or more"));
  EXPECT_THAT(Refusal(header + "a,0,1,8,2147483648"), Says("2^30"));
  EXPECT_THAT(Refusal(header + "a,0,1,8,16,8"), Says("'offset': '8'", "16"));
  EXPECT_THAT(Refusal(header + "a,0,1,8,1,-8"), Says("'offset': '-8'"));
  EXPECT_THAT(Refusal(header + "a,0,1,8\nb,0,1,8\na,2,3,8"),
              Says("line 4", "'a' is already on line 2"));
  EXPECT_THAT(Refusal(header + "a,0,1,0x800000000000000\n"
                               "b,0,1,0x800000000000000\n"),
              Says("line 3", "2^60"));
  EXPECT_THAT(Refusal(header + "caf\xe9,0,1,8"), Says("caf\\xE9", "UTF-8"));
}

TEST(ReadBufferListTest, RefusesBadGaps) {
  EXPECT_THAT(Refusal(WithGaps("02-May")), Says("'gaps': '02-May'", "dates"));
  EXPECT_THAT(Refusal(WithGaps("2-5@8")), Says("not a gap"));
  EXPECT_THAT(Refusal(WithGaps("5-2")), Says("backwards"));
  EXPECT_THAT(Refusal(WithGaps("0-2")), Says("[1, 10)"));
  EXPECT_THAT(Refusal(WithGaps("2-11")), Says("[1, 10)"));
  EXPECT_THAT(Refusal(WithGaps("2-5@0:65")), Says("64 bytes"));
  EXPECT_THAT(Refusal(WithGaps("4-6 2-5")), Says("two gaps at step 4"));
}

TEST(ReadBufferListTest, TellsATotalsRowFromABufferCalledTotal) {
  const std::string list = "id,lower,upper,size\na,0,2,64\nb,1,3,32\n";
  EXPECT_THAT(Refusal(list + "Total,,,96"), Says("line 4", "total"));
  EXPECT_THAT(Refusal(list + "Total,1,5,96"), Says("line 4", "totals row"));
  EXPECT_EQ(Read(list + "total,2,4,64").size(), 3);
}

TEST(ReadBufferListTest, CountsLinesAsAnEditorDoes) {
  EXPECT_THAT(Refusal("Title\r\n\r\nid,lower,upper,size\r\n"
                      "\"a\r\nb\",0,1,8\r\n\r\nc,x,1,8\r\n"),
              Says("line 7, column 'lower': 'x'"));
}

TEST(ReadBufferListTest, AStrayQuoteSwallowsNoRows) {
  const std::string start = "id,lower,upper,size,note\na,0,1,8,\"x\n";
  EXPECT_THAT(Refusal(start + "b,0,1,8,y\n"), Says("line 2", "never closed"));
  EXPECT_THAT(Refusal(start + "b,0,1,8,\"y\"\n"), Says("line 2", "quote"));
}

TEST(WriteBufferListTest, WritesOnlyTheColumnsInUse) {
  std::vector<Buffer> buffers = TwoBuffers();
  EXPECT_EQ(Write(buffers, {0, 64}),
            "id,lower,upper,size,offset\na,0,2,64,0\nb,1,3,32,64\n");
  buffers[0].gaps = {{{0, 1}, 0, 0}, {{1, 2}, 8, 16}};
  buffers[1].alignment = 16;
  EXPECT_EQ(Write(buffers, {0, 64}),
            "id,lower,upper,size,offset,alignment,gaps\n"
            "a,0,2,64,0,1,0-1 1-2@8:16\nb,1,3,32,64,16,\n");
}

TEST(WriteBufferListTest, AwkwardIdsStayTextAndComeBack) {
  EXPECT_THAT(Write({{.name = "=1+1"}}, {0}), HasSubstr("\n'=1+1,"));
  for (const char* name : {"=1+1", "+a", "-1", "@a", "'=a", "''-a", "'a", "'",
                           "a,b", "a;b", "a\"b", " a ", "a\nb", "\ta", "id"}) {
    const std::vector<Buffer> buffers = {{.name = name, .pinned_offset = 8}};
    EXPECT_EQ(Read(Write(buffers, {8})), buffers) << name;
  }
}

TEST(WriteBufferListTest, WhateverADamagedListReadsAsComesBack) {
  const std::string list =
      "id,lower,upper,size,alignment,gaps\n"
      "\"a,1\",0,9,640,4,1-3 5-7@16:32\nb,-4,3,32,1,-3--1\n";
  const std::string alphabet = "0159,;.-@:\"' \r\n\xff";
  std::mt19937 random(1);
  int accepted = 0;
  for (int round = 0; round < 3000; ++round) {
    std::string text = list;
    for (int edit = 0; edit < 2; ++edit) {
      const size_t at = random() % text.size();
      text[at] = alphabet[random() % alphabet.size()];
    }
    llvm::Expected<std::vector<Buffer>> buffers = ReadBufferList(text);
    if (llvm::errorToBool(buffers.takeError())) continue;
    ++accepted;
    for (Buffer& buffer : *buffers) buffer.pinned_offset = 0;
    ASSERT_EQ(Read(Write(*buffers, std::vector<int64_t>(buffers->size()))),
              *buffers)
        << text;
  }
  EXPECT_GT(accepted, 50);
}

}  // namespace
}  // namespace memplan
