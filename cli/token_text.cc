#include "cli/token_text.h"

#include <utility>

#include "runtime/session/names.h"
#include "schema/support/error.h"
#include "schema/support/text_limit.h"

namespace memplan {
namespace {

class IdListParser {
 public:
  IdListParser(llvm::StringRef text, bool lines_separate)
      : rest_(text), lines_separate_(lines_separate) {}

  int64_t line() const { return line_; }

  llvm::Expected<std::vector<TypedIds>> Parse() {
    rest_.consume_front("\xEF\xBB\xBF");
    if (rest_.consume_front("\xFF\xFE") || rest_.consume_front("\xFE\xFF")) {
      return BadInput("this is UTF-16; save it as UTF-8");
    }
    while (!rest_.empty()) {
      const char next = rest_.front();
      if (kPunctuation.contains(next)) {
        MEMPLAN_RETURN_IF_ERROR(TakePunctuation(next));
        rest_ = rest_.drop_front();
      } else {
        MEMPLAN_RETURN_IF_ERROR(TakeId());
      }
    }
    if (!closers_.empty())
      return BadInput("a '{0}' is missing", closers_.back());
    return std::move(lists_);
  }

 private:
  static constexpr llvm::StringLiteral kPunctuation = " \t\r\n,[]()";

  llvm::Error TakePunctuation(char mark) {
    if (mark == '\n' || (mark == '\r' && rest_.substr(1, 1) != "\n")) {
      ++line_;
      if (lines_separate_ && closers_.empty()) open_ = false;
    } else if (mark == '[' || mark == '(') {
      closers_ += mark == '[' ? ']' : ')';
      open_ = false;
      just_opened_ = true;
    } else if (mark == ']' || mark == ')') {
      if (!closers_.ends_with(mark))
        return BadInput("'{0}' closes nothing", mark);
      closers_.pop_back();
      if (just_opened_) lists_.push_back({.line = line_});
      open_ = just_opened_ = false;
    }
    return llvm::Error::success();
  }

  llvm::Error TakeId() {
    constexpr size_t kLongestQuote = 24;
    const llvm::StringRef word =
        rest_.substr(0, rest_.find_first_of(kPunctuation));
    rest_ = rest_.drop_front(word.size());
    int64_t id = 0;
    if (word.getAsInteger(10, id)) {
      return BadInput(
          "'{0}' is not a token id; give numbers such as 1,2,3, as the model's "
          "tokenizer makes them of text",
          Printable(word.take_front(kLongestQuote)));
    }
    if (!open_) lists_.push_back({.line = line_});
    open_ = true;
    just_opened_ = false;
    lists_.back().ids.push_back(id);
    return llvm::Error::success();
  }

  llvm::StringRef rest_;
  bool lines_separate_;
  int64_t line_ = 1;
  // One for each open bracket.
  std::string closers_;
  // Whether the next id belongs to the last list.
  bool open_ = false;
  // Whether the innermost bracket holds nothing yet.
  bool just_opened_ = false;
  std::vector<TypedIds> lists_;
};

}  // namespace

llvm::Expected<std::vector<TypedIds>> ParseIdLists(llvm::StringRef text,
                                                   bool lines_separate) {
  MEMPLAN_RETURN_IF_ERROR(RefuseOverMib(text.size(), 256, "token ids"));
  IdListParser parser(text, lines_separate);
  auto lists = parser.Parse();
  if (lists || !lines_separate) return lists;
  return WithContext(Format("line {0}", parser.line()), lists.takeError());
}

}  // namespace memplan
